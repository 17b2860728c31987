import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from examples.rgbt_tracker.network import devices
from examples.rgbt_tracker.tracker import Tracker

ROOT = Path(__file__).parents[2]


def test_the_parser_does_not_import_pytorch():
    code = "import sys, examples.rgbt_tracker.__main__ as m; m.build_parser(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("cv2", "track --visible v --thermal t --box 1,1,9,9"),
        ("av", "track --visible v --box 1,1,9,9"),
        ("onnx", "export"),
        ("onnxruntime", "export"),
        ("onnxscript", "export"),
    ],
)
def test_a_missing_extra_is_reported(merged_file, tmp_path, module, command):
    code = f"import sys; sys.modules['{module}'] = None; from examples.rgbt_tracker.__main__ import main; main()"
    arguments = [*command.split(), "--checkpoint", merged_file, "--output", tmp_path / "output"]
    result = subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"needs {module}," in line and "gola-peft[tracker]" in line


def test_the_command_tunes_the_allocator_and_a_tracker_does_not(network, track, monkeypatch):
    libc = Mock()
    monkeypatch.setattr(devices, "ctypes", Mock(CDLL=lambda name: libc))
    monkeypatch.setattr(devices, "platform", Mock(libc_ver=lambda: ("glibc", "2.36")))
    Tracker(network, "cpu")
    assert not libc.mallopt.called
    track(device="cpu")
    assert libc.mallopt.called
