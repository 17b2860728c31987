"""Fingerprints of a calibration's examples, and of the tokenizer and the base model that its samples belong to."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn

from ..distillation.buffer import ReplayBuffer, VocabularyFingerprint
from ..distillation.inputs import InputBatch
from ..utils.internals.torch_internals import tree_leaves
from ..utils.key_names import get_adapter_name
from .padding import get_input_id_mask
from .records import MEDIA_TENSOR_FIELDS

SELF_CALIBRATION_ID = "self"

_SIGNATURE_SHAPE = (1024, 16)
_SIGNATURE_TOLERANCE = 0.02  # relative; ten times bfloat16's rounding error


def compute_calibration_id(batches: list[InputBatch]) -> str:
    """Return one hash of all the user's samples. It confirms the complete set, and reveals nothing about a part of it.

    Order, padding and the model's own answers do not affect it, so the same examples give the same id after training.
    """
    digests = [
        hashlib.sha256(_encode_sample(batch.select_samples(index))).digest()
        for batch in batches
        if not batch.is_synthetic
        for index in torch.arange(batch.sample_count).split(1)
    ]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16] if digests else SELF_CALIBRATION_ID


def _encode_sample(sample: InputBatch) -> bytes:
    """Return the prompt's token ids and media, or for a model without text input, all tensors except the decoder's."""
    if isinstance(token_ids := sample.inputs.get("input_ids"), Tensor):
        mask = get_input_id_mask(sample)
        if sample.loss_mask is not None and sample.loss_mask.shape == mask.shape:
            # A position predicts the next token, so the prompt ends at the first position in the loss mask.
            prompt_mask = mask & (sample.loss_mask.cumsum(1) - sample.loss_mask.long() == 0)
            mask = prompt_mask if prompt_mask.sum() > 1 else mask
        media_names = [name for name in sample.inputs if name.startswith(tuple(MEDIA_TENSOR_FIELDS))]
        return token_ids[mask].long().numpy().tobytes() + _encode_inputs(sample, media_names)
    return _encode_inputs(sample, [name for name in sample.inputs if not name.startswith("decoder_")])


def _encode_inputs(sample: InputBatch, names: list[str]) -> bytes:
    values = [sample.inputs[name] for name in sorted(names)]
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return b"".join(tensor.bfloat16().float().numpy().tobytes() for tensor in tensors)


def compute_vocabulary_fingerprint(tokenizer: Any, token_count: int | None = None) -> VocabularyFingerprint | None:
    """Hash the first `token_count` tokens, by default all. A processor without a vocabulary gives None."""
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        return None
    token_count = len(tokenizer) if token_count is None else min(token_count, len(tokenizer))
    tokens = json.dumps(tokenizer.convert_ids_to_tokens(list(range(token_count))), default=repr)
    return VocabularyFingerprint(token_count, hashlib.sha256(tokens.encode()).hexdigest()[:16])


def compute_base_signature(model: nn.Module) -> Tensor | None:
    """Return a slice of the base's first matrix, usually its input embeddings, which are not quantised."""
    for name, parameter in model.named_parameters():
        if get_adapter_name(name) is None and parameter.ndim > 1 and parameter.is_floating_point():
            row_count, column_count = _SIGNATURE_SHAPE
            corner = parameter.detach().flatten(1)[:row_count, :column_count]
            return None if corner.is_meta or parameter.requires_grad else corner.to("cpu", torch.float32, copy=True)
    return None


def validate_same_base(buffer: ReplayBuffer, model: nn.Module, origin: str) -> None:
    expected, actual = buffer.base_signature, compute_base_signature(model)
    if expected is None or actual is None:
        return
    actual = actual[: len(expected)]  # tokens may have been added since
    if actual.shape != expected.shape or (actual - expected).norm() > _SIGNATURE_TOLERANCE * expected.norm():
        raise ValueError(
            f"{origin} was recorded on another base model: the first weight matrices differ. Load the base that the "
            "adapter was trained on, or pass the replay buffer that was saved with this adapter."
        )


def validate_same_vocabulary(buffer: ReplayBuffer, tokenizer: Any, origin: str) -> None:
    if buffer.vocabulary is None:
        return
    if compute_vocabulary_fingerprint(tokenizer, buffer.vocabulary.token_count) not in (None, buffer.vocabulary):
        raise ValueError(
            f"{origin} was recorded with another tokenizer, so its token ids would mean other text. Pass that one, "
            f"of {buffer.vocabulary.token_count} tokens, as `tokenizer=`. Tokens may be added to its end."
        )
