"""Turn any checkpoint into a plain network, and write that as one safetensors or ONNX file."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .config import PATCH, SHIPPED, Architecture
from .data.files import validate_output_path, write_atomically
from .network.backbone import load_pretrained_network
from .network.checkpoints import Checkpoint, read_checkpoint
from .network.fused import fuse_network
from .network.model import Network

ONNX_TOLERANCE = 1e-3


def load_network(path: str | Path = SHIPPED, backbone: str | None = None) -> Network:
    """The float32 network of any kind of checkpoint, with its adapters merged. By default, the shipped tracker's."""
    checkpoint = read_checkpoint(Path(path), backbone)
    if checkpoint.kind != "merged":
        return _merge_adapter(checkpoint.to_lora())
    with torch.device("meta"):
        network = Network(checkpoint.architecture)
    network.load_state_dict(checkpoint.tensors, assign=True)
    return network.float().eval()


def _merge_adapter(lora: Checkpoint) -> Network:
    """Compute what PEFT's `merge_and_unload` does. Importing PEFT would double the start-up time of `track`."""
    network, rank = load_pretrained_network(lora.architecture), lora.count_ranks("A")
    scale = float(lora.tensors.get("lora_alpha", rank)) / (rank**0.5 if lora.tensors.get("use_rslora") else rank)
    weights = network.state_dict()  # shares its storage with the network
    weights["token_type_embed.weight"].copy_(lora.tensors["token_type_embed"])
    for name, tensor in lora.tensors.items():
        if name.startswith("head."):
            weights[name].copy_(tensor)
        elif (layer := name.removesuffix(".lora.A")) != name:
            weights[f"{layer}.weight"].addmm_(lora.tensors[f"{layer}.lora.B"].float(), tensor.float(), alpha=scale)
    return network.eval()


def merge(checkpoint: Path, output: Path, backbone: str | None = None) -> None:
    validate_output_path(output, checkpoint)
    network = load_network(checkpoint, backbone)
    Checkpoint(network.architecture, network.state_dict()).save(output)


def convert_to_float16(checkpoint: Path, output: Path, backbone: str | None = None) -> None:
    """Write the same checkpoint in float16."""
    validate_output_path(output, checkpoint)
    full = read_checkpoint(checkpoint, backbone)
    tensors = {name: t.half() if t.ndim else t for name, t in full.tensors.items()}
    if not all(t.isfinite().all() for t in tensors.values()):
        raise ValueError(f"{checkpoint} holds values that are too large for float16. Keep it as it is.")
    Checkpoint(full.architecture, tensors).save(output)


def create_random_inputs(architecture: Architecture, batch: int) -> dict[str, Tensor]:
    """Seeded arguments for `Network.forward`."""
    generator, small, large = torch.Generator().manual_seed(batch), architecture.template_size, architecture.search_size
    templates, modalities = architecture.templates, architecture.modalities
    return {
        "templates": torch.randn(batch, templates, modalities, 3, small, small, generator=generator),
        "masks": torch.randint(2, (batch, templates, small // PATCH, small // PATCH), generator=generator),
        "search": torch.randn(batch, modalities, 3, large, large, generator=generator),
    }


@torch.no_grad()
def export_onnx(checkpoint: Path, output: Path, backbone: str | None = None) -> float:
    """Write `Network.forward` for any batch size. Returns onnxruntime's largest difference from PyTorch."""
    import onnxruntime
    import onnxscript  # noqa: F401  (PyTorch would report it missing only after tracing)

    validate_output_path(output, checkpoint)
    network = load_network(checkpoint, backbone)
    example, batch = create_random_inputs(network.architecture, 2), torch.export.Dim("batch")
    inputs = create_random_inputs(network.architecture, 1)
    expected, network = network(**inputs), fuse_network(network, torch.float32)
    with write_atomically(output) as partial:
        torch.onnx.export(
            network,
            tuple(example.values()),
            partial,
            input_names=list(example),
            output_names=["logits", "boxes"],
            dynamic_shapes=[{0: batch}, {0: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC}],
            external_data=False,
            verbose=False,
        )
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        outputs = session.run(None, {name: values.numpy() for name, values in inputs.items()})
        error = float(np.max([np.abs(a - b.numpy()).max() for a, b in zip(outputs, expected, strict=True)]))
        if not error <= ONNX_TOLERANCE:
            raise ValueError(f"onnxruntime differs from PyTorch by {error:.2g}, so {output} was not written.")
    return error
