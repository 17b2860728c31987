"""Embeddings and hidden states, of which only the direction matters."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional as F

from ..targets import TeacherTarget
from .base import OutputHandler


class EmbeddingHandler(OutputHandler):
    """The squared distance between unit vectors."""

    output_priorities: ClassVar[Mapping[str, int]] = {
        "text_embeds": 1,
        "image_embeds": 1,
        "sentence_embedding": 1,
        "last_hidden_state": 2,
        "pooler_output": 2,
    }

    def matches_output(self, name: str, output: Tensor, model_config: Any) -> bool:
        return name in self.output_priorities and output.shape[-1] > 1 and output.ndim <= 3

    def compress_teacher_output(self, output: Tensor) -> tuple[Tensor, Tensor | None]:
        return F.normalize(output.float(), dim=-1).half().cpu(), None

    def compute_position_losses(self, output: Tensor, target: TeacherTarget, temperature: float) -> Tensor:
        return (F.normalize(output.float(), dim=-1) - target.values).square().sum(-1)
