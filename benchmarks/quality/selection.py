"""Select each method's settings, and the best baseline, by validation scores only."""

import math
from collections.abc import Callable

from .methods import METHODS
from .methods.method import SearchAxis, Settings
from .results import Run, filter_runs

TUNING_SEED = 0
GOLA_METHOD_BY_OLD_DATA = {"inputs": "calibrated", "none": "self"}


def compute_selection_key(run: Run) -> tuple[float, float]:
    """Return a sort key: the sum of the old and new validation scores, then lower loss. Diverged runs sort lowest."""
    metrics = run["validation"]
    total_score = round(metrics["old"] + metrics["new"], 3)
    total_loss = metrics["old_loss"] + metrics["new_loss"]
    return (total_score, -total_loss) if math.isfinite(total_loss) else (-math.inf, -math.inf)


def search_settings(
    axes: dict[str, SearchAxis], evaluate_settings: Callable[[Settings], Run], max_axis_count: int | None = None
) -> Run:
    """Return the best run of a coordinate search: increase each setting while the score improves, else decrease it.

    Args:
        axes: The settings to tune, in search order.
        evaluate_settings: Returns the run for the given settings.
        max_axis_count: Number of leading axes to tune, or None for all.
    """
    best_run = evaluate_settings({name: axis.initial_value for name, axis in axes.items()})
    for name, axis in list(axes.items())[:max_axis_count]:
        initial_index = axis.values.index(axis.initial_value)
        for candidate_values in (axis.values[initial_index + 1 :], axis.values[:initial_index][::-1]):
            for value in candidate_values:
                trial_run = evaluate_settings(best_run["settings"] | {name: value})
                if compute_selection_key(trial_run) <= compute_selection_key(best_run):
                    break
                best_run = trial_run
            if best_run["settings"][name] != axis.initial_value:
                break
    return best_run


def select_best_runs(runs: list[Run], task_name: str, method_name: str) -> list[Run]:
    """Return the runs of every seed at the method's best settings, sorted by seed."""
    tuning_runs = filter_runs(runs, task=task_name, method=method_name, seed=TUNING_SEED)
    if not tuning_runs:
        return []
    matching_runs = filter_runs(
        runs, task=task_name, method=method_name, settings=max(tuning_runs, key=compute_selection_key)["settings"]
    )
    return sorted(matching_runs, key=lambda run: run["seed"])


def select_best_baseline(runs: list[Run], task_name: str, old_data: str) -> str | None:
    """Return the name of the best baseline that requires no more than `old_data`, which is "inputs" or "none"."""
    eligible_methods = [
        name
        for name, method_class in METHODS.items()
        if method_class.is_baseline and method_class.old_data in (old_data, "none")
    ]
    tuning_runs = [
        run for run in filter_runs(runs, task=task_name, seed=TUNING_SEED) if run["method"] in eligible_methods
    ]
    return max(tuning_runs, key=compute_selection_key)["method"] if tuning_runs else None
