"""Time the conversion of a LoRA on fused experts, and a training step against stock LoRA's."""

import tempfile
import time
from functools import partial
from statistics import median

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from gola_peft import from_lora

RANK = 16
LORA_OPTIONS = {"r": RANK, "target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def measure_cpu_seconds(program):
    """Return the CPU time of `program()`, which other processes affect less than wall time."""
    start_time = time.process_time()
    program()
    return time.process_time() - start_time


def time_conversion(block_count, expert_count=128, hidden_size=2048, intermediate_size=768):
    """Return the CPU seconds of `from_lora` on an adapter with the shapes of Qwen3-30B-A3B's experts."""
    with tempfile.TemporaryDirectory() as lora_directory:
        tensors = {}
        for name, (in_features, out_features) in {
            "experts.base_layer": (hidden_size, 2 * intermediate_size),
            "experts": (intermediate_size, hidden_size),
        }.items():
            for factor_name, shape in {
                "A": (expert_count * RANK, in_features),
                "B": (out_features, expert_count * RANK),
            }.items():
                factor = torch.randn(shape).bfloat16()
                for block_index in range(block_count):
                    tensors[f"base_model.model.model.layers.{block_index}.mlp.{name}.lora_{factor_name}.weight"] = (
                        factor.clone()
                    )
        save_file(tensors, f"{lora_directory}/adapter_model.safetensors")
        LoraConfig(**LORA_OPTIONS).save_pretrained(lora_directory)
        del tensors
        return measure_cpu_seconds(partial(from_lora, lora_directory))


def time_steps(expert_count, round_count=5):
    """Return the median step seconds of LoRA, GOLA and calibrated GOLA, interleaved, on 8 samples of 64 tokens."""

    def build_base():
        torch.manual_seed(0)
        sizes = {"vocab_size": 512, "hidden_size": 512, "moe_intermediate_size": 192, "num_hidden_layers": 1}
        return Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, num_attention_heads=8, num_experts=expert_count))

    def run_step(model, optimizer):
        model(input_ids=input_ids, labels=input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    input_ids = torch.randint(512, (8, 64))
    lora = get_peft_model(build_base(), LoraConfig(**LORA_OPTIONS, init_lora_weights=False))
    models = [lora]
    for calibration in (None, [{"input_ids": input_ids}]):
        models.append(get_peft_model(build_base(), from_lora(lora, calibration=calibration)))
    step_functions = [partial(run_step, model.train(), torch.optim.AdamW(model.parameters(), 1e-4)) for model in models]
    round_durations = [[measure_cpu_seconds(program) for program in step_functions] for _ in range(round_count + 1)]
    return [median(durations) for durations in zip(*round_durations[1:], strict=True)]


def main():
    torch.set_num_threads(1)
    print("| Blocks of 128 experts | from_lora |\n|---|---|")
    for block_count in (5, 48):
        print(f"| {block_count} | {time_conversion(block_count):.1f} s |")
    print("\n| Experts | LoRA | GOLA | Calibrated |\n|---|---|---|---|")
    for expert_count in (16, 160):
        print(
            f"| {expert_count} | {' | '.join(f'{1000 * duration:.0f} ms' for duration in time_steps(expert_count))} |"
        )


if __name__ == "__main__":
    main()
