"""Format tracking results as text, CSV or JSON.

Results have shape (frames, targets, 6). The columns are x, y, w, h, confidence, and 1 if the target is lost.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..data.files import write_atomically

RESULT_SUFFIXES = ("", ".txt", ".csv", ".json")
FIELDS = ("frame", "target", "x", "y", "w", "h", "confidence", "lost")


def format_results(results: ArrayLike, suffix: str) -> str:
    """Return CSV for `.csv`, JSON for `.json`, and otherwise one line a frame with each target's x,y,w,h."""
    results = np.asarray(results)
    if suffix.lower() == ".json":
        return "[\n" + ",\n".join(json.dumps(record) for record in _iterate_records(results)) + "\n]\n"
    if suffix.lower() == ".csv":
        lines = [",".join(FIELDS)]
        lines += [",".join(map(json.dumps, record.values())) for record in _iterate_records(results)]
    else:
        lines = [",".join(f"{value:.3f}" for value in targets[:, :4].flat) for targets in results]
    return "\n".join(lines) + "\n"


def _iterate_records(results: np.ndarray) -> Iterator[dict[str, float]]:
    for frame_index, target_index in np.ndindex(results.shape[:2]):
        *values, is_lost = results[frame_index, target_index].round(3).tolist()
        yield dict(zip(FIELDS, (frame_index, target_index, *values, bool(is_lost)), strict=True))


def write_results(path: Path, results: ArrayLike, suffix: str = ".txt") -> None:
    with write_atomically(path) as partial:
        partial.write_text(format_results(results, suffix))
