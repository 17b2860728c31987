import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState

from benchmarks.adapters import install_k_means_fallback

from .gpu.devices import is_device_available, use_devices


class OptionalDependencyModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name and not find_spec(cause.name.partition(".")[0]):
                pytest.skip(f"{self.nodeid} needs {cause.name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    """With `-m gpu`, skip test modules whose dependencies are missing. In any other run that is an error."""
    if parent.config.option.markexpr == "gpu":
        return OptionalDependencyModule.from_parent(parent, path=module_path)
    return None


def pytest_configure():
    install_k_means_fallback()
    if "PYTEST_XDIST_WORKER" in os.environ:  # one core per xdist worker
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("requires_bitsandbytes"):
        pytest.importorskip("bitsandbytes")
    if item.get_closest_marker("requires_real_gpu"):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if not is_device_available(parameters.get("device", "cuda")):
            pytest.skip("needs a real GPU, not a simulated one")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of published adapters, reference values and videos, which cannot be redistributed."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the reference data is not beside this checkout")
    return directory


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Parametrize a test over the CPU and a GPU, which is simulated if none is available."""
    with use_devices(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def isolated_accelerate_state():
    """Reset Accelerate's process-wide state after each test."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
