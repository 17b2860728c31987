"""The replay gradient and the Polyak step follow their formulas, and preserve zero updates."""

import pytest
import torch
from torch import nn

from gola_peft.training.backends import TorchBackend
from gola_peft.training.replay import ParameterSnapshot
from gola_peft.training.replay_gradient import ReplayGradient

from ..helpers import TOKENS, build_llama, get_trainable_parameters
from .calibrated import build_calibrated, build_drifted, compute_loss, run_replay_pass, set_rehearsal_weight

SAVED_HEAD_SETTINGS = {"modules_to_save": ["lm_head"]}


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def sample_replay_gradient(seed, distillation_loss, prediction_count=1, gradient_scale=1.0):
    """Return random parameters, a flat distillation gradient, and its ReplayGradient at loss scale 8."""
    torch.manual_seed(seed)
    parameters = [nn.Parameter(torch.randn(shape)) for shape in ((3, 5), (7,), (2, 2))]
    gradients = [gradient_scale * torch.randn_like(parameter) for parameter in parameters]
    scaled_gradients = {parameter: 8 * gradient for parameter, gradient in zip(parameters, gradients, strict=True)}
    return (
        parameters,
        flatten_tensors(gradients),
        ReplayGradient.from_gradients(
            torch.tensor(distillation_loss), torch.tensor(prediction_count), scaled_gradients, 8
        ),
    )


@pytest.mark.parametrize("seed", range(10))
@torch.no_grad()
def test_replay_gradient_and_polyak_step_match_formulas(seed):
    distillation_loss, rehearsal_weight, prediction_count = (
        (0.05, 0.7, 9.0)[seed % 3],
        (0.25, 1, 1, 3)[seed % 4],
        (1, 2, 5, 16, 100)[seed % 5],
    )
    parameters, gradient, replay_gradient = sample_replay_gradient(seed, distillation_loss, prediction_count)
    task_gradients = [torch.randn_like(tensor) for tensor in parameters]
    task_gradient, weights_before = flatten_tensors(task_gradients), flatten_tensors(parameters)
    full_replay_term = (
        rehearsal_weight * min((distillation_loss / 0.12) ** 0.5, 1) * task_gradient.norm() * gradient / gradient.norm()
    )
    replay_gradient.add_scaled_gradient(
        uncorrected_gradients := [tensor.clone() for tensor in task_gradients], rehearsal_weight, has_polyak_step=False
    )
    replay_gradient.add_scaled_gradient(task_gradients, rehearsal_weight)
    torch.testing.assert_close(flatten_tensors(uncorrected_gradients), task_gradient + full_replay_term)
    torch.testing.assert_close(
        flatten_tensors(task_gradients), task_gradient + min(prediction_count / 16, 1) ** 0.25 * full_replay_term
    )

    snapshot = ParameterSnapshot(TorchBackend(None, [parameters]), parameters)
    torch._foreach_add_(parameters, task_gradients, alpha=-(1e-3, 1)[seed // 5])
    weights_after_step = flatten_tensors(parameters)
    snapshot.apply_polyak_steps([(replay_gradient, rehearsal_weight)])
    step_length = min(rehearsal_weight, 1) * min(
        distillation_loss / gradient.norm(), 2 * (weights_after_step - weights_before).norm()
    )
    torch.testing.assert_close(
        flatten_tensors(parameters), weights_after_step - step_length * gradient / gradient.norm()
    )


@pytest.mark.parametrize("distillation_loss", [0.0, -1e-9, 1.0])
@torch.no_grad()
def test_zero_replay_gradient_changes_nothing(distillation_loss):
    parameters, _, replay_gradient = sample_replay_gradient(0, distillation_loss, gradient_scale=0.0)
    replay_gradient.add_scaled_gradient(task_gradients := [torch.ones_like(tensor) for tensor in parameters], 1)
    snapshot = ParameterSnapshot(TorchBackend(None, [parameters]), parameters)
    torch._foreach_add_(parameters, 1)
    weights_after_step = flatten_tensors(parameters)
    snapshot.apply_polyak_steps([(replay_gradient, 1)])
    assert (flatten_tensors(task_gradients) == 1).all() and torch.equal(flatten_tensors(parameters), weights_after_step)


def test_replay_direction_is_float32_for_float16_model():
    """A GPU scales a tensor in that tensor's own precision."""
    replay_gradient = run_replay_pass(build_calibrated().half())
    assert {tensor.dtype for tensor in replay_gradient.direction.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("head", "task_type", "expected_count"), [("CausalLM", "CAUSAL_LM", 10), ("SequenceClassification", "SEQ_CLS", 1)]
)
def test_prediction_count_is_per_token_for_lm_and_one_for_classifier(head, task_type, expected_count):
    model = build_calibrated(lambda: build_llama(head), {"task_type": task_type})
    assert run_replay_pass(model).prediction_count == expected_count


def test_classifier_step_has_replay_gradient_and_no_polyak_step():
    model = build_drifted(
        base=lambda: build_llama("SequenceClassification"), lora={"task_type": "SEQ_CLS"}, orth_weight=0
    )
    parameters = get_trainable_parameters(model)
    model(input_ids=TOKENS).logits.sin().sum().backward()
    task_gradient, weights_before = (
        flatten_tensors(parameter.grad for parameter in parameters),
        flatten_tensors(parameters),
    )
    distillation_loss = run_replay_pass(model).loss
    torch.optim.SGD(parameters, 1).step()
    gradient = flatten_tensors(parameter.grad for parameter in parameters)
    expected_ratio = min((distillation_loss.item() / 0.12) ** 0.5, 1)
    assert (gradient - task_gradient).norm() / task_gradient.norm() == pytest.approx(expected_ratio, rel=1e-3)
    torch.testing.assert_close(flatten_tensors(parameters), weights_before - gradient)


class ReevaluatingSGD(torch.optim.SGD):
    """Evaluates its closure again after the update, as LBFGS does."""

    def step(self, closure):
        closure()
        super().step()
        self.weights_after_step = flatten_tensors(self.param_groups[0]["params"])
        closure()


def test_polyak_step_uses_last_replay_and_is_bounded_by_full_update():
    """Only the head trains, so neither the penalty nor the projector affects the step."""
    model = set_rehearsal_weight(build_drifted(lora=SAVED_HEAD_SETTINGS), 0.5)
    *lora_parameters, head = get_trainable_parameters(model)
    for parameter in lora_parameters:
        parameter.requires_grad_(False)
    weights_before, optimizer, task_gradients = flatten_tensors([head]), ReevaluatingSGD([head], 1e-3), []

    def closure():
        optimizer.zero_grad()
        compute_loss(model).backward()
        task_gradients.append(flatten_tensors([head.grad]))

    optimizer.step(closure)
    polyak_update = optimizer.weights_after_step - flatten_tensors([head])
    assert torch.cosine_similarity(polyak_update, flatten_tensors([head.grad]) - task_gradients[-1], 0) > 0.999
    assert polyak_update.norm() / (optimizer.weights_after_step - weights_before).norm() == pytest.approx(
        0.5 * 2, rel=1e-2
    )


def test_group_with_zero_learning_rate_is_not_updated():
    model = build_drifted(lora=SAVED_HEAD_SETTINGS)
    *lora_parameters, head = get_trainable_parameters(model)
    weights_before = flatten_tensors(lora_parameters), flatten_tensors([head])
    compute_loss(model).backward()
    torch.optim.AdamW([{"params": lora_parameters}, {"params": [head], "lr": 0}]).step()
    assert not torch.equal(flatten_tensors(lora_parameters), weights_before[0]) and torch.equal(
        flatten_tensors([head]), weights_before[1]
    )


def test_nested_optimizer_step_preserves_polyak_step():
    def run_step(is_nested):
        model = build_drifted(lora=SAVED_HEAD_SETTINGS)
        *lora_parameters, head = get_trainable_parameters(model)
        inner_optimizer = torch.optim.SGD([head], 0.1)

        class OuterSGD(torch.optim.SGD):
            def step(self):
                super().step()
                if is_nested:
                    inner_optimizer.step()

        compute_loss(model).backward()
        OuterSGD(lora_parameters, 0.1).step()
        if not is_nested:
            inner_optimizer.step()
        return flatten_tensors(get_trainable_parameters(model))

    assert torch.equal(run_step(True), run_step(False))


def test_overflow_skips_polyak_step():
    model, scaler = build_drifted(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(get_trainable_parameters(model), 0.1, fused=True)
    weights_before = flatten_tensors(get_trainable_parameters(model))
    scaler.scale(compute_loss(model) * torch.inf).backward()
    scaler.step(optimizer)
    assert torch.equal(flatten_tensors(get_trainable_parameters(model)), weights_before)
