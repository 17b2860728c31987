"""Choose where and in what precision to compute, and prepare the process for it."""

import ctypes
import platform
from typing import Literal

import torch

from ..config import DEVICES, PRECISIONS


def choose_device(name: str = "auto") -> torch.device:
    if name not in DEVICES:
        raise ValueError(f"Unknown device {name!r}. Choose from {', '.join(DEVICES)}.")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch finds no CUDA GPU here. Use --device cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def has_cpu_instructions(instructions: Literal["avx512_bf16", "avx512_vnni"]) -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(instructions))
    older = {"avx512_bf16": "_is_avx512_bf16_supported", "avx512_vnni": "_is_vnni_supported"}  # torch 2.9 and 2.10
    return getattr(torch.cpu, older[instructions])()


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is float16 on a GPU, as in the paper, and bfloat16 on a CPU that has instructions for it."""
    if precision not in PRECISIONS:
        raise ValueError(f"Unknown precision {precision!r}. Choose from {', '.join(PRECISIONS)}.")
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if has_cpu_instructions("avx512_bf16") else torch.float32


def configure_allocator(device: torch.device) -> None:
    """Let glibc keep up to 128 MB that the process frees, which avoids page faults in every block.

    This changes the whole process, so only a command calls it.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 128 << 20)
        mallopt(mmap_threshold, 32 << 20)
