"""Add the penalty and the drift to the logs of transformers' Trainer and its subclasses."""

from collections.abc import Callable
from typing import Any

from ..tuner.metrics import get_logged_metrics
from ..utils.patching import Uninstall, wrap_method


def patch_trainer_logging() -> Uninstall:
    from transformers.trainer import Trainer

    return wrap_method(Trainer, "log", _log_with_metrics)


def _log_with_metrics(
    original: Callable[..., Any], trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any
) -> Any:
    if "loss" in logs:
        logs.update(get_logged_metrics(trainer.model))
    return original(trainer, logs, *args, **kwargs)
