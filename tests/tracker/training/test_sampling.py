import shutil
from dataclasses import replace
from itertools import permutations

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from examples.rgbt_tracker.config import Architecture, Recipe
from examples.rgbt_tracker.data.boxes import clip, get_centre, get_sides
from examples.rgbt_tracker.training.sampling import Samples, choose_frames, jitter_search, load_sequences, split_batch

ARCHITECTURE = Architecture("", depth=1, width=8, heads=1, search_size=112)
PAPER_ARCHITECTURE = replace(ARCHITECTURE, search_size=224)


def write_rectangle_dataset(root, side, x, y, w, h):
    """A dataset of one black frame, with a grey rectangle as its target."""
    image = np.zeros((side, side), np.uint8)
    image[y : y + h, x : x + w] = 70
    for modality in ("visible", "infrared"):
        (directory := root / "trainingset" / "a" / modality).mkdir(parents=True)
        cv2.imwrite(directory / "1.png", image)
    (directory.parent / "init.txt").write_text(f"{x},{y},{w},{h}\n")
    return load_sequences(root, 2)


def test_the_search_frame_is_near_the_template_and_the_online_frame_anywhere():
    rng = np.random.default_rng(0)
    search, template, online = np.array([choose_frames(rng, np.arange(0, 1000, 2), 100) for _ in range(2000)]).T
    assert set(np.abs(search - template)) == set(range(2, 101, 2))
    assert np.abs(online - template).max() > 900
    assert {tuple(choose_frames(rng, np.array([0, 150]), 100)[:2]) for _ in range(20)} == {(0, 150), (150, 0)}
    assert {tuple(choose_frames(rng, np.array([0, 151]), 100)[:2]) for _ in range(20)} == {(0, 0), (151, 151)}


def test_jitter_has_the_papers_spread_and_keeps_the_target_in_view():
    rng, box = np.random.default_rng(0), np.array([100.0, 100, 140, 140])
    mappings = [m for _ in range(1000) if (m := jitter_search(rng, box, PAPER_ARCHITECTURE, Recipe()))]
    assert min(get_sides(clip(m.to_crop(box), 224, 224)).min() for m in mappings) >= 10
    mappings = [jitter_search(rng, box, PAPER_ARCHITECTURE, Recipe(shift_jitter=0.25)) for _ in range(1000)]
    assert np.log([m.scale for m in mappings]).std() == pytest.approx(0.25, abs=0.01)
    shifts = [(get_centre(m.to_crop(box)) - 112) / get_sides(m.to_crop(box)).sum() for m in mappings]
    assert np.abs(shifts).max() == pytest.approx(0.25, abs=0.005)
    assert jitter_search(rng, np.array([0, 0, 400, 1.0]), PAPER_ARCHITECTURE, Recipe()) is None


def test_labels_follow_the_pixels_through_jitter_and_flips(tmp_path):
    samples = Samples(write_rectangle_dataset(tmp_path, 200, 90, 80, 20, 40), ARCHITECTURE, Recipe())
    for sample in map(samples.__getitem__, range(30)):
        bright = sample["search"][1, 0].float()
        rows, columns = np.nonzero((bright > (bright.max() + bright.min()) / 2).numpy())
        observed = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(112 * sample["box"], observed, atol=1.5)
        assert sample["positives"][int(rows.mean() // 14), int(columns.mean() // 14)]
        assert sample["masks"].tolist() == [[[0, 1, 1, 0]] * 4] * 2


def test_broken_sequences_and_frames_are_skipped_and_reported(footage, tmp_path, caplog):
    shutil.copytree(footage, root := tmp_path / "data")
    unlabelled, uneven, corrupt, absent = sorted((root / "trainingset").iterdir())
    (unlabelled / "init.txt").unlink()
    (uneven / "infrared" / "00003.jpg").unlink()
    (image := corrupt / "visible" / "00002.jpg").write_bytes(image.read_bytes()[:900])
    (absent / "init.txt").write_text("5,5,20,20\n0,0,0,0\n900,5,20,20\n250,5,20,20\n")

    sequences = load_sequences(root, 2)
    assert len(sequences) == 2
    assert sequences[1].valid.tolist() == [0, 3] and sequences[1].boxes[3].tolist() == [250, 5, 256, 25]
    samples = Samples(sequences, ARCHITECTURE, Recipe())
    assert all(samples[index]["positives"].any() for index in range(20))
    assert unlabelled.name in caplog.text and "4 boxes for 4 and 3 images" in caplog.text
    assert caplog.text.count(str(image)) == 1


def test_corrupt_first_image_skips_only_that_frame(footage, tmp_path, caplog):
    shutil.copytree(footage, root := tmp_path / "data")
    partly_corrupt, fully_corrupt, *_ = sorted((root / "trainingset").iterdir())
    for image in (first := partly_corrupt / "visible" / "00000.jpg", *fully_corrupt.glob("visible/*")):
        image.write_bytes(b"not a JPEG")

    sequences = load_sequences(root, 2)
    assert len(sequences) == 3 and f"Skipping {fully_corrupt.name}: none of the images" in caplog.text
    np.testing.assert_array_equal(sequences[0].boxes, load_sequences(footage, 2)[0].boxes)
    samples = Samples(sequences[:1], ARCHITECTURE, Recipe())
    assert all(samples[index]["positives"].any() for index in range(10))
    assert caplog.text.count(str(first)) == 1


def test_a_sample_depends_only_on_the_seed_and_its_index(footage):
    first, second = (Samples(load_sequences(footage, 2), ARCHITECTURE, Recipe()) for _ in range(2))
    first[0]
    torch.testing.assert_close(first[7], second[7], rtol=0, atol=0)
    reseeded = Samples(first.sequences, ARCHITECTURE, replace(first.recipe, seed=1))
    assert not any(torch.equal(a["box"], b["box"]) for a, b in permutations([first[7], first[8], reseeded[7]], 2))


def test_tinted_samples_have_square_targets_and_a_fraction_without_thermal(tmp_path):
    recipe = Recipe(shift_jitter=0.2, online_jitter=0.1, augment=0, one_camera=0.3)
    source = Samples(
        write_rectangle_dataset(tmp_path, 300, 140, 120, 20, 60), replace(ARCHITECTURE, compact=True), recipe
    )
    samples = [source[index] for index in range(100)]

    def observed(crop):
        rows, columns = np.nonzero(crop[0, 0].numpy() > 35)
        return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]

    for sample in samples:
        np.testing.assert_allclose(112 * sample["box"], observed(sample["search"]), atol=1)
        assert observed(sample["templates"][0]) == [9, 9, 47, 47]
    assert np.std([observed(sample["templates"][1]) for sample in samples], axis=0) == pytest.approx(3.7, abs=1)
    withheld = [[bool((s[name][..., 1, :, :, :] == 114).all()) for name in ("search", "templates")] for s in samples]
    assert all(first == second for first, second in withheld) and 20 <= np.sum(withheld) / 2 <= 40


def test_decoy_samples_have_no_positive_cell_unless_the_target_is_in_the_crop(tmp_path):
    write_rectangle_dataset(tmp_path, 300, 140, 120, 20, 60)
    (tmp_path / "trainingset" / "a" / "distractors.txt").write_text("0,165,120,20,60\n")
    recipe = Recipe(shift_jitter=0.2, augment=0, absent=1)
    source = Samples(load_sequences(tmp_path, 2), replace(ARCHITECTURE, compact=True), recipe)
    areas = {True: [], False: []}
    for sample in map(source.__getitem__, range(60)):
        areas[bool(sample["positives"].any())].append((sample["search"][0, 0] > 35).sum().item())
    assert len(areas[True]) > 10 and min(areas[True]) > 200
    assert len(areas[False]) > 10 and np.median(areas[False]) == 0


def test_split_batch_drops_the_second_image_of_one_camera_samples(footage):
    architecture = replace(ARCHITECTURE, compact=True, camera_tokens=True)
    source = Samples(load_sequences(footage, 2), architecture, Recipe(one_camera=0.5))
    batch = default_collate([source[index] for index in range(8)])
    parts = split_batch(batch, 8, torch.device("cpu"))
    assert [(part["search"].shape[1], part["templates"].shape[2]) for part in parts] == [(1, 1), (2, 2)]
    assert torch.equal(parts[0]["search"], batch["search"][batch["camera_count"] == 1, :1])
    assert sum(len(part["box"]) for part in parts) == 8


def test_extra_fraction_selects_the_second_dataset(tmp_path):
    square, tall = (write_rectangle_dataset(tmp_path / str(height), 300, 140, 120, 20, height) for height in (20, 80))
    source = Samples(square, ARCHITECTURE, Recipe(augment=0, extra_fraction=0.25), tall)
    assert 15 <= sum(source[index]["masks"][0, 0].any().item() for index in range(100)) <= 35
