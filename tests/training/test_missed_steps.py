"""Updates that bypass the pipeline raise, also after steps that did not."""

import pytest
import torch

from gola_peft import drift, orthogonal_loss

from ..helpers import get_trainable_parameters, train_model
from .calibrated import OLD_TOKENS, build_calibrated, compute_loss, set_rehearsal_weight


def update_manually(model, step_count, adds_orthogonal_loss=False):
    for _ in range(step_count):
        model.zero_grad()
        loss = compute_loss(model, OLD_TOKENS + 32)
        (loss + orthogonal_loss(model) if adds_orthogonal_loss else loss).backward()
        for parameter in get_trainable_parameters(model):
            parameter.data -= 3e-3 * parameter.grad.sign()


def test_manual_updates_after_optimizer_steps_raise():
    model = train_model(build_calibrated())
    with pytest.raises(RuntimeError, match="orthogonal_loss"):
        update_manually(model, 5)


def test_manual_updates_with_orthogonal_loss_after_optimizer_steps_replay():
    def measure_drift(rehearsal_weight):
        model = build_calibrated(lora={"modules_to_save": ["lm_head"]})
        optimizer = torch.optim.SGD(get_trainable_parameters(model), 0)
        update_manually(set_rehearsal_weight(train_model(model, 1, optimizer), rehearsal_weight), 30, True)
        return drift(model)

    assert measure_drift(4) < measure_drift(0) / 2


def test_longer_accumulation_and_edits_between_steps_do_not_raise():
    model = build_calibrated()
    optimizer = torch.optim.SGD(get_trainable_parameters(model), 0.1)
    for micro_batch_count in (1, 4, 2, 7):
        for _ in range(micro_batch_count):
            compute_loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        for parameter in get_trainable_parameters(model):
            parameter.data.mul_(0.99)
    assert drift(model) > 0
