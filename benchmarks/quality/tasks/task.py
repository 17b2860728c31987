"""The task interface: data, model, forward pass and scoring."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from torch.nn import functional as F

from ..samples import IGNORE_INDEX, Samples, drop_labels, split_batches

LOAD_OPTIONS = {"dtype": torch.float32}  # bf16 is eight times slower on a CPU without instructions for it
HEAD_FILE = "outside/head.pt"  # the first domain's head, relative to the source LoRA's directory


class HiddenStates(NamedTuple):
    block_states: tuple[Tensor, ...]  # each (batch_size, sequence_length, hidden_size)
    mask: Tensor | None  # (batch_size, sequence_length); None selects all positions


class TaskOutputs(NamedTuple):
    logits: Tensor  # (batch_size, sequence_length, class_count); sequence_length is 1 for a classifier
    labels: Tensor  # (batch_size, sequence_length)
    hidden_states: tuple[HiddenStates, ...]  # one per stack of blocks; empty unless `output_hidden_states` is set

    def compute_losses(self) -> Tensor:
        loss_mask = self.labels != IGNORE_INDEX
        return F.cross_entropy(self.logits[loss_mask].float(), self.labels[loss_mask], reduction="none")


def build_classifier_outputs(logits: Tensor, output: Any, samples: Samples) -> TaskOutputs:
    hidden_states: tuple[HiddenStates, ...] = ()
    if output.hidden_states:
        hidden_states = (HiddenStates(output.hidden_states[1:], samples.get("attention_mask")),)
    return TaskOutputs(logits[:, None], samples["labels"][:, None], hidden_states)


class Task(ABC):
    """A LoRA is trained on the first domain, and then continued on each of the others in turn.

    `splits[domain][split]` holds a domain's samples for "train", "validation" or "test".
    """

    title: ClassVar[str]
    checkpoint: ClassVar[str]
    domains: ClassVar[tuple[str, ...]] = ("old", "new")
    unit: ClassVar[str] = "points"
    forgetting_resolution: ClassVar[float]  # the smallest forgetting that the test set can measure
    rank: ClassVar[int] = 16
    adapter_options: ClassVar[dict[str, Any]] = {}
    batch_size: ClassVar[int]
    source_step_count: ClassVar[int]
    step_count: ClassVar[int]
    calibration_sample_count: ClassVar[int]
    learning_rate: ClassVar[float]  # initial value of the search
    gola_learning_rate: ClassVar[float | None] = None  # overrides `learning_rate` for calibrated GOLA
    head_learning_rate: ClassVar[float] = 1e-2  # for heads outside the adapter; the same for every method
    generates_samples: ClassVar[bool] = False  # whether the model can generate samples, for runs with no old data
    held_out: ClassVar[bool] = False  # whether the task was excluded from tuning the library's defaults

    splits: dict[str, dict[str, Samples]]

    def __init__(self, data_directory: Path, source_lora_directory: Path) -> None:
        self.source_lora_directory = source_lora_directory
        self.splits = self.load_splits(data_directory)

    @abstractmethod
    def load_splits(self, data_directory: Path) -> dict[str, dict[str, Samples]]: ...

    @abstractmethod
    def load_base_model(self) -> Any:
        """Return the pretrained model, as it is given to a method that continues the LoRA."""

    @abstractmethod
    def compute_outputs(
        self, model: Any, heads: nn.ModuleDict, domain: str, samples: Samples, output_hidden_states: bool = False
    ) -> TaskOutputs: ...

    def compute_scores(self, outputs: TaskOutputs) -> Tensor:
        """Return a score per sample or token; higher is better. The default is 100 for an exact match, else 0."""
        is_correct = (outputs.logits.argmax(-1) == outputs.labels) | (outputs.labels == IGNORE_INDEX)
        return 100.0 * is_correct.all(1)

    def get_token_masks(self, samples: Samples) -> list[Tensor]:
        """Return a boolean mask of the non-padding positions for each padded input sequence of the model."""
        return [samples["attention_mask"].bool()] if "attention_mask" in samples else []

    def build_heads(self, model: Any) -> nn.ModuleDict:
        """Return the heads outside the adapter, keyed by the domain that trains them."""
        return nn.ModuleDict()

    def add_new_lora(self, base_model: Any) -> Any:
        lora_options = {"r": self.rank, "lora_alpha": self.rank, "target_modules": "all-linear"}
        return get_peft_model(base_model, LoraConfig(**lora_options, **self.adapter_options))

    def build_untrained_lora(self) -> Any:
        return self.add_new_lora(self.load_base_model())

    def load_source_lora(self) -> Any:
        return PeftModel.from_pretrained(self.load_base_model(), self.source_lora_directory, is_trainable=True)

    def build_calibration_arguments(self, samples: Samples | None) -> dict[str, Any]:
        """Return `from_lora`'s calibration arguments: `samples` without labels, or "self" if `samples` is None."""
        return {
            "calibration": "self" if samples is None else [drop_labels(batch) for batch in split_batches(samples, 32)]
        }

    def build_distillation_samples(self, model: Any, samples: Samples) -> Samples:
        """Return the samples for distillation. Labels that are also model inputs are replaced by generated ones."""
        return samples

    def generate_samples(self, model: Any) -> Samples:
        """Return samples generated by `model`, for distillation with no old data."""
        raise NotImplementedError(f"{self.title} has no generative model.")
