"""Measure the time and memory of programs, and print Markdown tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from itertools import accumulate

import torch

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def describe_environment() -> str:
    """Return the device name and the versions of torch, transformers and PEFT."""
    if DEVICE.type == "cuda":
        device_name = torch.cuda.get_device_name()
    elif DEVICE.type == "cpu":
        device_name = getattr(torch.cpu, "get_capabilities", dict)().get(
            "cpu_name", "CPU"
        )  # absent in torch 2.9 and 2.10
    else:
        device_name = DEVICE.type
    return ", ".join([device_name, *(f"{library} {version(library)}" for library in ("torch", "transformers", "peft"))])


def _read_clock(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def time_interleaved(
    programs: dict[str, Callable[[], object]], rounds: int, warmup: int = 1, device: torch.device = DEVICE
) -> dict[str, float]:
    """Time `programs` in interleaved rounds on one thread, and return the median seconds of each.

    Args:
        programs: The functions to time, by name.
        rounds: Number of timed calls of each program.
        warmup: Number of initial calls of each program that are excluded.
        device: Selects the clock: process time on a CPU, synchronised wall time on an accelerator.
    """
    torch.set_num_threads(1)
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(warmup + rounds):
        for name, program in programs.items():
            start_time = _read_clock(device)
            program()
            seconds[name].append(_read_clock(device) - start_time)
    return {name: statistics.median(durations[warmup:]) for name, durations in seconds.items()}


def measure_peak_megabytes(program: Callable[[], object]) -> float:
    """Return the peak tensor memory of `program()` in megabytes, above what was allocated before the call."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        program()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 1e6
    with torch.profiler.profile(profile_memory=True) as profile:
        program()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 1e6


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
