"""Time GOLA-B's training step against stock LoRA's, and the loader on JPEGs of LasHeR's size."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks.timing import measure_peak_megabytes, print_table, time_interleaved
from benchmarks.tracking import GPU_BATCH, LASHER_SIZE, parse_sizes
from examples.rgbt_tracker.annotations import list_sequence_directories, read_boxes
from examples.rgbt_tracker.config import Architecture, Recipe, Run
from examples.rgbt_tracker.data.synthetic import HEIGHT, WIDTH, generate
from examples.rgbt_tracker.network.adapters import create_lora, load_adapter, to_checkpoint
from examples.rgbt_tracker.network.backbone import describe_backbone
from examples.rgbt_tracker.network.checkpoints import Checkpoint
from examples.rgbt_tracker.network.devices import choose_device, choose_dtype
from examples.rgbt_tracker.training.loop import Trainer, create_accelerator
from examples.rgbt_tracker.training.sampling import Samples, load_sequences

GPU_STEPS = 150  # with loading: several times what the workers fetch ahead
GPU_WORKERS = min(max((os.cpu_count() or 1) - 2, 1), 14)


def create_random_backbone(directory: Path, depth: int, width: int) -> Architecture:
    """Write a DINOv2 with random weights, which does the same work as a trained one."""
    config = transformers.Dinov2Config(hidden_size=width, num_hidden_layers=depth, num_attention_heads=width // 64)
    transformers.Dinov2Model(config).save_pretrained(directory)
    return describe_backbone(str(directory))


def create_random_lora(architecture: Architecture, rank: int) -> Checkpoint:
    """Return a random LoRA. The timings do not depend on its values."""
    checkpoint = to_checkpoint(create_lora(architecture, rank))
    for name, tensor in checkpoint.tensors.items():
        if name.endswith("lora.B"):
            tensor.normal_(std=1e-3)
    return checkpoint


def write_dataset(root: Path) -> None:
    generate(root, "train", sequences=16, frames=6, stride=16)
    scale = (LASHER_SIZE[0] / WIDTH, LASHER_SIZE[1] / HEIGHT) * 2
    for directory in list_sequence_directories("lasher", root, "train"):
        np.savetxt(directory / "init.txt", read_boxes(directory / "init.txt") * scale, "%.2f", ",")
        for image in directory.glob("*/*.jpg"):
            cv2.imwrite(image, cv2.resize(cv2.imread(image), LASHER_SIZE))


def time_training_steps(start: Checkpoint, samples: Samples, root: Path, rounds: int) -> Iterator[list[str]]:
    device, recipe = choose_device(), Recipe()
    gpu = device.type == "cuda"
    size, steps, workers = (GPU_BATCH, GPU_STEPS, GPU_WORKERS) if gpu else (4, 2, 0)
    loader = DataLoader(samples, size, sampler=range(size * (steps + 1)), num_workers=workers, pin_memory=gpu)
    batch = next(iter(loader))

    run = Run(root, root, "base")
    accelerator = create_accelerator(run)

    def create_trainer(method: str, compiled: bool = False) -> Trainer:
        model = load_adapter(start, recipe, partition=method == "gola")
        return Trainer(model, replace(run, method=method, compile=compiled), recipe, accelerator)

    def format_row(name: str, seconds: float, baseline: float) -> list[str]:
        return [name, str(size), f"{seconds:.3f}", f"{size / seconds:.2f}", f"{seconds / baseline:.2f}"]

    def time_with_loading(each: Trainer) -> float:
        batches = iter(loader)
        each.step(0, next(batches))  # starts the workers
        return (
            time_interleaved({"all": lambda: [each.step(0, batch) for batch in batches]}, 1, 0, device)["all"] / steps
        )

    lora = create_trainer("lora")
    for compiled in (False, True) if gpu else (False,):  # the rows that need no compiler come first
        gola, name = create_trainer("gola", compiled), "GOLA, exact penalty" + ", `--compile`" * compiled
        steppers: dict = {"lora": partial(lora.step, 0, batch), "gola": partial(gola.step, 0, batch)}
        seconds = time_interleaved(steppers, rounds, 3, device)
        if not compiled:
            yield format_row("Stock LoRA, no penalty", seconds["lora"], seconds["lora"])
        memory = (
            f" (a step takes {measure_peak_megabytes(steppers['gola']) / 1e3:.1f} GB beyond the weights)" if gpu else ""
        )
        yield format_row(name + memory, seconds["gola"], seconds["lora"])
        yield format_row(f"{name}, with loading ({workers} workers)", time_with_loading(gola), seconds["lora"])


def measure_loader_rows(samples: Samples) -> Iterator[list[str]]:
    cv2.setNumThreads(1)
    index = count()
    cases = {
        "Decoding a sample's six JPEGs": lambda: [samples.sequences[next(index) % 16].frame(n) for n in range(3)],
        "The whole sample": lambda: samples[next(index)],
    }
    for name, seconds in time_interleaved(cases, 200, device=torch.device("cpu")).items():
        yield [name, f"{1000 * seconds:.1f}", f"{1 / seconds:.0f}"]


def main() -> None:
    device = choose_device()
    args = parse_sizes(__doc__, 15 if device.type == "cuda" else 5)
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as directory:
        write_dataset(root := Path(directory, "data"))
        start = create_random_lora(
            create_random_backbone(Path(directory, "dinov2"), args.depth, args.width), Recipe.rank
        )
        samples = Samples(load_sequences(root, 2), start.architecture, Recipe())
        precision = str(choose_dtype("auto", device)).removeprefix("torch.")
        print(f"Training {args.depth} blocks of width {args.width} in {precision} on {device}\n")
        header = ["Setting", "Batch", "Seconds a step", "Samples a second", "Time over LoRA's"]
        print_table(header, time_training_steps(start, samples, root, args.rounds))
        print_table(["Loader, one core", "ms a sample", "Samples a second"], measure_loader_rows(samples))


if __name__ == "__main__":
    main()
