"""OrthogonalityStage: sample the penalty's terms for a step, and add their gradient."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from ..config import GOLAConfig
from ..ops.batching import bucket_by_shape
from ..ops.orthogonality import bound_by_task_gradient_, compute_term_gradients, sample_group_pairs
from ..ops.stacks import GroupPairs, GroupStack
from ..utils.distributed import gather_full_tensor
from .backends import Gradients
from .stage import StepStage
from .state import AdapterTrainingState

_TASK_GRADIENT_FRACTION = 0.1  # the automatic penalty's size relative to the task's gradient, at the default λ
_PENALIZED_AXES = {"A": (0,), "B": (1,), "both": (0, 1)}


class OrthogonalityStage(StepStage):
    """Adds the automatic penalty to the factors whose gradients do not already contain `orthogonal_loss`."""

    def modify_gradients(self, gradients: Gradients) -> None:
        for step in self.steps:
            runtime = step.state.runtime
            explicit_loss = runtime.explicit_loss
            task_gradients = {
                index: gradient
                for index, gradient in step.select_factor_gradients(gradients).items()
                if index not in explicit_loss.penalized_indices
            }
            explicit_loss.penalized_indices.difference_update(step.factor_indices)
            explicit_loss.backend, explicit_loss.initial_ranks = None, []
            if task_gradients:
                for index in runtime.penalties.keys() & step.factor_indices:
                    del runtime.penalties[index]
                runtime.penalties[step.factor_indices[0]] = add_bounded_penalty(
                    step.state, task_gradients, step.step_index
                )


class PenaltyTerms(NamedTuple):
    """One step's terms for a bucket of factors with the same shape.

    Args:
        axis: The factors' rank axis: 0 for A, 1 for B.
        weight: The coefficient of each term in the penalty.
        terms: For each sampled pair of groups, its indices and the term's gradient.
        value: `weight` times the sum of the terms.
    """

    factor_indices: list[int]
    axis: int
    group_count: int
    weight: float
    terms: list[tuple[GroupPairs, Tensor]]
    value: Tensor

    def add_to_gradients(self, gradients: list[Tensor], transform: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Add `transform(term_gradient, current_gradient)` to each sampled group of `gradients`, in place."""
        stack = GroupStack(gradients, self.axis, self.group_count)
        for pairs, term_gradient in self.terms:
            group_gradient = stack.read_groups(pairs)
            addend = transform(term_gradient, group_gradient).to(dtype=group_gradient.dtype)
            stack.write_groups(pairs, group_gradient.add_(addend))
        stack.flush()


def sample_penalty_terms(state: AdapterTrainingState, weights: dict[int, Tensor], step: int) -> Iterator[PenaltyTerms]:
    """Compute the terms of `step`. The sample depends only on the seed, the step and the layer, so replicas agree.

    Args:
        weights: The unsharded redundant ranks of the factors to include, by factor index.
    """
    factors, config = state.factors, state.config
    axes = _PENALIZED_AXES[config.orth_sides]
    factor_weight = config.orth_weight / (len(factors) // 2 * len(axes))
    rng = np.random.default_rng([config.seed, step])
    pairs = sample_group_pairs([factor.groups for factor in factors], config.orth_pairs, rng)
    channel_shift = rng.random()
    indices = [index for index in weights if factors[index].axis in axes and pairs[index]]
    layouts = [(factors[index].axis, factors[index].groups, factors[index].expert_count) for index in indices]
    for bucket in bucket_by_shape([weights[index] for index in indices], extra_keys=layouts):
        bucket_indices = [indices[position] for position in bucket]
        axis, group_count, expert_count = layouts[bucket[0]]
        stack = GroupStack([weights[index] for index in bucket_indices], axis, group_count)
        terms, values = [], []
        for factor_pairs in zip(*(pairs[index] for index in bucket_indices), strict=True):
            group_pairs = GroupPairs(factor_pairs, weights[bucket_indices[0]].device)
            groups = stack.read_groups(group_pairs)
            gradient, value = compute_term_gradients(groups, axis, expert_count, config.orth_channels, channel_shift)
            terms.append((group_pairs, gradient))
            values.append(value)
        weight = factor_weight / len(terms)
        yield PenaltyTerms(bucket_indices, axis, group_count, weight, terms, weight * sum(values[1:], values[0]))


def add_bounded_penalty(state: AdapterTrainingState, task_gradients: dict[int, Tensor], step: int) -> Tensor:
    """Add the automatic penalty to the gradients, which are keyed by factor index, and return the paper's value.

    Each element has the sign of the paper's gradient and a fraction of the size of the task's. Adam would follow the
    paper's gradient at the full learning rate wherever the task's is small, and erase what the task does not use.
    """
    penalty = torch.zeros((), device=next(iter(task_gradients.values())).device)
    if not state.config.orth_weight:
        return penalty
    weights = {index: gather_full_tensor(state.factors[index].get_redundant()) for index in task_gradients}
    full_gradients = {index: gather_full_tensor(gradient) for index, gradient in task_gradients.items()}
    fraction = _TASK_GRADIENT_FRACTION * state.config.orth_weight / GOLAConfig.orth_weight
    for bucket in sample_penalty_terms(state, weights, step):
        term_count = len(bucket.terms)
        transform = partial(bound_by_task_gradient_, rms_fraction=fraction / term_count, max_fraction=1 / term_count)
        bucket.add_to_gradients([full_gradients[index] for index in bucket.factor_indices], transform)
        penalty += bucket.value.to(penalty.device)
    for index, gradient in task_gradients.items():
        if isinstance(gradient, DTensor):
            mesh, placements = gradient.device_mesh, gradient.placements
            gradient.copy_(distribute_tensor(full_gradients[index], mesh, placements, src_data_rank=None))
    return penalty
