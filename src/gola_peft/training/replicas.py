"""The data-parallel copies of a model, which must apply identical updates."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..utils.internals.torch_internals import foreach_copy_, rebuild_ddp_reducer


class Replicas:
    """No replicas: a single process, or FSDP2, which averages every gradient itself."""

    def get_process_group(self) -> dist.ProcessGroup | None:
        return None

    def allows_extra_backward_pass(self) -> bool:
        """Return whether replay may call `backward`, which runs the parameters' gradient hooks."""
        return True

    def average_tensors_(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its mean over the replicas, in one all-reduce."""
        if (group := self.get_process_group()) is None:
            return
        flat = torch.cat([tensor.flatten().to(tensors[0].device, torch.float32) for tensor in tensors])
        dist.all_reduce(flat, group=group)
        flat /= dist.get_world_size(group)
        chunks = flat.split([tensor.numel() for tensor in tensors])
        foreach_copy_(tensors, [chunk.view(tensor.shape) for tensor, chunk in zip(tensors, chunks, strict=True)])

    def broadcast_object(self, value: Any) -> Any:
        """Return the first replica's `value`."""
        values = [value]
        if (group := self.get_process_group()) is not None:
            dist.broadcast_object_list(values, group=group, group_src=0)
        return values[0]

    def synchronize_parameters(self, parameters: Iterable[Tensor], are_new: bool) -> None:
        """Copy the first replica's values to the others. `are_new` is True if they replaced earlier objects."""


class DdpReplicas(Replicas):
    """The replicas of `DistributedDataParallel`, for as long as that wrapper exists."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._get_ddp = weakref.ref(ddp)

    def get_process_group(self) -> dist.ProcessGroup | None:
        ddp = self._get_ddp()
        return None if ddp is None else ddp.process_group

    def allows_extra_backward_pass(self) -> bool:
        ddp = self._get_ddp()
        return ddp is None or not ddp.static_graph  # a static graph counts each parameter's gradients

    def synchronize_parameters(self, parameters: Iterable[Tensor], are_new: bool) -> None:
        if (ddp := self._get_ddp()) is None:
            return
        for parameter in parameters:
            dist.broadcast(parameter.data, group=ddp.process_group, group_src=0)
        if are_new:
            rebuild_ddp_reducer(ddp)


class DeepSpeedReplicas(Replicas):
    """The replicas of a DeepSpeed engine, at any ZeRO stage."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._process_group = process_group

    def get_process_group(self) -> dist.ProcessGroup | None:
        return self._process_group

    def allows_extra_backward_pass(self) -> bool:
        return False  # the engine's gradient hooks would reduce it with the task's
