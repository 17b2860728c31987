"""`python -m benchmarks` meets its deadline, and the benchmarks' GPU branches run on a simulated GPU."""

import sys
import time
from dataclasses import replace
from importlib.util import find_spec

import psutil
import pytest
import torch
import transformers

from benchmarks import __main__ as runner
from benchmarks import rehearsal, timing, tracker_training, tracking
from benchmarks.__main__ import Job, run_jobs

from .gpu.devices import is_device_available, use_devices
from .helpers import build_llama

HANGING_SCRIPT = """import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if child := os.fork():
    print("child", child)
time.sleep(60)"""


@pytest.fixture
def run_python_jobs(tmp_path, monkeypatch):
    """Run jobs whose commands are Python statements, to avoid importing torch. Return the outcomes and the report."""
    monkeypatch.setattr(runner, "BOOTSTRAP_SCRIPT", "import sys; exec(sys.argv[1])")
    monkeypatch.setattr(runner, "KILL_GRACE_SECONDS", 0.3)
    return lambda seconds, *jobs: (run_jobs(list(jobs), seconds, path := tmp_path / "figures.md"), path.read_text())


def test_first_job_gets_the_minimum_timeout_despite_a_low_time_weight(run_python_jobs):
    outcomes, _ = run_python_jobs(20, Job("first", "'import time; time.sleep(0.5)'", 1), Job("second", "pass", 99))
    assert outcomes["first"] == "finished"


def test_timed_out_job_is_killed_with_its_children_and_its_output_is_kept(run_python_jobs, monkeypatch):
    monkeypatch.setattr(runner, "MIN_JOB_SECONDS", 0)
    start_time = time.monotonic()
    jobs = [Job("hangs", f"'{HANGING_SCRIPT}'", 1), Job("next", "print(6*7)", 1)]
    outcomes, report = run_python_jobs(4, *jobs, Job("spare", f"'{HANGING_SCRIPT}'"), Job("late", "print(1)"))
    assert time.monotonic() - start_time < 5.5
    assert list(outcomes.values()) == ["cut short", "finished", "cut short", "skipped, no time left"]
    assert "\n42\n" in report and "- hangs: cut short" in report
    child_pid = next(int(line.split()[1]) for line in report.splitlines() if line.startswith("child "))
    assert not psutil.pid_exists(child_pid) or psutil.Process(child_pid).status() == psutil.STATUS_ZOMBIE


def test_failed_and_skipped_jobs_are_reported_and_later_jobs_run(run_python_jobs):
    jobs = [Job("breaks", "1/0", 1), Job("lacks", "print(1)", 1, ("no_such_package",)), Job("last", "print(6*7)")]
    outcomes, report = run_python_jobs(30, *jobs)
    assert list(outcomes.values()) == ["failed", "skipped, missing no_such_package", "finished"]
    assert "ZeroDivisionError" in report and "\n42\n" in report


@pytest.fixture
def run_on_simulated_gpu(monkeypatch, capsys):
    """Run a benchmark on a simulated GPU, without the compiler, and return the names of its rows."""
    if is_device_available("cuda"):
        pytest.skip("`python -m benchmarks` runs these branches on the real GPU")
    gpu = torch.device("cuda", 0)
    for module in (timing, rehearsal):
        monkeypatch.setattr(module, "DEVICE", gpu)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(gpu))  # Accelerate does not detect a simulated GPU
    tracker_modules = ("examples.rgbt_tracker.tracker", "examples.rgbt_tracker.training.loop")
    for module in ("benchmarks.tracking", "benchmarks.tracker_training", *tracker_modules):
        monkeypatch.setattr(f"{module}.choose_device", lambda *_: gpu)
    for name in ("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    for module in (tracking, tracker_training):
        monkeypatch.setattr(module, "GPU_BATCH", 2)
    monkeypatch.setattr(tracker_training, "GPU_STEPS", 1)
    monkeypatch.setattr(tracker_training, "GPU_WORKERS", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)

    def run_benchmark(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", "--rounds=1", *arguments])
        with use_devices("cuda"):
            module.main()
        return [line.split(" | ")[0][2:] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]

    return run_benchmark


def test_tracking_benchmark_reports_eager_rows_before_compiled_rows(run_on_simulated_gpu):
    flag_variants = ["", " --batch-size 2", " --compile", " --compile --batch-size 2"]
    assert run_on_simulated_gpu(tracking, "--depth=1", "--width=64") == [
        tracking.BASELINE,
        *(f"`track{flags}`" for flags in flag_variants),
    ]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_tracker_training_benchmark_reports_eager_rows_before_compiled_rows(run_on_simulated_gpu, monkeypatch):
    monkeypatch.setattr(tracker_training, "measure_loader_rows", lambda samples: [])  # which uses no GPU
    build_backbone = tracker_training.create_random_backbone
    monkeypatch.setattr(
        tracker_training, "create_random_backbone", lambda *sizes: replace(build_backbone(*sizes), search_size=56)
    )
    rows = run_on_simulated_gpu(tracker_training, "--depth=1", "--width=64")[:5]
    assert ["--compile" in row for row in rows] == [False, False, False, True, True]


def test_rehearsal_benchmark_reports_one_row_per_case(run_on_simulated_gpu, monkeypatch):
    case = rehearsal.Case("Tiny", transformers.AutoModelForCausalLM, build_llama(num_hidden_layers=1).config, 8, 8, 6)
    monkeypatch.setattr(rehearsal, "build_cases", lambda: [case])
    assert run_on_simulated_gpu(rehearsal) == ["Tiny"]


def test_every_job_names_an_importable_module(tmp_path):
    jobs = runner.build_jobs(tmp_path)
    assert jobs and all(find_spec(job.command.split()[0]) for job in jobs)
