"""Rewrite a merged network so that it computes the same outputs in fewer, larger operations."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import onednn
from .model import Block, Network, attend


def _quantise(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Round float32 rows to int8, or to uint8 around 128, with one step for each. `rows` is overwritten."""
    steps = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp(min=1e-12) / 127
    # Floats near 1.5 · 2²³ are whole numbers, so the sum is rounded, and its lowest byte is the result.
    offset = rows.new_full(rows.shape[-1:], 1.5 * 2**23 + (0 if dtype.is_signed else 128))
    return torch.addcmul(offset, rows, steps.reciprocal(), out=rows).view(torch.int32).to(dtype), steps


class Projection(nn.Module):
    """Linear layers that share an input as one, with the LayerScale or the GELU that follows them.

    With `dtype` int8, weights are rounded for each output channel, and inputs for each token as they come. A float32
    input is then overwritten, and the output is float32. `packed` selects oneDNN's kernels.
    """

    def __init__(
        self, layers: list, dtype: torch.dtype, packed: bool, scale: Tensor | None = None, gelu: bool = False
    ) -> None:
        super().__init__()
        self.dtype, self.packed, self.gelu = dtype, packed, gelu
        weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
        if scale is not None:
            weight, bias = weight * scale[:, None], bias * scale
        if dtype == torch.int8:
            weight, steps = _quantise(weight.float(), dtype)
            self.bias, self.steps = nn.Buffer(bias.float()), nn.Buffer(steps.flatten())
        else:
            weight, self.bias = weight.to(dtype), nn.Buffer(bias.to(dtype))
            if dtype == torch.float32 and not packed:  # MKL is quicker when the outputs' axis is the contiguous one
                weight = weight.T.contiguous().T
        self.weight = nn.Buffer(onednn.pack(weight) if packed else weight)

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights cannot be copied or pickled as they are."""
        weight = onednn.unpack(self.weight) if self.packed else self.weight
        return super().__getstate__() | {"_buffers": self._buffers | {"weight": weight}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.packed:
            self.weight = nn.Buffer(onednn.pack(self.weight))

    def forward(self, x: Tensor) -> Tensor:
        if self.dtype == torch.int8:
            return self._forward_int8(x.flatten(0, 1).float()).unflatten(0, x.shape[:2])
        if self.packed:
            return onednn.linear(x.to(self.dtype), self.weight, self.bias, self.gelu)
        x = F.linear(x.to(self.dtype), self.weight, self.bias)
        return F.gelu(x) if self.gelu else x

    def _forward_int8(self, rows: Tensor) -> Tensor:
        rows, steps = _quantise(rows, torch.uint8 if self.packed else torch.int8)
        if self.packed:
            product = onednn.multiply_int8(rows, self.weight, self.steps)
        else:
            product = torch._int_mm(rows, self.weight.T).float().mul_(self.steps)
        torch.addcmul(self.bias, product, steps, out=product)
        if self.gelu:
            onednn.gelu_(product)
        return product


class FusedBlock(nn.Module):
    """A `Block` whose matrix products run in `dtype`. The residual stream stays in float32, as under autocast."""

    def __init__(self, block: Block, dtype: torch.dtype, int8: bool, packed: bool, last: bool) -> None:
        super().__init__()
        self.heads, self.norm1, self.norm2 = block.heads, deepcopy(block.norm1), deepcopy(block.norm2)
        self.dtype, self.packed = dtype, packed
        project = partial(Projection, dtype=torch.int8 if int8 else dtype, packed=packed)
        q, k, v = block.attn["qkv"].children()
        # The last block needs fewer queries than keys, so it cannot share one product between them.
        self.q = project([q]) if last else None
        self.qkv = project([k, v] if last else [q, k, v])
        self.proj = project([block.attn["proj"]], scale=block.scale1)
        self.fc1 = project([block.mlp["fc1"]], gelu=True)
        self.fc2 = project([block.mlp["fc2"]], scale=block.scale2)

    def forward(self, x: Tensor, keep: int) -> Tensor:
        *queries, k, v = self.qkv(self.norm1(x)).to(self.dtype).split(x.shape[-1], dim=-1)
        x = x[:, -keep:]
        q = queries[0] if self.q is None else self.q(self.norm1(x)).to(self.dtype)  # int8 overwrote the first norm
        x = x + self.proj((onednn.attend if self.packed else attend)(q, k, v, self.heads))
        return x.add_(self.fc2(self.fc1(self.norm2(x))))


@torch.no_grad()
def fuse_network(network: Network, dtype: torch.dtype, int8: bool = False, packed: bool = False) -> Network:
    """A copy of a merged network for inference. A `packed` one runs only where `onednn.is_fast`."""
    blocks: list = list(network.blocks)
    replacements = {
        network.blocks: nn.ModuleList(FusedBlock(block, dtype, int8, packed, block is blocks[-1]) for block in blocks),
        network.patch_embed: Projection([network.patch_embed], torch.float32, packed),
    }
    for mlp in (
        network.head.cls_mlp,
        network.head.reg_mlp,
    ):  # the last layer stays exact: it outputs the box coordinates
        for layer, precision in zip(mlp.layers, (dtype, dtype, torch.float32), strict=True):
            replacements[layer] = Projection([layer], precision, packed)
    return deepcopy(network, memo={id(old): new for old, new in replacements.items()}).requires_grad_(False).eval()
