"""ReplayStage: self-distillation on a few stored samples at each step."""

from torch import nn

from ..utils.distributed import clone_tensors, compute_total_norm, get_local_shard
from ..utils.internals.torch_internals import foreach_sub_, is_in_backward_pass
from .backends import Gradients, OptimizerBackend
from .replay_gradient import ReplayGradient
from .replay_pass import compute_replay_gradient
from .stage import AdapterStep, StepStage
from .state import ReplayState

_MAX_POLYAK_RATIO = 2  # of the Polyak step's norm to that of the optimizer's update


class ReplayStage(StepStage):
    """Adds the distillation gradient before the update, and takes a Polyak step along it afterwards."""

    def __init__(self, backend: OptimizerBackend, steps: list[AdapterStep]) -> None:
        super().__init__(backend, steps)
        replayed_ids = {id(parameter) for step in steps for parameter in step.state.list_replayed_parameters()}
        groups = (
            [parameter for parameter in group if id(parameter) in replayed_ids] for group in backend.parameter_groups
        )
        self.snapshots = [ParameterSnapshot(backend, group) for group in groups if group]
        self.weighted_gradients: list[tuple[ReplayGradient, float]] = []

    def modify_gradients(self, gradients: Gradients) -> None:
        self.weighted_gradients = []
        for step in self.steps:
            if (replay := step.state.get_active_replay()) is None:
                if step.state.replay is not None:
                    step.state.replay.observer.clear_batches()
                continue
            replay_gradient = self._get_replay_gradient(step, replay)
            if parameters := [parameter for parameter in replay_gradient.direction if parameter in gradients]:
                replay_gradient = replay_gradient.select_parameters(parameters)
                weight = step.state.config.rehearsal_weight
                replay_gradient.add_scaled_gradient([gradients[parameter] for parameter in parameters], weight)
                if not replay_gradient.is_classifier:
                    self.weighted_gradients.append((replay_gradient, weight))

    def modify_weights(self) -> None:
        for snapshot in self.snapshots:
            snapshot.apply_polyak_steps(self.weighted_gradients)

    def _get_replay_gradient(self, step: AdapterStep, replay: ReplayState) -> ReplayGradient:
        """Run the replay pass, unless another optimizer has run it for this step."""
        if is_in_backward_pass():
            raise RuntimeError(
                f"{type(self.backend.optimizer).__name__} steps inside the backward pass, as layer-wise GaLore does, "
                "where replay cannot run. Use an optimizer that steps afterwards, or set rehearsal_weight=0."
            )
        runtime, parameter_ids = step.state.runtime, self.backend.parameter_ids
        gradient = runtime.pending_replay_gradient
        if gradient is None or parameter_ids.isdisjoint(map(id, gradient.direction)):
            batch_shape = replay.observer.get_batch_shape(step.state.missed_step_detector.backward_pass_count)
            replay.observer.clear_batches()
            replicas, seed = runtime.replicas, step.state.config.seed
            uses_backward = replicas.allows_extra_backward_pass()
            gradient = compute_replay_gradient(replay, batch_shape, seed, step.step_index, replicas, uses_backward)
        remaining = [parameter for parameter in gradient.direction if id(parameter) not in parameter_ids]
        runtime.pending_replay_gradient = gradient.select_parameters(remaining) if remaining else None
        return gradient


class ParameterSnapshot:
    """The weights of one of the optimizer's parameter groups before its update."""

    def __init__(self, backend: OptimizerBackend, parameters: list[nn.Parameter]) -> None:
        self.backend, self.parameters = backend, parameters
        self.initial_weights = clone_tensors(backend.get_weights(parameters))

    def apply_polyak_steps(self, weighted_gradients: list[tuple[ReplayGradient, float]]) -> None:
        """Take a step for each gradient and its `rehearsal_weight`. This consumes the snapshot and the gradients.

        The group's own update bounds each step. So it follows the group's learning rate, and a skipped step adds none.
        """
        weights = self.backend.get_weights(self.parameters)
        shards = dict(zip(self.parameters, map(get_local_shard, weights), strict=True))
        foreach_sub_([*map(get_local_shard, self.initial_weights)], [*shards.values()])
        max_length = _MAX_POLYAK_RATIO * compute_total_norm(self.initial_weights)
        for gradient, weight in weighted_gradients:
            if parameters := [parameter for parameter in self.parameters if parameter in gradient.direction]:
                group_shards = [shards[parameter] for parameter in parameters]
                gradient.select_parameters(parameters).apply_polyak_step(group_shards, weight, max_length)
        self.backend.set_weights(self.parameters, weights)
