"""from_lora: partition a trained LoRA."""

import warnings
from collections import defaultdict
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..config import (
    GOLAConfig,
    LayerLayout,
    SourceLoraWeights,
    get_lora_settings,
    get_scale_settings,
    validate_calibration,
)
from ..ops.partition import MAX_DEFAULT_GROUPS, MAX_RANK, choose_partition_sizes, order_ranks, select_ranks
from ..utils.key_names import build_layer_pattern, format_factor_key, format_name_list
from ..utils.model_card import get_public_name
from ..utils.target_parameters import EXPERT_LAYER_PATTERN, get_peft_release
from .adapter import AdapterCheckpoint, read_adapter
from .auxiliary_files import validate_no_other_weights
from .config_file import round_if_integral
from .files import CONFIG_NAME, DIFFUSERS_WEIGHTS_NAMES, WEIGHTS_NAMES, StrPath, list_module_directories
from .from_model import get_sentence_transformer
from .heads import collect_extra_tensors, fold_into_saved_modules

_BASE_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_INIT_SETTINGS = ("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config")
_NON_OVERRIDABLE_FIELDS = (
    *("lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "target_modules"),
    *("layout", "base_tensors", "format_version", "source_weights", "calibration_ids"),
)
_INHERITED_FIELDS = (
    *("orth_weight", "orth_channels", "orth_pairs", "orth_sides"),
    *("rehearsal_weight", "seed", "calibration_ids"),
)


def from_lora(
    adapter: StrPath | nn.Module,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    replay_buffer: StrPath | None = None,
    r: int | None = None,
    keep_heads: bool = True,
    adapter_name: str | None = None,
    subfolder: str = "",
    revision: str | None = None,
    component: str | None = None,
    **overrides: Any,
) -> GOLAConfig:
    """Read, check and partition a trained LoRA or GOLA adapter. `get_peft_model(base, config)` then gives its outputs.

    Args:
        adapter: A directory, a Hub id, a diffusers LoRA file, or a model with an adapter loaded, which may be a
            `SentenceTransformer`. It is not changed. A GOLA adapter keeps its settings unless they are overridden.
        calibration: Unlabelled examples of the task to keep: strings, conversations, images, a dataset, or batches of
            the model's keyword inputs. With "self", a language model generates them. They are run when the config is
            applied to its base model, and replayed during training. Without any, this is the paper's method.
        tokenizer: The tokenizer or processor for examples that need one, if not the adapter's or its base's.
        replay_buffer: A file from `save_replay_buffer`. Its calibrations are restored, each with its original
            teacher's targets, and `calibration` is added after them.
        r: Raise every layer to this rank with new ranks, which leave the outputs unchanged.
        keep_heads: False leaves out the saved output heads, so that the base model's own, such as a classifier with
            other labels, are trained instead.
        adapter_name: The adapter of a model to convert. Defaults to the active one.
        subfolder: The adapter's subdirectory in its directory or repository.
        revision: The branch, tag or commit of a Hub repository.
        component: The diffusers pipeline component to convert, such as "unet", if the file adapts several.
        **overrides: Fields of `GOLAConfig`, other than those that would change what the LoRA computes.
    """
    if invalid_overrides := [name for name in overrides if name in _NON_OVERRIDABLE_FIELDS]:
        raise ValueError(
            f"{invalid_overrides} cannot be overridden: the converted adapter must compute what the LoRA does."
        )
    if calibration is not None:
        validate_calibration(calibration)
    lora = read_adapter(adapter, adapter_name, subfolder, revision, component)
    overrides = {"source_lora": get_source_name(adapter, subfolder)} | overrides
    if isinstance(lora.config, GOLAConfig):
        overrides = _get_inherited_settings(lora.config, keeps_sizes=r is None, overrides=overrides) | overrides
        lora.config = LoraConfig(**get_lora_settings(lora.config))
    overrides |= {"calibration": calibration, "tokenizer": tokenizer, "replay_buffer": replay_buffer}
    is_calibrated = calibration is not None or replay_buffer is not None
    config = partition_checkpoint(lora, r, keep_heads, reorder_ranks=not is_calibrated, **overrides)
    assert config.source_weights is not None
    config.source_weights.source = lora.weights_path.parent.absolute() if lora.weights_path else None
    _warn_about_omitted_modules(adapter, lora)
    return config


def _get_inherited_settings(config: GOLAConfig, keeps_sizes: bool, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a continuation takes over from a GOLA adapter. Its k and n go together or not at all."""
    settings = {name: getattr(config, name) for name in _INHERITED_FIELDS}
    layouts = (config.layout or {}).values()
    sizes = {(layout["crucial_ranks"], layout["num_groups"]) for layout in layouts}
    if keeps_sizes and len(sizes) == 1 and not overrides.keys() & {"crucial_ranks", "num_groups"}:
        crucial_ranks, num_groups = sizes.pop()
        if crucial_ranks:
            settings |= {"crucial_ranks": crucial_ranks, "num_groups": num_groups}
    return settings


def get_source_name(adapter: StrPath | nn.Module, subfolder: str = "") -> str | None:
    """Return the LoRA's name for a model card, without its local path."""
    if isinstance(adapter, nn.Module):
        return None
    if Path(adapter).name in (CONFIG_NAME, *WEIGHTS_NAMES, *DIFFUSERS_WEIGHTS_NAMES):
        adapter = Path(adapter).parent
    return f"{get_public_name(adapter)}/{subfolder}".rstrip("/")


def partition_checkpoint(
    lora: AdapterCheckpoint,
    r: int | None = None,
    keep_heads: bool = True,
    *,
    reorder_ranks: bool = True,
    **overrides: Any,
) -> GOLAConfig:
    """Partition an adapter that has been read. Its layers are removed from `lora`, which cannot be used afterwards.

    Args:
        lora: The source LoRA.
        r: See `from_lora`.
        keep_heads: See `from_lora`.
        reorder_ranks: False skips scoring and grouping, for a calibration that will choose the ranks again.
        **overrides: Fields of `GOLAConfig`.
    """
    _validate_convertible(lora)
    fold_into_saved_modules(lora)
    untrained_layers = {name for name, layer in lora.layers.items() if layer.is_zero()}
    source_ranks = {name: layer.rank for name, layer in lora.layers.items()}
    if r is not None:
        _increase_rank(lora, r, overrides.get("seed", GOLAConfig.seed))
    settings = get_lora_settings(lora.config, inference_mode=False, init_lora_weights=True)
    for name in (*_INIT_SETTINGS, "peft_version"):
        settings.pop(name, None)
    if any(layer.expert_count > 1 for layer in lora.layers.values()):
        settings["peft_version"] = lora.config.peft_version  # determines the orientation of the experts' A
    config = GOLAConfig(**settings | overrides)
    partition_sizes = {}
    for name, layer in lora.layers.items():
        try:
            partition_sizes[name] = choose_partition_sizes(layer.rank, config.crucial_ranks, config.num_groups)
            uses_default_sizes = config.crucial_ranks is None and config.num_groups is None
            if uses_default_sizes and partition_sizes[name][0] > source_ranks[name]:
                # Added ranks are untrained, so none of them is frozen.
                candidate_sizes = [
                    choose_partition_sizes(layer.rank, crucial_ranks)
                    for crucial_ranks in range(source_ranks[name], 0, -1)
                ]
                partition_sizes[name] = next(
                    (size for size in candidate_sizes if size[1] <= MAX_DEFAULT_GROUPS), candidate_sizes[0]
                )
        except ValueError as error:
            hint = " from_lora(..., r=8) adds ranks." if layer.rank < 3 else ""
            raise ValueError(f"{name}: {error}{hint}") from None

    tensors, required_heads = collect_extra_tensors(lora, config, keep_heads)
    config.layout = {}
    permutations = _order_layer_ranks(lora, partition_sizes, config.seed) if reorder_ranks else {}
    for name, (crucial_ranks, num_groups) in partition_sizes.items():
        layer = lora.layers.pop(name)
        permutation = permutations.get(name, torch.arange(layer.rank))
        for partition_name, rank_indices in (
            ("crucial", permutation[:crucial_ranks]),
            ("redundant", permutation[crucial_ranks:]),
        ):
            if len(rank_indices):
                for side, factor in zip("AB", select_ranks(layer.lora_a, layer.lora_b, rank_indices), strict=True):
                    tensors[format_factor_key(name, layer.is_embedding, side, partition_name)] = factor
        config.layout[name] = LayerLayout(
            in_features=layer.lora_a.shape[1],
            out_features=len(layer.lora_b),
            crucial_ranks=crucial_ranks,
            num_groups=num_groups,
            order=" ".join(map(str, permutation.tolist())) if layer.expert_count == 1 else "",
        )
        if name in untrained_layers:
            config.layout[name]["untrained"] = True
    if len(distinct_sizes := set(partition_sizes.values())) == 1:
        config.crucial_ranks, config.num_groups = distinct_sizes.pop()
    config.source_weights = SourceLoraWeights(tensors, required_heads, get_scale_settings(config))
    return config


def _order_layer_ranks(
    lora: AdapterCheckpoint, partition_sizes: dict[str, tuple[int, int]], seed: int
) -> dict[str, Tensor]:
    """Return each layer's rank permutation. Experts with separate layers are batched, as fused experts are."""
    layer_groups, permutations = defaultdict(list), {}
    for name, layer in lora.layers.items():
        expert_match = EXPERT_LAYER_PATTERN.fullmatch(name) if layer.lora_b.ndim == 2 else None
        group_name = expert_match.group("module", "projection") if expert_match else name
        layer_groups[group_name, layer.lora_a.shape, layer.lora_b.shape].append(name)
    for names in tqdm(layer_groups.values(), "Partitioning", unit="layer", delay=2, leave=False):
        layers = [lora.layers[name] for name in names]
        if len(layers) == 1:
            permutations[names[0]] = order_ranks(layers[0].lora_a, layers[0].lora_b, *partition_sizes[names[0]], seed)
        else:
            lora_a, lora_b = (
                torch.stack([layer.lora_a for layer in layers]),
                torch.stack([layer.lora_b for layer in layers]),
            )
            permutation = order_ranks(lora_a.movedim(0, -1), lora_b.movedim(0, -1), *partition_sizes[names[0]], seed)
            permutations.update(zip(names, permutation.T, strict=True))
    return permutations


def _warn_about_omitted_modules(adapter: StrPath | nn.Module, lora: AdapterCheckpoint) -> None:
    """Warn about sentence-transformers' other modules. A config applies only to the transformer, so it omits them."""
    if isinstance(adapter, nn.Module):
        later_modules = list((get_sentence_transformer(adapter) or nn.Identity()).children())[1:]
        module_names = [type(module).__name__ for module in later_modules if list(module.parameters())]
    else:
        module_names = list_module_directories(lora.weights_path.parent) if lora.weights_path else []
    if module_names:
        warnings.warn(
            f"The config contains the LoRA, but not the modules that follow it ({format_name_list(module_names)}). "
            'Keep those by using the SentenceTransformer that has them: model.delete_adapter("default"), then '
            "model.add_adapter(config).",
            stacklevel=3,
        )


def _validate_convertible(lora: AdapterCheckpoint) -> None:
    if isinstance(lora.config, GOLAConfig):
        raise ValueError(f"{lora.origin} is already GOLA. Continue it with gola_peft.from_lora.")
    if lora.weights_path:
        validate_no_other_weights(lora.weights_path)
    if str(init_method := lora.config.init_lora_weights).lower().startswith(_BASE_REWRITING_INITS):
        raise ValueError(
            f"{lora.origin} has init_lora_weights={init_method!r}, which rewrites the base weights. Save it as a "
            "plain LoRA with save_pretrained(path_initial_model_for_weight_conversion=...). Or save the rewritten "
            "base (model.unload()), use that as the base, and set init_lora_weights to true in the adapter's config."
        )
    if all(layer.is_zero() for layer in lora.layers.values()):
        raise ValueError(
            f"Every layer of {lora.origin} has a zero factor, as at initialisation: it was never trained. Use a "
            "trained checkpoint, or start a new adapter from GOLAConfig()."
        )
    if get_peft_release(lora.config) < (0, 22) and any(name.endswith(".base_layer.out_proj") for name in lora.layers):
        raise ValueError(
            f"{lora.origin} adapts MultiheadAttention, which PEFT scaled differently before 0.22. Load it with "
            "PeftModel.from_pretrained in PEFT 0.22, and pass that model to from_lora."
        )


def _increase_rank(lora: AdapterCheckpoint, r: int, seed: int) -> None:
    """Add ranks initialised as LoRA's are, and raise alpha with the rank so that each layer keeps its scale."""
    config = lora.config
    if type(r) is not int or not config.r <= r <= MAX_RANK:
        raise ValueError(
            f"r={r!r} is invalid: `r` can only add ranks. Choose an integer from {config.r} to {MAX_RANK}."
        )
    generator = torch.Generator().manual_seed(seed)
    ranks: dict[str, int] = {}
    alphas: dict[str, float] = {}
    for name, layer in lora.layers.items():
        rank = max(r, layer.rank)
        ranks |= dict.fromkeys(lora.pattern_keys[name], rank)
        alpha = lora.get_scale(name) * (rank**0.5 if config.use_rslora else rank)
        alphas |= dict.fromkeys(lora.pattern_keys[name], round_if_integral(alpha))
        source_rank, init_bound = layer.rank, (layer.lora_a[0].numel() / layer.expert_count) ** -0.5
        layer.pad_ranks(rank)
        layer.lora_a[source_rank:].uniform_(-init_bound, init_bound, generator=generator)
    config.r, config.lora_alpha = r, mode(alphas.values())  # type: ignore[assignment]
    config.rank_pattern = build_layer_pattern(ranks, r)
    config.alpha_pattern = build_layer_pattern(alphas, config.lora_alpha)
