"""Find and read an adapter's files."""

import json
import os
import pickle
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..utils.key_names import PEFT_KEY_PREFIX
from ..utils.model_card import MODEL_CARD_NAME

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
DIFFUSERS_WEIGHTS_NAME = "pytorch_lora_weights.safetensors"
DIFFUSERS_WEIGHTS_NAMES = (DIFFUSERS_WEIGHTS_NAME, "pytorch_lora_weights.bin")
MODULES_INDEX_NAME = "modules.json"

VOCABULARY_PATTERNS = ("tokenizer.json", "tekken.json", "*.model", "vocab*.json", "vocab*.txt", "*.spm", "*.tiktoken")
TOKENIZER_PATTERNS = (
    *VOCABULARY_PATTERNS,
    *("tokenizer*.json", "vocab.*", "merges.txt", "bpe.codes", "special_tokens_map.json", "added_tokens.json"),
)
CHAT_TEMPLATE_PATTERNS = ("chat_template.*", "additional_chat_templates/*.jinja")
PROCESSOR_PATTERNS = ("*processor_config.json", "*tokenizer_config.json", "normalizer.json", "*_tokenizer/*")
SENTENCE_TRANSFORMER_PATTERNS = (MODULES_INDEX_NAME, "config_sentence_transformers.json", "sentence_*_config.json")
AUXILIARY_FILE_PATTERNS = (
    *TOKENIZER_PATTERNS,
    *CHAT_TEMPLATE_PATTERNS,
    *PROCESSOR_PATTERNS,
    *SENTENCE_TRANSFORMER_PATTERNS,
    "generation_config.json",
)

WEIGHTS_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt")
FULL_MODEL_PATTERNS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
# torchtune saves the merged model, and the LoRA under its own key names, with the PEFT adapter.
_TORCHTUNE_MODEL_PATTERNS = ("hf_model_*.pt", "meta_model_*.pt", "torchtune_model_*.pt", "ft-model-*-of-*")
_TORCHTUNE_ADAPTER_PATTERNS = ("adapter_model.pt", "adapter_[0-9]*.pt")
_TRAINING_STATE_PATTERNS = (
    *("*args*", "*optim*", "scheduler*", "scaler*", "sampler*", "rng_state*", "random_states*"),
    *("*dataloader*", "dl_state_dict*", "train*_state*", "recipe_state*"),
)
_OPTIONAL_FILE_PATTERNS = (MODEL_CARD_NAME, "config.json", "*.py", f"*/{CONFIG_NAME}")
_MAX_CONFIG_BYTES = 16 * 2**20

StrPath = str | os.PathLike[str]


def resolve_path(
    adapter: StrPath,
    subfolder: str = "",
    revision: str | None = None,
    names: Sequence[str] = (CONFIG_NAME, *WEIGHTS_NAMES, *DIFFUSERS_WEIGHTS_NAMES),
) -> Path:
    """Return the local path of a directory, a file or a Hub repository.

    Args:
        adapter: A local path or a Hub id.
        subfolder: A subdirectory of `adapter`.
        revision: The branch, tag or commit of a Hub repository.
        names: The files to download from the Hub, in addition to the auxiliary files.
    """
    path = Path(adapter).expanduser()
    if path.exists():
        return path / subfolder
    if isinstance(adapter, str):
        try:
            return _download_snapshot(adapter, subfolder, revision, names)
        except LocalEntryNotFoundError as error:
            raise FileNotFoundError(
                f"'{adapter}' is not a local directory, and the Hub is unreachable. The cache lacks files that are "
                f"needed. Check the name, the connection and HF_HUB_OFFLINE. {error}"
            ) from error
        except HfHubHTTPError as error:
            raise FileNotFoundError(
                f"'{adapter}' is not a local directory, and the Hub request failed ({type(error).__name__}). Check the "
                "name and the connection; a private repository needs `hf auth login`."
            ) from error
        except HFValidationError:
            pass
    raise FileNotFoundError(
        f"'{adapter}' does not exist. Pass the directory that contains {CONFIG_NAME}, or a Hub id. Pass a "
        "subdirectory of a repository as `subfolder`, or --subfolder in a command."
    )


def _download_snapshot(repo_id: str, subfolder: str, revision: str | None, file_names: Sequence[str]) -> Path:
    """Download the files that an adapter or a base needs, or find them in the cache if the Hub is unreachable."""

    def download_files(included: Sequence[str], excluded: Sequence[str] = ()) -> Path:
        allow_patterns = [Path(subfolder, pattern).as_posix() for pattern in included]
        ignore_patterns = [Path(subfolder, pattern).as_posix() for pattern in excluded]
        snapshot_directory = snapshot_download(
            repo_id, revision=revision, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        )
        return Path(snapshot_directory, subfolder)

    try:
        directory = download_files([*file_names, *AUXILIARY_FILE_PATTERNS, *_OPTIONAL_FILE_PATTERNS])
    except LocalEntryNotFoundError:
        # The Hub is unreachable, and the cache lacks a file. That is usual, since from_pretrained downloads only the
        # files that it reads. This call requests no file, so it fails only if the revision is not cached at all.
        directory = Path(snapshot_download(repo_id, revision=revision, ignore_patterns="*", local_files_only=True))
        directory /= subfolder
        # A repository may have its weights in several formats, of which one is enough.
        weights_names = [name for name in file_names if name != CONFIG_NAME]
        if any((directory / name).is_file() for name in weights_names):
            download_files([name for name in file_names if name == CONFIG_NAME])
        else:
            download_files(file_names)
        try:
            download_files(AUXILIARY_FILE_PATTERNS)
        except LocalEntryNotFoundError as error:
            warnings.warn(
                f"Some tokenizer, processor or generation files of '{repo_id}' are not cached, and are omitted. Run "
                f"this again with access to the Hub to include them. {error}",
                stacklevel=2,
            )
    if module_directories := list_module_directories(directory):
        download_files([f"{module_directory}/*" for module_directory in module_directories])
    if CONFIG_NAME in file_names and (directory / CONFIG_NAME).is_file():
        download_files(WEIGHTS_PATTERNS, ["*/*", *get_unrelated_weight_patterns(directory)])
    return directory


def list_module_directories(directory: Path) -> list[str]:
    """Return the subdirectories of sentence-transformers' pooling, dense and other modules."""
    if not (index_path := directory / MODULES_INDEX_NAME).is_file():
        return []
    try:
        paths = [Path(module["path"]) for module in json.loads(index_path.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{index_path} is not a list of modules with a `path` each. Restore it.") from error
    for path in paths:
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{index_path} has path='{path}', which is outside its directory. Save the model again.")
    return [path.as_posix() for path in paths if path.parts]


def get_unrelated_weight_patterns(directory: Path) -> list[str]:
    """Return the patterns of tensor files that add nothing to the adapter in `directory`."""
    patterns = [*WEIGHTS_NAMES, *_TRAINING_STATE_PATTERNS, *_TORCHTUNE_MODEL_PATTERNS, ".*"]
    if (directory / "config.json").is_file():
        patterns += FULL_MODEL_PATTERNS
    return patterns


def is_torchtune_output(directory: Path) -> bool:
    """Return whether torchtune saved the adapter in `directory`, in which case a full model there is merged."""
    patterns = (*_TORCHTUNE_ADAPTER_PATTERNS, *_TORCHTUNE_MODEL_PATTERNS)
    return any(any(directory.glob(pattern)) for pattern in patterns)


def get_directory(path: Path) -> Path:
    return path.parent if path.is_file() else path


def read_config(directory: Path) -> dict[str, Any]:
    path = directory / CONFIG_NAME
    if not path.is_file():
        subfolders = sorted(
            config_path.parent.relative_to(directory).as_posix()
            for config_path in directory.glob(f"*/**/{CONFIG_NAME}")
        )
        hint = "Pass the directory that save_pretrained wrote, or a diffusers LoRA file."
        if subfolders:
            hint = f"Its subfolders {subfolders} have one. Choose with `subfolder`, or --subfolder in a command."
        raise FileNotFoundError(f"{directory} has no {CONFIG_NAME}. {hint}")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ValueError(
            f"{path} is above the limit of {_MAX_CONFIG_BYTES >> 20} MB, so it is not an adapter's config."
        )
    validate_not_lfs_pointer(path)
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Repair it or download it again.") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} does not contain a JSON object. Restore the file that save_pretrained wrote.")
    return settings


def find_weights_file(directory: Path) -> Path:
    for name in WEIGHTS_NAMES:
        if (directory / name).is_file():
            return directory / name
    raise FileNotFoundError(f"{directory} has neither {' nor '.join(WEIGHTS_NAMES)}. Copy the weights into it.")


def read_tensors(path: Path) -> dict[str, Tensor]:
    validate_not_lfs_pointer(path)
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
    except PermissionError:
        raise
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as plain tensors ({type(error).__name__}): it is truncated, damaged or holds "
            "other objects. Download or save it again."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ValueError(f"{path} holds more than named tensors. Save the adapter again with save_pretrained.")
    return tensors


def validate_not_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its clone.")


def write_tensors(path: Path, tensors: dict[str, Tensor], prefix: str = PEFT_KEY_PREFIX) -> None:
    save_file({prefix + name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
