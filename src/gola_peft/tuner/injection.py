"""Replace the factors of one of PEFT's LoRA layers with partitioned ones."""

import math
from typing import Any

import torch
from peft.tuners import lora

from ..checkpoints.formats import count_saved_directions, create_projector_placeholders
from ..config import GOLAConfig
from ..layers.embedding import PartitionedWeightDict
from ..layers.experts import PartitionedExpertWeight
from ..layers.linear import FusedLoraLinear
from ..layers.weight import PartitionedLoraWeight
from ..ops.partition import choose_partition_sizes


def inject_factors(layer: Any, layer_name: str, adapter_name: str, config: GOLAConfig) -> list[PartitionedLoraWeight]:
    """Return the layer's new A and B. Their crucial ranks are zero until weights are loaded."""
    layout = config.layout[layer_name] if config.layout else None
    crucial_ranks, group_count = config.crucial_ranks or 0, config.num_groups
    if layout is not None:
        crucial_ranks, group_count = layout["crucial_ranks"], layout["num_groups"]
        if config.crucial_ranks not in (None, crucial_ranks) or config.num_groups not in (None, group_count):
            raise ValueError(
                f"{layer_name} was partitioned with crucial_ranks={crucial_ranks} and num_groups={group_count}, which "
                "differ from the config. Pass other values to from_lora instead of changing its result."
            )
    crucial_ranks, group_count = choose_partition_sizes(layer.r[adapter_name], crucial_ranks, group_count)

    _enable_fused_forward(layer)
    is_embedding = adapter_name in layer.lora_embedding_A
    containers = (layer.lora_embedding_A, layer.lora_embedding_B) if is_embedding else (layer.lora_A, layer.lora_B)
    expert_count = getattr(layer, "num_experts", 1)
    factors = []
    for axis, container in enumerate(containers):
        factor: PartitionedLoraWeight
        if expert_count > 1:
            factor = PartitionedExpertWeight(container[adapter_name], axis, group_count, expert_count)
        else:
            factor = PartitionedLoraWeight(container[adapter_name], axis, group_count)
        if getattr(layer.get_base_layer(), "groups", 1) > 1:  # B then has the ranks of only one channel group
            factor.groups = math.gcd(group_count, factor.redundant.shape[axis])
        if layout is not None:
            factor.source_order = [*map(int, layout["order"].split())]
        if crucial_ranks:
            weight = factor.redundant.detach()
            crucial_indices = torch.arange(crucial_ranks, device=weight.device)
            factor.assign_weight(weight.index_fill(axis, crucial_indices, 0), crucial_ranks)
        if is_embedding:
            container.__class__ = PartitionedWeightDict
        container[adapter_name] = factor
        factors.append(factor)
    if layout is not None and (direction_count := count_saved_directions(layout)):
        # transformers' loader fills only tensors that exist.
        placeholders = create_projector_placeholders(config.format_version, direction_count, factors[0].redundant)
        factors[0].set_projector(*placeholders, is_placeholder=True)
    return factors


def _enable_fused_forward(layer: Any) -> None:
    if type(layer) is lora.Linear:
        layer.__class__ = FusedLoraLinear
    elif type(layer).__module__ == "peft.tuners.lora.bnb":
        from ..layers.bnb import FUSED_CLASSES

        layer.__class__ = FUSED_CLASSES.get(type(layer), type(layer))
