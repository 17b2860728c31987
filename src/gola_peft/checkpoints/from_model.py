"""Read an adapter's settings and tensors from a loaded model."""

import math
from typing import Any

import peft
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config import GOLAConfig
from ..utils.diffusers_format import use_native_state_dict
from ..utils.internals.peft_internals import compute_scale, get_adapted_layers
from ..utils.internals.torch_internals import get_compiled_original, get_submodules
from ..utils.key_names import format_name_list, get_adapter_name
from .config_file import parse_config


def get_sentence_transformer(model: nn.Module) -> Any:
    """Return the unwrapped model if it is a sentence-transformers model, or else None."""
    model = _unwrap_model(model)
    return model if hasattr(type(model), "transformers_model") else None


def read_model_adapter(source: nn.Module, adapter_name: str | None) -> tuple[LoraConfig, dict[str, Tensor], str]:
    """Return the adapter's config, CPU copies of its tensors, and its name for error messages."""
    model = _find_adapted_model(source)
    configs = model.peft_config
    if adapter_name is None and len(configs) == 1:
        (adapter_name,) = configs
    elif adapter_name is None and hasattr(model, "active_adapters"):
        active_names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
        adapter_name = active_names[0] if len(active_names) == 1 else None
    if adapter_name is None or adapter_name not in configs:
        raise ValueError(
            f"This model has the adapters {list(configs)}, but adapter_name={adapter_name!r}. Choose one with "
            "`adapter_name`."
        )
    origin = f"adapter '{adapter_name}'"
    with use_native_state_dict(model):  # before `to_dict`: saving records the projectors' sizes in the config
        tensors = get_peft_model_state_dict(model, adapter_name=adapter_name)
    settings = configs[adapter_name].to_dict()
    if isinstance(model, PeftModel | PreTrainedModel) and settings["task_type"] is None:
        base_class = type(model.get_base_model() if isinstance(model, PeftModel) else model)
        settings["auto_mapping"] = {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
    if settings.get("target_parameters"):
        settings["peft_version"] = peft.__version__  # whose layers hold the tensors now
    config = parse_config(settings, origin)
    for name, layer in get_adapted_layers(model, adapter_name).items():
        if layer.merged and not isinstance(config, GOLAConfig):
            raise ValueError(f"The {origin} is merged, so it would be applied twice. Call unmerge_adapter() first.")
        r, alpha = layer.r[adapter_name], layer.lora_alpha[adapter_name]
        if not math.isclose(layer.scaling[adapter_name], compute_scale(config, r, alpha)):
            raise ValueError(
                f"{name} has been rescaled to scaling={layer.scaling[adapter_name]}, which a config cannot represent. "
                f"Set the scale of the {origin} back to 1."
            )
    for key, parameter in model.named_parameters():  # PEFT does not save what the user has unfrozen, like a projector
        if parameter.requires_grad and get_adapter_name(key) is None and ".lora_" not in key:
            tensors[key] = parameter
    is_merged = any(layer.merged for layer in get_adapted_layers(model, adapter_name).values())
    if is_merged and any(key.endswith((".base_layer.weight", ".base_layer.bias")) for key in tensors):
        raise ValueError(f"The {origin} is merged into weights that it saves. Call unmerge_adapter() first.")
    return config, {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}, origin


def _unwrap_model(model: Any) -> Any:
    """Return the model inside any wrappers of `torch.compile` and data parallelism."""
    while not isinstance(model, PeftModel):
        inner_model = get_compiled_original(model)
        if inner_model is None:
            inner_model = get_submodules(model).get("module")
        if inner_model is None:
            break
        model = inner_model
    return model


def _find_adapted_model(source: nn.Module) -> Any:
    adapted_modules: dict[str, nn.Module] = {}
    for name, module in (model := _unwrap_model(source)).named_modules():
        if getattr(module, "peft_config", None) and not any(
            name.startswith(f"{parent_name}.") for parent_name in adapted_modules
        ):
            if module is model:
                return model
            adapted_modules[name] = module
    if not adapted_modules:
        raise ValueError(
            f"This {type(model).__name__} has no adapter. Pass the model that PEFT returned, or the adapter's "
            "directory."
        )
    if len(adapted_modules) > 1 or get_sentence_transformer(model) is None:
        raise ValueError(
            f"The adapter belongs to a submodule of this model ({format_name_list(adapted_modules)}), and the other "
            f"modules would be omitted. Pass that submodule: model.get_submodule({next(iter(adapted_modules))!r})."
        )
    return _unwrap_model(adapted_modules.popitem()[1])
