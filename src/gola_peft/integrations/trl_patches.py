"""Make the source LoRA the reference model of TRL's DPO, KTO, GRPO and RLOO trainers.

Given `peft_config=`, they assume that the new adapter starts at zero, and use the base model as the reference. Their KL
term would then erase the LoRA. Given a model with a trained adapter, they copy it to an adapter named "ref" instead.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel

from ..config import GOLAConfig
from ..utils.patching import Uninstall, wrap_method

_TRAINER_MODULES = {f"trl.trainer.{name}_trainer" for name in ("dpo", "kto", "grpo", "rloo")}
_REFERENCE_ADAPTER = "ref"


def patch_reference_model() -> Uninstall:
    """Wrap the constructor that these trainers call after `get_peft_model`. Their own is running by now."""
    from transformers.trainer import Trainer

    return wrap_method(Trainer, "__init__", _initialize_trainer)


def _initialize_trainer(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    arguments = _get_trl_arguments(trainer)
    config = arguments.get("peft_config")
    if isinstance(config, GOLAConfig) and config.source_weights is not None:
        model = arguments["model"]
        needs_reference = arguments.get("ref_model") is None and getattr(arguments["args"], "beta", None) != 0
        if needs_reference and _REFERENCE_ADAPTER not in model.peft_config:
            _add_reference_adapter(model)
    original(trainer, *args, **kwargs)


def _get_trl_arguments(trainer: Any) -> dict[str, Any]:
    """Return the local variables of TRL's constructor for `trainer`, which does not pass them all on."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _TRAINER_MODULES and frame.f_locals.get("self") is trainer:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


@torch.no_grad()
def _add_reference_adapter(model: PeftModel) -> None:
    model.add_adapter(_REFERENCE_ADAPTER, copy.copy(model.peft_config["default"]))
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        parts = name.split(".")
        if "default" in parts:
            reference_name = ".".join(_REFERENCE_ADAPTER if part == "default" else part for part in parts)
            parameters[reference_name].requires_grad_(False).copy_(parameter)
