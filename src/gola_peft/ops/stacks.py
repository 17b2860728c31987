"""Read and write two groups of ranks in each of many factors of one shape, in a few tensor operations."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..utils.internals.torch_internals import foreach_copy_
from .batching import disable_autocast, is_launch_bound


class GroupPairs:
    """Two different groups for each factor of a stack."""

    def __init__(self, pairs: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.group_indices, self.device = list(zip(*pairs, strict=True)), device

    @cached_property
    def index(self) -> tuple[Tensor, Tensor]:
        """The tensor indices, of shape (tensor_count,), and the group indices, of shape (2, tensor_count)."""
        index = torch.tensor([range(len(self.group_indices[0])), *self.group_indices], device="cpu").to(
            self.device, non_blocking=True
        )
        return index[0], index[1:]


class GroupStack:
    """Tensors of one shape, each with `num_groups` groups of ranks along `axis`.

    If kernel launch overhead dominates, they are copied into one tensor, and `flush` copies that back. Otherwise only
    the selected groups are accessed, through views.
    """

    def __init__(self, tensors: list[Tensor], axis: int, num_groups: int) -> None:
        self.tensors, self.axis, self.num_groups = tensors, axis, num_groups
        with disable_autocast(tensors[0]):
            self.stacked = torch.stack(tensors) if is_launch_bound(tensors[0]) else None

    def read_groups(self, pairs: GroupPairs) -> Tensor:
        """Return a copy of the selected groups, of shape (2, tensor_count, *group_shape)."""
        if self.stacked is not None:
            return self._view_by_group(self.stacked)[pairs.index]
        with disable_autocast(self.tensors[0]):
            return torch.stack(self._get_group_views(pairs)).unflatten(0, (2, -1))

    def write_groups(self, pairs: GroupPairs, groups: Tensor) -> None:
        if self.stacked is not None:
            self._view_by_group(self.stacked)[pairs.index] = groups
        else:
            foreach_copy_(self._get_group_views(pairs), groups.flatten(0, 1).unbind())

    def flush(self) -> None:
        if self.stacked is not None:
            foreach_copy_(self.tensors, self.stacked.unbind())

    def _view_by_group(self, stacked: Tensor) -> Tensor:
        return stacked.unflatten(1 + self.axis, (self.num_groups, -1)).movedim(1 + self.axis, 1)

    def _get_group_views(self, pairs: GroupPairs) -> list[Tensor]:
        group_size = self.tensors[0].shape[self.axis] // self.num_groups
        return [
            tensor.narrow(self.axis, group_index * group_size, group_size)
            for indices in pairs.group_indices
            for tensor, group_index in zip(self.tensors, indices, strict=True)
        ]
