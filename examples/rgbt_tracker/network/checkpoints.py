"""Tracker checkpoints: single safetensors files with the tensor names of the authors' releases.

A `lora` file (LoRAT's) has `lora.A` and `lora.B` for each layer. A `gola` file (partitioned or trained) keeps the
crucial ranks there and the groups in `lora.GA.g` and `lora.GB.g`. Both need DINOv2; a `merged` file needs nothing.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..config import Architecture
from ..data.files import write_atomically
from .backbone import describe_backbone
from .model import ADAPTED_LAYERS, Network

BACKBONES = {768: "facebook/dinov2-base", 1024: "facebook/dinov2-large"}
FIRST_LAYER = "blocks.0.attn.qkv.q"
RANK_AXIS = {"A": 0, "B": 1}


@dataclass(frozen=True)
class Checkpoint:
    architecture: Architecture
    tensors: dict[str, Tensor]

    @property
    def kind(self) -> str:
        return "merged" if "patch_embed.weight" in self.tensors else "gola" if self.groups else "lora"

    @property
    def groups(self) -> int:
        return sum(name.startswith(f"{FIRST_LAYER}.lora.GA.") for name in self.tensors)

    def count_ranks(self, factor: str) -> int:
        """How many ranks the factor `A` or `GA.0` has in each layer."""
        return len(self.tensors.get(f"{FIRST_LAYER}.lora.{factor}", ()))

    def with_thermal(self) -> "Checkpoint":
        """Extend a visible-only tracker to RGB-T. The online template starts with the initial one's types."""
        if self.architecture.thermal:
            return self
        types = self.tensors["token_type_embed"][[0, 1, -3, -2, -1]]
        architecture = replace(self.architecture, thermal=True, camera_tokens=self.architecture.compact)
        if architecture.camera_tokens:
            types = types.repeat(2, 1)
        return Checkpoint(architecture, self.tensors | {"token_type_embed": types})

    def to_lora(self) -> "Checkpoint":
        """Concatenate each layer's crucial ranks and groups into one LoRA with the same weight update."""
        tensors = {name: tensor for name, tensor in self.tensors.items() if ".lora.G" not in name}
        for name in tensors:
            layer, _, factor = name.partition(".lora.")
            if factor:
                groups = [self.tensors[f"{layer}.lora.G{factor}.{index}"] for index in range(self.groups)]
                tensors[name] = torch.cat([tensors[name], *groups], RANK_AXIS[factor])
        return Checkpoint(self.architecture, tensors)

    def to_visible_lora(self) -> "Checkpoint":
        """Convert a tinted checkpoint to the visible-only LoRA that computes its one-camera outputs."""
        return Checkpoint(replace(self.architecture, thermal=False), self.to_lora().tensors)

    def save(self, path: Path) -> None:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
        # Groups are slices of one tensor, and safetensors refuses tensors that share memory.
        tensors |= {name: t.clone() for name, t in tensors.items() if t.nbytes < t.untyped_storage().nbytes()}
        with write_atomically(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would let only the owner read the file
            try:
                save_file(tensors, partial, {"architecture": json.dumps(asdict(self.architecture))})
            except SafetensorError as error:
                raise OSError(f"Cannot write {path} ({error}). Check that the disk has free space.") from None
            partial.chmod(mode)


def read_checkpoint(path: Path, backbone: str | None = None) -> Checkpoint:
    """Read and check any kind of checkpoint. `backbone` replaces the DINOv2 that it names or implies."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. Give a tracker checkpoint.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            if "token_type_embed" not in names and not ("architecture" in metadata and "positions" in names):
                raise ValueError(f"{path} has no token_type_embed, so it is not a LoRAT or GOLA tracker. Give one.")
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). It may be truncated, a Git LFS pointer or a pickle; "
            "fetch the checkpoint again."
        ) from None

    if "architecture" in metadata:
        architecture = Architecture(**json.loads(metadata["architecture"]))
        architecture = replace(architecture, backbone=backbone or architecture.backbone)
    else:
        types, width = tensors["token_type_embed"].shape
        if not (backbone := backbone or BACKBONES.get(width)):
            raise ValueError(
                f"{path} has width {width}, like neither GOLA-B nor GOLA-L. Give its DINOv2 as --backbone."
            )
        architecture = replace(describe_backbone(backbone), thermal=types != 3)
    checkpoint = Checkpoint(architecture, tensors)
    _validate_checkpoint(checkpoint, path)
    return checkpoint


def _compute_expected_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        weights = Network(checkpoint.architecture).state_dict()
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    if checkpoint.kind == "merged":
        return shapes
    expected = {name: shape for name, shape in shapes.items() if name.startswith("head.")}
    expected["token_type_embed"] = shapes["token_type_embed.weight"]
    factors = [("A", "B", checkpoint.count_ranks("A"))]
    factors += [(f"GA.{g}", f"GB.{g}", checkpoint.count_ranks("GA.0")) for g in range(checkpoint.groups)]
    for name, shape in shapes.items():
        if (layer := name.removesuffix(".weight")).endswith(tuple(ADAPTED_LAYERS)):
            for a, b, ranks in factors:
                expected |= {f"{layer}.lora.{a}": (ranks, shape[1]), f"{layer}.lora.{b}": (shape[0], ranks)}
    return expected


def _validate_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    expected = _compute_expected_shapes(checkpoint)
    found = {name: tuple(t.shape) for name, t in checkpoint.tensors.items() if name not in ("lora_alpha", "use_rslora")}
    if wrong := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        raise ValueError(
            f"{path} does not fit a tracker on {checkpoint.architecture.backbone}: {len(wrong)} tensors differ. "
            f"{wrong[0]} is {found.get(wrong[0], 'absent')} and should be {expected.get(wrong[0], 'absent')}. "
            "Give the DINOv2 that it was trained on as --backbone, or fetch the checkpoint again."
        )
    for name, tensor in checkpoint.tensors.items():
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise ValueError(f"{name} in {path} is not finite, so its training diverged. Use an earlier checkpoint.")
