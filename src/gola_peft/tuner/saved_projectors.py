"""Keep projectors out of saved adapters, whose directions would reveal the examples, and load those of older ones."""

from typing import NamedTuple

from torch import Tensor, nn

from ..layers.weight import PROJECTOR_KEYS, PartitionedLoraWeight, get_factors
from ..ops.projection import GradientProjector, project_update
from ..utils.distributed import validate_unflattened
from ..utils.internals.peft_internals import get_adapted_layers
from ..utils.key_names import get_saved_key


class _SavedFactor(NamedTuple):
    layer_name: str
    key_prefix: str
    factor: PartitionedLoraWeight


def remove_projectors(model: nn.Module, adapter_name: str, tensors: dict[str, Tensor]) -> None:
    """Check the tensors that are about to be saved, apply any anchors, and remove the projectors from them."""
    for name, prefix, factor in _list_saved_factors(model, adapter_name, tensors):
        validate_unflattened(tensors[f"{prefix}redundant"])
        if factor.crucial is not None and f"{prefix}crucial" not in tensors:
            raise ValueError(f"`state_dict` lacks the crucial ranks of {name}. Pass the model's whole state_dict.")
        anchor, directions, _ = (tensors.pop(prefix + key, None) for key in PROJECTOR_KEYS)
        if anchor is not None and directions is not None:
            tensors[f"{prefix}redundant"] = project_update(tensors[f"{prefix}redundant"], anchor, directions)


def extract_projectors(
    model: nn.Module, adapter_name: str, tensors: dict[str, Tensor]
) -> dict[PartitionedLoraWeight, GradientProjector | None]:
    """Remove each factor's projector from the tensors that are about to be loaded, and return them."""
    projectors = {}
    for _, prefix, factor in _list_saved_factors(model, adapter_name, tensors):
        directions, energies = tensors.pop(f"{prefix}directions", None), tensors.pop(f"{prefix}energies", None)
        if (directions is None) != (energies is None):
            raise ValueError(
                f"These weights hold only one of {prefix}directions and {prefix}energies. Restore a full checkpoint."
            )
        projectors[factor] = None if directions is None or energies is None else GradientProjector(directions, energies)
    return projectors


def _list_saved_factors(model: nn.Module, adapter_name: str, tensors: dict[str, Tensor]) -> list[_SavedFactor]:
    """Return the factors that are among the tensors."""
    keys = {get_saved_key(key): key for key in tensors if key.endswith(".redundant")}
    saved_factors = []
    for name, layer in get_adapted_layers(model, adapter_name).items():
        container_name = "lora_embedding" if adapter_name in layer.lora_embedding_A else "lora"
        for side, factor in zip("AB", get_factors(layer, adapter_name), strict=True):
            if key := keys.get(f"{name}.{container_name}_{side}.redundant"):
                saved_factors.append(_SavedFactor(name, key.removesuffix("redundant"), factor))
    return saved_factors
