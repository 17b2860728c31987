"""Load a saved adapter's base model, with the class, the labels and the vocabulary that it was trained with."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..checkpoints import files
from ..config import GOLAConfig
from ..tuner.loading import apply_module_renames
from ..utils.internals.peft_internals import is_target
from ..utils.internals.torch_internals import get_own_parameters
from ..utils.internals.transformers_internals import create_model_from_config, get_model_classes
from ..utils.key_names import format_name_list, strip_peft_wrappers
from ..utils.layer_roles import find_token_layers, find_token_matrices, get_max_trained_token_id
from ..utils.module_renames import build_name_resolver, get_tensor_names

_GENERATION_TASKS = ["CausalLM", "Seq2SeqLM", "ImageTextToText", "SpeechSeq2Seq"]
_CLASSIFICATION_TASKS = ["SequenceClassification", "ImageClassification", "AudioClassification"]
_AUTO_CLASS_TASKS = {  # PEFT has few task types, so each maps to several of transformers' auto classes
    "CAUSAL_LM": _GENERATION_TASKS,
    "SEQ_2_SEQ_LM": _GENERATION_TASKS[1:],
    "SEQ_CLS": _CLASSIFICATION_TASKS,
    "TOKEN_CLS": ["TokenClassification"],
    "QUESTION_ANS": ["QuestionAnswering"],
}


@dataclass
class BaseModelSource:
    """Where a base model is loaded from: a directory or Hub id, a revision, and the dtype to load it in."""

    name: str
    revision: str | None
    dtype: str

    def load_pretrained(self, pretrained_class: Any, **options: Any) -> Any:
        try:
            return pretrained_class.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False, **options
            )
        except Exception as error:  # each file format that transformers reads fails in its own way
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"The base model '{self.name}' cannot be loaded ({reason}). Pass the directory or Hub id of the "
                "unquantised model with --base."
            ) from error

    def load_config(self) -> Any:
        config = self.load_pretrained(transformers.AutoConfig)
        configs = (config, config.get_text_config())
        if any(
            getattr(subconfig, key, None) for subconfig in configs for key in ("quantization_config", "quantization")
        ):
            raise ValueError(
                f"'{self.name}' is quantised, so merging would lose the adapter's update to rounding. Give the "
                "unquantised model that it was made from with --base."
            )
        return config

    def get_saved_class(self) -> Any:
        """Return the class that saved the model, or None if transformers does not define it."""
        return getattr(transformers, (self.load_config().architectures or [""])[0] or "-", None)

    def load_model(self, model_class: Any, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        if model_class.config_class is type(text_config := config.get_text_config()):
            config = text_config
        # transformers would also load an adapter from the base's directory. It finds none in this subfolder.
        options["adapter_kwargs"] = {"subfolder": "no-adapter"}
        return self.load_pretrained(model_class, config=config, dtype=self.dtype, output_loading_info=True, **options)


def load_base(base: BaseModelSource, adapter_config: GOLAConfig, adapter_directory: Path) -> tuple[Any, set[str]]:
    """Load the base model, resized for the adapter. The rows of added tokens are NaN until the adapter is loaded.

    Returns:
        The model, and the keys in its checkpoint that it did not load.
    """
    config = base.load_config()
    meta_model = _build_meta_model(base, config, adapter_config)
    saved_tensors = _get_replacement_tensors(adapter_config, meta_model)
    labels_changed = _update_labels(config, meta_model, saved_tensors, adapter_directory)
    model, loading_info = base.load_model(type(meta_model), config, ignore_mismatched_sizes=labels_changed)
    uninitialized_keys = {
        *loading_info["missing_keys"],
        *(key for key, *_ in loading_info["mismatched_keys"]),
    } - saved_tensors.keys()
    if (adapter_directory / files.MODULES_INDEX_NAME).exists():  # sentence-transformers has its own pooling
        uninitialized_keys = {name for name in uninitialized_keys if not name.startswith("pooler.")}
    if uninitialized_keys:
        raise ValueError(
            f"Neither '{base.name}' nor the adapter has {format_name_list(sorted(uninitialized_keys))}, which would "
            "be uninitialised. Pass the base that the adapter was trained on with --base."
        )
    _resize_embeddings(model, adapter_config, saved_tensors)
    return model, set(loading_info["unexpected_keys"])


def _build_meta_model(base: BaseModelSource, config: Any, adapter_config: GOLAConfig) -> Any:
    """Return a model on the meta device, of the first candidate class that has the adapter's layers."""
    fallback_model = None
    for model_class in _iterate_candidate_classes(base, config, adapter_config):
        text_config = config.get_text_config()
        with torch.device("meta"):
            model = create_model_from_config(
                model_class, copy.deepcopy(text_config if model_class.config_class is type(text_config) else config)
            )
        if _is_compatible(adapter_config, model):
            return model
        fallback_model = fallback_model or model
    if fallback_model is None:
        raise ValueError(
            f"transformers has no model with task_type={adapter_config.task_type} for '{base.name}'. Merge it from "
            "Python."
        )
    return fallback_model  # loading the adapter reports the mismatch


def _iterate_candidate_classes(base: BaseModelSource, config: Any, adapter_config: GOLAConfig) -> Iterator[Any]:
    """Yield the model classes that the adapter may have been trained on, most likely first."""
    if not adapter_config.task_type and (name := (adapter_config.auto_mapping or {}).get("base_model_class")):
        if not hasattr(named_class := getattr(transformers, name, None), "from_pretrained"):
            raise ValueError(
                f"The adapter's base_model_class={name!r} is not a transformers model. Use merge_and_unload() from "
                "Python."
            )
        yield named_class
    saved_class, tasks = base.get_saved_class(), _AUTO_CLASS_TASKS.get(adapter_config.task_type or "")
    prefer_saved_class = saved_class and (
        tasks is None or (tasks[0] in _GENERATION_TASKS and saved_class.can_generate())
    )
    if prefer_saved_class:
        yield saved_class
    for task in tasks or ["", "TextEncoding", *_GENERATION_TASKS, *_CLASSIFICATION_TASKS]:
        auto_class = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
        yield from get_model_classes(auto_class, config)
    if saved_class and not prefer_saved_class:
        yield saved_class


def _is_compatible(adapter_config: GOLAConfig, model: nn.Module) -> bool:
    adapter_config = copy.copy(adapter_config)
    try:
        apply_module_renames(adapter_config, model)
    except ValueError:
        return False
    assert adapter_config.layout is not None
    layer_names = (name for name, module in model.named_modules() if "weight" in get_own_parameters(module))
    has_targets_without_weights = any(
        name not in adapter_config.layout and is_target(adapter_config, name) for name in layer_names
    )
    return not has_targets_without_weights and _get_replacement_tensors(
        adapter_config, model
    ).keys() <= get_tensor_names(model)


def _get_replacement_tensors(adapter_config: GOLAConfig, model: nn.Module) -> dict[str, Tensor]:
    """Return the adapter's tensors that replace tensors of the model, under the model's names."""
    assert adapter_config.source_weights is not None and adapter_config.layout is not None
    resolve_name = build_name_resolver(model)
    untrained_prefixes = tuple(f"{name}." for name, layout in adapter_config.layout.items() if layout.get("untrained"))
    return {
        strip_peft_wrappers(resolve_name(name)): tensor
        for name, tensor in adapter_config.source_weights.tensors.items()
        if ".lora_" not in name and ".trainable_tokens_" not in name and not name.startswith(untrained_prefixes)
    }


def _update_labels(config: Any, meta_model: Any, saved_tensors: dict[str, Tensor], adapter_directory: Path) -> bool:
    """Set the config's labels to match the saved head, and return whether `num_labels` changed."""
    original_label_count, token_layers = config.num_labels, find_token_layers(meta_model)
    for name, parameter in meta_model.named_parameters():
        if (
            name not in saved_tensors
            or name.rpartition(".")[0] in token_layers
            or saved_tensors[name].shape[:1] == parameter.shape[:1]
        ):
            continue
        extra_row_count = len(parameter) - original_label_count
        if extra_row_count in (0, 1):  # a detector has one more row, for "no object"
            config.num_labels = config.get_text_config().num_labels = len(saved_tensors[name]) - extra_row_count
    if (config_path := adapter_directory / "config.json").is_file():
        id2label = json.loads(config_path.read_bytes()).get("id2label") or {}
        if len(id2label) == config.num_labels:
            config.id2label = {int(index): name for index, name in id2label.items()}
            config.label2id = {name: index for index, name in config.id2label.items()}
    return bool(config.num_labels != original_label_count)


@torch.no_grad()
def _resize_embeddings(model: Any, adapter_config: GOLAConfig, saved_tensors: dict[str, Tensor]) -> None:
    """Resize the token embeddings to the adapter's vocabulary, and fill the added rows with NaN."""
    adapter_config = copy.copy(adapter_config)
    apply_module_renames(adapter_config, model)
    assert adapter_config.layout is not None
    row_counts = []  # for each layer: (rows that the adapter needs, rows in the model)
    for name, layer in find_token_matrices(model).items():
        row_count = len(layer.weight)
        if f"{name}.weight" in saved_tensors:
            row_counts.append((len(saved_tensors[f"{name}.weight"]), row_count))
        elif layout := adapter_config.layout.get(name):
            row_counts.append(
                (layout["in_features"] if isinstance(layer, nn.Embedding) else layout["out_features"], row_count)
            )
        else:
            row_counts.append(
                (max(row_count, get_max_trained_token_id(adapter_config.trainable_token_indices, name) + 1), row_count)
            )
    if mismatched_counts := [counts for counts in row_counts if counts[0] != counts[1]]:
        token_count, original_token_count = max(mismatched_counts)
        model.resize_token_embeddings(token_count, mean_resizing=False)
        for layer in find_token_matrices(model).values():
            if len(layer.weight) == token_count:
                layer.weight[original_token_count:] = torch.nan
