"""A linear layer's base and adapter as one autograd function, which makes a step cheaper than LoRA's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.internals.torch_internals import detach_view_base

_MIN_TRANSPOSED_WORK = 2**20  # multiplications, from which a CPU computes B's gradient faster as its transpose


class LoraTensors(NamedTuple):
    """One adapter's tensors in one layer."""

    a_redundant: Tensor
    b_redundant: Tensor
    a_crucial: Tensor | None
    b_crucial: Tensor | None

    def get_common_dtype(self) -> torch.dtype | None:
        dtype = self.a_redundant.dtype
        for tensor in self[1:]:
            if tensor is not None and tensor.dtype != dtype:
                return None
        return dtype


def concatenate_ranks(crucial: Tensor | None, redundant: Tensor, axis: int) -> Tensor:
    """Return all r ranks. No gradient reaches the crucial ones, whatever their `requires_grad` is."""
    return redundant if crucial is None else torch.cat([crucial.detach(), redundant], axis)


def sample_dropout_mask(x: Tensor, probability: float) -> Tensor:
    """Return a uint8 mask of shape (row_count, in_features) that is 1 where `x` is kept, from 16 bits each."""
    words = torch.randint(-(2**63), 2**63 - 1, (-(-x.numel() // 4),), device=x.device)
    threshold = min(round(probability * 2**16), 2**16 - 1) - 2**15
    return (words.view(torch.int16)[: x.numel()] >= threshold).view(torch.uint8).view(-1, x.shape[-1])


def cast_tensor(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype=dtype)  # a call of `to` that does nothing costs as much as a view


def _apply_mask(x: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    return cast_tensor(x if mask is None else x * mask, dtype)


def _multiply_scaled(left: Tensor, right: Tensor, scale: float) -> Tensor:
    if scale == 1:
        return torch.mm(left, right)
    return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale)  # with beta=0, the input is not read


class FusedLoraFunction(torch.autograd.Function):
    """y = x Wᵀ + bias + scale · (x ∘ mask) Aᵀ Bᵀ.

    The products accumulate into their destinations, x is saved once and uncast, and only the redundant ranks get
    gradients.

    The inputs are x, W, bias, mask, settings and the four `LoraTensors`. Without W, the result is the adapter's term
    alone. The settings are the scale, the dtype of the adapter's products (as in PEFT), the dtype in which the
    adapter's part of x's gradient is computed, and the device type.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, mask, ctx.settings, a_redundant, b_redundant, a_crucial, b_crucial = inputs
        scale, dtype, input_grad_dtype, _ = ctx.settings
        a = cast_tensor(concatenate_ranks(a_crucial, a_redundant, 0), dtype)
        b = cast_tensor(concatenate_ranks(b_crucial, b_redundant, 1), dtype)
        (*batch_shape, in_features), out_features = x.shape, b.shape[0]
        output = x.new_empty((*batch_shape, out_features))  # not a view, so that callers may modify it in place
        rows, y = x.reshape(-1, in_features), output.view(-1, out_features)
        if weight is None:
            y.zero_()
        elif bias is None:
            torch.mm(rows, weight.t(), out=y)
        else:
            torch.addmm(bias, rows, weight.t(), out=y)
        hidden = torch.mm(_apply_mask(rows, mask, dtype), a.t())
        if x.dtype == dtype:
            y.addmm_(hidden, b.t(), alpha=scale)
        else:
            y.add_(torch.mm(hidden, b.t()), alpha=scale)

        # Float32 copies can outweigh a small batch's activations, so the backward pass concatenates those again.
        saves_a = input_grad_dtype.itemsize < 4 and ctx.needs_input_grad[0]
        saved_a, saved_b = cast_tensor(a, input_grad_dtype) if saves_a else None, b if dtype.itemsize < 4 else None
        ctx.save_for_backward(x, weight, mask, hidden, saved_a, saved_b, a_redundant, b_redundant, a_crucial, b_crucial)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_autocast_enabled(device_type := ctx.settings[3]):
            return _compute_gradients(ctx, grad_output)
        with torch.autocast(device_type, enabled=False):
            return _compute_gradients(ctx, grad_output)


# `FusedLoraFunction.apply` without its Python wrapper, which serves only functorch's transforms and the compiler.
apply_fused_lora = super(torch.autograd.Function, FusedLoraFunction).apply  # type: ignore[misc]


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mask, hidden, a, b, a_redundant, b_redundant, a_crucial, b_crucial = ctx.saved_tensors
    needs_x, _, needs_bias, _, _, needs_a, needs_b, _, _ = ctx.needs_input_grad
    (scale, dtype, input_grad_dtype, device_type), (rank_count, in_features) = ctx.settings, a_redundant.shape
    grad_output, rows = grad_output.reshape(-1, b_redundant.shape[0]), x.reshape(-1, in_features)
    if torch.is_grad_enabled():  # a second derivative needs these connected to the inputs
        a, b = concatenate_ranks(a_crucial, a_redundant, 0).to(dtype=dtype), None
        hidden = _apply_mask(rows, mask, dtype) @ a.T
    if b is None:
        b = cast_tensor(concatenate_ranks(b_crucial, b_redundant, 1), dtype)
    grad_y = cast_tensor(grad_output, dtype)
    grad_hidden = _multiply_scaled(grad_y, b, scale)

    grad_x = grad_a = grad_b = None
    if needs_b:
        redundant_hidden = hidden.narrow(1, -rank_count, rank_count)
        if device_type == "cpu" and (torch.compiler.is_compiling() or x.numel() * b.shape[1] >= _MIN_TRANSPOSED_WORK):
            grad_b = _multiply_scaled(redundant_hidden.t(), grad_y, scale).t()
            grad_b = grad_b.to(dtype=b_redundant.dtype, memory_format=torch.contiguous_format)
        else:
            grad_b = _multiply_scaled(grad_y.t(), redundant_hidden, scale)
    if needs_a:
        grad_a = torch.mm(grad_hidden.narrow(1, -rank_count, rank_count).t(), _apply_mask(rows, mask, dtype))
    if needs_x:
        a = cast_tensor(concatenate_ranks(a_crucial, a_redundant, 0) if a is None else a, input_grad_dtype)
        grad_x = cast_tensor(torch.mm(cast_tensor(grad_hidden, input_grad_dtype), a), x.dtype)
        if mask is not None:
            grad_x.mul_(mask)
        if weight is not None:
            grad_x.addmm_(grad_output, weight)
        grad_x = grad_x.view_as(x)
    return grad_x, None, grad_output.sum(0) if needs_bias else None, None, None, grad_a, grad_b, None, None


def compute_small_batch_output(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, scale: float, tensors: LoraTensors, device_type: str
) -> Tensor:
    """`FusedLoraFunction` for float32 ranks, without gradients or dropout. It does not concatenate the ranks."""
    if weight is None:
        y = x.new_zeros(*x.shape[:-1], len(tensors.b_redundant), dtype=torch.float32)
    else:
        y = F.linear(x, weight, bias)
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            _add_adapter_output_(y, x, scale, *tensors)
    else:
        _add_adapter_output_(y, x, scale, *tensors)
    return detach_view_base(y)  # a view that is made without gradients cannot be modified after a checkpointed block


def _add_adapter_output_(
    y: Tensor, x: Tensor, scale: float, a_redundant: Tensor, b_redundant: Tensor, a_crucial: Any, b_crucial: Any
) -> None:
    rows, accumulates_in_y = x.reshape(-1, x.shape[-1]).float(), y.dtype == torch.float32
    hidden = F.linear(rows, a_redundant)
    if accumulates_in_y:
        accumulator = y.view(-1, y.shape[-1]).addmm_(hidden, b_redundant.t(), alpha=scale)
    else:
        accumulator = F.linear(hidden, b_redundant)
    if a_crucial is not None:
        accumulator.addmm_(F.linear(rows, a_crucial), b_crucial.t(), alpha=scale if accumulates_in_y else 1)
    if not accumulates_in_y:
        y.add_(accumulator.view_as(y), alpha=scale)
