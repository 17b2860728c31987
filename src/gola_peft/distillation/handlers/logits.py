"""Logits of mutually exclusive classes or tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from ..targets import TeacherTarget
from .base import OutputHandler

MASKED_LOGIT = -1e4  # replaces the −∞ of a masked class

_TOP_CLASS_COUNT = 128
_CHUNK_ELEMENT_COUNT = 2**22


class LogitsHandler(OutputHandler):
    """The KL divergence in nats, at `temperature` and multiplied by its square.

    Only the teacher's top classes are stored, with one more logit for all the others together. So a target's size
    does not depend on the vocabulary's.
    """

    output_priorities: ClassVar[Mapping[str, int]] = {"logits": 0}

    def matches_output(self, name: str, output: Tensor, model_config: Any) -> bool:
        # A single logit is a regression, and a map of logits is not a distribution over its last axis.
        return name in self.output_priorities and output.shape[-1] > 1 and output.ndim <= 3

    def compress_teacher_output(self, output: Tensor) -> tuple[Tensor, Tensor | None]:
        classes = output.topk(min(_TOP_CLASS_COUNT, output.shape[-1])).indices
        index_dtype = torch.int16 if output.shape[-1] <= 2**15 else torch.int32
        return pool_logits(output, classes).cpu(), classes.to("cpu", index_dtype)

    def compute_position_losses(self, output: Tensor, target: TeacherTarget, temperature: float) -> Tensor:
        assert target.classes is not None
        student = (pool_logits(output, target.classes.long()) / temperature).log_softmax(-1)
        # Classes that were added after the teacher have no probability under it.
        teacher_logits = F.pad(target.values, (0, student.shape[-1] - target.values.shape[-1]), value=MASKED_LOGIT)
        return temperature**2 * _compute_kl_divergence((teacher_logits / temperature).log_softmax(-1), student)

    def compute_agreement(self, output: Tensor, target: TeacherTarget) -> Tensor | None:
        assert target.classes is not None
        return ((output.argmax(-1) == target.classes[..., 0]) * target.weights).sum(1)


def pool_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the float32 logits of `classes`, followed by the log-sum-exp of the other classes if there are any."""
    pooled = logits.gather(-1, classes).float()
    if classes.shape[-1] < logits.shape[-1]:
        # Chunked, because a float32 copy of a large vocabulary's logits can take gigabytes.
        chunk_size = max(1, _CHUNK_ELEMENT_COUNT // logits.shape[-1])
        chunks = zip(logits.flatten(0, 1).split(chunk_size), classes.flatten(0, 1).split(chunk_size), strict=True)
        remainders = [
            chunk.to(torch.float32, copy=True).scatter_(1, top_classes, MASKED_LOGIT).logsumexp(1)
            for chunk, top_classes in chunks
        ]
        pooled = torch.cat([pooled, torch.cat(remainders).view(*logits.shape[:2], 1)], -1)
    return pooled.clamp(min=MASKED_LOGIT)


def _compute_kl_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """Return KL(teacher ‖ student) of log-probabilities, as the sum of q − p − p log(q / p) over the classes.

    Each of these terms is non-negative. The usual terms cancel, so rounding would dominate a small divergence.
    """
    log_ratio, probabilities = student - teacher, teacher.exp()
    difference = torch.where(
        log_ratio < 1, probabilities * log_ratio.clamp(max=1).expm1(), student.exp() - probabilities
    )
    return (difference - probabilities * log_ratio).sum(-1)
