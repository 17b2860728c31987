from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from examples.rgbt_tracker.training.augment import degrade_crops, fail_camera, jitter_colour, occlude_target


@pytest.mark.parametrize("seed", range(4))
def test_colour_jitter_is_pillows_and_alike_in_both_modalities(seed):
    image = np.random.default_rng(9).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    actual = jitter_colour(np.random.default_rng(seed), np.stack([image, image]).astype(np.float32))
    rng = np.random.default_rng(seed)
    order, factors = rng.permutation(3), rng.uniform(0.6, 1.4, 3)
    reference = Image.fromarray(image)
    for change, factor in zip(order, factors, strict=True):
        reference = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)[change](reference).enhance(
            factor
        )
    np.testing.assert_array_equal(actual[0], actual[1])
    np.testing.assert_allclose(actual[0].astype(int), reference, atol=4)  # Pillow truncates to 8 bits after each change


def test_one_degradation_applies_to_every_image_of_a_sample():
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)
    grey, solarised = Image.fromarray(image).convert("L").convert("RGB"), ImageOps.solarize(Image.fromarray(image))
    kinds = Counter()
    for _ in range(90):
        degrade_crops(rng, crops := [np.stack([image, image]) for _ in range(3)])
        np.testing.assert_array_equal(crops[0], crops[2])
        if np.allclose(crops[0].astype(int), grey, atol=1):
            kinds["grey"] += 1
        elif (crops[0] == solarised).all():
            kinds["solarised"] += 1
        else:
            kinds["blurred"] += crops[0].std() < image.std()
    assert len(kinds) == 3 and min(kinds.values()) > 20


def test_fail_camera_degrades_exactly_one_camera_of_the_search_crop():
    rng, failed_cameras = np.random.default_rng(0), []
    for _ in range(50):
        original = rng.integers(0, 256, (2, 28, 28, 3), dtype=np.uint8)
        crops = [original.copy() for _ in range(3)]
        fail_camera(rng, crops)
        [camera] = np.flatnonzero((crops[0] != original).any(axis=(1, 2, 3)))
        assert crops[0][camera].std() < 0.2 * original.std()
        assert all((crop[1 - camera] == original[1 - camera]).all() for crop in crops)
        failed_cameras.append(camera)
    assert set(failed_cameras) == {0, 1}


def test_occlude_target_covers_at_most_half_of_the_box():
    rng = np.random.default_rng(0)
    for _ in range(20):
        crop = np.zeros((2, 112, 112, 3), np.uint8)
        crop[:, 40:72, 40:72] = 255
        occlude_target(rng, crop, np.array([40.0, 40, 72, 72]))
        assert 0.47 <= (crop[:, 40:72, 40:72] > 0).mean() < 1
