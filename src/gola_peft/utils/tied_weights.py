"""Untie shared weights, so that merging into one layer does not change another."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from .internals.torch_internals import get_own_parameters


def untie_weights(model: nn.Module, modules: Iterable[nn.Module]) -> list[tuple[nn.Module, nn.Parameter]]:
    """Give each of `modules` that shares its weight a copy. Return those modules, each with its original weight."""
    modules_by_weight: dict[int, set[nn.Module]] = defaultdict(set)
    for module in model.modules():
        if (weight := get_own_parameters(module).get("weight")) is not None:
            modules_by_weight[id(weight)].add(module)
    untied = []
    for module in modules:
        shared_weight: Any = get_own_parameters(module).get("weight")
        if len(modules_by_weight[id(shared_weight)]) > 1:
            modules_by_weight[id(shared_weight)].remove(module)
            module.weight = copy.deepcopy(shared_weight)
            untied.append((module, shared_weight))
    return untied


def has_tied_embeddings_flag(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "tie_word_embeddings", False))


def sync_tied_embeddings_flag(model: Any) -> None:
    """Clear `config.tie_word_embeddings` if the input and output embeddings are no longer tied."""
    if has_tied_embeddings_flag(model):
        with suppress(AttributeError, NotImplementedError):
            if model.get_output_embeddings().weight.data_ptr() != model.get_input_embeddings().weight.data_ptr():
                model.config.tie_word_embeddings = False
