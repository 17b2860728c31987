import numpy as np
import pytest
import torch

from examples.rgbt_tracker.data.boxes import Mapping, compute_cell_mask
from examples.rgbt_tracker.data.crops import compute_channel_means, crop, crop_antialiased


def test_a_crop_shows_the_box_where_its_mapping_says_and_pads_with_the_mean():
    frame, box = np.zeros((2, 60, 90, 3), np.uint8), np.array([4.0, 10, 24, 40])
    frame[:, 10:40, 4:24] = 180
    pixels, effective = crop(frame, Mapping.from_context_factor(box, 224, 4), 224, compute_channel_means(frame))
    rows, columns = np.nonzero(pixels[1, 0].numpy() > 90)
    np.testing.assert_allclose(
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], effective.to_crop(box), atol=0.5
    )
    # Nominally the scale is 224 / √(95·105), and the top 60 rows fill rows 55.9 to 190.5, so 55 to 191.
    assert (effective.scale[1], effective.shift[1]) == (136 / 60, 55)
    torch.testing.assert_close(pixels[..., 0, 0], torch.full((2, 3), 20.0))


def test_masks_round_outward_and_do_not_wrap_around():
    assert np.argwhere(compute_cell_mask(np.array([13.9, 14, 28.0001, 28]), 112)).tolist() == [[1, 0], [1, 1]]
    assert compute_cell_mask(np.array([-20, 50, 132, 55]), 112).sum(axis=1).tolist() == [0, 0, 0, 8, 0, 0, 0, 0]


@pytest.mark.parametrize("seed", range(10))
def test_a_smooth_crop_puts_a_box_of_any_size_where_its_mapping_says(seed):
    rng, frame = np.random.default_rng(seed), np.zeros((1, 700, 900, 3), np.uint8)
    (x, y), (width, height) = rng.integers(20, 300, 2), np.exp(rng.uniform(1.5, 5.9, 2)).astype(int)
    frame[:, y : y + height, x : x + width] = 200
    box = np.array([x, y, x + width, y + height], float)
    mapping = Mapping.from_stretch_factor(box + rng.uniform(-1, 1), 112, 3)
    mass = crop_antialiased(frame, mapping, 112, torch.zeros(1, 3, 1, 1))[0][0, 0].numpy() / 200
    found = [mass.sum(axis) @ (np.arange(112) + 0.5) / mass.sum() for axis in (0, 1)]
    np.testing.assert_allclose(found, mapping.to_crop(box).reshape(2, 2).mean(0), atol=0.1)
    assert mass.sum() == pytest.approx((112 / 3) ** 2, rel=0.01)


def test_a_smooth_crop_does_not_alias_and_pads_with_the_fill():
    frame, fill = np.zeros((1, 600, 600, 3), np.uint8), torch.full((1, 3, 1, 1), 30.0)
    frame[:, ::2] = 200
    pixels, _ = crop_antialiased(frame, Mapping.from_stretch_factor(np.array([0, 0, 600.0, 600]), 112, 3), 112, fill)
    assert (pixels[..., 40:72, 40:72] - 100).abs().max() < 10 and (pixels[..., :35] == 30).all()
    outside, _ = crop_antialiased(
        frame, Mapping.from_stretch_factor(np.array([700, -90, 720.0, -70]), 112, 3), 112, fill
    )
    assert (outside == 30).all()
