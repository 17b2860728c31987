"""The compact network, on a tiny random backbone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks import tracker_methods
from examples.rgbt_tracker.__main__ import main
from examples.rgbt_tracker.config import PRESETS, Run
from examples.rgbt_tracker.data.boxes import get_sides, to_corners
from examples.rgbt_tracker.data.smoothing import smooth_box
from examples.rgbt_tracker.export import create_random_inputs, export_onnx, load_network
from examples.rgbt_tracker.network.checkpoints import Checkpoint, read_checkpoint
from examples.rgbt_tracker.tracker import Tracker
from examples.rgbt_tracker.training import loop
from examples.rgbt_tracker.training.augment import jitter_thermal

from .helpers import BOX, track_sequence

RECIPE = replace(PRESETS["compact"].recipe, steps=4, batch_size=4, rank=8, crucial_ranks=2, groups=3, one_camera=0.3)


@pytest.fixture(scope="module")
def visible(tmp_path_factory, backbone, footage):
    return loop.train(Run(footage, tmp_path_factory.mktemp("v"), "compact", "visible", backbone=backbone), RECIPE)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory, footage, visible):
    return loop.train(Run(footage, tmp_path_factory.mktemp("c"), "compact", "calibrated", visible), RECIPE)


def create_confident_tracker(path, **options):
    """Four steps of training leave every score so low that the box would never move."""
    network = load_network(path)
    network.head.cls_mlp.layers[2].bias.data += 4
    return Tracker(network, "cpu", "float32", **options)


def test_with_thermal_preserves_one_camera_boxes(visible, frames, tmp_path):
    read_checkpoint(visible).with_thermal().save(extended := tmp_path / "extended.safetensors")
    before, after = (create_confident_tracker(path) for path in (visible, extended))
    alone = [frame[:1] for frame in frames]
    np.testing.assert_allclose(track_sequence(after, alone), track_sequence(before, alone), atol=1e-3)
    assert np.abs(track_sequence(after, frames) - track_sequence(before, alone)).max() > 0.1


def test_targets_with_different_camera_counts_share_a_batch(calibrated, frames):
    tracker = create_confident_tracker(calibrated)
    targets = [tracker.start(*frames[0][:count], BOX) for count in (1, 2)]
    expected = [track_sequence(tracker, [frame[:count] for frame in frames[:2]])[1] for count in (1, 2)]
    np.testing.assert_allclose(tracker.update_frames(targets, [frames[1][:1], frames[1]]), expected, atol=1e-3)


def test_tinted_checkpoint_converts_to_the_visible_lora_with_its_one_camera_boxes(calibrated, frames, tmp_path):
    checkpoint = read_checkpoint(calibrated)
    tensors = checkpoint.tensors | {"token_type_embed": checkpoint.tensors["token_type_embed"][:5]}
    tinted = Checkpoint(replace(checkpoint.architecture, camera_tokens=False), tensors)
    tinted.save(tmp_path / "tinted")
    tinted.to_visible_lora().save(tmp_path / "visible")
    assert read_checkpoint(tmp_path / "visible").kind == "lora"
    boxes = [
        track_sequence(create_confident_tracker(tmp_path / name), [frame[:1] for frame in frames])
        for name in ("tinted", "visible")
    ]
    np.testing.assert_allclose(*boxes, atol=1e-3)


def test_a_calibrated_run_rehearses_and_resumes_exactly(footage, visible, calibrated, tmp_path, monkeypatch):
    run, step = Run(footage, tmp_path, "compact", "calibrated", visible, save_every=2), loop.Trainer.step
    drifts = []

    def interrupt_call(self, number, batch):
        drifts.append(loop.gola_peft.drift(self.model))
        if number == 3:
            raise KeyboardInterrupt
        return step(self, number, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Trainer, "step", interrupt_call)
        loop.train(run, RECIPE)
    assert drifts[0] < 1e-8 < drifts[-1]
    torch.testing.assert_close(load_file(loop.train(run, RECIPE)), load_file(calibrated), rtol=0, atol=0)
    assert read_checkpoint(calibrated).kind == "gola"


def test_float16_conversion_halves_the_file_and_keeps_the_outputs(calibrated, tmp_path):
    main(["halve", f"--checkpoint={calibrated}", f"--output={(half := tmp_path / 'half.safetensors')}"])
    assert {tensor.dtype for tensor in load_file(half).values() if tensor.ndim} == {torch.float16}
    assert sum(t.nbytes for t in load_file(half).values()) < 0.51 * sum(
        t.nbytes for t in load_file(calibrated).values()
    )
    full, halved = load_network(calibrated), load_network(half)
    inputs = create_random_inputs(full.architecture, 2)
    torch.testing.assert_close(halved(**inputs), full(**inputs), atol=2e-3, rtol=0)


def test_compact_network_exports_to_onnx(calibrated, tmp_path):
    assert export_onnx(calibrated, tmp_path / "compact.onnx") < 1e-4


def test_the_comparison_of_methods_prints_every_row(visible, footage, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(PRESETS, "compact", replace(PRESETS["compact"], recipe=RECIPE))
    options = (
        f"--init={visible}",
        f"--root={footage}",
        f"--work={tmp_path}",
        "--steps=1",
        "--seeds=2",
        "--starts=1",
        "--sequences=*0_LI",
    )
    monkeypatch.setattr("sys.argv", ["", *options])
    tracker_methods.main()
    rows = capsys.readouterr().out.strip().splitlines()[2:]
    assert [row.count("±") for row in rows] == [0, 3, 3, 3]


def test_margin_changes_no_inner_cell(calibrated):
    network = load_network(calibrated)
    templates, masks, search = create_random_inputs(network.architecture, 2).values()
    inner = network.predict_cells(network.embed_templates(templates, masks), search, margin=1)
    torch.testing.assert_close(inner, tuple(each[:, 1:-1, 1:-1] for each in network(templates, masks, search)))


def test_updated_template_is_independent_of_the_previous_one(calibrated, frames):
    tracker = create_confident_tracker(calibrated, update_threshold=0)
    plain, disturbed = (tracker.start(*frames[0], BOX) for _ in range(2))
    with torch.inference_mode():
        disturbed.tokens[32:] = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    differences = []
    for frame in frames[1:6]:
        torch.testing.assert_close(plain.tokens, plain.first_tokens, rtol=0, atol=0)
        for target in (plain, disturbed):
            target.box, target.velocity = to_corners(BOX), np.zeros(2)
        boxes = [tracker.update(target, *frame) for target in (plain, disturbed)]
        differences.append(np.abs(boxes[0] - boxes[1]).max())
    assert min(differences[:4]) > 0 == differences[4]
    assert torch.equal(plain.tokens, disturbed.tokens) and not torch.equal(plain.tokens, plain.first_tokens)


def test_smooth_box_weights_size_by_confidence_and_restores_the_aspect_ratio():
    last, found = np.array([0.0, 0, 40, 40]), np.array([10.0, 10, 90, 90])
    np.testing.assert_allclose(smooth_box(found, 0.4, last, last), [30, 30, 70, 70])
    np.testing.assert_allclose(get_sides(smooth_box(found, 0.9, last, last)), 40 * 2**0.45)
    width, height = get_sides(smooth_box(last, 0.9, last, np.array([0.0, 0, 10, 100])))
    assert width < 40 and width * height == pytest.approx(1600 * (1000 / 1600) ** 0.02)


def test_thermal_jitter_moves_the_thermal_view_alone():
    rng, offsets = np.random.default_rng(0), []
    for _ in range(200):
        crop = np.zeros((2, 112, 112, 3), np.uint8)
        crop[:, 50:62, 50:62] = 100
        jitter_thermal(rng, [disturbed := crop.copy()], 4)
        np.testing.assert_array_equal(disturbed[0], crop[0])
        offsets.append(np.argwhere(np.abs(disturbed[1, ..., 0] - np.median(disturbed[1])) > 25).mean(0) - 55.5)
    assert 4.5 < np.std(offsets) < 7.5 and np.median(np.abs(offsets)) < 2.5
