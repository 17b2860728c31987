"""Smooth a box's size over time.

A compact tracker's crop is stretched to its last box, so an error in that box's shape would accumulate.
"""

import numpy as np

from .boxes import get_centre, get_sides

SIZE_RATE = 0.45  # the weight of the predicted log size in the moving average, at full confidence
CONFIDENCE_RANGE = (0.4, 0.8)  # the confidences at which that weight is 0 and `SIZE_RATE`
ASPECT_RESTORE_RATE = 0.03  # the weight of the first box's aspect ratio in each frame
AREA_RESTORE_RATE = 0.02  # the weight of the first box's area in each frame


def smooth_box(predicted: np.ndarray, confidence: float, last: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Return a box with the centre of `predicted`, and a size between those of `predicted` and `last`."""
    now, before, original = (np.log(get_sides(box).clip(1)) for box in (predicted, last, first))
    predicted_weight = np.interp(confidence, CONFIDENCE_RANGE, (0, SIZE_RATE))
    area_drift = (before - original).mean()
    aspect_drift = before - original - area_drift
    correction = AREA_RESTORE_RATE * area_drift + ASPECT_RESTORE_RATE * aspect_drift
    size = np.exp(before + predicted_weight * (now - before) - correction)
    return np.concatenate([get_centre(predicted) - size / 2, get_centre(predicted) + size / 2])
