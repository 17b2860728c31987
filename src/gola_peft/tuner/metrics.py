"""The public functions that read a model's training state: `orthogonal_loss`, `last_penalty` and `drift`."""

from statistics import fmean

import torch
from torch import Tensor, nn

from ..training.explicit_loss import compute_explicit_loss
from ..training.state import AdapterTrainingState
from ..utils.modules import eval_mode
from .training_states import find_active_states, get_active_states


@torch.compiler.disable
def orthogonal_loss(model: nn.Module) -> Tensor:
    """Return the paper's weighted penalty for the model's active GOLA adapters, to be added to a loss.

    Without this, an automatic penalty is applied at each optimizer step. Backpropagating through the result replaces
    that one for the step. If the optimizer updates its own master weights, it also applies a calibration's replay and
    gradient projection. Reading the value changes nothing.
    """
    first_loss, *other_losses = (compute_explicit_loss(state) for state in get_active_states(model))
    return sum(other_losses, first_loss)


def last_penalty(model: nn.Module) -> float | None:
    """Return the paper's weighted penalty at the latest training step, or None before the first."""
    return _sum_penalties(get_active_states(model))


@torch.compiler.disable
def drift(model: nn.Module) -> float:
    """Return the distillation loss on the held-out examples of the calibration that has drifted most.

    It is zero after a first calibration. For logits it is the KL divergence from the teacher's predictions, in nats.
    For other outputs it is the squared distance, relative to their squared norm.
    """
    max_drift = _measure_drift(get_active_states(model))
    if max_drift is None:
        raise ValueError(
            "`model` has no held-out examples to measure drift on. Give two or more as `calibration=` to from_lora "
            "or repartition. They are not saved with an adapter, so pass `replay_buffer=` after loading one."
        )
    return max_drift


def get_logged_metrics(model: nn.Module) -> dict[str, float]:
    """Return what a trainer logs with the loss. It is empty for a model without GOLA."""
    states = find_active_states(model)
    metrics = {"orth_penalty": _sum_penalties(states), "drift": _measure_drift(states)}
    return {name: value for name, value in metrics.items() if value is not None}


def _sum_penalties(states: list[AdapterTrainingState]) -> float | None:
    penalties = [float(penalty) for state in states for penalty in state.runtime.penalties.values()]
    return sum(penalties) if penalties else None


@torch.no_grad()
def _measure_drift(states: list[AdapterTrainingState]) -> float | None:
    """Return the largest drift of any calibration, so that one lost task is not hidden by the others."""
    drifts = []
    for state in states:
        if state.replay is not None:
            with eval_mode(state.replay.model):
                results = [buffer.evaluate_held_out(state.replay.model) for buffer in state.replay.buffers]
            drifts += [fmean(losses) for losses, _ in results if losses]
    return max(drifts, default=None)
