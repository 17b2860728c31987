"""Read a file of calibration examples into memory, without writing a copy anywhere."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..calibration.records import UnnamedTextRecord, is_conversation, remove_null_fields

MAX_FILE_BYTES = 256 * 2**20
_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".parquet")
_DELIMITERS = ",;\t|"
_EXAMPLE_COLUMNS = {"text", "messages", "conversations", "prompt", "chosen", "instruction", "input_ids", "image"}
_KNOWN_COLUMNS = {
    *_EXAMPLE_COLUMNS,
    "completion",
    "response",
    "input",
    "output",
    "system",
    "history",
    "tools",
    "images",
}
_COLUMN_NAME = re.compile(r"([^\W\d][\w.-]*( [\w.-]+)?)?")
_JSON_WHITESPACE = re.compile(r"[ \t\n]*")
_HEADER_SEARCH_LINES = 20


def read_calibration(source: Any) -> Any:
    """Return the examples in a file as a list.

    Args:
        source: The path of a .json, .jsonl, .txt, .csv or .tsv file in UTF-8, or of a .parquet file, of at most
            `MAX_FILE_BYTES`. "self", and any value that is not a path, is returned unchanged.
    """
    if not isinstance(source, str | os.PathLike) or source == "self":
        return source
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"The calibration file '{source}' does not exist. Give a file's path, or \"self\".")
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise ValueError(f"The calibration file '{source}' cannot be read. Give one of {', '.join(_SUFFIXES)}.")
    _validate_size(path, path.stat().st_size)
    examples: list[Any]
    if suffix == ".parquet":
        examples = _read_parquet(path)
    elif suffix == ".txt":
        examples = [UnnamedTextRecord(text=line) for line in _read_text(path).split("\n") if line.strip()]
    elif suffix in (".csv", ".tsv"):
        examples = _read_table(path)
    else:
        examples = _read_json(path)
    if not examples:
        raise ValueError(f"The calibration file '{path}' has no examples. Give one with 64 to 512.")
    return examples


def _build_error(path: Path, line_number: int, problem: str) -> ValueError:
    return ValueError(f"The calibration file '{path}', line {line_number}: {problem}")


def _validate_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(
            f"The calibration file '{path}' holds {byte_count:,} bytes, above the limit of {MAX_FILE_BYTES:,}. "
            "Calibration uses at most 512 examples, so give a random subset."
        )


def _read_text(path: Path) -> str:
    """Decode the file, with every line ending converted to a line feed."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        problem = f"byte {error.object[error.start]:#04x} is not UTF-8. Save the file as UTF-8."
        raise _build_error(path, line_number, problem) from error
    if (offset := text.find("\0")) >= 0:
        raise _build_error(path, text.count("\n", 0, offset) + 1, "it has a NUL byte. Save the file as UTF-8 text.")
    return text


def _read_json(path: Path) -> list[Any]:
    """Read one JSON array of examples, or a sequence of JSON values, such as JSON Lines."""
    text, decoder, offset = _read_text(path), json.JSONDecoder(), 0
    values: list[Any] = []
    while (whitespace := _JSON_WHITESPACE.match(text, offset)) and (start := whitespace.end()) < len(text):
        try:
            value, offset = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            problem = f"invalid JSON at column {error.colno} ({error.msg}). Correct or remove it."
            raise _build_error(path, error.lineno, problem) from error
        if not isinstance(value, dict | list | str):
            problem = f"{text[start:offset]} is not an example. Give an object, a list of messages or a string."
            raise _build_error(path, text.count("\n", 0, start) + 1, problem)
        values.append(value)
    is_array = len(values) == 1 and isinstance(values[0], list) and not is_conversation(values[0])
    return values[0] if is_array else values


def _read_parquet(path: Path) -> list[Any]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise ImportError(f"The calibration file '{path}' needs pyarrow. Run `pip install pyarrow`.") from error
    examples, byte_count = [], 0
    try:
        with path.open("rb") as file:
            for batch in parquet.ParquetFile(file).iter_batches(batch_size=256):
                byte_count += batch.nbytes
                _validate_size(path, byte_count)
                examples += remove_null_fields(batch.to_pylist())
    except (ArrowException, OSError) as error:
        raise ValueError(f"The calibration file '{path}' is not valid Parquet ({error}). Export it again.") from error
    return examples


def _read_table(path: Path) -> list[dict[str, str]]:
    """Read delimited text with a header line. Every cell is a string."""
    lines = io.StringIO(_read_text(path)).readlines()
    if lines and lines[0].startswith("```"):
        raise _build_error(path, 1, "it opens a Markdown code block. Remove the lines that start with ```.")
    header_index, delimiter = _find_header(path, lines)
    previous_limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        rows = list(_parse_rows(path, lines, header_index, delimiter))
    finally:
        csv.field_size_limit(previous_limit)
    if not rows:
        return []
    columns = _parse_header(path, *rows[0])
    examples = []
    for line_number, cells in rows[1:]:
        if len(cells) > 1 and cells == rows[0][1]:  # the header again, as in concatenated files
            continue
        if len(columns) == 1 and len(cells) > 1 and not lines[line_number - 1].startswith('"'):
            cells = [lines[line_number - 1].removesuffix("\n")]  # the delimiters are part of the text
            if cells[0].count('"') % 2:
                raise _build_error(path, line_number, "it has an unclosed quote. Quote the whole text.")
        if len(cells) < len(columns) or any(cell.strip() for cell in cells[len(columns) :]):
            problem = (
                f"it has {len(cells)} cells, and the header has {len(columns)}. Quote texts that have {delimiter!r}."
            )
            raise _build_error(path, line_number, problem)
        if any(cell.strip() for cell in cells[len(columns) - 1 :][:1]) and not columns[-1]:
            raise _build_error(
                path, line_number, f"its last cell has no column name. Quote texts that have {delimiter!r}."
            )
        examples.append({column: cell for column, cell in zip(columns, cells, strict=False) if column})
    return examples


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Return the index of the header line, and its delimiter. Titles above a header of known columns are skipped."""
    header_index = 0
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        names = {name.strip().strip('"').lower() for name in re.split(f"[{_DELIMITERS}]", line)}
        if names & _EXAMPLE_COLUMNS and all(_COLUMN_NAME.fullmatch(name.partition(":")[0]) for name in names):
            # Directly below a one-word header, a single column name is a text.
            if len(names) > 1 or index != 1 or not lines[0].strip().strip('"').isidentifier():
                header_index = index
            break
    while header_index < len(lines) and re.fullmatch(rf"sep=.\s*|[\s{_DELIMITERS}]*", lines[header_index]):
        header_index += 1
    header = re.sub(r'"[^"]*"', "", "".join(lines[header_index : header_index + 1]))
    default_delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    return header_index, max(default_delimiter + _DELIMITERS, key=header.count)


def _parse_rows(path: Path, lines: list[str], start_index: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each row that is not blank."""
    # A space after each delimiter is padding only if the header has it too. A completion may start with a space.
    is_padded = any(f"{delimiter} " in header for header in lines[start_index : start_index + 1])
    reader = csv.reader(lines[start_index:], delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    line_number = start_index + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line_number, cells
            line_number = start_index + reader.line_num + 1
    except csv.Error as error:
        problem = f"invalid quoting ({error}). Put the cell in quotes, and double each quote within it."
        raise _build_error(path, line_number, problem) from error


def _parse_header(path: Path, line_number: int, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    names = [name.lower() if name.lower() in _KNOWN_COLUMNS else name for name in names]
    if not _EXAMPLE_COLUMNS.intersection(names) and not all(_COLUMN_NAME.fullmatch(name) for name in names):
        raise _build_error(path, line_number, f"{cells[0][:60]!r} is not a column name. Add a header, such as `text`.")
    if duplicates := sorted({name for name in names if name and names.count(name) > 1}):
        raise _build_error(path, line_number, f"the header repeats the columns {duplicates}. Rename or remove them.")
    return names
