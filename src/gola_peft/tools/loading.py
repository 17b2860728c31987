"""Build a trainable model from the paths and options in a fine-tuning tool's config."""

from typing import Any

from peft import PeftModel, get_peft_model
from torch import nn

from ..checkpoints import files
from ..checkpoints.convert import from_lora
from ..tuner.replay_buffers import save_replay_buffer
from .calibration_files import read_calibration


def is_gola_adapter(adapter: files.StrPath, subfolder: str = "", revision: str | None = None) -> bool:
    directory = files.get_directory(files.resolve_path(adapter, subfolder, revision, names=(files.CONFIG_NAME,)))
    return files.read_config(directory).get("peft_type") == "GOLA"


def continue_adapter(
    base: nn.Module,
    adapter: files.StrPath,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    replay_buffer: files.StrPath | None = None,
    output_replay_buffer: files.StrPath | None = None,
    subfolder: str = "",
    revision: str | None = None,
    **options: Any,
) -> Any:
    """Load a saved LoRA or GOLA adapter onto `base`, and return a calibrated, trainable GOLA model.

    Args:
        adapter: A directory or a Hub id. `subfolder` and `revision` select a location within it.
        calibration: Examples, "self", or the path of a file that `read_calibration` reads.
        tokenizer: The tokenizer or processor for the examples. The default is the adapter's, or else the base's.
        replay_buffer: The file with the calibrations of earlier updates.
        output_replay_buffer: Where to save those and the new one, for the next update. Training does not change them.
        options: Other arguments of `from_lora`.
    """
    location: dict[str, Any] = {"subfolder": subfolder, "revision": revision}
    options |= {"calibration": read_calibration(calibration), "replay_buffer": replay_buffer}
    if all(value is None for value in options.values()) and is_gola_adapter(adapter, subfolder, revision):
        model = PeftModel.from_pretrained(base, adapter, is_trainable=True, **location)  # keeps the crucial ranks
    else:
        model = get_peft_model(base, from_lora(adapter, tokenizer=tokenizer, **location, **options))  # type: ignore[arg-type, assignment]
    if output_replay_buffer is not None:
        save_replay_buffer(model, output_replay_buffer)
    return model
