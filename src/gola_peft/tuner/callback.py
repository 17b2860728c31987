"""RepartitionCallback: repartition in the middle of a Trainer's run."""

from typing import Any

from torch import Tensor, nn
from transformers import TrainerCallback

from ..layers.weight import PartitionedLoraWeight
from ..utils.internals.torch_internals import get_own_parameters
from ..utils.modules import override_parameters
from .repartition import get_partitionable_layers, plan_repartition, repartition
from .training_states import get_single_active_state

# The weights that were calibrated are stored in the optimizer's first parameter group, and so in its checkpoints.
# A resumed run calibrates from them again, since no checkpoint may hold the examples.
_TEACHER_WEIGHTS_KEY, _HAD_PROJECTORS_KEY = "gola_calibrated_weights", "gola_was_shielded"

_Weights = dict[str, Tensor | None]


class RepartitionCallback(TrainerCallback):
    """Makes a `Trainer` call `repartition(model, calibration)` after optimizer step `step`, and continue."""

    def __init__(self, step: int, calibration: Any = None, *, tokenizer: Any = None) -> None:
        if type(step) is not int or step < 1:
            raise ValueError(f"`step` must be one or more, not {step!r}. Before training, call repartition directly.")
        self.step, self.calibration, self.tokenizer = step, calibration, tokenizer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.deepspeed or args.fsdp:
            raise ValueError(
                f"`{'deepspeed' if args.deepspeed else 'fsdp'}` is set, and a sharded model cannot be repartitioned. "
                "Train in two runs, and repartition between them."
            )
        model, parameter_group = kwargs["model"], kwargs["optimizer"].param_groups[0]
        training_state = get_single_active_state(model)
        get_partitionable_layers(model, training_state)
        if self.step > state.max_steps:
            raise ValueError(f"Training ends at step {state.max_steps}, before step {self.step}. Lower `step`.")
        is_resumed_after_step = state.global_step >= self.step and _TEACHER_WEIGHTS_KEY in parameter_group
        if is_resumed_after_step and self.calibration is not None:
            if not parameter_group[_HAD_PROJECTORS_KEY]:
                for factor in training_state.factors:
                    factor.set_projector(None)
            with override_parameters(_move_to_modules(model, parameter_group[_TEACHER_WEIGHTS_KEY])):
                plan = plan_repartition(model, training_state, self.calibration, self._get_tokenizer(kwargs))
            plan.apply_calibration()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step != self.step:
            return
        model, optimizer = kwargs["model"], kwargs["optimizer"]
        if self.calibration is not None:
            optimizer.param_groups[0][_TEACHER_WEIGHTS_KEY] = _copy_weights(model)
            optimizer.param_groups[0][_HAD_PROJECTORS_KEY] = get_single_active_state(model).has_projectors
        repartition(model, self.calibration, tokenizer=self._get_tokenizer(kwargs), optimizer=optimizer)

    def _get_tokenizer(self, callback_kwargs: dict[str, Any]) -> Any:
        return callback_kwargs.get("processing_class") if self.tokenizer is None else self.tokenizer


def _copy_weights(model: nn.Module) -> dict[str, _Weights]:
    """Copy to the CPU what training or repartitioning can change, by module name and parameter name."""
    weights: dict[str, _Weights] = {}
    for module_name, module in model.named_modules():
        for name, parameter in get_own_parameters(module).items():
            if isinstance(module, PartitionedLoraWeight) or (parameter is not None and parameter.requires_grad):
                weight = None if parameter is None else parameter.detach().to("cpu", copy=True)
                weights.setdefault(module_name, {})[name] = weight
    return weights


def _move_to_modules(model: nn.Module, weights: dict[str, _Weights]) -> dict[nn.Module, _Weights]:
    """Return the result of `_copy_weights` keyed by module, with each tensor on its module's device."""
    weights_by_module = {}
    for module_name, tensors in weights.items():
        module = model.get_submodule(module_name)
        device = next(module.parameters()).device
        weights_by_module[module] = {
            name: None if tensor is None else tensor.to(device) for name, tensor in tensors.items()
        }
    return weights_by_module
