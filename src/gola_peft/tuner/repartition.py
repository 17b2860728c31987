"""repartition: choose a live adapter's crucial ranks again, and calibrate it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..calibration.calibrator import CalibrationResult, Calibrator
from ..calibration.padding import get_transformers_model
from ..calibration.tokenization import CalibrationTokenizer
from ..config import UNKNOWN_CALIBRATION_ID, validate_partitionable
from ..distillation.buffer import ReplayBuffer
from ..layers.weight import PartitionedLoraWeight, get_factors
from ..training.batch_observer import BatchShapeObserver
from ..training.state import AdapterTrainingState, ReplayState
from ..utils.distributed import is_managed_by_deepspeed
from ..utils.internals.peft_internals import get_adapted_layers
from ..utils.internals.torch_internals import get_compiled_original, is_fsdp_managed
from .layout import replace_ranks
from .replay_buffers import restore_buffers
from .training_states import get_single_active_state


def repartition(
    model: nn.Module,
    calibration: Any = None,
    *,
    tokenizer: Any = None,
    replay_buffer: str | os.PathLike[str] | None = None,
    directions: int | None = None,
    optimizer: Optimizer | None = None,
) -> None:
    """Partition the active GOLA adapter again from its current weights. The model's outputs do not change.

    An adapter without crucial ranks gets new parameters, so call this before making an optimizer, or pass yours.

    Args:
        model: A GOLA model. Once it is wrapped for DDP, every process must make the call.
        calibration: Unlabelled examples of the task to keep, or "self", as for `from_lora`. Earlier calibrations stay
            in force. Without any, the paper's scores choose the ranks.
        tokenizer: The tokenizer or processor for examples that need one, if not the adapter's or its base's.
        replay_buffer: A file from `save_replay_buffer`, whose calibrations are restored before `calibration`.
        directions: The maximum number of input directions that a calibration projects out in each layer. By default
            there are none, or 128 with rehearsal_weight=0.
        optimizer: Gets the new parameters instead of the old ones, whose state it drops.
    """
    if directions is not None and (type(directions) is not int or directions < 1):
        raise ValueError(f"`directions` must be a positive integer, not {directions!r}.")
    with torch.inference_mode(False):
        state = get_single_active_state(model)
        plan_repartition(model, state, calibration, tokenizer, replay_buffer, directions).apply(optimizer)


class RepartitionPlan(NamedTuple):
    """A repartition that is computed but not applied, so that an error leaves the model unchanged."""

    model: nn.Module
    state: AdapterTrainingState
    result: CalibrationResult
    restored_path: Path | None

    def apply(self, optimizer: Optimizer | None = None) -> None:
        """Replace the ranks, and drop their optimizer state, which belongs to the previous ranks."""
        factors = self.state.factors
        old_parameters = [factor.redundant for factor in factors]
        replace_ranks(self.model, self.state, self.result.ranks)
        self.apply_calibration()
        optimizers = set(self.state.runtime.optimizers)
        if optimizer is not None:
            optimizers.add(optimizer)
            replacements = dict(zip(old_parameters, (factor.redundant for factor in factors), strict=True))
            for group in optimizer.param_groups:
                group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
        for stepped_optimizer in optimizers:
            for parameter in old_parameters:
                stepped_optimizer.state.pop(parameter, None)

    def apply_calibration(self) -> None:
        """Install the projectors, and add the replay buffers after any earlier ones. The ranks stay as they are."""
        state, result = self.state, self.result
        for factor, projector in result.projectors.items():
            factor.set_projector(projector)
        state.runtime.is_prepared = False
        if self.restored_path is not None:
            state.restored_paths.add(self.restored_path.resolve())
        for buffer in result.buffers:
            _add_buffer(state, _unwrap_model(self.model), buffer)


def plan_repartition(
    model: nn.Module,
    state: AdapterTrainingState,
    examples: Any,
    tokenizer: Any,
    replay_buffer: str | os.PathLike[str] | None = None,
    direction_count: int | None = None,
) -> RepartitionPlan:
    inner_model, factors_by_layer = _unwrap_model(model), get_partitionable_layers(model, state)
    calibration_tokenizer = CalibrationTokenizer(get_transformers_model(inner_model), tokenizer, state.source)
    path = None if replay_buffer is None else Path(replay_buffer).expanduser()
    restored_buffers = [] if path is None else restore_buffers(path, inner_model, state, calibration_tokenizer)
    calibrator = Calibrator(inner_model, state, factors_by_layer)
    result = calibrator.calibrate(examples, calibration_tokenizer, restored_buffers, direction_count)
    return RepartitionPlan(model, state, result, path)


def _add_buffer(state: AdapterTrainingState, model: nn.Module, buffer: ReplayBuffer) -> None:
    """Supply a missing calibration that has the same or unknown examples, or else append a new one."""
    missing_indices: dict[str, int] = {}
    for index, match in enumerate(state.match_buffers()):
        if match is None:
            missing_indices.setdefault(state.calibration_ids[index], index)
    index = missing_indices.get(buffer.calibration_id, missing_indices.get(UNKNOWN_CALIBRATION_ID, -1))
    if index < 0:
        state.calibration_ids.append(buffer.calibration_id)
    else:
        state.calibration_ids[index] = buffer.calibration_id

    buffers = [buffer]
    if state.replay is not None:
        state.replay.observer.remove_hooks()
        buffers = [*state.replay.buffers, buffer]
    base_model = model.get_base_model() if isinstance(model, PeftModel) else model
    observer = BatchShapeObserver(base_model, buffer.observed_layer, buffer.max_sample_size)
    state.replay = ReplayState(model, observer, buffers)
    state.replay.buffers = [match for match in state.match_buffers() if match is not None]  # oldest first


def get_partitionable_layers(
    model: nn.Module, state: AdapterTrainingState
) -> dict[nn.Module, list[PartitionedLoraWeight]]:
    """Return A and B of each adapted layer, or raise if the ranks of one cannot be reordered."""
    validate_partitionable(state.config, f"Adapter '{state.adapter_name}'")
    factors_by_layer = {}
    for name, layer in get_adapted_layers(model, state.adapter_name).items():
        factors_by_layer[layer] = get_factors(layer, state.adapter_name)
        a, b = (factor.redundant for factor in factors_by_layer[layer])
        if isinstance(a, DTensor) or a.ndim < 2 or is_managed_by_deepspeed(a) or is_fsdp_managed(layer):
            raise ValueError(f"{name} is sharded. Call repartition before wrapping the model for FSDP or DeepSpeed.")
        if len(a) != b.shape[1]:
            raise ValueError(f"{name} is a grouped convolution, whose ranks cannot be reordered. Do not target it.")
    return factors_by_layer


def _unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module that takes the examples as keyword inputs."""
    while isinstance(model, DistributedDataParallel | nn.DataParallel) or get_compiled_original(model) is not None:
        (model,) = model.children()
    if hasattr(type(model), "transformers_model"):  # a SentenceTransformer, whose forward takes one dict
        return get_transformers_model(model)
    return model
