"""The versions of the adapter format. No other module handles the older ones.

Format 1 stored each projector whole and in floating point, with an `anchor` tensor that A's update was measured from.
Format 2 stores the strongest directions in int8, and A with the projection already applied. Neither
identifies its calibrations. Format 3 stores no projector, and lists the calibrations in its config.
"""

import torch
from torch import Tensor

from ..config import FORMAT_VERSION, UNKNOWN_CALIBRATION_ID, GOLAConfig, LayerLayout
from ..ops.projection import GradientProjector, project_update


def get_calibration_ids(config: GOLAConfig, calibration_count: int = 0) -> list[str]:
    """Return the calibrations of a saved adapter.

    Args:
        calibration_count: The count in its `gola_progress` tensor, if that has been read.
    """
    if config.calibration_ids is not None:
        return list(config.calibration_ids)
    has_projectors = any(map(count_saved_directions, (config.layout or {}).values()))
    return [UNKNOWN_CALIBRATION_ID] * max(calibration_count, 1 if has_projectors else 0)


def count_saved_directions(layout: LayerLayout) -> int:
    return layout.get("directions", 0)


def upgrade_config(config: GOLAConfig) -> None:
    """Make the config of an adapter that has been injected describe what the adapter will save."""
    if config.layout:
        config.layout = {name: layout.copy() for name, layout in config.layout.items()}
        for layout in config.layout.values():
            layout.pop("directions", None)
        config.format_version = FORMAT_VERSION


def get_projector_keys(format_version: int | None) -> tuple[str, ...]:
    """Return the names of the tensors that an A with a saved projector has besides its ranks."""
    return ("anchor", *GradientProjector._fields) if format_version == 1 else GradientProjector._fields


def create_projector_placeholders(
    format_version: int | None, direction_count: int, redundant: Tensor
) -> tuple[GradientProjector, Tensor | None]:
    """Return a projector and an anchor of zeros, with the shapes and dtypes that a file of this version has.

    Args:
        format_version: The file's version.
        direction_count: The number of saved directions.
        redundant: A's redundant ranks, of shape (rank_count, in_features, ...).
    """
    device = "cpu" if redundant.is_meta else redundant.device
    directions = torch.zeros(direction_count, redundant[0].numel(), device=device)
    energies = torch.zeros(direction_count, device=device)
    if format_version == 1:
        return GradientProjector(directions, energies), torch.zeros(redundant.shape, device=device)
    return GradientProjector(directions.to(torch.int8), energies), None


def upgrade_state_dict(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors in the current format: each anchor is applied to its A and removed."""
    upgraded = dict(state_dict)
    for key in state_dict:
        prefix, _, name = key.rpartition(".")
        if name != "anchor" or ".lora_" not in key or f"{prefix}.redundant" not in state_dict:
            continue
        if f"{prefix}.directions" not in state_dict:
            raise ValueError(f"The weights have {key} but no {prefix}.directions. Restore a complete checkpoint.")
        redundant, directions = state_dict[f"{prefix}.redundant"], state_dict[f"{prefix}.directions"]
        upgraded[f"{prefix}.redundant"] = project_update(redundant, upgraded.pop(key), directions)
    return upgraded
