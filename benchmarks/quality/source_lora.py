"""The source LoRA that every method continues. It is trained once per task and cached on disk."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from gola_peft.checkpoints.output_directory import create_output_directory

from .loop import train_on_domain
from .samples import Samples, draw_samples
from .tasks import TASKS, Task
from .tasks.task import HEAD_FILE

SOURCE_LEARNING_RATE = 1e-3


def load_task(name: str, data_directory: Path, work_directory: Path) -> Task:
    """Load a task's data, and train its source LoRA unless it is cached in `work_directory`."""
    task = TASKS[name](data_directory, work_directory / name)
    if not task.source_lora_directory.exists():
        train_source_lora(task)
    return task


def train_source_lora(task: Task) -> None:
    torch.manual_seed(0)
    model, first_domain = task.build_untrained_lora(), task.domains[0]
    heads = task.build_heads(model)
    train_on_domain(task, model, heads, first_domain, SOURCE_LEARNING_RATE, 0)
    with create_output_directory(task.source_lora_directory) as staging_directory:
        model.save_pretrained(staging_directory, save_embedding_layers=False)
        head_state = {key: value for key, value in heads.state_dict().items() if key.startswith(f"{first_domain}.")}
        (staging_directory / HEAD_FILE).parent.mkdir()
        torch.save(head_state, staging_directory / HEAD_FILE)


def build_initial_heads(task: Task, model: Any, seed: int) -> nn.ModuleDict:
    """Return the first domain's trained head, and new heads whose initialisation depends only on `seed`."""
    torch.manual_seed(seed)
    heads = task.build_heads(model)
    heads.load_state_dict(torch.load(task.source_lora_directory / HEAD_FILE, weights_only=True), strict=False)
    return heads


def draw_calibration_samples(task: Task, domain: str, seed: int) -> Samples:
    """Return the calibration samples of `domain`, which are the same for every method."""
    return draw_samples(
        task.splits[domain]["train"], task.calibration_sample_count, torch.Generator().manual_seed(seed + 100)
    )
