"""Merge a saved adapter into its base model, and write everything that the result needs."""

import json
import re
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from torch import Tensor, nn

from ..checkpoints import files
from ..checkpoints.adapter import read_adapter
from ..checkpoints.auxiliary_files import copy_auxiliary_files
from ..checkpoints.convert import partition_checkpoint
from ..config import GOLAConfig, get_lora_settings
from ..utils.internals.transformers_internals import find_model_file, get_ignored_key_patterns
from ..utils.key_names import format_name_list
from ..utils.layer_roles import find_token_matrices
from .base_model import BaseModelSource, load_base


def write_merged(adapter_path: Path, output_directory: Path, base_name: str | None, dtype: str) -> Any:
    """Merge an adapter, save the result, and return the merged model.

    The adapter is converted first, because loading a conversion resolves renamed modules and validates every tensor.

    Args:
        adapter_path: The local directory or weights file of a LoRA or GOLA adapter.
        output_directory: An existing directory.
        base_name: The base model's directory or Hub id. Defaults to the one in the adapter's config.
        dtype: The dtype to load the base in, or "auto".
    """
    config, adapter_directory = _convert_for_merge(adapter_path), files.get_directory(adapter_path)
    if base_name:
        base = BaseModelSource(base_name, None, dtype)
    else:
        base = BaseModelSource(_get_base_name(config, adapter_directory), config.revision, dtype)
    _validate_base_is_unmerged(base.name, adapter_directory)
    model, unused_keys = load_base(base, config, adapter_directory)
    peft_model: Any = get_peft_model(model, config)
    model = peft_model.merge_and_unload()
    _validate_token_rows(model, base)
    saved_class = base.get_saved_class()
    if saved_class not in (None, type(model)) and saved_class.can_generate() and model.can_generate():
        model, unused_keys = _insert_into_full_model(model, base, unused_keys)
    unused_tensors = _read_unused_tensors(model, base, unused_keys) if type(model) is saved_class else {}
    model.save_pretrained(output_directory, state_dict=model.state_dict() | unused_tensors if unused_tensors else None)
    inherited_patterns = _select_inherited_patterns(
        adapter_directory, include_sentence_transformer=type(model) is saved_class or model.base_model is model
    )
    copy_auxiliary_files(
        files.resolve_path(base.name, revision=base.revision, names=()), output_directory, inherited_patterns
    )
    copy_auxiliary_files(adapter_directory, output_directory)
    return model


def _convert_for_merge(path: Path) -> GOLAConfig:
    adapter = read_adapter(path)
    if not adapter.is_regular():
        raise ValueError(f"{adapter.origin} uses a LoRA variant that only merge_and_unload() merges, from Python.")
    adapter.config = LoraConfig(**get_lora_settings(adapter.config, lora_dropout=0))
    r = max(2, adapter.config.r, *(layer.rank for layer in adapter.layers.values()))
    return partition_checkpoint(adapter, r, crucial_ranks=0, num_groups=r)  # groups of one need no clustering


def _get_base_name(config: GOLAConfig, adapter_directory: Path) -> str:
    if not (name := config.base_model_name_or_path):
        raise ValueError(
            f"The adapter in {adapter_directory} has no `base_model_name_or_path`. Pass the model that it was trained "
            "on with --base, and not a merged model, to which the LoRA would be applied twice."
        )
    if Path(name).resolve() == adapter_directory.resolve() or files.is_torchtune_output(adapter_directory):
        return name
    model_files = [path.name for pattern in files.FULL_MODEL_PATTERNS for path in adapter_directory.glob(pattern)]
    if model_files and (adapter_directory / "config.json").is_file():
        raise ValueError(
            f"{adapter_directory} also contains a full model ({format_name_list(model_files)}), which may be the "
            f"adapter's base or an earlier merge. Choose with --base {adapter_directory} or --base {name}. If that "
            "model is a merge, choose the second, or the LoRA would be applied twice."
        )
    return name


def _validate_base_is_unmerged(base_name: str, adapter_directory: Path) -> None:
    base_directory = Path(base_name)
    if base_directory.resolve() == adapter_directory.resolve() and files.is_torchtune_output(base_directory):
        raise ValueError(
            f"The base '{base_name}' is torchtune's output, whose model is already merged, so the LoRA would be "
            "applied twice. Pass the model that training started from with --base."
        )


def _validate_token_rows(model: nn.Module, base: BaseModelSource) -> None:
    for name, layer in find_token_matrices(model).items():
        if row_count := int(layer.weight[:, 0].isnan().sum()):
            raise ValueError(
                f"Neither '{base.name}' nor the adapter has the rows of {row_count} added tokens in {name}, which "
                "would be uninitialised. Pass the base as it was after resize_token_embeddings with --base, or save "
                "the adapter with save_embedding_layers=True."
            )


def _insert_into_full_model(language_model: Any, base: BaseModelSource, unused_keys: set[str]) -> tuple[Any, set[str]]:
    """Insert a language model that was trained alone into the full base, which also has a vision or audio tower.

    Returns:
        The full model, and the keys in the base's checkpoint that it did not load.
    """
    if (config := base.load_config()).is_encoder_decoder:
        return language_model, unused_keys  # a standalone decoder is a different model
    full_model, loading_info = base.load_model(base.get_saved_class(), config)
    module_names = [
        name for name, module in full_model.named_modules() if type(module) is type(language_model.base_model)
    ]
    if len(module_names) != 1 or full_model.get_output_embeddings() is None:
        raise ValueError(
            f"The adapter was trained on a {type(language_model).__name__}, and the rest of the "
            f"{type(full_model).__name__} in '{base.name}' would be omitted. Save that submodule alone and pass it "
            "with --base."
        )
    if (token_count := len(language_model.get_input_embeddings().weight)) != len(
        full_model.get_input_embeddings().weight
    ):
        full_model.resize_token_embeddings(token_count, mean_resizing=False)
    full_model.set_submodule(module_names[0], language_model.base_model)
    full_model.set_output_embeddings(language_model.get_output_embeddings())
    if language_model.get_output_embeddings().weight is not language_model.get_input_embeddings().weight:
        full_model.config.tie_word_embeddings = full_model.config.get_text_config().tie_word_embeddings = False
    return full_model, set(loading_info["unexpected_keys"])


def _read_unused_tensors(model: Any, base: BaseModelSource, unused_keys: set[str]) -> dict[str, Tensor]:
    """Return the base's tensors that transformers does not load but other engines use, such as a draft head."""

    def find_file(name: str) -> str | None:
        return find_model_file(base.name, name, base.revision)

    index_path = find_file("model.safetensors.index.json")
    shard_names = {"model.safetensors"}
    if index_path:
        shard_names = set(json.loads(Path(index_path).read_bytes())["weight_map"].values())
    ignored_patterns = get_ignored_key_patterns(model)
    loaded_keys, tensors = model.state_dict().keys(), {}
    for shard_path in filter(None, map(find_file, sorted(shard_names))):
        with safe_open(shard_path, "pt") as file:
            for key in set(file.keys()) - loaded_keys:
                if key in unused_keys or any(re.match(pattern, key) for pattern in ignored_patterns):
                    tensors[key] = file.get_tensor(key)
    return tensors


def _select_inherited_patterns(adapter_directory: Path, include_sentence_transformer: bool) -> list[str]:
    """Return the patterns of the base's files to copy.

    Files that the adapter replaces are excluded, since the base's could take precedence if its format differs.
    """

    def has_files(patterns: tuple[str, ...]) -> bool:
        return any(any(adapter_directory.glob(pattern)) for pattern in patterns)

    config_path = adapter_directory / "tokenizer_config.json"
    has_inline_template = config_path.is_file() and b'"chat_template"' in config_path.read_bytes()
    patterns = list(files.PROCESSOR_PATTERNS)
    if not has_files(files.VOCABULARY_PATTERNS):
        patterns += files.TOKENIZER_PATTERNS
    if not has_inline_template and not has_files(files.CHAT_TEMPLATE_PATTERNS):
        patterns += files.CHAT_TEMPLATE_PATTERNS
    if include_sentence_transformer and not has_files((files.MODULES_INDEX_NAME,)):
        patterns += files.SENTENCE_TRANSFORMER_PATTERNS
    return patterns
