"""scikit-learn's digits as DINOv2 inputs, either as ink on paper or as simulated thermal images."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn import functional as F

IMAGE_SIZE = 56  # 4 × 4 patches
_PALETTE = torch.tensor([[0.0, 0.0, 0.1], [0.4, 0.0, 0.6], [0.9, 0.2, 0.2], [1.0, 0.7, 0.0], [1.0, 1.0, 0.8]])


def load_digit_dataset(thermal: bool) -> dict[str, Tensor]:
    """Return "pixel_values" of shape (1797, 3, IMAGE_SIZE, IMAGE_SIZE) and "labels", in a fixed shuffled order."""
    dataset, generator = load_digits(), torch.Generator().manual_seed(0)
    permutation = torch.randperm(len(dataset.target), generator=generator)
    strokes = torch.tensor(dataset.images, dtype=torch.float32)[permutation, None] / 16
    strokes = F.interpolate(strokes, IMAGE_SIZE, mode="bicubic").clamp(0, 1)
    if thermal:
        # Warm strokes on a non-uniform background, with sensor noise and column stripes, in false colour. They are
        # mirrored, as by the beam splitter of a rig with two cameras.
        strokes = strokes.flip(3)
        background = F.interpolate(torch.rand(len(strokes), 1, 4, 4, generator=generator), IMAGE_SIZE, mode="bicubic")
        noise = torch.randn(strokes.shape, generator=generator) + torch.randn(
            len(strokes), 1, 1, IMAGE_SIZE, generator=generator
        )
        temperature = (0.5 * strokes + 0.45 * background + 0.06 * noise).clamp(0, 1)
        colour_map = F.interpolate(_PALETTE.T[None], 256, mode="linear", align_corners=True)[0].T
        images = colour_map[(temperature[:, 0] * 255).long()].permute(0, 3, 1, 2)
    else:
        images = (1 - strokes).expand(-1, 3, -1, -1)
    return {"pixel_values": ((images - 0.45) / 0.225).contiguous(), "labels": torch.tensor(dataset.target)[permutation]}
