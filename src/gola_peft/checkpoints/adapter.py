"""Read and validate a LoRA or GOLA adapter, from files or from a loaded model, without its base model."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from peft import LoraConfig
from torch import Tensor, nn

from ..config import UNPARTITIONABLE_VARIANTS, GOLAConfig, validate_partitionable
from ..ops.experts import count_experts, unflatten_experts
from ..ops.partition import choose_partition_sizes
from ..utils.internals.peft_internals import compute_scale, get_rank_and_alpha
from ..utils.key_names import (
    FACTOR_KEY_PATTERN,
    format_factor_key,
    format_name_list,
    get_saved_key,
    strip_peft_wrappers,
)
from ..utils.target_parameters import get_pattern_keys
from . import files
from .config_file import parse_config
from .diffusers_file import find_diffusers_file, read_diffusers_file
from .formats import count_saved_directions, get_calibration_ids, get_projector_keys, upgrade_state_dict
from .from_model import read_model_adapter


@dataclass
class LayerCheckpoint:
    """All r ranks of one layer. In a GOLA adapter the crucial ranks come first.

    Attributes:
        lora_a: Shape (r, in_features, ...). Trailing axes are a convolution's kernel or one axis of fused experts.
        lora_b: Shape (out_features, r, ...).
    """

    lora_a: Tensor
    lora_b: Tensor
    is_embedding: bool
    crucial_ranks: int = 0
    num_groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.lora_a)

    @property
    def expert_count(self) -> int:
        return count_experts(self.lora_b)

    def split_experts(self) -> list["LayerCheckpoint"]:
        """Return one layer for each fused expert, or this layer alone if it has no experts."""
        if self.expert_count == 1:
            return [self]
        return [
            replace(self, lora_a=lora_a, lora_b=lora_b)
            for lora_a, lora_b in zip(self.lora_a.unbind(2), self.lora_b.unbind(2), strict=True)
        ]

    def is_zero(self) -> bool:
        return not (self.lora_a.any() and self.lora_b.any())

    def pad_ranks(self, r: int) -> None:
        """Append zero ranks, in place, until the layer has `r`."""
        padding_rank_count = r - self.rank
        self.lora_a = torch.cat([self.lora_a, self.lora_a.new_zeros(padding_rank_count, *self.lora_a.shape[1:])])
        self.lora_b = torch.cat(
            [self.lora_b, self.lora_b.new_zeros(len(self.lora_b), padding_rank_count, *self.lora_b.shape[2:])], 1
        )


@dataclass
class AdapterCheckpoint:
    config: LoraConfig
    layers: dict[str, LayerCheckpoint]
    extra_tensors: dict[str, Tensor]  # heads, biases, DoRA's magnitudes, embeddings
    origin: str
    pattern_keys: dict[str, list[str]]  # for each layer, its possible keys in `rank_pattern` and `alpha_pattern`
    weights_path: Path | None = None  # set if the adapter was read from a directory in PEFT's format

    def is_regular(self) -> bool:
        """Return whether every layer adds exactly scale · B A, with the rank that the config gives for its name."""
        has_variant = any(getattr(self.config, name, None) for name in UNPARTITIONABLE_VARIANTS)
        return not has_variant and all(layer.rank == layer.lora_b.shape[1] for layer in self.layers.values())

    def get_scale(self, layer_name: str) -> float:
        return compute_scale(self.config, *get_rank_and_alpha(self.config, self.pattern_keys[layer_name][0]))


def read_adapter(
    source: files.StrPath | nn.Module,
    adapter_name: str | None = None,
    subfolder: str = "",
    revision: str | None = None,
    component: str | None = None,
) -> AdapterCheckpoint:
    """Read and validate an adapter.

    Args:
        source: A directory, a weights file, a Hub id, or a model with an adapter loaded.
        adapter_name: The adapter of a model to read. Defaults to the active one.
        subfolder: The adapter's subdirectory in a directory or repository.
        revision: The branch, tag or commit of a Hub repository.
        component: The pipeline component to read from a diffusers file, such as "unet".
    """
    if isinstance(source, nn.Module):
        return _build_checkpoint(*read_model_adapter(source, adapter_name))
    path = files.resolve_path(source, subfolder, revision)
    if weights_path := find_diffusers_file(path):
        settings, tensors = read_diffusers_file(weights_path, component)
        return _build_checkpoint(parse_config(settings, str(weights_path)), tensors, str(weights_path))
    if component is not None:
        raise ValueError(
            f"component={component!r} was given, but {path} is a PEFT adapter, which has no components. Omit "
            "`component`."
        )
    directory = files.get_directory(path)
    config = parse_config(files.read_config(directory), str(directory / files.CONFIG_NAME))
    weights_path = path if path.is_file() and path.name != files.CONFIG_NAME else files.find_weights_file(directory)
    adapter = _build_checkpoint(config, files.read_tensors(weights_path), str(weights_path))
    adapter.weights_path = weights_path
    return adapter


def _build_checkpoint(config: LoraConfig, tensors: dict[str, Tensor], origin: str) -> AdapterCheckpoint:
    if not isinstance(config, GOLAConfig):
        validate_partitionable(config, origin)
    layer_tensors: dict[tuple[str, bool], dict[tuple[str, str], Tensor]] = {}
    extra_tensors = {}
    for name, tensor in _normalize_tensors(tensors, origin).items():
        if match := FACTOR_KEY_PATTERN.fullmatch(name):
            factor_tensors = layer_tensors.setdefault((match["layer"], bool(match["embedding"])), {})
            factor_tensors[match["side"], match["part"] or "weight"] = tensor
        else:
            extra_tensors[name] = tensor
    if not layer_tensors:
        contents = f"only {format_name_list(extra_tensors)}" if extra_tensors else "no tensors at all"
        raise ValueError(
            f"{origin} has no lora_A and lora_B tensors, but {contents}. It was saved from a merged, wrapped or "
            "sharded model, or in another format. Save it again with the PEFT model's save_pretrained."
        )
    if (layout := getattr(config, "layout", None)) and (
        mismatched_names := layout.keys() ^ {name for name, _ in layer_tensors}
    ):
        raise ValueError(
            f"{origin} and its config's `layout` disagree about {format_name_list(mismatched_names)}. Restore both "
            "from the same checkpoint."
        )
    layer_keys = sorted(layer_tensors, key=lambda key: _get_natural_sort_key(key[0]))
    pattern_keys = get_pattern_keys(config, (name for name, _ in layer_keys))
    layers = {}
    for name, is_embedding in layer_keys:
        factor_tensors = layer_tensors.pop((name, is_embedding))
        layers[name] = _build_layer(name, is_embedding, pattern_keys[name][0], factor_tensors, config, origin)
    adapter = AdapterCheckpoint(config, layers, extra_tensors, origin, pattern_keys)
    if isinstance(config, GOLAConfig):
        _validate_layout(adapter, config)
        calibration_counts = [int(tensor[1]) for key, tensor in tensors.items() if key.endswith(".gola_progress")]
        config.calibration_ids = get_calibration_ids(config, max(calibration_counts, default=0))
    return adapter


def _get_natural_sort_key(layer_name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in layer_name.split(".")]


def _validate_layout(adapter: AdapterCheckpoint, config: GOLAConfig) -> None:
    """Check that a GOLA adapter has every tensor that its config describes, including the frozen ones."""
    remedy = (
        "It was saved without its frozen tensors, as under ZeRO-3, or with another config. Restore a complete "
        "checkpoint."
    )
    for name, layer in adapter.layers.items():
        actual = {"r": layer.rank, "crucial_ranks": layer.crucial_ranks}
        actual |= {"in_features": layer.lora_a.shape[1], "out_features": len(layer.lora_b)}
        expected = dict(config.layout[name]) if config.layout else {"crucial_ranks": config.crucial_ranks}
        expected["r"] = get_rank_and_alpha(config, adapter.pattern_keys[name][0])[0]
        for key, value in actual.items():
            if expected.get(key) not in (None, value):
                raise ValueError(
                    f"{name} in {adapter.origin} has {key}={value}, but the config has {key}={expected[key]}. {remedy}"
                )
    saved_names = set(map(strip_peft_wrappers, adapter.extra_tensors))
    if missing_names := [name for name in config.base_tensors or () if strip_peft_wrappers(name) not in saved_names]:
        raise ValueError(
            f"{adapter.origin} lacks {format_name_list(missing_names)}, which its config lists in `base_tensors`. "
            f"{remedy}"
        )


def _normalize_tensors(tensors: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
    """Return the tensors under their canonical names, without duplicates. Raise if one is sharded or not finite."""
    saved_names = {
        key: get_saved_key(key)
        for key in tensors
        # PEFT writes some tensors of a saved module twice, and those of the module that it replaces.
        if ".original_module." not in key
        and not key.endswith(".gola_progress")
        and not (".modules_to_save." in key and key.replace(".modules_to_save.", ".") in tensors)
    }
    if all(name.startswith("module.") for name in saved_names.values()):
        saved_names = {key: name.removeprefix("module.") for key, name in saved_names.items()}
    normalized: dict[str, Tensor] = {}
    for key, name in saved_names.items():
        tensor = tensors[key]
        is_matrix = FACTOR_KEY_PATTERN.fullmatch(name) and not name.endswith(".energies")
        if tensor.numel() == 0 or (is_matrix and tensor.ndim < 2):
            raise ValueError(
                f"{key} in {origin} is empty or flat (shape {tuple(tensor.shape)}): it was saved from ZeRO-3 or FSDP "
                "shards. Gather the weights and save again."
            )
        if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise ValueError(
                f"{key} in {origin} contains NaN or infinity: training diverged. Use an earlier checkpoint."
            )
        if name in normalized and not torch.equal(normalized[name], tensor):
            raise ValueError(f"{origin} contains {name} for several adapters. Save one adapter with save_pretrained.")
        normalized[name] = tensor
    return normalized


def _build_layer(
    name: str,
    is_embedding: bool,
    pattern_key: str,
    factor_tensors: dict[tuple[str, str], Tensor],
    config: LoraConfig,
    origin: str,
) -> LayerCheckpoint:
    """Validate one layer's tensors and concatenate their ranks.

    Args:
        pattern_key: The layer's key in `rank_pattern`. It differs from `name` for a LoRA that targets a parameter.
        factor_tensors: The saved tensors by side and part, such as ("A", "redundant").
        origin: The adapter's name in error messages.
    """
    if not isinstance(config, GOLAConfig):
        rank_parts = ["weight"]
    else:
        rank_parts = ["crucial", "redundant"] if any(part == "crucial" for _, part in factor_tensors) else ["redundant"]
    expected_keys = {(side, rank_part) for side in "AB" for rank_part in rank_parts}
    if isinstance(config, GOLAConfig) and config.layout and count_saved_directions(config.layout[name]):
        expected_keys |= {("A", part) for part in get_projector_keys(config.format_version)}
    if factor_tensors.keys() != expected_keys:
        raise ValueError(
            f"{name} in {origin} has the tensors {format_name_list(map('.'.join, sorted(factor_tensors)))} and needs "
            f"{format_name_list(map('.'.join, sorted(expected_keys)))}. The file is incomplete, or belongs to another "
            "config."
        )
    saved_keys = {key: format_factor_key(name, is_embedding, *key) for key in factor_tensors}
    upgraded = upgrade_state_dict({saved_keys[key]: tensor for key, tensor in factor_tensors.items()})
    factor_tensors = {key: upgraded[saved_key] for key, saved_key in saved_keys.items() if saved_key in upgraded}
    lora_a, lora_b = factor_tensors["A", rank_parts[-1]], factor_tensors["B", rank_parts[-1]]
    if "crucial" in rank_parts:
        lora_a = torch.cat([factor_tensors["A", "crucial"], lora_a], 0)
        lora_b = torch.cat([factor_tensors["B", "crucial"], lora_b], 1)
    if isinstance(config, GOLAConfig):
        num_groups = config.layout[name]["num_groups"] if config.layout else config.num_groups
        crucial_ranks = len(factor_tensors.get(("A", "crucial"), ()))
        crucial_ranks, num_groups = choose_partition_sizes(len(lora_a), crucial_ranks, num_groups)
        return LayerCheckpoint(lora_a, lora_b, is_embedding, crucial_ranks, num_groups)
    r = get_rank_and_alpha(config, pattern_key)[0]
    is_parameter_target = pattern_key != name and lora_a.ndim == 2
    if is_parameter_target and len(lora_a) == lora_b.shape[1] > r > 0 and len(lora_a) % r == 0:  # fused experts
        lora_a, lora_b = unflatten_experts(lora_a, 0, len(lora_a) // r), unflatten_experts(lora_b, 1, len(lora_a) // r)
    if (len(lora_a), lora_b.shape[1]) != (r, r):
        raise ValueError(
            f"{name} in {origin} has A of shape {tuple(lora_a.shape)} and B of shape {tuple(lora_b.shape)}, but the "
            f"config has r={r}. Either the config belongs to another run, or this is a grouped convolution, whose "
            "ranks cannot be reordered."
        )
    return LayerCheckpoint(lora_a, lora_b, is_embedding)
