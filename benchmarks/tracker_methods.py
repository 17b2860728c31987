"""Continue one visible-only LoRA on RGB-T sequences as LoRA, as the paper's GOLA and as calibrated GOLA.

Prints the mean IoU on the test split with one camera, with both, and with the visible one dark. Runs are resumed.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from examples.rgbt_tracker.annotations import list_sequence_directories
from examples.rgbt_tracker.config import PRESETS, Run
from examples.rgbt_tracker.export import load_network
from examples.rgbt_tracker.network.devices import choose_device, configure_allocator
from examples.rgbt_tracker.tracker import Tracker
from examples.rgbt_tracker.training.loop import train

from .timing import print_table
from .tracker_footage import CONDITIONS, score_sequence

METHODS = {"lora": "LoRA", "gola": "The paper's GOLA", "calibrated": "Calibrated GOLA"}
RECIPE_OVERRIDES = {  # as in the shipped tracker's training command
    "extra_fraction": 0.3,
    "scale_jitter": 0.2,
    "max_gap": 30,
    "thermal_jitter": 0.07,
    "one_camera": 0.35,
    "orth_weight": 1e-4,
}


def score_checkpoint(checkpoint: Path, directories: list[Path], start_count: int) -> list[float]:
    """Return the mean IoU over `directories` in each of `CONDITIONS`."""
    tracker = Tracker(load_network(checkpoint))
    scores = [score_sequence(tracker, None, start_count, directory) for directory in directories]
    return [float(np.mean([score[condition][0].mean() for score in scores])) for condition in CONDITIONS]


def format_cell(values: tuple[float, ...]) -> str:
    return f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--init", type=Path, required=True, help="a checkpoint from train --method visible")
    parser.add_argument("--root", type=Path, required=True, help="a dataset in LasHeR's layout, with both splits")
    parser.add_argument("--extra-root", type=Path, help="a second training set")
    parser.add_argument("--work", type=Path, default=Path("runs/methods"), help="the directory for the runs")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--starts", type=int, default=3, choices=range(1, 6), help="first boxes for each sequence")
    parser.add_argument("--sequences", default="*", help="a glob pattern for the test sequences to score")
    args = parser.parse_args()
    configure_allocator(choose_device())

    directories = [
        directory for directory in list_sequence_directories("lasher", args.root) if directory.match(args.sequences)
    ]
    recipe = replace(PRESETS["compact"].recipe, **RECIPE_OVERRIDES, steps=args.steps, batch_size=args.batch_size)
    scores = {"The visible-only LoRA": [score_checkpoint(args.init, directories, args.starts)]}
    for seed in range(args.seeds):
        for method, name in METHODS.items():
            run = Run(
                args.root, args.work / f"{method}-{seed}", "compact", method, args.init, extra_root=args.extra_root
            )
            checkpoint = train(run, replace(recipe, learning_rate=args.learning_rate, warmup=0.1, seed=seed))
            scores.setdefault(name, []).append(score_checkpoint(checkpoint, directories, args.starts))
    rows = ([name, *map(format_cell, zip(*runs, strict=True))] for name, runs in scores.items())
    print_table(["Mean IoU", *CONDITIONS], rows)


if __name__ == "__main__":
    main()
