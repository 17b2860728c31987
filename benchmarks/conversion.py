"""Compare conversion with a full SVD per layer, and measure how it scales up to the adapter of a 70B model."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import torch
from k_means_constrained import KMeansConstrained
from safetensors.torch import load_file

from gola_peft import from_lora
from gola_peft.cli import commands

from .adapters import LLAMA_8B_SHAPES, LLAMA_70B_SHAPES, write_lora
from .timing import print_table, time_interleaved


def partition_with_full_svd(lora_directory: Path) -> None:
    for key, lora_b in load_file(lora_directory / "adapter_model.safetensors").items():
        if "lora_B" in key:
            centred = lora_b.T - lora_b.T.mean(0)
            _, singular_values, directions = torch.linalg.svd(centred)
            order = (centred @ directions[:16].T * singular_values[:16]).norm(dim=1).argsort(descending=True)
            KMeansConstrained(8, size_min=6, size_max=6, random_state=0).fit(lora_b.T[order[16:]].numpy())


def measure_conversion(lora_directory: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of `gola-peft convert`, excluding its imports."""
    torch.set_num_threads(1)
    start_time = time.process_time()
    initial_peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with redirect_stdout(None):
        commands.run_convert(str(lora_directory), str(lora_directory / "gola"))
    return time.process_time() - start_time, (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak_kilobytes
    ) / 1e3


def measure_scaling() -> Iterator[tuple[object, ...]]:
    for block_count in (8, 80):
        # Each call runs in a new process, so that peak memory is measured independently.
        with (
            tempfile.TemporaryDirectory() as directory,
            multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool,
        ):
            pool.apply(write_lora, (Path(directory), LLAMA_70B_SHAPES, block_count, torch.bfloat16))
            adapter_megabytes = Path(directory, "adapter_model.safetensors").stat().st_size / 1e6
            seconds, peak_megabytes = pool.apply(measure_conversion, (Path(directory),))
        yield (
            block_count,
            f"{adapter_megabytes:.0f}",
            f"{seconds:.1f}",
            f"{peak_megabytes:.0f}",
            f"{peak_megabytes / adapter_megabytes:.1f}×",
        )


def main() -> None:
    print_table(["Blocks of a 70B model", "Adapter MB", "Seconds", "Peak MB", "Peak / adapter"], measure_scaling())
    with tempfile.TemporaryDirectory() as directory:
        write_lora(Path(directory), LLAMA_8B_SHAPES, 1, torch.float32)
        programs = {
            "Full SVD per layer": lambda: partition_with_full_svd(Path(directory)),
            "`from_lora`": lambda: from_lora(directory),
        }
        seconds = time_interleaved(programs, rounds=1, warmup=0, device=torch.device("cpu"))
    rows = [
        (name, f"{duration:.2f}", f"{seconds['Full SVD per layer'] / duration:.0f}×")
        for name, duration in seconds.items()
    ]
    print_table(["One block of an 8B model", "Seconds", "Speed-up"], rows)


if __name__ == "__main__":
    main()
