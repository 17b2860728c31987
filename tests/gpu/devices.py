"""Provide real devices to a test if they are available, and simulated devices otherwise."""

import warnings
from contextlib import contextmanager

import torch

from .simulator import simulate_devices


def is_device_available(name):
    device = torch.device(name)
    module = torch.get_device_module(device)
    return module.is_available() and (device.index or 0) < module.device_count()


@contextmanager
def use_devices(*devices):
    """Yield a function that calls its argument and returns the source lines of its host-device synchronisations."""
    if all(map(is_device_available, devices)):
        yield _record_cuda_syncs
        return

    def record_syncs(function):
        syncs.clear()
        function()
        return sorted(set(syncs))

    with simulate_devices() as syncs:
        yield record_syncs


def _record_cuda_syncs(function):
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sorted(
        {
            f"{warning.filename}:{warning.lineno}"
            for warning in caught_warnings
            if "called a synchronizing" in str(warning.message)
        }
    )
