"""A pytest plugin that skips tests of features that the installed PEFT or transformers lacks, for LoRA too.

It implements the `requires_version` and `excludes_version` markers, which pyproject.toml registers.
"""

from importlib.metadata import version

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version


def pytest_collection_modifyitems(items):
    for item in items:
        for marker in list(item.iter_markers("requires_version")):
            package, minimum_version, feature = marker.args
            if Version(version(package)) < Version(minimum_version):
                item.add_marker(pytest.mark.skip(reason=f"needs {package} {minimum_version} for {feature}"))
        for marker in list(item.iter_markers("excludes_version")):
            package, series, reason = marker.args
            if SpecifierSet(f"=={series}.*").contains(version(package), prereleases=True):
                item.add_marker(pytest.mark.skip(reason=f"{package} {series}.x: {reason}"))


@pytest.fixture(autouse=True)
def adapter_method_version_guard(monkeypatch):
    """Skip a test at `add_adapter` or `load_adapter` if PEFT is below transformers' `MIN_PEFT_VERSION`."""
    from transformers.integrations import peft

    if Version(version("peft")) < Version(peft.MIN_PEFT_VERSION):
        reason = f"this transformers needs peft {peft.MIN_PEFT_VERSION} for its own adapter methods"
        for name in ("add_adapter", "load_adapter"):
            monkeypatch.setattr(peft.PeftAdapterMixin, name, lambda *_, **__: pytest.skip(reason))
