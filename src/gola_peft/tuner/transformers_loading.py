"""Reject an incomplete adapter in transformers' `load_adapter`, which bypasses the tuner and only logs missing keys."""

from functools import partial
from typing import Any

from torch import nn

from ..utils.internals.transformers_internals import WEIGHT_LOADER_METHOD
from ..utils.key_names import FACTOR_KEY_PATTERN, format_name_list, get_adapter_name, get_saved_key


def install_load_check(model: nn.Module, adapter_name: str) -> None:
    """Check the next load of weights into this model instance. `load_adapter` injects the adapter just before it."""
    if hasattr(type(model), WEIGHT_LOADER_METHOD):
        vars(model)[WEIGHT_LOADER_METHOD] = partial(_load_and_validate, model, adapter_name)


def remove_load_check(model: nn.Module) -> None:
    vars(model).pop(WEIGHT_LOADER_METHOD, None)


def _load_and_validate(base_model: Any, adapter_name: str, /, *args: Any, **kwargs: Any) -> Any:
    remove_load_check(base_model)
    result = getattr(base_model, WEIGHT_LOADER_METHOD)(*args, **kwargs)
    if list(base_model.peft_config)[-1] != adapter_name:  # this load is for an adapter that was added later
        return result
    report = result[0] if isinstance(result, tuple) else result  # transformers 5.0 returns the report alone
    tensors = base_model.state_dict(keep_vars=True)
    loaded_ids = {id(tensor) for key, tensor in tensors.items() if key not in report.missing_keys}  # a tied one counts
    missing_keys = [
        key
        for key in sorted(report.missing_keys)
        if get_adapter_name(key) == adapter_name and _affects_outputs(key) and id(tensors.get(key)) not in loaded_ids
    ]
    if missing_keys:
        base_model.delete_adapter(adapter_name)
        raise ValueError(
            f"The saved adapter lacks {format_name_list(map(get_saved_key, missing_keys))}. It was saved without its "
            "frozen tensors, as under ZeRO-3, or for another model. Restore a complete checkpoint, or load the base "
            "that it was trained on. If the checkpoint is complete, use PeftModel.from_pretrained: early releases of "
            "transformers 5 miss tensors."
        )
    return result


def _affects_outputs(key: str) -> bool:
    if match := FACTOR_KEY_PATTERN.fullmatch(get_saved_key(key)):
        return match["part"] in ("crucial", "redundant")
    return any(part in key for part in (".modules_to_save.", ".lora_magnitude_vector.", ".trainable_tokens_delta."))
