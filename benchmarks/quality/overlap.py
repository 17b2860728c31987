"""Measure group overlap on a real task with no penalty, the default penalty and the paper's explicit loss term."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from peft import get_peft_model

import gola_peft
from gola_peft.checkpoints.adapter import read_adapter
from gola_peft.cli.report import summarize_adapter
from gola_peft.layers.weight import PartitionedLoraWeight

from ..timing import print_table
from .loop import evaluate_split, train_on_domain
from .source_lora import build_initial_heads, load_task
from .tasks import Task

STEP_COUNT, LEARNING_RATE = 100, 1.5e-3


def measure_overlaps(model: Any) -> list[str]:
    """Return the means of the paper's two terms over all pairs of groups, and the groups' mean absolute cosines."""
    terms_by_axis: list[list[float]] = [[], []]
    for factor in (module for module in model.modules() if isinstance(module, PartitionedLoraWeight)):
        groups = factor.redundant.detach().chunk(factor.groups, factor.axis)
        terms_by_axis[factor.axis] += [
            float((group.T @ other_group).abs().sum())
            for index, group in enumerate(groups)
            for other_group in groups[:index]
        ]
    summary_means = summarize_adapter(read_adapter(model), None)["mean"]
    return [
        f"{fmean(terms_by_axis[0]):.0f}",
        f"{fmean(terms_by_axis[1]):.3f}",
        f"{summary_means['overlap_a']:.3f}",
        f"{summary_means['overlap_b']:.3f}",
    ]


def measure_table_rows(task: Task) -> Iterator[list[str]]:
    variants = {
        "Before training": ({}, None),
        "No penalty": ({"orth_weight": 0}, None),
        "Default": ({}, None),
        "The paper's, through `orthogonal_loss`": ({}, lambda model, _: gola_peft.orthogonal_loss(model)),
    }
    for name, (gola_options, compute_extra_loss) in variants.items():
        model = get_peft_model(task.load_base_model(), gola_peft.from_lora(task.source_lora_directory, **gola_options))
        heads = build_initial_heads(task, model, 0)
        if name != "Before training":
            train_on_domain(task, model, heads, "new", LEARNING_RATE, 0, compute_extra_loss)
        yield [
            name,
            *measure_overlaps(model),
            *(f"{evaluate_split(task, model, heads, domain, 'validation').score:.1f}" for domain in task.domains),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("runs/quality"))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    task: Any = load_task("intents", args.data, args.work)
    task.step_count = STEP_COUNT
    print_table(
        ["Penalty", "A term", "B term", "Cosine in A", "Cosine in B", "Old task", "New task"], measure_table_rows(task)
    )


if __name__ == "__main__":
    main()
