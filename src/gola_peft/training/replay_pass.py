"""Replay a step's samples, and compute the gradient of the distillation loss."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from ..distillation.schedule import ReplayPass, schedule_passes
from ..utils.distributed import average_over_shards, get_local_shard
from ..utils.internals.torch_internals import foreach_add_
from ..utils.modules import eval_mode, get_float_dtype, get_input_device
from ..utils.patching import override_attributes
from .batch_observer import BatchShape
from .replay_gradient import ReplayGradient
from .replicas import Replicas
from .state import ReplayState

_HIDDEN_STATE_WEIGHT = 10
_TEMPERATURE = 3  # at 1, a confident prediction would lose its whole margin before the loss grew
_CLASSIFIER_TEMPERATURE = 1
_FLOAT16_LOSS_SCALE = 256


def compute_replay_gradient(
    replay: ReplayState, batch_shape: BatchShape, seed: int, step: int, replicas: Replicas, uses_backward: bool
) -> ReplayGradient:
    """Replay the samples that are scheduled for `step`. The parameters' `grad` attributes are left unchanged.

    Args:
        uses_backward: True calls `backward`, which FSDP2 and reentrant checkpointing need. False calls
            `autograd.grad`, which does not run the gradient hooks of DeepSpeed or of a static DDP graph.
    """
    model, autocast_dtype = replay.model, batch_shape.autocast_dtype
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    passes = schedule_passes(replay.buffers, *_agree_on_sizes(batch_shape, parameters), seed, step)
    loss_scale = _FLOAT16_LOSS_SCALE if torch.float16 in (autocast_dtype, get_float_dtype(model)) else 1
    losses: list[Tensor] = []
    gradients: list[Tensor] = []
    with torch.enable_grad(), eval_mode(model), override_attributes(replay.observer.list_paused_attributes()):
        for replay_pass in passes:
            losses.append(loss_scale * replay_pass.weight * _compute_loss(model, replay_pass, autocast_dtype))
            pass_gradients = _compute_gradients(losses[-1], parameters, uses_backward)
            if gradients:
                foreach_add_([*map(get_local_shard, gradients)], [*map(get_local_shard, pass_gradients)])
            else:
                gradients = pass_gradients

    loss = torch.stack(losses).detach().float().sum() / loss_scale
    if loss_scale != 1:  # float16 may have overflowed
        loss, gradients = loss.nan_to_num(0, 0), [gradient.nan_to_num(0, 0, 0) for gradient in gradients]
    prediction_total = sum(replay_pass.batch.count_predictions(replay_pass.indices) for replay_pass in passes)
    statistics = torch.stack([loss, torch.full_like(loss, prediction_total)])
    replicas.average_tensors_([statistics, *gradients])
    loss, prediction_count = average_over_shards(statistics, gradients)
    gradients_by_parameter = dict(zip(parameters, gradients, strict=True))
    replay_gradient = ReplayGradient.from_gradients(loss, prediction_count, gradients_by_parameter, loss_scale)
    return replay_gradient._replace(is_classifier=all(replay_pass.buffer.is_classifier for replay_pass in passes))


def _agree_on_sizes(batch_shape: BatchShape, parameters: list[nn.Parameter]) -> tuple[float, float]:
    """Return the total and the micro-batch size. Under FSDP2, all processes must run the same number of passes."""
    sizes = torch.tensor([batch_shape.total_size, batch_shape.micro_batch_size], dtype=torch.float32, device="cpu")
    total_size, micro_batch_size = average_over_shards(sizes, parameters).tolist()
    return total_size, micro_batch_size


def _compute_loss(model: nn.Module, replay_pass: ReplayPass, autocast_dtype: torch.dtype | None) -> Tensor:
    buffer, batch, indices, _ = replay_pass
    temperature = _CLASSIFIER_TEMPERATURE if buffer.is_classifier else _TEMPERATURE
    with nullcontext() if autocast_dtype is None else torch.autocast(get_input_device(model).type, autocast_dtype):
        losses = batch.compute_losses(model, buffer.features, indices, temperature)
    terms = [torch.stack(losses.outputs).mean()] if losses.outputs else []
    if losses.hidden_states:
        terms.append(_HIDDEN_STATE_WEIGHT * torch.stack(losses.hidden_states).mean())
    return sum(terms[1:], terms[0])


def _compute_gradients(loss: Tensor, parameters: list[nn.Parameter], uses_backward: bool) -> list[Tensor]:
    """Return float32 gradients, with zeros for unused parameters so that replicas exchange the same tensors."""
    gradients: list[Tensor | None]
    if uses_backward:
        task_gradients = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            loss.backward()
            gradients = [parameter.grad for parameter in parameters]
        finally:
            for parameter, task_gradient in zip(parameters, task_gradients, strict=True):
                parameter.grad = task_gradient
    else:
        gradients = list(torch.autograd.grad(loss, parameters, allow_unused=True))
    return [
        (torch.zeros_like(parameter) if gradient is None else gradient).float()
        for parameter, gradient in zip(parameters, gradients, strict=True)
    ]
