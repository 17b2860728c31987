"""ProjectionStage: keep the factors' updates out of the input directions that the old task uses."""

from torch import Tensor

from ..layers.weight import PartitionedLoraWeight
from ..ops.projection import project_out_, project_update
from ..utils.distributed import clone_tensors, get_local_shard
from .backends import Gradients, OptimizerBackend
from .stage import AdapterStep, StepStage


class ProjectionStage(StepStage):
    """Projects the gradient, and then the update, which Adam's per-element scaling moves out of the subspace."""

    def __init__(self, backend: OptimizerBackend, steps: list[AdapterStep]) -> None:
        super().__init__(backend, steps)
        self.factors = _list_projected_factors(steps)
        self.parameters = [factor.get_redundant() for factor in self.factors]
        self.initial_weights = clone_tensors([*map(get_local_shard, backend.get_weights(self.parameters))])

    def modify_gradients(self, gradients: Gradients) -> None:
        # Listed again, because `prepare_adapter` may have brought the first replica's projectors.
        factors = [factor for factor in _list_projected_factors(self.steps) if factor.get_redundant() in gradients]
        shards = [get_local_shard(gradients[factor.get_redundant()]) for factor in factors]
        project_out_(shards, _list_directions(factors))

    def modify_weights(self) -> None:
        weights = self.backend.get_weights(self.parameters)
        project_out_([*map(get_local_shard, weights)], _list_directions(self.factors), self.initial_weights)
        self.backend.set_weights(self.parameters, weights)


def remove_anchors(backend: OptimizerBackend, steps: list[AdapterStep]) -> None:
    """Apply any projection that the layers make in their forward pass to the weights, since steps are now visible."""
    for factor in _list_projected_factors(steps):
        if factor.anchor is not None and (projector := factor.get_projector()) is not None:
            (weight,) = backend.get_weights([factor.redundant])
            weight.copy_(project_update(weight, factor.anchor, projector.directions))
            backend.set_weights([factor.redundant], [weight])
            factor.set_projector(projector.dequantize())


def _list_projected_factors(steps: list[AdapterStep]) -> list[PartitionedLoraWeight]:
    factors = (step.state.factors[index] for step in steps for index in step.factor_indices)
    return [factor for factor in factors if factor.directions is not None]


def _list_directions(factors: list[PartitionedLoraWeight]) -> list[Tensor]:
    return [projector.directions for factor in factors if (projector := factor.get_projector()) is not None]
