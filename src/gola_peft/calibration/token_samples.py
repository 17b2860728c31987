"""Samples of token ids: read them from records, limit their length, and pad them into batches."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .records import Record

TokenizedSample = dict[str, list[int]]  # one sample's model inputs and labels

MAX_SAMPLE_TOKENS = 2048
IGNORED_LABEL = -100
TARGET_MASK_FIELDS = ("completion_mask", "assistant_masks")
TOKEN_FIELDS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels", "decoder_input_ids")
PACKING_FIELDS = ("seq_lengths", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_COLLATED_SAMPLE_COUNT = 64


def count_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    if first[: len(second)] == second[: len(first)]:
        return min(len(first), len(second))
    return next(index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)


def build_labeled_sample(token_ids: list[int], loss_mask: Sequence[bool]) -> TokenizedSample:
    labels = [token if is_target else IGNORED_LABEL for token, is_target in zip(token_ids, loss_mask, strict=True)]
    return {"input_ids": token_ids, "labels": labels}


def read_token_samples(name: str, record: Record) -> list[TokenizedSample]:
    """Return the samples of a record whose `input_ids` are one sequence or several. Packed ones are separated."""
    values = {key: record[key] for key in (*TOKEN_FIELDS, *TARGET_MASK_FIELDS, "seq_lengths") if key in record}
    values = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in values.items()}
    if not isinstance(values["input_ids"], list | tuple):
        raise ValueError(f"{name} has `input_ids` of type {type(values['input_ids']).__name__}. Give a list of ints.")
    fields = {key: list(value) for key, value in values.items() if isinstance(value, list | tuple)}
    rows = [fields]
    if fields["input_ids"] and _is_sequence(fields["input_ids"][0]):
        columns = {key: value for key, value in fields.items() if value and _is_sequence(value[0])}
        rows = [
            {key: torch.as_tensor(value).tolist() for key, value in zip(columns, row, strict=True)}
            for row in zip(*columns.values(), strict=True)
        ]
    for row in rows:
        masks = [row.pop(key) for key in TARGET_MASK_FIELDS if key in row]
        if masks and "labels" not in row:
            row |= build_labeled_sample(row["input_ids"], [all(flags) for flags in zip(*masks, strict=True)])
    return [sample for row in rows for sample in _unpack_sequences(row)]


def limit_sample_length(name: str, sample: TokenizedSample, max_count: int, is_causal: bool) -> TokenizedSample:
    """Return `sample` with at most `max_count` tokens.

    Only a causal model's sample is truncated, and at its end, since that leaves the remaining predictions unchanged.
    """
    if len(sample["input_ids"]) > max_count and "attention_mask" in sample:
        sample = _select_tokens(sample, [index for index, flag in enumerate(sample["attention_mask"]) if flag])
    token_count = len(sample["input_ids"])
    decoder_count = max(len(sample.get(key, ())) for key in ("labels", "decoder_input_ids"))
    if max(token_count, decoder_count) <= max_count:
        return sample
    problem = f"{name} has {max(token_count, decoder_count)} tokens, above the limit of {max_count}"
    if not is_causal:
        raise ValueError(f"{problem}. Shorten or remove it.")
    if "labels" in sample and all(label == IGNORED_LABEL for label in sample["labels"][1:max_count]):
        raise ValueError(f"{problem}, and its answer starts beyond the limit. Shorten or remove it.")
    warnings.warn(
        f"Calibration samples above the limit of {max_count} tokens are truncated at the end, as with a trainer's "
        f"max_length={max_count}. Shorten them to choose what is kept.",
        stacklevel=2,
    )
    return _select_tokens(sample, range(max_count))


def collate_samples(samples: Sequence[TokenizedSample], pad_token_id: int) -> list[Record]:
    """Pad samples into batches, each of which has samples with the same fields and similar lengths."""
    buckets: dict[tuple[str, ...], list[TokenizedSample]] = {}
    for sample in samples:
        bucket = buckets.setdefault(tuple(sorted(sample)), [])
        if sample["input_ids"]:
            bucket.append({"attention_mask": [1] * len(sample["input_ids"])} | sample)

    def pad_field(group: list[TokenizedSample], key: str) -> Tensor:
        padding_value = {"input_ids": pad_token_id, "labels": IGNORED_LABEL}.get(key, 0)
        sequences = [torch.as_tensor(sample[key]) for sample in group]
        return nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=padding_value)

    batches: list[Record] = []
    for bucket in buckets.values():
        bucket.sort(key=lambda sample: len(sample["input_ids"]))
        for start in range(0, len(bucket), _COLLATED_SAMPLE_COUNT):
            group = bucket[start : start + _COLLATED_SAMPLE_COUNT]
            batches.append({key: pad_field(group, key) for key in group[0]})
    return batches


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _unpack_sequences(sample: TokenizedSample) -> list[TokenizedSample]:
    """Split a sample at the boundaries that its `seq_lengths` give, or at each restart of its `position_ids`."""
    if lengths := sample.pop("seq_lengths", None):
        boundaries = [0, *itertools.accumulate(lengths)]
    elif "position_ids" in sample and "attention_mask" not in sample:
        starts = [index for index, position in enumerate(sample["position_ids"]) if index and position == 0]
        boundaries = [0, *starts, len(sample["input_ids"])]
    else:
        return [sample]
    return [_select_tokens(sample, range(start, end)) for start, end in itertools.pairwise(boundaries)]


def _select_tokens(sample: TokenizedSample, indices: Sequence[int]) -> TokenizedSample:
    token_count = len(sample["input_ids"])
    return {
        key: [values[index] for index in indices] if len(values) == token_count else values
        for key, values in sample.items()
    }
