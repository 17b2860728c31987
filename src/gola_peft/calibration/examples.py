"""Convert the `calibration` argument to the batches that are replayed, and those that are held out."""

from typing import Any

import torch
from torch import Tensor, nn

from ..distillation.inputs import InputBatch
from .batches import CACHE_INPUTS, LOSS_INPUTS, TEXT_INPUTS, can_generate_text, split_batch
from .formats import Conversation, TextExample, parse_record
from .media import has_media, process_media_example, stack_batches
from .records import MAX_SAMPLE_COUNT, MEDIA_TENSOR_FIELDS, Record, is_tensor_batch, select_records
from .synthesis import generate_continuations, generate_unconditional_samples
from .token_samples import (
    MAX_SAMPLE_TOKENS,
    PACKING_FIELDS,
    TOKEN_FIELDS,
    TokenizedSample,
    collate_samples,
    limit_sample_length,
    read_token_samples,
)
from .tokenization import CalibrationTokenizer

_MAX_HELD_OUT_COUNT = 16
_TOKEN_BATCH_FIELDS = {*TOKEN_FIELDS, *PACKING_FIELDS, *TEXT_INPUTS, *LOSS_INPUTS, *CACHE_INPUTS}


def read_examples(
    model: nn.Module,
    calibration: Any,
    tokenizer: CalibrationTokenizer,
    adds_synthetic_samples: bool,
    generator: torch.Generator,
) -> tuple[list[InputBatch], list[InputBatch]]:
    """Return the batches to replay, and the batches to hold out.

    Args:
        calibration: The user's examples, or "self".
        adds_synthetic_samples: Whether a causal language model adds its continuations of plain texts to the former.
    """
    transformers_model, is_self_calibration = tokenizer.transformers_model, isinstance(calibration, str)
    text_config = None if transformers_model is None else transformers_model.config.get_text_config()
    pad_token_id = max(getattr(text_config, "pad_token_id", None) or 0, 0)
    if is_self_calibration and not can_generate_text(model):
        raise ValueError(
            'calibration="self" needs a transformers model that generates text from text. Give this one a few '
            "unlabelled examples of the old task."
        )
    if is_self_calibration:
        tensor_batches = collate_samples(generate_unconditional_samples(tokenizer, generator), pad_token_id)
    else:
        samples, tensor_batches = _convert_records(select_records(calibration, generator), tokenizer)
        indices = torch.randperm(len(samples), generator=generator)[:MAX_SAMPLE_COUNT].tolist()
        tensor_batches += collate_samples([samples[index] for index in indices], pad_token_id)
    batches = [part for batch in tensor_batches for part in split_batch(model, batch, is_self_calibration)]
    if not batches:
        raise ValueError(
            "`calibration` has no samples. Pass at least one batch or example that is not all padding; an iterator "
            "may be exhausted."
        )
    replayed, held_out = _split_held_out(batches, generator)
    if adds_synthetic_samples and not is_self_calibration and can_generate_text(model) and tokenizer.is_causal:
        for batch in collate_samples(generate_continuations(transformers_model, replayed, generator), pad_token_id):
            replayed += split_batch(model, batch, is_synthetic=True)
    return replayed, held_out


def _convert_records(
    records: list[tuple[str, Record]], tokenizer: CalibrationTokenizer
) -> tuple[list[TokenizedSample], list[Record]]:
    """Return the named records as samples of token ids, and as batches of tensors."""
    samples: list[TokenizedSample] = []
    text_examples: list[TextExample | Conversation] = []
    batches: list[Record] = []
    media_batches: list[Record] = []  # of one sample each
    for name, record in records:
        is_batch = is_tensor_batch(record)
        if is_batch and not _exceeds_token_limit(name, record):
            batches.append(record)
        elif record.keys() & MEDIA_TENSOR_FIELDS:
            keys = record.keys() & {*MEDIA_TENSOR_FIELDS, *TOKEN_FIELDS}
            keys -= set() if "input_ids" in record else {"labels"}
            media_batches.append({key: torch.as_tensor(record[key])[None] for key in sorted(keys)})
        elif "input_ids" in record:
            for sample in read_token_samples(name, record):
                samples.append(limit_sample_length(name, sample, MAX_SAMPLE_TOKENS, tokenizer.is_causal))
        elif has_media(record, example := parse_record(name, record)):
            media_batches.append(process_media_example(name, record, example, tokenizer))
        elif example is not None:
            text_examples.append(example)
    return samples + tokenizer.tokenize_examples(text_examples), batches + stack_batches(media_batches)


def _exceeds_token_limit(name: str, batch: Record) -> bool:
    """Return whether a batch of token ids is too wide, and must be read sample by sample.

    A batch with images or audio has no limit, since most of its tokens are placeholders for those.
    """
    token_ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if not isinstance(token_ids, Tensor) or token_ids.shape[-1] <= MAX_SAMPLE_TOKENS:
        return False
    other_fields = sorted(batch.keys() - _TOKEN_BATCH_FIELDS)
    if any(key.startswith(tuple(MEDIA_TENSOR_FIELDS)) for key in batch):
        return False
    if other_fields or token_ids.ndim != 2 or getattr(mask, "ndim", 2) != 2:
        raise ValueError(
            f"{name} has `input_ids` of shape {tuple(token_ids.shape)}, above the limit of {MAX_SAMPLE_TOKENS} tokens "
            "per sample. Shorten its samples."
        )
    return True


def _split_held_out(batches: list[InputBatch], generator: torch.Generator) -> tuple[list[InputBatch], list[InputBatch]]:
    """Select up to `MAX_SAMPLE_COUNT` random samples, and hold out an eighth of them, up to `_MAX_HELD_OUT_COUNT`."""
    sample_counts = [batch.sample_count for batch in batches]
    total_count = sum(sample_counts)
    held_out_count = min(_MAX_HELD_OUT_COUNT, max(total_count // 8, 1)) if total_count > 1 else 0
    permutations = torch.randperm(total_count, generator=generator).split(sample_counts)

    def select_range(start: int, end: int) -> list[InputBatch]:
        selections = [((start <= order) & (order < end)).nonzero()[:, 0] for order in permutations]
        return [
            batch.select_samples(indices) for batch, indices in zip(batches, selections, strict=True) if len(indices)
        ]

    return select_range(held_out_count, MAX_SAMPLE_COUNT), select_range(0, held_out_count)
