"""Save, restore and drop an adapter's calibrations."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from ..calibration.identity import validate_same_base, validate_same_vocabulary
from ..calibration.padding import get_transformers_model
from ..calibration.tokenization import CalibrationTokenizer
from ..distillation.buffer import ReplayBuffer
from ..distillation.storage import is_buffer_file, read_buffers, write_buffers
from ..training.preparation import validate_calibrations_present
from ..training.state import AdapterTrainingState
from ..utils.key_names import strip_peft_wrappers
from .training_states import get_single_active_state


def save_replay_buffer(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write every calibration so far, with its inputs and its original teacher's targets, to one safetensors file.

    This is the only call that stores examples. Pass the file as `replay_buffer=` in the next update. It replaces an
    earlier replay buffer at `path`, unless that is the one that this model was restored from.
    """
    state, output_path = get_single_active_state(model), Path(path).expanduser()
    validate_calibrations_present(state)
    if state.replay is None:
        raise ValueError(
            f"Adapter '{state.adapter_name}' has no calibration to save. Give examples as `calibration=` to from_lora, "
            "GOLAConfig or repartition."
        )
    if output_path.resolve() in state.restored_paths:
        raise FileExistsError(
            f"path='{path}' is the replay buffer that this model was restored from. Choose a new name."
        )
    if output_path.exists() and not is_buffer_file(output_path):
        raise FileExistsError(f"path='{path}' exists and is not a replay buffer. Choose a new file name.")
    module_names = {module: strip_peft_wrappers(name) for name, module in state.replay.model.named_modules()}
    write_buffers(output_path, state.replay.buffers, module_names)


def drop_calibration(model: nn.Module, index: int) -> None:
    """Stop protecting one task, whether or not its calibration is loaded.

    Args:
        index: The calibration's position, oldest first, as `evaluate_retention` and error messages number it.
    """
    state = get_single_active_state(model)
    calibration_count = len(state.calibration_ids)
    if type(index) is not int or not -calibration_count <= index < calibration_count:
        raise ValueError(f"index={index!r} is out of range: the adapter has {calibration_count} calibrations.")
    buffer = state.match_buffers()[index]
    del state.calibration_ids[index]
    if state.replay is not None and buffer is not None:
        state.replay.buffers = [other for other in state.replay.buffers if other is not buffer]
        if not state.replay.buffers:
            state.discard_replay()
    if not state.calibration_ids:
        for factor in state.factors:
            factor.set_projector(factor.get_projector() if factor.anchor is not None else None, factor.anchor)


def restore_buffers(
    path: Path, model: nn.Module, state: AdapterTrainingState, tokenizer: CalibrationTokenizer
) -> list[ReplayBuffer]:
    """Return the file's calibrations that the adapter does not hold yet, after checking that they fit `model`."""
    modules: dict[str, nn.Module] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        modules.setdefault(strip_peft_wrappers(name), module)  # PEFT's wrapper comes before the layer within it

    def get_module(name: str) -> nn.Module:
        if name not in modules:
            raise ValueError(
                f"{path} refers to the module {name}, which this model lacks. Load the base model that it was "
                "recorded on, with the same class."
            )
        return modules[name]

    buffers = read_buffers(path, get_module, getattr(get_transformers_model(model), "config", None))
    for buffer in buffers:
        validate_same_base(buffer, model, str(path))
        if buffer.vocabulary is not None:
            validate_same_vocabulary(buffer, _find_tokenizer(tokenizer), str(path))
        if state.has_untrained_head and buffer.features.includes_outputs:
            raise ValueError(
                f"{path} holds the outputs of a head that keep_heads=False has replaced. Keep the head and build the "
                "base with the old labels first, or omit `replay_buffer` and call gola_peft.drop_calibration."
            )
    for loaded_buffer in [] if state.replay is None else state.replay.buffers:
        duplicate = next((buffer for buffer in buffers if buffer.calibration_id == loaded_buffer.calibration_id), None)
        buffers = [buffer for buffer in buffers if buffer is not duplicate]
    return buffers


def _find_tokenizer(tokenizer: CalibrationTokenizer) -> Any:
    """Return None for a model without a tokenizer. Stored token ids need none."""
    try:
        return tokenizer.tokenizer
    except (ValueError, FileNotFoundError):
        return None
