"""Agreement with numbers that the authors' release produced."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from examples.rgbt_tracker.config import SEARCH_FACTOR, TEMPLATE_FACTOR, Recipe
from examples.rgbt_tracker.data.boxes import Mapping, compute_cell_mask
from examples.rgbt_tracker.data.crops import compute_channel_means, crop, standardise
from examples.rgbt_tracker.export import load_network, merge
from examples.rgbt_tracker.frames import read_image, stack_images
from examples.rgbt_tracker.network.adapters import load_adapter, to_checkpoint
from examples.rgbt_tracker.network.checkpoints import read_checkpoint
from examples.rgbt_tracker.network.fused import fuse_network


@pytest.fixture(scope="module")
def golden(shared_data):
    return shared_data / "golden" / "tracker"


@pytest.fixture(scope="module")
def expected(golden):
    return load_file(golden / "expected.safetensors")


@pytest.fixture(scope="module")
def inputs(expected):
    templates = torch.stack([expected["template"], expected["online"]]).float().view(1, 2, 2, 3, 112, 112)
    masks = torch.stack([expected["template_mask"], expected["online_mask"]])[None]
    return templates, masks, expected["search"].float().view(1, 2, 3, 224, 224)


def read_golden_checkpoint(golden, name):
    return read_checkpoint(golden / name, str(golden / "backbone"))


@pytest.mark.parametrize(("name", "number"), [("template", 1), ("online", 20), ("search", 40)])
def test_crops_and_masks(shared_data, expected, name, number):
    directory = shared_data / "sequences" / "GTOT" / "Quarreling"
    frame = stack_images([read_image(directory / m / f"{number:05d}{m}.jpg") for m in "vi"])
    box = expected[f"{name}_box"].double().numpy()
    size, factor = (224, SEARCH_FACTOR) if name == "search" else (112, TEMPLATE_FACTOR)
    pixels, effective = crop(frame, Mapping.from_context_factor(box, size, factor), size, compute_channel_means(frame))
    # Half a float16 step, and float32's own error in the interpolation.
    torch.testing.assert_close(standardise(pixels).flatten(0, 1), expected[name].float(), rtol=2**-11, atol=2e-5)
    if name != "search":
        np.testing.assert_array_equal(compute_cell_mask(effective.to_crop(box), size), expected[f"{name}_mask"])


@pytest.mark.parametrize("form", ["adapter", "merged", "fused"])
@torch.no_grad()
def test_logits_and_boxes(golden, expected, inputs, tmp_path, form):
    if form == "adapter":
        model = load_adapter(read_golden_checkpoint(golden, "trained.bin"), Recipe()).eval()
    else:
        merge(golden / "trained.bin", tmp_path / "merged", str(golden / "backbone"))
        model = load_network(tmp_path / "merged")
    logits, boxes = (fuse_network(model, torch.float32) if form == "fused" else model)(*inputs)
    torch.testing.assert_close(logits[0], expected["score_logits"], rtol=0, atol=1e-4)
    torch.testing.assert_close(boxes[0], expected["boxes"], rtol=0, atol=1e-4)


@torch.no_grad()
def test_lorat_partitions_as_the_authors_did(golden, inputs):
    actual = load_adapter(read_golden_checkpoint(golden, "lorat.bin").with_thermal(), Recipe(), partition=True)
    reference = read_golden_checkpoint(golden, "partitioned.bin")
    tensors = to_checkpoint(actual).tensors
    for name, tensor in reference.tensors.items():
        assert tensors[name].shape == tensor.shape
        if ".lora.G" not in name:  # k-means may find other groups
            assert torch.equal(tensors[name], tensor), name
    torch.testing.assert_close(actual(*inputs), load_adapter(reference, Recipe())(*inputs), rtol=0, atol=1e-4)


def test_a_trained_file_is_written_back_as_it_was(golden):
    reference = read_golden_checkpoint(golden, "trained.bin")
    actual = to_checkpoint(load_adapter(reference, Recipe()))
    torch.testing.assert_close(actual.tensors, reference.tensors, rtol=0, atol=0)
