"""Select calibration examples from their container, and convert each to a record: a mapping of named fields."""

import heapq
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import MAX_STREAM_ITEMS
from ..utils.internals.torch_internals import tree_leaves

Record = Mapping[str, Any]

MAX_SAMPLE_COUNT = 512
MEDIA_TENSOR_FIELDS = frozenset({"pixel_values", "input_features", "input_values"})
_TEXT_FIELDS = frozenset({"text", "messages", "conversations", "prompt", "chosen", "instruction"})


class UnnamedTextRecord(dict[str, str]):
    """A record whose `text` came without a column name, so it may be a document or a user's message."""


def select_records(calibration: Any, generator: torch.Generator) -> list[tuple[str, Record]]:
    """Select random examples, in their original order, until they hold `MAX_SAMPLE_COUNT` samples.

    Returns:
        Each record, preceded by its name for error messages, such as "calibration[3]".
    """
    if isinstance(calibration, Mapping) and "train" in calibration:
        raise ValueError(f"`calibration` holds the splits {list(calibration)}. Choose one, as in dataset['train'].")
    if isinstance(calibration, Mapping) and _is_columnar(calibration):
        calibration = _transpose_columns(calibration)
    elif isinstance(calibration, Mapping) or is_conversation(calibration):
        return [("calibration", _convert_to_record("calibration", calibration))]

    heap: list[tuple[float, int, int, Any]] = []  # priority, index, sample count, example
    total_count = 0
    for index, example in _enumerate_candidates(calibration, generator):
        sample_count = count_samples(example) if isinstance(example, Mapping) and is_tensor_batch(example) else 1
        heapq.heappush(heap, (float(torch.rand((), generator=generator)), index, sample_count, example))
        total_count += sample_count
        while total_count - heap[0][2] >= MAX_SAMPLE_COUNT:
            total_count -= heapq.heappop(heap)[2]

    examples = []
    for _, index, _, example in sorted(heap, key=lambda entry: entry[1]):
        if isinstance(example, Mapping) and _is_columnar(example):
            rows = _transpose_columns(example)
            examples += [(f"calibration[{index}][{row_index}]", row) for row_index, row in enumerate(rows)]
        else:
            examples.append((f"calibration[{index}]", example))
    return [(name, _convert_to_record(name, example)) for name, example in examples]


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a sequence of messages, in the standard form or ShareGPT's."""
    if not (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)) or not len(value):
        return False
    return isinstance(value[0], Mapping) and bool(value[0].keys() & {"role", "from"})


def is_tensor_batch(record: Record) -> bool:
    """Return whether `record` is a batch of the model's keyword inputs rather than one example."""
    if "input_ids" in record:
        return isinstance(record["input_ids"], Tensor) and record["input_ids"].ndim > 1
    if "pixel_values" in record:
        return isinstance(record["pixel_values"], Tensor) and record["pixel_values"].ndim != 3
    if "audio" in record or getattr(record.get("image", record.get("images")), "ndim", 0) == 3:
        return False
    if any(isinstance(value, str) or is_conversation(value) for value in record.values()):
        return False
    return any(isinstance(value, Tensor) and value.ndim for value in record.values())


def count_samples(batch: Record) -> int:
    if isinstance(batch.get("input_ids"), Tensor):
        return len(batch["input_ids"])
    return next((len(leaf) for leaf in tree_leaves(dict(batch)) if isinstance(leaf, Tensor) and leaf.ndim), 1)


def remove_null_fields(value: Any, restores_integers: bool = False) -> Any:
    """Undo Arrow's padding of nested mappings, which gives each one every key that any of them has, as None.

    Args:
        restores_integers: Whether to convert whole floats in a padded mapping to ints. pandas converts an integer
            field to floats if it has a None.
    """
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [remove_null_fields(item, restores_integers) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: remove_null_fields(item, restores_integers) for key, item in value.items() if not _is_null(item)}
    if restores_integers and len(fields) < len(value):
        fields |= {key: int(item) for key, item in fields.items() if isinstance(item, float) and item.is_integer()}
    return fields


def _enumerate_candidates(calibration: Any, generator: torch.Generator) -> Iterable[tuple[int, Any]]:
    """Return a random subset of an indexable container, or the start of a stream, with each example's index."""
    is_arrow_table = hasattr(calibration, "to_pylist") and hasattr(calibration, "column_names")
    if not all(hasattr(calibration, method) for method in ("__len__", "__getitem__")):
        return enumerate(itertools.islice(calibration, MAX_STREAM_ITEMS))

    def get_example(index: int) -> Any:
        if is_arrow_table:
            return remove_null_fields(calibration.slice(index, 1).to_pylist()[0])
        if hasattr(calibration, "to_dicts"):  # Polars
            return remove_null_fields(calibration.row(index, named=True))
        if hasattr(calibration, "iloc"):  # pandas
            is_frame = hasattr(calibration, "columns")
            return calibration.iloc[[index]].to_dict("records")[0] if is_frame else calibration.iloc[index]
        return calibration[index]

    indices = torch.randperm(len(calibration), generator=generator)[:MAX_SAMPLE_COUNT].sort().values.tolist()
    return ((index, get_example(index)) for index in indices)


def _is_columnar(mapping: Record) -> bool:
    """Return whether `mapping` holds a column of several examples in each field, as a slice of a dataset does."""
    if mapping.keys() & {"input_ids", *MEDIA_TENSOR_FIELDS}:
        return False
    columns = list(mapping.values())
    for column in columns:
        is_sequence = isinstance(column, list | tuple) or (isinstance(column, np.ndarray | Tensor) and column.ndim)
        if not is_sequence or is_conversation(column) or not len(column) or len(column) != len(columns[0]):
            return False
    if "tokens" in mapping:
        return not isinstance(mapping["tokens"][0], str)
    has_tensors = any(isinstance(column, Tensor) for column in columns)
    has_text = any(not isinstance(mapping[field], Tensor) for field in mapping.keys() & _TEXT_FIELDS)
    return bool(columns) and (has_text or not has_tensors)


def _transpose_columns(columns: Record) -> list[Record]:
    return [remove_null_fields(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def _convert_to_record(name: str, example: Any) -> Record:
    if isinstance(example, str):
        return UnnamedTextRecord(text=example)
    if is_conversation(example):
        example = {"messages": example}
    elif hasattr(example, "getbands"):  # a Pillow image
        example = {"image": example}
    if not isinstance(example, Mapping):
        raise TypeError(
            f"{name} must be a string, a conversation, an image, a dataset's row or a dict of the model's keyword "
            f"inputs, not {type(example).__name__}."
        )
    if isinstance(example, UnnamedTextRecord) or is_tensor_batch(example):
        return example
    # pandas delivers Arrow's lists as arrays of objects, and a missing cell as NaN.
    return {
        field: remove_null_fields(value, restores_integers=True) if isinstance(value, np.ndarray) else value
        for field, value in example.items()
        if not _is_null(value)
    }


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"
