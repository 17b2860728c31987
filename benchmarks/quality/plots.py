"""Plot forgetting against the new-task score for each task, and drift against measured forgetting."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .methods import METHODS
from .report import collect_trace_points
from .results import Run, filter_runs
from .selection import TUNING_SEED, select_best_runs
from .targets import compute_test_mean, get_test_values
from .tasks import TASKS

COLUMN_COUNT = 4


def _draw_task(axes: Axes, runs: list[Run], task_name: str) -> None:
    for index, (name, method_class) in enumerate(METHODS.items()):
        if best_runs := select_best_runs(runs, task_name, name):
            style = {"color": f"C{index}", "marker": "o" if method_class.is_baseline else "D"}
            tuning_runs = filter_runs(runs, task=task_name, method=name, seed=TUNING_SEED)
            axes.scatter(
                get_test_values(tuning_runs, "new"), get_test_values(tuning_runs, "forgotten"), 14, alpha=0.4, **style
            )
            axes.scatter(
                compute_test_mean(best_runs, "new"),
                compute_test_mean(best_runs, "forgotten"),
                70,
                edgecolor="black",
                label=method_class.label,
                **style,
            )
    axes.set_yscale("symlog", linthresh=4 * TASKS[task_name].forgetting_resolution)
    axes.yaxis.set_major_formatter("{x:g}")
    unit = TASKS[task_name].unit
    axes.set(title=TASKS[task_name].title, xlabel=f"New task ({unit})", ylabel=f"Forgotten ({unit})")


def _draw_drift(axes: Axes, runs: list[Run], task_names: list[str]) -> None:
    for task_name, marker in zip(task_names, "ov^s<>P", strict=False):
        if points := collect_trace_points(runs, task_name):
            _, drifts, _, losses = zip(*points, strict=True)
            axes.scatter(drifts, losses, 16, marker=marker, label=TASKS[task_name].title)
    axes.set_xscale("symlog", linthresh=1e-3)
    axes.set_yscale("symlog", linthresh=1e-2)
    axes.set(title="Drift and true forgetting", xlabel="drift(model)", ylabel="Rise in the old task's loss (nats)")
    axes.legend(fontsize="small")


def plot_runs(runs: list[Run], output_path: Path) -> None:
    task_names = [task_name for task_name in TASKS if filter_runs(runs, task=task_name)]
    row_count = math.ceil((len(task_names) + 1) / COLUMN_COUNT)
    figure = Figure((3.8 * COLUMN_COUNT, 3.6 * row_count + 0.7), layout="constrained")
    handles_by_label = {}
    for index, task_name in enumerate(task_names, 1):
        axes = figure.add_subplot(row_count, COLUMN_COUNT, index)
        _draw_task(axes, runs, task_name)
        handles_by_label |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if any(collect_trace_points(runs, task_name) for task_name in task_names):
        _draw_drift(figure.add_subplot(row_count, COLUMN_COUNT, len(task_names) + 1), runs, task_names)
    figure.legend(handles_by_label.values(), handles_by_label, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(output_path, dpi=100)
