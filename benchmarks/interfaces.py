"""Time the public operations against their stock PEFT counterparts, on models of 3 and 30 blocks."""

import copy
import itertools
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from gola_peft import from_lora, repartition, to_lora
from gola_peft.cli import commands

from .timing import print_table, time_interleaved

BLOCK_COUNTS = (3, 30)
CPU = torch.device("cpu")


def build_operations(block_count: int, directory: Path) -> dict[str, tuple[Callable[[], object], Callable[[], object]]]:
    """Return (operation, baseline) by name. The blocks are those of a 135M-parameter Llama, at r = 16."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "vocab_size": 1000}
    base_model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=block_count, use_cache=False)
    )
    base_model.save_pretrained(directory / "base")
    input_ids = torch.randint(1000, (8, 128))
    output_directories = (str(directory / str(index)) for index in itertools.count())

    def load_base() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(directory / "base")

    lora_config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    lora: Any = get_peft_model(load_base(), copy.copy(lora_config))
    lora.save_pretrained(lora_directory := next(output_directories))
    gola_config = from_lora(lora_directory)
    gola: Any = get_peft_model(load_base(), gola_config)
    gola.save_pretrained(gola_directory := next(output_directories))
    merged_model = get_peft_model(load_base(), gola_config).merge_and_unload()
    calibrated_model = get_peft_model(load_base(), gola_config)
    repartition(calibrated_model, [{"input_ids": input_ids, "labels": input_ids.index_fill(1, torch.arange(64), -100)}])

    def generate_tokens(model: Any) -> None:
        model.generate(
            input_ids=input_ids[:1, :4], min_new_tokens=16, max_new_tokens=16, use_cache=True, pad_token_id=0
        )

    def load_lora() -> Any:
        return PeftModel.from_pretrained(load_base(), lora_directory)

    def run_forward(model: Any = base_model) -> None:
        with torch.no_grad():
            model(input_ids)

    return {
        "`from_lora` / loading the LoRA": (lambda: from_lora(lora_directory), load_lora),
        "`get_peft_model` / loading the LoRA": (lambda: get_peft_model(load_base(), gola_config), load_lora),
        "`repartition` / loading the LoRA": (lambda: repartition(gola), load_lora),
        "Generating 16 tokens, unmerged": (lambda: generate_tokens(gola), lambda: generate_tokens(lora)),
        "The same, calibrated": (lambda: generate_tokens(calibrated_model), lambda: generate_tokens(lora)),
        "Save": (
            lambda: gola.save_pretrained(next(output_directories)),
            lambda: lora.save_pretrained(next(output_directories)),
        ),
        "Load": (lambda: PeftModel.from_pretrained(load_base(), gola_directory), load_lora),
        "Merge and unmerge": (
            lambda: (gola.merge_adapter(), gola.unmerge_adapter()),
            lambda: (lora.merge_adapter(), lora.unmerge_adapter()),
        ),
        "Merged forward pass / the base's": (lambda: run_forward(merged_model), run_forward),
        "`convert` / loading the LoRA": (
            lambda: commands.run_convert(lora_directory, next(output_directories)),
            load_lora,
        ),
        "`export` / loading the LoRA": (lambda: to_lora(gola_directory, next(output_directories)), load_lora),
        "`inspect` / loading the LoRA": (lambda: commands.run_inspect(gola_directory), load_lora),
        "`merge` / the same in PEFT": (
            lambda: commands.run_merge(gola_directory, next(output_directories)),
            lambda: load_lora().merge_and_unload().save_pretrained(next(output_directories)),
        ),
    }


def time_startup() -> Iterator[tuple[str, str]]:
    command_lines = {
        "`import peft`": ["-c", "import peft"],
        "`import gola_peft`": ["-c", "import gola_peft"],
        "`gola-peft --help`": ["-m", "gola_peft_cli", "--help"],
    }
    for name, arguments in command_lines.items():
        seconds = []
        for _ in range(3):
            initial_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=environment)
            seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - initial_seconds)
        yield name, f"{min(seconds):.2f}"


def main() -> None:
    transformers.logging.disable_progress_bar()
    rows: dict[str, list[str]] = {}
    for block_count in BLOCK_COUNTS:
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(None):
            for name, (operation, baseline) in build_operations(block_count, Path(directory)).items():
                seconds = time_interleaved({"ours": operation, "baseline": baseline}, 3, device=CPU, warmup=0)
                cells = [f"{seconds['ours']:.2f}", f"{seconds['ours'] / seconds['baseline']:.1f}"]
                rows.setdefault(name, [name]).extend(cells)
    header = [f"{block_count} blocks: {metric}" for block_count in BLOCK_COUNTS for metric in ("seconds", "ratio")]
    print_table(["Operation / baseline, if not LoRA's own", *header], rows.values())
    print_table(["Start-up", "Seconds"], time_startup())


if __name__ == "__main__":
    main()
