import shutil
from dataclasses import replace

import pytest
import torch
from transformers import Dinov2Config, Dinov2Model

from examples.rgbt_tracker.__main__ import main
from examples.rgbt_tracker.annotations import read_boxes
from examples.rgbt_tracker.config import PRESETS, Run
from examples.rgbt_tracker.data.synthetic import generate
from examples.rgbt_tracker.export import load_network, merge
from examples.rgbt_tracker.frames import Recording
from examples.rgbt_tracker.tracker import Tracker
from examples.rgbt_tracker.training.loop import train


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A random DINOv2 of two blocks, saved by transformers."""
    torch.manual_seed(0)
    model = Dinov2Model(Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=518))
    with torch.no_grad():
        for weight in model.parameters():  # away from the ones and zeros that would hide a forgotten weight
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(directory := tmp_path_factory.mktemp("dinov2"))
    return str(directory)


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    root = tmp_path_factory.mktemp("footage")
    generate(root, "train", sequences=4, frames=4, stride=10)
    generate(root, "test", sequences=4, frames=6)
    return root


@pytest.fixture(scope="session")
def recipe():
    return replace(PRESETS["small"].recipe, steps=4, batch_size=4, rank=8, crucial_ranks=2, groups=3)


@pytest.fixture(scope="session")
def visible_file(tmp_path_factory, backbone, footage, recipe):
    return train(Run(footage, tmp_path_factory.mktemp("visible"), "small", "visible", backbone=backbone), recipe)


@pytest.fixture(scope="session")
def gola_file(tmp_path_factory, footage, recipe, visible_file):
    return train(Run(footage, tmp_path_factory.mktemp("gola"), "small", "gola", visible_file), recipe)


@pytest.fixture(scope="session")
def merged_file(gola_file):
    merge(gola_file, path := gola_file.with_name("merged.safetensors"))
    return path


@pytest.fixture
def network(merged_file):
    return load_network(merged_file)


@pytest.fixture
def root(footage, tmp_path):
    return shutil.copytree(footage, tmp_path / "data")


@pytest.fixture
def sequence(root):
    return root / "testingset" / "test00001_TC"


@pytest.fixture
def frames(sequence):
    return list(Recording(sequence / "visible", sequence / "infrared"))


@pytest.fixture
def tracker(network):
    return Tracker(network, "cpu", "float32")


@pytest.fixture
def track(merged_file, sequence, tmp_path):
    def run(*flags, **changes):
        options = {"checkpoint": merged_file, "visible": sequence / "visible", "thermal": sequence / "infrared"}
        options |= {"box": "100,70,30,50", "output": tmp_path / "boxes.txt", "precision": "float32"} | changes
        main(["track", *flags, *(f"--{name}={value}" for name, value in options.items() if value is not None)])
        return read_boxes(options["output"])

    return run
