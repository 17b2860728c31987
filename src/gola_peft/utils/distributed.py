"""Operations on tensors that FSDP2 may have sharded, and the rejection of unsupported kinds of sharding."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from .internals.deepspeed_internals import is_zero3_parameter, is_zero_partitioned
from .internals.torch_internals import foreach_mul, foreach_mul_
from .internals.transformers_internals import get_tensor_parallel_size


def gather_full_tensor(tensor: Tensor) -> Tensor:
    validate_unflattened(tensor)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return a view of this process's shard, or `tensor` if it is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def compute_total_norm(tensors: list[Tensor]) -> Tensor:
    """Return the float32 norm of all the tensors together, on the first one's device."""
    norms = []
    if unsharded := [tensor.float() for tensor in tensors if not isinstance(tensor, DTensor)]:
        norms.append(torch.nn.utils.get_total_norm(unsharded))
    if sharded := [tensor.float() for tensor in tensors if isinstance(tensor, DTensor)]:
        norm = torch.nn.utils.get_total_norm(sharded)
        norms.append(norm.full_tensor() if isinstance(norm, DTensor) else norm)
    return torch.stack([norm.to(tensors[0].device) for norm in norms]).norm()


def clone_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Copy the tensors, in one operation if none is sharded."""
    if not tensors or any(isinstance(tensor, DTensor) for tensor in tensors):
        return [tensor.clone() for tensor in tensors]
    return list(foreach_mul(tensors, 1))


def average_over_shards(value: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Average `value` over the processes across which FSDP2 has sharded `tensors`, if it has."""
    mesh = next((tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)), None)
    if mesh is None:
        return value
    return DTensor.from_local(value.to(mesh.device_type), mesh, [Partial()] * mesh.ndim).full_tensor() / mesh.size()


def scale_tensors_(tensors: list[Tensor], scale: Tensor) -> None:
    """Multiply the tensors by a scalar that stays on the device, in one operation for each device and dtype."""
    buckets = defaultdict(list)
    for tensor in map(get_local_shard, tensors):
        buckets[tensor.device, tensor.dtype].append(tensor)
    for (device, _), bucket in buckets.items():
        foreach_mul_(bucket, scale.to(device))


def validate_unflattened(parameter: Tensor) -> None:
    if parameter.ndim < 2 or is_zero3_parameter(parameter):
        raise RuntimeError(
            f"The GOLA adapter's weights are flattened shards (one has shape {tuple(parameter.shape)}), as under "
            "ZeRO-3 or FSDP1, where it can be neither trained nor saved whole. Use FSDP2, or ZeRO stage 1 or 2."
        )


def validate_unsharded_base(model: nn.Module) -> None:
    if any(map(is_zero3_parameter, model.parameters())):
        raise ValueError("GOLA does not support DeepSpeed ZeRO-3. Use ZeRO stage 1 or 2, or FSDP2.")
    if (size := get_tensor_parallel_size(model)) > 1:
        raise ValueError(
            f"GOLA does not support transformers' tensor parallelism (tp_size={size}). Load the base without it and "
            "train with FSDP2. For inference, export the adapter with gola_peft.to_lora."
        )


def is_managed_by_deepspeed(parameter: Tensor) -> bool:
    return is_zero_partitioned(parameter) or is_zero3_parameter(parameter)
