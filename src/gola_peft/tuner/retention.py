"""evaluate_retention: how well a model still reproduces each calibration's teacher, on the held-out samples."""

from dataclasses import dataclass
from statistics import fmean

import torch
from torch import nn

from ..distillation.buffer import ReplayBuffer
from ..training.preparation import validate_calibrations_present
from ..utils.modules import eval_mode
from .training_states import get_single_active_state

_CHANGED_SAMPLE_COUNT = 3
_MAX_PRINTED_CHARACTERS = 80


@dataclass(frozen=True)
class SampleChange:
    """One held-out sample. `text` is None if the calibration had no tokenizer."""

    index: int
    drift: float
    text: str | None


@dataclass(frozen=True)
class CalibrationRetention:
    """The result for one calibration. Its figures are None if it has no held-out sample.

    Args:
        agreement: The fraction of the teacher's top predictions that the model still makes. None for outputs that
            are not predictions, such as embeddings.
        drift: The mean distillation loss, as `gola_peft.drift` defines it.
        most_changed: The samples with the largest drift, in descending order.
    """

    sample_count: int
    agreement: float | None
    drift: float | None
    most_changed: list[SampleChange]


@dataclass(frozen=True)
class RetentionReport:
    """One entry for each calibration, oldest first. It prints as a table."""

    calibrations: list[CalibrationRetention]

    def __str__(self) -> str:
        lines = ["calibration  samples  agreement    drift"]
        for index, result in enumerate(self.calibrations):
            agreement = "-" if result.agreement is None else f"{result.agreement:.1%}"
            drift = "-" if result.drift is None else f"{result.drift:.4f}"
            lines.append(f"{index:>11}  {result.sample_count:>7}  {agreement:>9}  {drift:>7}")
        lines += ["", "most changed samples", "calibration    drift  sample"]
        for index, result in enumerate(self.calibrations):
            for sample in result.most_changed:
                # A chat's last turns are more informative than its system prompt. `repr` escapes control characters.
                label = f"#{sample.index}" if sample.text is None else repr(sample.text[-_MAX_PRINTED_CHARACTERS:])
                lines.append(f"{index:>11}  {sample.drift:>7.4f}  {label}")
        return "\n".join(lines)


@torch.compiler.disable
def evaluate_retention(model: nn.Module) -> RetentionReport:
    """Compare the model with the original teacher of each calibration, on samples that training never replays."""
    state = get_single_active_state(model)
    validate_calibrations_present(state)
    if state.replay is None:
        raise ValueError(
            f"Adapter '{state.adapter_name}' has no calibration to evaluate. Give examples as `calibration=` to "
            "from_lora, GOLAConfig or repartition."
        )
    with torch.no_grad(), eval_mode(state.replay.model):
        return RetentionReport([_evaluate_buffer(buffer, state.replay.model) for buffer in state.replay.buffers])


def _evaluate_buffer(buffer: ReplayBuffer, model: nn.Module) -> CalibrationRetention:
    losses, agreements = buffer.evaluate_held_out(model)
    texts: list[str | None] = [*(buffer.held_out_texts or ())] or [None] * len(losses)
    samples = [SampleChange(index, loss, text) for index, (loss, text) in enumerate(zip(losses, texts, strict=True))]
    samples.sort(key=lambda sample: sample.drift, reverse=True)
    return CalibrationRetention(
        sample_count=len(losses),
        agreement=fmean(agreements) if agreements else None,
        drift=fmean(losses) if losses else None,
        most_changed=samples[:_CHANGED_SAMPLE_COUNT],
    )
