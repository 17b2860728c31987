"""Accelerate's private names."""

from functools import partial
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from torch import nn


def is_wrapped_only_to_move_inputs(module: nn.Module) -> bool:
    """Return whether the instance's `forward` is the wrapper of a `device_map` that does not offload the module."""
    attributes = module.__dict__
    hook: Any = attributes.get("_hf_hook")
    wrapper = attributes["forward"]
    return (
        type(hook) is AlignDevicesHook
        and not (hook.offload or torch.compiler.is_compiling())
        and type(wrapper) is partial
        and wrapper.func.__module__ == AlignDevicesHook.__module__
        and getattr(attributes["_old_forward"], "__func__", None) is type(module).forward
    )
