import signal

import pytest

from examples.rgbt_tracker.commands.signals import exit_on_signals


def test_second_signal_does_not_interrupt_saving():
    with exit_on_signals():
        with pytest.raises(SystemExit):
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN


def test_nohup_is_respected():
    inherited = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with exit_on_signals():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, inherited)
