"""The order of a training step.

    optimizer.step()
        before_step    1. OrthogonalityStage   add the penalty's gradient
                       2. ReplayStage          replay stored samples, and add the distillation gradient
                       3. ProjectionStage      project the gradients, if there are projectors
        the optimizer's own update
        after_step     4. ReplayStage          take a Polyak step on the distillation loss
                       5. ProjectionStage      project the whole update

If no hook sees the optimizer, `explicit_loss.py` runs 1, 2 and 5 through `MasterWeightBackend` instead.
"""

import torch

from .backends import OptimizerBackend
from .orthogonality import OrthogonalityStage
from .preparation import prepare_adapter
from .projection import ProjectionStage, remove_anchors
from .replay import ReplayStage
from .stage import AdapterStep
from .state import AdapterTrainingState

STAGES = (OrthogonalityStage, ReplayStage, ProjectionStage)


class OptimizerStepPipeline:
    """One step of one optimizer, for all the adapters that it updates.

    Args:
        factor_indices: The result of `find_updated_adapters`.
        optimizer_step_count: The optimizer's own count, for weights that were loaded without theirs.
    """

    @torch.no_grad()
    def __init__(
        self,
        backend: OptimizerBackend,
        factor_indices: dict[AdapterTrainingState, list[int]],
        optimizer_step_count: int = 0,
    ) -> None:
        self.backend = backend
        self.steps = [
            AdapterStep(state, indices, _count_step(state, backend, optimizer_step_count))
            for state, indices in factor_indices.items()
        ]
        remove_anchors(backend, self.steps)
        self.stages = [stage_class(backend, self.steps) for stage_class in STAGES]

    @torch.no_grad()
    def before_step(self) -> None:
        gradients = self.backend.get_gradients()
        trained_states = [step.state for step in self.steps if step.select_factor_gradients(gradients)]
        for state in trained_states:
            prepare_adapter(state)
        for stage in self.stages:
            stage.modify_gradients(gradients)
        for state in trained_states:
            state.missed_step_detector.record_step()
        self.backend.set_gradients(gradients)

    @torch.no_grad()
    def after_step(self) -> None:
        for stage in self.stages:
            stage.modify_weights()


def find_updated_adapters(
    states: list[AdapterTrainingState], parameter_ids: set[int]
) -> dict[AdapterTrainingState, list[int]]:
    """Return the adapters that have one of these parameters, each with the indices of its factors among them.

    A head with an optimizer of its own has no factors, and is replayed all the same.
    """
    adapters = {}
    for state in states:
        indices = [index for index, factor in enumerate(state.factors) if id(factor.get_redundant()) in parameter_ids]
        if indices or not parameter_ids.isdisjoint(map(id, state.list_replayed_parameters())):
            adapters[state] = indices
    return adapters


def _count_step(state: AdapterTrainingState, backend: OptimizerBackend, optimizer_step_count: int) -> int:
    """Return the number of this step. Optimizers with disjoint parameters share one step."""
    runtime = state.runtime
    state.step = state.step or optimizer_step_count
    runtime.optimizers.add(backend.optimizer)
    if not runtime.stepped_parameter_ids or runtime.stepped_parameter_ids & backend.parameter_ids:
        runtime.stepped_parameter_ids = set()
        if not runtime.explicit_loss.penalized_indices:  # otherwise `orthogonal_loss` has counted it
            state.step += 1
    runtime.stepped_parameter_ids |= backend.parameter_ids
    return state.step - 1
