"""Execute the runs that are missing from the results file, so that an interrupted benchmark resumes."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

from .methods import METHODS
from .methods.method import Settings
from .results import Run, append_result, filter_runs, read_results
from .runs import execute_run
from .selection import GOLA_METHOD_BY_OLD_DATA, TUNING_SEED, search_settings, select_best_baseline, select_best_runs
from .source_lora import load_task
from .tasks import TASKS

SEEDS = (0, 1, 2)
SETTINGS_SOURCE_BY_METHOD = {"unrehearsed": "calibrated"}  # not tuned: run once at the other method's best settings
STAGES = ("first", "search", "seeds")

_load_task_cached = functools.cache(load_task)


@dataclass
class Benchmark:
    data_directory: Path
    work_directory: Path
    results_path: Path
    max_axis_count: int | None = None  # number of search axes to tune; None for all

    def get_or_compute_run(self, task_name: str, method_name: str, seed: int, settings: Settings) -> Run:
        """Return the stored run with these arguments, or execute it and append it to the results file."""
        run_key = {"task": task_name, "method": method_name, "settings": settings, "seed": seed}
        if stored_runs := filter_runs(read_results(self.results_path), **run_key):
            return stored_runs[0]
        loaded_task = _load_task_cached(task_name, self.data_directory, self.work_directory)
        run = run_key | execute_run(loaded_task, METHODS[method_name], settings, seed, record_trace=seed == TUNING_SEED)
        append_result(self.results_path, run)
        print(json.dumps(run), flush=True)
        return run

    def run_stage(self, stage: str, task_name: str, method_name: str) -> None:
        """Run a method at its initial settings ("first"), tune it ("search"), or repeat its best run ("seeds")."""
        method_class = METHODS[method_name]
        runs = read_results(self.results_path)
        if method_class.generative_tasks_only and not TASKS[task_name].generates_samples:
            return
        axes = method_class.get_search_axes(TASKS[task_name])
        evaluate_settings = functools.partial(self.get_or_compute_run, task_name, method_name, TUNING_SEED)
        if method_name in SETTINGS_SOURCE_BY_METHOD:
            best_runs = select_best_runs(runs, task_name, SETTINGS_SOURCE_BY_METHOD[method_name])
            if stage == "search" and best_runs:
                evaluate_settings(best_runs[0]["settings"])
        elif stage == "first":
            evaluate_settings({name: axis.initial_value for name, axis in axes.items()})
        elif stage == "search":
            search_settings(axes, evaluate_settings, self.max_axis_count)
        elif method_name in _get_compared_methods(runs, task_name) and (
            best_runs := select_best_runs(runs, task_name, method_name)
        ):
            for seed in SEEDS:
                self.get_or_compute_run(task_name, method_name, seed, best_runs[0]["settings"])


def _get_compared_methods(runs: list[Run], task_name: str) -> set[str | None]:
    old_data_levels = ("inputs", "none") if TASKS[task_name].generates_samples else ("inputs",)
    return {
        name
        for old_data in old_data_levels
        for name in (GOLA_METHOD_BY_OLD_DATA[old_data], select_best_baseline(runs, task_name, old_data))
    }
