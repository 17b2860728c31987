import math
from itertools import pairwise
from statistics import fmean

import numpy as np
import pytest

from examples.rgbt_tracker.scoring.metrics import PROTOCOLS, Scores, compute_iou, compute_sequence_curves


def compute_summary(dataset, sequences):
    protocol = PROTOCOLS[dataset]
    curves = [
        compute_sequence_curves(protocol, np.array(b, dtype=float), np.array(t, dtype=float)) for b, t in sequences
    ]
    return Scores(protocol, curves, np.array([len(boxes) for boxes, _ in sequences])).summary()


def pixels(box):
    x, y, w, h = box
    return {(column, row) for column in range(x, x + w) for row in range(y, y + h)}


def compute_reference_iou(box, truth):
    a, b = pixels(box), pixels(truth)
    return float(np.float32(len(a & b) / max(len(a | b), 1)))


def compute_reference_error(box, truth, width=1, height=1):
    dx = (box[0] + box[2] / 2) - (truth[0] + truth[2] / 2)
    dy = (box[1] + box[3] / 2) - (truth[1] + truth[3] / 2)
    return math.sqrt((dx / width) ** 2 + (dy / height) ** 2)


def compute_reference_frames(dataset, boxes, truths):
    """Per frame: precise, precise when normalised, and successful at each of the 21 thresholds."""
    boxes, frames = list(boxes), []
    for i, true in enumerate(zip(*truths, strict=True)):
        if i == 0 and dataset in ("lasher", "rgbt210"):
            boxes[0] = true[0]
        elif dataset == "lasher" and min(boxes[i][2:]) <= 0:
            boxes[i] = boxes[i - 1]
        if dataset == "lasher" and min(true[0]) <= 0:
            frames.append([True, True] + [False] * 21)
            continue
        error = min(compute_reference_error(boxes[i], truth) for truth in true)
        relative = compute_reference_error(boxes[i], true[0], true[0][2] + 1e-8, true[0][3] + 1e-8)
        iou = max(compute_reference_iou(boxes[i], truth) for truth in true)
        precise = error < 5 if dataset == "gtot" else error <= 20
        frames.append([precise, relative <= 0.2] + [iou > step * 0.05 for step in range(21)])
    return frames


def compute_reference_scores(dataset, sequences):
    frames = [compute_reference_frames(dataset, boxes, truths) for boxes, truths in sequences]
    if dataset == "gtot":
        precision, _, *success = 100 * np.concatenate(frames).mean(axis=0)
        return {"mpr": precision, "msr": sum(0.05 * (a + b) / 2 for a, b in pairwise(success))}
    precision, normalized, *success = 100 * np.mean([np.mean(f, axis=0) for f in frames], axis=0)
    if dataset in ("rgbt234", "vtuav"):
        return {"mpr": precision, "msr": fmean(success)}
    return {"pr": precision, "sr": fmean(success)} | ({"npr": normalized} if dataset == "lasher" else {})


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("dataset", PROTOCOLS)
def test_scores_match_the_literal_definitions(dataset, seed):
    """Small integer boxes make ties, empty results and unannotated frames common."""
    random, sequences = np.random.default_rng(seed), []
    for length in random.integers(1, 60, size=4):
        truth = random.integers(0, 16, size=(length, 4))
        other = truth + random.integers(0, 3, size=(length, 4))
        spread = random.choice([0, 1, 4, 25], size=(length, 1))
        boxes = truth + random.integers(-spread, spread + 1, size=(length, 4))
        truths = [truth.tolist(), other.tolist()] if dataset in ("rgbt234", "gtot", "vtuav") else [truth.tolist()]
        sequences.append((boxes.tolist(), truths))
    counts = {"sequences": 4, "frames": sum(len(boxes) for boxes, _ in sequences)}
    assert compute_summary(dataset, sequences) == pytest.approx(
        compute_reference_scores(dataset, sequences) | counts, abs=1e-9
    )


@pytest.mark.parametrize(
    ("dataset", "key", "expected"), [("lasher", "sr", 2000 / 21), ("rgbt234", "msr", 2000 / 21), ("gtot", "msr", 97.5)]
)
def test_a_perfect_tracker_misses_the_last_threshold(dataset, key, expected):
    truth = [[5, 5, 10, 10]] * 3
    assert compute_summary(dataset, [(truth, [truth])])[key] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("dataset", "shift", "expected"), [("rgbt234", 20, 100), ("rgbt234", 21, 0), ("gtot", 4, 100), ("gtot", 5, 0)]
)
def test_an_error_on_the_threshold_fails_only_on_gtot(dataset, shift, expected):
    assert compute_summary(dataset, [([[5 + shift, 5, 10, 10]], [[[5, 5, 10, 10]]])])["mpr"] == expected


def test_empty_boxes_overlap_nothing():
    boxes = np.array([[0.0, 0, 0, 0], [5, 5, -2, -2], [0, 0, -4, 4]])
    truth = np.array([[0.0, 0, 0, 0], [0, 0, 9, 9], [0, 0, 4, 4]])
    assert compute_iou(boxes, truth).tolist() == [0, 0, 0]
