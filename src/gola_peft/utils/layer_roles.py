"""Find the layers of a model that have a row for each token, and those that have one for each label."""

import re
from contextlib import suppress
from typing import Any

from torch import nn

from .internals.torch_internals import get_own_parameters
from .key_names import HEAD_PATTERN, is_in_modules, strip_peft_wrappers

_PROJECTION_CLASSES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TOKEN_LAYER_PATTERN = re.compile(r"(^|\.)(lm_head|embed_tokens|embed_out|cls\.predictions)(\.|$)")


def get_modules_by_base_name(model: nn.Module) -> dict[str, Any]:
    """Return a model's modules by the names that they had before PEFT wrapped any, each without its wrapper."""
    return {strip_peft_wrappers(name): module for name, module in model.named_modules(remove_duplicate=False)}


def find_token_layers(model: nn.Module) -> dict[str, Any]:
    """Return the input and output embeddings, and the layers that are tied to them, by name."""
    layers, token_modules = get_modules_by_base_name(model), []
    for getter_name in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            token_modules.append(getattr(model, getter_name)())
    embeddings = [layer for layer in layers.values() if isinstance(layer, nn.Embedding)]
    if not token_modules and embeddings:  # not one of transformers' models
        token_count = max(layer.num_embeddings for layer in embeddings)
        token_modules = [layer for layer in layers.values() if isinstance(layer, nn.Embedding | nn.Linear)]
        token_modules = [layer for layer in token_modules if len(layer.weight) == token_count]
    submodules = [layer for module in token_modules if isinstance(module, nn.Module) for layer in module.modules()]
    weight_ids = {id(layer.weight) for layer in submodules if isinstance(layer, nn.Embedding | nn.Linear)}
    return {
        name: layer
        for name, layer in layers.items()
        if id(get_own_parameters(layer).get("weight")) in weight_ids or _TOKEN_LAYER_PATTERN.search(name)
    }


def find_token_matrices(model: nn.Module) -> dict[str, nn.Embedding | nn.Linear]:
    return {
        name: layer for name, layer in find_token_layers(model).items() if isinstance(layer, nn.Embedding | nn.Linear)
    }


def get_token_count(layer: nn.Embedding | nn.Linear) -> int:
    if isinstance(layer, nn.Embedding):
        return layer.num_embeddings
    # transformers 5.0 does not update `out_features` when it resizes a tied layer. A packed weight has another shape.
    return len(layer.weight) if layer.weight.shape[1:] == (layer.in_features,) else layer.out_features


def get_max_trained_token_id(indices: Any, layer_name: str) -> int:
    """Return the highest token id that `indices`, a config's `trainable_token_indices`, has for the layer, or 0."""
    if isinstance(indices, dict):
        indices = [
            index
            for name, token_ids in indices.items()
            if is_in_modules(f"{layer_name}.", [name])
            for index in token_ids
        ]
    return max(indices or [0])


def find_label_layers(model: nn.Module) -> set[str]:
    """Return the names of the layers whose outputs are the logits of the labels."""
    token_layers, label_count = find_token_layers(model), getattr(getattr(model, "config", None), "num_labels", None)
    layers = {
        name: layer
        for name, layer in get_modules_by_base_name(model).items()
        if isinstance(layer, _PROJECTION_CLASSES) and ".lora_" not in name
    }
    label_layers = {name for name, layer in layers.items() if len(layer.weight) == label_count}
    if not type(model).__module__.startswith("transformers."):  # there is no `config.num_labels`
        last_layer_by_head = {head_match[0]: name for name in layers if (head_match := HEAD_PATTERN.match(f"{name}."))}
        label_layers |= set(last_layer_by_head.values() or list(layers)[-1:])
    return label_layers - token_layers.keys()


def has_new_label_head(model: nn.Module) -> bool:
    """Return whether a transformers classifier was loaded from a checkpoint of another class, which lacks its head."""
    architectures = getattr(getattr(model, "config", None), "architectures", None) or ()
    return bool(architectures) and type(model).__name__ not in architectures and bool(find_label_layers(model))
