"""ms-swift's tuner. A file that is given to `--external_plugins` calls `register`."""

from typing import Any

from swift.tuner_plugin import PeftTuner, tuners_map
from torch import nn

from ..checkpoints.files import StrPath
from .loading import continue_adapter


def register(adapter: StrPath, **options: Any) -> None:
    """Make `--tuner_type gola` continue this adapter. The options are those of `continue_adapter`."""

    class GOLATuner(PeftTuner):
        @staticmethod
        def prepare_model(args: Any, model: nn.Module) -> nn.Module:
            return continue_adapter(model, adapter, **options)

        @staticmethod
        def from_pretrained(model: nn.Module, model_id: str, **kwargs: Any) -> nn.Module:
            if not kwargs.get("is_trainable"):
                return PeftTuner.from_pretrained(model, model_id, **kwargs)
            # A checkpoint holds no examples, so a run resumes in a model that is built as it first was.
            resumed_model = continue_adapter(model, adapter, **options)
            resumed_model.load_adapter(model_id, "default", is_trainable=True)
            return resumed_model

    tuners_map["gola"] = GOLATuner
