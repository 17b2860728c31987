"""Read DINOv2, in Hugging Face's format, into the tracking network."""

import json
from pathlib import Path

import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..config import PATCH, Architecture
from .model import Network

BLOCK_NAMES = {
    "attention.attention.query": "attn.qkv.q",
    "attention.attention.key": "attn.qkv.k",
    "attention.attention.value": "attn.qkv.v",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "scale1",
    "layer_scale2.lambda1": "scale2",
}


def _resolve_file(backbone: str, name: str) -> Path:
    if Path(backbone).is_dir():
        if not (path := Path(backbone) / name).is_file():
            raise FileNotFoundError(f"{path} is missing. Give a DINOv2 in Hugging Face's format as --backbone.")
        return path
    try:
        return Path(hf_hub_download(backbone, name))
    except (OSError, ValueError) as error:
        raise OSError(
            f"{backbone} is neither a directory nor a model on the Hub. Give DINOv2's directory or name as "
            f"--backbone. ({str(error).splitlines()[0]})"
        ) from error


def resolve_weights_file(backbone: str) -> Path:
    return _resolve_file(backbone, "model.safetensors")


def describe_backbone(backbone: str) -> Architecture:
    """The architecture that uses the whole of a DINOv2, given as a directory or a name on the Hub."""
    config = json.loads(_resolve_file(backbone, "config.json").read_text())
    if config.get("model_type") != "dinov2" or config["patch_size"] != PATCH or config.get("use_swiglu_ffn"):
        raise ValueError(f"{backbone} is not a DINOv2 without registers of size small, base or large. Use one that is.")
    return Architecture(backbone, config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"])


def load_pretrained_network(architecture: Architecture) -> Network:
    """A network with DINOv2's weights, a random head and a random type table."""
    found = describe_backbone(architecture.backbone)
    if found.width != architecture.width or found.depth < architecture.depth:
        raise ValueError(
            f"The tracker needs {architecture.depth} blocks of width {architecture.width}, but {found.backbone} has "
            f"{found.depth} of width {found.width}. Give the DINOv2 that it was trained on as --backbone."
        )
    network = Network(architecture)
    path = resolve_weights_file(architecture.backbone)
    try:
        weights = _convert_weights(load_file(path), network)
    except (SafetensorError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged or is not a plain DINOv2 ({error!r}). Fetch it again, or give one without a task's "
            "head as --backbone."
        ) from None
    network.load_state_dict(network.state_dict() | weights)
    return network


def _convert_weights(source: dict[str, Tensor], network: Network) -> dict[str, Tensor]:
    """DINOv2's weights under the network's names and in its shapes."""
    positions = source["embeddings.position_embeddings"][0, 1:].T.float()  # without the class token's
    positions = positions.unflatten(1, (round(positions.shape[1] ** 0.5), -1))
    weights = {
        "positions": F.interpolate(positions[None], (network.grid,) * 2, mode="bicubic")[0].permute(1, 2, 0),
        "patch_embed.weight": source["embeddings.patch_embeddings.projection.weight"].flatten(1),
        "patch_embed.bias": source["embeddings.patch_embeddings.projection.bias"],
        "norm.weight": source["layernorm.weight"],
        "norm.bias": source["layernorm.bias"],
    }
    for name, _ in network.blocks.named_parameters():
        reference = name
        for old, new in BLOCK_NAMES.items():
            reference = reference.replace(new, old)
        weights[f"blocks.{name}"] = source[f"encoder.layer.{reference}"]
    return weights
