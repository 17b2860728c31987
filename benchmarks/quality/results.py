"""The results file: one JSON line per finished run."""

import json
from pathlib import Path
from typing import Any

Run = dict[str, Any]


def read_results(path: Path) -> list[Run]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def append_result(path: Path, run: Run) -> None:
    """Append `run` in a single unbuffered write, so that lines from concurrent processes do not interleave."""
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(run).encode() + b"\n")


def filter_runs(runs: list[Run], **expected_fields: Any) -> list[Run]:
    return [run for run in runs if all(run[key] == value for key, value in expected_fields.items())]
