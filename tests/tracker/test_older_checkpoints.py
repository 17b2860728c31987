"""Checkpoints written by earlier commits. `checkpoints/6335185` also has the boxes that its commit tracked."""

from pathlib import Path

import numpy as np
import pytest

from examples.rgbt_tracker.annotations import read_boxes
from examples.rgbt_tracker.config import SHIPPED
from examples.rgbt_tracker.export import load_network
from examples.rgbt_tracker.scoring.metrics import compute_iou
from examples.rgbt_tracker.tracker import Tracker

from .helpers import render_flower_sequence, track_sequence

DIRECTORY = Path(__file__).with_name("checkpoints") / "6335185"


@pytest.mark.parametrize("name", ["visible", "gola", "merged"])
def test_checkpoint_of_6335185_tracks_the_same_boxes(frames, name):
    network = load_network(DIRECTORY / f"{name}.safetensors", str(DIRECTORY / "dinov2"))
    boxes = track_sequence(Tracker(network, "cpu", "float32"), frames)
    np.testing.assert_allclose(boxes[1:], read_boxes(DIRECTORY / f"{name}.txt"), atol=0.01)


def test_tinted_checkpoint_of_31842c2_tracks_with_one_camera_or_two():
    tracker = Tracker(load_network(SHIPPED.with_name("photographs.safetensors")))
    assert tracker.architecture.is_tinted
    frames, truth = render_flower_sequence((640, 420), (100, 60, 50, 50), (200, 120, 60, 60), count=10)
    for camera_count in (1, 2):
        assert (
            compute_iou(track_sequence(tracker, [frame[:camera_count] for frame in frames], truth[0]), truth).mean()
            > 0.7
        )
