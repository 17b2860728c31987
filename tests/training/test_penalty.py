"""The automatic penalty is bounded by the task gradient, and is invariant to the loss scale."""

import pytest
import torch
from peft import get_peft_model
from torch import nn
from torch.nn import functional as F

from gola_peft import from_lora, repartition

from ..helpers import (
    TOKENS,
    build_gola,
    build_llama,
    build_trained_lora,
    compute_literal_penalty,
    compute_outputs,
    compute_relative_error,
    flatten_ranks,
    get_trainable_parameters,
    list_factors,
)

NEW_TOKENS = TOKENS % 30 + 32


def train_on_new_tokens(model, step_count, loss_scale=1.0, learning_rate=1e-3):
    optimizer = torch.optim.AdamW(get_trainable_parameters(model), learning_rate, weight_decay=0, eps=1e-30)
    for _ in range(step_count):
        (loss_scale * model(input_ids=NEW_TOKENS, labels=NEW_TOKENS).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def build_converted_model(is_calibrated):
    model = build_gola(lora={"target_modules": "all-linear"})
    if is_calibrated:
        repartition(model, [{"input_ids": TOKENS % 30}])
    return model


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_zero_task_gradient_leaves_weights_unchanged(is_calibrated):
    assert torch.equal(
        flatten_ranks(train_on_new_tokens(build_converted_model(is_calibrated), 5, loss_scale=0), "redundant"),
        flatten_ranks(build_converted_model(is_calibrated), "redundant"),
    )


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("loss_scale", [2**-14, 2**10])
def test_training_is_invariant_to_loss_scale(loss_scale, is_calibrated):
    outputs_before = compute_outputs(build_converted_model(is_calibrated))
    unscaled_change, scaled_change = (
        compute_outputs(train_on_new_tokens(build_converted_model(is_calibrated), 10, multiplier)) - outputs_before
        for multiplier in (1, loss_scale)
    )
    assert compute_relative_error(scaled_change, unscaled_change) < 1e-4


def test_embedding_columns_of_unseen_tokens_are_unchanged():
    model = build_gola(lora={"target_modules": ["embed_tokens", "q_proj"]})
    lora_a = list_factors(model)[0].redundant
    weight_before = lora_a.detach().clone()
    train_on_new_tokens(model, 20)
    assert (
        torch.equal(lora_a[:, :32], weight_before[:, :32])
        and compute_relative_error(lora_a[:, 32:], weight_before[:, 32:]) > 0.01
    )


@pytest.mark.parametrize("seed", range(6))
def test_penalty_gradient_is_bounded_by_task_gradient(seed):
    model = build_gola(lora={"r": 16}, orth_weight=10.0 ** (seed - 4), seed=seed, orth_channels=8)
    model(input_ids=NEW_TOKENS, labels=NEW_TOKENS).loss.backward()
    task_gradients = [parameter.grad.clone() for parameter in get_trainable_parameters(model)]
    torch.optim.SGD(get_trainable_parameters(model), 0.0).step()
    for task_gradient, parameter in zip(task_gradients, get_trainable_parameters(model), strict=True):
        assert ((parameter.grad - task_gradient).abs() <= task_gradient.abs() * (1 + 1e-6)).all() and not torch.equal(
            parameter.grad, task_gradient
        )


def test_automatic_penalty_lowers_reference_penalty():
    penalized_model, unpenalized_model = (
        train_on_new_tokens(build_gola(orth_weight=orth_weight), 300, learning_rate=3e-3) for orth_weight in (1.4e-3, 0)
    )
    for axis in (0, 1):
        assert compute_literal_penalty(penalized_model, 1, [axis]) < 0.97 * compute_literal_penalty(
            unpenalized_model, 1, [axis]
        )


@pytest.mark.parametrize("in_features", [32, 2048])
def test_penalty_does_not_raise_single_layer_loss(in_features):
    def build_base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(in_features, 32))

    lora, x = (
        build_trained_lora(build_base(), target_modules=["0"], r=16),
        torch.randn(256, 32) @ torch.randn(32, in_features) / in_features**0.5,
    )
    target, losses = torch.randn(256, 32), []
    for orth_weight in (0, 1.4e-3):
        model = get_peft_model(build_base(), from_lora(lora, orth_weight=orth_weight))
        optimizer = torch.optim.AdamW(get_trainable_parameters(model), 3e-3)
        for _ in range(100):
            (loss := F.mse_loss(model(x), target)).backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[1] < 1.01 * losses[0]


def test_tensor_parallelism_raises():
    base = build_llama()
    base._tp_size = 2  # as transformers marks a tensor-parallel model
    with pytest.raises(ValueError, match="tensor parallelism"):
        get_peft_model(base, from_lora(build_trained_lora(build_llama())))
