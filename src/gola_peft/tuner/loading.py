"""Load a trained adapter into a base model: match its layers, validate every tensor, and only then copy them."""

import re
from collections.abc import Iterable, Set
from typing import Any

import torch
from torch import Tensor, nn

from ..config import GOLAConfig, SourceLoraWeights
from ..utils.internals.peft_internals import get_adapted_layers, get_rank_and_alpha, is_target, skip_init_on_device
from ..utils.key_names import (
    FACTOR_KEY_PATTERN,
    format_factor_key,
    format_name_list,
    get_adapter_name,
    get_saved_key,
    is_in_modules,
    strip_model_wrappers,
    strip_peft_wrappers,
)
from ..utils.layer_roles import (
    find_label_layers,
    find_token_layers,
    find_token_matrices,
    get_max_trained_token_id,
    get_token_count,
)
from ..utils.module_renames import build_name_resolver, find_moved_modules, get_module_names
from ..utils.target_parameters import get_pattern_keys, set_explicit_targets
from .expert_fusion import fuse_config, fuse_tensors


def build_base_mismatch_error(problem: str) -> ValueError:
    return ValueError(
        f"The adapter does not fit this model: {problem}. Load the base model that it was trained on, with the "
        "same class (the adapter's config names the model as `base_model_name_or_path`)."
    )


def _build_vocabulary_error(problem: str, token_count: int | str) -> ValueError:
    return ValueError(
        f"The adapter was trained with another vocabulary: {problem}. If tokens were added, call "
        f"model.resize_token_embeddings({token_count}) before loading it. Otherwise load the base that it was trained "
        "on."
    )


def retarget_config(config: GOLAConfig, model: nn.Module) -> None:
    """Check that the model has what the config describes, and rewrite the config for modules that were renamed."""
    apply_module_renames(config, model)
    _validate_vocabulary(config, model)


def apply_module_renames(config: GOLAConfig, model: nn.Module) -> None:
    """Rewrite the config with the model's module names, and drop the untrained layers that the model lacks."""
    assert config.layout is not None
    fuse_config(config, model)
    resolve_name, module_names = build_name_resolver(model), get_module_names(model)
    new_names = {old_name: resolve_name(f"{old_name}.lora_A").removesuffix(".lora_A") for old_name in config.layout}
    missing_layers = [
        old_name for old_name, new_name in new_names.items() if strip_peft_wrappers(new_name) not in module_names
    ]
    if missing_trained_layers := [name for name in missing_layers if not config.layout[name].get("untrained")]:
        raise _build_missing_layers_error(missing_trained_layers, len(missing_layers) == len(new_names), module_names)
    new_names = {old_name: new_name for old_name, new_name in new_names.items() if old_name not in missing_layers}
    config.layout = {old_name: config.layout[old_name] for old_name in new_names}
    removed_prefixes = tuple(f"{name}." for name in missing_layers)
    config.base_tensors = [
        resolve_name(name) for name in config.base_tensors or () if not name.startswith(removed_prefixes)
    ] or None
    has_renames = any(old_name != new_name for old_name, new_name in new_names.items())
    saved_modules = config.modules_to_save or []
    if outdated_modules := [
        name
        for name in saved_modules
        if has_renames or not any(is_in_modules(f"{module_name}.", [name]) for module_name in module_names)
    ]:
        moved_modules = [
            name for name in find_moved_modules(model, outdated_modules) if not is_in_modules(f"{name}.", saved_modules)
        ]
        config.modules_to_save = [*saved_modules, *moved_modules]
    if isinstance(indices := config.trainable_token_indices, dict):
        config.trainable_token_indices = {
            resolve_name(f"{name}.lora_A").removesuffix(".lora_A"): token_ids for name, token_ids in indices.items()
        }
    if has_renames:
        _rename_targets(config, new_names, module_names)
        config.layout = {new_names[old_name]: layout for old_name, layout in config.layout.items()}


def _rename_targets(config: GOLAConfig, new_names: dict[str, str], module_names: set[str]) -> None:
    """Replace the config's targets and patterns, which use the old names.

    A block that the adapter lacks gets its old name from a block that it has.

    Args:
        new_names: The model's name for each of the adapter's layers.
        module_names: The names of all modules in the model.
    """
    pattern_keys = get_pattern_keys(config, new_names)
    # The other layers target parameters instead of modules.
    module_renames = {
        old_name: new_name for old_name, new_name in new_names.items() if pattern_keys[old_name] == [old_name]
    }
    templates = {
        re.sub(r"\.\d+\.", ".{}.", new_name): re.sub(r"\.\d+\.", ".{}.", old_name)
        for old_name, new_name in module_renames.items()
    }
    targets = set(module_renames.values())
    for module_name in module_names:
        template = templates.get(re.sub(r"\.\d+\.", ".{}.", module_name))
        block_indices = re.findall(r"\.(\d+)\.", module_name)
        if not template or template.count("{}") != len(block_indices):
            continue
        if is_target(config, template.format(*block_indices)):
            targets.add(module_name)
    module_sizes = {new_name: get_rank_and_alpha(config, old_name) for old_name, new_name in module_renames.items()}
    parameter_sizes = {
        strip_peft_wrappers(new_name) + key.removeprefix(strip_peft_wrappers(old_name)): get_rank_and_alpha(config, key)
        for old_name, new_name in new_names.items()
        if old_name not in module_renames
        for key in pattern_keys[old_name]
    }
    set_explicit_targets(config, targets, set(parameter_sizes), module_sizes | parameter_sizes)


def _build_missing_layers_error(layer_names: list[str], all_missing: bool, module_names: set[str]) -> ValueError:
    problem = f"it has weights for layers that the model lacks ({format_name_list(layer_names)})"
    if not all_missing:
        return build_base_mismatch_error(problem)
    suffix = f".{layer_names[0]}"
    for submodule_name in sorted(name.removesuffix(suffix) for name in module_names if name.endswith(suffix)):
        if all(f"{submodule_name}.{name}" in module_names for name in layer_names):
            return ValueError(
                f"The adapter was trained on a model like this one's submodule '{submodule_name}'. Pass that "
                "submodule, or the class that it was trained with. A SentenceTransformer takes it through its own "
                "add_adapter(config)."
            )
    return ValueError(
        f"{build_base_mismatch_error(problem)} If this is that model, the layer names are another library's, such as "
        "ComfyUI's: load the LoRA with a loader that converts them, such as a pipeline's load_lora_weights, pass the "
        "adapted model to from_lora, and call unload_lora_weights() before adding the result."
    )


def _validate_vocabulary(config: GOLAConfig, model: nn.Module) -> None:
    assert config.layout is not None
    for name, layer in find_token_matrices(model).items():
        token_count = get_token_count(layer)
        if layout := config.layout.get(name):
            saved_token_count = layout["in_features"] if isinstance(layer, nn.Embedding) else layout["out_features"]
            if saved_token_count != token_count:
                raise _build_vocabulary_error(
                    f"{name} has {saved_token_count} tokens in the adapter and {token_count} in the model",
                    saved_token_count,
                )
        if (max_token_id := get_max_trained_token_id(config.trainable_token_indices, name)) >= token_count:
            raise _build_vocabulary_error(
                f"it trains token {max_token_id}, and {name} has {token_count}", "len(tokenizer)"
            )


def validate_layers(config: GOLAConfig, layers: dict[str, Any]) -> None:
    """Check the layers that PEFT has just adapted against `config.layout`."""
    assert config.layout is not None
    if missing_layers := [name for name in layers if name not in config.layout]:
        raise build_base_mismatch_error(
            f"it has no weights for layers that it targets ({format_name_list(missing_layers)})"
        )
    if unexpected_layers := [name for name in config.layout if name not in layers]:
        raise build_base_mismatch_error(
            f"it has weights for layers that it does not target ({format_name_list(unexpected_layers)})"
        )
    for name, layout in config.layout.items():
        saved_features, layer = (layout["in_features"], layout["out_features"]), layers[name]
        if saved_features != (layer.in_features, layer.out_features):
            raise build_base_mismatch_error(
                f"{name} maps {saved_features[0]} to {saved_features[1]} features in the adapter, and "
                f"{layer.in_features} to {layer.out_features} in the model",
            )


def validate_factor_keys(saved_keys: Set[str], model: nn.Module, adapter_name: str) -> None:
    """Check that `saved_keys` has every factor of the adapter's layers, and no other."""
    if saved_keys and not any(name.endswith(".redundant") for name in saved_keys):
        raise ValueError("These are plain LoRA weights, and the adapter is GOLA. Convert them with from_lora.")
    parts = {name.rpartition(".")[2] for name in saved_keys}
    expected_keys = set()
    for name, layer in get_adapted_layers(model, adapter_name).items():
        prefix_a, prefix_b = (
            format_factor_key(name, adapter_name in layer.lora_embedding_A, side, "") for side in "AB"
        )
        expected_keys |= {f"{prefix_a}redundant", f"{prefix_b}redundant"}
        if "crucial" in parts:
            expected_keys |= {f"{prefix_a}crucial", f"{prefix_b}crucial"}
    if saved_keys != expected_keys:
        missing, unexpected = (
            format_name_list(sorted(names)) or "none"
            for names in (expected_keys - saved_keys, saved_keys - expected_keys)
        )
        raise ValueError(
            f"The weights do not fit adapter '{adapter_name}'. Missing: {missing}. Unexpected: {unexpected}. Load "
            "them with their own config, on the base model that they were trained on."
        )


def _get_load_targets(model: nn.Module, adapter_name: str) -> dict[str, tuple[str, Tensor]]:
    """Map each saved name to the model's key and tensor that it is loaded into."""
    tensors: Iterable[tuple[str, Tensor]] = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    return {
        get_saved_key(key): (key, tensor) for key, tensor in tensors if get_adapter_name(key) in (None, adapter_name)
    }


def _rename_tensors(tensors: dict[str, Tensor], config: GOLAConfig, model: nn.Module) -> dict[str, Tensor]:
    """Rename saved tensors to the model's names, and drop the layers that the model lacks and whose update is zero."""
    resolve_name, module_names = build_name_resolver(model), get_module_names(model)
    tensors = fuse_tensors(tensors, config, model)
    tensors = {
        key.replace(strip_model_wrappers(key), resolve_name(strip_model_wrappers(key))): tensor
        for key, tensor in tensors.items()
    }
    # For each layer that the model lacks, and each part: a mask of the ranks that are nonzero in both factors.
    nonzero_ranks: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        match = FACTOR_KEY_PATTERN.fullmatch(get_saved_key(key))
        if (
            match
            and match["part"] in ("crucial", "redundant")
            and strip_peft_wrappers(match["layer"]) not in module_names
        ):
            is_nonzero = tensor.movedim("AB".index(match["side"]), 0).flatten(1).any(1)
            part_masks = nonzero_ranks.setdefault(match["layer"], {})
            part_masks[match["part"]] = part_masks.get(match["part"], is_nonzero) & is_nonzero
    untrained_prefixes = tuple(
        f"{layer}."
        for layer, part_masks in nonzero_ranks.items()
        if not any(is_nonzero.any() for is_nonzero in part_masks.values())
    )
    return {
        key: tensor for key, tensor in tensors.items() if not strip_model_wrappers(key).startswith(untrained_prefixes)
    }


def _validate_token_rows(tensors: dict[str, Tensor], targets: dict[str, tuple[str, Tensor]], model: nn.Module) -> None:
    token_layers = find_token_layers(model)
    for name, tensor in tensors.items():
        module_name, _, parameter_name = strip_peft_wrappers(name).rpartition(".")
        if module_name in token_layers and parameter_name in ("weight", "bias") and name in targets:
            shape = targets[name][1].shape
            if tensor.shape[1:] == shape[1:] and len(tensor) != shape[0] > 0:
                problem = f"{name} has {len(tensor)} rows in the adapter and {shape[0]} in the model"
                raise _build_vocabulary_error(problem, len(tensor))


def prepare_weights(weights: dict[str, Tensor], model: Any, adapter_name: str) -> dict[str, Tensor]:
    """Rename the weights that PEFT has read for a GOLA adapter, and check that none of them is missing."""
    config = model.peft_config[adapter_name]
    weights = _rename_tensors(weights, config, model)
    tensors, targets = (
        {get_saved_key(key): tensor for key, tensor in weights.items()},
        _get_load_targets(model, adapter_name),
    )
    if not any(name.endswith(".redundant") for name in tensors):
        return weights  # `validate_factor_keys` raises the error for these
    missing_names = [name for name, (key, _) in targets.items() if ".modules_to_save." in key and name not in tensors]
    missing_names = [name for name in missing_names if isinstance(targets[name][1], nn.Parameter)]
    saved_names = set(map(strip_peft_wrappers, tensors))
    missing_names += [name for name in config.base_tensors or () if strip_peft_wrappers(name) not in saved_names]
    for name, (_, target) in targets.items():
        if name.endswith("A.crucial") and name not in tensors:
            redundant_name = name.removesuffix("crucial") + "redundant"
            # A checkpoint from before the partition has all ranks in `redundant`.
            rank = len(target) + len(targets[redundant_name][1])
            if len(tensors.get(redundant_name, ())) < rank:
                missing_names.append(name)
    if missing_names:
        raise ValueError(
            f"The saved adapter lacks {format_name_list(missing_names)}. It was saved without its frozen tensors, as "
            "under ZeRO-3, or for another model. Restore a complete checkpoint, or load the base that it was trained "
            "on."
        )
    if config.layout:
        _validate_token_rows(tensors, targets, model)
    return weights


def _extend_label_rows(tensor: Tensor, label_count: int) -> Tensor:
    """Append rows equal to the mean row. A new label's logit is then the mean, so it never exceeds the maximum."""
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return torch.cat([tensor, tensor.mean(0).expand(label_count - len(tensor), *tensor.shape[1:])])


@skip_init_on_device
@torch.no_grad()
def load_source_weights(
    source_weights: SourceLoraWeights, config: GOLAConfig, model: nn.Module, adapter_name: str
) -> bool:
    """Copy the converted LoRA into the adapter. Nothing is written until every tensor has been validated.

    Returns:
        Whether a trainable saved module, such as a new head, has a parameter that the LoRA does not provide.
    """
    targets, tensors = _get_load_targets(model, adapter_name), _rename_tensors(source_weights.tensors, config, model)
    if unexpected_names := [name for name in tensors if name not in targets]:
        raise build_base_mismatch_error(
            f"it has tensors that match no parameter of the model ({format_name_list(unexpected_names)})"
        )
    missing_names = [
        name
        for name, (key, target) in targets.items()
        if name not in tensors
        and get_adapter_name(key)
        and (
            ".lora_" in name
            or (is_in_modules(name, source_weights.required_heads) and isinstance(target, nn.Parameter))
        )
    ]
    if missing_names:
        hint = "" if ".lora_" in missing_names[0] else ". To start a new head, pass keep_heads=False"
        raise build_base_mismatch_error(
            f"it lacks tensors that its config requires ({format_name_list(missing_names)}){hint}"
        )
    _validate_token_rows(tensors, targets, model)
    label_layers = find_label_layers(model)
    for name, tensor in tensors.items():
        key, target = targets[name]
        if tensor.shape != target.shape:
            is_head = name.rpartition(".")[0] in label_layers and ".modules_to_save." in key
            # A single output is a score or a regression value, so it cannot be extended with more classes.
            if is_head and tensor.shape[1:] == target.shape[1:] and 1 < len(tensor) < len(target):
                tensors[name] = _extend_label_rows(tensor, len(target))
                continue
            problem = f"{name} has shape {tuple(tensor.shape)} in the adapter and {tuple(target.shape)} in the model"
            if ".modules_to_save." in key:
                problem += ". Build the model with as many labels, or start a new head with keep_heads=False"
            raise build_base_mismatch_error(problem)
    loaded_ids = {id(targets[name][1]) for name in tensors}
    saved_parameters = [
        target for key, target in targets.values() if ".modules_to_save." in key and isinstance(target, nn.Parameter)
    ]
    has_new_head = not config.inference_mode and any(id(target) not in loaded_ids for target in saved_parameters)

    for name, tensor in tensors.items():
        key, target = targets[name]
        if target.is_meta:
            module_name, _, attribute = key.rpartition(".")
            tensor_copy = tensor.to(target.dtype, copy=True)
            value = nn.Parameter(tensor_copy, target.requires_grad) if isinstance(target, nn.Parameter) else tensor_copy
            setattr(model.get_submodule(module_name), attribute, value)
        else:
            target.copy_(tensor)
    return has_new_head
