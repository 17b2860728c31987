"""MissedStepDetector: raise if the weights are updated without the penalty or the calibration being applied."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..layers.weight import PartitionedLoraWeight
from ..utils.distributed import validate_unflattened
from ..utils.triggers import Trigger, fire_trigger


class MissedStepDetector:
    """Compares one parameter between backward passes that no optimizer step separates.

    A comparison synchronises the host with the device. So it starts only when there have been more backward passes
    since the last step than between any two earlier steps, which does not happen in a regular training loop.

    Gradient hooks also run under `torch.compile`, and only while a model trains. So this also fires
    `Trigger.TRAINING`: after a trainer has been set up, and before its first step.

    Args:
        factors: The adapter's factors.
        requires_steps: Returns whether training would be wrong without the pipeline.
    """

    def __init__(self, factors: list[PartitionedLoraWeight], requires_steps: Callable[[], bool]) -> None:
        self._factors, self._requires_steps = factors, requires_steps
        self._watched_index: int | None = None  # the first factor to receive a gradient
        self._watches_all_factors = True
        self._pass_count = self._max_pass_count = 0
        self._has_explicit_loss = False
        self._snapshot: tuple[weakref.ref[Tensor], Tensor] | None = None
        for index, factor in enumerate(factors):
            factor.set_gradient_hook(partial(self._check_parameter, index))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass_count": 0, "_max_pass_count": 0, "_has_explicit_loss": False, "_snapshot": None}

    @property
    def backward_pass_count(self) -> int:
        """The number of backward passes since the last step."""
        return self._pass_count

    @property
    def is_step_overdue(self) -> bool:
        """Whether another backward pass would exceed the longest gradient accumulation so far."""
        return self._pass_count >= self._max_pass_count

    def record_step(self) -> None:
        self._max_pass_count = max(self._max_pass_count, self._pass_count)
        self._pass_count, self._has_explicit_loss, self._snapshot = 0, False, None
        if self._watches_all_factors and self._watched_index is not None:
            self._watches_all_factors = False
            for index, factor in enumerate(self._factors):
                if index != self._watched_index:
                    factor.set_gradient_hook(None)

    def record_explicit_loss(self) -> None:
        """Accept any update until the next step, since `orthogonal_loss` applies the stages."""
        self._has_explicit_loss = True

    def clear_snapshot(self) -> None:
        """Accept that the weights were loaded or repartitioned."""
        self._snapshot = None

    def _check_parameter(self, index: int, parameter: Tensor) -> None:
        validate_unflattened(parameter)
        if self._watched_index is None:
            self._watched_index = index
        if index != self._watched_index:
            return
        fire_trigger(Trigger.TRAINING)
        is_overdue = self.is_step_overdue
        self._pass_count += 1
        if self._has_explicit_loss or not is_overdue:
            return
        if self._snapshot is None or self._snapshot[0]() is not parameter:
            self._snapshot = weakref.ref(parameter), parameter.detach().clone()
        elif self._requires_steps() and not _are_identical(self._snapshot[1].to(parameter), parameter):
            raise RuntimeError(
                "The GOLA adapter's weights were updated without its penalty or its calibration. Those are applied "
                "when a torch optimizer steps on the model's own parameters, or under DeepSpeed ZeRO stage 1 or 2. "
                "With other master weights or hand-written updates, add `gola_peft.orthogonal_loss(model)` to the "
                "loss. An adapter that is not calibrated can instead train without a penalty, with orth_weight=0."
            )


def _are_identical(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
