"""PartitionedLoraWeight: a LoRA factor with frozen crucial ranks, which replaces `lora_A[name]` and `lora_B[name]`."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from ..ops.fused_linear import concatenate_ranks
from ..ops.projection import GradientProjector, project_update
from ..utils.internals.torch_internals import (
    get_conv_function,
    get_own_buffers,
    get_own_parameters,
    get_submodules,
    has_post_accumulate_hook,
)
from .read_only import make_read_only

PROJECTOR_KEYS = ("anchor", *GradientProjector._fields)
_FACTOR_CONTAINER_NAMES = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")


class PartitionedLoraWeight(nn.Module):
    """A (r × in) or B (out × r), stored as `crucial` ranks followed by `redundant` ones.

    `crucial` is a parameter, not a buffer, so that it is cast, sharded and copied with the adapter. It is None if there
    are no crucial ranks, since FSDP cannot shard an empty tensor.

    With gradient projection it also holds a `GradientProjector`, as plain attributes that no checkpoint includes.
    They are buffers only while they wait to be loaded, or while there is an `anchor`. With an anchor, the forward pass
    projects the update `redundant - anchor`.

    Args:
        lora_factor: PEFT's factor, whose parameters this takes over: a linear layer, a convolution or a matrix.
        axis: The rank axis: 0 for A, 1 for B.
        groups: The number of consecutive, equal groups of redundant ranks.
    """

    crucial: nn.Parameter | None
    redundant: nn.Parameter
    bias: nn.Parameter | None
    anchor: Tensor | None
    directions: Tensor | None
    energies: Tensor | None
    expert_count = 1

    def __init__(self, lora_factor: nn.Module | nn.Parameter, axis: int, groups: int) -> None:
        super().__init__()
        self.axis, self.groups = axis, groups
        self.source_order: list[int] = []  # each rank's index in the source LoRA, if known
        self.anchor = self.directions = self.energies = None
        self._gradient_hook: Callable[[Tensor], None] | None = None
        self._gradient_hook_handles: list[RemovableHandle] = []
        self.register_parameter("crucial", None)
        self.register_parameter("redundant", getattr(lora_factor, "weight", lora_factor))  # type: ignore[arg-type]
        self.register_parameter("bias", getattr(lora_factor, "bias", None))
        self.operation: Callable[..., Tensor] = F.linear
        if isinstance(lora_factor, nn.Module):
            self.train(lora_factor.training)
            for name in set(getattr(lora_factor, "__constants__", ())) - {"groups"}:  # in_features, stride and so on
                setattr(self, name, getattr(lora_factor, name))
        if isinstance(lora_factor, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            del lora_factor.weight, lora_factor.bias
            self.operation = get_conv_function(lora_factor)

    @property
    def crucial_ranks(self) -> int:
        return 0 if self.crucial is None else self.crucial.shape[self.axis]

    @property
    def weight(self) -> Tensor:
        """All r ranks, as PEFT reads them."""
        return self.concatenate_ranks() if self.crucial is None else make_read_only(self.concatenate_ranks())

    def forward(self, x: Tensor) -> Tensor:
        return self.operation(x, self.concatenate_ranks(), self.bias)

    def get_redundant(self) -> nn.Parameter:
        """Return `redundant` without the cost of `Module.__getattr__`, for code that runs at every step."""
        parameter = get_own_parameters(self).get("redundant")
        return self.redundant if parameter is None else parameter

    def concatenate_ranks(self) -> Tensor:
        """Return all r ranks as the layer uses them."""
        redundant: Tensor = self.redundant
        if self.anchor is not None and self.directions is not None:
            redundant = project_update(redundant, self.anchor, self.directions)
        return concatenate_ranks(self.crucial, redundant, self.axis)

    def get_weight_in_source_order(self) -> Tensor:
        weight = self.concatenate_ranks().detach()
        if not self.source_order:
            return weight
        return weight.index_select(self.axis, torch.tensor(self.source_order, device=weight.device).argsort())

    def assign_weight(self, weight: Tensor, crucial_ranks: int) -> None:
        """Store a copy of `weight` in new parameters, with its first `crucial_ranks` ranks frozen."""
        sizes = [crucial_ranks, weight.shape[self.axis] - crucial_ranks]
        crucial, redundant = (
            part.clone(memory_format=torch.contiguous_format) for part in weight.detach().split(sizes, self.axis)
        )
        self.crucial = nn.Parameter(crucial, requires_grad=False) if crucial_ranks else None
        self.redundant = nn.Parameter(redundant, requires_grad=self.redundant.requires_grad)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Omit the crucial ranks, because PEFT unfreezes what this yields whenever it activates an adapter."""
        return (parameter for name, parameter in self.named_parameters(recurse=recurse) if name != "crucial")

    def extra_repr(self) -> str:
        sizes = [f"{name}={value}" for name, value in vars(self).items() if name.startswith(("in_", "out_"))]
        return ", ".join([*sizes, f"crucial_ranks={self.crucial_ranks}", f"groups={self.groups}"])

    def get_projector(self) -> GradientProjector | None:
        """Return the projector in float32, on the device of the ranks."""
        if self.directions is None or self.energies is None:
            return None
        projector = GradientProjector(self.directions, self.energies)
        was_just_loaded = self.anchor is None and "directions" in get_own_buffers(self)
        if was_just_loaded or self.directions.device != self.get_redundant().device:
            projector = GradientProjector(*(tensor.to(self.redundant.device) for tensor in projector.dequantize()))
            self.set_projector(projector, self.anchor)
        return projector

    def set_projector(
        self, projector: GradientProjector | None, anchor: Tensor | None = None, is_placeholder: bool = False
    ) -> None:
        """Replace the projector and the anchor. A placeholder is registered as buffers, for a loader to fill."""
        for name, tensor in zip(PROJECTOR_KEYS, (anchor, *(projector or (None, None))), strict=True):
            delattr(self, name)
            if tensor is not None and (is_placeholder or anchor is not None):
                self.register_buffer(name, tensor)
            else:
                setattr(self, name, tensor)

    def load_projector(self, saved: GradientProjector | None) -> None:
        """Use a saved projector, unless this factor has one already. A saved one has at most the same directions."""
        projector = saved
        if self.directions is not None and self.energies is not None and self.energies.any():
            projector = GradientProjector(self.directions, self.energies)
        self.set_projector(projector and projector.dequantize())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}redundant" in state_dict:
            anchor, directions, energies = (state_dict.pop(prefix + name, None) for name in PROJECTOR_KEYS)
            if anchor is None:
                self.load_projector(None if directions is None else GradientProjector(directions, energies))
            else:
                device = anchor.device if self.redundant.is_meta else self.redundant.device
                anchor, directions, energies = (part.to(device, copy=True) for part in (anchor, directions, energies))
                self.set_projector(GradientProjector(directions, energies), anchor)
                state_dict.update({prefix + name: self.get_buffer(name) for name in PROJECTOR_KEYS})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def set_gradient_hook(self, hook: Callable[[Tensor], None] | None) -> None:
        """Set a post-accumulate-grad hook on `redundant` that survives casting, loading, sharding and copying."""
        while self._gradient_hook_handles:
            self._gradient_hook_handles.pop().remove()
        self._gradient_hook = hook
        self._register_gradient_hook()

    def _register_gradient_hook(self) -> None:
        parameter, caller = self.redundant, _GradientHookCaller(weakref.ref(self))
        if self._gradient_hook is None or parameter.is_inference() or not parameter.is_leaf:
            return
        if has_post_accumulate_hook(parameter, caller):
            return
        requires_grad = parameter.requires_grad
        parameter.requires_grad_(True)  # torch rejects hooks on a frozen tensor, and PEFT may unfreeze this one later
        self._gradient_hook_handles.append(parameter.register_post_accumulate_grad_hook(caller))
        parameter.requires_grad_(requires_grad)

    def call_gradient_hook(self, parameter: Tensor) -> None:
        if self._gradient_hook is not None:
            self._gradient_hook(parameter)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "crucial" and isinstance(value, nn.Parameter):
            value.requires_grad_(False)  # transformers' loader unfreezes whatever it loads
        super().__setattr__(name, value)
        if name == "redundant":
            self._register_gradient_hook()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_gradient_hook_handles": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register_gradient_hook()


class _GradientHookCaller(NamedTuple):
    """Refers to its factor weakly, because the garbage collector cannot follow a cycle through a tensor's hooks."""

    get_factor: weakref.ref[PartitionedLoraWeight]

    def __call__(self, parameter: Tensor) -> None:
        if (factor := self.get_factor()) is not None:
            factor.call_gradient_hook(parameter)


def get_factors(layer: nn.Module, adapter_name: str) -> list[PartitionedLoraWeight]:
    """Return a layer's A and B for this adapter. The list is empty if it has none, or if they are plain LoRA's."""
    containers = (get_submodules(layer).get(name) for name in _FACTOR_CONTAINER_NAMES)
    factors = (get_submodules(container).get(adapter_name) for container in containers if container is not None)
    return [factor for factor in factors if isinstance(factor, PartitionedLoraWeight)]
