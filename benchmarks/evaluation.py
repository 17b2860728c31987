"""Time `evaluate` against the `rgbt` toolkit (pip install --no-deps rgbt==1.0.1) on LasHeR's test set."""

import argparse
from importlib.metadata import version
from pathlib import Path

import torch

from examples.rgbt_tracker.evaluate import evaluate

from .timing import print_table, time_interleaved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", required=True, type=Path, help="one tracker's <sequence>.txt files")
    parser.add_argument("--root", type=Path, help="LasHeR's annotations in the toolkit's layout (default: its copy)")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    try:
        import rgbt
    except ImportError as error:
        parser.error(f"{error}; install matplotlib, then run: pip install --no-deps rgbt==1.0.1")
    root = args.root or Path(rgbt.__file__).parent / "gt_file" / "LasHeR"

    def score_with_toolkit() -> list[float]:
        lasher = rgbt.LasHeR(str(root / "lasher_gt"), str(root / "lashertest.txt"))
        lasher("tracker", str(args.results))
        return [100 * metric("tracker")[0] for metric in (lasher.PR, lasher.NPR, lasher.SR)]

    def score_with_evaluate() -> list[float]:
        report = evaluate("lasher", root, args.results)
        return [report[key] for key in ("pr", "npr", "sr")]

    # Each run reads every file. Imports are left out, and only `evaluate` also scores the attributes.
    programs = {f"rgbt {version('rgbt')}": score_with_toolkit, "evaluate": score_with_evaluate}
    scores = {name: [f"{score:.2f}" for score in program()] for name, program in programs.items()}
    seconds = time_interleaved(programs, args.repeats, warmup=0, device=torch.device("cpu"))
    baseline = next(iter(seconds.values()))
    print_table(
        ["Program", "PR", "NPR", "SR", "Seconds", "Speed-up"],
        ([name, *scores[name], f"{value:.2f}", f"{baseline / value:.1f}×"] for name, value in seconds.items()),
    )


if __name__ == "__main__":
    main()
