"""Every size and hyperparameter of the tracker, and the presets that combine them."""

# ruff: noqa: RUF009  (_define_option returns a dataclass field)

from dataclasses import MISSING, dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

PATCH = 14
TEMPLATE_FACTOR = 2.0
SEARCH_FACTOR = 4.0
COMPACT_SEARCH_FACTOR = 3.0
UPDATE_THRESHOLD = 0.84
COMPACT_UPDATE_THRESHOLD = 0.74
LOST_THRESHOLD = 0.4  # a target is lost while the network's score is below this
NEUTRAL_THERMAL_VALUE = 114  # the thermal value that leaves a compact network's visible view as it is
DEFAULT_FRAME_RATE = Fraction(25)  # frames a second, of footage that states none
DEVICES = ("auto", "cpu", "cuda")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
METHODS = ("gola", "calibrated", "lora", "visible")
SHIPPED = Path(__file__).with_name("weights") / "compact.safetensors"


@dataclass(frozen=True)
class Architecture:
    """The network's shape. A checkpoint written here carries it in its metadata."""

    backbone: str
    depth: int  # how many of DINOv2's blocks are kept, from the first
    width: int
    heads: int
    search_size: int = 224
    thermal: bool = True  # without it, the network is LoRAT's: visible frames and one template
    # A compact network has tighter crops, stretched so that the target is square, and always has two templates.
    compact: bool = False
    # Compact RGB-T networks only. Each camera has its own tokens and type embeddings, the head reads both, and the
    # thermal input is optional. If False, the thermal image tints the visible one, as in older checkpoints.
    camera_tokens: bool = False

    @property
    def is_tinted(self) -> bool:
        return self.compact and self.thermal and not self.camera_tokens

    @property
    def template_size(self) -> int:
        return self.search_size // 2

    @property
    def modalities(self) -> int:
        return 2 if self.thermal else 1

    @property
    def templates(self) -> int:
        return 2 if self.thermal or self.compact else 1


def _define_option(default: Any, description: str, **parsing: Any) -> Any:
    """A field that is also a command-line option."""
    return field(default=default, metadata={"help": description, **parsing})


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters that determine the trained weights. The defaults are the paper's for GOLA-B."""

    steps: int = _define_option(10_240, "optimizer steps")
    batch_size: int = _define_option(128, "samples a step, over all processes")
    learning_rate: float = _define_option(
        1e-4, "peak rate; warm-up starts at 1/1000 of it and the cosine aims at 1/100"
    )
    warmup: float = _define_option(0.2, "fraction of the steps spent warming up")
    weight_decay: float = _define_option(0.1, "AdamW's decay, for all but biases and the type table")
    max_grad_norm: float = _define_option(1.0, "gradients are clipped to this norm")
    drop_path: float = _define_option(0.0, "stochastic depth in every block")
    rank: int = _define_option(64, "rank of a new LoRA; one that is continued keeps its own")
    crucial_ranks: int = _define_option(16, "ranks that GOLA freezes when it partitions a LoRA")
    groups: int = _define_option(8, "groups that the other ranks form")
    orth_weight: float = _define_option(1.4e-3, "weight of the orthogonality penalty")
    max_gap: int = _define_option(100, "most frames between the template and the search image")
    scale_jitter: float = _define_option(0.25, "deviation of the search crop's log scale")
    shift_jitter: float = _define_option(1.5, "largest shift of the search crop, in target widths plus heights")
    online_jitter: float = _define_option(0.0, "deviation of the online template's box, as a fraction of its size")
    thermal_jitter: float = _define_option(
        0.0, "the same for the thermal view's offset; above 0 its contrast varies too"
    )
    augment: float = _define_option(1.0, "fraction of the samples that get the paper's augmentation")
    one_camera: float = _define_option(0.0, "fraction of the samples whose thermal view is withheld")
    camera_failure: float = _define_option(0.0, "fraction of the two-camera samples in which one camera fails")
    absent: float = _define_option(
        0.0, "fraction of the samples whose search crop is centred on a distractor or background"
    )
    occlusion: float = _define_option(0.0, "fraction of the samples whose target is partly covered with background")
    extra_fraction: float = _define_option(0.5, "fraction of the samples that come from --extra-root, if that is given")
    seed: int = _define_option(0, "seeds the weights, the samples and the penalty")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            positive = name in ("steps", "batch_size", "learning_rate", "max_grad_norm", "rank")
            if not (value > 0 if positive else value >= 0):
                raise ValueError(f"{name} must be {'above' if positive else 'at least'} 0, not {value}.")
            if name in ("warmup", "drop_path") and value >= 1:
                raise ValueError(f"{name} is a fraction and must be below 1, not {value}.")
            if (
                name in ("augment", "one_camera", "camera_failure", "absent", "occlusion", "extra_fraction")
                and value > 1
            ):
                raise ValueError(f"{name} is a fraction and must be at most 1, not {value}.")


@dataclass(frozen=True)
class Preset:
    backbone: str
    recipe: Recipe
    max_depth: int = 24
    search_size: int = 224
    compact: bool = False


PRESETS = {
    "base": Preset("facebook/dinov2-base", Recipe()),
    "large": Preset("facebook/dinov2-large", Recipe(drop_path=0.1)),
    "small": Preset(
        "facebook/dinov2-small",
        Recipe(
            steps=4000,
            batch_size=16,
            learning_rate=5e-4,
            warmup=0.05,
            rank=32,
            crucial_ranks=8,
            groups=4,
            scale_jitter=0.2,
            shift_jitter=0.6,
        ),
        max_depth=6,
        search_size=112,
    ),
    "compact": Preset(
        "facebook/dinov2-small",
        Recipe(
            steps=4000,
            batch_size=16,
            learning_rate=1e-3,
            warmup=0.02,
            weight_decay=0.03,
            rank=32,
            crucial_ranks=8,
            groups=4,
            scale_jitter=0.18,
            shift_jitter=0.38,
            online_jitter=0.08,
            thermal_jitter=0.14,
            augment=0.2,
            camera_failure=0.3,
            absent=0.15,
            occlusion=0.1,
        ),
        max_depth=5,
        search_size=112,
        compact=True,
    ),
}


@dataclass(frozen=True)
class Run:
    """A training run's inputs, output directory and hardware settings."""

    root: Path = _define_option(MISSING, "a dataset in LasHeR's layout", type=Path)
    output: Path = _define_option(MISSING, "the run's directory; a run found there is resumed", type=Path)
    preset: str = _define_option(
        MISSING, "the recipe's defaults and, without --init, the network", choices=tuple(PRESETS)
    )
    method: str = _define_option(
        "gola", "calibrated replays visible frames; visible is LoRA on them alone", choices=METHODS
    )
    init: Path | None = _define_option(None, "the checkpoint to continue", type=Path)
    backbone: str | None = _define_option(None, "DINOv2's directory or name on the Hub", type=str)
    device: str = _define_option("auto", "where to compute", choices=DEVICES)
    precision: str = _define_option("auto", "the precision of matrix products", choices=PRECISIONS)
    compile: bool = _define_option(False, "compile the blocks with torch.compile")
    micro_batch: int = _define_option(32, "most samples in one forward pass; larger batches accumulate")
    workers: int = _define_option(0, "loader processes for each training process")
    save_every: int = _define_option(100, "steps between checkpoints")
    extra_root: Path | None = _define_option(None, "a second dataset in LasHeR's layout", type=Path)

    def __post_init__(self) -> None:
        for name, least in (("micro_batch", 1), ("workers", 0), ("save_every", 1)):
            if getattr(self, name) < least:
                raise ValueError(f"{name} must be at least {least}, not {getattr(self, name)}.")
