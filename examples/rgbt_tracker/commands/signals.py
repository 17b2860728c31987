"""Let a command end as cleanly on a scheduler's or a closed terminal's signal as it does on Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Raise SystemExit on SIGTERM and SIGHUP, unless they are already handled or ignored, as under nohup."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    allowed = threading.current_thread() is threading.main_thread()
    numbers = [number for number in numbers if allowed and signal.getsignal(number) == signal.SIG_DFL]

    def exit_process(received: int, frame: object) -> None:
        for number in numbers:  # a second signal must not interrupt the saving
            signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + received)

    for number in numbers:
        signal.signal(number, exit_process)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Set the yielded event on the first SIGINT or SIGTERM. A second signal reaches the previous handler."""
    stop_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    handlers = {number: signal.getsignal(number) for number in numbers}

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def request_stop(number: int, frame: object) -> None:
        stop_event.set()
        restore_handlers()

    for number in numbers:
        signal.signal(number, request_stop)
    try:
        yield stop_event
    finally:
        restore_handlers()
