"""The stored form of a teacher's output: its values at a sample of positions.

Every output is viewed with the shape (sample_count, position_count, channel_count).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class TeacherTarget(NamedTuple):
    """One output of the teacher, for one batch.

    Args:
        positions: Shape (sample_count, kept_count). The indices of the stored positions.
        weights: Shape (sample_count, kept_count). Each position's weight in its sample's loss, zero for padding.
        values: Shape (sample_count, kept_count, channel_count), as the output's handler compressed them.
        classes: For logits, the class index of each leading channel of `values`.
    """

    positions: Tensor
    weights: Tensor
    values: Tensor
    classes: Tensor | None = None

    def select_samples(self, indices: Tensor, device: torch.device) -> "TeacherTarget":
        tensors = (None if tensor is None else tensor[indices].to(device, non_blocking=True) for tensor in self)
        return TeacherTarget(*tensors)  # type: ignore[arg-type]


def reshape_to_positions(output: Tensor, sample_count: int) -> Tensor:
    """Reshape to (sample_count, position_count, channel_count). A feature map is taken to be channels-first."""
    if output.ndim > 3 and output.shape[-1] <= max(output.shape[1:-1]):
        output = output.flatten(2).mT
    return output.reshape(sample_count, -1, output.shape[-1] if output.ndim > 1 else 1)


def sample_positions(mask: Tensor, max_count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw up to `max_count` positions per sample where `mask` is True, and return them with their weights."""
    kept_count = max(1, min(max_count, int(mask.sum(1).max())))
    positions = (torch.rand(mask.shape, generator=generator) + mask).topk(kept_count).indices
    return positions, F.normalize(mask.gather(1, positions).float(), 1)


def gather_positions(output: Tensor, positions: Tensor) -> Tensor:
    return output[torch.arange(len(output), device=output.device)[:, None], positions.to(output.device)]
