"""The tracking network: DINOv2 over the templates and the search region together, then a head for each cell.

Modules are named as in the authors' checkpoints.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import NEUTRAL_THERMAL_VALUE, PATCH, Architecture
from ..data.crops import DEVIATION, MEAN

ADAPTED_LAYERS = ["qkv.q", "qkv.k", "qkv.v", "attn.proj", "mlp.fc1", "mlp.fc2"]
TRAINED_MODULES = ["head", "token_type_embed"]
# The weights with which a tinted network adds the thermal image to the red, green and blue channels.
TINT = (0.8, 0.0, 0.5)
NEUTRAL_THERMAL_INPUT = (NEUTRAL_THERMAL_VALUE / 255 - MEAN[1][0]) / DEVIATION[1][0]


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """Unmasked attention over (batch, tokens, width) tensors."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    if not (q.is_cpu and q.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    # PyTorch's fused kernel does not use every CPU's bfloat16 instructions, and its matrix products do.
    # Long sequences go one head at a time, so that the scores stay in the cache.
    k = k - k.mean(dim=2, keepdim=True)  # the softmax is unchanged, and smaller scores lose less to rounding
    step = heads if k.shape[2] <= 256 else 1
    groups = zip((q * q.shape[-1] ** -0.5).split(step, 1), k.split(step, 1), v.split(step, 1), strict=True)
    return torch.cat([((q @ k.mT).softmax(-1) @ v).transpose(1, 2) for q, k, v in groups], dim=2).flatten(2)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.drop_path = 0.0
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        qkv = nn.ModuleDict({name: nn.Linear(width, width) for name in "qkv"})
        self.attn = nn.ModuleDict({"qkv": qkv, "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.scale1 = nn.Parameter(torch.ones(width))
        self.scale2 = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, keep: int) -> Tensor:
        """Return the last `keep` tokens, which attend to all of them."""
        q, k, v = self.attn["qkv"].children()
        normed = self.norm1(x)
        attended = attend(q(normed[:, -keep:]), k(normed), v(normed), self.heads)
        x = self._add_residual(x[:, -keep:], self.attn["proj"](attended), self.scale1)
        return self._add_residual(x, self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x)))), self.scale2)

    def _add_residual(self, x: Tensor, branch: Tensor, scale: Tensor) -> Tensor:
        if self.training and self.drop_path:
            scale = scale * F.dropout(x.new_ones(len(x), 1, 1), self.drop_path)
        return torch.addcmul(x, branch, scale)


class MLP(nn.Module):
    def __init__(self, width: int, outputs: int, prior: float) -> None:
        super().__init__()
        last = nn.Linear(width, outputs)
        nn.init.constant_(last.bias, math.log(prior / (1 - prior)))
        self.layers = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width), last])

    def forward(self, x: Tensor) -> Tensor:
        first, second, last = self.layers
        return last(F.gelu(second(F.gelu(first(x)))))


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # A centred target covers about 1/16 of the cells and reaches 1/8 of the crop in each direction.
        self.cls_mlp = MLP(width, 1, prior=1 / 16)
        self.reg_mlp = MLP(width, 4, prior=1 / 8)

    def forward(self, cells: Tensor, margin: int = 0) -> tuple[Tensor, Tensor]:
        grid = cells.shape[-2] + 2 * margin
        steps = (torch.arange(margin, grid - margin, device=cells.device) + 0.5) / grid
        centres = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)
        extent = self.reg_mlp(cells).float().sigmoid()
        boxes = torch.cat([centres - extent[..., :2], centres + extent[..., 2:]], dim=-1)
        return self.cls_mlp(cells).float().squeeze(-1), boxes


class Network(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.grid = architecture.search_size // PATCH
        width = architecture.width
        self.patch_embed = nn.Linear(3 * PATCH**2, width)
        self.positions = nn.Parameter(torch.zeros(self.grid, self.grid, width))
        # Background and foreground for each template, then the search region. `camera_tokens` has a set per camera.
        self.type_count = 2 * architecture.templates + 1
        self.token_type_embed = nn.Embedding(self.type_count * (2 if architecture.camera_tokens else 1), width)
        nn.init.normal_(self.token_type_embed.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(width, architecture.heads) for _ in range(architecture.depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.head = Head(width)

    def forward(self, templates: Tensor, masks: Tensor, search: Tensor) -> tuple[Tensor, Tensor]:
        """Score each cell of the search region and predict a box from it.

        Args:
            templates: standardised crops (batch, templates, modalities, 3, side, side), initial then online.
            masks: their foreground cells, (batch, templates, side / 14, side / 14), 0 or 1.
            search: standardised crops (batch, modalities, 3, 2 · side, 2 · side).

        Returns:
            Logits (batch, grid, grid), and corners (batch, grid, grid, 4) as fractions of the crop.
        """
        return self.predict_cells(self.embed_templates(templates, masks), search)

    def embed_templates(self, templates: Tensor, masks: Tensor) -> Tensor:
        first_rows = 2 * torch.arange(masks.shape[1], device=masks.device)
        return self._embed(templates, (masks + first_rows[:, None, None]).unsqueeze(2))

    def predict_cells(self, template_tokens: Tensor, search: Tensor, margin: int = 0) -> tuple[Tensor, Tensor]:
        """`forward` with the templates embedded, for the cells that are at least `margin` from the edge."""
        search_type = torch.full((1, 1, 1), self.type_count - 1, device=search.device)
        camera_count = search.shape[1] if self.architecture.camera_tokens else 1
        side, cell_count = self.grid - 2 * margin, camera_count * self.grid**2
        # Attention ignores order, so the tokens that the head reads go last, and the last block computes no others.
        # They are the search tokens of the last `camera_count` modalities.
        x = torch.cat([template_tokens, self._embed(search, search_type)], dim=1)
        if margin:
            before, cells = x[:, :-cell_count], x[:, -cell_count:].unflatten(1, (camera_count, self.grid, -1))
            top, middle, bottom = cells.split([margin, side, margin], dim=2)
            left, inner, right = middle.split([margin, side, margin], dim=3)
            x = torch.cat([before, *(part.flatten(1, 3) for part in (top, bottom, left, right, inner))], dim=1)
        for block in self.blocks:
            x = block(x, camera_count * side**2 if block is self.blocks[-1] else x.shape[1])
        logits, boxes = self.head(self.norm(x).unflatten(1, (camera_count, side, side)), margin)
        if camera_count == 1:
            return logits[:, 0], boxes[:, 0]
        # Weight each camera by the softmax of its peak logit. Border cells are excluded, so `margin` changes nothing.
        inner_logits = logits if margin else logits[..., 1:-1, 1:-1]
        weights = inner_logits.amax((2, 3), keepdim=True).softmax(1)
        return (weights * logits).sum(1), (weights[..., None] * boxes).sum(1)

    def _embed(self, images: Tensor, types: Tensor) -> Tensor:
        if self.architecture.camera_tokens:
            types = types + self.type_count * torch.arange(images.shape[-4], device=images.device)[:, None, None]
        if self.architecture.is_tinted:
            visible, temperature = images[..., :1, :, :, :], images[..., 1:, :, :, :].mean(-3, keepdim=True)
            images = visible + torch.cat([share * (temperature - NEUTRAL_THERMAL_INPUT) for share in TINT], dim=-3)
        grid = images.shape[-1] // PATCH
        patches = images.reshape(-1, 3, grid, PATCH, grid, PATCH).permute(0, 2, 4, 1, 3, 5)
        tokens = self.patch_embed(patches.reshape(*images.shape[:-3], grid, grid, -1))
        return (tokens + self.positions[:grid, :grid] + self.token_type_embed(types)).flatten(1, -2)
