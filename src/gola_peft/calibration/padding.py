"""Find the padding in the tensors inside a model."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..distillation.inputs import InputBatch


def get_transformers_model(model: nn.Module) -> Any:
    """Return the outermost transformers model within `model`, or None."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def has_decoder(transformers_model: Any) -> bool:
    """Return whether the model is a generative encoder-decoder."""
    if transformers_model is None or not getattr(transformers_model.config, "is_encoder_decoder", False):
        return False
    return transformers_model.can_generate()


def get_token_mask(inputs: Mapping[str, Any], name: str = "attention_mask") -> Tensor | None:
    """Return a (sample_count, position_count) mask that is False at padding.

    In a 4D attention mask, a padding token is one that does not attend to itself.
    """
    mask = inputs.get(name)
    if not isinstance(mask, Tensor) or mask.ndim < 2:
        return None
    if mask.ndim > 2:
        mask = mask[:, 0] if mask.ndim == 4 else mask
        mask = mask[:, 0] if mask.shape[1] == 1 else mask.diagonal(dim1=1, dim2=2)
        is_additive = mask.is_floating_point() and bool((inputs[name] <= 0).all())
        mask = mask > -1e3 if is_additive else mask
    return mask.to("cpu", torch.bool)


def get_input_id_mask(batch: InputBatch) -> Tensor:
    """Return a mask of the shape of the batch's `input_ids` that is False at padding."""
    token_ids, mask = batch.inputs["input_ids"], get_token_mask(batch.inputs)
    return torch.ones_like(token_ids, dtype=torch.bool) if mask is None or mask.shape != token_ids.shape else mask


class PaddingTracker:
    """Follows a forward pass from the encoder to the decoder, whose masks differ."""

    def __init__(self, model: nn.Module) -> None:
        self.transformers_model = get_transformers_model(model)

    def begin_batch(self, batch: InputBatch) -> None:
        self.token_mask = get_token_mask(batch.inputs)
        self.decoder_token_mask = get_token_mask(batch.inputs, "decoder_attention_mask")
        self.loss_mask = batch.loss_mask
        self.encoder_output: Tensor | None = None

    @contextmanager
    def track_forward_passes(self) -> Iterator[None]:
        with ExitStack() as hooks:
            if has_decoder(self.transformers_model):
                encoder = self.transformers_model.get_encoder()
                hooks.enter_context(encoder.register_forward_hook(self._record_encoder_output))
            yield

    def find_mask(self, x: Tensor, prefers_loss_mask: bool = False) -> Tensor | None:
        """Return the mask of the positions of `x` that are not padding, or None if no mask has their shape."""
        is_in_decoder = self.encoder_output is not None and x.data_ptr() != self.encoder_output.data_ptr()
        mask = self.decoder_token_mask if is_in_decoder else self.token_mask
        if prefers_loss_mask and self.loss_mask is not None:
            mask = self.loss_mask
        return mask if mask is not None and x.shape[:-1] in (mask.shape, (mask.numel(),)) else None

    def _record_encoder_output(self, encoder: nn.Module, args: Any, output: Any) -> None:
        self.encoder_output = output[0]
