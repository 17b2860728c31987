"""Change which ranks of a live adapter are crucial, and keep its config consistent."""

import copy

import torch
from torch import Tensor, nn

from ..calibration.ranks import RankPartition
from ..config import LayerLayout
from ..layers.weight import PartitionedLoraWeight, get_factors
from ..ops.partition import choose_partition_sizes
from ..training.stale_parameters import mark_parameter_stale
from ..training.state import AdapterTrainingState
from ..utils.internals.peft_internals import get_adapted_layers
from .training_states import get_training_state


@torch.no_grad()
def replace_ranks(
    model: nn.Module, state: AdapterTrainingState, ranks: dict[PartitionedLoraWeight, RankPartition]
) -> None:
    """Give the factors new ranks, in their current parameters wherever the shapes allow."""
    has_new_parameters = False
    for factor, (crucial, redundant, groups) in ranks.items():
        # B's projector and any anchor belong to the previous ranks.
        projector = factor.get_projector() if factor.axis == 0 else None
        factor.set_projector(projector and projector.dequantize())
        if redundant.shape == factor.redundant.shape:
            factor.redundant.copy_(redundant)
            factor.redundant.grad = None
            if factor.crucial is not None and crucial is not None:
                factor.crucial.copy_(crucial)
        else:
            mark_parameter_stale(factor.redundant)
            weight = redundant if crucial is None else torch.cat([crucial, redundant], factor.axis)
            factor.assign_weight(weight, weight.shape[factor.axis] - redundant.shape[factor.axis])
            has_new_parameters = True
        factor.groups, factor.source_order = groups, []
    state.clear_step_history()
    _update_config(model, state)
    state.runtime.replicas.synchronize_parameters(nn.ModuleList(ranks).parameters(), has_new_parameters)


def _update_config(model: nn.Module, state: AdapterTrainingState) -> None:
    """Give the model a new config that describes its factors. The user's config object is not modified."""
    adapter_name = state.adapter_name
    # Layer names are relative to the base model, which is the innermost module that holds the configs.
    base_model = [module for module in model.modules() if adapter_name in vars(module).get("peft_config", ())][-1]
    configs = vars(base_model)["peft_config"]
    config = state.config = configs[adapter_name] = copy.copy(configs[adapter_name])
    config.layout, config.crucial_ranks = {}, None
    for name, layer in get_adapted_layers(base_model, adapter_name).items():
        a, _ = get_factors(layer, adapter_name)
        config.layout[name] = LayerLayout(
            in_features=layer.in_features,
            out_features=layer.out_features,
            crucial_ranks=a.crucial_ranks,
            num_groups=a.groups,
            order=" ".join(map(str, a.source_order)),
        )


def match_checkpoint_layout(model: nn.Module, adapter_name: str, tensors: dict[str, Tensor]) -> None:
    """Resize the factors for a checkpoint from before or after the adapter's first `repartition`, as when resuming."""
    state = get_training_state(model, adapter_name)
    ranks: dict[PartitionedLoraWeight, RankPartition] = {}
    for name, layer in get_adapted_layers(model, adapter_name).items():
        a, b = get_factors(layer, adapter_name)
        prefix = f"{name}.lora_embedding_A" if adapter_name in layer.lora_embedding_A else f"{name}.lora_A"
        crucial_ranks = len(tensors.get(f"{prefix}.crucial", ()))
        r = crucial_ranks + len(tensors[f"{prefix}.redundant"])
        if crucial_ranks == a.crucial_ranks:
            continue
        if r != layer.r[adapter_name] or (crucial_ranks and a.crucial_ranks):
            raise ValueError(
                f"{name} has r={r} and {crucial_ranks} crucial ranks in these weights, and r={layer.r[adapter_name]} "
                f"and {a.crucial_ranks} in adapter '{adapter_name}'. Load them as a new adapter, with their own config."
            )
        sizes = choose_partition_sizes(r, crucial_ranks, state.config.num_groups)
        for factor in (a, b):
            ranks[factor] = RankPartition.from_weight(factor, factor.concatenate_ranks().detach(), *sizes)
    if ranks:
        replace_ranks(model, state, ranks)
