"""Output directories under killed processes, write failures and concurrent writers."""

import multiprocessing
import os
from pathlib import Path

import pytest

from gola_peft import to_lora
from gola_peft.checkpoints.output_directory import create_output_directory
from gola_peft_cli import main

from ..helpers import build_gola, build_llama

EXPECTED_FILES = ["README.md", "adapter_config.json", "adapter_model.safetensors"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_llama().save_pretrained("base")
    build_gola().save_pretrained("gola")


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def exit_after_renames(rename_count):
    original_rename, remaining_calls = Path.rename, iter(range(rename_count))
    Path.rename = lambda *paths: os._exit(9) if next(remaining_calls, None) is None else original_rename(*paths)
    with create_output_directory("out") as directory:
        for file_name in ("adapter_config.json", "first", "second"):
            (directory / file_name).touch()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("output_exists", "rename_count"), [(False, 0), (True, 0), (True, 2)])
def test_export_succeeds_after_killed_writer(output_exists, rename_count):
    if output_exists:
        Path("out").mkdir()
    writer = multiprocessing.get_context("fork").Process(target=exit_after_renames, args=(rename_count,))
    writer.start()
    writer.join()
    assert writer.exitcode == 9 and not Path("out/adapter_config.json").exists()
    to_lora("gola", "out")
    assert list_file_names("out") == EXPECTED_FILES and list_file_names(".") == ["base", "gola", "out"]


def test_concurrent_write_to_same_directory_raises():
    with create_output_directory("out") as directory:
        (directory / "first").touch()
        with pytest.raises(FileExistsError, match="Another process"):
            to_lora("gola", "out")
        to_lora("gola", "other")
    assert list_file_names("out") == ["first"] and list_file_names("other") == EXPECTED_FILES


@pytest.mark.parametrize("file_size_limit", [100, 5000])
@pytest.mark.parametrize("command_line", ["export gola out", "merge gola out --base base"])
def test_write_failure_reports_error_and_leaves_no_output(command_line, file_size_limit, capsys):
    resource = pytest.importorskip("resource")
    capsys.readouterr()
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, original_limits[1]))
    try:
        exit_code = main(command_line.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    (error_line,) = capsys.readouterr().err.splitlines()
    assert exit_code == 1 and "out could not be written" in error_line and "File too large" in error_line
    assert list_file_names(".") == ["base", "gola"]
