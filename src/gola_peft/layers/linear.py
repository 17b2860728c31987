"""PEFT's linear layers, using the fused autograd function wherever that gives PEFT's results."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..ops.fused_linear import (
    FusedLoraFunction,
    LoraTensors,
    apply_fused_lora,
    cast_tensor,
    compute_small_batch_output,
    sample_dropout_mask,
)
from ..utils.internals.accelerate_internals import is_wrapped_only_to_move_inputs
from ..utils.internals.torch_internals import (
    are_functorch_transforms_active,
    get_own_parameters,
    get_submodules,
    has_module_hooks,
    is_jit_tracing,
)
from .weight import PartitionedLoraWeight

_SMALL_BATCH_ROWS_PER_RANK = 8  # up to which reading the ranks separately is faster than concatenating them


class FusedLoraMixin(nn.Module, lora.LoraLayer):
    """A faster forward and backward pass for the common case: one plain adapter on a frozen base.

    This runs for every layer in every pass, so it reads modules' tables, which is faster than attribute access.
    """

    is_quantized = False  # a quantised base computes its own product

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = self.active_adapters
        has_one_adapter = len(names) == 1 and not (self.disable_adapters or self.merged_adapters)
        if args or kwargs or not has_one_adapter or names[0] in self.lora_variant or _needs_plain_formula(x):
            return super().forward(x, *args, **kwargs)
        name, device, modules = names[0], x.device, get_submodules(self)
        base_layer, dropout = modules["base_layer"], get_submodules(modules["lora_dropout"]).get(name)
        tensors = _get_lora_tensors(modules, name, device)
        probability = None if tensors is None else _get_dropout_probability(dropout, device)
        base_tensors = (None, None) if self.is_quantized else _get_base_tensors(base_layer, device)
        if tensors is None or probability is None or base_tensors is None:
            return super().forward(x)
        if self.is_quantized:
            output = base_layer(x)
            update = _compute_output(x, None, None, tensors, probability, self.scaling[name], device.type)
            return output + update.to(dtype=output.dtype)
        weight, bias = base_tensors
        return _compute_output(x, weight, bias, tensors, probability, self.scaling[name], device.type)


class FusedLoraLinear(FusedLoraMixin, lora.Linear):
    def _get_name(self) -> str:
        """Make `repr` print `lora.Linear`, as for PEFT's layer."""
        return "Linear"


def _compute_output(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    tensors: LoraTensors,
    dropout_probability: float,
    scale: float,
    device_type: str,
) -> Tensor:
    is_compiling, dtype = torch.compiler.is_compiling(), tensors.get_common_dtype()
    is_inference = not (dropout_probability or is_compiling or torch.is_grad_enabled())
    if is_inference and dtype == torch.float32 and x.numel() <= _SMALL_BATCH_ROWS_PER_RANK * tensors[0].numel():
        return compute_small_batch_output(x, weight, bias, scale, tensors, device_type)
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x = cast_tensor(x, dtype)
        weight = None if weight is None else cast_tensor(weight, dtype)
        bias = None if bias is None else cast_tensor(bias, dtype)
    dtype = dtype or torch.float32  # TRL casts only the trainable tensors
    # With W, x's gradient can use A rounded to x's dtype: adding W's product without rounding it first gains more
    # accuracy than that loses.
    input_grad_dtype = dtype if weight is None else x.dtype
    settings = scale / (1 - dropout_probability), dtype, input_grad_dtype, device_type
    mask = sample_dropout_mask(x, dropout_probability) if dropout_probability else None
    return (FusedLoraFunction.apply if is_compiling else apply_fused_lora)(x, weight, bias, mask, settings, *tensors)


def _needs_plain_formula(x: Tensor) -> bool:
    """An exported graph should hold ordinary operations, and an accelerator's compiler fuses those by itself."""
    if torch.compiler.is_compiling():
        if torch.compiler.is_exporting() or not x.is_cpu:
            return True
    elif is_jit_tracing():
        return True
    is_unsupported = type(x) is not Tensor or x.is_meta or x.is_nested or x.dtype == torch.float64
    return is_unsupported or are_functorch_transforms_active()


def _must_be_called(module: nn.Module, device: torch.device) -> bool:
    """Return whether a hook or a wrapper, as for offloading or sharding, expects the module to be called."""
    if has_module_hooks(module):
        return True
    if "forward" not in module.__dict__:
        return False
    parameters = get_own_parameters(module).values()
    is_on_other_device = any(parameter is not None and parameter.device != device for parameter in parameters)
    return is_on_other_device or not is_wrapped_only_to_move_inputs(module)


def _get_lora_tensors(modules: dict[str, Any], adapter_name: str, device: torch.device) -> LoraTensors | None:
    """Return the adapter's ranks, if they are plain parameters that can be read without calling the factors."""
    a, b = get_submodules(modules["lora_A"]).get(adapter_name), get_submodules(modules["lora_B"]).get(adapter_name)
    if type(a) is not PartitionedLoraWeight or type(b) is not PartitionedLoraWeight or a.anchor is not None:
        return None
    if _must_be_called(a, device) or _must_be_called(b, device):
        return None
    a_parameters, b_parameters = get_own_parameters(a), get_own_parameters(b)
    try:
        tensors = LoraTensors(
            a_parameters["redundant"], b_parameters["redundant"], a_parameters["crucial"], b_parameters["crucial"]
        )
        return tensors if type(tensors.a_redundant) is nn.Parameter and b_parameters["bias"] is None else None
    except KeyError:  # DataParallel's replicas hold plain tensors instead of parameters
        return None


def _get_dropout_probability(dropout: Any, device: torch.device) -> float | None:
    """Return the fraction of inputs that the module currently drops, or None if it is not an ordinary dropout."""
    if _must_be_called(dropout, device):
        return None
    if type(dropout) is nn.Dropout and dropout.p < 1:
        return dropout.p if dropout.training else 0
    return 0 if type(dropout) is nn.Identity else None


def _get_base_tensors(base_layer: nn.Module, device: torch.device) -> tuple[Tensor, Tensor | None] | None:
    """Return the weight, of shape (out_features, in_features), and the bias of a plain frozen linear layer."""
    layer_class, parameters = type(base_layer), get_own_parameters(base_layer)
    is_linear = layer_class is nn.Linear or layer_class is Conv1D
    if not is_linear or "bias" not in parameters or _must_be_called(base_layer, device):
        return None
    if type(weight := parameters.get("weight")) is not nn.Parameter or weight.requires_grad:
        return None
    return weight if layer_class is nn.Linear else weight.T, parameters["bias"]
