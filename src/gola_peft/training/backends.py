"""Where an optimizer keeps the gradients and the weights that it updates."""

from abc import ABC, abstractmethod
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..layers.weight import PartitionedLoraWeight
from ..utils.internals import deepspeed_internals
from ..utils.internals.torch_internals import call_after_backward_pass
from .replay_gradient import ReplayGradient

Gradients = dict[nn.Parameter, Tensor]  # parameters without a gradient are absent


class OptimizerBackend(ABC):
    """An optimizer whose steps are visible to `OptimizerStepPipeline`.

    Args:
        parameter_groups: The model's parameters that this step updates, in the optimizer's groups.
    """

    def __init__(self, optimizer: Optimizer, parameter_groups: list[list[nn.Parameter]]) -> None:
        self.optimizer, self.parameter_groups = optimizer, parameter_groups
        self.parameter_ids = {id(parameter) for group in parameter_groups for parameter in group}

    @abstractmethod
    def get_gradients(self) -> Gradients:
        """Return the gradients. Changes to them take effect at `set_gradients` or earlier."""

    @abstractmethod
    def set_gradients(self, gradients: Gradients) -> None: ...

    @abstractmethod
    def get_weights(self, parameters: list[nn.Parameter]) -> list[Tensor]:
        """Return the tensors that the optimizer updates. Changes to them take effect at `set_weights` or earlier."""

    @abstractmethod
    def set_weights(self, parameters: list[nn.Parameter], weights: list[Tensor]) -> None: ...


class TorchBackend(OptimizerBackend):
    """A torch optimizer on the model's own parameters, also under DDP and FSDP2. Tensors are modified in place."""

    def get_gradients(self) -> Gradients:
        parameters = (parameter for group in self.parameter_groups for parameter in group)
        return {parameter: gradient for parameter in parameters if (gradient := parameter.grad) is not None}

    def set_gradients(self, gradients: Gradients) -> None:
        pass

    def get_weights(self, parameters: list[nn.Parameter]) -> list[Tensor]:
        return list(parameters)

    def set_weights(self, parameters: list[nn.Parameter], weights: list[Tensor]) -> None:
        pass


class DeepSpeedZeroBackend(OptimizerBackend):
    """ZeRO stage 1 or 2, where each process holds a partition of the gradients and of the float32 master weights.

    Every getter is a collective operation, so all processes must call them in the same order.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, deepspeed_internals.get_partitioned_groups(optimizer))
        deepspeed_internals.link_partitions(optimizer)

    def get_gradients(self) -> Gradients:
        parameters = (parameter for group in self.parameter_groups for parameter in group)
        return {parameter: deepspeed_internals.gather_gradient(parameter) for parameter in parameters}

    def set_gradients(self, gradients: Gradients) -> None:
        for parameter, gradient in gradients.items():
            deepspeed_internals.set_gradient(parameter, gradient)

    def get_weights(self, parameters: list[nn.Parameter]) -> list[Tensor]:
        return [deepspeed_internals.get_master_weight(parameter) for parameter in parameters]

    def set_weights(self, parameters: list[nn.Parameter], weights: list[Tensor]) -> None:
        for parameter, weight in zip(parameters, weights, strict=True):
            deepspeed_internals.set_master_weight(parameter, weight)


class MasterWeightBackend:
    """Updates that no hook sees: an optimizer on its own master weights, or hand-written ones.

    The stages then run within the backward pass of `orthogonal_loss`, and there is no Polyak step.

    Args:
        initial_ranks: Each factor's redundant ranks before the first such update. They become the anchors.
    """

    def __init__(self, initial_ranks: list[Tensor]) -> None:
        self._initial_ranks = initial_ranks

    def add_replay_gradient(self, replay_gradient: ReplayGradient, weight: float) -> None:
        """Add to each parameter's gradient as this backward pass delivers it, scaled by that gradient's own norm."""

        def modify_gradient(parameter_gradient: ReplayGradient, task_gradient: Tensor) -> Tensor:
            total = task_gradient.clone()
            parameter_gradient.add_scaled_gradient([total], weight, has_polyak_step=False)
            return total

        def remove_hooks() -> None:
            for handle in handles:
                handle.remove()

        handles: list[RemovableHandle] = [
            parameter.register_hook(partial(modify_gradient, replay_gradient.select_parameters([parameter])))
            for parameter in replay_gradient.direction
        ]
        call_after_backward_pass(remove_hooks)

    def anchor_projectors(self, factors: list[PartitionedLoraWeight]) -> None:
        """Make the layers project their updates in their forward pass.

        This waits for the end of the backward pass, because checkpointed blocks must repeat their forward pass exactly.
        """

        def set_anchors() -> None:
            for factor, anchor in zip(factors, self._initial_ranks, strict=False):
                if (projector := factor.get_projector()) is not None:
                    factor.set_projector(projector, anchor)
            self._initial_ranks = []

        call_after_backward_pass(set_anchors)
