"""The method interface, and the two baselines that require only PEFT: plain LoRA and labelled replay."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..samples import Samples, concatenate_samples, draw_samples
from ..tasks import Task

Settings = dict[str, Any]


class SearchAxis(NamedTuple):
    values: Sequence[Any]  # ordered, since the search moves between adjacent values
    initial_value: Any


def build_learning_rate_axis(initial_value: float) -> SearchAxis:
    return SearchAxis([initial_value * 2**power for power in range(-3, 4)], initial_value)


class LoraMethod:
    """Plain LoRA, and the base class of the other methods. Each run creates its own instance."""

    label: ClassVar[str] = "LoRA"
    old_data: ClassVar[str] = "none"  # or "inputs", or "labelled"
    is_baseline: ClassVar[bool] = True
    generative_tasks_only: ClassVar[bool] = False  # whether it runs only on tasks with `generates_samples`

    def __init__(self, task: Task, settings: Settings, seed: int) -> None:
        self.task = task
        self.settings = settings
        self.seed = seed
        self.generator = torch.Generator().manual_seed(seed + 1)

    @classmethod
    def get_search_axes(cls, task_class: type[Task]) -> dict[str, SearchAxis]:
        """Return the settings to tune, in the order in which they are searched."""
        return {"rate": build_learning_rate_axis(task_class.learning_rate)}

    def prepare_first_model(self, calibration_samples: Samples) -> Any:
        """Return the model to train on the second domain, given the calibration samples of the first."""
        return self.prepare_next_model(self.task.load_source_lora(), calibration_samples, self.task.domains[1])

    def prepare_next_model(self, model: Any, calibration_samples: Samples, domain: str) -> Any:
        """Return the model to train on `domain`, given the calibration samples of the domain before it."""
        return model

    def compute_extra_loss(self, model: Any, heads: nn.ModuleDict) -> Tensor | None:
        return None

    def measure_drift(self, model: Any) -> float | None:
        return None


class ReplayMethod(LoraMethod):
    """Each step also trains on `batch_size // 3` calibration samples, with their ground-truth labels."""

    label, old_data = "LoRA with labelled replay", "labelled"
    replay_samples: Samples | None = None

    def prepare_next_model(self, model: Any, calibration_samples: Samples, domain: str) -> Any:
        self.replay_samples = (
            calibration_samples
            if self.replay_samples is None
            else concatenate_samples([self.replay_samples, calibration_samples])
        )
        return model

    def compute_extra_loss(self, model: Any, heads: nn.ModuleDict) -> Tensor:
        samples = draw_samples(self.replay_samples, self.task.batch_size // 3, self.generator)
        return self.task.compute_outputs(model, heads, self.task.domains[0], samples).compute_losses().mean() / 3
