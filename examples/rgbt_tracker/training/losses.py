"""The tracking losses."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_iou_and_giou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of corner boxes."""

    def compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
        width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
        return width * height

    (a1, a2), (b1, b2) = a.chunk(2, dim=-1), b.chunk(2, dim=-1)
    intersection = compute_area(torch.maximum(a1, b1), torch.minimum(a2, b2))
    union = compute_area(a1, a2) + compute_area(b1, b2) - intersection
    hull = compute_area(torch.minimum(a1, b1), torch.maximum(a2, b2))
    return intersection / union, intersection / union + union / hull - 1


def compute_tracking_losses(logits: Tensor, boxes: Tensor, truth: Tensor, positives: Tensor) -> Tensor:
    """The score loss summed over all cells, and the box loss summed over positive ones.

    A positive cell should score the IoU of its own box with `truth` (batch, 4), and any other cell 0.
    """
    iou, giou = compute_iou_and_giou(boxes, truth[:, None, None])
    score_loss = F.binary_cross_entropy_with_logits(logits, iou.detach() * positives, reduction="sum")
    return torch.stack([score_loss, ((1 - giou) * positives).sum()])
