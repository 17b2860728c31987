"""Make a transformers model compute only the outputs that calibration needs, whatever its config requests."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

# The keyword arguments that give named outputs, without optional ones.
OUTPUT_OPTIONS = {
    "return_dict": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
}


def get_output_overrides(transformers_model: Any) -> dict[str, bool]:
    """Return the entries of `OUTPUT_OPTIONS` that the model's config contradicts."""
    configs = transformers_model.config, transformers_model.config.get_text_config()
    overrides = {
        name: value
        for name, value in OUTPUT_OPTIONS.items()
        if any(getattr(config, name, None) is (not value) for config in configs)
    }
    if getattr(transformers_model.config, "use_weighted_layer_sum", False):  # the head reads every hidden state
        overrides.pop("output_hidden_states", None)
    return overrides


def keep_last_logits(transformers_model: Any) -> AbstractContextManager[Any]:
    """Run a language model's head on the last position only. Earlier pre-hooks of the head still see all positions."""
    if transformers_model is None or not transformers_model.can_generate():
        return nullcontext()
    head = transformers_model.get_output_embeddings()
    return nullcontext() if head is None else head.register_forward_pre_hook(_select_last_position)


def _select_last_position(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    # Given a strided slice, torch on a CPU copies a 16-bit head once for each sample.
    return (args[0][:, -1:].contiguous(), *args[1:]) if args and args[0].ndim == 3 else None
