import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Dinov2Model

from examples.rgbt_tracker.network.backbone import describe_backbone, load_pretrained_network


@torch.no_grad()
def test_blocks_are_dinov2s(backbone):
    actual, reference = load_pretrained_network(describe_backbone(backbone)), Dinov2Model.from_pretrained(backbone)
    x = tokens = torch.randn(2, 10, 32)
    for block in actual.blocks:
        x = block(x, keep=10)
    torch.testing.assert_close(actual.norm(x), reference.layernorm(reference.encoder(tokens).last_hidden_state))


def test_a_backbone_with_unusable_weights_is_rejected(backbone, tmp_path):
    weights = shutil.copytree(backbone, tmp_path / "dinov2") / "model.safetensors"
    architecture = describe_backbone(str(weights.parent))
    classifier = {f"dinov2.{name}": tensor.clone() for name, tensor in load_file(weights).items()}
    for damage, message in (
        (lambda: save_file(classifier, weights), "not a plain DINOv2"),
        (lambda: weights.write_text("version https://git-lfs.github.com/spec/v1"), "damaged"),
        (weights.unlink, "is missing"),
    ):
        damage()
        with pytest.raises((ValueError, OSError), match=f"{message}.*--backbone"):
            load_pretrained_network(architecture)
