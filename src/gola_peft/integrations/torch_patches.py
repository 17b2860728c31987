"""torch's global hooks: around every optimizer step, and on wrapping a model."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..training.backends import TorchBackend
from ..training.pipeline import OptimizerStepPipeline, find_updated_adapters
from ..training.replicas import DdpReplicas
from ..training.stale_parameters import validate_no_stale_parameters
from ..training.state import AdapterTrainingState, list_registered_states
from ..utils.internals.torch_internals import get_running_optimizers
from ..utils.patching import Uninstall, combine_uninstallers
from ..utils.triggers import Trigger, fire_trigger

_STEP_COUNT_KEY = "gola_step"  # in the first parameter group, so that a saved optimizer state shows that it is GOLA's

# Each optimizer that has stepped on a GOLA adapter, with its pipeline while a step is in progress.
_pipelines: "weakref.WeakKeyDictionary[Optimizer, OptimizerStepPipeline | None]" = weakref.WeakKeyDictionary()


def install_resume_check() -> Uninstall:
    return register_optimizer_step_pre_hook(torch.compiler.disable(_validate_resumed_optimizer)).remove


def install_step_hooks() -> Uninstall:
    return combine_uninstallers(
        register_optimizer_step_pre_hook(torch.compiler.disable(_begin_step)).remove,
        register_optimizer_step_post_hook(torch.compiler.disable(_finish_step)).remove,
    )


def install_wrapper_hook() -> Uninstall:
    return register_module_module_registration_hook(_record_wrapper).remove


def _begin_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (states := list_registered_states()):
        return None
    all_parameter_ids, outer_parameter_ids = _get_parameter_ids(optimizer), _get_outer_parameter_ids()
    parameter_ids = all_parameter_ids - outer_parameter_ids
    if outer_parameter_ids and not parameter_ids:
        return None
    factor_indices = find_updated_adapters(states, parameter_ids)
    _validate_optimizer(optimizer, all_parameter_ids, any(factor_indices.values()))
    factor_indices = {state: indices for state, indices in factor_indices.items() if _is_training(state)}
    if not factor_indices:
        return None

    fire_trigger(Trigger.TRAINING)
    first_group = optimizer.param_groups[0]
    groups = [
        [parameter for parameter in group["params"] if id(parameter) in parameter_ids]
        for group in optimizer.param_groups
    ]
    backend = TorchBackend(optimizer, groups)
    pipeline = OptimizerStepPipeline(backend, factor_indices, first_group.get(_STEP_COUNT_KEY, 0))
    _pipelines[optimizer] = pipeline
    if any(factor_indices.values()):
        first_group[_STEP_COUNT_KEY] = pipeline.steps[0].step_index + 1

    def wrap_closure(closure: Callable[[], Any]) -> Callable[[], Any]:
        def evaluate_closure() -> Any:
            loss = closure()
            pipeline.before_step()
            return loss

        return evaluate_closure

    # A closure computes the gradients inside the step, so the pipeline has to follow it.
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": wrap_closure(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap_closure(args[1]), *args[2:]), kwargs
    pipeline.before_step()
    return None


def _finish_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (pipeline := _pipelines.get(optimizer)) and _get_parameter_ids(optimizer) - _get_outer_parameter_ids():
        _pipelines[optimizer] = None
        pipeline.after_step()


def _is_training(state: AdapterTrainingState) -> bool:
    """Return False for an inactive adapter, whose frozen ranks an optimizer may hold too."""
    parameters = (factor.get_redundant() for factor in state.factors)
    is_trainable = any(parameter.requires_grad or parameter.grad is not None for parameter in parameters)
    return is_trainable or state.get_active_replay() is not None


def _get_parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}


def _get_outer_parameter_ids() -> set[int]:
    """Return the parameters of the enclosing `step` calls: a subclass's, or a wrapping optimizer's.

    This reads the call stack, because a flag would stay set after a step that raised, and disable the pipeline.
    """
    return set().union(*map(_get_parameter_ids, get_running_optimizers()[1:]))


def _validate_optimizer(optimizer: Optimizer, parameter_ids: set[int], has_factors: bool) -> None:
    validate_no_stale_parameters(parameter_ids)
    # Loading for inference leaves a model in evaluation mode, until a trainer calls `train`.
    frozen_states = (state for state in list_registered_states() if state.config.inference_mode)
    if not parameter_ids and any(factor.training for state in frozen_states for factor in state.factors[:1]):
        raise RuntimeError(
            "This optimizer has no parameters, and a GOLA adapter was loaded with inference_mode=True. Load it with "
            "PeftModel.from_pretrained(base, directory, is_trainable=True)."
        )
    if has_factors and type(optimizer).__name__ == "LoraFAOptimizer":
        raise RuntimeError("GOLA does not support PEFT's LoRA-FA optimizer, which needs whole factors. Use AdamW.")


def _validate_resumed_optimizer(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    groups = getattr(optimizer, "param_groups", ())
    if not groups or _STEP_COUNT_KEY not in groups[0] or optimizer in _pipelines or _get_outer_parameter_ids():
        return
    if not any(find_updated_adapters(list_registered_states(), _get_parameter_ids(optimizer)).values()):
        raise RuntimeError(
            f"This optimizer's state is from a GOLA run ({_STEP_COUNT_KEY}={groups[0][_STEP_COUNT_KEY]}), but the "
            "model has no GOLA adapter, so the checkpoint's weights were not loaded. Resume into a model from "
            "gola_peft.from_lora, or export the checkpoint with to_lora."
        )


def _record_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or not isinstance(parent, DistributedDataParallel | PeftModel):
        return
    wrapped_modules = set(child.modules())
    for state in list_registered_states():
        if isinstance(parent, DistributedDataParallel) and not wrapped_modules.isdisjoint(state.factors):
            state.runtime.replicas, state.runtime.is_prepared = DdpReplicas(parent), False
        elif name == "base_model" and state.replay is not None and state.replay.model in wrapped_modules:
            state.replay.model = parent  # Accelerate's autocast and FSDP2's root hooks will be put on this module
