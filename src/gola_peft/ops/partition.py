"""Score a layer's ranks and group them. The functions take tensors and return rank indices."""

import torch
from torch import Tensor

from .experts import count_experts

MAX_RANK = 4096
MAX_DEFAULT_GROUPS = 8
# Small sets of columns need several random restarts. The budget, in Gram matrix elements, limits those of large sets.
_MAX_RESTARTS = 10
_RESTART_ELEMENT_BUDGET = 4096
_NEGLIGIBLE_NORM_RATIO = 1e-6  # a rank this small, relative to its layer's largest, adds nothing in float32


def choose_partition_sizes(r: int, crucial_ranks: int | None = None, num_groups: int | None = None) -> tuple[int, int]:
    """Return `crucial_ranks` and `num_groups` for a layer of rank `r`.

    Args:
        crucial_ranks: Defaults to the nearest to r / 4 that allows equal groups.
        num_groups: Defaults to the largest, up to eight, that gives each group two ranks or more.
    """
    if r > MAX_RANK:
        raise ValueError(f"r={r} is above the limit of {MAX_RANK}. Reduce the adapter's rank first.")
    candidates = sorted(range(1, r - 1), key=lambda k: abs(k - r / 4)) if crucial_ranks is None else [crucial_ranks]
    for k in candidates:
        group_counts = _list_group_counts(r - k)
        if num_groups is not None:
            if num_groups in group_counts:
                return k, num_groups
        elif default_counts := [count for count in group_counts if count <= MAX_DEFAULT_GROUPS]:
            return k, max([count for count in default_counts if count < r - k] or default_counts)
        elif group_counts and crucial_ranks is not None:
            return k, group_counts[0]
    raise ValueError(
        f"r={r} cannot be split with crucial_ranks={crucial_ranks} and num_groups={num_groups}: the ranks that are not "
        f"crucial must form two or more groups of equal size. {_suggest_valid_sizes(r, crucial_ranks)}"
    )


def _list_group_counts(rank_count: int) -> list[int]:
    return [num_groups for num_groups in range(2, rank_count + 1) if rank_count % num_groups == 0]


def _suggest_valid_sizes(r: int, crucial: int | None) -> str:
    if crucial is not None and (group_counts := _list_group_counts(r - crucial)):
        return f"With crucial_ranks={crucial}, num_groups can be one of {group_counts}."
    if r < 3:
        return "Use r=3 or more."
    crucial_ranks, num_groups = choose_partition_sizes(r)
    return f"crucial_ranks={crucial_ranks} with num_groups={num_groups} works, and is what leaving both unset gives."


def score_ranks(lora_b: Tensor, crucial_ranks: int) -> Tensor:
    """Return the score of each column of B, with shape (r,).

    A score is the norm of the centred column's first `crucial_ranks` principal coordinates, each weighted by its
    singular value. With the centred Gram matrix U Λ Uᵀ, the coordinates are U √Λ and the singular values √Λ, so no SVD
    is needed.
    """
    return _compute_scores(lora_b.flatten(1).double(), crucial_ranks)


def _compute_scores(lora_b: Tensor, crucial_ranks: int) -> Tensor:
    centered = lora_b - lora_b.mean(-1, keepdim=True)
    eigenvalues, eigenvectors = torch.linalg.eigh(centered.mT @ centered)
    return (eigenvectors * eigenvalues.unsqueeze(-2)).flip(-1)[..., :crucial_ranks].norm(dim=-1)


def _sort_ranks_by_score(lora_a: Tensor, lora_b: Tensor, crucial_ranks: int) -> Tensor:
    """Return rank indices by descending score, for A of shape (..., r, in) and B of shape (..., out, r)."""
    rank_norms = lora_a.float().norm(dim=-1) * lora_b.float().norm(dim=-2)
    # Centring moves a near-zero rank away from the origin, where it could outscore every other rank.
    scores = _compute_scores(lora_b.double(), crucial_ranks).masked_fill(
        rank_norms <= _NEGLIGIBLE_NORM_RATIO * rank_norms.amax(-1, keepdim=True), -1
    )
    return scores.argsort(descending=True, stable=True)


def order_ranks(lora_a: Tensor, lora_b: Tensor, crucial_ranks: int, num_groups: int, seed: int) -> Tensor:
    """Return a permutation of the ranks: the crucial ones by descending score, then each group in turn.

    Args:
        lora_a: Shape (r, in_features, ...).
        lora_b: Shape (out_features, r, ...).
        crucial_ranks: The number of crucial ranks.
        num_groups: The number of equal groups that the other ranks form.
        seed: The seed of the clustering.

    Returns:
        Shape (r,), or (r, expert_count) for fused experts.
    """
    if count_experts(lora_b) > 1:
        lora_b = lora_b.permute(2, 0, 1).to(torch.float64, memory_format=torch.contiguous_format)
        sorted_indices = _sort_ranks_by_score(lora_a.permute(2, 0, 1), lora_b, crucial_ranks)
        redundant_indices = sorted_indices[:, crucial_ranks:]
        gram = (
            (lora_b.mT @ lora_b)
            .take_along_dim(redundant_indices[:, :, None], 1)
            .take_along_dim(redundant_indices[:, None], 2)
        )
        return torch.cat(
            [sorted_indices[:, :crucial_ranks], redundant_indices.gather(1, group_by_swaps(gram, num_groups, seed))], 1
        ).T
    sorted_indices = _sort_ranks_by_score(lora_a.flatten(1), lora_b.flatten(1), crucial_ranks)
    redundant_indices = sorted_indices[crucial_ranks:]
    return torch.cat(
        [sorted_indices[:crucial_ranks], redundant_indices[group_ranks(lora_b[:, redundant_indices], num_groups, seed)]]
    )


def select_ranks(lora_a: Tensor, lora_b: Tensor, rank_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return copies of A and B with the given ranks. `rank_indices` is a result of `order_ranks`, or a slice of one."""
    if rank_indices.ndim == 1:
        return lora_a.index_select(0, rank_indices), lora_b.index_select(1, rank_indices)
    return lora_a.gather(0, rank_indices[:, None].expand(-1, lora_a.shape[1], -1)), lora_b.gather(
        1, rank_indices.expand(len(lora_b), -1, -1)
    )


def group_by_swaps(gram: Tensor, num_groups: int, seed: int) -> Tensor:
    """Compute `group_ranks` for a batch of small sets of columns.

    A model may have ten thousand experts, which would take the solver minutes. This function minimises the same k-means
    objective by swapping the best two columns of different groups, until no swap lowers it.

    Args:
        gram: The Gram matrix of each set, of shape (batch_size, column_count, column_count).
        num_groups: The number of equal groups.
        seed: The seed of the initial assignments.

    Returns:
        A permutation for each set, of shape (batch_size, column_count).
    """
    batch_size, column_count, _ = gram.shape
    if column_count == num_groups:
        return torch.arange(column_count).repeat(batch_size, 1)
    restart_count = min(max(1, _RESTART_ELEMENT_BUDGET // column_count**2), _MAX_RESTARTS)
    permutations = torch.rand(restart_count, column_count, generator=torch.Generator().manual_seed(seed)).argsort()
    labels, gram = (
        (permutations // (column_count // num_groups)).repeat(batch_size, 1),
        gram.repeat_interleave(restart_count, 0),
    )
    squared_norms, active_indices = gram.diagonal(dim1=1, dim2=2), torch.arange(len(gram))
    distances, min_gain = squared_norms[:, :, None] + squared_norms[:, None] - 2 * gram, 1e-9 * squared_norms.mean(1)
    while len(active_indices):
        same_group = labels[active_indices, :, None] == labels[active_indices, None]
        # Element (i, j) is the inner product of column i with the sum of column j's group.
        move_gains = gram[active_indices] @ same_group.to(gram.dtype)
        move_gains -= move_gains.diagonal(dim1=1, dim2=2)[:, :, None].clone()
        gain, pair_index = (
            (move_gains + move_gains.mT + distances[active_indices]).masked_fill_(same_group, 0).flatten(1).max(1)
        )
        improves = gain > min_gain[active_indices]
        active_indices, first_index, second_index = (
            active_indices[improves],
            pair_index[improves] // column_count,
            pair_index[improves] % column_count,
        )
        labels[active_indices, first_index], labels[active_indices, second_index] = (
            labels[active_indices, second_index],
            labels[active_indices, first_index],
        )
    within_group_similarity = (
        (gram * (labels[:, :, None] == labels[:, None])).sum((1, 2)).view(batch_size, restart_count)
    )
    return labels.view(batch_size, restart_count, column_count)[
        torch.arange(batch_size), within_group_similarity.argmax(1)
    ].argsort(stable=True)


def group_ranks(lora_b: Tensor, num_groups: int, seed: int) -> Tensor:
    """Return a permutation of B's columns that lists `num_groups` equal k-means clusters consecutively."""
    columns = lora_b.flatten(1).double()
    rank_count = columns.shape[1]
    if rank_count == num_groups or not columns.any():
        return torch.arange(rank_count)
    try:
        from k_means_constrained import KMeansConstrained
    except ImportError as error:
        raise ImportError("Grouping ranks needs k-means-constrained: pip install k-means-constrained") from error

    # These points have the columns' distances in at most r dimensions. The solver rounds distances to
    # thousandths, so the points are scaled up until that rounding is negligible.
    eigenvalues, eigenvectors = torch.linalg.eigh(columns.T @ columns)
    points = eigenvectors * (eigenvalues.clamp(min=0) / eigenvalues.mean()).sqrt() * 100
    group_size = rank_count // num_groups
    labels = KMeansConstrained(num_groups, size_min=group_size, size_max=group_size, random_state=seed).fit_predict(
        points.numpy()
    )
    return torch.from_numpy(labels).argsort(stable=True)
