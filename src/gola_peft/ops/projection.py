"""Gradient projection: keep a factor's updates from changing its output on the old task's inputs."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.internals.torch_internals import foreach_sub_
from .batching import bucket_by_shape, disable_autocast


class GradientProjector(NamedTuple):
    """The input directions along which updates of a factor's redundant ranks are damped.

    It removes the fraction 1 − exp(−e) of an update along a direction with energy e. For B, the inputs are A's outputs.

    Args:
        directions: Shape (direction_count, in_features). The rows are orthogonal, and the squared norm of each is the
            fraction that is removed.
        energies: Shape (direction_count,). The old inputs' mean square along each direction, relative to that along
            an average direction.
    """

    directions: Tensor
    energies: Tensor

    @classmethod
    def from_sketch(cls, sketch: Tensor) -> "GradientProjector":
        """Build a projector from orthogonal rows whose squared norms are the energies."""
        energies = sketch.square().sum(1)
        removed_fractions = -torch.expm1(-energies)
        return cls(F.normalize(sketch, dim=1) * removed_fractions.sqrt()[:, None], energies)

    def to_sketch(self) -> Tensor:
        return F.normalize(self.directions.float(), dim=1) * self.energies.float().sqrt()[:, None]

    def dequantize(self) -> "GradientProjector":
        """Return the projector in float32. An older adapter file stores its directions in int8."""
        if self.directions.is_floating_point():
            return GradientProjector(self.directions.float(), self.energies.float())
        with disable_autocast(self.directions):
            basis = torch.linalg.qr(self.directions.cpu().float().T).Q.T.contiguous()  # rounding broke orthogonality
        return GradientProjector.from_sketch(basis.to(self.energies.device) * self.energies.float().sqrt()[:, None])


def project_onto(directions: Tensor, update: Tensor) -> Tensor:
    """Return the component of `update` that the projector removes.

    Args:
        directions: Shape (..., direction_count, in_features).
        update: An update or a gradient of a factor, with shape (..., out_features, in_features),
            or a convolution's.
    """
    with disable_autocast(update):  # in 16 bits, the error would be proportional to the whole update
        rows = update.flatten(directions.ndim - 1).to(dtype=directions.dtype)
        return (rows @ directions.mT @ directions).view(update.shape)


def project_out_(tensors: list[Tensor], directions: list[Tensor], origins: list[Tensor] | None = None) -> None:
    """Project many layers' tensors in place, with a few operations for each shape.

    Args:
        tensors: Gradients, or weights if `origins` is given.
        directions: Each tensor's projector directions.
        origins: If given, the difference `tensor - origin` is projected.
    """
    for bucket in bucket_by_shape(tensors, directions):
        targets = [tensors[index] for index in bucket]
        updates = torch.stack(targets)
        if origins is not None:
            updates -= torch.stack([origins[index] for index in bucket])
        components = project_onto(torch.stack([directions[index] for index in bucket]), updates)
        foreach_sub_(targets, components.to(dtype=updates.dtype).unbind())


def project_update(ranks: Tensor, anchor: Tensor, directions: Tensor) -> Tensor:
    """Return `ranks` without the component of `ranks - anchor` that the projector removes."""
    update = ranks - anchor.to(dtype=ranks.dtype)  # TRL casts only trainable tensors, which must not count as an update
    return (ranks - project_onto(directions, update)).to(dtype=ranks.dtype)
