"""The interface of a pipeline stage, and one adapter's part in a step."""

from typing import NamedTuple

from torch import Tensor

from .backends import Gradients, OptimizerBackend
from .state import AdapterTrainingState


class AdapterStep(NamedTuple):
    """One adapter in one optimizer's step.

    Args:
        factor_indices: The factors that this optimizer updates. Empty if it holds only a head, for example.
        step_index: The zero-based index of the step.
    """

    state: AdapterTrainingState
    factor_indices: list[int]
    step_index: int

    def select_factor_gradients(self, gradients: Gradients) -> dict[int, Tensor]:
        """Return the gradients of this step's factors, by factor index."""
        parameters = {index: self.state.factors[index].get_redundant() for index in self.factor_indices}
        return {index: gradients[parameter] for index, parameter in parameters.items() if parameter in gradients}


class StepStage:
    """One modification of an optimizer step. It is constructed before the optimizer changes any weight."""

    def __init__(self, backend: OptimizerBackend, steps: list[AdapterStep]) -> None:
        self.backend, self.steps = backend, steps

    def modify_gradients(self, gradients: Gradients) -> None:
        """Run before the optimizer's update, and again after each evaluation of a closure."""

    def modify_weights(self) -> None:
        """Run after the optimizer's update."""
