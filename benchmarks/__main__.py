"""Run the main benchmarks, the GPU tests and then the remaining benchmarks, within a deadline."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, NamedTuple

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
KILL_GRACE_SECONDS = 4  # between SIGINT and SIGKILL, so that pytest can report its failures
MIN_JOB_SECONDS = 60  # so that under a short deadline the first jobs finish, instead of every job timing out
# This process never imports torch, so a device that hangs cannot make it miss the deadline.
BOOTSTRAP_SCRIPT = """import runpy, sys
from benchmarks import adapters, timing
adapters.install_k_means_fallback()
print(timing.describe_environment(), end="\\n\\n")
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)"""


class Job(NamedTuple):
    name: str
    command: str  # the arguments after `python -m`
    time_weight: int = 0  # relative part of the time budget; a job with 0 may use all the remaining time
    required_modules: tuple[str, ...] = ()


def build_jobs(lasher_results: Path | None) -> list[Job]:
    xdist_option = " -n 4" if find_spec("xdist") and (os.cpu_count() or 1) >= 8 else ""
    jobs = [
        Job("step", "benchmarks.step --mode defaults --rounds 10", 15),
        Job("rehearsal", "benchmarks.rehearsal", 16),
        Job("tracking", "benchmarks.tracking", 29, ("cv2",)),
        Job("tracker-training", "benchmarks.tracker_training", 20, ("cv2",)),
        Job("tests", f"pytest -q -m gpu --tb=short --disable-warnings{xdist_option}", 20, ("pytest",)),
        Job("host", "benchmarks.host"),
        Job("penalty", "benchmarks.penalty"),
        Job("step-4-bit", "benchmarks.step --mode 4-bit", required_modules=("bitsandbytes",)),
        Job("step-others", "benchmarks.step --mode eager shallow ragged float32 compiled"),
        Job("conversion", "benchmarks.conversion", required_modules=("k_means_constrained",)),
        Job("calibration", "benchmarks.calibration"),
        Job("interfaces", "benchmarks.interfaces", required_modules=("k_means_constrained",)),
        Job(
            "tracker-commands",
            "benchmarks.tracker_commands",
            required_modules=("av", "cv2", "k_means_constrained", "onnx"),
        ),
    ]
    if lasher_results:
        results_directory = shlex.quote(str(lasher_results.resolve()))
        jobs.append(
            Job("evaluation", f"benchmarks.evaluation --results {results_directory}", required_modules=("rgbt",))
        )
    return jobs


class ReportWriter:
    """Writes the report file and echoes it to stdout. Jobs write to it directly, so their output survives a kill."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.echoed_byte_count = file, 0

    def write(self, text: str) -> None:
        self.file.write(f"{text}\n\n".encode())
        self.echo_new_output()

    def echo_new_output(self) -> None:
        new_output = Path(self.file.name).read_bytes()[self.echoed_byte_count :]
        self.echoed_byte_count += len(new_output)
        sys.stdout.buffer.write(new_output)
        sys.stdout.flush()


def run_job(job: Job, timeout: float, report: ReportWriter) -> str:
    """Run `job` in a subprocess, since jobs set thread counts and measure peak memory.

    Args:
        job: The job to run.
        timeout: Seconds until the process group is killed, including `KILL_GRACE_SECONDS`.
        report: Receives the job's stdout, and the end of its stderr if it fails.

    Returns:
        "finished", "failed", or "cut short" after a timeout.
    """
    python_paths = filter(None, [str(REPOSITORY_ROOT / "src"), os.environ.get("PYTHONPATH")])
    environment_overrides = {
        "PYTHONPATH": os.pathsep.join(python_paths),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-c", BOOTSTRAP_SCRIPT, *shlex.split(job.command)]
    interrupt_time = time.monotonic() + timeout - KILL_GRACE_SECONDS
    with tempfile.TemporaryFile() as stderr_file:
        process = subprocess.Popen(
            command,
            cwd=REPOSITORY_ROOT,
            env=os.environ | environment_overrides,
            stdout=report.file,
            stderr=stderr_file,
            start_new_session=True,
        )
        try:
            while process.poll() is None and time.monotonic() < interrupt_time:
                time.sleep(0.2)
                report.echo_new_output()
            exit_code = process.poll()
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(KILL_GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # includes data loader and compiler workers
        if exit_code:
            stderr_file.seek(0)
            report.write(f"\n```\n{stderr_file.read()[-3000:].decode(errors='replace')}\n```")
    if exit_code is None:
        return "cut short"
    return "failed" if exit_code else "finished"


def run_jobs(jobs: list[Job], timeout: float, output_path: Path) -> dict[str, str]:
    """Run `jobs` in order within `timeout` seconds, and return their outcomes. Unused time goes to later jobs."""
    deadline, outcomes = time.monotonic() + timeout, {}
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with output_path.open("wb", buffering=0) as file:
        report = ReportWriter(file)
        for index, job in enumerate(jobs):
            start_time = time.monotonic()
            remaining_seconds = deadline - start_time
            pending_weight = sum(pending_job.time_weight for pending_job in jobs[index:])
            time_fraction = job.time_weight / pending_weight if job.time_weight else 1
            job_timeout = min(remaining_seconds, max(MIN_JOB_SECONDS, time_fraction * remaining_seconds))
            if missing_modules := [name for name in job.required_modules if not find_spec(name)]:
                outcomes[job.name] = f"skipped, missing {', '.join(missing_modules)}"
            elif job_timeout <= KILL_GRACE_SECONDS:
                outcomes[job.name] = "skipped, no time left"
            else:
                report.write(f"## python -m {job.command}")
                outcomes[job.name] = run_job(job, job_timeout, report)
                report.write(f"\n{outcomes[job.name].capitalize()} after {time.monotonic() - start_time:.0f} s.")
        report.write("## Summary\n\n" + "\n".join(f"- {name}: {outcome}" for name, outcome in outcomes.items()))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--minutes", type=float, default=8.75, help="the deadline (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks.md"), help="(default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=[job.name for job in build_jobs(Path())], help="run only these")
    parser.add_argument("--lasher-results", type=Path, help="a tracker's results on LasHeR; adds `evaluate`'s table")
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error(f"--minutes must be greater than 0, got {args.minutes}")
    if "evaluation" in (args.only or ()) and not args.lasher_results:
        parser.error("--only evaluation requires --lasher-results")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # so that the running job is stopped too
    jobs = [job for job in build_jobs(args.lasher_results) if not args.only or job.name in args.only]
    outcomes = run_jobs(jobs, 60 * args.minutes, args.output)
    print(f"Written to {args.output}")
    sys.exit("failed" in outcomes.values())


if __name__ == "__main__":
    main()
