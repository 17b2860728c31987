"""Keep our section in the model card that sentence-transformers saves over the adapter's."""

from collections.abc import Callable
from typing import Any

from ..utils.model_card import restore_model_card
from ..utils.patching import Uninstall, wrap_method


def patch_model_saving() -> Uninstall:
    from sentence_transformers import SentenceTransformer

    owner = next(base_class for base_class in SentenceTransformer.__mro__ if "save" in vars(base_class))
    return wrap_method(owner, "save", _save_model)


def _save_model(original: Callable[..., None], model: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    original(model, path, *args, **kwargs)
    if path is not None:
        restore_model_card(path)
