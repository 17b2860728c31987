"""Link the detections of key frames into tracks, by optical flow that must agree forwards and backwards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import cv2
import numpy as np

from ..data.boxes import get_sides, to_xywh
from ..scoring.metrics import compute_iou

MIN_LINK_IOU = 0.4  # between a propagated box and a detection, in both directions
MAX_DUPLICATE_IOU = 0.6
POINT_GRID = np.stack(np.meshgrid(*[np.linspace(0.25, 0.75, 4)] * 2), axis=-1).reshape(-1, 2)


@dataclass
class Track:
    start: int  # the index of its first frame
    boxes: list[np.ndarray]  # corners, one for each frame
    scores: list[float]  # one for each key frame
    distractors: list[np.ndarray] = field(default_factory=list)  # frame index, x, y, w, h


def compute_iou_matrix(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of each corner box in `first` with each in `second`."""
    return compute_iou(to_xywh(first[:, None, :4]), to_xywh(second[None, :, :4]))


def suppress_duplicates(detections: np.ndarray) -> np.ndarray:
    """Drop each detection that overlaps one with a higher score."""
    detections = detections[np.argsort(-detections[:, 4])]
    return detections[~(np.tril(compute_iou_matrix(detections, detections), -1) > MAX_DUPLICATE_IOU).any(axis=1)]


def propagate_boxes(images: Sequence[np.ndarray], boxes: np.ndarray) -> np.ndarray:
    """Move each box through `images` by the median flow of its central points. Returns (images, boxes, 4)."""
    path = [boxes]
    for previous, current in pairwise(images):
        points = (path[-1][:, None, :2] + POINT_GRID * get_sides(path[-1])[:, None]).astype(np.float32)
        moved = cv2.calcOpticalFlowPyrLK(previous, current, points.reshape(-1, 2), None, winSize=(11, 11))[0]  # type: ignore[call-overload]
        path.append(path[-1] + np.tile(np.median(moved.reshape(points.shape) - points, axis=1), 2))
    return np.array(path)


def link_interval(
    images: Sequence[np.ndarray], first: np.ndarray, last: np.ndarray
) -> dict[int, tuple[int, np.ndarray]]:
    """Match the detections of the first and last of `images`.

    Returns:
        For each matched index in `first`, its index in `last` and its box in every image.
    """
    if not (len(first) and len(last)):
        return {}
    forward, backward = propagate_boxes(images, first[:, :4]), propagate_boxes(images[::-1], last[:, :4])[::-1]
    iou = np.minimum(compute_iou_matrix(forward[-1], last), compute_iou_matrix(first, backward[0]))
    weights = np.linspace(0, 1, len(images))[:, None]
    links = {}
    for row, column in enumerate(iou.argmax(axis=1)):
        if iou[row, column] >= MIN_LINK_IOU and iou[:, column].argmax() == row:
            links[row] = int(column), (1 - weights) * forward[:, row] + weights * backward[:, column]
    return links


def link_detections(images: Sequence[np.ndarray], detections: dict[int, np.ndarray]) -> list[Track]:
    """Return the tracks through greyscale `images`, given each key frame's rows of x1, y1, x2, y2 and score."""
    detections = {index: suppress_duplicates(rows) for index, rows in detections.items()}
    tracks: list[Track] = []
    active: dict[int, Track] = {}
    for start, end in pairwise(sorted(detections)):
        first, last, continued = detections[start], detections[end], {}
        for row, (column, boxes) in link_interval(images[start : end + 1], first, last).items():
            if row not in active:
                active[row] = Track(start, [boxes[0]], [first[row, 4]])
                tracks.append(active[row])
            track = continued[column] = active[row]
            track.boxes.extend(boxes[1:])
            track.scores.append(last[column, 4])
            track.distractors.extend(np.array([end, *box]) for box in _select_distractors(last, column))
        active = continued
    return tracks


def _select_distractors(detections: np.ndarray, target_index: int) -> np.ndarray:
    """Return the xywh boxes of the objects that have the target's class and about its size, and lie apart from it."""
    target = detections[target_index]
    has_similar_size = np.abs(np.log(get_sides(detections[:, :4]) / get_sides(target[:4]))).max(axis=1) < np.log(2)
    is_apart = compute_iou_matrix(detections, target[None])[:, 0] < 0.1
    return to_xywh(detections[has_similar_size & is_apart & (detections[:, 5] == target[5]), :4])
