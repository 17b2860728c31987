"""`continue_adapter` and `read_calibration`, from a LoRA and a file of examples to a merged model."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset, config
from transformers import Trainer

from gola_peft.tools import calibration_files, continue_adapter, read_calibration

from ..helpers import compute_outputs, compute_relative_error, train_model
from ..trainers import TOKEN_DATASET, build_training_arguments
from .job import STEP_COUNT, assert_trained_adapter, load_base, load_saved_adapter

TEXTS = ["w3 w4 w5", "w9 w8"]


def test_continue_adapter_trains_a_lora_and_then_its_gola_adapter(replay_records):
    model = continue_adapter(
        load_base(), "my-lora", calibration="old.jsonl", output_replay_buffer="old.safetensors", orth_weight=0.01
    )
    Trainer(model, build_training_arguments("run", max_steps=STEP_COUNT), train_dataset=TOKEN_DATASET).train()
    model.save_pretrained("second")
    assert_trained_adapter("second", replay_records)
    assert load_saved_adapter("second").peft_config["default"].orth_weight == 0.01

    with pytest.raises(RuntimeError, match="replay_buffer="):
        train_model(continue_adapter(load_base(), "second", calibration="new.jsonl"))
    continued_model = continue_adapter(
        load_base(), "second", calibration=Path("new.jsonl"), replay_buffer="old.safetensors"
    )
    assert continued_model.peft_config["default"].orth_weight == 0.01
    assert compute_relative_error(compute_outputs(continued_model), compute_outputs(model)) < 1e-5
    train_model(continued_model, 2, torch.optim.SGD(continued_model.parameters(), 1))
    assert len(replay_records) == STEP_COUNT + 2


@pytest.mark.parametrize("suffix", ["txt", "json", "jsonl", "csv", "tsv", "parquet"])
def test_each_file_format_is_read_without_writing_a_copy(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "cache")
    path, rows = tmp_path / f"old [1] #.{suffix}", [{"text": text} for text in TEXTS]
    if suffix == "parquet":
        with path.open("wb") as file:
            Dataset.from_list(rows).to_parquet(file)
    else:
        contents = {
            "txt": "\n".join(TEXTS),
            "json": json.dumps(rows, indent=1),
            "jsonl": "\n".join(map(json.dumps, rows)),
        }
        path.write_text(contents.get(suffix, "\n".join(["text", *TEXTS])))
    assert read_calibration(str(path)) == rows
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("name", "delimiter"), [("old.TXT", None), ("a.csv", ","), ("b.CSV", ";"), ("c.csv", "\t")])
def test_bom_crlf_and_spreadsheet_delimiters_are_accepted(name, delimiter, tmp_path):
    texts = [*TEXTS, "None", "007", "1.50", "a\u2028b"]
    lines = texts if delimiter is None else [f"text{delimiter}label", *(f"{text}{delimiter}1" for text in texts)]
    (tmp_path / name).write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    assert [row["text"] for row in read_calibration(tmp_path / name)] == texts


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\nfirst, with a comma\n"second, ""quoted"""\n', ["first, with a comma", 'second, "quoted"']),
        ('text,label\n"two\nlines",1\n,\nlast,2,\n', ["two\nlines", "last"]),
        ("Export of March\n\n Text ;label\nfirst, here;1\n", ["first, here"]),
        ("March export\ntext\nfirst\n", ["first"]),
        ("sep=;\ntext;label\nfirst;1\n", ["first"]),
        ("sentence\ntext\nsecond\n", ["text", "second"]),
        ("text\ntext\nsecond\n", ["text", "second"]),
        (f"text\n{'a' * 200_000}\n", ["a" * 200_000]),
    ],
    ids=[
        "commas",
        "line break",
        "title",
        "title of one column",
        "delimiter hint",
        "column name as text",
        "header as text",
        "long cell",
    ],
)
def test_csv_cells_keep_their_text(content, expected, tmp_path):
    (tmp_path / "old.csv").write_text(content)
    assert [next(iter(row.values())) for row in read_calibration(tmp_path / "old.csv")] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("old.txt", "tea\ncafé\n".encode("cp1252"), "line 2: byte 0xe9 is not UTF-8"),
        ("old.txt", "tea".encode("utf-16-le"), "line 1: it has a NUL byte"),
        ("old.jsonl", b'{"text": "a"}\n\n{"text": "b",}\n', "line 3: invalid JSON"),
        ("old.jsonl", b'{"text": "a"}\n7\n', "line 2: 7 is not an example"),
        ("old.jsonl", b"", "has no examples"),
        ("old.csv", b"text,label\na,1\nb, c,2\n", "line 3: it has 3 cells"),
        ("old.csv", b'text\na\n"b\nc\n', "line 3: invalid quoting"),
        ("old.csv", b"The first text has no header.\nSecond\n", "line 1: .* is not a column name"),
        ("old.csv", b"text,text\na,b\n", "line 1: the header repeats"),
        ("old.csv", b"```csv\ntext\na\n```\n", "line 1: it opens a Markdown"),
        ("old.parquet", b"text", "not valid Parquet"),
        ("old.docx", b"", r"one of \.json"),
    ],
)
def test_invalid_file_raises_with_its_name_and_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_calibration(tmp_path / name)


def test_file_above_the_size_limit_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration_files, "MAX_FILE_BYTES", 8)
    (tmp_path / "old.txt").write_text("123456789")
    with pytest.raises(ValueError, match="9 bytes, above the limit of 8"):
        read_calibration(tmp_path / "old.txt")


def test_missing_file_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        read_calibration(tmp_path / "old.jsonl")


def test_values_that_are_not_paths_are_returned_unchanged():
    assert [read_calibration(value) for value in ("self", None, TEXTS)] == ["self", None, TEXTS]
