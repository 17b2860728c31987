"""oneDNN's CPU kernels for inference.

They are custom operators because torch.compile cannot trace oneDNN's tensors, and its own GELU is much slower.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .devices import has_cpu_instructions


def is_fast(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether to use these kernels. Without AVX-512 VNNI some are missing, and the 8-bit sums can saturate."""
    available = torch.backends.mkldnn.is_available() and has_cpu_instructions("avx512_vnni")
    return available and device.type == "cpu" and dtype != torch.float16


def pack(weight: Tensor) -> Tensor:
    """Reorder `weight` into oneDNN's blocked layout once, instead of in every matrix product."""
    weight = weight.cpu()
    if weight.dtype == torch.int8:
        return torch.ops.onednn.qlinear_prepack(weight, None)
    return torch.ops.mkldnn._reorder_linear_weight(weight)


def unpack(packed: Tensor) -> Tensor:
    return packed.to_dense().T.contiguous() if packed.dtype == torch.int8 else packed.to_dense()


@torch.library.custom_op("rgbt_tracker::linear", mutates_args=())
def linear(x: Tensor, packed: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "gelu" if gelu else "none", [], "none")


@torch.library.custom_op("rgbt_tracker::multiply_int8", mutates_args=())
def multiply_int8(rows: Tensor, packed: Tensor, steps: Tensor) -> Tensor:
    """(rows - 128) · weightsᵀ · steps in float32. Rows are uint8: the kernel for int8 can be 1,000 times slower."""
    zeros = torch.zeros_like(steps, dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, 128, packed, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@torch.library.custom_op("rgbt_tracker::gelu_", mutates_args=("x",))
def gelu_(x: Tensor) -> None:
    torch.ops.aten.gelu_(x)


@torch.library.custom_op("rgbt_tracker::attend", mutates_args=())
def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """`model.attend` without gradients. Scores stay in oneDNN's tensors, whose softmax is the faster one."""
    keys = (keys - keys.mean(dim=1, keepdim=True)).mul_((keys.shape[-1] // heads) ** -0.5)
    result = queries.new_empty(queries.shape)
    for sample in zip(queries, keys, values, result, strict=True):
        for q, k, v, out in zip(*(x.chunk(heads, dim=-1) for x in sample), strict=True):
            out.copy_(F.linear(F.linear(q.to_mkldnn(), k).softmax(-1), v.T).to_dense())
    return result


linear.register_fake(lambda x, packed, bias, gelu: x.new_empty(*x.shape[:-1], len(bias)))
multiply_int8.register_fake(lambda rows, packed, steps: steps.new_empty(len(rows), len(steps)))
attend.register_fake(lambda queries, keys, values, heads: queries.new_empty(queries.shape))
