"""The factor of a LoRA on fused mixture-of-experts weights."""

from torch import Tensor, nn

from ..ops.experts import flatten_experts, unflatten_experts
from .read_only import make_read_only
from .weight import PartitionedLoraWeight


class PartitionedExpertWeight(PartitionedLoraWeight):
    """Every expert's A or B, along a last axis. Each expert has its own crucial ranks and groups."""

    def __init__(self, lora_factor: nn.Linear, axis: int, groups: int, expert_count: int) -> None:
        super().__init__(lora_factor, axis, groups)
        self.expert_count = expert_count
        weight = lora_factor.weight
        self.redundant = nn.Parameter(unflatten_experts(weight.detach(), axis, expert_count), weight.requires_grad)

    @property
    def weight(self) -> Tensor:
        """All the experts' ranks in one matrix, as PEFT reads them."""
        return make_read_only(flatten_experts(self.concatenate_ranks(), self.axis))
