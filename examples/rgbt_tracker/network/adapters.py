"""Put LoRA or GOLA on the network, and move adapters between PEFT and tracker checkpoints."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save
from torch import Tensor

import gola_peft

from ..config import Architecture, Recipe
from ..data.files import translate_disk_errors
from .backbone import load_pretrained_network
from .checkpoints import RANK_AXIS, Checkpoint
from .model import ADAPTED_LAYERS, TRAINED_MODULES

PREFIX = "base_model.model."


def _get_lora_settings(rank: int, alpha: float, rslora: bool = False) -> dict[str, Any]:
    layers = {"target_modules": ADAPTED_LAYERS, "modules_to_save": TRAINED_MODULES}
    return {"r": rank, "lora_alpha": alpha, "use_rslora": rslora, **layers}


def _get_gola_settings(recipe: Recipe) -> dict[str, Any]:
    exact_penalty = {"orth_weight": recipe.orth_weight, "orth_channels": None, "seed": recipe.seed}
    return {"crucial_ranks": recipe.crucial_ranks, "num_groups": recipe.groups, **exact_penalty}


def create_lora(architecture: Architecture, rank: int) -> Any:
    return get_peft_model(load_pretrained_network(architecture), LoraConfig(**_get_lora_settings(rank, rank)))


def load_adapter(checkpoint: Checkpoint, recipe: Recipe, partition: bool = False) -> Any:
    """The checkpoint as a trainable PEFT model. With `partition`, a LoRA becomes a GOLA."""
    network = load_pretrained_network(checkpoint.architecture)
    with TemporaryDirectory() as directory:
        with translate_disk_errors(Path(directory)):
            _write_peft_directory(checkpoint, recipe, directory)
        if partition and checkpoint.kind == "lora":
            return get_peft_model(network, gola_peft.from_lora(directory, **_get_gola_settings(recipe)))
        return PeftModel.from_pretrained(network, directory, is_trainable=True, torch_device="cpu")


def _write_peft_directory(checkpoint: Checkpoint, recipe: Recipe, directory: str) -> None:
    tensors, groups = checkpoint.tensors, checkpoint.groups
    rank = checkpoint.count_ranks("A") + groups * checkpoint.count_ranks("GA.0")
    alpha = tensors["lora_alpha"].item() if "lora_alpha" in tensors else rank
    settings = _get_lora_settings(rank, alpha, bool(tensors.get("use_rslora", False)))
    if groups:
        recipe = replace(recipe, crucial_ranks=checkpoint.count_ranks("A"), groups=groups)
        gola_peft.GOLAConfig(**settings, **_get_gola_settings(recipe)).save_pretrained(directory)
    else:
        LoraConfig(**settings).save_pretrained(directory)

    weights = {name: tensor for name, tensor in tensors.items() if name.startswith("head.")}
    weights["token_type_embed.weight"] = tensors["token_type_embed"]
    for name, tensor in tensors.items():
        layer, _, factor = name.partition(".lora.")
        if factor in RANK_AXIS:
            if tensor.numel():
                weights[f"{layer}.lora_{factor}.{'crucial' if groups else 'weight'}"] = tensor
            if groups:
                parts = [tensors[f"{layer}.lora.G{factor}.{g}"] for g in range(groups)]
                weights[f"{layer}.lora_{factor}.redundant"] = torch.cat(parts, RANK_AXIS[factor])
    Path(directory, "adapter_model.safetensors").write_bytes(save({PREFIX + n: w.float() for n, w in weights.items()}))


def to_checkpoint(model: Any) -> Checkpoint:
    """The adapter, head and type table of a PEFT model, under the authors' names."""
    config = model.active_peft_config
    tensors: dict[str, Tensor] = {
        "lora_alpha": torch.tensor(config.lora_alpha),
        "use_rslora": torch.tensor(config.use_rslora),
    }
    for name, tensor in get_peft_model_state_dict(model, save_embedding_layers=False).items():
        layer, _, factor_and_part = name.removeprefix(PREFIX).partition(".lora_")
        factor, _, part = factor_and_part.partition(".")
        if part == "redundant":
            # An adapter without crucial ranks has no tensor for them, and a checkpoint has an empty one.
            tensors.setdefault(f"{layer}.lora.{factor}", tensor.narrow(RANK_AXIS[factor], 0, 0))
            for g, group in enumerate(tensor.chunk(config.num_groups, RANK_AXIS[factor])):
                tensors[f"{layer}.lora.G{factor}.{g}"] = group
        elif part in ("crucial", "weight"):
            tensors[f"{layer}.lora.{factor}"] = tensor
        elif not factor:
            tensors[layer.replace("token_type_embed.weight", "token_type_embed")] = tensor
    return Checkpoint(model.architecture, tensors)
