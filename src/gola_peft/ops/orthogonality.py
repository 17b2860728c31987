"""The penalty's value and gradient. Tensors only.

Every term is sum|XᵀY| for two groups X and Y. With S = sign(XᵀY), its gradients are Y Sᵀ and X S, and its value is
the inner product of X with its gradient, so S is used a tile at a time and never kept.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .batching import disable_autocast

_CPU_TILE_SIZE = 2**18  # elements of S: one tile stays in a core's cache
_ACCELERATOR_TILE_SIZE = 2**23  # accelerators are faster with few, large kernels


def compute_term_gradients(
    groups: Tensor, axis: int, expert_count: int, block_channels: int | None, shift: float
) -> tuple[Tensor, Tensor]:
    """Return the gradient of a batch of terms, shaped like `groups`, and the sum of the terms. Both are float32.

    Args:
        groups: The two groups of each term, of shape (2, term_count, *group_shape).
        axis: The rank axis of `group_shape`: 0 in A, 1 in B.
        expert_count: Above 1, the last axis indexes experts, and a term is the mean over them.
        block_channels: The block size for estimating A terms, or None to compute them exactly.
        shift: See `estimate_gradients`.
    """
    with disable_autocast(groups):
        groups = (groups.movedim(-1, 2) if expert_count > 1 else groups).float().contiguous()
        x, y = groups.flatten(1, 2) if expert_count > 1 else groups.flatten(3)
        if axis == 0 and block_channels is not None and block_channels < x.shape[2]:
            gradient = torch.stack(estimate_gradients(x, y, block_channels, shift))
        else:
            gradient = torch.stack(compute_exact_gradients(x, y))
        value, gradient = (x * gradient[0]).sum(), gradient.reshape(groups.shape)
    if expert_count > 1:
        return gradient.movedim(2, -1).contiguous() / expert_count, value / expert_count
    return gradient, value


def bound_by_task_gradient_(
    gradient: Tensor, task_gradient: Tensor, rms_fraction: float, max_fraction: float
) -> Tensor:
    """Rescale the penalty's gradient, in place, to an elementwise fraction of the task gradient's magnitude.

    Args:
        gradient: Shape (2, term_count, *group_shape).
        task_gradient: The same shape.
        rms_fraction: The root mean square of the fractions in each group, before clamping.
        max_fraction: The largest absolute fraction.
    """
    norms = torch.linalg.vector_norm(gradient, dim=[*range(2, gradient.ndim)], keepdim=True).clamp_(min=1e-30)
    fractions = gradient.mul_(rms_fraction * gradient.shape[2:].numel() ** 0.5 / norms)
    return fractions.clamp_(-max_fraction, max_fraction).mul_(task_gradient.abs())


def sample_group_pairs(
    group_counts: Sequence[int], pair_count: int, rng: np.random.Generator
) -> list[list[tuple[int, int]]]:
    """For each entry of `group_counts`, sample `pair_count` distinct pairs of groups, or all if there are fewer."""
    sampled_pairs = {}
    for num_groups in sorted(set(group_counts)):
        all_pairs = list(itertools.combinations(range(num_groups), 2))
        pair_indices = rng.random((group_counts.count(num_groups), len(all_pairs))).argsort(axis=1)[:, :pair_count]
        sampled_pairs[num_groups] = iter([[all_pairs[index] for index in row] for row in pair_indices.tolist()])
    return [next(sampled_pairs[num_groups]) for num_groups in group_counts]


def compute_exact_gradients(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of sum|XᵀY| for each pair in `x` and `y`, both of shape (batch_size, depth, width)."""
    batch_size, _, width = x.shape
    tile_size = _CPU_TILE_SIZE if x.device.type == "cpu" else _ACCELERATOR_TILE_SIZE
    if batch_size * width**2 <= tile_size:
        return _compute_tile_gradients(x, y)
    if width**2 <= tile_size:
        chunk_gradients = map(_compute_tile_gradients, x.split(tile_size // width**2), y.split(tile_size // width**2))
        grad_x, grad_y = map(torch.cat, zip(*chunk_gradients, strict=True))
        return grad_x, grad_y
    grad_x, grad_y, tile_width = torch.zeros_like(x), torch.zeros_like(y), math.isqrt(tile_size)
    for index, row, column in itertools.product(
        range(batch_size), range(0, width, tile_width), range(0, width, tile_width)
    ):
        x_slice, y_slice = (
            (slice(index, index + 1), slice(None), slice(start, start + tile_width)) for start in (row, column)
        )
        tile_grad_x, tile_grad_y = _compute_tile_gradients(x[x_slice], y[y_slice])
        grad_x[x_slice].add_(tile_grad_x)
        grad_y[y_slice].add_(tile_grad_y)
    return grad_x, grad_y


def _compute_tile_gradients(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    signs = torch.bmm(x.mT, y).sign_()
    if x.shape[1] > x.shape[2]:  # B's groups are tall, and a product with long rows is several times faster
        return torch.bmm(signs, y.mT).mT, torch.bmm(signs.mT, x.mT).mT
    return torch.bmm(y, signs.mT), torch.bmm(x, signs)


def estimate_gradients(x: Tensor, y: Tensor, block_channels: int, shift: float) -> tuple[Tensor, Tensor]:
    """Estimate `compute_exact_gradients` in time linear in the width.

    The channels are padded with zeros and split into blocks, Y's after a cyclic shift. Only blocks with the same index
    are multiplied, so any two channels are paired with probability 1 / block_count.

    Args:
        x: Shape (batch_size, depth, width).
        y: The same shape.
        block_channels: The maximum block size.
        shift: Y's shift, as a fraction of the padded width. The estimate is unbiased if it is uniform in [0, 1).
    """
    batch_size, depth, width = x.shape
    block_count = math.ceil(width / block_channels)
    block_size = math.ceil(width / block_count)
    padded_width = block_count * block_size
    offset = int(shift * padded_width)
    if padded_width > width:
        x, y = F.pad(x, (0, padded_width - width)), F.pad(y, (0, padded_width - width))
    x, y = (
        tensor.view(batch_size, depth, block_count, block_size).transpose(1, 2).flatten(0, 1)
        for tensor in (x, y.roll(offset, 2))
    )
    grad_x, grad_y = (
        tensor.view(batch_size, block_count, depth, block_size).transpose(1, 2).flatten(2).mul_(block_count)
        for tensor in compute_exact_gradients(x, y)
    )
    return grad_x[..., :width], grad_y.roll(-offset, 2)[..., :width]
