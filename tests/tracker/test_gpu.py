"""The tracker on a GPU, real or simulated, against the same on the CPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState

from examples.rgbt_tracker.config import Run
from examples.rgbt_tracker.tracker import Tracker
from examples.rgbt_tracker.training.loop import train

from ..gpu.devices import is_device_available, use_devices
from .helpers import BOX, track_sequence

pytestmark = pytest.mark.gpu
REAL = pytest.mark.skipif(not is_device_available("cuda"), reason="the compiler needs a real GPU")
COMPILE = pytest.mark.parametrize("compile", [False, pytest.param(True, marks=REAL)])


@pytest.fixture(autouse=True)
def accept_simulated_gpus(monkeypatch, merged_file):
    if not is_device_available("cuda"):
        for module in ("tracker", "training.loop"):
            monkeypatch.setattr(f"examples.rgbt_tracker.{module}.choose_device", torch.device)


@COMPILE
@pytest.mark.parametrize("int8", [False, True])
def test_a_gpu_tracks_as_the_cpu_does(network, frames, compile, int8):
    expected = track_sequence(Tracker(network, "cpu", "float32", int8=int8), frames)
    with use_devices("cuda"):
        found = track_sequence(Tracker(network, "cuda", compile=compile, int8=int8), frames)
    np.testing.assert_allclose(found, expected, atol=0.5)


def test_update_synchronises_once(network, frames):
    with use_devices("cuda") as list_syncs:
        tracker = Tracker(network, "cuda", update_threshold=0)
        target = tracker.start(*frames[0], BOX)
        assert len(list_syncs(lambda: tracker.update(target, *frames[1]))) == 1


@COMPILE
def test_a_gpu_trains_as_the_cpu_does(footage, visible_file, recipe, tmp_path, compile, monkeypatch):
    def losses(run):
        log = np.genfromtxt(train(run, recipe).parent / "losses.csv", delimiter=",", names=True)
        return log["score"], log["box"]

    run = Run(footage, tmp_path / "cpu", "small", "gola", visible_file, device="cpu", precision="float32")
    with use_devices("cuda"), monkeypatch.context() as patch:
        patch.setenv("ACCELERATE_TORCH_DEVICE", "cuda:0")  # Accelerate does not detect a simulated GPU
        found = losses(replace(run, output=tmp_path / "gpu", device="cuda", precision="auto", compile=compile))
        assert AcceleratorState().device.type == "cuda"
    np.testing.assert_allclose(found, losses(run), rtol=0.02)


def test_compact_update_synchronises_once(network, frames):
    network.architecture = replace(network.architecture, compact=True)
    network.head.cls_mlp.layers[2].bias.data += 4  # confident enough to move
    expected = track_sequence(Tracker(network, "cpu", "float32", update_threshold=0), frames)
    with use_devices("cuda") as list_syncs:
        tracker = Tracker(network, "cuda", update_threshold=0)
        np.testing.assert_allclose(track_sequence(tracker, frames), expected, atol=0.5)
        target = tracker.start(*frames[0], BOX)
        for frame in frames[1:]:  # the last updates the template
            assert len(list_syncs(partial(tracker.update, target, *frame))) == 1
