"""The layout of the factors of fused experts, whose last axis indexes the experts.

A has shape (r, in_features, expert_count) and B has shape (out_features, r, expert_count). So the rank axes are those
of any other layer, and a slice of ranks applies to every expert. PEFT stores A as (expert_count * r, in_features), and
B as (out_features, r * expert_count).
"""

from torch import Tensor


def count_experts(lora_b: Tensor) -> int:
    """Return the number of experts in B. It is 1 for any other layer, since a convolution's B has kernel size 1."""
    return lora_b.shape[2:].numel()


def unflatten_experts(weight: Tensor, axis: int, expert_count: int) -> Tensor:
    """Convert A (`axis` 0) or B (`axis` 1) from PEFT's layout to this module's."""
    if axis == 0:
        return weight.unflatten(0, (expert_count, -1)).permute(1, 2, 0).contiguous()
    return weight.unflatten(1, (-1, expert_count)).contiguous()


def flatten_experts(weight: Tensor, axis: int) -> Tensor:
    """Invert `unflatten_experts`."""
    return weight.permute(2, 0, 1).flatten(0, 1) if axis == 0 else weight.flatten(1)
