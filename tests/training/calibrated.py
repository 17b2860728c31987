"""Small calibrated models."""

import torch
from peft import get_peft_model

from gola_peft import from_lora
from gola_peft.training.replay_pass import compute_replay_gradient
from gola_peft.training.replicas import Replicas

from ..helpers import TOKENS, build_llama, build_trained_lora, get_state, get_trainable_parameters

OLD_TOKENS = torch.randint(3, 30, (32, 10), generator=torch.Generator().manual_seed(1))


def build_calibrated(base=build_llama, lora=None, examples=({"input_ids": OLD_TOKENS},), **overrides):
    source_lora = build_trained_lora(base(), **lora or {"task_type": "CAUSAL_LM"})
    return get_peft_model(base(), from_lora(source_lora, calibration=list(examples), **overrides))


def set_rehearsal_weight(model, rehearsal_weight):
    """Set `rehearsal_weight` after calibration. Calibrating with weight 0 would add gradient projection."""
    model.peft_config["default"].rehearsal_weight = rehearsal_weight
    return model


def sample_noise(*shape, shift=0.0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(int(10 * shift))) + shift


def compute_loss(model, input_ids=TOKENS):
    return model(input_ids=input_ids, labels=input_ids).loss


def build_drifted(**overrides):
    """Build a calibrated model with perturbed weights. At zero drift the replay gradient is only rounding error."""
    model = build_calibrated(**overrides)
    with torch.no_grad():
        for parameter in get_trainable_parameters(model):
            parameter.add_(sample_noise(*parameter.shape), alpha=0.02)
    return model


def run_replay_pass(model):
    """Return the ReplayGradient of the first step."""
    replay = get_state(model).replay
    batch_shape = replay.observer.get_batch_shape(1)
    return compute_replay_gradient(replay, batch_shape, seed=0, step=0, replicas=Replicas(), uses_backward=True)
