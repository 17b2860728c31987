"""Convert an adapter that has a layer for each expert, as in transformers 4, for a model whose experts are fused.

The gate and up projections become one layer with the ranks of both: A's rows are concatenated, and B is block-diagonal.
Its crucial ranks are those of both projections, and so is each of its groups.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import GOLAConfig
from ..utils.internals.peft_internals import get_rank_and_alpha, is_target
from ..utils.key_names import strip_model_wrappers
from ..utils.layer_roles import get_modules_by_base_name
from ..utils.module_renames import build_name_resolver
from ..utils.target_parameters import (
    EXPERT_A_ON_INPUTS_VERSION,
    EXPERT_LAYER_PATTERN,
    get_pattern_keys,
    set_explicit_targets,
)

# The projections of each fused parameter, in output order, with their aliases. PEFT wraps the parameters in this order.
_FUSED_PROJECTIONS = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "down_proj": (("down_proj", "w2"),),
}
_MERGE_REMEDY = "Merge it into its base with transformers 4 instead."


class FusedParameter(NamedTuple):
    """The name of a fused parameter, and for each expert the names of the layers that it replaces."""

    parameter_name: str
    expert_layers: list[list[str]]


def fuse_config(config: GOLAConfig, model: nn.Module) -> None:
    """Describe the experts' layers, and routers that are no longer linear layers, as targeted parameters."""
    assert config.layout is not None
    fused_parameters, routers = _find_fused_parameters(config.layout, model), _find_routers(config, model)
    if not fused_parameters and not routers:
        return
    if config.lora_dropout:
        raise ValueError(
            f"The adapter has lora_dropout={config.lora_dropout}, but this model's experts and routers are plain "
            "parameters, on which PEFT has no dropout. Pass lora_dropout=0 to from_lora, or set it in the adapter's "
            "config."
        )
    unfused_names = {name for entry in fused_parameters.values() for names in entry.expert_layers for name in names}
    layout = {name: layer for name, layer in config.layout.items() if name not in unfused_names}
    pattern_keys = get_pattern_keys(config, layout)
    sizes = {routers.get(key, key): get_rank_and_alpha(config, key) for names in pattern_keys.values() for key in names}
    for name, (parameter_name, expert_layers) in fused_parameters.items():
        if len({_get_layer_signature(config, entry) for names in expert_layers for entry in names}) > 1:
            raise ValueError(
                f"The layers that are now fused into {parameter_name} differ in rank or alpha. {_MERGE_REMEDY}"
            )
        first_layout, projection_count = config.layout[expert_layers[0][0]], len(expert_layers[0])
        r, alpha = get_rank_and_alpha(config, expert_layers[0][0])
        sizes[parameter_name] = (
            r * projection_count,
            alpha * (math.sqrt(projection_count) if config.use_rslora else projection_count),
        )
        layout[name] = first_layout | {"out_features": first_layout["out_features"] * projection_count, "order": ""}
        layout[name]["crucial_ranks"] *= projection_count
    target_modules = {name for name in pattern_keys if pattern_keys[name] == [name] and name not in routers}
    set_explicit_targets(config, target_modules, sizes.keys() - target_modules, sizes)
    config.layout = layout
    if fused_parameters:
        config.crucial_ranks, config.peft_version = None, EXPERT_A_ON_INPUTS_VERSION


def fuse_tensors(tensors: dict[str, Tensor], config: GOLAConfig, model: nn.Module) -> dict[str, Tensor]:
    """Return saved tensors with the experts' factors fused, for a config that has been through `fuse_config`."""
    layer_names = [key.removesuffix(".lora_A.redundant") for key in tensors if key.endswith(".lora_A.redundant")]
    tensors = dict(tensors)
    for name, (_, expert_layers) in _find_fused_parameters(layer_names, model).items():
        assert config.layout is not None
        num_groups = config.layout[strip_model_wrappers(name)]["num_groups"]
        for part, group_count in (("crucial", 1), ("redundant", num_groups)):
            if f"{expert_layers[0][0]}.lora_A.{part}" not in tensors:
                continue
            for axis, side in enumerate("AB"):
                blocks = [
                    torch.stack([tensors.pop(f"{layer}.lora_{side}.{part}") for layer in layer_names], -1)
                    for layer_names in zip(*expert_layers, strict=True)
                ]
                tensors[f"{name}.lora_{side}.{part}"] = _concatenate_factors(blocks, axis, group_count)
    return tensors


def _concatenate_factors(blocks: list[Tensor], axis: int, group_count: int) -> Tensor:
    """Concatenate the A (`axis` 0) or B (`axis` 1) factors of a parameter's projections, group by group."""
    if axis == 1:  # each projection writes its own output rows
        row_count, last_index = len(blocks[0]), len(blocks) - 1
        blocks = [
            F.pad(block, (0, 0, 0, 0, index * row_count, (last_index - index) * row_count))
            for index, block in enumerate(blocks)
        ]
    return torch.cat([block.unflatten(axis, (group_count, -1)) for block in blocks], axis + 1).flatten(axis, axis + 1)


def _get_layer_signature(config: GOLAConfig, name: str) -> tuple[Any, ...]:
    """Return the settings that all layers of one fused parameter must share."""
    assert config.layout is not None
    return *get_rank_and_alpha(config, name), config.layout[name]["crucial_ranks"], config.layout[name]["num_groups"]


def _resolve_layer_name(name: str, resolve_name: Callable[[str], str]) -> str:
    old_name = strip_model_wrappers(name)
    return name.replace(old_name, resolve_name(f"{old_name}.lora_A").removesuffix(".lora_A"))


def _find_fused_parameters(layers: Iterable[str], model: nn.Module) -> dict[str, FusedParameter]:
    """Return the fused parameters that replace any of `layers`, by the names of PEFT's wrappers for them."""
    layers_by_module: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for match in filter(None, map(EXPERT_LAYER_PATTERN.fullmatch, layers)):
        layers_by_module[match["module"]][int(match["expert"]), match["projection"]] = match[0]
    if not layers_by_module:
        return {}
    fused_parameters, modules, resolve_name = {}, get_modules_by_base_name(model), build_name_resolver(model)
    for old_module_name, layer_names in layers_by_module.items():
        # transformers 5.0 has no renaming rule for `block_sparse_moe`.
        module_name = _resolve_layer_name(old_module_name, resolve_name).replace(".block_sparse_moe.", ".mlp.")
        module: Any = modules.get(strip_model_wrappers(module_name))
        is_stacked = all(
            getattr(getattr(module, attribute_name, None), "ndim", 0) == 3 for attribute_name in _FUSED_PROJECTIONS
        )
        if not is_stacked or getattr(module, "is_transposed", False) or not getattr(module, "is_concatenated", True):
            continue
        name = module_name
        for parameter_name, projections in reversed(_FUSED_PROJECTIONS.items()):
            expert_layers = [
                [
                    layer_names[index, attribute_name]
                    for aliases in projections
                    for attribute_name in aliases
                    if (index, attribute_name) in layer_names
                ]
                for index in range(len(module.down_proj))
            ]
            if not any(expert_layers):
                continue
            if any(len(names) != len(projections) for names in expert_layers):
                raise ValueError(
                    "The adapter covers only some of the layers that are now fused into "
                    f"{module_name}.{parameter_name}. If this is the base that it was trained on, it cannot be "
                    f"continued. {_MERGE_REMEDY}"
                )
            fused_parameters[name], name = (
                FusedParameter(f"{module_name}.{parameter_name}", expert_layers),
                f"{name}.base_layer",
            )
    return fused_parameters


def _find_routers(config: GOLAConfig, model: nn.Module) -> dict[str, str]:
    """Return the targeted routers that have stopped being linear layers, each with the name of its weight."""
    gate_names = [name for name in config.layout or () if name.endswith(".gate") and is_target(config, name)]
    if not gate_names:
        return {}
    modules, resolve_name = get_modules_by_base_name(model), build_name_resolver(model)
    routers = {name: modules.get(_resolve_layer_name(name, resolve_name)) for name in gate_names}
    return {
        name: f"{name}.weight"
        for name, module in routers.items()
        if type(module).__name__.endswith("Router") and not isinstance(module, nn.Linear)
    }
