from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from examples.rgbt_tracker.data.video_reader import VideoReader
from examples.rgbt_tracker.frames import Recording

from ..helpers import encode

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 48, 64, 3), dtype=np.uint8)


@pytest.mark.parametrize("stored", ["gray16le", "gray12le", "gray10le", "yuv444p16le", "yuv420p16le", "gbrp16le"])
def test_radiometric_video_matches_its_image_files(tmp_path, stored):
    counts = np.random.default_rng(0).integers(700, 900, (3, 48, 64), dtype=np.uint16)
    for index, image in enumerate(counts):
        cv2.imwrite(tmp_path / f"{index}.png", image)
    images, layout = counts, stored
    if stored.startswith("yuv"):
        images, layout = [np.dstack([y, *np.full((2, *y.shape), 2**15, np.uint16)]) for y in counts], "yuv444p16le"
    elif stored.startswith("gbr"):
        images = counts[..., None].repeat(3, axis=-1)
    frames = list(Recording(encode(tmp_path / "thermal.mkv", images, layout, stored)))
    np.testing.assert_array_equal(frames, list(Recording(tmp_path)))
    assert len(np.unique(frames[0])) > 190


def test_ten_bit_colour_keeps_its_brightness(tmp_path):
    image = np.full((48, 64, 3), (90, 60, 40), np.uint8)
    image[:, 32:] = (40, 70, 100)
    (frame,) = Recording(encode(tmp_path / "phone.mkv", [image], stored="yuv444p10le"))
    np.testing.assert_allclose(frame[0].astype(int), image, atol=2)


@pytest.mark.parametrize("name", ["12:30:05.mkv", "cam:1.mkv", "take%03d.mkv", "-é 夜 #1?.mkv"])
def test_any_name_is_a_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "video.mkv", IMAGES).rename(name)
    np.testing.assert_array_equal(list(VideoReader(Path(name))), IMAGES)


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_video_is_rotated_by_its_display_matrix(tmp_path, turns, hflip):
    path = encode(tmp_path / "video.mov", IMAGES, stored="rgb24", codec="png", rotation=90 * turns, hflip=hflip)
    expected = np.rot90(IMAGES, turns, axes=(1, 2))
    np.testing.assert_array_equal(list(VideoReader(path)), expected[:, :, ::-1] if hflip else expected)


def write_damaged_video(tmp_path, index):
    path = encode(tmp_path / "video.mov", IMAGES, stored="rgb24", codec="png")
    with av.open(path) as container:
        packet = bytes(list(container.demux())[index])
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet))))
    return path


def test_a_damaged_frame_is_named_and_not_skipped(tmp_path):
    with pytest.raises(ValueError, match="first frame is damaged"):
        VideoReader(write_damaged_video(tmp_path, 0))
    images = iter(video := VideoReader(write_damaged_video(tmp_path, 1)))
    assert video.length == 3 and (next(images) == IMAGES[0]).all()
    with pytest.raises(ValueError, match=r"Frame 2 of .*video\.mov cannot be decoded"):
        next(images)


@pytest.mark.parametrize(("name", "text"), [("empty.mp4", ""), ("init.txt", "1,2,3,4\n" * 500)], ids=["empty", "text"])
def test_other_files_are_not_videos(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="not a video"):
        VideoReader(tmp_path / name)
