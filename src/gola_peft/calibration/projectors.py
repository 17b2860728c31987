"""Build a layer's gradient projectors from the inputs of all calibrations so far."""

import torch
from torch import Tensor

from ..ops.batching import disable_autocast
from ..ops.projection import GradientProjector
from ..ops.sketch import Sketch, compute_leading_directions


def build_a_projector(
    projector: GradientProjector | None, sketch: Sketch | None, device: torch.device, generator: torch.Generator
) -> GradientProjector | None:
    """Return a projector over the directions of A's current `projector` and those of the new inputs' `sketch`."""
    if sketch is None:
        return projector
    with disable_autocast(torch.empty(0, device=device)):
        directions = sketch.compute_directions().to(device)
        if projector is not None:
            directions = torch.cat([projector.to_sketch(), directions])
            directions = compute_leading_directions(directions, min(directions.shape), generator)
    return GradientProjector.from_sketch(directions)


def build_b_projector(
    a_projector: GradientProjector, a_redundant: Tensor, generator: torch.Generator
) -> GradientProjector:
    """Return the projector over the directions of B's input, A x, on the old inputs x."""
    with disable_autocast(a_redundant):
        rows = a_redundant.flatten(1).float()
        mean_norm = rows.square().sum(1).mean().sqrt().clamp(min=1e-30)  # which isotropic inputs would give
        hidden = a_projector.to_sketch() @ rows.T / mean_norm
        return GradientProjector.from_sketch(compute_leading_directions(hidden, min(hidden.shape), generator))
