"""Score directories of tracking results against a benchmark's annotations."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .annotations import (
    DATASETS,
    get_layout,
    list_sequence_directories,
    read_attributes,
    read_boxes,
    read_scored_truths,
)
from .scoring.metrics import PROTOCOLS, Scores, compute_sequence_curves


class Benchmark:
    """A test set's annotations, read once to score any number of trackers."""

    def __init__(
        self, dataset: str, root: str | Path, *, attributes: str | Path | None = None, inclusive_corners: bool = False
    ) -> None:
        self.dataset, self.inclusive = dataset, inclusive_corners
        self.title, self.protocol = get_layout(dataset).title, PROTOCOLS[dataset]
        self.stride = get_layout(dataset).stride
        self.truths = {
            directory.name: read_scored_truths(
                dataset, directory, rounded=self.protocol.lasher_rules, inclusive=inclusive_corners
            )
            for directory in list_sequence_directories(dataset, root)
        }
        flags = read_attributes(dataset, Path(root), list(self.truths), Path(attributes) if attributes else None)
        self.attributes = {name: chosen for name, chosen in flags.items() if chosen.any()}

    def score(self, results: str | Path, *, pad_short: bool = False, trim_long: bool = False) -> Scores:
        """Score one tracker on every annotated frame.

        `pad_short` repeats the last box of a file that ends early. `trim_long` drops boxes beyond the last frame.
        """
        curves, lengths, padding, trimming = [], [], [], []
        for path, truths in zip(
            _find_result_files(Path(results), list(self.truths)), self.truths.values(), strict=True
        ):
            frames = truths.shape[1]
            boxes = read_boxes(path, rounded=self.protocol.rounds_results, inclusive=self.inclusive)
            count = f"{path} has {len(boxes)} boxes for {frames} frames"
            last = boxes[-1:]
            if self.stride > 1 and len(boxes) != frames:  # otherwise it already holds the annotated frames alone
                count += f" annotated {self.stride} apart"
                boxes = boxes[:: self.stride]
            if len(boxes) < frames:
                if not pad_short:
                    raise ValueError(
                        f"{count}; track that sequence again, or repeat its last box to the end with --pad-short"
                    )
                padding.append(frames - len(boxes))
                boxes = np.concatenate([boxes, last.repeat(padding[-1], axis=0)])
            elif len(boxes) > frames:
                if not trim_long:
                    raise ValueError(
                        f"{count}, so they cannot be paired; check --dataset and the annotations, or, if only the "
                        "end of the sequence lacks them, drop the surplus with --trim-long"
                    )
                trimming.append(len(boxes) - frames)
            curves.append(compute_sequence_curves(self.protocol, boxes[:frames], truths))
            lengths.append(frames)
        for verb, kind, sizes in (("padded", "short", padding), ("trimmed", "long", trimming)):
            if sizes:
                print(f"{results}: {verb} {len(sizes)} {kind} file(s) by {sum(sizes)} frame(s) in all", file=sys.stderr)
        return Scores(self.protocol, curves, np.array(lengths))

    def report(self, scores: Scores) -> dict[str, Any]:
        by_attribute = {name: scores.subset(chosen).summary() for name, chosen in self.attributes.items()}
        return {"dataset": self.dataset, **scores.summary(), "attributes": by_attribute}


def evaluate(
    dataset: str, root: str | Path, results: str | Path, *, pad_short: bool = False, trim_long: bool = False
) -> dict[str, Any]:
    """One tracker's scores in percent (`pr`, `npr`, `sr` or `mpr`, `msr`), overall and under `attributes`."""
    benchmark = Benchmark(dataset, root)
    return benchmark.report(benchmark.score(results, pad_short=pad_short, trim_long=trim_long))


def _find_result_files(directory: Path, names: list[str]) -> list[Path]:
    """`<prefix><name>.txt` for each name, with the prefix that most of them have in `directory`."""
    if not directory.is_dir():
        raise FileNotFoundError(
            f"{directory} is not a directory; --results takes a directory with a .txt file per sequence"
        )
    stems, known = [path.stem for path in directory.glob("[!.]*.txt")], set(names)
    counts = Counter({"": len(known.intersection(stems))})
    # A sequence's own file is never a prefixed one: woman.txt is no result for "man".
    counts.update(s[:cut] for s in stems if s not in known for cut in range(1, len(s)) if s[cut:] in known)
    prefix = max(counts, key=counts.__getitem__)
    prefixes = sorted(candidate for candidate, count in counts.items() if count > len(names) / 2)
    if prefix and len(prefixes) > 1:
        raise ValueError(
            f"{directory} holds several trackers' results, with prefixes {prefixes}; give each its own directory"
        )
    paths = [directory / f"{prefix}{name}.txt" for name in names]
    if absent := [path.name for path in paths if not path.is_file()]:
        raise FileNotFoundError(
            f"{directory} lacks {len(absent)} of {len(names)} result files ({', '.join(absent[:5])}"
            f"{', ...' if len(absent) > 5 else ''}); track those sequences, or check --dataset and --results"
        )
    return paths


def _resolve_tracker_names(results: list[Path], names: list[str] | None) -> list[str]:
    if names is None:
        names = [path.resolve().name for path in results]
        if len(set(names)) < len(names):
            names = [str(path) for path in results]
    if len(names) != len(results) or len(set(names)) < len(names):
        raise ValueError(f"{len(results)} result directory(s) need as many different names, not {names}; use --names")
    return names


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _format_reports(benchmark: Benchmark, reports: dict[str, dict[str, Any]]) -> str:
    keys = [metric.key for metric in benchmark.protocol.metrics]
    labels, first = [key.upper() for key in keys], next(iter(reports.values()))
    overall = [[name, *(f"{report[key]:.2f}" for key in keys)] for name, report in reports.items()]
    parts = [
        f"{benchmark.title}: {first['sequences']} sequence(s), {first['frames']:,} frames",
        _format_table([["Tracker", *labels], *overall]),
    ]
    if benchmark.attributes:
        rows = [["Attribute", "Sequences", *reports]]
        for attribute, chosen in benchmark.attributes.items():
            cells = ("/".join(f"{r['attributes'][attribute][key]:4.1f}" for key in keys) for r in reports.values())
            rows.append([attribute, str(chosen.sum()), *cells])
        parts += [f"{'/'.join(labels)} by attribute", _format_table(rows)]
    elif directory := get_layout(benchmark.dataset).attribute_directory:
        parts.append(
            f"For scores by attribute, give the separately distributed {directory} directory with --attributes."
        )
    return "\n\n".join(parts)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dataset", required=True, type=str.lower, choices=list(DATASETS))
    add("--root", required=True, type=Path, metavar="DIR", help="the dataset's directory; only annotations are read")
    add(
        "--results", required=True, type=Path, nargs="+", action="extend", metavar="DIR", help="a directory per tracker"
    )
    add("--names", nargs="+", action="extend", metavar="NAME", help="a name per tracker (default: its directory's)")
    add("--attributes", type=Path, metavar="DIR", help="the AttriSeqsTxt or attr_txt directory, if not in --root")
    add("--plots", type=Path, metavar="DIR", help="write precision, success and attribute plots here")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--pad-short", action="store_true", help="repeat the last box of result files that end early")
    add("--trim-long", action="store_true", help="drop the boxes beyond the last annotated frame")
    add("--inclusive-corners", action="store_true", help="add 1 to widths and heights derived from corners")


def run(args: argparse.Namespace) -> None:
    names = _resolve_tracker_names(args.results, args.names)
    benchmark = Benchmark(args.dataset, args.root, attributes=args.attributes, inclusive_corners=args.inclusive_corners)
    trackers = {
        name: benchmark.score(directory, pad_short=args.pad_short, trim_long=args.trim_long)
        for name, directory in zip(names, args.results, strict=True)
    }
    reports = {name: benchmark.report(scores) for name, scores in trackers.items()}
    if args.json:
        print(json.dumps(reports[names[0]] if len(names) == 1 else {"trackers": reports}, indent=2))
    else:
        print(_format_reports(benchmark, reports))
    if args.plots:
        from .scoring.plots import write_plots

        write_plots(args.plots, benchmark.title, trackers, benchmark.attributes)
