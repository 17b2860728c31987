"""Choose each layer's crucial ranks from its weights alone.

The examples must have no part in this: the basis of ranks that were ordered by their activations would identify
frequent tokens of the examples to anyone who has the saved adapter.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..config import GOLAConfig
from ..layers.weight import PartitionedLoraWeight
from ..ops.batching import disable_autocast
from ..ops.partition import choose_partition_sizes, order_ranks, select_ranks
from ..ops.principal_ranks import choose_column_norm, compute_principal_ranks
from .activations import has_plain_input


class RankPartition(NamedTuple):
    """A factor's new ranks, in the dtypes and on the device that it will store them in."""

    crucial: Tensor | None
    redundant: Tensor
    groups: int

    @classmethod
    def from_weight(
        cls, factor: PartitionedLoraWeight, weight: Tensor, crucial_ranks: int, groups: int
    ) -> "RankPartition":
        crucial, redundant = weight.split([crucial_ranks, weight.shape[factor.axis] - crucial_ranks], factor.axis)
        crucial = crucial.to(factor.redundant if factor.crucial is None else factor.crucial).contiguous()
        return cls(crucial if crucial_ranks else None, redundant.to(factor.redundant).contiguous(), groups)


def partition_layers(
    factors_by_layer: dict[nn.Module, list[PartitionedLoraWeight]],
    config: GOLAConfig,
    uses_principal_ranks: bool,
    enlarges_columns: bool,
) -> dict[PartitionedLoraWeight, RankPartition]:
    """Return new ranks with the same product B A for every layer.

    Args:
        uses_principal_ranks: True refactors the layers that allow it by their SVD. Others get the paper's partition.
        enlarges_columns: See `choose_column_norm`.
    """
    principal_layers = {layer for layer in factors_by_layer if uses_principal_ranks and has_plain_input(layer)}
    b_factors = [b.concatenate_ranks() for layer, (_, b) in factors_by_layer.items() if layer in principal_layers]
    column_norm = choose_column_norm(b_factors, enlarges_columns) if b_factors else 0
    del b_factors
    generator, ranks = torch.Generator().manual_seed(config.seed), {}
    for layer, (a, b) in tqdm(factors_by_layer.items(), "Partitioning", unit="layer", delay=2, leave=False):
        a_weight, b_weight = a.concatenate_ranks().cpu(), b.concatenate_ranks().cpu()
        sizes = a.crucial_ranks, a.groups
        if not a.crucial_ranks:
            sizes = choose_partition_sizes(len(a_weight), None, config.num_groups)
        with disable_autocast(a_weight):
            if layer in principal_layers and column_norm and b_weight.any():
                a_weight, b_weight = compute_principal_ranks(a_weight, b_weight, column_norm, generator)
            else:
                order = order_ranks(a_weight, b_weight, *sizes, config.seed)
                a_weight, b_weight = select_ranks(a_weight, b_weight, order)
        ranks[a] = RankPartition.from_weight(a, a_weight, *sizes)
        ranks[b] = RankPartition.from_weight(b, b_weight, *sizes)
    return ranks


def keep_ranks(factors: list[PartitionedLoraWeight]) -> dict[PartitionedLoraWeight, RankPartition]:
    return {
        factor: RankPartition.from_weight(factor, factor.concatenate_ranks(), factor.crucial_ranks, factor.groups)
        for factor in factors
    }
