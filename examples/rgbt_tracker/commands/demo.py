"""The method at small scale: generate footage, train on visible frames, continue with GOLA, track and score."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..annotations import DATASETS, list_sequence_directories, read_boxes, read_truth
from ..config import PRESETS, Run
from ..data.files import write_atomically
from ..data.synthetic import CONDITIONS, generate
from ..evaluate import evaluate
from ..export import load_network, merge
from ..frames import Recording
from ..tracker import Tracker
from ..training.loop import train
from .recordings import draw_box, track_dataset

TRAINING_SEQUENCES, TEST_SEQUENCES, TEST_FRAMES = 1000, 32, 60
STEPS = {"visible": 600, "gola": 1400}
COLOURS = {"truth": (255, 255, 255), "visible": (255, 70, 70), "gola": (0, 255, 0)}


def run_demo(
    output: Path, backbone: str | None = None, scale: float = 1.0, device: str = "auto", precision: str = "auto"
) -> dict[str, Any]:
    """Run every stage that `output` lacks, and return both trackers' scores."""
    if not 0 < scale <= 1000:
        raise ValueError(f"--scale must be above 0 and at most 1000, not {scale}.")
    data = output / "data"
    if not data.exists():
        partial = output / ".partial-data"
        shutil.rmtree(partial, ignore_errors=True)
        generate(partial, "train", max(round(TRAINING_SEQUENCES * scale), 1), frames=6, stride=16)
        generate(partial, "test", max(round(TEST_SEQUENCES * min(scale, 1)), len(CONDITIONS)), TEST_FRAMES)
        partial.rename(data)

    scores, checkpoint = {}, None
    for method, steps in STEPS.items():
        run = Run(data, output / method, "small", method, checkpoint, backbone, device, precision)
        checkpoint = train(run, replace(PRESETS["small"].recipe, steps=max(round(steps * scale), 1), batch_size=8))
        merge(checkpoint, merged := run.output / "merged.safetensors")
        track_dataset(Tracker(load_network(merged), device, precision), "lasher", data, run.output / "results", 4)
        scores[method] = evaluate("lasher", data, run.output / "results")

    with write_atomically(output / "scores.json") as path:
        path.write_text(json.dumps(scores, indent=2))
    with write_atomically(output / "demo.png") as path:
        _plot_examples(output).savefig(path, dpi=100)
    print(f"\n{'SR on held-out sequences':<26}{'visible LoRA':>14}{'RGB-T GOLA':>14}")
    print(f"{'all':<26}" + "".join(f"{score['sr']:14.1f}" for score in scores.values()))
    for attribute, name in CONDITIONS.items():
        print(f"{name:<26}" + "".join(f"{score['attributes'][attribute]['sr']:14.1f}" for score in scores.values()))
    print(f"\nSee {output / 'demo.png'}. The tracker is {merged}.")
    return scores


def _plot_examples(output: Path) -> Figure:
    """The first held-out sequence of each condition at three moments, visible beside thermal."""
    figure = Figure(figsize=(13, 7), layout="constrained")
    figure.suptitle("White: truth.   Red: visible-only LoRA.   Green: GOLA on visible and thermal frames.")
    rows = figure.subplots(len(CONDITIONS), 3, subplot_kw={"xticks": [], "yticks": []})
    for axes, name, directory in zip(
        rows, CONDITIONS.values(), list_sequence_directories("lasher", output / "data"), strict=False
    ):
        frames = list(Recording(*(directory / modality for modality in DATASETS["lasher"].frame_directories)))
        tracks = {"truth": read_truth("lasher", directory)}
        tracks |= {method: read_boxes(output / method / "results" / f"{directory.name}.txt") for method in STEPS}
        axes[0].set_ylabel(name)
        for axis, index in zip(axes, np.linspace(0, len(frames) - 1, 4).astype(int)[1:], strict=True):
            frame = frames[index]
            for source, boxes in tracks.items():
                frame = draw_box(frame, boxes[index], COLOURS[source])
            axis.imshow(np.hstack(list(frame)))
            if axis in rows[-1]:
                axis.set_xlabel(f"frame {index + 1}")
    return figure
