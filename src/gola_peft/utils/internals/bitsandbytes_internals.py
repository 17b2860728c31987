"""Guard against bitsandbytes' repacking.

On a CPU with AVX-512 BF16, running a 4-bit layer in evaluation mode moves its weights permanently to a layout for
inference. That layout passes no gradient back, and PEFT's merge misreads it.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn


def validate_not_repacked(modules: Iterable[nn.Module]) -> None:
    quant_states = (getattr(module._parameters.get("weight"), "quant_state", None) for module in modules)
    if any(getattr(quant_state, "packing_format_for_cpu", False) for quant_state in quant_states):
        raise ValueError(
            "bitsandbytes repacked this model's 4-bit weights when it ran in evaluation mode on the CPU, so training "
            "or merging would give wrong results. Load the adapter onto a fresh base that has not been run."
        )


def disable_repacking(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the layers that would have been repacked."""
    layers: list[Any] = [module for module in modules if vars(module).get("support_avx512bf16_for_cpu")]
    set_repacking(layers, False)
    return layers


def set_repacking(layers: Iterable[Any], is_enabled: bool = True) -> None:
    for layer in layers:
        layer.support_avx512bf16_for_cpu = is_enabled
