"""Files in an adapter's directory that also define the model. Each is copied with the adapter, or raises an error."""

import pickle
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..utils.key_names import format_name_list
from . import files

_LORA_KEY_PATTERN = re.compile(r"\.lora[._]|_lora\.(down|up)\.")
_PARAMETER_NAME_PATTERN = re.compile(r"\.|weight|bias|embed|prompt")


def copy_auxiliary_files(
    source: Path, output_directory: Path, patterns: Iterable[str] = files.AUXILIARY_FILE_PATTERNS
) -> None:
    """Copy the tokenizer, the processor, sentence-transformers' other modules, and any code that their configs name.

    Args:
        source: The directory to copy from, or a file in it.
        output_directory: The directory to copy to.
        patterns: Glob patterns, relative to `source`.
    """
    source = files.get_directory(source)
    _validate_not_submodule_directory(source)
    paths = [path for pattern in patterns for path in source.glob(pattern) if path.is_file()]
    if source / files.MODULES_INDEX_NAME in paths:
        for module_directory in files.list_module_directories(source):
            paths += [path for path in (source / module_directory).rglob("*") if path.is_file()]
    config_bytes = b"".join(
        path.read_bytes() for path in paths if path.name.endswith(("config.json", files.MODULES_INDEX_NAME))
    )
    if any(f'"{path.stem}.'.encode() in config_bytes for path in source.glob("*.py")):
        paths += source.glob("*.py")
    for path in paths:
        files.validate_not_lfs_pointer(path)
        output_path = output_directory / path.relative_to(source)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, output_path)


def _validate_not_submodule_directory(directory: Path) -> None:
    directory = directory.absolute()
    for index_path in (directory.parent / files.MODULES_INDEX_NAME, directory.parent / "router_config.json"):
        if index_path.is_file() and f'"{directory.name}"'.encode() in index_path.read_bytes():
            raise ValueError(
                f"{directory} is one module of the model that {index_path} describes, and the others would be "
                "omitted. Copy the module's directory elsewhere, run this on the copy, and replace the module with "
                "the result."
            )


def validate_no_other_weights(weights_path: Path) -> None:
    """Raise if the trainer saved more of the model in a second file, as LLaVA's does with its projector."""
    directory = weights_path.parent
    ignored_patterns = files.get_unrelated_weight_patterns(directory)
    for path in sorted(path for pattern in files.WEIGHTS_PATTERNS for path in directory.glob(pattern)):
        is_ignored = any(fnmatch(path.name, pattern) for pattern in ignored_patterns)
        if is_ignored or path == weights_path or not path.is_file():
            continue
        tensor_names = _read_tensor_names(path)
        if tensor_names is not None and (not tensor_names or any(map(_LORA_KEY_PATTERN.search, tensor_names))):
            continue  # no tensors, or another copy of the adapter
        if tensor_names is None or any(map(_PARAMETER_NAME_PATTERN.search, [path.stem, *tensor_names])):
            contents = f"holds {format_name_list(tensor_names)}" if tensor_names else "may hold weights"
            raise ValueError(
                f"{path} is in the adapter's directory and {contents}, which would be omitted. If it is a merged "
                "model or a shard of one, do not load it into the base: the LoRA would be applied twice. If it has "
                "other trained weights, such as a projector, load them into the unmerged base model, save that, and "
                f"use it as the base. In either case, move {path.name} out of the directory (for a Hub id, out of a "
                "download of it)."
            )
        warnings.warn(
            f"{path} is ignored: its tensors ({format_name_list(tensor_names)}) do not have parameter names.",
            stacklevel=3,
        )


def _read_tensor_names(path: Path) -> list[str] | None:
    """Return the names of a file's tensors, or None if it cannot be read without executing pickled code."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return list(file.keys())
        return list(_iterate_tensor_names(torch.load(path, map_location="meta", weights_only=True), ""))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError):
        return None


def _iterate_tensor_names(value: object, name: str) -> Iterator[str]:
    if isinstance(value, torch.Tensor):
        yield name or "one unnamed weight"
    elif isinstance(value, dict | list | tuple):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in children:
            yield from _iterate_tensor_names(child, f"{name}.{key}" if name else str(key))
