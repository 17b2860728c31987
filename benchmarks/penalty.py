"""Time the orthogonality penalty and its gradient on one block of an 8B model, against the literal formula."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from peft import get_peft_model
from torch import nn

from gola_peft import from_lora, orthogonal_loss

from .adapters import LLAMA_8B_SHAPES, write_lora
from .timing import DEVICE, measure_peak_megabytes, print_table, time_interleaved


class NoOpOptimizer(torch.optim.Optimizer):
    """Updates no parameters, so that `step` runs only the hooks that apply the automatic penalty."""

    def step(self) -> None:  # type: ignore[override]
        pass


def build_programs(lora_directory: Path, **gola_options: int | None) -> dict[str, Callable[[], object]]:
    block = nn.ModuleDict({name: nn.utils.skip_init(nn.Linear, *shape) for name, shape in LLAMA_8B_SHAPES.items()})
    model = get_peft_model(nn.Sequential(block), from_lora(lora_directory, **gola_options)).to(DEVICE)  # type: ignore[arg-type]
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)

    def apply_literal_penalty() -> None:
        terms = []
        for name, parameter in parameters.items():
            first_group, second_group = random.sample(parameter.chunk(8, 0 if "lora_A" in name else 1), 2)
            terms.append((first_group.T @ second_group).abs().sum())
        (1.4e-3 * torch.stack(terms).mean()).backward()

    optimizer = NoOpOptimizer(parameters.values(), {})

    def apply_explicit_penalty() -> None:
        orthogonal_loss(model).backward()
        optimizer.step()

    return {"literal": apply_literal_penalty, "automatic": optimizer.step, "explicit": apply_explicit_penalty}


def main() -> None:
    with tempfile.TemporaryDirectory() as lora_directory:
        write_lora(Path(lora_directory), LLAMA_8B_SHAPES, 1, torch.float32)
        sampled_programs = build_programs(Path(lora_directory))
        exact_programs = build_programs(Path(lora_directory), orth_channels=None)
    programs = {
        "Literal formula": exact_programs["literal"],
        "Exact": exact_programs["automatic"],
        "Exact, through `orthogonal_loss`": exact_programs["explicit"],
        "Default (sampled)": sampled_programs["automatic"],
        "Default, through `orthogonal_loss`": sampled_programs["explicit"],
    }
    seconds = time_interleaved(programs, rounds=5)
    rows = [
        (
            name,
            f"{1e3 * duration:.1f}",
            f"{seconds['Literal formula'] / duration:.1f}×",
            f"{measure_peak_megabytes(programs[name]):.0f}",
        )
        for name, duration in seconds.items()
    ]
    print_table(["Penalty", "ms", "Speed-up", "Extra MB"], rows)


if __name__ == "__main__":
    main()
