"""Augmentation of RGB crops of shape (modalities, side, side, 3) with values from 0 to 255.

`jitter_colour`, `mirror` and `degrade` are the paper's. A sample's crops are ordered search, template, online template.
"""

import cv2
import numpy as np
from numpy.random import Generator

BLACK_HOT_PROBABILITY = 0.15
GREY = np.array([0.299, 0.587, 0.114], dtype=np.float32)


def jitter_colour(rng: Generator, crop: np.ndarray) -> np.ndarray:
    """Scale brightness, contrast and saturation in random order, alike in both modalities. Returns 8-bit values."""
    changes = list(
        zip(rng.permutation(["brightness", "contrast", "saturation"]), rng.uniform(0.6, 1.4, 3), strict=True)
    )
    images = []
    for image in crop:
        for change, factor in changes:
            # Each change interpolates between a pixel and an anchor: black, the mean grey level or its own.
            anchor = np.zeros((3, 4))
            if change == "contrast":
                anchor[:, 3] = GREY @ cv2.mean(image)[:3]
            elif change == "saturation":
                anchor[:, :3] = GREY
            image = cv2.transform(image, factor * np.eye(3, 4) + (1 - factor) * anchor)
            image.clip(0, 255, out=image)
        images.append(cv2.convertScaleAbs(image))
    return np.stack(images)


def mirror_crop(crop: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    side = crop.shape[2]
    return np.stack([cv2.flip(image, 1) for image in crop]), np.array([side - box[2], box[1], side - box[0], box[3]])


def degrade_crops(rng: Generator, crops: list[np.ndarray]) -> None:
    """Turn all of a sample's 8-bit crops grey, solarise them all, or blur them all, in place."""
    kind, radii = rng.choice(["grey", "solarise", "blur"]), rng.uniform(0.1, 2, 2)
    for crop in crops:
        for image, radius in zip(crop, radii, strict=False):
            if kind == "grey":
                image[:] = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
            elif kind == "solarise":
                image[:] = np.minimum(image, 255 - image)
            else:
                image[:] = cv2.GaussianBlur(image, (0, 0), radius)


def jitter_thermal(rng: Generator, crops: list[np.ndarray], deviation: float) -> None:
    """Shift the thermal crops by a heavy-tailed offset of scale `deviation`, and jitter their gain and polarity."""
    shift, gain = deviation * rng.exponential() * rng.standard_normal(2), np.exp(rng.uniform(-0.3, 0.8))
    if rng.random() < BLACK_HOT_PROBABILITY:
        gain = -gain
    level = rng.normal(100, 30) - gain * crops[0][1].mean()
    for crop in crops:
        affine = np.column_stack([np.eye(2), shift * rng.normal(1, 0.3, 2)])
        moved = cv2.warpAffine(crop[1], affine, crop.shape[2:0:-1], borderMode=cv2.BORDER_REFLECT)
        crop[1] = cv2.addWeighted(moved, gain, moved, 0, level)


def fail_camera(rng: Generator, crops: list[np.ndarray]) -> None:
    """Reduce one camera's signal to nothing or to noise, in place: in the search crop, and possibly in templates."""
    camera = 0 if rng.random() < 0.7 else 1
    gain = 0.0 if rng.random() < 0.5 else rng.uniform(0.01, 0.12)
    level = rng.choice([0, rng.uniform(0, 20), rng.uniform(0, 255)], p=[0.4, 0.4, 0.2] if camera == 0 else None)
    deviation = rng.choice([0, rng.uniform(0, 8)])
    failed_crops = [crops[:1], crops[::2], crops][rng.choice(3, p=[0.35, 0.4, 0.25])]
    for crop in failed_crops:
        noise = rng.standard_normal((*crop.shape[1:3], 3 if camera == 0 else 1), dtype=np.float32)
        crop[camera] = (gain * crop[camera] + level + deviation * noise).clip(0, 255)


def occlude_target(rng: Generator, crop: np.ndarray, box: np.ndarray) -> None:
    """Cover up to half of `box` with a strip from another part of the same crop, in place."""
    side, axis = crop.shape[1], rng.integers(2)
    start, end = box[axis], box[axis + 2]
    thickness = (end - start) * rng.uniform(0.2, 0.5)
    start = rng.uniform(start - thickness / 2, end - thickness / 2)
    strip = [slice(None)] * 3
    strip[2 - axis] = slice(max(round(start), 0), max(round(start + thickness), 0))
    crop[tuple(strip)] = np.roll(crop, round(side * rng.uniform(0.35, 0.65)), axis=2 - axis)[tuple(strip)]


def reduce_resolution(rng: Generator, crops: list[np.ndarray]) -> None:
    """Resample every crop as if the target were 8 to 25 pixels wide, in place."""
    scale = rng.uniform(0.22, 0.65)
    for crop in crops:
        for image in crop:
            small = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            image[:] = cv2.resize(small, image.shape[:2])
