"""ReplayGradient: the gradient of the distillation loss, and the two ways in which a step uses it."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..utils.distributed import clone_tensors, compute_total_norm, get_local_shard, scale_tensors_
from ..utils.internals.torch_internals import foreach_add_, foreach_sub_

_REFERENCE_LOSS = 0.12  # the loss at which the replay gradient is scaled to the norm of the task's
_MAX_NORM_RATIO = 1  # of the scaled replay gradient to the task's. With more, a high learning rate diverges
_FULL_WEIGHT_PREDICTION_COUNT = 16  # with fewer predictions the gradient is noisy, and is scaled down
_EPSILON = 1e-30


class ReplayGradient(NamedTuple):
    """The result of one replay pass.

    Args:
        loss: The distillation loss.
        prediction_count: The number of distilled predictions: one per classified sample, or one per token.
        direction: The gradient divided by `gradient_norm`, for all trainable parameters or a subset.
        gradient_norm: The norm of the gradient over all trainable parameters.
        direction_norm: The norm of `direction`, which is below 1 for a subset.
        is_classifier: Whether all the samples are a classifier's. It takes no Polyak step, which would keep it from
            learning classes that resemble the old ones.
    """

    loss: Tensor
    prediction_count: Tensor
    direction: dict[nn.Parameter, Tensor]
    gradient_norm: Tensor
    direction_norm: Tensor
    is_classifier: bool = False

    @classmethod
    def from_gradients(
        cls, loss: Tensor, prediction_count: Tensor, gradients: dict[nn.Parameter, Tensor], loss_scale: float
    ) -> "ReplayGradient":
        """Normalise, in place, the float32 gradients of `loss_scale * loss`."""
        norm = compute_total_norm([*gradients.values()]).clamp(min=_EPSILON)
        scale_tensors_([*gradients.values()], 1 / norm)
        loss, prediction_count = loss.clamp(min=0).to(norm.device), prediction_count.to(norm.device)
        return cls(loss, prediction_count, gradients, norm / loss_scale, torch.ones_like(norm))

    def select_parameters(self, parameters: Iterable[nn.Parameter]) -> "ReplayGradient":
        direction = {parameter: self.direction[parameter] for parameter in parameters}
        norm = self.direction_norm
        if len(direction) < len(self.direction):
            norm = compute_total_norm([*direction.values()]).to(norm.device)
        return self._replace(direction=direction, direction_norm=norm.clamp(min=_EPSILON))

    def add_scaled_gradient(self, task_gradients: list[Tensor], weight: float, has_polyak_step: bool = True) -> None:
        """Add the direction to `task_gradients`, scaled to a multiple of their norm.

        The multiple grows with the square root of the loss. So the scale of the task's loss does not matter, and a
        zero task gradient stays zero.

        Args:
            task_gradients: One for each parameter of `direction`, in the same order.
            weight: The config's `rehearsal_weight`.
            has_polyak_step: Whether `apply_polyak_step` will follow. If so, a noisy gradient gets a smaller multiple.
        """
        multiple = weight * (self.loss / _REFERENCE_LOSS).sqrt().clamp(max=_MAX_NORM_RATIO) / self.direction_norm
        if has_polyak_step and not self.is_classifier:
            multiple *= (self.prediction_count / _FULL_WEIGHT_PREDICTION_COUNT).clamp(max=1) ** 0.25
        addends = clone_tensors([*map(get_local_shard, self.direction.values())])
        scale_tensors_(addends, multiple.to(task_gradients[0].device) * compute_total_norm(task_gradients))
        foreach_add_([*map(get_local_shard, task_gradients)], addends)

    def apply_polyak_step(self, weights: list[Tensor], weight: float, max_length: Tensor) -> None:
        """Move `weights` against the gradient by loss / gradient_norm. This overwrites `direction`.

        That length does not overshoot the targets, as a large gradient does once Adam has normalised it.

        Args:
            weights: The local shard of each parameter of `direction`, in the same order.
            weight: The config's `rehearsal_weight`. A value below 1 shortens the step.
            max_length: The upper bound on the step's norm.
        """
        updates = [*map(get_local_shard, self.direction.values())]
        max_step_size = max_length.to(self.direction_norm.device) / self.direction_norm
        scale_tensors_(updates, min(weight, 1) * torch.fmin(self.loss / self.gradient_norm, max_step_size))
        foreach_sub_(weights, updates)
