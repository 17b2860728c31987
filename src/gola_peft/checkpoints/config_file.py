"""Parse an adapter's saved settings into a config, and reject the settings that cannot be applied."""

import dataclasses
import math
import re
from typing import Any

import peft
from packaging.version import Version
from peft import LoraConfig

from ..config import UNSAVED_FIELDS, GOLAConfig
from ..utils.key_names import format_name_list
from ..utils.target_parameters import get_peft_release

_OBSOLETE_KEYS = ("merge_weights", "runtime_config")  # never changed what an adapter computes
# Training tools store metadata in the config. LoRA variants, in PEFT and in its forks, have similarly named options.
_METADATA_KEY_PATTERN = re.compile(
    r"unsloth|swift|axolotl|wandb|train|checkpoint|cache|flash|liger|kernel|quantiz|[48]_?bit|bnb|f?p16|bf16|dtype|amp$"
    r"|device|cpu|deepspeed|fsdp|fast|token$|safetensors|plus|(^|_)lr(_|$)|loss|version|creat|author|note|meta|^_"
)
_VARIANT_KEY_PATTERN = re.compile(r"^use_|^enable_|ra_config$|_pattern$|(^|_)(alpha|scale|scaling|experts?)(_|$)")


def parse_config(settings: dict[str, Any], origin: str) -> LoraConfig:
    """Build a config from the contents of adapter_config.json. `origin` names their source in error messages."""
    if "lora_parameters" in settings or "lora_layers" in settings:
        raise ValueError(f"{origin} is an MLX adapter. Convert it to PEFT's LoRA format first.")
    peft_type = settings.get("peft_type")
    peft_type = peft_type.upper() if isinstance(peft_type, str) else peft_type
    if peft_type not in ("LORA", "GOLA"):
        raise ValueError(f"{origin} has peft_type {peft_type!r}. Only PEFT's LoRA adapters can be converted.")
    config_class = GOLAConfig if peft_type == "GOLA" else LoraConfig
    field_names = {field.name for field in dataclasses.fields(config_class)} - set(UNSAVED_FIELDS)
    _validate_setting_types(settings, origin)
    settings = {key: value for key, value in settings.items() if key not in _OBSOLETE_KEYS and value is not None}
    settings.setdefault("peft_version", "0")
    settings |= {key: round_if_integral(settings[key]) for key in ("r", "lora_alpha") if key in settings}
    for key in settings.keys() & {"rank_pattern", "alpha_pattern"}:
        settings[key] = {name: round_if_integral(value) for name, value in (settings[key] or {}).items()}
    try:
        config = config_class(**{key: value for key, value in settings.items() if key in field_names})
        for pattern in [*(config.rank_pattern or ()), *(config.alpha_pattern or ())]:
            re.compile(pattern)
    except (TypeError, ValueError, re.error) as error:
        raise ValueError(f"{origin} has a setting that cannot be used: {error}") from error
    if unknown_keys := [
        key for key, value in settings.items() if key not in field_names and value and _may_affect_outputs(key, config)
    ]:
        raise ValueError(
            f"{origin} sets {format_name_list(unknown_keys)}, which PEFT {peft.__version__} does not support and "
            "would ignore. Upgrade PEFT and gola_peft, or remove the setting if it has no effect."
        )
    return config


def round_if_integral(number: float) -> Any:
    """Return an integral float as an int, since some readers of a config, such as Ollama, reject 32.0."""
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number


def _may_affect_outputs(key: str, config: LoraConfig) -> bool:
    """Return whether a setting that the installed PEFT does not define may change the adapter's outputs."""
    is_from_newer_peft = get_peft_release(config)[:2] > Version(peft.__version__).release[:2]
    return not _METADATA_KEY_PATTERN.search(key.lower()) and (
        is_from_newer_peft or bool(_VARIANT_KEY_PATTERN.search(key.lower()))
    )


def _validate_setting_types(settings: dict[str, Any], origin: str) -> None:
    """Check the settings for which LoraConfig accepts any value, and then fails much later or not at all."""
    numeric_settings: list[tuple[str, Any]] = [
        (key, settings[key]) for key in ("r", "lora_alpha", "lora_dropout") if key in settings
    ]
    for key in ("rank_pattern", "alpha_pattern"):
        if not isinstance(pattern := settings.get(key) or {}, dict):
            raise ValueError(f"{origin} has {pattern!r} for `{key}`. Write it as an object of names and numbers.")
        numeric_settings += [(key, value) for value in pattern.values()]
    for key, value in numeric_settings:
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(f"{origin} has {value!r} for `{key}`. Write it as a number.")
    if settings.get("bias", "none") not in ("none", "all", "lora_only"):
        raise ValueError(f"{origin} has {settings['bias']!r} for `bias`. Write 'none', 'all' or 'lora_only'.")
    for key in ("use_rslora", "use_dora", "lora_bias"):
        if isinstance(settings.get(key), str):
            raise ValueError(f"{origin} has {settings[key]!r} for `{key}`. Write true or false, without quotes.")
