"""How PEFT names and orients a LoRA on a parameter instead of a module, such as the weights of fused experts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import peft
from packaging.version import InvalidVersion, Version
from peft import LoraConfig

from .internals.peft_internals import get_rank_and_alpha, has_swapped_features, is_target
from .internals.transformers_internals import is_patched_by_load_adapter
from .key_names import build_layer_pattern, format_name_list, strip_peft_wrappers

EXPERT_A_ON_INPUTS_VERSION = "0.19.1"  # the first release in which every expert's A has the input features
EXPERT_LAYER_PATTERN = re.compile(r"(?P<module>.+\.experts)\.(?P<expert>\d+)\.(?P<projection>\w+)")  # unfused experts

_WRAPPER_ORDERS = (("gate_up_proj", "down_proj"), ("up_proj", "down_proj"))  # in transformers, innermost wrapper first


def get_pattern_keys(config: LoraConfig, layer_names: Iterable[str]) -> dict[str, list[str]]:
    """Return, for each layer, the names under which `rank_pattern` and `alpha_pattern` may list it.

    PEFT wraps a module once for each targeted parameter, and saves the wrappers as `experts`, `experts.base_layer`
    and so on, without the parameters' names. A wrapper gets several names only if they share a rank and an alpha.
    """
    pattern_keys, wrappers_by_module = {layer_name: [layer_name] for layer_name in layer_names}, defaultdict(list)
    if not config.target_parameters:
        return pattern_keys
    for layer_name in pattern_keys:
        if not is_target(config, strip_peft_wrappers(layer_name)):
            wrappers_by_module[strip_peft_wrappers(layer_name)].append(layer_name)
    for module_name, wrapper_names in wrappers_by_module.items():
        parameter_names = _get_targeted_parameter_names(config, module_name, len(wrapper_names))
        order = next(
            (order for order in _WRAPPER_ORDERS if set(order) == parameter_names and len(order) == len(wrapper_names)),
            None,
        )
        names = [f"{module_name}.{parameter_name}" for parameter_name in order or sorted(parameter_names)]
        if order:
            pattern_keys |= {
                layer_name: [name] for layer_name, name in zip(sorted(wrapper_names, reverse=True), names, strict=True)
            }
        elif len({get_rank_and_alpha(config, name) for name in names}) > 1:
            raise ValueError(
                f"The adapter gives {format_name_list(names)} different ranks or alphas, and its tensor names do not "
                "distinguish them. Remove any parameter that the model lacks from `target_parameters`. If "
                "there is none, GOLA cannot convert or export this adapter, though merge_and_unload() merges it."
            )
        elif names:
            pattern_keys |= dict.fromkeys(wrapper_names, names)
    return pattern_keys


def _get_targeted_parameter_names(config: LoraConfig, module_name: str, wrapper_count: int) -> set[str]:
    """Return the parameters that a module's wrappers may target. A target without a dot matches any module."""
    targets = [target.rpartition(".") for target in config.target_parameters or ()]
    qualified_names = {
        parameter_name
        for parent_name, _, parameter_name in targets
        if parent_name and f".{module_name}".endswith(f".{parent_name}")
    }
    return (
        qualified_names
        if len(qualified_names) >= wrapper_count
        else qualified_names | {parameter_name for parent_name, _, parameter_name in targets if not parent_name}
    )


def set_explicit_targets(
    config: LoraConfig, modules: set[str], parameters: set[str], sizes: dict[str, tuple[int, float]]
) -> None:
    """Replace the config's targets with full names, in place. `sizes` maps each name to its rank and alpha."""
    config.target_modules, config.target_parameters = modules, sorted(parameters) or None  # type: ignore[assignment]
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    config.rank_pattern = build_layer_pattern({name: r for name, (r, _) in sizes.items()}, config.r)
    config.alpha_pattern = build_layer_pattern({name: alpha for name, (_, alpha) in sizes.items()}, config.lora_alpha)


def get_peft_release(config: LoraConfig) -> tuple[int, ...]:
    """Return the version of PEFT that wrote the config, or (0,) if it is unknown."""
    try:
        return Version(str(config.peft_version).partition("@")[0]).release
    except InvalidVersion:
        return (0,)


def validate_expert_orientation(config: LoraConfig, layers: dict[str, Any]) -> None:
    """Raise if the A and B of fused experts were saved with their input and output features swapped.

    PEFT would load square ones without an error. If the saved `in_features` and `out_features` differ, they take
    precedence over `peft_version`, because a config keeps that version when a later PEFT saves it again.
    """
    if any(is_patched_by_load_adapter(layer) and layer.in_features != layer.out_features for layer in layers.values()):
        raise ValueError(
            "The load_adapter of this release of transformers breaks PEFT's layers for fused experts, for the rest of "
            "the process. Start again and use PeftModel.from_pretrained, or upgrade transformers."
        )
    if str(config.peft_version).partition("@")[0] == peft.__version__:
        return
    release = get_peft_release(config)
    for name, layer in layers.items():
        if getattr(layer, "num_experts", 1) == 1:
            continue
        is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)
        if release < (0, 19):
            was_swapped = False
        elif release < Version(EXPERT_A_ON_INPUTS_VERSION).release:
            was_swapped = is_transposed
        else:
            was_swapped = not is_transposed
        layer_features = layer.in_features, layer.out_features
        layout = (getattr(config, "layout", None) or {}).get(name)
        features_match = (
            layout and (layout["in_features"], layout["out_features"]) == layer_features != layer_features[::-1]
        )
        if was_swapped != has_swapped_features(layer) and not features_match:
            raise ValueError(
                f"The adapter's config has peft_version={config.peft_version!r}, and PEFT {peft.__version__} stores "
                f"the A and B of fused experts ({name}) with swapped features. Use it with the PEFT release that "
                "created it. If a later release has saved it since, correct `peft_version` in its "
                "adapter_config.json."
            )
