"""The events at which process-wide patches are installed. Lower packages fire them, and `integrations` listens."""

from collections.abc import Callable
from enum import Enum


class Trigger(Enum):
    IMPORT = "import"
    ADAPTER_CREATION = "adapter creation"  # a GOLA adapter is injected, copied or unpickled
    TRAINING = "training"  # a backward pass or an optimizer step reaches a GOLA adapter


_listeners: list[Callable[[Trigger], None]] = []


def add_trigger_listener(listener: Callable[[Trigger], None]) -> None:
    _listeners.append(listener)


def fire_trigger(trigger: Trigger) -> None:
    for listener in _listeners:
        listener(trigger)
