"""The `label` command on videos of textured squares, with a brightness threshold as its detector."""

import cv2
import numpy as np
import pytest

from examples.rgbt_tracker.__main__ import main
from examples.rgbt_tracker.annotations import read_distractors, read_truth
from examples.rgbt_tracker.data.photos import read_photo_dataset
from examples.rgbt_tracker.labelling import dataset
from examples.rgbt_tracker.labelling.linking import link_detections
from examples.rgbt_tracker.training.sampling import load_sequences

from ..helpers import write_video

TEXTURE = cv2.resize(np.random.default_rng(0).integers(120, 256, (6, 6, 3), dtype=np.uint8), (30, 30))


def render_squares(*corners):
    image = np.zeros((96, 160, 3), np.uint8)
    for x, y in corners:
        image[y : y + 30, x : x + 30] = TEXTURE
    return image


class ThresholdDetector:
    def __init__(self, device):
        pass

    def detect_objects(self, frame):
        statistics = cv2.connectedComponentsWithStats((frame[1, ..., 0] > 60).astype(np.uint8))[2][1:]
        return np.array([[x, y, x + w, y + h, 0.95, 1] for x, y, w, h, _ in statistics])


@pytest.fixture
def run_label(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "Detector", ThresholdDetector)
    monkeypatch.setattr(dataset, "KEY_FRAME_STRIDE", 4)
    images = [render_squares((10 + index, 10), (120 - index, 55)) for index in range(41)]
    for camera in ("visible", "thermal"):
        (tmp_path / camera).mkdir()
        for name in "ab":
            write_video(tmp_path / camera / f"{name}.mkv", images)
    directories = [f"--{name}={tmp_path / name}" for name in ("visible", "thermal", "output")]
    return lambda *options: main(["label", *directories, *options])


def test_label_writes_trainable_sequences_and_holds_videos_out(run_label, tmp_path):
    run_label("--test", "b")
    root = tmp_path / "output"
    assert [len(sequence.boxes) for sequence in load_sequences(root, 2)] == [11, 11]
    assert sorted(path.name for path in (root / "testingset").iterdir()) == ["b_00", "b_01"]
    expected = [[10 + index, 10, 30, 30] for index in range(0, 41, 2)]
    np.testing.assert_allclose(read_truth("lasher", root / "testingset" / "b_00"), expected, atol=0.5)
    assert read_distractors(root / "trainingset" / "a_00")[0].tolist() == [2, 112, 55, 30, 30]
    photo_dataset = read_photo_dataset(root / "videos", root / "outlines.json", "train")
    assert {photo.path.parent.parent.name for photo in photo_dataset.photos} == {"a"}
    with pytest.raises(SystemExit, match="already contains sequences"):
        run_label()


def test_label_rejects_an_unknown_video_name(run_label):
    with pytest.raises(SystemExit, match="no video named 'c'"):
        run_label("--validation", "c")


def test_linking_follows_flow_and_not_the_nearest_detection():
    images = [render_squares((10 + 4 * index, 10))[..., 0].copy() for index in range(11)]
    first, last = np.array([[10.0, 10, 40, 40, 0.9, 1]]), np.array([[50.0, 10, 80, 40, 0.9, 1]])
    [track] = link_detections(images, {0: first, 10: np.vstack([first, last])})
    np.testing.assert_allclose(track.boxes[5], [30, 10, 60, 40], atol=1)
    assert link_detections(images, {0: first, 10: first}) == []
    assert link_detections(images, {0: first, 10: np.zeros((0, 6))}) == []
