"""The package works when installed outside the checkout. Its dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples.rgbt_tracker.config import SHIPPED, Architecture
from examples.rgbt_tracker.data.synthetic import generate
from examples.rgbt_tracker.network.checkpoints import Checkpoint
from examples.rgbt_tracker.network.model import Network

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
SMOKE_TEST_SCRIPT = """
import pathlib, sys, peft, torch, gola_peft
package = pathlib.Path(gola_peft.__file__).parent
assert package.parent == pathlib.Path(sys.argv[1]) and (package / "py.typed").exists()

def base():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 16))

x = torch.ones(2, 16)
lora = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
lora.save_pretrained("lora")
model = peft.get_peft_model(base(), gola_peft.from_lora("lora"))
torch.testing.assert_close(model(x), lora(x))
model(x).sum().backward()
torch.optim.AdamW(model.parameters()).step()
trained = model(x)
assert gola_peft.last_penalty(model) > 0 and not torch.allclose(trained, lora(x))
torch.testing.assert_close(model.merge_and_unload()(x), trained)
"""


PIP_COMMAND, OFFLINE_OPTIONS = (
    (sys.executable, "-m", "pip", "-q"),
    ("--no-deps", "--no-build-isolation", "--no-cache-dir"),
)


@pytest.fixture
def project_directory(tmp_path):
    project_directory = tmp_path / "project"
    for name in ("src", "examples"):
        shutil.copytree(REPOSITORY_ROOT / name, project_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, project_directory)
    return project_directory


@pytest.fixture
def site_directory(tmp_path):
    return tmp_path / "site"


@pytest.fixture
def command_runner(tmp_path, site_directory):
    """A function that runs a command with `site_directory` as its PYTHONPATH, and returns its stdout."""
    settings = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site_directory)}, "text": True}
    return lambda *command: subprocess.check_output(command, **settings)


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installed_package_runs_outside_checkout(
    install_source, project_directory, site_directory, command_runner, tmp_path
):
    if install_source == "wheel":
        command_runner(*PIP_COMMAND, "wheel", *OFFLINE_OPTIONS, project_directory)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        if not shutil.which("git"):
            pytest.skip("needs git")
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            command_runner("git", "-C", project_directory, *command.split())
        requirement = f"git+{project_directory.as_uri()}"
    command_runner(*PIP_COMMAND, "install", *OFFLINE_OPTIONS, "--target", site_directory, requirement)
    shutil.rmtree(project_directory)
    installed_names = {path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"} - {
        "bin",
        "__pycache__",
    }
    assert installed_names == {"gola_peft", "gola_peft_cli.py", "rgbt_tracker"}
    assert (site_directory / "rgbt_tracker/weights" / SHIPPED.name).read_bytes() == SHIPPED.read_bytes()
    command_runner(sys.executable, "-c", SMOKE_TEST_SCRIPT, site_directory)
    command_runner(site_directory / "bin" / "gola-peft", "--help")

    torch.manual_seed(0)
    network = Network(Architecture("", depth=1, width=16, heads=2, search_size=112))
    Checkpoint(network.architecture, network.state_dict()).save(tmp_path / "merged.safetensors")
    generate(tmp_path / "data", "test", sequences=2, frames=3)
    command, dataset_options = site_directory / "bin" / "rgbt-tracker", ("--dataset=lasher", "--root=data")
    command_runner(command, "track", *dataset_options, "--checkpoint=merged.safetensors", "--output=results")
    report = json.loads(command_runner(command, "evaluate", *dataset_options, "--results=results", "--json"))
    assert report["frames"] == 6 and report["sr"] > 0


def test_editable_install_exposes_only_tracker_example(project_directory, site_directory, command_runner):
    command_runner(
        *PIP_COMMAND, "install", *OFFLINE_OPTIONS, "--target", site_directory, "--editable", project_directory
    )
    # Put the paths from the new .pth files before those of this checkout's installation.
    reorder_statement = "sys.path.sort(key=known.__contains__)"
    (site_directory / "sitecustomize.py").write_text(
        f"import site, sys; known = {{*sys.path}}; site.addsitedir({str(site_directory)!r}); {reorder_statement}"
    )
    assert command_runner(site_directory / "bin" / "rgbt-tracker", "--help").startswith("usage: rgbt-tracker")
    assert "evaluate" in command_runner(sys.executable, "-m", "rgbt_tracker", "--help")
    code = "from importlib.util import find_spec as f; print(f('demo'), f('examples'), f('rgbt_tracker.frames').origin)"
    assert (
        command_runner(sys.executable, "-c", code).strip()
        == f"None None {project_directory / 'examples/rgbt_tracker/frames.py'}"
    )
