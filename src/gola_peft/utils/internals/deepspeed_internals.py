"""DeepSpeed's private names. Under ZeRO 1 and 2, each process holds a partition of the gradients and master weights."""

from typing import Any

from torch import Tensor, nn

from ..patching import override_attributes

ENGINE_STEP_METHOD = "_take_model_step"


def is_zero_partitioned(parameter: Tensor) -> bool:
    """Return whether any engine has partitioned this parameter. The attribute outlives the engine."""
    return hasattr(parameter, "_hp_mapping")


def is_zero3_parameter(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def get_partitioned_groups(optimizer: Any) -> list[list[nn.Parameter]]:
    """Return the parameter groups that an engine's optimizer partitions. Without ZeRO there are none."""
    groups = getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "bf16_groups", ())
    return [[*filter(is_zero_partitioned, group)] for group in groups]


def link_partitions(optimizer: Any) -> None:
    """Make the functions below find each parameter's own partition. Loading a checkpoint undoes this.

    With `round_robin_gradients`, DeepSpeed reorders the parameters in its flat buffers but links them in the original
    order. They would read and write each other's gradients and weights.
    """
    if getattr(optimizer, "round_robin_gradients", False):
        with override_attributes([(optimizer, "bit16_groups", optimizer.round_robin_bit16_groups)]):
            optimizer._link_all_hp_params()
        optimizer._hp_optimizer_states_linked = False  # so that its step adds the optimizer state to the new links


def gather_gradient(parameter: Any) -> Tensor:
    """Return a parameter's averaged gradient, in float32. Every process must make the call."""
    return parameter.get_full_hp_grad()


def set_gradient(parameter: Any, gradient: Tensor) -> None:
    if getattr(parameter, "_hp_grad", None) is None:
        parameter.set_full_hp_grad(gradient)
    else:  # DeepSpeed's BF16_Optimizer keeps unpartitioned gradients, which its own setter does not expect
        parameter._hp_grad.copy_(gradient.view_as(parameter._hp_grad))


def get_master_weight(parameter: Any) -> Tensor:
    """Return the float32 weight that the optimizer updates. Every process must make the call."""
    return parameter.get_full_hp_param()


def set_master_weight(parameter: Any, weight: Tensor) -> None:
    parameter.set_full_hp_param(weight)
    parameter.data.copy_(weight)
