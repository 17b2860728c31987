"""Measure kernel launch overhead: operation counts and time, on a model so narrow that arithmetic is negligible."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.hooks import attach_align_device_hook
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from gola_peft import from_lora

from .timing import print_table, time_interleaved

CPU = torch.device("cpu")
_NO_KERNEL_PREFIXES = ("empty", "new_empty", "_unsafe_view", "_record_function", "lift_fresh")


class KernelLaunchCounter(TorchDispatchMode):
    """Counts operations that launch a kernel. A foreach operation counts once if all its tensors are contiguous."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.startswith("_foreach"):
            tensor_lists = [
                argument for argument in args if isinstance(argument, list | tuple) and torch.is_tensor(argument[0])
            ]
            all_contiguous = all(tensor.is_contiguous() for tensors in tensor_lists for tensor in tensors)
            self.count += 1 if all_contiguous else len(tensor_lists[0])
        elif not (func.is_view or func.__name__.startswith(_NO_KERNEL_PREFIXES)):
            self.count += 1
        return func(*args, **kwargs or {})


def _build_base(dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 32}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=64)).to(dtype)


def build_models(dtype: torch.dtype) -> dict[str, Any]:
    lora = get_peft_model(_build_base(dtype), LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return {"LoRA": lora, "GOLA": get_peft_model(_build_base(dtype), from_lora(lora))}


def _make_training_step(model: Any, autocast: bool) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 1e-5, fused=True
    )
    input_ids = torch.randint(64, (1, 2))

    def run_step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(input_ids=input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.train()
    return run_step


def _make_generation_call(model: Any, batch_size: int = 1) -> Callable[[], None]:
    input_ids = torch.randint(1, 64, (batch_size, 1))
    return lambda: model.eval().generate(input_ids=input_ids, min_new_tokens=4, max_new_tokens=4, pad_token_id=0)


def _count_launches(program: Callable[[], None]) -> int:
    with KernelLaunchCounter() as counter:
        program()
    return counter.count


def measure_table_rows(round_count: int) -> Iterator[list[object]]:
    models = build_models(torch.bfloat16)
    for suffix in ("", ", `device_map` hooks"):
        if suffix:
            for model in models.values():
                attach_align_device_hook(model, execution_device=CPU)
        workloads = {
            "Step with autocast": lambda model: _make_training_step(model, True),
            "Step without": lambda model: _make_training_step(model, False),
            "Generating 4 tokens": _make_generation_call,
            "The same for 16 rows": lambda model: _make_generation_call(model, 16),
        }
        for workload_name, make_program in workloads.items():
            programs = {name: make_program(model) for name, model in models.items()}
            seconds = time_interleaved(programs, round_count, device=CPU)
            launch_counts = {name: _count_launches(program) for name, program in programs.items()}
            yield [
                workload_name + suffix,
                f"{launch_counts['LoRA']:,}",
                f"{launch_counts['GOLA'] / launch_counts['LoRA']:.2f}",
                f"{1e3 * seconds['LoRA']:.0f}",
                f"{seconds['GOLA'] / seconds['LoRA']:.2f}",
            ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    header = ["", "LoRA's operations", "GOLA's", "LoRA's ms", "GOLA's time"]
    print_table(header, measure_table_rows(parser.parse_args().rounds))
