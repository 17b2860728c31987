"""GOLAConfig, and the checks that need neither weights nor a model."""

import copy
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from numpy import ndarray
from peft import LoraConfig, PeftType
from torch import Tensor

from .utils.model_card import write_model_card

FORMAT_VERSION = 3
UNKNOWN_CALIBRATION_ID = ""  # denotes a calibration whose examples cannot be identified
MAX_STREAM_ITEMS = 4096  # items of a stream of calibration examples
UNSAVED_FIELDS = ("source_weights", "calibration", "tokenizer", "replay_buffer")

_SUPPORTED_INITS = (True, False, "gaussian", "orthogonal", "nora", "mica")
_UNSUPPORTED_FIELDS = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "megatron_config",
    "use_bdlora",
    "use_qalora",
)
# These keep state for each rank, so their ranks cannot be reordered.
UNPARTITIONABLE_VARIANTS = ("kasa_config", "monteclora_config")


class LayerLayout(TypedDict):
    in_features: int
    out_features: int
    crucial_ranks: int
    num_groups: int
    directions: NotRequired[int]  # only in older formats: the number of saved projector directions
    order: str  # each rank's index in the source LoRA, separated by spaces; empty after `repartition`
    untrained: NotRequired[bool]  # its update was zero in the source LoRA, so a model may lack the layer


class HubLocation(NamedTuple):
    """An adapter's location on the Hub."""

    repository: str
    subfolder: str
    revision: str | None


class SourceLoraWeights:
    """A partitioned LoRA's tensors, under their names in a saved adapter. Copies of a config share them."""

    def __init__(self, tensors: dict[str, Tensor], required_heads: list[str], scale: dict[str, Any]) -> None:
        self.tensors = tensors
        self.required_heads = required_heads
        self.scale = scale
        self.source: Path | None = None  # the LoRA's directory

    def __deepcopy__(self, memo: dict[int, Any]) -> "SourceLoraWeights":
        return self


class CalibrationExamples:
    """The user's examples, which copies of a config share. They are never printed, and pickled only for a subprocess.

    Attributes:
        examples: None after unpickling.
    """

    def __init__(self, examples: Any = None) -> None:
        # A config may be used more than once, and an iterator may not.
        self.examples = list(islice(examples, MAX_STREAM_ITEMS)) if isinstance(examples, Iterator) else examples

    def __deepcopy__(self, memo: dict[int, Any]) -> "CalibrationExamples":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return CalibrationExamples, ("self" if isinstance(self.examples, str) else None,)

    def __repr__(self) -> str:
        return "CalibrationExamples(...)"


ForkingPickler.register(CalibrationExamples, lambda calibration: (CalibrationExamples, (calibration.examples,)))


def get_lora_settings(config: LoraConfig, **overrides: Any) -> dict[str, Any]:
    """Return the values of the fields that LoRA and GOLA share."""
    return {entry.name: getattr(config, entry.name) for entry in fields(LoraConfig)} | overrides


def get_scale_settings(config: LoraConfig) -> dict[str, Any]:
    return {name: copy.copy(getattr(config, name)) for name in ("lora_alpha", "alpha_pattern", "use_rslora")}


def validate_partitionable(config: LoraConfig, origin: str) -> None:
    for name in UNPARTITIONABLE_VARIANTS:
        if getattr(config, name, None):
            raise ValueError(f"{origin} sets `{name}`, so its ranks cannot be partitioned. Continue it as it is.")


def validate_calibration(calibration: Any) -> None:
    if isinstance(calibration, str) and calibration != "self":
        raise ValueError(
            f'`calibration` is "self" or a list of examples, not the string {calibration[:60]!r}. Put texts in a list.'
        )
    is_numeric = isinstance(calibration, Tensor) or (
        isinstance(calibration, ndarray) and calibration.dtype.kind in "biuf"
    )
    if (
        is_numeric
        or isinstance(calibration, bytes)
        or not (isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__"))
    ):
        raise TypeError(
            f"`calibration` is a list or dataset of examples, not {type(calibration).__name__}. Name a tensor by the "
            "model's keyword for it, as in [{'pixel_values': images}]."
        )


@dataclass
class GOLAConfig(LoraConfig):
    """LoRA's settings, with those of the partition and the penalty. `from_lora` makes one from a trained LoRA.

    Args:
        crucial_ranks: k, the ranks frozen in each layer. Unset, about a quarter of a trained LoRA's, and none of a
            new adapter's.
        num_groups: n, the equal groups that the other ranks form. Unset, up to eight.
        orth_weight: λ, the penalty's weight. Zero turns the penalty off.
        orth_channels: The block size at which the A term is sampled. None computes it exactly.
        orth_pairs: The pairs of groups drawn per factor and step. The penalty is their mean.
        orth_sides: The factors that are penalised: "A", "B" or "both".
        rehearsal_weight: The weight of self-distillation on the replayed examples. Zero turns replay off.
        seed: Decides the grouping, and every draw of the penalty and of calibration.
        calibration: Unlabelled examples of what to keep, or "self", as for `from_lora`. For a new adapter, the base
            model is the teacher. They are never serialised.
        tokenizer: The tokenizer or processor for those examples, if not the base's.
        replay_buffer: A file from `save_replay_buffer`, whose calibrations are restored before `calibration`.

    The library fills in the rest: `layout` (each layer's widths, k and n), `base_tensors` (the base model's tensors
    that the adapter replaces), `source_lora` (for the model card), `calibration_ids` (a hash of each calibration's
    examples), `format_version`, and `source_weights` (the weights from `from_lora`, never saved as JSON).
    """

    crucial_ranks: int | None = None
    num_groups: int | None = None
    orth_weight: float = 1.4e-3
    orth_channels: int | None = 64
    orth_pairs: int = 1
    orth_sides: Literal["A", "B", "both"] = "both"
    rehearsal_weight: float = 1.0
    seed: int = 0
    calibration: CalibrationExamples | Iterable[Any] | None = field(default=None, repr=False, compare=False)
    tokenizer: Any = field(default=None, repr=False, compare=False)
    replay_buffer: str | os.PathLike[str] | None = field(default=None, compare=False)

    layout: dict[str, LayerLayout] | None = field(default=None, repr=False)
    base_tensors: list[str] | None = field(default=None, repr=False)
    source_lora: str | None = None
    calibration_ids: list[str] | None = None
    format_version: int | None = None
    source_weights: SourceLoraWeights | None = field(default=None, repr=False, compare=False)

    # A saved adapter's Path or HubLocation, which may hold its tokenizer. It is not a field, and is never saved.
    loaded_from = None

    def __post_init__(self) -> None:
        self.validate()
        super().__post_init__()
        self.peft_type = PeftType("GOLA")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "calibration" and value is not None and not isinstance(value, CalibrationExamples):
            validate_calibration(value)
            value = CalibrationExamples(value)
        super().__setattr__(name, value)

    def validate(self) -> None:
        """Raise ValueError for a setting that is out of range or that GOLA cannot honour."""
        if self.format_version not in (None, *range(1, FORMAT_VERSION + 1)):
            raise ValueError(
                f"This adapter has format version {self.format_version!r}, and this gola_peft reads versions "
                f"up to {FORMAT_VERSION}. Upgrade gola_peft."
            )
        if self.source_weights is not None and get_scale_settings(self) != self.source_weights.scale:
            raise ValueError(f"The config no longer gives the LoRA's outputs. Restore {self.source_weights.scale}.")
        for name in _UNSUPPORTED_FIELDS:
            if getattr(self, name, None):
                raise ValueError(f"GOLA does not support `{name}`. Leave it unset, or train this adapter as LoRA.")
        if self.init_lora_weights not in _SUPPORTED_INITS:
            raise ValueError(
                f"GOLA does not support init_lora_weights={self.init_lora_weights!r}. Use one of {_SUPPORTED_INITS}."
            )
        for name, minimum, is_optional in (
            ("crucial_ranks", 0, True),
            ("num_groups", 2, True),
            ("orth_channels", 1, True),
            ("orth_pairs", 1, False),
            ("seed", 0, False),
        ):
            value = getattr(self, name)
            if not (value is None and is_optional) and not (type(value) is int and minimum <= value < 2**32):
                raise ValueError(f"`{name}` must be an integer from {minimum} to 2**32 - 1, not {value!r}.")
        for name in ("orth_weight", "rehearsal_weight"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value < math.inf:
                raise ValueError(f"`{name}` must be a finite number, zero or more, not {value!r}.")
        if not isinstance(self.replay_buffer, str | os.PathLike | None):
            raise TypeError(f"`replay_buffer` must be a file's path, not {type(self.replay_buffer).__name__}.")
        if self.orth_sides not in ("A", "B", "both"):
            raise ValueError(f"`orth_sides` must be 'A', 'B' or 'both', not {self.orth_sides!r}.")

    @classmethod
    def check_kwargs(cls, **kwargs: Any) -> dict[str, Any]:
        """PEFT would drop a saved variant that its version does not support, with only a warning."""
        for name in UNPARTITIONABLE_VARIANTS:
            if kwargs.get(name) and name not in cls.__dataclass_fields__:
                raise ValueError(f"This adapter sets `{name}`, which this PEFT does not support. Upgrade PEFT.")
        return super().check_kwargs(**kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str, subfolder: str | None = None, **kwargs: Any) -> Any:
        config: Any = super().from_pretrained(pretrained_model_name_or_path, subfolder, **kwargs)
        directory = Path(pretrained_model_name_or_path, subfolder or "")
        hub_location = HubLocation(pretrained_model_name_or_path, subfolder or "", kwargs.get("revision"))
        config.loaded_from = directory.absolute() if directory.is_dir() else hub_location
        return config

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)
        write_model_card(save_directory, self.base_model_name_or_path, self.source_lora)

    def copy_without_inputs(self) -> "GOLAConfig":
        """Return a shallow copy without the source weights, the examples, the tokenizer and the replay buffer."""
        config = copy.copy(self)
        for name in UNSAVED_FIELDS:
            setattr(config, name, None)
        return config

    def to_dict(self) -> dict[str, Any]:
        settings = LoraConfig.to_dict(self.copy_without_inputs())
        for name in UNSAVED_FIELDS:
            del settings[name]
        return settings | {"format_version": FORMAT_VERSION}
