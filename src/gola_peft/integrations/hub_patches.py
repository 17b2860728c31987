"""Keep our section in a model card that huggingface_hub saves over the adapter's."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import RepoCard

from ..utils.model_card import MODEL_CARD_NAME, restore_model_card
from ..utils.patching import Uninstall, wrap_method


def patch_card_saving() -> Uninstall:
    return wrap_method(RepoCard, "save", _save_card)


def _save_card(original: Callable[..., None], card: RepoCard, filepath: Path | str) -> None:
    original(card, filepath)
    if Path(filepath).name == MODEL_CARD_NAME:
        restore_model_card(Path(filepath).parent)
