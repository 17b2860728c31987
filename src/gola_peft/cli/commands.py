"""The implementation of each `gola-peft` command."""

import sys
from json import dumps
from typing import Any

import transformers

from ..checkpoints import files
from ..checkpoints.adapter import read_adapter
from ..checkpoints.auxiliary_files import copy_auxiliary_files
from ..checkpoints.convert import get_source_name, partition_checkpoint
from ..checkpoints.export import to_lora
from ..checkpoints.output_directory import create_output_directory
from ..utils.model_card import MODEL_CARD_NAME
from .merge import write_merged
from .report import format_table, order_checkpoint_ranks, summarize_adapter


def run_convert(
    source: str,
    destination: str,
    subfolder: str = "",
    revision: str | None = None,
    component: str | None = None,
    **options: Any,
) -> None:
    with create_output_directory(destination) as output_directory:
        lora = read_adapter(files.resolve_path(source, subfolder, revision), component=component)
        config = partition_checkpoint(
            lora, inference_mode=True, source_lora=get_source_name(source, subfolder), **options
        )
        assert config.source_weights is not None and config.layout is not None
        tensors = {
            f"{name}.weight" if name.endswith(".lora_magnitude_vector") else name: tensor
            for name, tensor in config.source_weights.tensors.items()
        }
        files.write_tensors(output_directory / files.WEIGHTS_NAMES[0], tensors)
        if lora.weights_path:
            copy_auxiliary_files(lora.weights_path, output_directory, (*files.AUXILIARY_FILE_PATTERNS, MODEL_CARD_NAME))
        config.save_pretrained(str(output_directory))
    print(f"Wrote a GOLA adapter of {len(config.layout)} layers to {destination}")


def run_export(source: str, destination: str, **options: Any) -> None:
    to_lora(source, destination, **options)
    print(f"Wrote a plain LoRA to {destination}")


def run_merge(
    source: str,
    destination: str,
    base: str | None = None,
    dtype: str = "auto",
    subfolder: str = "",
    revision: str | None = None,
) -> None:
    transformers.logging.set_verbosity_error()  # `load_base` raises an error for missing weights instead
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with create_output_directory(destination) as output_directory:
        model = write_merged(files.resolve_path(source, subfolder, revision), output_directory, base, dtype)
    print(f"Wrote a merged {type(model).__name__} to {destination}")


def run_inspect(
    source: str,
    against: str | None = None,
    json: bool = False,
    plot: str | None = None,
    layer: str | None = None,
    component: str | None = None,
    subfolder: str = "",
    revision: str | None = None,
) -> None:
    if layer and not plot:
        raise ValueError(f"--layer {layer} selects a layer for --plot. Add --plot FILE.")
    if plot:
        from . import plots

        plots.validate_plot_path(plot)
    adapter = order_checkpoint_ranks(read_adapter(source, None, subfolder, revision, component))
    earlier_adapter = order_checkpoint_ranks(read_adapter(against, component=component)) if against else None
    summary = summarize_adapter(adapter, earlier_adapter)
    if plot:
        plots.save_plots(adapter, plot, layer)
    print(dumps(summary, indent=2) if json else format_table(summary))
