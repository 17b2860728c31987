"""Continue a trained LoRA with Group Orthogonal Low-Rank Adaptation. Importing this registers the tuner with PEFT."""

from .checkpoints.convert import from_lora
from .checkpoints.export import to_lora
from .config import GOLAConfig
from .integrations import install_patches
from .tuner.callback import RepartitionCallback
from .tuner.metrics import drift, last_penalty, orthogonal_loss
from .tuner.model import GOLAModel
from .tuner.repartition import repartition
from .tuner.replay_buffers import drop_calibration, save_replay_buffer
from .tuner.retention import RetentionReport, evaluate_retention
from .utils.triggers import Trigger, add_trigger_listener

__all__ = [
    "GOLAConfig",
    "GOLAModel",
    "RepartitionCallback",
    "RetentionReport",
    "drift",
    "drop_calibration",
    "evaluate_retention",
    "from_lora",
    "last_penalty",
    "orthogonal_loss",
    "repartition",
    "save_replay_buffer",
    "to_lora",
]

add_trigger_listener(install_patches)
install_patches(Trigger.IMPORT)
