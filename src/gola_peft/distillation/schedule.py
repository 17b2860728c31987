"""Which stored samples a step replays. The choice depends only on the seed, the step and the batch's size."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .buffer import DistillationBatch, ReplayBuffer

_BATCH_FRACTION = 1 / 12  # of the training batch's size
# A classifier makes one prediction per sample, so it needs more samples to cover its classes.
_CLASSIFIER_SAMPLE_COUNT = 16
_MAX_CLASSIFIER_BUFFERS = 4  # per step


class ReplayPass(NamedTuple):
    """One forward and backward pass: the samples of `batch` at `indices`, and their weight in the step's loss."""

    buffer: ReplayBuffer
    batch: DistillationBatch
    indices: Tensor
    weight: float


class _Chunk(NamedTuple):
    batch_index: int
    start: int
    sample_count: int


def schedule_passes(
    buffers: list[ReplayBuffer], total_size: float, micro_batch_size: float, seed: int, step: int
) -> list[ReplayPass]:
    """Return the passes of `step`, whose weights sum to 1. The buffers take turns.

    Args:
        total_size: The size of the step's training data. It alone decides which samples are replayed.
        micro_batch_size: The size of the largest micro-batch. No pass of several samples exceeds it.
    """
    buffer_count = 1
    if all(buffer.is_classifier for buffer in buffers):
        buffer_count = min(len(buffers), _MAX_CLASSIFIER_BUFFERS)
    selections = []
    for turn in range(step * buffer_count, (step + 1) * buffer_count):
        iteration, buffer_index = divmod(turn, len(buffers))
        buffer = buffers[buffer_index]
        size = total_size * _BATCH_FRACTION
        if buffer.is_classifier:
            size = max(size, min(total_size, _CLASSIFIER_SAMPLE_COUNT * buffer.max_sample_size))
        size /= buffer_count
        capacity = max(batch.inputs.sample_count * batch.sample_size for batch in buffer.batches)
        chunk_count = max(1, math.floor(size / capacity + 0.5))
        for offset in range(chunk_count):
            chunk = _select_chunk(buffer, size / chunk_count, seed, iteration * chunk_count + offset)
            selections.append((buffer, *chunk))

    passes = []
    for buffer, batch, indices in selections:
        for part in indices.split(max(1, int(micro_batch_size / batch.sample_size))):
            passes.append(ReplayPass(buffer, batch, part, len(part) / len(indices) / len(selections)))
    return passes


def _select_chunk(buffer: ReplayBuffer, size: float, seed: int, iteration: int) -> tuple[DistillationBatch, Tensor]:
    """Return a batch, and the indices of about `size` elements of it.

    The first epoch covers only the user's samples. Later epochs include the synthetic ones, and are reshuffled.
    """
    chunks = []
    for batch_index, batch in enumerate(buffer.batches):
        chunk_size = max(1, int(size / batch.sample_size))
        starts = range(0, batch.inputs.sample_count, chunk_size)
        chunks += [_Chunk(batch_index, start, chunk_size) for start in starts]
    user_chunks = [chunk for chunk in chunks if not buffer.batches[chunk.batch_index].inputs.is_synthetic]
    if iteration < len(user_chunks):
        chunks, epoch, offset = user_chunks, 0, iteration
    else:
        epoch, offset = divmod(iteration - len(user_chunks), len(chunks))
        epoch += 1
    rng = np.random.default_rng([seed, epoch, 1])
    chunk = chunks[rng.permutation(len(chunks))[offset]]
    batch = buffer.batches[chunk.batch_index]
    indices = np.roll(rng.permutation(batch.inputs.sample_count), -chunk.start)[: chunk.sample_count]
    return batch, torch.from_numpy(indices)
