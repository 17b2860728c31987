"""torch's private names."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_sub_ = torch._foreach_sub_

is_jit_tracing = torch._C._is_tracing
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
disable_torch_function = torch._C.DisableTorchFunctionSubclass

_STEP_WRAPPER_CODE = Optimizer.profile_hook_step(lambda: None).__code__


def get_own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's table of parameters, with its None entries. It is faster than attribute access."""
    return module._parameters


def get_own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's table of buffers."""
    return module._buffers


def get_submodules(module: nn.Module) -> dict[str, Any]:
    """Return the module's table of direct children. It is faster than attribute access."""
    return module._modules


def override_parameter_table(module: nn.Module, parameters: dict[str, Any]) -> tuple[nn.Module, str, Any]:
    """Return an entry for `override_attributes` that replaces the named parameters of `module`."""
    return module, "_parameters", module._parameters | parameters


def has_module_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_post_accumulate_hook(parameter: Tensor, hook: object) -> bool:
    return hook in (parameter._post_accumulate_grad_hooks or {}).values()


def get_compiled_original(module: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` wrapped, or None if `module` is not such a wrapper."""
    return module._modules.get("_orig_mod")


def get_uncompiled_overrides(module: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """Return entries for `override_attributes` that make a compiled module run eagerly."""
    overrides: list[tuple[nn.Module, str, Any]] = []
    if module._compiled_call_impl is not None:
        overrides.append((module, "_compiled_call_impl", None))
    if (original := get_compiled_original(module)) is not None:
        overrides.append((module, "forward", original.__call__))
    return overrides


def get_conv_function(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d) -> Callable[..., Tensor]:
    """Return the convolution as a function of (input, weight, bias)."""
    return conv._conv_forward


def get_conv_padding(conv: nn.Conv2d) -> list[int]:
    """Return the convolution's padding in the order that `F.pad` takes."""
    return conv._reversed_padding_repeated_twice


def detach_view_base(tensor: Tensor) -> Tensor:
    """Return `tensor` without autograd's record that it is a view. No data is copied."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape) if tensor._is_view() else tensor


def is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def call_after_backward_pass(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def get_running_optimizers() -> list[Optimizer]:
    """Return the optimizers whose `step` is on this thread's call stack, innermost first."""
    optimizers, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code is _STEP_WRAPPER_CODE:
            optimizers.append(frame.f_locals["self"])
        frame = frame.f_back
    return optimizers


def is_fsdp_managed(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def rebuild_ddp_reducer(ddp: DistributedDataParallel) -> None:
    """Make DDP average the model's current parameters, with the same process group and communication hook."""
    parameters, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
