"""Convert an adapter's state dict to and from that of a plain LoRA with a scale of 1, which is diffusers' format."""

import torch
from torch import Tensor, nn

from ..config import UNPARTITIONABLE_VARIANTS
from ..layers.weight import get_factors
from ..ops.fused_linear import concatenate_ranks
from ..utils.internals.peft_internals import get_adapted_layers
from ..utils.key_names import get_saved_key


def _promote_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def convert_to_plain_state(model: nn.Module, adapter_name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Concatenate each factor's ranks and fold the scale into B. A state that diffusers cannot store is unchanged."""
    config, layers = model.peft_config[adapter_name], get_adapted_layers(model, adapter_name)  # type: ignore[index]
    unsupported_fields = ("modules_to_save", "trainable_token_indices", "target_parameters", *UNPARTITIONABLE_VARIANTS)
    if any(getattr(config, name, None) for name in unsupported_fields) or not all(map(_is_diffusers_key, tensors)):
        return tensors
    plain_state = {}
    for key, tensor in tensors.items():
        factor_key, _, part = key.rpartition(".")
        layer_name, _, suffix = get_saved_key(key).rpartition(".lora_")
        if part == "redundant":
            key = f"{factor_key}.weight"
            tensor = concatenate_ranks(tensors.get(f"{factor_key}.crucial"), tensor, "AB".index(suffix[0]))
        elif suffix == "magnitude_vector":
            key = key.removesuffix(".weight")
        elif part != "bias":
            continue
        if suffix[0] == "B" and (scale := layers[layer_name].scaling[adapter_name]) != 1:
            tensor = _promote_to_float32(tensor) * scale
        plain_state[key] = tensor
    return plain_state


def _is_diffusers_key(key: str) -> bool:
    return any(part in key for part in (".lora_A.", ".lora_B.", ".lora_magnitude_vector."))


def convert_from_plain_state(model: nn.Module, adapter_name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Invert `convert_to_plain_state`, for resuming. A state that cannot be verified as this adapter's is unchanged."""
    if any(key.endswith(".redundant") for key in tensors):
        return tensors
    layers, gola_state = get_adapted_layers(model, adapter_name), {}
    for key, tensor in tensors.items():
        name, _, suffix = get_saved_key(key).rpartition(".lora_")
        if name not in layers or suffix not in ("A.weight", "B.weight", "B.bias"):
            gola_state[key] = tensor
            continue
        factor = get_factors(layers[name], adapter_name)["AB".index(suffix[0])]
        if factor.axis == 1 and (scale := layers[name].scaling[adapter_name]) != 1:
            if factor.crucial is None:  # only frozen ranks can verify that the scale was folded in
                return tensors
            tensor = _promote_to_float32(tensor) / scale
        if suffix == "B.bias":
            gola_state[key] = tensor
            continue
        if tensor.shape != factor.concatenate_ranks().shape:
            return tensors
        crucial, redundant = tensor.tensor_split([factor.crucial_ranks], factor.axis)
        gola_state[key.removesuffix("weight") + "redundant"] = redundant
        if factor.crucial is not None:
            if not torch.allclose(crucial.to(factor.crucial), factor.crucial, torch.finfo(tensor.dtype).eps * 4):
                return tensors
            gola_state[key.removesuffix("weight") + "crucial"] = factor.crucial.detach()
    return gola_state
