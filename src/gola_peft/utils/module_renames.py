"""Resolve the names of modules that transformers has renamed since an adapter was saved."""

import re
from collections.abc import Callable, Iterable

from torch import nn

from .internals.peft_internals import build_key_renamer
from .key_names import is_in_modules, strip_peft_wrappers

_ADAPTER_KEY_PATTERN = re.compile(r"(.+?)((?:\.base_layer)*\.(?:lora_|token_adapter\.).*)")


def get_module_names(model: nn.Module) -> set[str]:
    return {strip_peft_wrappers(name) for name, _ in model.named_modules(remove_duplicate=False)}


def get_tensor_names(model: nn.Module) -> set[str]:
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {strip_peft_wrappers(name) for name, _ in tensors}


def build_name_resolver(model: nn.Module) -> Callable[[str], str]:
    """Return a function from a saved tensor's name to its name in `model`. A name without a match is unchanged."""
    module_names, tensor_names, rename_key = get_module_names(model), get_tensor_names(model), build_key_renamer(model)

    def resolve_name(name: str) -> str:
        if match := _ADAPTER_KEY_PATTERN.fullmatch(name):
            if strip_peft_wrappers(match[1]) in module_names:
                return name
            layer_name = rename_key(f"{match[1]}.weight").removesuffix(".weight")
            return layer_name + match[2] if layer_name in module_names else name
        if (
            strip_peft_wrappers(name) in tensor_names
            or (new_name := rename_key(strip_peft_wrappers(name))) not in tensor_names
        ):
            return name
        return ".base_layer.".join(new_name.rsplit(".", 1)) if ".base_layer." in name else new_name

    return resolve_name


def find_moved_modules(model: nn.Module, saved_modules: Iterable[str]) -> list[str]:
    """Return the modules that `saved_modules`, entries of `modules_to_save`, match only under their old names."""
    saved_modules, get_old_name = list(saved_modules), build_key_renamer(model, is_reversed=True)
    module_names = {
        name.rpartition(".")[0]
        for name in get_tensor_names(model)
        if ".lora_" not in name
        and is_in_modules(get_old_name(name), saved_modules)
        and not is_in_modules(name, saved_modules)
    }
    return sorted(
        name for name in module_names if not any(name.startswith(f"{parent_name}.") for parent_name in module_names)
    )
