"""Register GOLA with PEFT, and give its tuner the hooks that PEFT lacks."""

from collections.abc import Callable
from typing import Any

import peft.peft_model
from torch import Tensor

from ..config import GOLAConfig
from ..tuner.loading import prepare_weights
from ..tuner.model import GOLAModel
from ..utils.internals import peft_backports, peft_internals
from ..utils.patching import Uninstall, wrap_method


def register_gola() -> Uninstall:
    return peft_internals.register_tuner(GOLAConfig, GOLAModel)


def backport_tuner_hooks() -> Uninstall:
    return peft_backports.install_state_hooks(GOLAConfig, GOLAModel)


def patch_state_dict_loading() -> Uninstall:
    """Patch the name that `PeftModel.load_adapter` calls."""
    return wrap_method(peft.peft_model, "set_peft_model_state_dict", _set_state_dict)


def _set_state_dict(
    original: Callable[..., Any],
    model: Any,
    peft_model_state_dict: dict[str, Tensor],
    adapter_name: str = "default",
    *args: Any,
    **kwargs: Any,
) -> Any:
    if isinstance(model.peft_config[adapter_name], GOLAConfig):
        peft_model_state_dict = prepare_weights(peft_model_state_dict, model.get_base_model(), adapter_name)
    return original(model, peft_model_state_dict, adapter_name, *args, **kwargs)
