"""Make diffusers' writers describe a GOLA adapter as the plain LoRA that they write, and reject its native tensors."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..utils.diffusers_format import infer_lora_settings, validate_plain_lora
from ..utils.patching import Uninstall, combine_uninstallers, intercept_function, wrap_method


def patch_lora_writers() -> Uninstall:
    from diffusers.loaders.lora_base import LoraBaseMixin
    from diffusers.utils import convert_state_dict_to_diffusers

    return combine_uninstallers(
        wrap_method(LoraBaseMixin, "write_lora_layers", _write_lora_layers),
        intercept_function(convert_state_dict_to_diffusers, _convert_state_dict),
    )


def _write_lora_layers(original: Callable[..., Any], state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
    validate_plain_lora(state_dict)
    if isinstance(metadata := kwargs.get("lora_adapter_metadata"), dict):
        kwargs["lora_adapter_metadata"] = _replace_gola_settings(metadata, state_dict)
    return original(state_dict, *args, **kwargs)


def _convert_state_dict(original: Callable[..., Any], state_dict: Any, original_type: Any, kwargs: Any) -> Any:
    validate_plain_lora(state_dict)
    return original(state_dict, original_type, **kwargs)


def _replace_gola_settings(metadata: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Give each component that has a GOLA adapter the settings of its plain LoRA."""
    type_keys = [key for key, value in metadata.items() if key.endswith(".peft_type") and value == "GOLA"]
    for prefix in (key.removesuffix("peft_type") for key in type_keys):
        component = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        metadata = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
        metadata |= {prefix + key: value for key, value in infer_lora_settings(component).items()}
    return metadata
