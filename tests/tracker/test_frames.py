from fractions import Fraction

import cv2
import numpy as np
import pytest
from PIL import Image

from examples.rgbt_tracker.frames import FrameSource, Recording, read_image, stack_images

from .helpers import encode


def test_a_small_16_bit_thermal_image_is_stretched_and_resized(tmp_path):
    cv2.imwrite(tmp_path / "0.png", np.tile(np.linspace(7000, 7200, 128).astype(np.uint16), (96, 1)))
    frame = stack_images([np.zeros((192, 256, 3), np.uint8), next(iter(FrameSource(tmp_path)))])
    assert frame.shape == (2, 192, 256, 3) and frame.dtype == np.uint8
    np.testing.assert_allclose(frame[1, 50, :, 2], np.linspace(0, 255, 256), atol=4)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint32", "int16", "uint16"])
def test_a_tiff_of_any_depth_is_read(tmp_path, dtype, channels):
    counts = np.random.default_rng(0).integers(7000, 7200, (24, 32, channels))
    cv2.imwrite(tmp_path / "0.tiff", counts.astype(dtype))
    (frame,) = Recording(tmp_path)
    np.testing.assert_array_equal(frame, stack_images([counts[..., 2::-1]]))


@pytest.mark.filterwarnings("error")
def test_dead_pixels_do_not_flatten_a_float_image():
    image = np.tile(np.linspace(20, 37, 64, dtype=np.float32), (48, 1))
    image[0], image[2], image[4] = np.nan, np.inf, -np.inf
    np.testing.assert_allclose(stack_images([image])[0, 9, :, 0], np.linspace(0, 255, 64), atol=5)
    assert not stack_images([np.full((4, 4), np.nan)]).any()


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_image_is_rotated_by_its_exif_orientation(tmp_path, name):
    image, exif = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8), Image.Exif()
    exif[0x0112] = 6  # the orientation: a quarter turn clockwise
    Image.fromarray(image).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.rot90(image, -1))


def test_frames_named_by_timestamps_come_in_time_order(tmp_path):
    for index in range(12):
        cv2.imwrite(tmp_path / f"{9 + index / 8}.png", np.full((4, 4), index, np.uint8))
    assert [frame.max() for frame in Recording(tmp_path)] == list(range(12))


def test_a_video_rotated_by_its_metadata_pairs_only_with_one_of_the_same_orientation(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), dtype=np.uint8)
    turned = encode(tmp_path / "turned.mov", images, stored="rgb24", codec="png", rotation=90)
    with pytest.raises(ValueError, match=r"turned\.mov is 48×64 but .*flat\.mkv is 64×48.*metadata"):
        list(Recording(turned, encode(tmp_path / "flat.mkv", images)))
    frame, _ = Recording(turned, encode(tmp_path / "upright.mkv", np.rot90(images, axes=(1, 2))))
    np.testing.assert_array_equal(frame[0], frame[1])


@pytest.mark.parametrize(("visible", "thermal"), [((64, 80), (80, 64)), ((72, 80), (80, 72)), ((60, 160), (60, 80))])
def test_very_different_aspects_are_rejected(visible, thermal):
    with pytest.raises(ValueError, match="aspect ratios"):
        stack_images([np.zeros(visible, np.uint8), np.zeros(thermal, np.uint8)])


def test_usual_sensors_and_wide_pixels_are_paired(tmp_path):
    assert stack_images([np.zeros((108, 192), np.uint8), np.zeros((64, 80), np.uint8)]).shape == (2, 108, 192, 3)
    images = np.zeros((1, 48, 32, 3), np.uint8)
    squeezed = encode(tmp_path / "a.mp4", images, stored="yuv420p", codec="mpeg4", pixel_aspect=Fraction(2))
    (frame,) = Recording(encode(tmp_path / "b.mkv", images.repeat(2, axis=2)), squeezed)
    assert frame.shape == (2, 48, 64, 3)
