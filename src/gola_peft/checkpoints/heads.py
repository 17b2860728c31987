"""Handle the tensors of a LoRA that are not factors, such as heads, biases and embeddings."""

import re

import torch
from torch import Tensor

from ..config import GOLAConfig
from ..utils.key_names import HEAD_PATTERN, format_name_list, is_in_modules
from .adapter import AdapterCheckpoint

_EMBEDDING_KEY_PATTERN = re.compile(r"(^|\.)(embed_\w+|\w*embeddings?|lm_head|wte|shared)\.(weight|bias)$")
_TRANSPOSED_LAYER_PATTERN = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)$")  # transformers' Conv1D layers
_TASK_HEADS = {  # PEFT saves these whether or not the config lists them
    "SEQ_CLS": ["classifier", "score", "pre_classifier"],
    "TOKEN_CLS": ["classifier", "score"],
    "QUESTION_ANS": ["qa_outputs"],
}


def fold_into_saved_modules(lora: AdapterCheckpoint) -> None:
    """Merge each LoRA layer that is inside a saved module into that module's weight, in place.

    Earlier PEFT releases could both adapt and save a module. The supported releases cannot.
    """
    saved_modules = [*(lora.config.modules_to_save or ()), *_TASK_HEADS.get(lora.config.task_type or "", [])]
    for name in [name for name in lora.layers if is_in_modules(f"{name}.", saved_modules)]:
        for parameter_name in ("weight", "bias"):
            if f"{name}.base_layer.{parameter_name}" in lora.extra_tensors:
                lora.extra_tensors[f"{name}.{parameter_name}"] = lora.extra_tensors.pop(
                    f"{name}.base_layer.{parameter_name}"
                )
        weight = lora.extra_tensors.get(f"{name}.weight")
        if weight is None or any(key.startswith(f"{name}.lora_") for key in lora.extra_tensors):
            problem = "lacks the layer's own weight" if weight is None else "uses DoRA or `lora_bias` there"
            raise ValueError(
                f"{lora.origin} has a LoRA on {name}, which PEFT now treats as a saved module, and {problem}. Clear "
                "`task_type` and remove the layer from `modules_to_save` in the adapter's config."
            )
        layer, dtype = lora.layers.pop(name), torch.promote_types(weight.dtype, torch.float32)
        delta_weight = lora.get_scale(name) * layer.lora_b.flatten(1).to(dtype) @ layer.lora_a.flatten(1).to(dtype)
        delta_weight = delta_weight.T if layer.is_embedding or _TRANSPOSED_LAYER_PATTERN.search(name) else delta_weight
        if delta_weight.shape != weight.flatten(1).shape:
            raise ValueError(
                f"The LoRA on {name} in {lora.origin} has an update of shape {tuple(delta_weight.shape)}, but the "
                f"weight saved with it has shape {tuple(weight.shape)}. Save it again."
            )
        lora.extra_tensors[f"{name}.weight"] = weight + delta_weight.reshape(weight.shape)
    if not lora.layers:
        raise ValueError(
            f"{lora.origin} adapts only modules that it also saves in full ({format_name_list(saved_modules)}), so it "
            "has no ranks to partition."
        )


def collect_extra_tensors(
    lora: AdapterCheckpoint, config: GOLAConfig, keep_heads: bool
) -> tuple[dict[str, Tensor], list[str]]:
    """Collect the non-factor tensors, and set `config.modules_to_save` and `config.base_tensors` to save them again.

    Returns:
        The tensors by name, and the saved modules whose parameters must all be among them.
    """
    declared_modules = list(lora.config.modules_to_save or ())
    saved_modules = list(dict.fromkeys([*declared_modules, *(config.modules_to_save or ())]))
    tensors, base_tensors = {}, []
    for name, tensor in lora.extra_tensors.items():
        module_name, _, parameter_name = name.rpartition(".")
        if module_name in lora.layers and not parameter_name.startswith("lora_"):
            name = f"{module_name}.base_layer.{parameter_name}"  # early PEFT releases had no `base_layer`
        tensors[name] = tensor.clone()
        if ".lora_" in name or ".token_adapter." in name or is_in_modules(name, saved_modules):
            continue
        if (
            ".base_layer." in name
            or _EMBEDDING_KEY_PATTERN.search(name)
            or f"{module_name}.weight" not in lora.extra_tensors
        ):
            base_tensors.append(name)
        elif (head_match := HEAD_PATTERN.match(name)) and not any(
            layer_name.startswith(f"{head_match[0]}.") for layer_name in lora.layers
        ):
            # PEFT wraps the entire head, and a nested wrapper would never run.
            saved_modules.append(head_match[0])
        else:
            saved_modules.append(module_name)
    config.modules_to_save = saved_modules or None
    config.base_tensors = [name for name in base_tensors if not is_in_modules(name, saved_modules)] or None
    if keep_heads:
        return tensors, declared_modules + _TASK_HEADS.get(lora.config.task_type or "", [])

    module_keys = [
        name for name in tensors if is_in_modules(name, saved_modules) and not _EMBEDDING_KEY_PATTERN.search(name)
    ]
    head_keys = [name for name in module_keys if HEAD_PATTERN.match(name)]
    top_level_keys = [name for name in module_keys if name.count(".") == 1]
    for name in head_keys or top_level_keys:
        del tensors[name]
    return tensors, []
