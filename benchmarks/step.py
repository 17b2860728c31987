"""Time a training step, including the penalty and the optimizer, against stock LoRA of the same rank."""

import argparse
import gc
import itertools
import tempfile
from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
import transformers
from peft import LoraConfig, get_peft_model

from gola_peft import from_lora

from .timing import DEVICE, print_table, time_interleaved

ATTENTION_IMPLEMENTATION = "eager" if DEVICE.type == "cpu" else "sdpa"  # whichever is faster in bf16


class Case(NamedTuple):
    model_name: str
    rank: int
    large_batch: bool
    autocast: bool
    dropout: float
    block_count: int = 12
    compiled: bool = False
    weight_format: str = "bfloat16"  # of the base model: "bfloat16", "float32" or "4-bit"
    variable_length: bool = False  # each step uses a new sequence length


def build_base(case: Case) -> Any:
    torch.manual_seed(0)
    config_options = {"num_hidden_layers": case.block_count, "attn_implementation": ATTENTION_IMPLEMENTATION}
    if case.model_name == "ViT-B":
        with DEVICE:
            model: Any = transformers.ViTModel(transformers.ViTConfig(**config_options), add_pooling_layer=False)
    else:
        sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "vocab_size": 1000}
        with DEVICE:
            model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, **config_options, use_cache=False))
    if case.weight_format != "4-bit":
        return model.to(DEVICE, getattr(torch, case.weight_format))
    quantization_config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
    )
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        model = model.from_pretrained(
            directory, dtype="bfloat16", device_map=DEVICE.type, quantization_config=quantization_config
        )
    model.name_or_path = model.config.name_or_path = ""  # the temporary directory no longer exists
    return model.train()


def build_batch(case: Case, sequence_length: int = 256) -> dict[str, torch.Tensor]:
    batch_size = 1
    if case.large_batch:
        batch_size = 4 if DEVICE.type == "cpu" else 32
    if case.model_name == "ViT-B":
        return {
            "pixel_values": torch.randn(
                batch_size, 3, 224, 224, device=DEVICE, dtype=getattr(torch, case.weight_format)
            )
        }
    return {"input_ids": torch.randint(1000, (batch_size, sequence_length), device=DEVICE)}


def build_models(case: Case) -> dict[str, Any]:
    config = LoraConfig(r=case.rank, target_modules="all-linear", lora_dropout=case.dropout, init_lora_weights=False)
    lora = get_peft_model(build_base(case), config)
    return {"lora": lora, "gola": get_peft_model(build_base(case), from_lora(lora))}


def make_training_step(model: Any, case: Case) -> tuple[Callable[[], None], int]:
    """Return a function that runs a step, and the bytes saved for the backward pass, excluding the weights."""
    lengths = [256 + (-1) ** index * index for index in range(100)] if case.variable_length else [256]
    batches = itertools.cycle([build_batch(case, length) for length in lengths])
    timed_model = torch.compile(model) if case.compiled else model
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.train().parameters() if parameter.requires_grad], 1e-5, fused=True
    )

    def compute_loss() -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=case.autocast):
            return timed_model(**next(batches))[0].float().square().mean()

    def run_step() -> None:
        compute_loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    saved_bytes_by_address = {}

    def record_saved_tensor(tensor: torch.Tensor) -> torch.Tensor:
        saved_bytes_by_address[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()  # returning `tensor` would create a reference cycle that leaks the graph

    # SDPA, the default, saves no attention scores for the backward pass.
    model.set_attn_implementation(ATTENTION_IMPLEMENTATION if case.compiled else "sdpa")
    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        _retained_loss = compute_loss()
    model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
    weight_addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return run_step, sum(
        byte_count for address, byte_count in saved_bytes_by_address.items() if address not in weight_addresses
    )


def measure_table_rows(cases: list[Case], round_count: int) -> Iterator[list[object]]:
    ratios = []
    for case in cases:
        torch.compiler.reset()
        gc.collect()
        steps_and_bytes = {name: make_training_step(model, case) for name, model in build_models(case).items()}
        seconds = time_interleaved(
            {name: run_step for name, (run_step, _) in steps_and_bytes.items()},
            round_count if case.large_batch else 2 * round_count,
        )
        saved_bytes = {name: byte_count for name, (_, byte_count) in steps_and_bytes.items()}
        ratios.append([measurements["gola"] / measurements["lora"] for measurements in (seconds, saved_bytes)])
        batch_size = len(next(iter(build_batch(case).values())))
        case_cells = [case.model_name, case.rank, batch_size, "yes" if case.autocast else "no"]
        yield [*case_cells, case.dropout, f"{1e3 * seconds['lora']:.0f}", *(f"{ratio:.2f}" for ratio in ratios[-1])]
    for name, summarize in (("Geometric mean", geometric_mean), ("Worst", max)):
        yield [f"**{name}**", *[""] * 5, *(f"**{summarize(column):.2f}**" for column in zip(*ratios, strict=True))]


def main(arguments: list[str] | None = None) -> None:
    eager_cases = [
        Case(*values)
        for values in itertools.product(("ViT-B", "Llama"), (16, 64), (False, True), (True, False), (0, 0.1))
    ]
    overhead_bound_cases = [case for case in eager_cases if not (case.large_batch or case.dropout)]
    balanced_cases = [  # each value of each setting occurs in half of these cases
        Case("ViT-B", 16, False, True, 0),
        Case("ViT-B", 16, True, True, 0.1),
        Case("ViT-B", 64, False, False, 0.1),
        Case("ViT-B", 64, True, False, 0),
        Case("Llama", 16, False, False, 0),
        Case("Llama", 16, True, False, 0.1),
        Case("Llama", 64, False, True, 0.1),
        Case("Llama", 64, True, True, 0),
    ]
    compiled_block_count = 2 if DEVICE.type == "cpu" else 12  # a CPU takes minutes to compile twelve blocks
    cases_by_mode = {
        "defaults": [case for case in eager_cases if case.rank == 16 and not case.dropout],
        "eager": eager_cases,
        "compiled": [case._replace(compiled=True, block_count=compiled_block_count) for case in balanced_cases],
        "4-bit": [case._replace(weight_format="4-bit") for case in balanced_cases if case.model_name == "Llama"],
        "shallow": [case._replace(block_count=2) for case in overhead_bound_cases],
        "ragged": [case._replace(variable_length=True) for case in overhead_bound_cases if case.model_name == "Llama"],
        "float32": [
            case._replace(weight_format="float32", block_count=3)
            for case in eager_cases
            if not (case.autocast or case.dropout)
        ],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=list(cases_by_mode), nargs="+", default=list(cases_by_mode))
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds; doubled for a batch size of 1")
    args = parser.parse_args(arguments)
    transformers.logging.disable_progress_bar()
    for mode in args.mode:
        header = [mode.capitalize(), "r", "Batch", "Autocast", "Dropout", "LoRA ms", "Time", "Memory"]
        print_table(header, measure_table_rows(cases_by_mode[mode], args.rounds))


if __name__ == "__main__":
    main()
