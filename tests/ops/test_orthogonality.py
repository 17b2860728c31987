import itertools
import math

import numpy as np
import pytest
import torch

from gola_peft import GOLAConfig, orthogonal_loss
from gola_peft.ops import batching, orthogonality
from gola_peft.ops.orthogonality import (
    compute_exact_gradients,
    compute_term_gradients,
    estimate_gradients,
    sample_group_pairs,
)
from gola_peft.ops.stacks import GroupPairs, GroupStack

from ..helpers import (
    ConvNet,
    build_gola,
    build_llama,
    compute_literal_penalty,
    compute_literal_term,
    compute_relative_error,
    list_factors,
)


def compute_penalty_and_gradients(weights, axis, group_count, pairs, channel_count=None):
    """Return the sum of one term for each weight, and each weight's gradient."""
    grads, group_pairs = [torch.zeros_like(weight) for weight in weights], GroupPairs(pairs, weights[0].device)
    gradient, penalty = compute_term_gradients(
        GroupStack(weights, axis, group_count).read_groups(group_pairs), axis, 1, channel_count, 0.5
    )
    stack = GroupStack(grads, axis, group_count)
    stack.write_groups(group_pairs, gradient)
    stack.flush()
    return penalty, grads


@pytest.mark.parametrize("seed", range(12))
def test_exact_terms_match_autograd_of_reference_formula(seed, monkeypatch):
    monkeypatch.setattr(orthogonality, "_CPU_TILE_SIZE", [2**18, 100, 1000][seed % 3])
    monkeypatch.setattr(batching, "_MAX_LAUNCH_BOUND_CPU_SIZE", [2**13, 0][seed % 2])
    torch.manual_seed(seed)
    group_size, group_count, feature_count = 1 + seed % 4, 2 + seed % 3, 5 + 9 * seed
    shapes = [
        (group_size * group_count, feature_count),
        (feature_count, group_size * group_count),
        (group_size * group_count, 3, 2, 2),
        (7, group_size * group_count, 1, 1),
    ]
    pairs = [(index % group_count, (index + 1) % group_count) for index in range(3)]
    for axis, shape in zip((0, 1, 0, 1), shapes, strict=True):
        weights = [torch.randn(shape) for _ in pairs]
        penalty, grads = compute_penalty_and_gradients(weights, axis, group_count, pairs)
        float64_weights = [weight.double().requires_grad_() for weight in weights]
        reference_penalty = sum(
            compute_literal_term(weight, axis, group_count, *pair)
            for weight, pair in zip(float64_weights, pairs, strict=True)
        )
        assert compute_relative_error(penalty, reference_penalty.detach()) < 1e-5
        for actual, expected in zip(grads, torch.autograd.grad(reference_penalty, float64_weights), strict=True):
            assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(("feature_count", "channel_count"), [(32, 8), (37, 8), (9, 8), (50, 7)])
@pytest.mark.parametrize("are_groups_identical", [False, True])
def test_sampled_gradient_is_unbiased(feature_count, channel_count, are_groups_identical):
    torch.manual_seed(0)
    x = torch.randn(1, 3, feature_count) * torch.linspace(0.1, 3, feature_count)
    y = x.clone() if are_groups_identical else torch.randn(1, 3, feature_count)
    block_count = math.ceil(feature_count / channel_count)
    shift_count = block_count * math.ceil(feature_count / block_count)  # every shift that can occur, each once
    sampled_gradients = torch.stack(
        [
            torch.cat(estimate_gradients(x, y, channel_count, (shift_index + 0.5) / shift_count))
            for shift_index in range(shift_count)
        ]
    )
    exact_gradient = torch.cat(compute_exact_gradients(x, y))
    assert (
        compute_relative_error(sampled_gradients.mean(0), exact_gradient)
        < 1e-5
        < 0.05
        < compute_relative_error(sampled_gradients[0], exact_gradient)
    )


def test_sampled_gradient_aligns_with_exact_gradient():
    x, y = torch.randn(2, 1, 6, 1000, generator=torch.Generator().manual_seed(0))
    sampled_gradient, exact_gradient = (
        torch.cat(estimate_gradients(x, y, GOLAConfig.orth_channels, 0.3)),
        torch.cat(compute_exact_gradients(x, y)),
    )
    assert torch.cosine_similarity(sampled_gradient.flatten(), exact_gradient.flatten(), 0) > 0.9


def test_group_pairs_are_sampled_uniformly_without_replacement():
    sampled_pairs = sample_group_pairs([4] * 6000 + [2], 2, np.random.default_rng(0))
    assert sampled_pairs.pop() == [(0, 1)]
    assert all(first_pair != second_pair for first_pair, second_pair in sampled_pairs)
    pairs, counts = np.unique(np.concatenate(sampled_pairs), axis=0, return_counts=True)
    assert pairs.tolist() == [list(pair) for pair in itertools.combinations(range(4), 2)]
    assert abs(counts - 2000).max() < 150


@pytest.mark.parametrize(("orth_sides", "axes"), [("both", (0, 1)), ("A", (0,)), ("B", (1,))])
@pytest.mark.parametrize(
    ("build_base", "target_modules"),
    [(build_llama, ["embed_tokens", "q_proj", "down_proj"]), (ConvNet, ["conv", "point", "fc"])],
)
@pytest.mark.parametrize("use_large_tensor_path", [False, True])
def test_orthogonal_loss_equals_weighted_mean(
    build_base, target_modules, orth_sides, axes, use_large_tensor_path, monkeypatch
):
    if use_large_tensor_path:  # factors then go in several batches, and their groups are read through views
        monkeypatch.setattr(batching, "_CPU_BUCKET_SIZE", 200)
        monkeypatch.setattr(batching, "_MAX_LAUNCH_BOUND_CPU_SIZE", 0)
    lora_settings = {"target_modules": target_modules, "rank_pattern": {target_modules[0]: 16}}
    model = build_gola(
        build_base, lora_settings, orth_weight=0.3, orth_channels=None, orth_pairs=99, orth_sides=orth_sides
    )
    parameters = [factor.redundant for factor in list_factors(model) if factor.axis in axes]
    actual, expected = orthogonal_loss(model), compute_literal_penalty(model, 0.3, axes)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(2 * actual, parameters), torch.autograd.grad(2 * expected, parameters)
    )


def test_orthogonal_loss_is_float32_under_autocast_and_with_bf16_weights():
    model = build_gola().bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        penalty = orthogonal_loss(model)
    assert penalty.dtype == torch.float32
    assert torch.equal(penalty, orthogonal_loss(model.float()))


def test_penalty_does_not_synchronize():
    """Meta tensors have no values, so any synchronisation would raise."""
    for axis, shape in enumerate([(6, 300), (300, 6)]):
        assert compute_penalty_and_gradients([torch.empty(shape, device="meta")], axis, 3, [(0, 1)], 64)[0].is_meta
