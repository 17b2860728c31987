"""The table of patches. Each leaves models and optimizers without GOLA unchanged."""

import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..utils.patching import Uninstall
from ..utils.triggers import Trigger
from . import (
    deepspeed_patches,
    diffusers_patches,
    hub_patches,
    peft_patches,
    sentence_transformers_patches,
    torch_patches,
    transformers_patches,
    trl_patches,
)


class Patch(NamedTuple):
    """One change to another library.

    Args:
        target: What is changed.
        trigger: The event at which the patch is first needed.
        reason: Why no less invasive interface does the job.
        install: Makes the change, and returns the function that reverts it.
        required_module: If set, the patch waits for a trigger at which this module has been imported.
    """

    target: str
    trigger: Trigger
    reason: str
    install: Callable[[], Uninstall]
    required_module: str | None = None


PATCHES = (
    Patch(
        "peft.PeftType",
        Trigger.IMPORT,
        "PEFT registers only members of this enum",
        peft_patches.register_gola,
    ),
    Patch(
        "torch.optim: a step pre-hook",
        Trigger.IMPORT,
        "A GOLA checkpoint that is resumed into a plain LoRA must raise, and that creates no GOLA adapter",
        torch_patches.install_resume_check,
    ),
    Patch(
        "torch.optim: a step pre-hook and post-hook",
        Trigger.ADAPTER_CREATION,
        "They run the pipeline in any training loop, and a model has no reference to its optimizer",
        torch_patches.install_step_hooks,
    ),
    Patch(
        "torch.nn: a module registration hook",
        Trigger.ADAPTER_CREATION,
        "Replay must find the DDP and PeftModel wrappers, and a module has no reference to its parent",
        torch_patches.install_wrapper_hook,
    ),
    Patch(
        "peft.set_peft_model_state_dict",
        Trigger.ADAPTER_CREATION,
        "PEFT looks up saved modules before it calls the tuner, and only warns about missing tensors",
        peft_patches.patch_state_dict_loading,
    ),
    Patch(
        "peft before 0.21: get_peft_model_state_dict, set_peft_model_state_dict, delete_adapter",
        Trigger.ADAPTER_CREATION,
        "These releases have no hooks for a tuner",
        peft_patches.backport_tuner_hooks,
    ),
    Patch(
        "huggingface_hub.RepoCard.save",
        Trigger.ADAPTER_CREATION,
        "push_to_hub and trainers overwrite the model card, which must say how to load the adapter",
        hub_patches.patch_card_saving,
    ),
    Patch(
        "diffusers: write_lora_layers, convert_state_dict_to_diffusers",
        Trigger.ADAPTER_CREATION,
        "They would write tensors and metadata that diffusers cannot load",
        diffusers_patches.patch_lora_writers,
        required_module="diffusers.loaders.peft",
    ),
    Patch(
        "sentence_transformers.SentenceTransformer.save",
        Trigger.ADAPTER_CREATION,
        "It overwrites the model card",
        sentence_transformers_patches.patch_model_saving,
        required_module="sentence_transformers",
    ),
    Patch(
        "transformers.Trainer.__init__",
        Trigger.ADAPTER_CREATION,
        "Given peft_config=, TRL's trainers would use the base model instead of the source LoRA as their reference",
        trl_patches.patch_reference_model,
        required_module="trl.trainer",
    ),
    Patch(
        "deepspeed.DeepSpeedEngine._take_model_step",
        Trigger.TRAINING,
        "Under ZeRO the optimizer holds flat partitions instead of the model's parameters",
        deepspeed_patches.patch_engine_step,
        required_module="deepspeed.runtime.engine",
    ),
    Patch(
        "transformers.Trainer.log",
        Trigger.TRAINING,
        "It logs drift and orth_penalty. A callback would have to be passed in, and would run after the reporters",
        transformers_patches.patch_trainer_logging,
        required_module="transformers.trainer",
    ),
)

_uninstallers: dict[str, Uninstall] = {}
_lock = threading.RLock()


def install_patches(trigger: Trigger) -> None:
    """Install the patches for `trigger` that are not installed yet."""
    with _lock:
        for patch in PATCHES:
            is_due = patch.trigger is trigger and patch.target not in _uninstallers
            if is_due and (patch.required_module is None or patch.required_module in sys.modules):
                _uninstallers[patch.target] = patch.install()


def uninstall_patches() -> None:
    """Revert every patch, for a process that has finished with GOLA.

    To use GOLA again, call `install_patches(Trigger.IMPORT)` and build a new model.
    """
    with _lock:
        while _uninstallers:
            _, uninstall = _uninstallers.popitem()
            uninstall()
