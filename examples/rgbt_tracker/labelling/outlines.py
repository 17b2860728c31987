"""Describe key frames in COCO's format, so that `generate --photos` can compose scenes from their objects."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from ..data.boxes import to_xywh

CATEGORIES = ("person", "object", "region")
PERSON_CLASS = 1  # in COCO
MIN_OUTLINE_SCORE = 0.9
REGIONS_PER_FRAME = 6


def outline_objects(rng: Generator, frame: np.ndarray, detections: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield annotations for a frame's confident detections, and for random textured regions as generic objects."""
    for row in detections[detections[:, 4] >= MIN_OUTLINE_SCORE]:
        is_person = row[5] == PERSON_CLASS
        polygon = _segment_warm_object(frame[1, ..., 0], row[:4]) if is_person else None
        yield _make_annotation("person" if is_person else "object", to_xywh(row[:4]), polygon)
    for _ in range(REGIONS_PER_FRAME):
        size = np.minimum(rng.uniform(40, 110) * np.exp(rng.normal(0, 0.25, 2)), frame.shape[2:0:-1])
        corner = rng.uniform(0, frame.shape[2:0:-1] - size)
        (x1, y1), (x2, y2) = corner.astype(int), (corner + size).astype(int)
        if frame[0, y1:y2, x1:x2].std() > 20:
            yield _make_annotation("region", np.concatenate([corner, size]), corner + size * _sample_shape(rng))


def _make_annotation(category: str, xywh: np.ndarray, polygon: np.ndarray | None) -> dict[str, Any]:
    segmentation = [] if polygon is None else [polygon.round(1).ravel().tolist()]
    return {"category_id": CATEGORIES.index(category), "bbox": xywh.round(1).tolist(), "segmentation": segmentation}


def _segment_warm_object(thermal: np.ndarray, box: np.ndarray) -> np.ndarray | None:
    """Return the contour of the largest warm component in `box`, if it spans the box and fills part of it."""
    x1, y1, x2, y2 = box.round().astype(int)
    if min(x2 - x1, y2 - y1) < 8:
        return None
    region = cv2.sqrt(thermal[y1:y2, x1:x2].astype(np.float32))  # so that cooler clothes count as warm
    mask = cv2.threshold(cv2.convertScaleAbs(region, alpha=15), 0, 1, cv2.THRESH_OTSU)[1]
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    if not contours:
        return None
    contour = max(contours, key=cv2.contourArea)
    spans_box = (np.divide(cv2.boundingRect(contour)[2:], mask.shape[::-1]) > 0.8).all()
    return (
        contour[:, 0] + (x1 + 0.5, y1 + 0.5)
        if spans_box and 0.3 < cv2.contourArea(contour) / mask.size < 0.75
        else None
    )


def _sample_shape(rng: Generator) -> np.ndarray:
    """Return a polygon that spans the unit square: an ellipse or a rounded rectangle, with random lobes."""
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    phases = np.arange(2, 6) * angles[:, None] + rng.uniform(0, 2 * np.pi, 4)
    radii = np.exp(np.sin(phases) @ rng.normal(0, rng.choice([0, 0.06, 0.18]), 4))
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    points = radii[:, None] * np.sign(circle) * np.abs(circle) ** rng.choice([0.3, 0.7, 1, 1])
    return (points - points.min(axis=0)) / np.ptp(points, axis=0)
