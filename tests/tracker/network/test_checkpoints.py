from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from examples.rgbt_tracker.config import Architecture, Recipe
from examples.rgbt_tracker.export import load_network, merge
from examples.rgbt_tracker.network.adapters import load_adapter
from examples.rgbt_tracker.network.backbone import describe_backbone, load_pretrained_network
from examples.rgbt_tracker.network.checkpoints import Checkpoint, _compute_expected_shapes, read_checkpoint
from examples.rgbt_tracker.network.model import Network

from ..helpers import limit_file_size


def test_gola_b_trains_as_many_values_as_the_authors(monkeypatch):
    monkeypatch.setattr("examples.rgbt_tracker.network.adapters.load_pretrained_network", Network)
    architecture = Architecture("no/such/directory", depth=12, width=768, heads=12)
    factors = {"A": torch.empty(16, 0)} | {f"GA.{g}": torch.empty(6, 0) for g in range(8)}
    shapes = _compute_expected_shapes(
        Checkpoint(architecture, {f"blocks.0.attn.qkv.q.lora.{k}": v for k, v in factors.items()})
    )
    checkpoint = Checkpoint(architecture, {name: torch.full(shape, 0.01) for name, shape in shapes.items()})
    assert len(shapes) == 1309
    assert sum(tensor.numel() for tensor in checkpoint.tensors.values()) == 12_986_885
    model = load_adapter(checkpoint, Recipe())
    assert sum(weight.numel() for weight in model.parameters() if weight.requires_grad) == 10_332_677


def test_a_checkpoint_is_an_ordinary_file_and_survives_a_failed_write(gola_file, tmp_path):
    merge(gola_file, path := tmp_path / "merged.safetensors")
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode

    written, checkpoint = path.read_bytes(), read_checkpoint(path)
    with limit_file_size(len(written) // 2), pytest.raises(OSError, match="disk has free space"):
        checkpoint.save(path)
    assert path.read_bytes() == written and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("scalars", "scale"), [({}, 1), ({"lora_alpha": 16}, 2), ({"lora_alpha": 16, "use_rslora": True}, 16 / 8**0.5)]
)
def test_a_file_without_metadata_merges_at_its_own_scale(gola_file, backbone, tmp_path, scalars, scale):
    tensors = {name: tensor for name, tensor in load_file(gola_file).items() if tensor.ndim}
    save_file(tensors | {name: torch.tensor(value) for name, value in scalars.items()}, tmp_path / "theirs.bin")
    merged, base = load_network(tmp_path / "theirs.bin", backbone), load_pretrained_network(describe_backbone(backbone))
    factors = [("A", "B"), *((f"GA.{g}", f"GB.{g}") for g in range(3))]
    update = sum(tensors[f"blocks.1.mlp.fc2.lora.{b}"] @ tensors[f"blocks.1.mlp.fc2.lora.{a}"] for a, b in factors)
    difference = merged.blocks[1].mlp.fc2.weight - base.blocks[1].mlp.fc2.weight
    assert merged.architecture.search_size == 224
    assert (difference - scale * update).norm() < 1e-3 * update.norm()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop("blocks.1.mlp.fc1.lora.GB.2"), r"fc1.lora.GB.2 is absent"),
        (lambda t: t.update({"blocks.2.mlp.fc1.lora.A": torch.ones(2, 32)}), "should be absent"),
        (lambda t: t.update({"token_type_embed": torch.ones(5, 48)}), r"\(5, 48\) and should be \(5, 32\)"),
        (lambda t: t["head.cls_mlp.layers.0.bias"].fill_(torch.nan), "layers.0.bias .* not finite"),
        (lambda t: t.pop("token_type_embed"), "not a LoRAT or GOLA tracker"),
    ],
)
def test_a_mismatched_checkpoint_is_rejected(gola_file, backbone, tmp_path, damage, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(gola_file).items()}
    damage(tensors)
    save_file(tensors, tmp_path / "bad.bin")
    with pytest.raises(ValueError, match=message):
        read_checkpoint(tmp_path / "bad.bin", backbone)


def test_unreadable_checkpoints_and_wrong_backbones_are_rejected(gola_file, backbone, tmp_path):
    (tmp_path / "cut.bin").write_bytes(gola_file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        read_checkpoint(tmp_path / "cut.bin")
    save_file(load_file(gola_file), tmp_path / "bare.bin")
    with pytest.raises(ValueError, match=r"width 32.*--backbone"):
        read_checkpoint(tmp_path / "bare.bin")
    with pytest.raises(ValueError, match="3 blocks of width 32"):
        load_pretrained_network(replace(describe_backbone(backbone), depth=3))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ValueError, match="not a DINOv2"):
        load_network(gola_file, str(tmp_path))
    with pytest.raises(ValueError, match="overwrite"):
        merge(gola_file, gola_file)
