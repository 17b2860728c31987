"""The `gola_progress` tensor: the part of the training state that a checkpoint holds besides the weights."""

import zlib

import torch
from torch import Tensor, nn

from ..config import UNKNOWN_CALIBRATION_ID
from ..utils.distributed import is_managed_by_deepspeed
from .state import AdapterTrainingState


def encode_progress(state: AdapterTrainingState) -> Tensor:
    """Return the step, the number of calibrations, and a checksum of its crucial ranks."""
    checksum = state.runtime.loaded_checksum or _compute_checksum(state)
    return torch.tensor([state.step, len(state.calibration_ids), checksum])


def restore_progress(state: AdapterTrainingState, progress: Tensor | None, has_crucial_ranks: bool) -> None:
    """Apply a checkpoint's progress. One without crucial ranks must have been trained with this model's."""
    step, calibration_count, checksum = (0, 0, 0) if progress is None else progress.tolist()
    if not has_crucial_ranks and not _matches_crucial_ranks(state, checksum):
        raise ValueError(
            "This checkpoint holds only the trainable ranks, as DeepSpeed's do, and they were not trained with "
            f"the crucial ranks of adapter '{state.adapter_name}'. Build the model as that run did, from the same LoRA "
            "and seed, or load it with PeftModel.from_pretrained(base, checkpoint, is_trainable=True)."
        )
    state.clear_step_history()
    state.has_untrained_head, state.runtime.loaded_checksum = False, checksum
    if progress is not None:
        state.step = step
    state.calibration_ids += [UNKNOWN_CALIBRATION_ID] * (calibration_count - len(state.calibration_ids))
    state.runtime.is_prepared = False


def _matches_crucial_ranks(state: AdapterTrainingState, checksum: int) -> bool:
    if checksum:
        return _compute_checksum(state) in (0, checksum)
    # Without a checksum, a calibration may have chosen other crucial ranks than the checkpoint's.
    return not (state.calibration_ids and is_managed_by_deepspeed(state.factors[0].redundant))


def _compute_checksum(state: AdapterTrainingState) -> int:
    """Identify the crucial ranks, in any dtype. The result is 0 if there are none, or if they are sharded."""
    checksum = 0
    for a in state.factors[::2]:
        if type(a.crucial) is not nn.Parameter or a.crucial.is_meta or a.crucial.ndim < 2:
            return 0
        first_rank = a.crucial[0].detach().to("cpu", torch.bfloat16)
        checksum = zlib.crc32(first_rank.view(torch.int16).numpy().tobytes(), checksum)
    return checksum + 1
