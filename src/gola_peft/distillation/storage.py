"""The replay buffer file: one safetensors file, whose metadata describes its tensors in JSON."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..utils.internals.torch_internals import tree_leaves
from .buffer import DistillationBatch, ReplayBuffer, VocabularyFingerprint
from .capture import FeatureExtractorConfig
from .inputs import InputBatch
from .targets import TeacherTarget

FORMAT_NAME, FORMAT_VERSION = "gola_peft.replay_buffer", 1
MAX_TENSOR_BYTES = 2**30
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def write_buffers(path: Path, buffers: list[ReplayBuffer], module_names: Mapping[nn.Module, str]) -> None:
    """Write the file atomically. Only its owner may read it, since it holds the examples.

    Args:
        module_names: The name in the base model of every module that the buffers refer to.
    """
    tensors: dict[str, Tensor] = {}
    descriptions = [_describe_buffer(buffer, module_names) for buffer in limit_total_size(buffers, MAX_TENSOR_BYTES)]
    manifest = json.dumps(_encode_value(descriptions, tensors))
    metadata = {"format": FORMAT_NAME, "version": str(FORMAT_VERSION), "manifest": manifest}
    metadata["checksum"] = _compute_checksum(manifest, tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        save_file(tensors, temporary_path, metadata)
        temporary_path.chmod(0o600)
        temporary_path.replace(path)


def read_buffers(path: Path, get_module: Callable[[str], nn.Module], model_config: Any) -> list[ReplayBuffer]:
    """Read and verify the file.

    Args:
        get_module: Returns the module that has a given name in the base model.
        model_config: The transformers model's config, or None.
    """
    if not path.is_file():
        raise FileNotFoundError(f"replay_buffer='{path}' is not a file. Give the file that save_replay_buffer wrote.")
    if (size := path.stat().st_size) > MAX_TENSOR_BYTES + _MAX_HEADER_BYTES:
        raise ValueError(f"{path} has {size} bytes, more than save_replay_buffer writes. Give the file that it wrote.")
    remedy = "Restore it from a backup, or give the original examples again as `calibration=`."
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _validate_format(path, metadata)
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 - not iterable
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a replay buffer ({error}). {remedy}") from error
    if metadata.get("checksum") != _compute_checksum(metadata.get("manifest", ""), tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum. {remedy}")
    descriptions = _decode_value(json.loads(metadata["manifest"]), tensors)
    return [_build_buffer(description, get_module, model_config) for description in descriptions]


def is_buffer_file(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == FORMAT_NAME
    except (SafetensorError, OSError):
        return False


def limit_total_size(buffers: list[ReplayBuffer], max_bytes: int) -> list[ReplayBuffer]:
    """Drop batches from whichever buffer is largest until all fit. Each keeps its held-out samples and one batch.

    Synthetic batches are dropped first, and otherwise random ones.
    """
    rng = np.random.default_rng(0)
    kept = [[buffer.batches[index] for index in rng.permutation(len(buffer.batches))] for buffer in buffers]
    for batches in kept:
        batches.sort(key=lambda batch: batch.inputs.is_synthetic)
    sizes = [sum(map(_count_bytes, (*buffer.batches, *buffer.held_out))) for buffer in buffers]
    while sum(sizes) > max_bytes:
        reducible_indices = [index for index, batches in enumerate(kept) if len(batches) > 1]
        if not reducible_indices:
            raise ValueError(
                f"One batch of each of the {len(buffers)} calibrations, with its held-out samples, takes {sum(sizes)} "
                f"bytes, above the limit of {max_bytes}. Remove one with gola_peft.drop_calibration(model, index)."
            )
        largest_index = max(reducible_indices, key=sizes.__getitem__)
        sizes[largest_index] -= _count_bytes(kept[largest_index].pop())
    kept_ids = {id(batch) for batches in kept for batch in batches}
    return [replace(buffer, batches=[batch for batch in buffer.batches if id(batch) in kept_ids]) for buffer in buffers]


def _count_bytes(batch: DistillationBatch) -> int:
    leaves = tree_leaves([batch.inputs.inputs, batch.inputs.loss_mask, batch.targets])
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))


def _validate_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT_NAME:
        raise ValueError(f"{path} is not a replay buffer. Give the file that save_replay_buffer wrote.")
    if metadata.get("version") != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has replay buffer version {metadata.get('version')}, and this gola_peft reads version "
            f"{FORMAT_VERSION}. Upgrade gola_peft."
        )


def _compute_checksum(manifest: str, tensors: dict[str, Tensor]) -> str:
    checksum = hashlib.sha256(manifest.encode())
    for key in sorted(tensors):
        checksum.update(f"{key} {tensors[key].dtype} {list(tensors[key].shape)}".encode())
        checksum.update(tensors[key].flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _encode_value(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON data in which each container is tagged with its type. Its tensors go to `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, Mapping):
        return {"dict": [[key, _encode_value(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode_value(item, tensors) for item in value]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ValueError(
        f"A calibration batch holds a {type(value).__name__}, which a replay buffer cannot store. Give `calibration` "
        "only tensors, numbers and strings, or lists and dicts of them."
    )


def _decode_value(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        return tensors[content]
    if tag == "dict":
        return {key: _decode_value(item, tensors) for key, item in content}
    items = [_decode_value(item, tensors) for item in content]
    return items if tag == "list" else tuple(items)


def _describe_buffer(buffer: ReplayBuffer, module_names: Mapping[nn.Module, str]) -> dict[str, Any]:
    features = buffer.features
    return {
        "calibration_id": buffer.calibration_id,
        "blocks": [module_names[block] for block in features.blocks],
        "lm_head": None if features.lm_head is None else module_names[features.lm_head],
        "includes_outputs": features.includes_outputs,
        "observed_layer": module_names[buffer.observed_layer],
        "vocabulary": buffer.vocabulary,
        "base_signature": buffer.base_signature,
        "held_out_texts": buffer.held_out_texts,
        "batches": [*map(_describe_batch, buffer.batches)],
        "held_out": [*map(_describe_batch, buffer.held_out)],
    }


def _build_buffer(
    description: dict[str, Any], get_module: Callable[[str], nn.Module], model_config: Any
) -> ReplayBuffer:
    lm_head = None if description["lm_head"] is None else get_module(description["lm_head"])
    blocks = [*map(get_module, description["blocks"])]
    return ReplayBuffer(
        FeatureExtractorConfig(blocks, lm_head, description["includes_outputs"], model_config),
        batches=[*map(_build_batch, description["batches"])],
        held_out=[*map(_build_batch, description["held_out"])],
        observed_layer=get_module(description["observed_layer"]),
        calibration_id=description["calibration_id"],
        vocabulary=description["vocabulary"] and VocabularyFingerprint(*description["vocabulary"]),
        base_signature=description["base_signature"],
        held_out_texts=description["held_out_texts"],
    )


def _describe_batch(batch: DistillationBatch) -> dict[str, Any]:
    return {
        "inputs": batch.inputs.inputs,
        "sample_count": batch.inputs.sample_count,
        "dtype": str(batch.inputs.dtype).removeprefix("torch."),
        "loss_mask": batch.inputs.loss_mask,
        "is_synthetic": batch.inputs.is_synthetic,
        "sample_size": batch.sample_size,
        "targets": batch.targets,
    }


def _build_batch(description: dict[str, Any]) -> DistillationBatch:
    inputs = InputBatch(
        description["inputs"],
        description["sample_count"],
        getattr(torch, description["dtype"]),
        description["loss_mask"],
        description["is_synthetic"],
    )
    targets = {key: TeacherTarget(*tensors) for key, tensors in description["targets"].items()}
    return DistillationBatch(inputs, targets, description["sample_size"])
