"""Logits of independent labels."""

from typing import Any

from torch import Tensor

from ..targets import TeacherTarget
from .logits import LogitsHandler, pool_logits


class MultilabelLogitsHandler(LogitsHandler):
    """The mean squared difference of the logits.

    transformers may set `problem_type` only when it first computes a loss, after calibration. The stored form is
    therefore that of `LogitsHandler`.
    """

    def matches_output(self, name: str, output: Tensor, model_config: Any) -> bool:
        is_independent = getattr(model_config, "problem_type", None) in ("multi_label_classification", "regression")
        return is_independent and super().matches_output(name, output, model_config)

    def compute_position_losses(self, output: Tensor, target: TeacherTarget, temperature: float) -> Tensor:
        assert target.classes is not None
        # Labels that were added after the teacher are excluded.
        logits = pool_logits(output, target.classes.long())[..., : target.values.shape[-1]]
        return (logits - target.values).square().mean(-1)

    def compute_agreement(self, output: Tensor, target: TeacherTarget) -> Tensor | None:
        assert target.classes is not None
        teacher_logits = target.values[..., : target.classes.shape[-1]]
        is_unchanged = (output.gather(-1, target.classes.long()) > 0) == (teacher_logits > 0)
        return (is_unchanged.all(-1) * target.weights).sum(1)
