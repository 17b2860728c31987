"""Cut square crops out of frames. A frame is a uint8 RGB array (modalities, height, width, 3), visible first."""

from collections.abc import Callable
from functools import cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from ..config import COMPACT_SEARCH_FACTOR, SEARCH_FACTOR, TEMPLATE_FACTOR, Architecture
from .boxes import Mapping, clip, get_sides, round_outward

MEAN = ((0.485, 0.456, 0.406), (0.449, 0.449, 0.449))
DEVIATION = ((0.229, 0.224, 0.225), (0.226, 0.226, 0.226))


def compute_channel_means(frame: np.ndarray) -> Tensor:
    """The colour that pads a crop, (modalities, 3, 1, 1)."""
    return torch.tensor([cv2.mean(image)[:3] for image in frame])[..., None, None]


def compute_search_mapping(architecture: Architecture, box: np.ndarray, zoom: ArrayLike = (1.0, 1.0)) -> Mapping:
    if architecture.compact:
        return Mapping.from_stretch_factor(box, architecture.search_size, COMPACT_SEARCH_FACTOR, zoom)
    return Mapping.from_context_factor(box, architecture.search_size, SEARCH_FACTOR, zoom)


def compute_template_mapping(architecture: Architecture, box: np.ndarray) -> Mapping:
    if architecture.compact:
        return Mapping.from_stretch_factor(box, architecture.template_size, COMPACT_SEARCH_FACTOR / 2)
    return Mapping.from_context_factor(box, architecture.template_size, TEMPLATE_FACTOR)


def get_crop_function(
    architecture: Architecture,
) -> Callable[[np.ndarray, Mapping, int, Tensor], tuple[Tensor, Mapping]]:
    return crop_antialiased if architecture.compact else crop


def crop(frame: np.ndarray, nominal: Mapping, size: int, fill: Tensor) -> tuple[Tensor, Mapping]:
    """Return (modalities, 3, size, size) values from 0 to 255 on `fill`'s device, and the effective mapping.

    Whole pixels are resized onto whole pixels, so the effective mapping differs slightly from the nominal one.
    """
    height, width = frame.shape[1:3]
    destination = round_outward(clip(nominal.to_crop(np.array([0, 0, width, height])), size, size))
    source = clip(round_outward(nominal.to_image(destination)), width, height)
    pixels = torch.from_numpy(frame[:, source[1] : source[3], source[0] : source[2]])
    pixels = pixels.to(fill.device, non_blocking=True).permute(0, 3, 1, 2)
    # On one thread, torch resizes three channels with a kernel that rounds otherwise. Single planes come out the same
    # in a loader's worker as in the main process.
    planes = pixels.flatten(0, 1)[:, None].float()

    x1, y1, x2, y2 = destination.tolist()
    result = fill.expand(-1, -1, size, size).contiguous(memory_format=torch.channels_last)
    result[..., y1:y2, x1:x2] = F.interpolate(planes, (y2 - y1, x2 - x1), mode="bilinear")[:, 0].unflatten(0, (-1, 3))
    scale = get_sides(destination) / get_sides(source)
    return result, Mapping(scale, destination[:2] - scale * source[:2])


def crop_antialiased(frame: np.ndarray, mapping: Mapping, size: int, fill: Tensor) -> tuple[Tensor, Mapping]:
    """`crop` by exactly this mapping, which matters for a small target, and without the aliasing of a large one.

    It runs on the CPU, where `fill` should lie.
    """
    height, width = frame.shape[1:3]
    source = clip(round_outward(mapping.to_image(np.array([-1, -1, size + 1, size + 1]))), width, height)
    source[:2] = np.minimum(source[:2], (width - 1, height - 1))
    source[2:] = np.maximum(source[2:], source[:2] + 1)
    shrunk = np.ceil(get_sides(source) * np.minimum(1.25 * mapping.scale, 1)).astype(int)
    scale = mapping.scale * get_sides(source) / shrunk
    # OpenCV's coordinates are those of the pixels' centres.
    affine = np.column_stack([np.diag(scale), mapping.to_crop(source)[:2] + (scale - 1) / 2])
    images = []
    for image, colour in zip(
        frame[:, source[1] : source[3], source[0] : source[2]], fill.flatten(1).tolist(), strict=True
    ):
        image = cv2.resize(image, shrunk, interpolation=cv2.INTER_AREA)
        images.append(cv2.warpAffine(image, affine, (size, size), borderValue=colour))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float(), mapping


@cache
def _get_normalisation_statistics(modalities: int, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        statistics = 255 * torch.tensor([MEAN[:modalities], DEVIATION[:modalities]], device=device)[..., None, None]
        return statistics[0], statistics[1]


def standardise(crops: Tensor) -> Tensor:
    """Turn (..., modalities, 3, size, size) values from 0 to 255 into the network's input."""
    mean, deviation = _get_normalisation_statistics(crops.shape[-4], crops.device)
    return (crops - mean).div_(deviation)
