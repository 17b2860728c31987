"""Group tensors of equal shape, so that many layers take a few operations."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_MAX_LAUNCH_BOUND_CPU_SIZE = 2**13  # elements
# Elements per bucket. On a CPU it should fit the cache, and on an accelerator take few kernel launches.
_CPU_BUCKET_SIZE, _ACCELERATOR_BUCKET_SIZE = 2**20, 2**23


def is_launch_bound(tensor: Tensor) -> bool:
    """Return whether copying this tensor costs less than a few more calls. On an accelerator it does."""
    return not tensor.is_cpu or tensor.numel() <= _MAX_LAUNCH_BOUND_CPU_SIZE


def bucket_by_shape(
    *tensor_lists: Sequence[Tensor], extra_keys: Sequence[Hashable] | None = None
) -> Iterator[list[int]]:
    """Yield buckets of indices at which each list's tensors have the same shape, dtype and device.

    Args:
        tensor_lists: Lists of equal length.
        extra_keys: One for each index. Indices with different keys are in different buckets.
    """
    indices_by_key = defaultdict(list)
    keys = [[(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors] for tensors in tensor_lists]
    for index, key in enumerate(zip(*keys, extra_keys or [None] * len(tensor_lists[0]), strict=True)):
        indices_by_key[key].append(index)
    for indices in indices_by_key.values():
        element_count = max(1, *(tensors[indices[0]].numel() for tensors in tensor_lists))
        bucket_size = _CPU_BUCKET_SIZE if tensor_lists[0][indices[0]].is_cpu else _ACCELERATOR_BUCKET_SIZE
        tensor_count = max(1, bucket_size // element_count)
        yield from (indices[start : start + tensor_count] for start in range(0, len(indices), tensor_count))


def disable_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Disable autocast on the tensor's device. Entering that context is slow, so it is skipped if autocast is off."""
    is_enabled = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return torch.autocast(tensor.device.type, enabled=False) if is_enabled else nullcontext()
