from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import pytest

from examples.rgbt_tracker.data.video_writer import VideoError, write_video

from ..helpers import limit_file_size

RATE = Fraction(30000, 1001)


@pytest.mark.parametrize("name", ["12:30.mp4", "a.AVI"])
@pytest.mark.parametrize(("width", "height"), [(64, 48), (63, 47), (8192, 32)])
def test_another_program_plays_the_video(tmp_path, monkeypatch, name, width, height):
    monkeypatch.chdir(tmp_path)
    colours = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
    write_video(Path(name), [np.full((height, width, 3), colour, np.uint8) for colour in colours], RATE)
    video = cv2.VideoCapture(str(tmp_path / name))
    assert video.get(cv2.CAP_PROP_FPS) == pytest.approx(float(RATE), abs=0.01)
    for colour in colours:
        image = video.read()[1]
        assert image.shape == (height + height % 2, width + width % 2, 3)
        np.testing.assert_allclose(image.mean(axis=(0, 1))[::-1], colour, atol=5)
    assert not video.grab()


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_full_disk_at_any_point_is_an_error_and_keeps_the_earlier_video(tmp_path, name):
    images = np.random.default_rng(0).integers(0, 256, (20, 128, 128, 3), dtype=np.uint8)
    write_video(path := tmp_path / name, images, RATE)
    written = path.read_bytes()
    for room in (0, len(written) // 2, len(written) - 1):
        with limit_file_size(room), pytest.raises(VideoError, match=rf"{name}: File too large.*disk has free space"):
            write_video(path, images, RATE)
        assert path.read_bytes() == written and list(tmp_path.iterdir()) == [path]


def test_a_size_beyond_the_format_is_reported(tmp_path):
    with pytest.raises(VideoError, match=r"16400×16 pixels.*65500 in \.avi"):
        write_video(tmp_path / "a.mp4", [np.zeros((16, 16400, 3), np.uint8)], RATE)
