"""Temporarily change how a model runs, without affecting other models, other threads or the random generators."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .internals.bitsandbytes_internals import disable_repacking, set_repacking
from .internals.torch_internals import get_uncompiled_overrides, override_parameter_table
from .internals.unsloth_internals import get_unfused_overrides
from .patching import AttributeOverride, override_attributes


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Run without dropout, batch-norm updates, compiled code or fused kernels. Then restore the random generators."""
    modules, device = list(model.modules()), get_input_device(model)
    with ExitStack() as stack:
        # Some models draw random numbers in evaluation mode too, as wav2vec2 does for LayerDrop.
        if device.type == "cpu":
            stack.enter_context(torch.random.fork_rng([]))
        else:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.callback(set_repacking, disable_repacking(modules))
        stack.enter_context(override_attributes([entry for module in modules for entry in _get_eval_overrides(module)]))
        yield


def _get_eval_overrides(module: nn.Module) -> Iterator[AttributeOverride]:
    yield from get_unfused_overrides(module)
    if module.training:
        yield module, "training", False
    yield from get_uncompiled_overrides(module)
    if isinstance(module, PreTrainedModel) and torch.is_grad_enabled():
        # transformers disables the key-value cache only in training mode. A checkpointed block would fill it twice.
        yield module.config, "use_cache", False
    if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing and torch.is_grad_enabled():
        # transformers checkpoints only in training mode, and one sample without it can outweigh a batch with it.
        yield module, "forward", partial(checkpoint, module.forward, use_reentrant=False)


def override_parameters(tensors: Mapping[Any, Mapping[str, Tensor | None]]) -> AbstractContextManager[None]:
    """Make each module compute with these frozen tensors instead of its parameters of the same names."""
    overrides: list[AttributeOverride] = []
    for module, tensors_by_name in tensors.items():
        parameters = {
            name: None if tensor is None else nn.Parameter(tensor, requires_grad=False)
            for name, tensor in tensors_by_name.items()
        }
        overrides.append(override_parameter_table(module, parameters))
        if "redundant" in parameters:  # a factor's anchor belongs to the ranks that are replaced
            overrides.append((module, "anchor", None))
    return override_attributes(overrides)


def get_input_device(model: nn.Module) -> torch.device:
    device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device  # an offloaded model moves its inputs itself


def get_float_dtype(model: nn.Module) -> torch.dtype:
    return next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
