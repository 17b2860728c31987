"""One adapter's part of `orthogonal_loss`: the paper's penalty, and the other stages where no hook sees the steps."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.distributed import gather_full_tensor
from .backends import MasterWeightBackend
from .orthogonality import PenaltyTerms, sample_penalty_terms
from .preparation import prepare_adapter
from .replay_gradient import ReplayGradient
from .replay_pass import compute_replay_gradient
from .replicas import Replicas
from .state import AdapterTrainingState, ExplicitLossState


def compute_explicit_loss(state: AdapterTrainingState) -> Tensor:
    """Return the penalty for the next step. The state changes only when the result is backpropagated."""
    parameters = [factor.get_redundant() for factor in state.factors]
    weights = [gather_full_tensor(parameter) for parameter in parameters]
    with torch.no_grad():
        buckets = list(sample_penalty_terms(state, dict(enumerate(weights)), state.step))
    loss = PenaltyFunction.apply(buckets, *weights)
    if not loss.requires_grad:
        return loss
    explicit_loss = state.runtime.explicit_loss
    _watch_for_discarded_gradients(
        explicit_loss, next(parameter for parameter in parameters if parameter.requires_grad)
    )
    _detect_master_weights(state, parameters)
    penalty, replay_gradient = loss.detach(), None
    if explicit_loss.backend is not None and (replay := state.get_active_replay()) is not None:
        batch_shape = replay.observer.get_batch_shape(backward_pass_count=1)
        replay.observer.clear_batches()
        replay_gradient = compute_replay_gradient(
            replay, batch_shape, state.config.seed, state.step, Replicas(), uses_backward=False
        )
        # This makes a head's gradient wait for the hook below, as the factors' gradients do.
        other_parameters = replay_gradient.direction.keys() - set(parameters)
        loss = loss + 0 * sum(parameter.flatten()[0].to(loss) for parameter in other_parameters)
    loss.register_hook(partial(_run_stages, state, state.step, penalty, replay_gradient))
    return loss.clone()


def _run_stages(
    state: AdapterTrainingState, step: int, penalty: Tensor, replay_gradient: ReplayGradient | None, _: Tensor
) -> None:
    """Run when the backward pass reaches the loss."""
    prepare_adapter(state)
    state.missed_step_detector.record_explicit_loss()
    state.step, state.runtime.penalties = step + 1, {0: penalty}
    explicit_loss = state.runtime.explicit_loss
    explicit_loss.penalized_indices, explicit_loss.is_gradient_pending = set(range(len(state.factors))), True
    if explicit_loss.backend is not None:
        if replay_gradient is not None:
            explicit_loss.backend.add_replay_gradient(replay_gradient, state.config.rehearsal_weight)
        explicit_loss.backend.anchor_projectors(state.factors)


def _detect_master_weights(state: AdapterTrainingState, parameters: list[nn.Parameter]) -> None:
    """Select `MasterWeightBackend` if the ranks changed between two calls without a visible optimizer step."""
    explicit_loss = state.runtime.explicit_loss
    if explicit_loss.backend is not None or not state.missed_step_detector.is_step_overdue:
        return
    if state.get_active_replay() is None and not state.has_projectors:
        return
    if any(factor.anchor is not None for factor in state.factors):  # loaded from a checkpoint of such a run
        explicit_loss.backend = MasterWeightBackend([])
    elif not explicit_loss.initial_ranks:
        explicit_loss.initial_ranks = [parameter.detach().clone() for parameter in parameters]
    elif not all(map(torch.equal, explicit_loss.initial_ranks, parameters)):
        explicit_loss.backend, explicit_loss.initial_ranks = MasterWeightBackend(explicit_loss.initial_ranks), []


def _watch_for_discarded_gradients(explicit_loss: ExplicitLossState, parameter: nn.Parameter) -> None:
    """Restore the automatic penalty if the gradients that contain the loss are cleared before the step."""
    get_parameter = weakref.ref(parameter)

    def check_gradient(_: Tensor) -> None:
        if not explicit_loss.is_gradient_pending and getattr(get_parameter(), "grad", None) is None:
            explicit_loss.penalized_indices.clear()
        explicit_loss.is_gradient_pending = False

    if explicit_loss.zero_grad_hook_handle is not None:
        explicit_loss.zero_grad_hook_handle.remove()
    explicit_loss.zero_grad_hook_handle = parameter.register_hook(torch.utils.hooks.unserializable_hook(check_gradient))


class PenaltyFunction(torch.autograd.Function):
    """The paper's penalty, from terms whose gradients are already computed."""

    @staticmethod
    def forward(ctx: Any, buckets: list[PenaltyTerms], *weights: Tensor) -> Tensor:
        ctx.buckets, ctx.weights = buckets, weights
        return torch.stack([bucket.value.to(weights[0].device) for bucket in buckets]).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients: dict[int, Tensor] = {}
        for bucket in ctx.buckets:
            weight = ctx.weights[bucket.factor_indices[0]]
            zeros = list(weight.new_zeros(len(bucket.factor_indices), *weight.shape).unbind())
            scale = bucket.weight * output_gradient.to(weight.device)
            bucket.add_to_gradients(zeros, partial(_scale_term_gradient, scale))
            gradients.update(zip(bucket.factor_indices, zeros, strict=True))
        return None, *(gradients.get(index) for index in range(len(ctx.weights)))


def _scale_term_gradient(scale: Tensor, term_gradient: Tensor, _: Tensor) -> Tensor:
    return term_gradient * scale
