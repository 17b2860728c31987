"""Real-valued outputs, such as boxes, scores and a diffusion model's predictions."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from ..targets import TeacherTarget
from .base import OutputHandler

_MASK_GAP = 30  # how many times the magnitude of every other value a negative one must exceed to count as a mask


class RegressionHandler(OutputHandler):
    """The squared distance, relative to the teacher's mean squared norm. Masked logits are excluded."""

    output_priorities: ClassVar[Mapping[str, int]] = {"start_logits": 0, "end_logits": 0, "pred_boxes": 0}
    is_fallback = True

    def compress_teacher_output(self, output: Tensor) -> tuple[Tensor, Tensor | None]:
        return output.to("cpu", torch.float32, copy=True), None

    def normalize_targets_(self, targets: list[TeacherTarget]) -> None:
        """Set masked values to −∞, and divide by the mean over all samples, since one sample's norm may be zero."""
        mask_threshold = _find_mask_threshold(torch.cat([target.values.flatten() for target in targets]))
        for target in targets:
            target.values.masked_fill_(target.values <= mask_threshold, -torch.inf)
        squared_norms = torch.cat(
            [(target.values.nan_to_num(neginf=0).square().sum(-1) * target.weights).sum(1) for target in targets]
        )
        for target in targets:
            target.weights.div_(squared_norms.mean().clamp(min=1e-12))

    def compute_position_losses(self, output: Tensor, target: TeacherTarget, temperature: float) -> Tensor:
        return torch.where(target.values.isneginf(), 0, output - target.values).square().sum(-1)


def _find_mask_threshold(values: Tensor) -> float:
    """Return the largest value that denotes a masked logit, such as −1e4 or the dtype's minimum, or else −∞.

    A plain tensor may hold logits. Masked ones would dominate the norm, and change with the dtype.
    """
    largest = values.max().clamp(min=0)
    candidates = values[values < -_MASK_GAP * largest].unique()  # ascending
    others = values[values >= -_MASK_GAP * largest]
    next_values = torch.cat([candidates[1:], others.min()[None] if len(others) else torch.zeros(1)])
    remaining_magnitudes = torch.maximum(next_values[: len(candidates)].abs(), largest)
    masks = candidates[(remaining_magnitudes > 0) & (candidates < -_MASK_GAP * remaining_magnitudes)]
    return float(masks[-1]) if len(masks) else -torch.inf
