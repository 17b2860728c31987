"""Create an adapter's training state, bind it to the adapter's checkpoints, and find it from a model."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..checkpoints.formats import get_calibration_ids
from ..config import GOLAConfig
from ..layers.weight import PartitionedLoraWeight, get_factors
from ..training.progress import encode_progress, restore_progress
from ..training.state import AdapterTrainingState, list_registered_states

PROGRESS_KEY = "gola_progress"


def create_training_state(
    adapter_name: str, config: GOLAConfig, factors: list[PartitionedLoraWeight]
) -> AdapterTrainingState:
    """Return a new state, whose progress is saved and loaded with the first factor's tensors.

    The hooks that do so also keep the state alive, and copy it with the model. The tuner object cannot, because
    transformers' `add_adapter` discards it.
    """
    state = AdapterTrainingState(
        adapter_name, config, factors, source=config.loaded_from, calibration_ids=get_calibration_ids(config)
    )
    for factor in factors[:1]:
        device = "cpu" if factor.redundant.is_meta else factor.redundant.device
        factor.register_buffer(PROGRESS_KEY, torch.zeros(3, dtype=torch.long, device=device))
        factor.register_state_dict_pre_hook(partial(_save_progress, state))
        factor.register_load_state_dict_pre_hook(partial(_load_progress, state))
    return state


def _save_progress(state: AdapterTrainingState, factor: nn.Module, *_: Any) -> None:
    setattr(factor, PROGRESS_KEY, encode_progress(state).to(factor.get_buffer(PROGRESS_KEY).device))


def _load_progress(
    state: AdapterTrainingState, factor: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    if f"{prefix}redundant" in state_dict:
        restore_progress(state, state_dict.get(prefix + PROGRESS_KEY), f"{prefix}crucial" in state_dict)
        state_dict.setdefault(prefix + PROGRESS_KEY, factor.get_buffer(PROGRESS_KEY))


def _find_states(model: nn.Module, get_names: Callable[[LoraLayer], list[str]]) -> list[AdapterTrainingState]:
    layers = (module for module in model.modules() if isinstance(module, LoraLayer))
    factors = {factor for layer in layers for name in get_names(layer) for factor in get_factors(layer, name)}
    return [state for state in list_registered_states() if not factors.isdisjoint(state.factors)]


def list_adapter_states(model: nn.Module, adapter_names: Collection[str]) -> list[AdapterTrainingState]:
    return _find_states(model, lambda _: [*adapter_names])


def get_training_state(model: nn.Module, adapter_name: str) -> AdapterTrainingState:
    return list_adapter_states(model, [adapter_name])[0]


def find_active_states(model: nn.Module) -> list[AdapterTrainingState]:
    """Return the states of the GOLA adapters that are active in `model`, which may be none."""
    return _find_states(model, lambda layer: layer.active_adapters)


def get_active_states(model: nn.Module) -> list[AdapterTrainingState]:
    if states := find_active_states(model):
        return states
    raise ValueError(
        f"`model`, a {type(model).__name__}, has no active GOLA adapter. Make one with "
        "get_peft_model(base, from_lora(path))."
    )


def get_single_active_state(model: nn.Module) -> AdapterTrainingState:
    states = get_active_states(model)
    if len(states) > 1:
        names = [state.adapter_name for state in states]
        raise ValueError(f"Several GOLA adapters are active ({names}). Choose one with set_adapter first.")
    return states[0]
