"""PEFT's private names, apart from the methods that GOLAModel overrides."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from peft import LoraConfig, PeftType, mapping
from peft.tuners.lora import LoraLayer
from peft.tuners.lora import layer as lora_layers
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba, check_target_module_exists
from peft.utils import register_peft_method
from peft.utils.integrations import skip_init_on_device
from peft.utils.other import get_pattern_key
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ..key_names import format_name_list, strip_model_wrappers
from ..patching import Uninstall, override_attributes

try:
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
except ImportError:  # PEFT 0.18 takes a config's targets as they are spelled

    def convert_peft_config_for_transformers(peft_config: Any, model: nn.Module, conversions: list[Any] | None) -> None:
        pass


__all__ = ["skip_init_on_device"]


def register_tuner(config_class: type, model_class: type) -> Uninstall:
    """Register the tuner. PEFT accepts only members of its PeftType enum, so one is added first."""
    if "GOLA" in PeftType.__members__:  # this package was imported again under another name or reloaded
        return lambda: None
    member = str.__new__(PeftType, "GOLA")
    member._name_ = member._value_ = "GOLA"
    type.__setattr__(PeftType, "GOLA", member)
    PeftType._member_map_["GOLA"] = PeftType._value2member_map_["GOLA"] = member
    PeftType._member_names_.append("GOLA")
    register_peft_method(name="gola", config_cls=config_class, model_cls=model_class, prefix="lora_")

    def unregister_tuner() -> None:
        del mapping.PEFT_TYPE_TO_CONFIG_MAPPING[member], mapping.PEFT_TYPE_TO_TUNER_MAPPING[member]
        del mapping.PEFT_TYPE_TO_PREFIX_MAPPING[member]
        del PeftType._member_map_["GOLA"], PeftType._value2member_map_["GOLA"]
        PeftType._member_names_.remove("GOLA")
        type.__delattr__(PeftType, "GOLA")

    return unregister_tuner


def use_adapter(model: nn.Module, adapter_name: str) -> AbstractContextManager[None]:
    """Make only this adapter active. Unlike `set_adapter`, this does not change `requires_grad`."""
    layers = (module for module in model.modules() if "_active_adapter" in vars(module))
    return override_attributes([(layer, "_active_adapter", [adapter_name]) for layer in layers])


def disable_adapters(model: nn.Module) -> AbstractContextManager[None]:
    """Run the base model alone. Unlike `disable_adapter`, this does not change `requires_grad`."""
    layers = (module for module in model.modules() if "_disable_adapters" in vars(module))
    return override_attributes([(layer, "_disable_adapters", True) for layer in layers])


def move_adapter_to_base_layer(layer: Any, adapter_name: str) -> None:
    """Give the adapter the base layer's device and dtype."""
    layer._move_adapter_to_device_of_base_layer(adapter_name)


def get_adapted_layers(model: nn.Module, adapter_name: str) -> dict[str, Any]:
    """Return the layers that hold this adapter, by their names in the base model."""
    return {
        strip_model_wrappers(name): module
        for name, module in model.named_modules()
        if isinstance(module, LoraLayer) and (adapter_name in module.lora_A or adapter_name in module.lora_embedding_A)
    }


def has_swapped_features(layer: nn.Module) -> bool:
    """Return whether PEFT exchanged `in_features` and `out_features` for this layer of fused experts."""
    return getattr(layer, "_did_swap_in_out_features", False)


def get_rank_and_alpha(config: LoraConfig, layer: str) -> tuple[int, float]:
    layer = layer.removesuffix(".base_layer.out_proj")  # a MultiheadAttention's inner layer follows its parent
    ranks, alphas = config.rank_pattern or {}, config.alpha_pattern or {}
    return (
        ranks.get(get_pattern_key(list(ranks), layer), config.r),
        alphas.get(get_pattern_key(list(alphas), layer), config.lora_alpha),
    )


def compute_scale(config: LoraConfig, r: int, alpha: float) -> float:
    return alpha / (r**0.5 if config.use_rslora else r)


def is_target(config: LoraConfig, layer: str) -> bool:
    return bool(check_target_module_exists(config, layer))


def _copy_as_lora(config: LoraConfig) -> LoraConfig:
    """PEFT keeps some checks and conversions for configs labelled LoRA."""
    config = copy.copy(config)
    config.peft_type = PeftType.LORA
    return config


def target_fused_experts(config: LoraConfig, model: nn.Module) -> None:
    """Turn targets that name experts' layers into the parameters that now hold those, as PEFT does for a LoRA."""
    lora_config = _copy_as_lora(copy.deepcopy(config))
    convert_peft_config_for_transformers(lora_config, model, None)
    if set(lora_config.target_parameters or ()) - set(config.target_parameters or ()):
        for name in ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern"):
            setattr(config, name, getattr(lora_config, name))


def validate_attention_scaling(layers: dict[str, Any]) -> None:
    """Before 0.22, PEFT added a MultiheadAttention's output update twice. The fix added a load method."""
    attention = lora_layers.MultiheadAttention
    layer_names = [name for name, layer in layers.items() if isinstance(layer, attention)]
    if layer_names and "_load_from_state_dict" not in vars(attention):
        raise ValueError(
            f"This PEFT scales LoRA wrongly on MultiheadAttention ({format_name_list(layer_names)}). "
            "Upgrade to PEFT 0.22."
        )


def validate_mamba_target(config: LoraConfig, model: nn.Module, target_name: str) -> None:
    _check_lora_target_modules_mamba(_copy_as_lora(config), model, target_name)


def build_key_renamer(model: nn.Module, is_reversed: bool = False) -> Callable[[str], str]:
    """Return transformers' own mapping from the tensor names of its earlier releases to this model's, or back."""
    if not isinstance(model, PreTrainedModel):
        return lambda name: name
    rules: list[Any] = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    if is_reversed:
        rules = [rule.reverse_transform() for rule in reversed(rules)]
    return lambda name: rename_source_key(name, rules, [])[0]


@contextmanager
def roll_back_on_error(model: nn.Module) -> Iterator[None]:
    """Undo a failed injection, which has by then replaced modules, filled dictionaries and frozen parameters."""
    snapshots = [(vars(module), dict(vars(module))) for module in model.modules()]
    snapshots += [(value, dict(value)) for _, saved in snapshots for value in saved.values() if isinstance(value, dict)]
    grad_flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        for dictionary, saved in snapshots:
            dictionary.clear()
            dictionary.update(saved)
        for parameter, requires_grad in grad_flags:
            parameter.requires_grad_(requires_grad)
        raise


def remove_adapter_config(model: nn.Module, adapter_name: str) -> None:
    """Remove the traces that PEFT and transformers leave of an adapter before they inject it."""
    configs = vars(model).get("peft_config", {})
    configs.pop(adapter_name, None)
    if not configs:
        vars(model).pop("_hf_peft_config_loaded", None)
