"""AdapterTrainingState: the data that one adapter's training reads and writes. The tuner creates it."""

import copy
import weakref
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..config import GOLAConfig, HubLocation
from ..distillation.buffer import ReplayBuffer
from ..layers.weight import PartitionedLoraWeight
from ..utils.triggers import Trigger, fire_trigger
from .backends import MasterWeightBackend
from .batch_observer import BatchShapeObserver
from .missed_steps import MissedStepDetector
from .replay_gradient import ReplayGradient
from .replicas import Replicas

# Ordered, because sharded adapters gather their weights, and every process must do so in the same order.
_registered_states: "weakref.WeakKeyDictionary[AdapterTrainingState, None]" = weakref.WeakKeyDictionary()


@dataclass(eq=False, repr=False)
class ReplayState:
    """The buffer of every calibration so far, and the model that replays them.

    A deep copy and a spawned process receive it. Any other pickle holds None instead, since it may be published.
    """

    model: nn.Module
    observer: BatchShapeObserver
    buffers: list[ReplayBuffer]

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplayState":
        replay_copy = memo[id(self)] = object.__new__(ReplayState)
        vars(replay_copy).update(copy.deepcopy(vars(self), memo))
        return replay_copy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


ForkingPickler.register(ReplayState, lambda replay: (object.__new__, (ReplayState,), vars(replay)))


@dataclass(eq=False, repr=False)
class ExplicitLossState:
    """What `orthogonal_loss` stores between calls.

    Args:
        penalized_indices: The factors whose gradients already contain the penalty.
        is_gradient_pending: Whether the loss has been backpropagated and its gradient is not yet accumulated.
        zero_grad_hook_handle: The hook that detects `zero_grad` between the backward pass and the step.
        initial_ranks: A copy of the redundant ranks, kept until it is known what updates them.
        backend: Set once the ranks have changed without a visible optimizer step.
    """

    penalized_indices: set[int] = field(default_factory=set)
    is_gradient_pending: bool = False
    zero_grad_hook_handle: RemovableHandle | None = None
    initial_ranks: list[Tensor] = field(default_factory=list)
    backend: MasterWeightBackend | None = None


@dataclass(eq=False, repr=False)
class RuntimeState:
    """The part of the state that belongs to one model object in one process. A copy of it is empty.

    Args:
        penalties: The latest penalty, in one part for each optimizer, keyed by that optimizer's first factor.
        optimizers: Those that have stepped on the adapter.
        stepped_parameter_ids: The parameters that have taken the current step, where several optimizers share it.
        pending_replay_gradient: The part of the latest replay gradient that belongs to other optimizers.
        loaded_checksum: The checksum of the crucial ranks in the checkpoint that was loaded, or 0.
        is_prepared: Whether `prepare_adapter` has run since the last calibration or DDP wrapping.
    """

    penalties: dict[int, Tensor] = field(default_factory=dict)
    optimizers: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)
    replicas: Replicas = field(default_factory=Replicas)
    explicit_loss: ExplicitLossState = field(default_factory=ExplicitLossState)
    stepped_parameter_ids: set[int] = field(default_factory=set)
    pending_replay_gradient: ReplayGradient | None = None
    loaded_checksum: int = 0
    is_prepared: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RuntimeState, ()


@dataclass(eq=False, repr=False)
class AdapterTrainingState:
    """One adapter's training state.

    Args:
        factors: A and B of each adapted layer, in that order.
        source: The adapter's directory or Hub location, which may hold its tokenizer.
        step: The number of steps taken. It seeds the penalty's sampling and the replay schedule.
        calibration_ids: Every calibration that the adapter has had and not dropped, oldest first. `replay` may lack
            those from before it was saved.
        restored_paths: The replay buffer files that were read.
        has_untrained_head: Whether a head in `modules_to_save` got no weights from the source LoRA.
    """

    adapter_name: str
    config: GOLAConfig
    factors: list[PartitionedLoraWeight]
    source: Path | HubLocation | None = None
    step: int = 0
    replay: ReplayState | None = None
    calibration_ids: list[str] = field(default_factory=list)
    restored_paths: set[Path] = field(default_factory=set)
    has_untrained_head: bool = False
    runtime: RuntimeState = field(default_factory=RuntimeState)
    missed_step_detector: MissedStepDetector = field(init=False)

    def __post_init__(self) -> None:
        self.missed_step_detector = MissedStepDetector(self.factors, self.requires_steps)
        register_adapter(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        register_adapter(self)

    @property
    def has_projectors(self) -> bool:
        return any(factor.directions is not None for factor in self.factors)

    def match_buffers(self) -> list[ReplayBuffer | None]:
        """Return the buffer of each entry of `calibration_ids`, or None where it is missing."""
        unmatched = [] if self.replay is None else list(self.replay.buffers)
        matches: list[ReplayBuffer | None] = []
        for calibration_id in self.calibration_ids:
            buffer = next((buffer for buffer in unmatched if buffer.calibration_id == calibration_id), None)
            matches.append(buffer)
            if buffer is not None:
                unmatched.remove(buffer)
        return matches

    def get_active_replay(self) -> ReplayState | None:
        """Return `replay` if it is enabled and its model still runs this adapter."""
        if self.replay is None or not self.config.rehearsal_weight:
            return None
        layer = self.replay.observer.layer
        is_active = self.adapter_name in layer.active_adapters and not layer.disable_adapters
        return self.replay if is_active and self.factors[0] in self.replay.model.modules() else None

    def list_replayed_parameters(self) -> list[nn.Parameter]:
        """Return everything trainable in the replaying model, heads and biases included."""
        if (replay := self.get_active_replay()) is None:
            return []
        return [parameter for parameter in replay.model.parameters() if parameter.requires_grad]

    def discard_replay(self) -> None:
        """Release the replay buffers. The observer's hooks would otherwise keep them in the base model."""
        if self.replay is not None:
            self.replay.observer.remove_hooks()
            self.replay = None

    def requires_steps(self) -> bool:
        """Return whether training would be wrong if the pipeline did not see the optimizer's steps."""
        return bool(self.config.orth_weight) or self.get_active_replay() is not None or self.has_projectors

    def clear_step_history(self) -> None:
        """Accept that the weights were replaced without a step, by loading or repartitioning."""
        self.missed_step_detector.clear_snapshot()
        runtime = self.runtime
        runtime.explicit_loss.initial_ranks = []
        runtime.pending_replay_gradient, runtime.stepped_parameter_ids, runtime.loaded_checksum = None, set(), 0


def register_adapter(state: AdapterTrainingState) -> None:
    """Make the state visible to the optimizer hooks, which have no other way to find a model."""
    fire_trigger(Trigger.ADAPTER_CREATION)
    _registered_states[state] = None


def list_registered_states() -> list[AdapterTrainingState]:
    return list(_registered_states)
