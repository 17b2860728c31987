"""The weights that come with the package, on the real DINOv2-small."""

import numpy as np
import pytest

from benchmarks import tracker_footage
from examples.rgbt_tracker.__main__ import main
from examples.rgbt_tracker.annotations import read_boxes
from examples.rgbt_tracker.config import SHIPPED
from examples.rgbt_tracker.export import load_network
from examples.rgbt_tracker.frames import Recording
from examples.rgbt_tracker.network.checkpoints import read_checkpoint
from examples.rgbt_tracker.scoring.metrics import compute_iou
from examples.rgbt_tracker.tracker import REDETECTION_DELAY, Tracker

from .helpers import render_flower_sequence, track_sequence, write_video


@pytest.fixture(scope="module")
def shipped():
    return Tracker(load_network())


def test_shipped_checkpoint_is_a_gola_of_at_most_five_megabytes_with_tokens_for_each_camera():
    checkpoint = read_checkpoint(SHIPPED)
    assert SHIPPED.stat().st_size <= 5e6 and checkpoint.kind == "gola" and checkpoint.architecture.camera_tokens


@pytest.mark.parametrize(
    ("size", "first", "last"),
    [
        ((640, 420), (100, 60, 50, 50), (330, 200, 130, 90)),
        ((1920, 1080), (900, 700, 24, 30), (1050, 620, 24, 30)),
        ((640, 420), (20, 10, 500, 400), (260, 90, 330, 260)),
    ],
    ids=["growing", "small in 1080p", "filling the frame"],
)
def test_shipped_tracker_tracks_with_one_camera(shipped, size, first, last):
    frames, truth = render_flower_sequence(size, first, last)
    boxes = track_sequence(shipped, [frame[:1] for frame in frames], truth[0])[1:]
    still = compute_iou(np.tile(truth[0], (len(boxes), 1)), truth[1:]).mean()
    assert compute_iou(boxes, truth[1:]).mean() > max(0.6, still + 0.15)


def test_default_checkpoint_tracks_with_a_black_visible_video(tmp_path):
    frames, truth = render_flower_sequence((640, 420), (100, 60, 50, 50), (330, 200, 80, 70))
    visible = write_video(tmp_path / "visible.avi", [0 * frame[0] for frame in frames])
    thermal = write_video(tmp_path / "thermal.avi", [frame[1] for frame in frames])
    outputs = f"--output={tmp_path / 'boxes.txt'}", f"--video={tmp_path / 'boxes.mp4'}"
    main(["track", f"--visible={visible}", f"--thermal={thermal}", "--box=100,60,50,50", *outputs])
    assert compute_iou(read_boxes(tmp_path / "boxes.txt"), truth).mean() > 0.7
    assert len(Recording(tmp_path / "boxes.mp4")) == len(frames)


def test_lost_target_is_reported_keeps_its_template_and_is_found_across_the_frame(shipped):
    before, before_truth = render_flower_sequence((640, 420), (100, 60, 50, 50), (104, 62, 50, 50), count=3)
    after, after_truth = render_flower_sequence((640, 420), (480, 300, 50, 50), (484, 302, 50, 50), count=5)
    empty = render_flower_sequence((640, 420), (630, 0, 2, 2), (630, 0, 2, 2), count=1)[0][0]
    target = shipped.start(*before[0], before_truth[0])
    for frame in before[1:]:
        shipped.update(target, *frame)
        assert not target.is_lost
    tokens = target.tokens.clone()
    for _ in range(REDETECTION_DELAY):  # includes a frame in which the template may be updated
        shipped.update(target, *empty)
        assert target.is_lost and target.tokens.equal(tokens)
    boxes = [shipped.update(target, *frame) for frame in after]
    assert not target.is_lost and compute_iou(boxes[-1], after_truth[-1]) > 0.6


def test_thermal_camera_keeps_the_target_after_the_visible_one_fails(shipped):
    frames, truth = render_flower_sequence((640, 420), (100, 60, 50, 50), (220, 130, 60, 60), count=12)
    for frame in frames[3:]:
        frame[0] = 0
    assert compute_iou(track_sequence(shipped, frames, truth[0]), truth).min() > 0.6


@pytest.mark.parametrize("name", ["GTOT/Quarreling", "OTB/Crossing", "OTB/Man"])
def test_real_footage(shipped, shared_data, name):
    frames, truth = tracker_footage.read_sequence(shared_data / "sequences" / name)
    assert compute_iou(track_sequence(shipped, frames, truth[0]), truth)[1:].mean() > 0.6
