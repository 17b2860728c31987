"""OutputHandler, and the selection of the outputs to distil."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from ...utils.internals.torch_internals import tree_leaves
from ..targets import TeacherTarget

_handlers: list["OutputHandler"] = []


class OutputHandler(ABC):
    """Matches, compresses and compares one type of output. Defining a subclass registers it.

    Where several handlers match an output, the most derived one is used. A fallback is used only if no other matches.

    Attributes:
        output_priorities: The names of the outputs that this handler accepts, with a priority for each. Of a model's
            named outputs, only those with the lowest number are distilled.
        is_fallback: Whether this handler takes the outputs that no other matches.
    """

    output_priorities: ClassVar[Mapping[str, int]] = {}
    is_fallback: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        _handlers.append(cls())
        _handlers.sort(key=lambda handler: (handler.is_fallback, -len(type(handler).__mro__)))

    def matches_output(self, name: str, output: Tensor, model_config: Any) -> bool:
        """Return whether this handler applies. `model_config` is a transformers model's config, or None."""
        return name in self.output_priorities

    @abstractmethod
    def compress_teacher_output(self, output: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the `values` and `classes` of a `TeacherTarget`, on the CPU.

        Args:
            output: Shape (sample_count, kept_count, channel_count).
        """

    @abstractmethod
    def compute_position_losses(self, output: Tensor, target: TeacherTarget, temperature: float) -> Tensor:
        """Return the loss at each position, with shape (sample_count, kept_count).

        Args:
            output: The student's output, with shape (sample_count, kept_count, channel_count).
            target: The teacher's, on the same device.
            temperature: The softmax temperature, for outputs that are distributions.
        """

    def compute_agreement(self, output: Tensor, target: TeacherTarget) -> Tensor | None:
        """Return each sample's fraction of unchanged predictions, or None if the output holds no predictions."""
        return None

    def normalize_targets_(self, targets: list[TeacherTarget]) -> None:  # noqa: B027 - optional
        """Adjust, in place, the weights of one output's targets over all the samples of a calibration."""

    def compute_distillation_loss(self, output: Tensor, target: TeacherTarget, temperature: float = 1) -> Tensor:
        """Return the loss of each sample, with shape (sample_count,)."""
        return (self.compute_position_losses(output, target, temperature) * target.weights).sum(1)


def find_handler(name: str, output: Tensor, model_config: Any) -> OutputHandler:
    return next(
        handler for handler in _handlers if handler.is_fallback or handler.matches_output(name, output, model_config)
    )


def list_float_tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def select_outputs(output: Any) -> dict[str, Tensor]:
    """Return the tensors to distil from a model's return value, by name.

    If no handler matches any of the names, all floating-point tensors are returned, named by their index.
    """
    if isinstance(output, Mapping):
        priorities = {
            name: priority
            for handler in _handlers
            for name, priority in handler.output_priorities.items()
            if list_float_tensors(output.get(name))
        }
        if priorities:
            return {name: output[name] for name in priorities if priorities[name] == min(priorities.values())}
    return {f"output {index}": tensor for index, tensor in enumerate(list_float_tensors(output)) if tensor.ndim}
