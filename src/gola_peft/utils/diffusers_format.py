"""diffusers' LoRA format, in which its models save a GOLA adapter as a plain LoRA with a scale of one."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from peft import get_peft_model_state_dict
from torch import Tensor, nn

from .key_names import FACTOR_KEY_PATTERN, build_layer_pattern
from .patching import override_attributes

_NATIVE_STATE_FLAG = "gola_uses_native_state_dict"


def saves_plain_lora(model: nn.Module) -> bool:
    """Return whether this is a diffusers model, whose adapters' state dicts are in diffusers' format."""
    is_diffusers_model = any(base_class.__module__ == "diffusers.loaders.peft" for base_class in type(model).__mro__)
    return is_diffusers_model and _NATIVE_STATE_FLAG not in vars(model)


def use_native_state_dict(model: nn.Module) -> AbstractContextManager[None]:
    """Make even a diffusers model return an adapter's crucial and redundant ranks."""
    return override_attributes([(model, _NATIVE_STATE_FLAG, True)])


def convert_to_peft_keys(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        key.replace(".lora.down.", ".lora_A.").replace(".lora.up.", ".lora_B."): tensor
        for key, tensor in tensors.items()
    }


def infer_lora_settings(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return what diffusers assumes for a LoRA without metadata: the ranks of its shapes, and a scale of one."""
    matches = [(FACTOR_KEY_PATTERN.fullmatch(key), tensor) for key, tensor in convert_to_peft_keys(tensors).items()]
    ranks = {match["layer"]: len(tensor) for match, tensor in matches if match and match["side"] == "A"}
    r = max(Counter(ranks.values()).most_common(1), default=(1,))[0]
    rank_pattern = build_layer_pattern(ranks, r)
    return {
        "peft_type": "LORA",
        "target_modules": list(ranks),
        "r": r,
        "lora_alpha": r,
        "rank_pattern": rank_pattern,
        "alpha_pattern": rank_pattern,
        "use_dora": any("lora_magnitude_vector" in key for key in tensors),
        "lora_bias": any(key.endswith(".lora_B.bias") for key in tensors),
    }


def validate_plain_lora(tensors: Mapping[str, Tensor]) -> None:
    if keys := [key for key in tensors if ".lora_" in key and key.endswith(".redundant")]:
        raise ValueError(
            f"{keys[0]} is one of a GOLA adapter's own tensors, which diffusers would not load. Write diffusers' file "
            'with gola_peft.to_lora(model, output_dir, component=...), naming the component, such as "unet" or '
            '"text_encoder". For an adapter with saved modules, omit `component`.'
        )


def override_adapter_saving(model: nn.Module) -> None:
    """Make this model instance's `save_lora_adapter` write a GOLA adapter's metadata as a plain LoRA's."""
    if saves_plain_lora(model):
        vars(model)["save_lora_adapter"] = partial(_save_lora_adapter, model)


def restore_adapter_saving(model: nn.Module) -> None:
    vars(model).pop("save_lora_adapter", None)


def _save_lora_adapter(
    model: Any, save_directory: Any, adapter_name: str = "default", *args: Any, **kwargs: Any
) -> Any:
    config, overrides = getattr(model, "peft_config", {}).get(adapter_name), []
    if getattr(config, "peft_type", None) == "GOLA":
        tensors = get_peft_model_state_dict(model, adapter_name=adapter_name)
        validate_plain_lora(tensors)
        overrides.append((config, "to_dict", partial(infer_lora_settings, tensors)))
    with override_attributes(overrides):
        return type(model).save_lora_adapter(model, save_directory, adapter_name, *args, **kwargs)
