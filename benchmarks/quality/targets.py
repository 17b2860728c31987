"""Evaluate the library's quality targets on the test scores of the stored runs."""

from collections.abc import Iterator
from statistics import fmean, geometric_mean, stdev
from typing import NamedTuple

from .results import Run
from .selection import GOLA_METHOD_BY_OLD_DATA, select_best_baseline, select_best_runs
from .tasks import TASKS


class TargetResult(NamedTuple):
    name: str
    measured: str
    is_met: bool | None  # None if required runs are missing


class Comparison(NamedTuple):
    """The runs of GOLA and of a baseline on one task, one run per seed."""

    task: str
    gola_runs: list[Run]
    baseline_runs: list[Run]

    def compute_forgetting_ratio(self) -> float:
        """Return GOLA's forgetting over the baseline's, each clamped below to the task's `forgetting_resolution`."""
        gola_forgetting, baseline_forgetting = (
            max(compute_test_mean(runs, "forgotten"), TASKS[self.task].forgetting_resolution)
            for runs in (self.gola_runs, self.baseline_runs)
        )
        return gola_forgetting / baseline_forgetting

    def compute_new_task_gain(self) -> float:
        return compute_test_mean(self.gola_runs, "new") - compute_test_mean(self.baseline_runs, "new")

    def compute_new_task_stdev(self) -> float:
        """Return the larger of the two standard deviations of the new task's score."""
        return max(
            stdev(get_test_values(runs, "new")) if len(runs) > 1 else 0.0
            for runs in (self.gola_runs, self.baseline_runs)
        )


def get_test_values(runs: list[Run], metric: str) -> list[float]:
    return [run["test"][metric] for run in runs]


def compute_test_mean(runs: list[Run], metric: str) -> float:
    return fmean(get_test_values(runs, metric))


def build_comparisons(runs: list[Run], old_data: str) -> list[Comparison]:
    comparisons = []
    for task_name in TASKS:
        gola_runs = select_best_runs(runs, task_name, GOLA_METHOD_BY_OLD_DATA[old_data])
        baseline_name = select_best_baseline(runs, task_name, old_data)
        if gola_runs and baseline_name:
            comparisons.append(Comparison(task_name, gola_runs, select_best_runs(runs, task_name, baseline_name)))
    return comparisons


def _evaluate_baseline_targets(runs: list[Run]) -> Iterator[TargetResult]:
    names = (
        "At most half of the best rival's forgetting, in the geometric mean",
        "No more forgetting than that rival on any task",
        "The new task no worse than that rival's, beyond the seeds' spread",
    )
    comparisons = build_comparisons(runs, "inputs")
    if not comparisons:
        yield from (TargetResult(name, "not run", None) for name in names)
        return
    is_complete = len(comparisons) == len(TASKS)
    forgetting_ratio = geometric_mean(comparison.compute_forgetting_ratio() for comparison in comparisons)
    worst_comparison = max(comparisons, key=Comparison.compute_forgetting_ratio)
    regressions = []
    for comparison in comparisons:
        task_class = TASKS[comparison.task]
        score_deficit = -comparison.compute_new_task_gain()
        if score_deficit > comparison.compute_new_task_stdev() + 1e-9:
            regressions.append(f"{task_class.title} by {score_deficit:.3g} {task_class.unit}")
    worst_ratio = worst_comparison.compute_forgetting_ratio()
    outcomes = (
        (f"{forgetting_ratio:.2f} of it, over {len(comparisons)} of {len(TASKS)} tasks", forgetting_ratio <= 0.5),
        (f"at worst {worst_ratio:.2f} of it, on {TASKS[worst_comparison.task].title}", worst_ratio <= 1),
        ("worse on " + ", ".join(regressions) if regressions else "worse on none", not regressions),
    )
    for name, (measured, is_met) in zip(names, outcomes, strict=True):
        yield TargetResult(name, measured, is_met if is_complete else None)


def _evaluate_chat_target(runs: list[Run]) -> TargetResult:
    name = "Chat: 95% of both old and new answers in the right format"
    if not (gola_runs := select_best_runs(runs, "chat", GOLA_METHOD_BY_OLD_DATA["inputs"])):
        return TargetResult(name, "not run", None)
    old_score = compute_test_mean(gola_runs, "old")
    new_score = compute_test_mean(gola_runs, "new")
    return TargetResult(name, f"{old_score:.1f}% of old, {new_score:.1f}% of new", min(old_score, new_score) >= 95)


def _evaluate_no_old_data_target(runs: list[Run], task_name: str) -> TargetResult:
    name = f"No old data, {TASKS[task_name].title}: at most a fifth of LoRA's forgetting"
    gola_runs = select_best_runs(runs, task_name, GOLA_METHOD_BY_OLD_DATA["none"])
    lora_runs = select_best_runs(runs, task_name, "lora")
    if not (gola_runs and lora_runs):
        return TargetResult(name, "not run", None)
    forgetting_ratio = Comparison(task_name, gola_runs, lora_runs).compute_forgetting_ratio()
    gola_forgetting = compute_test_mean(gola_runs, "forgotten")
    lora_forgetting = compute_test_mean(lora_runs, "forgotten")
    forgetting_text = f"{gola_forgetting:.3g} against {lora_forgetting:.3g} {TASKS[task_name].unit}"
    return TargetResult(name, f"{forgetting_ratio:.2f} of it: {forgetting_text}", forgetting_ratio <= 0.2)


def _evaluate_new_classes_target(runs: list[Run]) -> TargetResult:
    name = "New classes: at most 5 points of the old lost"
    if not (gola_runs := select_best_runs(runs, "classes", GOLA_METHOD_BY_OLD_DATA["inputs"])):
        return TargetResult(name, "not run", None)
    forgetting = compute_test_mean(gola_runs, "forgotten")
    return TargetResult(name, f"{forgetting:.1f} points", forgetting <= 5)


def evaluate_targets(runs: list[Run]) -> list[TargetResult]:
    no_old_data_targets = [
        _evaluate_no_old_data_target(runs, name) for name, task_class in TASKS.items() if task_class.generates_samples
    ]
    return [
        *_evaluate_baseline_targets(runs),
        _evaluate_chat_target(runs),
        *no_old_data_targets,
        _evaluate_new_classes_target(runs),
    ]
