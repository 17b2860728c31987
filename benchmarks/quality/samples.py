"""Samples as a dict of right-padded tensors, indexed by sample along dimension 0."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Samples = dict[str, Tensor]

IGNORE_INDEX = -100  # the label of a position that is not scored


def count_samples(samples: Samples) -> int:
    return len(next(iter(samples.values())))


def select_samples(samples: Samples, index: Any) -> Samples:
    """Return the samples at `index`, without the trailing positions that are padding in all of them."""
    samples = {key: tensor[index] for key, tensor in samples.items()}
    if "attention_mask" not in samples:
        return samples
    lengths = dict.fromkeys(samples, int(samples["attention_mask"].sum(1).max()))
    if "labels" in samples and samples["labels"].ndim == 2:
        lengths["labels"] = int((samples["labels"] != IGNORE_INDEX).nonzero()[:, 1].max()) + 1
    return {key: tensor[:, : lengths[key]] if tensor.ndim == 2 else tensor for key, tensor in samples.items()}


def draw_samples(samples: Samples, sample_count: int, generator: torch.Generator) -> Samples:
    return select_samples(samples, torch.randperm(count_samples(samples), generator=generator)[:sample_count])


def split_batches(samples: Samples, batch_size: int) -> list[Samples]:
    return [
        select_samples(samples, batch_indices)
        for batch_indices in torch.arange(count_samples(samples)).split(batch_size)
    ]


def drop_labels(samples: Samples) -> Samples:
    return {key: tensor for key, tensor in samples.items() if key != "labels"}


def pad_samples(**columns: Sequence[Any]) -> Samples:
    """Right-pad and stack each column's sequences. Labels are padded with `IGNORE_INDEX`, other columns with 0."""
    return {
        key: pad_sequence(
            [torch.as_tensor(sequence) for sequence in column], True, IGNORE_INDEX if key == "labels" else 0
        )
        for key, column in columns.items()
    }


def concatenate_samples(batches: Sequence[Samples]) -> Samples:
    if len(batches) == 1:
        return batches[0]
    return pad_samples(**{key: [sequence for batch in batches for sequence in batch[key]] for key in batches[0]})
