"""Precision and success as each benchmark defines them: arrays of x, y, w, h in, curves and scores out."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

Measure = Literal["precision", "normalized_precision", "success"]


@dataclass(frozen=True)
class Metric:
    """A curve, the fraction of frames that pass each threshold, and the score that summarises it."""

    key: str
    measure: Measure
    last_threshold: float
    summary: int | Literal["mean", "area"]  # an integer picks one point of the curve
    strict: bool = False  # an error equal to the threshold fails; an overlap equal to it always does

    @property
    def thresholds(self) -> np.ndarray:
        return np.linspace(0, self.last_threshold, 21 if self.measure == "success" else 51)

    def curve(self, values: np.ndarray) -> np.ndarray:
        below = np.searchsorted(np.sort(values), self.thresholds, side="left" if self.strict else "right")
        return (len(values) - below if self.measure == "success" else below) / len(values)

    def score(self, curve: np.ndarray) -> float:
        """In percent."""
        if self.summary == "area":
            return 100 * float(np.trapezoid(curve, self.thresholds))
        return 100 * float(curve.mean() if self.summary == "mean" else curve[self.summary])


@dataclass(frozen=True)
class Protocol:
    """The rules of one benchmark."""

    metrics: tuple[Metric, ...]
    first_frame_is_given: bool = False
    pools_frames: bool = False  # otherwise every sequence weighs the same
    rounds_results: bool = True
    lasher_rules: bool = False  # the truth is rounded, empty results inherit, and unannotated frames are special


_PR = Metric("pr", "precision", 50, summary=20)
_SR = Metric("sr", "success", 1, summary="mean")
_MPR, _MSR = replace(_PR, key="mpr"), replace(_SR, key="msr")
PROTOCOLS = {
    "lasher": Protocol(
        (_PR, Metric("npr", "normalized_precision", 0.5, summary=20), _SR), first_frame_is_given=True, lasher_rules=True
    ),
    "rgbt210": Protocol((_PR, _SR), first_frame_is_given=True),
    "rgbt234": Protocol((_MPR, _MSR)),
    "gtot": Protocol(
        (Metric("mpr", "precision", 25, summary=10, strict=True), Metric("msr", "success", 1, summary="area")),
        pools_frames=True,
    ),
    "vtuav": Protocol((_MPR, _MSR), rounds_results=False),
}


def compute_centre_error(boxes: np.ndarray, truth: np.ndarray, *, normalized: bool = False) -> np.ndarray:
    """The distance between centres, in pixels or, if `normalized`, in the truth's widths and heights."""
    offset = boxes[..., :2] - truth[..., :2] + (boxes[..., 2:] - truth[..., 2:]) / 2
    if normalized:
        offset = offset / (truth[..., 2:] + 1e-8)
    return np.sqrt(offset[..., 0] ** 2 + offset[..., 1] ** 2)


def compute_iou(boxes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Intersection over union; 0 where either box is empty."""
    start = np.maximum(boxes[..., :2], truth[..., :2])
    end = np.minimum(boxes[..., :2] + boxes[..., 2:], truth[..., :2] + truth[..., 2:])
    get_sides = (end - start).clip(min=0)
    intersection = get_sides[..., 0] * get_sides[..., 1]
    union = boxes[..., 2] * boxes[..., 3] + truth[..., 2] * truth[..., 3] - intersection
    return intersection / np.where(intersection > 0, union, 1)


def compute_sequence_curves(protocol: Protocol, boxes: np.ndarray, truths: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric's curve for one sequence. `boxes` is frames × 4; of `truths` × frames × 4 the closer one counts."""
    if protocol.first_frame_is_given:
        boxes = np.concatenate([truths[0, :1], boxes[1:]])
    unannotated = np.zeros(len(boxes), dtype=bool)
    if protocol.lasher_rules:
        has_area = (boxes[:, 2:] > 0).all(axis=1)
        boxes = boxes[np.maximum.accumulate(np.arange(len(boxes)) * has_area)]
        unannotated = (truths[0] <= 0).any(axis=1)
    curves = {}
    for metric in protocol.metrics:
        if metric.measure == "success":
            # Published scores compare float32 overlaps, whose rounding decides ties with a threshold.
            values = compute_iou(boxes, truths).max(axis=0).astype(np.float32)
        else:
            values = compute_centre_error(boxes, truths, normalized=metric.measure == "normalized_precision").min(
                axis=0
            )
        values[unannotated] = -1  # below every threshold: a hit for precision, a miss for success
        curves[metric.key] = metric.curve(values)
    return curves


@dataclass(frozen=True)
class Scores:
    """One tracker's curves on the sequences of one benchmark."""

    protocol: Protocol
    sequences: list[dict[str, np.ndarray]]  # from `compute_sequence_curves`
    lengths: np.ndarray

    def subset(self, chosen: np.ndarray) -> "Scores":
        return Scores(self.protocol, [self.sequences[i] for i in np.flatnonzero(chosen)], self.lengths[chosen])

    def curve(self, metric: Metric) -> np.ndarray:
        weights = self.lengths if self.protocol.pools_frames else None
        return np.average([curves[metric.key] for curves in self.sequences], axis=0, weights=weights)

    def score(self, metric: Metric) -> float:
        return metric.score(self.curve(metric))

    def summary(self) -> dict[str, float]:
        scores = {metric.key: self.score(metric) for metric in self.protocol.metrics}
        return {**scores, "sequences": len(self.lengths), "frames": int(self.lengths.sum())}
