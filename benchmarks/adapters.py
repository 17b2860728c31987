"""Random LoRAs with the shapes of large language models."""

from importlib.util import find_spec
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file

from gola_peft.ops import partition


def get_projection_shapes(hidden_size: int, intermediate_size: int) -> dict[str, tuple[int, int]]:
    """Return (in_features, out_features) for each of a Llama block's seven projections."""
    attention_shapes = {
        "q": (hidden_size, hidden_size),
        "k": (hidden_size, 1024),
        "v": (hidden_size, 1024),
        "o": (hidden_size, hidden_size),
    }
    return attention_shapes | {
        "gate": (hidden_size, intermediate_size),
        "up": (hidden_size, intermediate_size),
        "down": (intermediate_size, hidden_size),
    }


LLAMA_8B_SHAPES = get_projection_shapes(4096, 14336)
LLAMA_70B_SHAPES = get_projection_shapes(8192, 28672)


def write_lora(lora_directory: Path, shapes: dict[str, tuple[int, int]], block_count: int, dtype: torch.dtype) -> None:
    """Save a random rank-64 LoRA. `shapes` maps each layer of a block to (in_features, out_features)."""
    torch.manual_seed(0)
    tensors = {}
    for block_index in range(block_count):
        for name, (in_features, out_features) in shapes.items():
            for factor_name, shape in (("A", (64, in_features)), ("B", (out_features, 64))):
                tensor = torch.empty(shape).uniform_(-0.02, 0.02).to(dtype)
                tensors[f"base_model.model.{block_index}.{name}.lora_{factor_name}.weight"] = tensor
    LoraConfig(r=64, lora_alpha=64, target_modules=list(shapes)).save_pretrained(str(lora_directory))
    save_file(tensors, lora_directory / "adapter_model.safetensors")


def install_k_means_fallback() -> None:
    """Group ranks in index order if k-means-constrained is not installed. Step time is independent of the grouping."""
    if not find_spec("k_means_constrained"):
        partition.group_ranks = lambda lora_b, group_count, seed: torch.arange(lora_b.shape[1])
