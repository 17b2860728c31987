"""Run a batch, and capture the model's outputs and hidden states at selected positions."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .handlers.base import OutputHandler, find_handler, list_float_tensors, select_outputs
from .handlers.embedding import EmbeddingHandler
from .inputs import InputBatch, run_model
from .targets import gather_positions, reshape_to_positions

OutputKey = int | str  # the index of a block for its hidden state, or the name of a model output


class FeatureExtractorConfig(NamedTuple):
    """Which tensors of a model are distilled.

    Args:
        blocks: The modules whose outputs are the hidden states.
        lm_head: A language model's output layer. It is run on the selected positions only.
        includes_outputs: False if the head is untrained, so that only hidden states are meaningful.
        model_config: A transformers model's config, or None.
    """

    blocks: list[nn.Module]
    lm_head: nn.Module | None
    includes_outputs: bool
    model_config: Any


class CapturedOutput(NamedTuple):
    handler: OutputHandler
    values: Tensor  # (sample_count, kept_count, channel_count)


def capture_outputs(
    model: nn.Module,
    features: FeatureExtractorConfig,
    batch: InputBatch,
    select_positions: Callable[[OutputKey, Tensor], Tensor],
) -> dict[OutputKey, CapturedOutput]:
    """Run the batch and return its hidden states and outputs.

    Args:
        select_positions: Takes a key and a tensor of shape (sample_count, position_count, channel_count), and
            returns the indices of the positions to keep, with shape (sample_count, kept_count).
    """
    hidden_states: dict[int, Tensor] = {}
    has_gathered_logits = False
    # Gathering saves tensors for the backward pass. A checkpointed block's recomputation runs without these hooks
    # and would not save them, so with gradients enabled the positions are gathered after the forward pass.
    defers_gather = torch.is_grad_enabled()

    def gather_output(key: OutputKey, tensor: Tensor) -> Tensor:
        tensor = reshape_to_positions(tensor, batch.sample_count)
        return gather_positions(tensor, select_positions(key, tensor))

    def store_hidden_state(block: nn.Module, _: Any, output: Any) -> None:
        index, tensors = features.blocks.index(block), list_float_tensors(output)
        if tensors and index not in hidden_states:
            hidden_states[index] = tensors[0].clone() if defers_gather else gather_output(index, tensors[0])

    def gather_lm_head_input(_: nn.Module, args: tuple[Any, ...]) -> Any:
        nonlocal has_gathered_logits
        if not args or args[0].ndim != 3:
            return None
        has_gathered_logits = True
        return gather_output("logits", args[0]), *args[1:]

    with ExitStack() as hooks:
        for block in features.blocks:
            hooks.enter_context(block.register_forward_hook(store_hidden_state))
        if features.lm_head is not None:
            hooks.enter_context(features.lm_head.register_forward_pre_hook(gather_lm_head_input))
        model_output = run_model(model, batch)

    captured: dict[OutputKey, CapturedOutput] = {}
    for index, state in hidden_states.items():
        captured[index] = CapturedOutput(EmbeddingHandler(), gather_output(index, state) if defers_gather else state)
    if features.includes_outputs or not captured:
        for name, tensor in select_outputs(model_output).items():
            values = tensor if has_gathered_logits and name == "logits" else gather_output(name, tensor)
            captured[name] = CapturedOutput(find_handler(name, tensor, features.model_config), values)
    return captured
