import subprocess
import sys

import pytest
import torch

from gola_peft import from_lora
from gola_peft.ops.partition import (
    MAX_RANK,
    choose_partition_sizes,
    group_by_swaps,
    group_ranks,
    order_ranks,
    score_ranks,
)

from ..helpers import build_gola, build_llama, build_trained_lora, flatten_ranks


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_default_partition_sizes_are_valid_for_every_rank():
    for rank in range(3, 600):
        crucial_count, group_count = choose_partition_sizes(rank)
        assert crucial_count >= 1 and 2 <= group_count <= 8 and (rank - crucial_count) % group_count == 0
        assert abs(crucial_count - rank / 4) <= 1
    assert [choose_partition_sizes(rank) for rank in (8, 16, 32, 64, 128)] == [(2, 3), (4, 6), (8, 8), (16, 8), (32, 8)]


def test_missing_partition_size_is_derived():
    assert choose_partition_sizes(16, crucial_ranks=5) == (5, 11)
    assert choose_partition_sizes(16, num_groups=5) == (6, 5)
    assert choose_partition_sizes(2, crucial_ranks=0) == (0, 2)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((2, None, None), "r=3 or more"),
        ((8, 2, 4), r"one of \[2, 3, 6\]"),
        ((8, 8, None), "crucial_ranks=2 with num_groups=3"),
        ((8, None, 8), "crucial_ranks=2 with num_groups=3"),
        ((MAX_RANK + 1, None, None), "limit"),
    ],
)
def test_invalid_partition_sizes_raise_with_valid_alternatives(sizes, message):
    with pytest.raises(ValueError, match=message):
        choose_partition_sizes(*sizes)


@pytest.mark.parametrize("seed", range(12))
def test_rank_scores_match_svd(seed):
    rank, out_features = 3 + 5 * seed, 4 + 7 * seed % 50
    lora_b, crucial_count = sample_normal(out_features, rank, seed=seed).double(), 1 + seed // 2
    centered_columns = lora_b.T - lora_b.T.mean(0)
    _, singular_values, directions = torch.linalg.svd(centered_columns)
    torch.testing.assert_close(
        score_ranks(lora_b, crucial_count),
        (centered_columns @ directions[:crucial_count].T * singular_values[:crucial_count]).norm(dim=1),
    )


@pytest.mark.parametrize("magnitude", [1e-9, 1, 1e6])
def test_planted_groups_are_recovered_at_any_magnitude(magnitude):
    labels = torch.arange(24) % 6
    lora_b = (sample_normal(40, 6)[:, labels] + 0.1 * sample_normal(40, 24, seed=1)) * magnitude
    groups = labels[group_ranks(lora_b, 6, seed=0)].view(6, 4)
    assert (groups == groups[:, :1]).all()


@pytest.mark.parametrize("seed", range(20))
def test_rank_order_is_permutation_with_nonzero_crucial_ranks(seed):
    rank = 3 + seed * 2
    crucial_count, group_count = choose_partition_sizes(rank)
    # Centring makes zero columns outliers.
    lora_a, lora_b = (
        sample_normal(rank, 9, seed=seed),
        sample_normal(1 + seed, rank, seed=seed) * 0.01 + 1,
    )
    zero_ranks = torch.randperm(rank, generator=torch.Generator().manual_seed(seed))[
        : seed % (rank - crucial_count + 1)
    ]
    lora_b[:, zero_ranks[::2]] = 0
    lora_a[zero_ranks[1::2]] = 0
    rank_order = order_ranks(lora_a, lora_b, crucial_count, group_count, seed).tolist()
    assert sorted(rank_order) == list(range(rank))
    assert not set(rank_order[:crucial_count]) & set(zero_ranks.tolist())


def test_crucial_ranks_are_selected_per_expert():
    lora_a, lora_b = sample_normal(12, 9, 5), sample_normal(20, 12, 5, seed=1)
    lora_b[:, 3, 1], lora_b[..., 4] = 0, 0  # a dead rank, and an expert that no token reached
    rank_order = order_ranks(lora_a, lora_b, 3, 3, seed=0)
    for expert_index in range(5):
        assert sorted(rank_order[:, expert_index].tolist()) == list(range(12))
        assert torch.equal(
            rank_order[:3, expert_index],
            order_ranks(lora_a[..., expert_index], lora_b[..., expert_index], 3, 3, seed=0)[:3],
        )


@pytest.mark.parametrize("magnitude", [1e-9, 1e6])
def test_planted_groups_are_recovered_per_expert(magnitude):
    labels = torch.stack([sample_normal(24, seed=seed).argsort() % 6 for seed in range(5)], 1)
    lora_b = (
        sample_normal(40, 6, 5).gather(1, labels.expand(40, -1, -1)) + 0.1 * sample_normal(40, 24, 5, seed=1)
    ) * magnitude
    groups = labels.gather(0, order_ranks(sample_normal(24, 9, 5), lora_b, 0, 6, seed=0)).view(6, 4, 5)
    assert (groups == groups[:, :1]).all()


@pytest.mark.parametrize(("rank_count", "group_count"), [(12, 6), (24, 8)])
def test_swap_grouping_variance_is_at_most_k_means_variance(rank_count, group_count):
    def compute_group_variance(rank_orders):
        groups = stacked_lora_b.take_along_dim(rank_orders[:, None], 2).unflatten(2, (group_count, -1))
        return groups.var(3).sum()

    stacked_lora_b = sample_normal(6, 16, rank_count).double()
    assert compute_group_variance(
        group_by_swaps(stacked_lora_b.mT @ stacked_lora_b, group_count, 0)
    ) <= compute_group_variance(torch.stack([group_ranks(lora_b, group_count, 0) for lora_b in stacked_lora_b]))


def test_seed_determines_groups():
    first_ranks, same_seed_ranks, other_seed_ranks = (
        flatten_ranks(build_gola(lora={"r": 32}, seed=seed), "redundant") for seed in (0, 0, 1)
    )
    assert torch.equal(first_ranks, same_seed_ranks)
    assert not torch.equal(first_ranks, other_seed_ranks)


def test_conversion_preserves_global_rng_state():
    lora = build_trained_lora(build_llama())
    rng_state_before = torch.get_rng_state()
    from_lora(lora)
    assert torch.equal(torch.get_rng_state(), rng_state_before)


def test_only_conversion_requires_k_means(tmp_path):
    build_gola().save_pretrained(tmp_path)
    script = """
import sys
sys.modules["k_means_constrained"] = None
import peft, pytest, gola_peft
from tests.helpers import build_gola, build_llama, train_model
model = train_model(peft.PeftModel.from_pretrained(build_llama(), sys.argv[1], is_trainable=True))
assert gola_peft.last_penalty(model) > 0
model.merge_and_unload()
with pytest.raises(ImportError, match="pip install k-means-constrained"):
    build_gola()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
