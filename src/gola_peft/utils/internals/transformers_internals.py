"""transformers' private names."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

WEIGHT_LOADER_METHOD = "_load_pretrained_model"


def create_model_from_config(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Build a model without loading weights, as `AutoModel.from_config` does once it has chosen a class."""
    return model_class._from_config(config)


def get_model_classes(auto_class: Any, config: PreTrainedConfig) -> list[type[PreTrainedModel]]:
    """Return the classes that `auto_class`, such as `AutoModelForCausalLM`, can build from `config`."""
    mapping = auto_class._model_mapping
    if type(config) not in mapping:
        return []
    model_classes = mapping[type(config)]
    return list(model_classes) if isinstance(model_classes, tuple | list) else [model_classes]


def get_tensor_parallel_size(model: nn.Module) -> int:
    return max(vars(module).get("_tp_size") or 1 for module in model.modules())


def get_ignored_key_patterns(model: PreTrainedModel) -> Iterable[str]:
    """Return the regular expressions of checkpoint keys that the model neither loads nor reports as unexpected."""
    return model._keys_to_ignore_on_load_unexpected or ()


def find_model_file(model_name: str, file_name: str, revision: str | None) -> str | None:
    """Return the local path of a file in a model's directory or Hub repository, or None if it has no such file."""
    return cached_file(model_name, file_name, revision=revision, _raise_exceptions_for_missing_entries=False)


def is_patched_by_load_adapter(layer: nn.Module) -> bool:
    """Return whether the layer was built by the patch that some releases of `load_adapter` apply to PEFT."""
    return hasattr(layer, "_swapped_in_out")
