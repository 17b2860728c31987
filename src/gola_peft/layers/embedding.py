"""The container for an embedding layer's factors."""

from typing import Any

from torch import nn

from ..utils.internals.torch_internals import get_own_parameters
from .weight import PartitionedLoraWeight


class PartitionedWeightDict(nn.ParameterDict):
    """Holds factors in `lora_embedding_A` and `lora_embedding_B`, where PEFT expects plain parameters.

    Indexing returns all ranks, for the forward pass. Iterating returns the redundant ones, for freezing and unfreezing.
    """

    def __getitem__(self, key: str) -> Any:
        entry = getattr(self, key)
        return entry.weight if isinstance(entry, PartitionedLoraWeight) else entry

    def __setitem__(self, key: str, value: Any) -> None:
        entry = getattr(self, key, None)
        if not isinstance(entry, PartitionedLoraWeight):
            get_own_parameters(self).pop(key, None)
            super().__setitem__(key, value)
        elif value is not entry.redundant:
            entry.assign_weight(value, entry.crucial_ranks)

    def values(self) -> Any:
        return [getattr(entry, "redundant", entry) for entry in (getattr(self, key) for key in self)]

    def items(self) -> Any:
        return list(zip(self, self.values(), strict=True))
