"""Tables of the stored runs. Settings are chosen on validation scores, and test scores are reported."""

from collections.abc import Iterator
from statistics import StatisticsError, correlation, fmean, stdev

from ..timing import print_table
from .methods import METHODS
from .results import Run, filter_runs
from .selection import TUNING_SEED, select_best_runs
from .targets import build_comparisons, evaluate_targets, get_test_values
from .tasks import TASKS

_STATUS_LABELS = {True: "yes", False: "no", None: "runs are missing"}
_OLD_DATA_LABELS = {"none": "none", "inputs": "unlabelled", "labelled": "labelled"}


def _format_metric(runs: list[Run], key: str) -> str:
    values = get_test_values(runs, key)
    decimal_count = 3 if TASKS[runs[0]["task"]].unit == "nats" or key.endswith("loss") else 1
    text = f"{fmean(values):.{decimal_count}f}"
    if len(values) > 1:
        text += f" ± {stdev(values):.{decimal_count}f}"
    return text


def _format_title(task_name: str) -> str:
    return f"{TASKS[task_name].title} ({TASKS[task_name].unit}{', held out' if TASKS[task_name].held_out else ''})"


def _build_comparison_rows(runs: list[Run], old_data: str) -> Iterator[list[str]]:
    for comparison in build_comparisons(runs, old_data):
        cells = [
            _format_metric(method_runs, key)
            for key in ("forgotten", "new")
            for method_runs in (comparison.gola_runs, comparison.baseline_runs)
        ]
        baseline_label = METHODS[comparison.baseline_runs[0]["method"]].label
        resolution = f"{TASKS[comparison.task].forgetting_resolution:.2g}"
        yield [
            _format_title(comparison.task),
            baseline_label,
            *cells,
            f"{comparison.compute_forgetting_ratio():.2f}",
            resolution,
        ]


def _build_method_rows(runs: list[Run], task_name: str) -> Iterator[list[object]]:
    for name, method_class in METHODS.items():
        if best_runs := select_best_runs(runs, task_name, name):
            settings = ", ".join(f"{key} {value}" for key, value in best_runs[0]["settings"].items())
            tuning_run_count = len(filter_runs(runs, task=task_name, method=name, seed=TUNING_SEED))
            cells = [_format_metric(best_runs, key) for key in ("new", "old", "forgotten", "old_loss")]
            yield [
                method_class.label,
                _OLD_DATA_LABELS[method_class.old_data],
                *cells,
                settings,
                tuning_run_count,
                len(best_runs),
            ]


def collect_trace_points(runs: list[Run], task_name: str) -> list[list[float]]:
    """Return [step, drift, score decrease, loss increase] points of the runs that use unlabelled old samples."""
    calibrated_runs = [run for run in filter_runs(runs, task=task_name) if METHODS[run["method"]].old_data == "inputs"]
    return [point for run in calibrated_runs for point in run.get("trace", ())]


def _format_rank_correlation(first_values: tuple[float, ...], second_values: tuple[float, ...]) -> str:
    def compute_ranks(values: tuple[float, ...]) -> list[float]:
        return [sum(other_value < value for other_value in values) + values.count(value) / 2 for value in values]

    try:
        return f"{correlation(compute_ranks(first_values), compute_ranks(second_values)):.2f}"
    except StatisticsError:
        return "no variation"


def _build_drift_rows(runs: list[Run]) -> Iterator[list[object]]:
    for task_name in TASKS:
        if points := collect_trace_points(runs, task_name):
            _, drifts, scores, losses = zip(*points, strict=True)
            ranges = [f"{min(values):.3g} to {max(values):.3g}" for values in (drifts, scores)]
            yield [
                _format_title(task_name),
                len(points),
                *ranges,
                *(_format_rank_correlation(drifts, forgetting_values) for forgetting_values in (scores, losses)),
            ]


def print_tables(runs: list[Run]) -> None:
    print_table(
        ["Target", "Reached", "Met"],
        ([name, measured, _STATUS_LABELS[is_met]] for name, measured, is_met in evaluate_targets(runs)),
    )
    columns = ["Best rival", "Forgotten: GOLA", "Rival", "New task: GOLA", "Rival", "Share of forgetting", "Floor"]
    print_table(["With unlabelled old examples", *columns], _build_comparison_rows(runs, "inputs"))
    print_table(["With no old data", *columns], _build_comparison_rows(runs, "none"))
    columns = ["Old data", "New task", "Old task", "Forgotten", "Old task's loss", "Settings", "Tried", "Seeds"]
    for task_name in TASKS:
        if filter_runs(runs, task=task_name):
            print_table([_format_title(task_name), *columns], _build_method_rows(runs, task_name))
    columns = ["Points", "Drift", "Forgotten", "Rank correlation with what is forgotten", "With the old task's loss"]
    print_table(["Task", *columns], _build_drift_rows(runs))
    print(f"{len(runs)} runs took {sum(run['seconds'] for run in runs) / 60:.0f} minutes of CPU time.")
