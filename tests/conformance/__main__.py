"""Run PEFT's own tests/test_custom_models.py with GOLAConfig substituted for LoraConfig.

Usage: python -m tests.conformance [pytest options]
"""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

with tempfile.TemporaryDirectory() as temporary_directory:
    peft_version = version("peft")
    download_command = [
        "pip",
        "download",
        "-q",
        "--no-deps",
        "--no-binary",
        "peft",
        "-d",
        temporary_directory,
        f"peft=={peft_version}",
    ]
    subprocess.run([sys.executable, "-m", *download_command], check=True)
    with tarfile.open(Path(temporary_directory, f"peft-{peft_version}.tar.gz")) as archive:
        archive.extractall(temporary_directory, filter="data")
    tests_directory = Path(temporary_directory, f"peft-{peft_version}", "tests")
    (tests_directory / "__init__.py").touch()  # missing from the source distribution
    # Replace hard-coded names of LoRA's trainable tensors with GOLA's.
    suite_path = tests_directory / "test_custom_models.py"
    suite_source = re.sub(r'(\.lora_[AB](?:\.\w+)?)\.weight"', r'\1.redundant"', suite_path.read_text("utf-8"))
    suite_path.write_text(re.sub(r'(\.lora_embedding_[AB]\.\w+)"', r'\1.redundant"', suite_source), "utf-8")
    # PEFT's test package is also named `tests`, so import the plugin as a top-level module.
    import_paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    pytest_options = ["-p", "gola_plugin", "-c", os.devnull, "--rootdir", ".", "-q", "-W", "ignore", *sys.argv[1:]]
    command = [sys.executable, "-m", "pytest", *pytest_options, "tests/test_custom_models.py"]
    sys.exit(subprocess.run(command, cwd=tests_directory.parent, env=environment).returncode)
