"""The two corpora of questions, as (text, intent) pairs in one fixed shuffled order."""

import csv
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Corpus = dict[str, list[Any]]


def shuffle_with_fixed_seed(items: Iterable[Any]) -> list[Any]:
    items = list(items)
    random.Random(0).shuffle(items)
    return items


def load_banking77(data_directory: Path) -> Corpus:
    train_data, test_data = (
        shuffle_with_fixed_seed(
            list(csv.reader((data_directory / "banking77" / name).read_text("utf-8").splitlines(True)))[1:]
        )
        for name in ("train.csv", "test.csv")
    )
    return {"train": train_data[1500:], "validation": train_data[:1500], "test": test_data}


def load_clinc150(data_directory: Path) -> Corpus:
    corpus = json.loads((data_directory / "clinc150" / "data_full.json").read_bytes())
    return {
        split: shuffle_with_fixed_seed(corpus[key])
        for split, key in (("train", "train"), ("validation", "val"), ("test", "test"))
    }


def list_intents(corpus: Corpus) -> list[str]:
    return shuffle_with_fixed_seed(sorted({intent for _, intent in corpus["train"]}))
