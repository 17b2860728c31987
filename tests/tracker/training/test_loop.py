import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import default_collate

from examples.rgbt_tracker.config import PRESETS, Recipe, Run
from examples.rgbt_tracker.export import load_network
from examples.rgbt_tracker.network.adapters import to_checkpoint
from examples.rgbt_tracker.training.loop import Trainer, build_model, compute_learning_rate, create_accelerator, train
from examples.rgbt_tracker.training.losses import compute_tracking_losses
from examples.rgbt_tracker.training.sampling import Samples, load_sequences

from ..helpers import limit_file_size, simulate_full_disk

REPOSITORY = Path(__file__).parents[3]
SMALL = ["--preset", "small", "--batch-size", "4", "--crucial-ranks", "2", "--groups", "3", "--device", "cpu"]


@pytest.fixture
def run(footage, visible_file, tmp_path):
    return Run(footage, tmp_path / "run", "small", "gola", visible_file, device="cpu", precision="float32")


def create_trainer_and_batch(run, recipe):
    trainer = Trainer(build_model(run, recipe), run, recipe, create_accelerator(run))
    samples = Samples(load_sequences(run.root, 2), trainer.model.architecture, recipe)
    return trainer, default_collate([samples[index] for index in range(recipe.batch_size)])


def read_log(directory):
    return np.genfromtxt(directory / "losses.csv", delimiter=",", names=True)


def test_the_schedule_is_the_papers():
    rates = [compute_learning_rate(step, PRESETS["base"].recipe) for step in (0, 1024, 2048, 10_239)]
    assert rates == pytest.approx([1e-7, 5.005e-5, 1e-4, 1.05e-5], rel=5e-3)


def test_losses_on_a_worked_example():
    boxes = torch.tensor([[[[0, 0, 0.4, 0.4], [0.6, 0, 1, 0.4], [0, 0, 0.4, 0.2]]]], requires_grad=True)
    logits = torch.tensor([[[2.0, 0, -1]]], requires_grad=True)
    score, box = compute_tracking_losses(
        logits, boxes, torch.tensor([[0, 0, 0.4, 0.2]]), torch.tensor([[[True, True, False]]])
    )
    # The first box has IoU 0.5. The second misses, and the two fill 0.24 of their hull of 0.4.
    assert box.item() == pytest.approx(0.5 + 1.4)
    assert score.item() == pytest.approx(np.log1p(np.exp([2, 0, -1])).sum() - 0.5 * 2)
    assert not torch.autograd.grad(score, boxes)[0].any()


def test_gola_trains_groups_head_and_types_but_not_crucial_ranks(visible_file, gola_file):
    before, after = load_file(visible_file), load_file(gola_file)
    for name, tensor in after.items():
        if ".lora." in name:
            factor = name.partition(".lora.")[2]
            source = before[name.partition(".lora.")[0] + (".lora.A" if "A" in factor else ".lora.B")]
            ranks, source = (tensor, source) if "A" in factor else (tensor.T, source.T)
            unchanged = (ranks[:, None] == source).all(-1).any(-1)
            assert unchanged.all() if factor in ("A", "B") else not unchanged.any(), name
    assert not torch.equal(before["head.reg_mlp.layers.0.weight"], after["head.reg_mlp.layers.0.weight"])
    types, start = after["token_type_embed"], before["token_type_embed"][[0, 1, 0, 1, 2]]
    assert 0 < (types - start).abs().amax(1).min() <= (types - start).abs().max() < 0.005
    assert (read_log(gola_file.parent)["penalty"] > 0).all()


def test_the_penalty_is_applied_once_and_clipped_with_the_rest(run, recipe):
    trainer, batch = create_trainer_and_batch(replace(run, micro_batch=1), replace(recipe, orth_weight=100.0))
    row = trainer.step(0, batch)
    observed = torch.nn.utils.get_total_norm([state["exp_avg"] / 0.1 for state in trainer.optimizer.state.values()])
    assert row["grad_norm"] > 100 and observed.item() == pytest.approx(1, rel=1e-3)


def test_biases_and_types_do_not_decay(run, recipe):
    decayed, exempt = create_trainer_and_batch(run, recipe)[0].optimizer.param_groups
    assert (decayed["weight_decay"], exempt["weight_decay"]) == (0.1, 0)
    assert sorted(tuple(w.shape) for w in exempt["params"]) == [(1,), (4,), (5, 32), (32,), (32,), (32,), (32,)]


@pytest.mark.parametrize("change", [{"micro_batch": 3}, {"compile": True}])
def test_accumulating_and_compiling_keep_losses_and_gradients(run, recipe, change):
    results = []
    for variant in (run, replace(run, **change)):
        trainer, batch = create_trainer_and_batch(variant, recipe)
        with torch.compiler.set_stance(force_backend="aot_eager"):  # traces as usual, without a minute of g++
            row = trainer.step(0, batch)
        results.append((row, [trainer.optimizer.state[weight]["exp_avg"] for weight in trainer.weights]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(("method", "precision"), [("gola", "bfloat16"), ("lora", "float32")])
def test_training_fits_a_batch(run, recipe, method, precision):
    trainer, batch = create_trainer_and_batch(
        replace(run, method=method, precision=precision), replace(recipe, steps=40, learning_rate=1e-2)
    )
    rows = [trainer.step(step, batch) for step in range(40)]
    assert rows[-1]["box"] < 0.8 * rows[0]["box"]
    assert (rows[-1]["penalty"] > 0) == (method == "gola")


def test_a_killed_run_resumes_exactly(run, recipe, tmp_path):
    run, recipe = replace(run, save_every=2), replace(recipe, steps=30, drop_path=0.2, rank=32)
    command = [sys.executable, "-m", "examples.rgbt_tracker", "train", *SMALL, "--root", run.root, "--init", run.init]
    command += ["--output", run.output, "--steps", "30", "--drop-path", "0.2", "--save-every", "2"]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen([*command, "--precision", "float32"], cwd=REPOSITORY, env=os.environ | threads) as process:
        losses = run.output / "losses.csv"
        while process.poll() is None and not (losses.exists() and losses.read_text().count("\n") > 5):
            time.sleep(0.005)
        process.kill()
    assert 4 <= len(torch.load(run.output / "state.pt", weights_only=True)["rows"]) < 30

    resumed = train(run, recipe)
    full = train(replace(run, output=tmp_path / "whole", workers=1), recipe)
    torch.testing.assert_close(load_file(resumed), load_file(full), rtol=0, atol=0)
    assert losses.read_text() == (full.parent / "losses.csv").read_text()


def test_two_processes_train_to_identical_weights(run, recipe, tmp_path):
    (script := tmp_path / "spy.py").write_text(
        "import os, torch\n"
        "from torch.optim.optimizer import register_optimizer_step_post_hook\n"
        "from examples.rgbt_tracker.__main__ import main\n"
        "path = os.path.join(os.path.dirname(__file__), os.environ['RANK'] + '.pt')\n"
        "register_optimizer_step_post_hook(lambda o, *_: torch.save([g['params'] for g in o.param_groups], path))\n"
        "main()\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", script, "train", *SMALL, "--root", run.root, "--init", run.init]
    command += ["--output", tmp_path / "two", "--steps", "4", "--micro-batch", "1", "--precision", "float32"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}, check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    alone, together = read_log(train(run, recipe).parent), read_log(tmp_path / "two")
    np.testing.assert_allclose(together.tolist(), alone.tolist(), rtol=1e-4)


def test_processes_that_torchrun_did_not_start_share_one_run(run, recipe, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "examples.rgbt_tracker", "train", *SMALL, "--root", run.root, "--init", run.init]
    command += ["--steps", "4", "--precision", "float32", "--output"]
    processes = [
        subprocess.Popen([*command, tmp_path / rank], cwd=REPOSITORY, env=os.environ | shared | {"RANK": rank})
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert not any((tmp_path / "1").iterdir())  # only the first process writes
    alone = read_log(train(run, recipe).parent)
    np.testing.assert_allclose(read_log(tmp_path / "0").tolist(), alone.tolist(), rtol=1e-4)


def test_accelerates_cpu_flag_keeps_training_off_a_gpu(run, monkeypatch):
    monkeypatch.setattr("examples.rgbt_tracker.training.loop.choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    assert create_accelerator(replace(run, device="auto")).device.type == "cpu"


def test_run_identifies_its_starting_point_by_content(run, recipe, gola_file, tmp_path):
    run = replace(run, output=gola_file.parent)
    assert train(replace(run, init=shutil.copy(run.init, tmp_path / "moved")), recipe) == gola_file
    to_checkpoint(build_model(run, recipe)).save(tmp_path / "partitioned")  # with the same head
    with pytest.raises(ValueError, match="whose starting point is"):
        train(replace(run, init=tmp_path / "partitioned"), recipe)


def test_run_identifies_its_backbone_and_dataset_by_content(run, recipe, gola_file, backbone, tmp_path):
    root, dinov2 = shutil.copytree(run.root, tmp_path / "data"), shutil.copytree(backbone, tmp_path / "dinov2")
    run = replace(run, output=gola_file.parent, root=root, backbone=str(dinov2))
    assert train(run, recipe) == gola_file

    (root / "trainingset" / "train00001_TC" / "init.txt").write_text("5,5,20,20\n" * 4)
    with pytest.raises(ValueError, match="whose dataset is"):
        train(run, recipe)
    weights = {name: 2 * tensor for name, tensor in load_file(dinov2 / "model.safetensors").items()}
    save_file(weights, dinov2 / "model.safetensors")
    with pytest.raises(ValueError, match="whose backbone is"):
        train(run, recipe)


@pytest.mark.parametrize("unrecorded", [("backbone", "dataset"), ()])
def test_a_run_that_skipped_a_sequence_resumes_with_all_of_them(run, recipe, tmp_path, monkeypatch, unrecorded):
    run = replace(run, root=shutil.copytree(run.root, tmp_path / "data"), save_every=1)
    (image := run.root / "trainingset" / "train00001_TC" / "visible" / "00000.jpg").write_bytes(b"")
    hidden, step = image.parent.rename(tmp_path / "hidden"), Trainer.step  # older runs skipped such a sequence
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "step", lambda self, n, batch: step(self, n, batch) if n < 2 else sys.exit())
        train(run, recipe)
    before = torch.load(run.output / "state.pt", weights_only=True)
    for name in unrecorded:
        del before["settings"][name]
    torch.save(before, run.output / "state.pt")
    hidden.rename(image.parent)

    train(run, recipe)
    after = torch.load(run.output / "state.pt", weights_only=True)
    assert len(after["rows"]) == 4 and after["rows"][:2] == before["rows"]
    assert (before["settings"]["sequence count"], after["settings"]["sequence count"]) == (3, 4)


def test_a_tracker_without_crucial_ranks_can_be_loaded(run, recipe):
    path = train(run, replace(recipe, crucial_ranks=0, groups=4))
    tensors, layer = load_file(path), "blocks.0.mlp.fc1"
    update = sum(tensors[f"{layer}.lora.GB.{g}"] @ tensors[f"{layer}.lora.GA.{g}"] for g in range(4))
    frozen = build_model(run, recipe).get_base_model().get_submodule(layer).base_layer.weight
    assert update.abs().max() > 1e-4
    torch.testing.assert_close(load_network(path).get_submodule(layer).weight, frozen + update)


def test_a_finished_run_is_kept(run, recipe, gola_file):
    run, written = replace(run, output=gola_file.parent), gola_file.read_bytes()
    assert train(run, recipe) == gola_file
    with pytest.raises(ValueError, match="steps is 4, not 5"):
        train(run, replace(recipe, steps=5))
    with pytest.raises(ValueError, match="overwrite"):
        train(replace(run, init=gola_file), recipe)
    assert gola_file.read_bytes() == written and len(read_log(run.output)) == 4


def test_a_trained_gola_can_be_continued(run, recipe, gola_file):
    before, after = load_file(gola_file), load_file(train(replace(run, init=gola_file), recipe))
    assert {n for n in before if torch.equal(before[n], after[n])} == {
        n for n in before if n.endswith((".A", ".B", "lora_alpha", "use_rslora"))
    }


def test_bad_runs_are_rejected(run, recipe, merged_file):
    with pytest.raises(ValueError, match="Give --init"):
        train(replace(run, init=None), recipe)
    with pytest.raises(ValueError, match="a merged checkpoint"):
        train(replace(run, init=merged_file), recipe)
    with pytest.raises(ValueError, match="steps must be above 0"):
        Recipe(steps=0)
    with pytest.raises(ValueError, match="diverged at step"):
        train(run, replace(recipe, learning_rate=1e30))
    (run.output / "state.pt").write_bytes(b"half a file")
    with pytest.raises(ValueError, match="damaged"):
        train(run, recipe)
    torch.save({"model": 1}, run.output / "state.pt")
    with pytest.raises(ValueError, match="another program's"):
        train(run, recipe)


@pytest.mark.parametrize("name", ["state.pt", "losses.csv"])
def test_a_full_disk_is_named_and_the_run_resumes(run, recipe, tmp_path, monkeypatch, name):
    run, step = replace(run, save_every=1), Trainer.step
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "step", lambda self, n, batch: step(self, n, batch) if n < 2 else sys.exit())
        train(run, recipe)
    (full := run.output / (name if name == "losses.csv" else f".partial-{name}")).unlink(missing_ok=True)
    simulate_full_disk(full)
    with pytest.raises(OSError, match=rf"^Cannot write \S*{name}: No space left on device.*repeat the command\.$"):
        train(run, recipe)
    full.unlink(missing_ok=True)
    full = train(replace(run, output=tmp_path / "whole"), recipe)
    torch.testing.assert_close(load_file(train(run, recipe)), load_file(full), rtol=0, atol=0)


def test_a_full_temporary_directory_is_reported(run, recipe):
    with limit_file_size(10_000), pytest.raises(OSError, match=r"^Cannot write .*disk has free space"):
        train(run, recipe)
