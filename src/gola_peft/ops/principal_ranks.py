"""Refactor B A so that its ranks are ordered by their singular values."""

from collections.abc import Iterable
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional as F


def choose_column_norm(b_factors: Iterable[Tensor], should_enlarge: bool) -> float:
    """Return the norm for B's columns: their mean over the layers, or up to four times that.

    With gradient projection, longer columns mean smaller rows of A and so less forgetting. They also magnify each
    update of A, so they are enlarged at most once, which keeps the LoRA's learning rate usable.
    """
    mean_norm = fmean(float(b.flatten(1).float().square().sum(0).mean().sqrt()) for b in b_factors)
    return max(mean_norm, min(4 * mean_norm, 2)) if should_enlarge else mean_norm


def compute_principal_ranks(
    a: Tensor, b: Tensor, column_norm: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return new float64 factors with the same product, the rank with the largest singular value first.

    B's columns become orthogonal and of equal norm. So a weak rank has a short row of A, and updating its column
    of B changes little too.

    Args:
        a: Shape (r, in_features, ...).
        b: Shape (out_features, r, ...).
    """
    basis, coordinates = torch.linalg.qr(b.flatten(1).double())
    rows = coordinates @ a.flatten(1).double()
    rotation = torch.linalg.eigh(rows @ rows.T).eigenvectors.flip(1)
    new_a, new_b = rotation.T @ rows, basis @ rotation
    if missing_rank_count := len(a) - len(new_a):  # the layer has fewer outputs than ranks
        new_a = torch.cat([new_a, new_a.new_zeros(missing_rank_count, new_a.shape[1])])
        columns = torch.randn(len(b), missing_rank_count, dtype=torch.float64, generator=generator)
        new_b = torch.cat([new_b, F.normalize(columns, dim=0)], 1)
    return new_a.view(a.shape) / column_norm, new_b.reshape(b.shape) * column_norm
