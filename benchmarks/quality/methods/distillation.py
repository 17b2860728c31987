"""The main baseline: LoRA with self-distillation from the source adapter on a few unlabelled samples per step."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..samples import IGNORE_INDEX, Samples, concatenate_samples, count_samples, select_samples, split_batches
from ..source_lora import build_initial_heads, draw_calibration_samples
from ..tasks import Task
from ..tasks.task import TaskOutputs
from .method import LoraMethod, SearchAxis, build_learning_rate_axis

HIDDEN_STATE_LOSS_WEIGHT = 10.0


class CapturedOutput(NamedTuple):
    """A model's outputs at the unmasked positions, concatenated over samples."""

    logits: Tensor  # (position_count, class_count)
    hidden_states: list[Tensor]  # per stack of blocks: (position_count, block_count, hidden_size)


class ReplayBuffer(NamedTuple):
    """The samples to replay, with the frozen teacher's outputs, which are computed once."""

    samples: Samples
    teacher_outputs: list[CapturedOutput]  # one per sample


def _capture_output(outputs: TaskOutputs, sample_slice: slice = slice(None)) -> CapturedOutput:
    hidden_states = []
    for block_states, mask in outputs.hidden_states:
        stacked_states = torch.stack([block_state[sample_slice] for block_state in block_states], 2)
        hidden_states.append(
            stacked_states.flatten(0, 1) if mask is None else stacked_states[mask[sample_slice].bool()]
        )
    return CapturedOutput(outputs.logits[sample_slice][outputs.labels[sample_slice] != IGNORE_INDEX], hidden_states)


def compute_distillation_loss(student: CapturedOutput, teacher: CapturedOutput) -> Tensor:
    """Return KL(teacher ‖ student) plus the weighted mean squared distance between L2-normalised hidden states."""
    student_log_probs = student.logits.float().log_softmax(-1)
    teacher_log_probs = teacher.logits.float().log_softmax(-1)
    loss = F.kl_div(student_log_probs, teacher_log_probs, reduction="batchmean", log_target=True)
    # The student has no hidden states when the "target" setting is "outputs".
    for student_states, teacher_states in zip(student.hidden_states, teacher.hidden_states, strict=False):
        difference = F.normalize(student_states.float(), dim=-1) - F.normalize(teacher_states.float(), dim=-1)
        loss = loss + HIDDEN_STATE_LOSS_WEIGHT / len(student.hidden_states) * difference.square().sum(-1).mean()
    return loss


@torch.no_grad()
def _build_replay_buffer(task: Task, teacher: Any, calibration_samples: Samples | None, seed: int) -> ReplayBuffer:
    heads = build_initial_heads(task, teacher.eval(), seed)
    teacher_outputs = []
    if calibration_samples is None:
        samples = task.generate_samples(teacher)
    else:
        samples = task.build_distillation_samples(teacher, calibration_samples)
    for batch in split_batches(samples, 16):
        outputs = task.compute_outputs(teacher, heads, task.domains[0], batch, output_hidden_states=True)
        teacher_outputs += [_capture_output(outputs, slice(index, index + 1)) for index in range(count_samples(batch))]
    return ReplayBuffer(samples, teacher_outputs)


@functools.lru_cache(1)
def _build_first_replay_buffer(task: Task, has_old_data: bool, seed: int) -> ReplayBuffer:
    """Build the first domain's buffer. Cached, since it does not depend on the settings being searched."""
    calibration_samples = draw_calibration_samples(task, task.domains[0], seed) if has_old_data else None
    return _build_replay_buffer(task, task.load_source_lora(), calibration_samples, seed)


class DistillationMethod(LoraMethod):
    """Each step replays `max(1, batch_size // 8)` samples, cycling through random permutations of the buffer."""

    label, old_data = "LoRA with distillation", "inputs"

    @classmethod
    def get_search_axes(cls, task_class: type[Task]) -> dict[str, SearchAxis]:
        return {
            "weight": SearchAxis((0.03, 0.1, 0.3, 1, 3, 10, 30, 100), 1),
            "rate": build_learning_rate_axis(task_class.learning_rate),
            "target": SearchAxis(("outputs", "outputs and states"), "outputs and states"),
            "clipping": SearchAxis(("together", "apart"), "together"),
        }

    def prepare_first_model(self, calibration_samples: Samples) -> Any:
        self.replay_buffer = _build_first_replay_buffer(self.task, self.old_data != "none", self.seed)
        self.pending_indices: list[int] = []
        return self.task.load_source_lora()

    def prepare_next_model(self, model: Any, calibration_samples: Samples, domain: str) -> Any:
        new_buffer = _build_replay_buffer(self.task, model, calibration_samples, self.seed)
        self.replay_buffer = ReplayBuffer(
            concatenate_samples([self.replay_buffer.samples, new_buffer.samples]),
            self.replay_buffer.teacher_outputs + new_buffer.teacher_outputs,
        )
        self.pending_indices = []
        return model

    def compute_extra_loss(self, model: Any, heads: nn.ModuleDict) -> Tensor:
        replay_batch_size = max(1, self.task.batch_size // 8)
        if len(self.pending_indices) < replay_batch_size:
            sample_count = len(self.replay_buffer.teacher_outputs)
            self.pending_indices += torch.randperm(sample_count, generator=self.generator).tolist()
        indices = self.pending_indices[:replay_batch_size]
        self.pending_indices = self.pending_indices[replay_batch_size:]
        output_hidden_states = self.settings["target"] != "outputs"
        batch = select_samples(self.replay_buffer.samples, indices)
        outputs = self.task.compute_outputs(model, heads, self.task.domains[0], batch, output_hidden_states)
        logits, stacks = zip(*(self.replay_buffer.teacher_outputs[index] for index in indices), strict=True)
        teacher = CapturedOutput(torch.cat(logits), [torch.cat(stack) for stack in zip(*stacks, strict=True)])
        return self.settings["weight"] * compute_distillation_loss(_capture_output(outputs), teacher)


class SampledDistillationMethod(DistillationMethod):
    label = "LoRA with distillation on sampled rows"
    old_data = "none"
    generative_tasks_only = True
