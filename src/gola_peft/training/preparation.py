"""The checks and synchronisation that precede an adapter's first step."""

import warnings

from ..ops.projection import GradientProjector
from ..utils.distributed import gather_full_tensor
from .state import AdapterTrainingState


def prepare_adapter(state: AdapterTrainingState) -> None:
    """Run before each step. Most of it runs only the first time, and again after a calibration or DDP wrapping."""
    if state.config.rehearsal_weight:  # which may be changed between steps
        validate_calibrations_present(state)
    if state.runtime.is_prepared:
        return
    _validate_crucial_ranks(state)
    _broadcast_projectors(state)
    if (
        not state.config.rehearsal_weight
        and not state.has_projectors
        and state.calibration_ids
        and state.replay is None
    ):
        warnings.warn(
            f"Adapter '{state.adapter_name}' was calibrated, and now trains with rehearsal_weight=0 and no gradient "
            "projection, so only its frozen ranks protect the earlier tasks. Pass `replay_buffer=` to restore that.",
            stacklevel=2,
        )
    state.runtime.is_prepared = True


def validate_calibrations_present(state: AdapterTrainingState) -> None:
    if missing_indices := [index for index, buffer in enumerate(state.match_buffers()) if buffer is None]:
        raise RuntimeError(
            f"Adapter '{state.adapter_name}' has had {len(state.calibration_ids)} calibrations, and those at the "
            f"indices {missing_indices} are missing, since examples are never saved with an adapter or a config. "
            "Their tasks would be unprotected. Pass the file from save_replay_buffer as `replay_buffer=` to from_lora "
            "or repartition, or give the same examples again as `calibration=`. To stop protecting a task, call "
            "gola_peft.drop_calibration(model, index). To train without replay, set rehearsal_weight=0."
        )


def _validate_crucial_ranks(state: AdapterTrainingState) -> None:
    crucial_ranks = [factor.crucial for factor in state.factors if factor.crucial is not None]
    if crucial_ranks and not any(gather_full_tensor(ranks).any() for ranks in crucial_ranks):
        raise RuntimeError(
            f"The crucial ranks of adapter '{state.adapter_name}' are all zero: it was built from a saved config "
            "without its weights. Load it with PeftModel.from_pretrained(base, directory, is_trainable=True)."
        )


def _broadcast_projectors(state: AdapterTrainingState) -> None:
    """Give all replicas the same projectors, since each may have been calibrated on different samples."""
    replicas = state.runtime.replicas
    if replicas.get_process_group() is None:
        return
    projectors = [
        None if projector is None else GradientProjector(projector.directions.cpu(), projector.energies.cpu())
        for projector in (factor.get_projector() for factor in state.factors)
    ]
    for factor, projector in zip(state.factors, replicas.broadcast_object(projectors), strict=True):
        factor.set_projector(projector, factor.anchor)
