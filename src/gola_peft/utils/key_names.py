"""The names of an adapter's tensors."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

PEFT_KEY_PREFIX = "base_model.model."

_FACTOR_TENSOR_NAMES = "weight|crucial|redundant|anchor|directions|energies|gola_progress"
FACTOR_KEY_PATTERN = re.compile(
    rf"(?P<layer>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.(?P<part>{_FACTOR_TENSOR_NAMES}))?"
)
HEAD_PATTERN = re.compile(r"(.*?\.)??(classifier|score|qa_outputs|(?!lm_)\w*head)(?=\.)")

_WRAPPER_PATTERN = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIX_PATTERN = re.compile(r"^((module\.)*base_model\.model\.)+")
_ADAPTER_NAME_PATTERN = re.compile(
    r"(\.lora_(?:A|B|embedding_A|embedding_B|magnitude_vector|velora_embed|diag|monteclora_sampler(?=\.[^.]+\.))"
    r"|\.trainable_tokens_delta|\.modules_to_save(?=\.(?!lora_[AB]\.|base_layer\.)[^.]+\.))"
    rf"\.(?!(?:bias|{_FACTOR_TENSOR_NAMES})$)([^.]+)"
)


def strip_model_wrappers(name: str) -> str:
    """Remove the prefixes that PEFT, compilation and parallelism add to a module's name."""
    return _PREFIX_PATTERN.sub("", _WRAPPER_PATTERN.sub("", name))


def get_adapter_name(key: str) -> str | None:
    """Return the adapter that a key of a model's state belongs to."""
    match = _ADAPTER_NAME_PATTERN.search(key)
    return match[2] if match else None


def get_saved_key(key: str) -> str:
    """Convert a key of a model's state dict, or of a nonstandard file, to its saved name without `PEFT_KEY_PREFIX`."""
    key = _ADAPTER_NAME_PATTERN.sub(r"\1", strip_model_wrappers(key)).replace(".modules_to_save.", ".")
    return key.removesuffix(".weight") if key.endswith(".lora_magnitude_vector.weight") else key


@functools.lru_cache(2**15)  # loading looks up each module several times
def strip_peft_wrappers(name: str) -> str:
    """Return the name that a module or a tensor had before PEFT wrapped anything."""
    return re.sub(r"\.(base_layer|original_module|token_adapter)(?![^.])", "", get_saved_key(f"{name}.")[:-1])


def format_factor_key(layer_name: str, is_embedding: bool, side: str, part: str) -> str:
    """Return the saved name of a factor's tensor. `side` is "A" or "B", and `part` is a name such as "redundant"."""
    if is_embedding:
        return f"{layer_name}.lora_embedding_{side}" + ("" if part == "weight" else f".{part}")
    return f"{layer_name}.lora_{side}.{part}"


def is_in_modules(name: str, modules: Iterable[str] | None) -> bool:
    """Return whether the tensor `name` is in one of `modules`, matched by suffix as PEFT matches `modules_to_save`."""
    return any(f".{module}." in f".{name}" for module in modules or ())


def build_layer_pattern(values: Mapping[str, float], default: float) -> dict[str, Any]:
    """Return the `rank_pattern` or `alpha_pattern` that gives each layer its value."""
    suffixes = {name[match.end() :] for name in values for match in re.finditer(r"\.", name)}  # PEFT matches by suffix
    pattern = {}
    for name, value in values.items():
        if value != default:
            prefix = "^" if name in suffixes else ""
            pattern[prefix + re.escape(name)] = value
    return pattern


def format_name_list(names: Iterable[str]) -> str:
    """Join the first four names for an error message, and count the others."""
    names = list(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
