"""to_lora: write a GOLA adapter as plain LoRA."""

import tempfile
from pathlib import Path

import torch
from peft import LoraConfig
from torch import nn

from ..config import GOLAConfig, get_lora_settings
from ..ops.experts import flatten_experts
from ..utils.key_names import format_factor_key, format_name_list
from ..utils.model_card import MODEL_CARD_NAME, write_model_card
from . import files
from .adapter import AdapterCheckpoint, read_adapter
from .auxiliary_files import copy_auxiliary_files, validate_no_other_weights
from .from_model import get_sentence_transformer
from .output_directory import create_output_directory


def to_lora(
    model_or_folder: files.StrPath | nn.Module,
    output_dir: files.StrPath,
    *,
    adapter_name: str | None = None,
    component: str | None = None,
    subfolder: str = "",
    revision: str | None = None,
) -> None:
    """Write a plain LoRA adapter with the same outputs, for stock PEFT, vLLM and llama.cpp.

    llama.cpp reads one alpha for all layers and ignores rsLoRA. So rsLoRA, per-layer scales and a fractional alpha are
    folded into B, and layers of lower rank are padded with zeros.

    Args:
        model_or_folder: A GOLA model, also within a `SentenceTransformer`, or a saved adapter's directory or Hub id.
        output_dir: A new or empty directory.
        adapter_name: The adapter of a model to export. Defaults to the active one.
        component: Write diffusers' single file instead, for this pipeline component, such as "unet".
        subfolder: The adapter's subdirectory in its directory or repository.
        revision: The branch, tag or commit of a Hub repository.
    """
    with create_output_directory(output_dir) as directory:
        source = model_or_folder
        if not isinstance(source, nn.Module):
            source = files.resolve_path(source, subfolder, revision)
        adapter = read_adapter(source, adapter_name)
        if not isinstance(gola_config := adapter.config, GOLAConfig):
            raise ValueError(f"{adapter.origin} is plain LoRA already. Use it as it is.")
        if adapter.weights_path:
            validate_no_other_weights(adapter.weights_path)
            copy_auxiliary_files(adapter.weights_path, directory, (*files.AUXILIARY_FILE_PATTERNS, MODEL_CARD_NAME))
        elif isinstance(source, nn.Module) and (sentence_transformer := get_sentence_transformer(source)) is not None:
            with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
                sentence_transformer.save(temporary_directory, create_model_card=False)
                copy_auxiliary_files(Path(temporary_directory), directory)
        _write_lora(adapter, directory, component)
        write_model_card(
            directory,
            gola_config.base_model_name_or_path,
            gola_config.source_lora,
            "diffusers" if component else "lora",
        )


def _write_lora(adapter: AdapterCheckpoint, directory: Path, component: str | None) -> None:
    config = LoraConfig(**get_lora_settings(adapter.config, inference_mode=True))
    # Only PEFT loads irregular adapters, and it supports per-layer scales.
    is_regular = adapter.is_regular()
    if component and (config.target_parameters or not is_regular):
        raise ValueError(
            f"component={component!r} was given, but {adapter.origin} uses a LoRA variant that diffusers' format "
            "cannot store. Omit `component`."
        )
    if component and (unsupported_names := [name for name in adapter.extra_tensors if ".lora_" not in name]):
        raise ValueError(
            f"With component={component!r}, diffusers would not load {format_name_list(unsupported_names)} of "
            f"{adapter.origin}. Omit `component`, or merge the adapter."
        )
    needs_normalization = config.use_rslora or config.rank_pattern or config.alpha_pattern or config.lora_alpha % 1
    if is_regular and (needs_normalization or component):
        config.r = config.lora_alpha = max(layer.rank for layer in adapter.layers.values())
        config.use_rslora, config.rank_pattern, config.alpha_pattern = False, {}, {}
        _normalize_ranks_and_scales(adapter, config.r)
    if config.target_parameters:
        # PEFT would match the suffix "up_proj", as of a shared expert, to the fused experts too, and double their rank.
        config.target_modules = [name for name in adapter.layers if adapter.pattern_keys[name] == [name]]
    if config.modules_to_save and not any("pre_classifier." in name for name in adapter.extra_tensors):
        # PEFT lists this module for every sequence classifier, even if the model has none, and vLLM rejects the name.
        config.modules_to_save = [name for name in config.modules_to_save if name != "pre_classifier"]
    tensors = {name: tensor.clone() for name, tensor in adapter.extra_tensors.items()}
    for name, layer in adapter.layers.items():
        for axis, (side, factor) in enumerate(zip("AB", (layer.lora_a, layer.lora_b), strict=True)):
            weight = flatten_experts(factor, axis) if layer.expert_count > 1 else factor
            tensors[format_factor_key(name, layer.is_embedding, side, "weight")] = weight
    if component:
        files.write_tensors(directory / files.DIFFUSERS_WEIGHTS_NAME, tensors, f"{component}.")
    else:
        files.write_tensors(directory / files.WEIGHTS_NAMES[0], tensors)
        config.save_pretrained(str(directory))


def _normalize_ranks_and_scales(adapter: AdapterCheckpoint, r: int) -> None:
    """Pad every layer to rank `r` and fold its scale into B, in place."""
    for name, layer in adapter.layers.items():
        if (scale := adapter.get_scale(name)) != 1:
            dtype = torch.promote_types(layer.lora_b.dtype, torch.float32)  # half precision would round the product
            layer.lora_a, layer.lora_b = layer.lora_a.to(dtype), layer.lora_b.to(dtype) * scale
            if (bias_key := f"{name}.lora_B.bias") in adapter.extra_tensors:
                adapter.extra_tensors[bias_key] = adapter.extra_tensors[bias_key].to(dtype) * scale
        layer.pad_ranks(r)
