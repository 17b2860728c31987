"""Propose locations for a lost target anywhere in the frame, by normalised cross-correlation with its last image."""

import cv2
import numpy as np

from .boxes import clip, enlarge_box, get_centre, get_sides, round_outward

PATCH_AREA = 12**2  # the target is downscaled to at most this many pixels
MAX_IMAGE_AREA = 320 * 240  # and the frame to at most this many
CONTEXT_FACTOR = 1.3  # the patch's size over the box's
DISTANCE_WEIGHT = 0.25  # the correlation that a distant location loses against the last known one


def crop_patch(frame: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a copy of the pixels in and around `box`, in every modality."""
    box = enlarge_box(box, CONTEXT_FACTOR * get_sides(box))
    x1, y1, x2, y2 = clip(round_outward(box), *frame.shape[2:0:-1])
    return frame[:, y1:y2, x1:x2].copy()


def propose_box(frame: np.ndarray, patch: np.ndarray, last_box: np.ndarray, radius: float, rank: int) -> np.ndarray:
    """Return a box of `last_box`'s size at a peak of the correlation between `frame` and `patch`.

    Args:
        frame: Shape (modalities, height, width, 3).
        patch: The result of `crop_patch` in an earlier frame.
        last_box: Where the target was last seen. Its neighbourhood is excluded, since the regular search covers it.
        radius: The distance from `last_box`, in pixels, beyond which locations are penalised.
        rank: 0 selects the highest peak, 1 the next, and so on.
    """
    frame_size, size = np.array(frame.shape[2:0:-1]), get_sides(last_box)
    scale = min(np.sqrt(PATCH_AREA / size.prod()), np.sqrt(MAX_IMAGE_AREA / frame_size.prod()), 1)
    image_size = np.ceil(frame_size * scale).astype(int)
    patch_size = np.minimum((CONTEXT_FACTOR * size * scale).round().clip(3).astype(int), image_size)
    correlations = [
        cv2.matchTemplate(_downscale(image, image_size), _downscale(template, patch_size), cv2.TM_CCOEFF_NORMED)
        for image, template in zip(frame, patch, strict=True)
    ]
    scores = np.mean(correlations, axis=0)
    centres = (np.indices(scores.shape)[::-1].transpose(1, 2, 0) + patch_size / 2) * frame_size / image_size
    squared_distances = np.square(centres - get_centre(last_box)).sum(axis=-1)
    scores -= DISTANCE_WEIGHT * squared_distances / (squared_distances + radius**2)
    peak = get_centre(last_box)
    for _ in range(rank + 1):
        scores[(np.abs(centres - peak) < 0.8 * size).all(axis=-1)] = -np.inf
        peak = centres.reshape(-1, 2)[scores.argmax()]
    return np.concatenate([peak - size / 2, peak + size / 2])


def _downscale(image: np.ndarray, size: np.ndarray) -> np.ndarray:
    return cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA)
