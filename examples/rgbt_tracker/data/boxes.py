"""Geometry of boxes, which are continuous pixel corners (x1, y1, x2, y2) unless they are called xywh."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..config import PATCH


def to_corners(xywh: ArrayLike) -> np.ndarray:
    boxes = np.array(xywh, dtype=np.float64)
    boxes[..., 2:] += boxes[..., :2]
    return boxes


def to_xywh(box: np.ndarray) -> np.ndarray:
    return np.concatenate([box[..., :2], get_sides(box)], axis=-1)


def get_sides(box: np.ndarray) -> np.ndarray:
    return box[..., 2:] - box[..., :2]


def get_centre(box: np.ndarray) -> np.ndarray:
    return (box[:2] + box[2:]) / 2


def is_valid(box: np.ndarray) -> np.ndarray:
    return get_sides(box).min(axis=-1) > 0


def clip(box: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.minimum(np.maximum(box, 0), (width, height, width, height))


def enlarge_box(box: np.ndarray, least: ArrayLike) -> np.ndarray:
    """Grow each side to at least `least` about the centre."""
    half = np.maximum(get_sides(box), least) / 2
    return np.concatenate([get_centre(box) - half, get_centre(box) + half])


def round_outward(box: np.ndarray) -> np.ndarray:
    return np.floor(box + np.array([0, 0, 0.9999, 0.9999])).astype(np.int64)


def compute_cell_mask(box: np.ndarray, size: int) -> np.ndarray:
    """Which patches of a crop of side `size` the box touches, as a grid of 0 and 1."""
    grid = size // PATCH
    x1, y1, x2, y2 = clip(round_outward(box / PATCH), grid, grid)
    cells = np.zeros((grid, grid), dtype=np.int64)
    cells[y1:y2, x1:x2] = 1
    return cells


@dataclass(frozen=True)
class Mapping:
    """crop = scale · image + shift, per axis."""

    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def from_context_factor(cls, box: np.ndarray, size: int, factor: float, zoom: ArrayLike = (1.0, 1.0)) -> "Mapping":
        """Centre `box` in a crop of side `size` that is about `factor` times as wide as the box."""
        padded = get_sides(box) + (factor - 1) * get_sides(box).mean()
        scale = size / np.sqrt(padded.prod()) * np.asarray(zoom)
        return cls(scale, size / 2 - scale * get_centre(box))

    @classmethod
    def from_stretch_factor(cls, box: np.ndarray, size: int, factor: float, zoom: ArrayLike = (1.0, 1.0)) -> "Mapping":
        """Centre `box` in a crop that is `factor` times its width and `factor` times its height."""
        scale = size / (factor * get_sides(box)) * np.asarray(zoom)
        return cls(scale, size / 2 - scale * get_centre(box))

    def to_crop(self, box: np.ndarray) -> np.ndarray:
        return (box.reshape(2, 2) * self.scale + self.shift).ravel()

    def to_image(self, box: np.ndarray) -> np.ndarray:
        return ((box.reshape(2, 2) - self.shift) / self.scale).ravel()
