"""The matrix of versions and tools: `uvx nox`, or `uvx nox -s NAME` for one session.

Arguments after `--` go to pytest, in place of the core tests. Each session has an environment of its own.
"""

from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"

# Session name -> (Python version, arguments of the install command).
STACKS = {
    "floors": ("3.11", "--resolution=lowest-direct .[plot]"),
    "peft-0.19": ("3.13", ".[tracker] torch==2.9.0 peft==0.19.0 transformers==5.3.0"),
}
TOOLS = {
    "axolotl": ("3.12", "axolotl==0.21.0"),
    "swift": ("3.12", "ms-swift==4.6.0 torch==2.14.1"),
    "llamafactory": ("3.13", "llamafactory==0.9.5 torch==2.9.0 torchaudio==2.9.0"),
    "unsloth": ("3.12", "unsloth==2026.10.9 torchvision==0.29.1"),
}
OFFLINE_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}


def build_session_parameters(environments: dict[str, tuple[str, str]]) -> list:
    return [
        nox.param(python_version, name, install_arguments.split(), id=name)
        for name, (python_version, install_arguments) in environments.items()
    ]


def run_core_tests(session: nox.Session, *extra_test_paths: str) -> None:
    session.run("pytest", *(session.posargs or ["@tests/core.txt", *extra_test_paths]), env=OFFLINE_ENVIRONMENT)


@nox.session
@nox.parametrize("python,name,install_arguments", build_session_parameters(STACKS))
def stack(session: nox.Session, name: str, install_arguments: list[str]) -> None:
    session.install(*install_arguments, "pytest>=9", "datasets>=4")
    tests_by_extra = {".[plot]": "tests/cli/test_commands.py", ".[tracker]": "tests/tracker/network/test_fused.py"}
    run_core_tests(session, *(tests_by_extra[argument] for argument in install_arguments if argument in tests_by_extra))


@nox.session
@nox.parametrize("python,name,install_arguments", build_session_parameters(TOOLS))
def tool(session: nox.Session, name: str, install_arguments: list[str]) -> None:
    """Install a tool, add this package with the tool's dependencies pinned, and run the core and tool tests."""
    session.install(*install_arguments, "pip", "pytest>=9")
    installed_requirements = session.run("pip", "freeze", silent=True).splitlines()
    constraints_path = Path(session.create_tmp(), "pins.txt")
    # OR-Tools, which groups the ranks, may require an older protobuf, so protobuf is not pinned.
    constraints_path.write_text(
        "\n".join(line for line in installed_requirements if "==" in line and not line.startswith("protobuf=="))
    )
    session.run("pip", "install", "-q", "--no-compile", "-c", constraints_path, ".", *install_arguments)
    run_core_tests(session)
    session.run("pytest", f"tests/tools/test_{name}.py", env=OFFLINE_ENVIRONMENT)  # separately: the tools patch PEFT
    if name == "unsloth":
        cpu_environment = {
            "UNSLOTH_ALLOW_CPU": "1",
            "TRITON_INTERPRET": "1",
            "UNSLOTH_COMPILE_LOCATION": session.create_tmp(),
        }
        session.run("pytest", "tests/tools/test_unsloth_kernels.py", env=OFFLINE_ENVIRONMENT | cpu_environment)
