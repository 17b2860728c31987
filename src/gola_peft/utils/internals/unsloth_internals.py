"""Bypass Unsloth's kernels, which read a layer's factors without calling it, so that no hook on it would run."""

from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import Tensor, nn


def _apply_qkv(attention: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)


def _apply_o(attention: Any, x: Tensor) -> Tensor:
    return attention.o_proj(x)


def get_unfused_overrides(module: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yield each attribute of the module that holds such a kernel, with a replacement that calls the layers."""
    for name in vars(module).keys() & {"apply_qkv", "apply_o", "forward", "_unsloth_forward"}:
        function = getattr(vars(module)[name], "__func__", vars(module)[name])
        if getattr(getattr(function, "func", function), "__module__", None) == "unsloth.kernels.fast_lora":
            class_forward = type(module).forward
            replacements = {
                "apply_qkv": _apply_qkv,
                "apply_o": _apply_o,
                "forward": MethodType(class_forward, module),
                "_unsloth_forward": class_forward,
            }
            yield module, name, replacements[name]
