"""Give PEFT 0.18 to 0.20 the hooks through which a tuner saves and loads in later releases."""

from collections.abc import Callable
from typing import Any

import torch
from peft import functional
from peft.tuners import tuners_utils
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import save_and_load
from torch import Tensor, nn

from ..key_names import PEFT_KEY_PREFIX, get_adapter_name, strip_model_wrappers
from ..patching import Uninstall, combine_uninstallers, intercept_function

StateDict = dict[str, Tensor]


class StateDictHooksMixin:
    """What `BaseTuner` does in those hooks. A tuner lists this class last, so that PEFT's own take precedence."""

    @classmethod
    def _get_adapter_state_dict(
        cls, model: nn.Module, config: Any, adapter_name: str, state_dict: StateDict, **_: Any
    ) -> StateDict:
        bias_keys = set()
        if config.bias == "lora_only":
            layer_names = (name for name, module in model.named_modules() if isinstance(module, BaseTunerLayer))
            bias_keys = {strip_model_wrappers(f"{name}.base_layer.bias") for name in layer_names}
        return {
            key: tensor
            for key, tensor in state_dict.items()
            if (".lora_" in key and get_adapter_name(key) == adapter_name)
            or (config.bias == "all" and f".{key}".endswith(".bias"))
            or strip_model_wrappers(key) in bias_keys
        }

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: Any, adapter_name: str, state_dict: StateDict
    ) -> StateDict:
        if not any(name.startswith(PEFT_KEY_PREFIX) for name, _ in model.named_parameters()):
            state_dict = {key.removeprefix(PEFT_KEY_PREFIX): tensor for key, tensor in state_dict.items()}
        return {
            f"{key}.weight" if key.endswith(".lora_magnitude_vector") else key: tensor
            for key, tensor in state_dict.items()
        }


def cast_adapter_dtype(model: nn.Module, adapter_name: str) -> None:
    """Upcast an adapter to float32. Older releases miss the crucial ranks, which a factor's `parameters` omits."""
    functional.cast_adapter_dtype(model, adapter_name)
    for name, parameter in model.named_parameters():
        if name.endswith(f".{adapter_name}.crucial") and parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.float()


def install_state_hooks(config_class: type, tuner_class: type[StateDictHooksMixin]) -> Uninstall:
    """Make PEFT call the tuner's hooks, unless it already does. Other adapter types are not affected."""

    def get_state_dict(original: Callable[..., StateDict], model: Any, adapter_name: str, **kwargs: Any) -> StateDict:
        config = model.peft_config[adapter_name]
        if not isinstance(config, config_class):
            return original(model, adapter_name=adapter_name, **kwargs)
        if kwargs["unwrap_compiled"]:
            model = getattr(model, "_orig_mod", model)
        state_dict = model.state_dict() if kwargs["state_dict"] is None else kwargs["state_dict"]
        state_dict = {key: value for key, value in state_dict.items() if get_adapter_name(key) in (None, adapter_name)}
        selected = tuner_class._get_adapter_state_dict(model, config, adapter_name, state_dict)
        selected = {key: tensor.contiguous() for key, tensor in selected.items()}
        # PEFT takes every key that contains "lora_" and adds the saved modules, but would omit the base's tensors.
        kwargs["state_dict"] = {key: tensor for key, tensor in state_dict.items() if ".lora_" not in key} | selected
        base_tensors = {key: tensor for key, tensor in selected.items() if get_adapter_name(key) is None}
        return base_tensors | original(model, adapter_name=adapter_name, **kwargs)

    def set_state_dict(
        original: Callable[..., Any], model: Any, peft_model_state_dict: StateDict, adapter_name: str, **kwargs: Any
    ) -> Any:
        config, state_dict = model.peft_config[adapter_name], peft_model_state_dict
        if isinstance(config, config_class):
            state_dict = tuner_class._remap_adapter_state_dict_for_load(model, config, adapter_name, state_dict)
        return original(model, state_dict, adapter_name, **kwargs)

    uninstallers = []
    if not hasattr(tuners_utils, "_is_key_under_prefixes"):
        uninstallers.append(intercept_function(tuners_utils.delete_adapter, _delete_adapter))
    if not hasattr(BaseTuner, "_get_adapter_state_dict"):
        uninstallers.append(intercept_function(save_and_load.get_peft_model_state_dict, get_state_dict))
        uninstallers.append(intercept_function(save_and_load.set_peft_model_state_dict, set_state_dict))
    return combine_uninstallers(*uninstallers)


def _delete_adapter(original: Callable[..., Any], prefix: str, **kwargs: Any) -> Any:
    """transformers derives the prefix of an adapter's modules from its type, and older PEFT releases rely on it."""
    return original(prefix="lora_" if prefix == "gola_" else prefix, **kwargs)
