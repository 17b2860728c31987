"""Train with LLaMA-Factory and GOLA. It loads no plugins, so this replaces `llamafactory-cli train`.

Usage: python -m gola_peft.tools.llamafactory config.yaml [key=value ...]
"""

from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from llamafactory.extras.misc import is_env_enabled
from llamafactory.hparams import read_args
from llamafactory.model import adapter
from llamafactory.train.tuner import run_exp
from peft import PeftModel
from transformers import TrainerCallback

from ..tuner.training_states import find_active_states
from .loading import continue_adapter


class _GOLAValidationCallback(TrainerCallback):
    def on_train_begin(self, *args: Any, model: Any = None, **kwargs: Any) -> None:  # type: ignore[override]
        if not find_active_states(model):
            raise ValueError(
                "This run would not use GOLA. Set `finetuning_type: lora` and `adapter_name_or_path`, and leave "
                "`create_new_adapter`, `use_unsloth` and `use_ray` unset."
            )


def run_training() -> None:
    """Continue `adapter_name_or_path` with the options in the config's `gola` section."""
    settings = read_args()
    if not isinstance(settings, dict):
        raise SystemExit(__doc__)
    options = settings.pop("gola", None) or {}

    def load_adapter(model: Any, path: str, is_trainable: bool = False, **hub_options: Any) -> Any:
        if not is_trainable:  # one that is merged into the base, or into a reference model
            return PeftModel.from_pretrained(model, path, **hub_options)
        subfolder, revision = hub_options["subfolder"] or "", hub_options["revision"]
        return continue_adapter(model, path, subfolder=subfolder, revision=revision, **options)

    with patch.object(adapter, "PeftModel", SimpleNamespace(from_pretrained=load_adapter)):
        run_exp(settings, [_GOLAValidationCallback()])


def run_v1_training() -> None:
    """Run the v1 engine, with "gola" among the names that its `peft_config` can have."""
    from llamafactory.v1.plugins.model_plugins.peft import PeftPlugin
    from llamafactory.v1.trainers.sft_trainer import run_sft

    @PeftPlugin("gola").register()
    def load_adapter(model: Any, config: dict[str, Any], is_train: bool) -> Any:
        options = {key: value for key, value in config.items() if key != "name"}
        if not (path := options.pop("adapter_name_or_path", None)):
            raise ValueError("GOLA continues a LoRA. Name it as `adapter_name_or_path` in `peft_config`.")
        return continue_adapter(model, path, **options)

    run_sft()


if __name__ == "__main__":
    (run_v1_training if is_env_enabled("USE_V1") else run_training)()
