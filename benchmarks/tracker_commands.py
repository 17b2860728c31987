"""Time each of the tracker's commands, and take its peak memory, on a small input, a usual one and ten times that."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from fractions import Fraction
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import transformers

from examples.rgbt_tracker.config import PRESETS
from examples.rgbt_tracker.data.synthetic import render_scene
from examples.rgbt_tracker.data.video_writer import write_video
from examples.rgbt_tracker.export import merge
from examples.rgbt_tracker.network.adapters import load_adapter, to_checkpoint

from .timing import print_table
from .tracker_training import create_random_backbone, create_random_lora
from .tracking import LASHER_SIZE

BOX = "300,200,40,80"
# A child inherits its parent's peak memory, so a small intermediate process starts the command.
RESOURCE_USAGE_SCRIPT = """import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "examples.rgbt_tracker", *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
print(*resource.getrusage(resource.RUSAGE_CHILDREN)[:3])"""


def write_model(directory: Path, depth: int, width: int) -> Path:
    """A GOLA tracker on a random DINOv2."""
    architecture = replace(create_random_backbone(directory / "dinov2", depth, width), search_size=112)
    recipe = PRESETS["small"].recipe
    model = load_adapter(create_random_lora(architecture, recipe.rank), recipe, partition=True)
    to_checkpoint(model).save(path := directory / "tracker.safetensors")
    return path


def write_tiny_model(directory: Path) -> Path:
    """A merged tracker so small that the rest of a command's work shows."""
    merge(write_model(directory, 1, 64), path := directory / "merged.safetensors")
    return path


def write_sequence(directory: Path, frames: int) -> Path:
    """A still scene of LasHeR's size, whose images are links to one."""
    images, _ = next(render_scene(np.random.default_rng(0), "SA", range(1)))
    for name, image in zip(("visible", "infrared"), images, strict=True):
        (directory / name).mkdir(parents=True)
        cv2.imwrite(directory / f"{name}.jpg", cv2.resize(image, LASHER_SIZE))
        for number in range(frames):
            (directory / name / f"{number:06d}.jpg").hardlink_to(directory / f"{name}.jpg")
    (directory / "init.txt").write_text(f"{BOX}\n" * frames)
    return directory


def write_dataset(root: Path, split: str, sequences: int, frames: int) -> list[str]:
    """Sequences that are links to one. Returns their names."""
    sequence, names = write_sequence(root / "sequence", frames), [f"s{index}" for index in range(sequences)]
    (root / split).mkdir()
    for name in names:
        (root / split / name).symlink_to(sequence)
    return names


def prepare_generate(directory: Path, sequences: int) -> list:
    return ["generate", "--split=test", f"--sequences={sequences}", "--frames=60", "--output", directory]


def prepare_train(directory: Path, sequences: int) -> list:
    write_dataset(directory, "trainingset", sequences, 525)
    options = ["--preset=small", "--steps=1", "--init", write_model(directory, 1, 64)]
    return ["train", *options, "--root", directory, "--output", directory / "run"]


def prepare_track(directory: Path, visible: Path, thermal: Path) -> list:
    footage = ["--visible", visible, "--thermal", thermal, "--box", BOX]
    return ["track", "--checkpoint", write_tiny_model(directory), *footage, "--output", directory / "boxes.txt"]


def prepare_track_directories(directory: Path, frames: int) -> list:
    return prepare_track(directory, write_sequence(directory, frames) / "visible", directory / "infrared")


def prepare_track_videos(directory: Path, frames: int) -> list:
    image = cv2.imread(write_sequence(directory, 0) / "visible.jpg")
    write_video(video := directory / "in.mp4", [image] * frames, Fraction(25))
    return [*prepare_track(directory, video, video), "--video", directory / "out.mp4"]


def prepare_track_dataset(directory: Path, sequences: int) -> list:
    write_dataset(directory, "testingset", sequences, 3)
    dataset = ["--dataset=lasher", "--root", directory, "--batch-size=8"]
    return ["track", "--checkpoint", write_tiny_model(directory), *dataset, "--output", directory / "results"]


def prepare_evaluate(directory: Path, sequences: int) -> list:
    (directory / "results").mkdir()
    for name in write_dataset(directory, "testingset", sequences, 900):
        (directory / "results" / f"{name}.txt").symlink_to(directory / "sequence" / "init.txt")
    return ["evaluate", "--dataset=lasher", "--root", directory, "--results", directory / "results"]


def prepare_conversion(command: str, directory: Path, blocks: int) -> list:
    return [command, "--checkpoint", write_model(directory, blocks, 384), "--output", directory / "converted"]


# Each prepares an input of a given size and returns the command line. Usual sizes are LasHeR's or the demo's.
CASES: dict[str, tuple[Callable[[Path, int], list], int, str]] = {
    "`generate`": (prepare_generate, 32, "sequences of 60 frames"),
    "`train`, one step": (prepare_train, 979, "sequences of 525 frames"),
    "`track`, directories": (prepare_track_directories, 900, "frames"),
    "`track --video`, videos": (prepare_track_videos, 900, "frames"),
    "`track --dataset`": (prepare_track_dataset, 245, "sequences of 3 frames"),
    "`evaluate`": (prepare_evaluate, 245, "sequences of 900 frames"),
    "`merge`": (partial(prepare_conversion, "merge"), 6, "blocks of width 384"),
    "`export`": (partial(prepare_conversion, "export"), 6, "blocks of width 384"),
}


def measure_command(prepare: Callable[[Path, int], list], size: int) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of one command, imports included."""
    with TemporaryDirectory() as directory, redirect_stderr(StringIO()):
        command = [sys.executable, "-c", RESOURCE_USAGE_SCRIPT, *prepare(Path(directory), size)]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if result.returncode:
        sys.exit(result.stderr)
    user, system, peak = map(float, result.stdout.split())
    return user + system, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def format_row(name: str) -> list[str]:
    prepare, usual, unit = CASES[name]
    costs = [measure_command(prepare, size) for size in (1, usual, 10 * usual)]
    cells = [f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in costs]
    return [name, f"{usual} {unit}", *cells, *(f"{ratio:.1f}×" for ratio in np.divide(costs[2], costs[1]))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="time only the commands with this in their name")
    only = parser.parse_args().only
    transformers.logging.disable_progress_bar()
    header = ["Command", "Usual size", "Size 1", "Usual", "Ten times", "Time grows", "Memory grows"]
    print_table(header, (format_row(name) for name in CASES if only in name))


if __name__ == "__main__":
    main()
