"""Precision, success and attribute plots for one or several trackers."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..data.files import write_atomically
from .metrics import Metric, Scores

_THRESHOLD_LABELS = {
    "precision": "Centre error threshold (pixels)",
    "normalized_precision": "Centre error threshold (fraction of the true size)",
    "success": "IoU threshold",
}


def write_plots(directory: Path, title: str, trackers: dict[str, Scores], attributes: dict[str, np.ndarray]) -> None:
    """Write a PNG per metric, and `attributes.png` if there are attributes."""
    metrics = next(iter(trackers.values())).protocol.metrics
    figures: dict[str, Figure] = {metric.measure: plot_curves(title, metric, trackers) for metric in metrics}
    if attributes:
        figures["attributes"] = plot_attributes(title, metrics, trackers, attributes)
    for name, figure in figures.items():
        with write_atomically(directory / f"{name}.png") as partial:
            figure.savefig(partial, dpi=150, bbox_inches="tight")


def plot_curves(title: str, metric: Metric, trackers: dict[str, Scores]) -> Figure:
    figure = Figure(figsize=(6, 4.5))
    axes = figure.subplots()
    ranked = sorted(enumerate(trackers.items()), key=lambda item: -item[1][1].score(metric))
    for index, (_, scores) in ranked:
        axes.plot(metric.thresholds, 100 * scores.curve(metric), **_get_line_style(index))
    if isinstance(metric.summary, int):
        axes.axvline(metric.thresholds[metric.summary], color="0.5", linewidth=0.8)
    axes.set(xlim=(0, metric.last_threshold), ylim=(0, 101), xlabel=_THRESHOLD_LABELS[metric.measure])
    axes.set(ylabel="Frames (%)", title=f"{title}: {metric.measure.replace('_', ' ')} ({metric.key.upper()})")
    axes.grid(alpha=0.3)
    _add_legend(figure, [f"{scores.score(metric):.1f}  {name}" for _, (name, scores) in ranked])
    return figure


def plot_attributes(
    title: str, metrics: tuple[Metric, ...], trackers: dict[str, Scores], attributes: dict[str, np.ndarray]
) -> Figure:
    """A panel per metric, with a row per attribute and a dot per tracker."""
    figure = Figure(figsize=(3.2 * len(metrics), 1.5 + 0.25 * len(attributes)))
    panels = figure.subplots(1, len(metrics), sharey=True, gridspec_kw={"wspace": 0.12})
    rows = [f"{name} ({chosen.sum()})" for name, chosen in attributes.items()]
    for axes, metric in zip(panels, metrics, strict=True):
        for index, scores in enumerate(trackers.values()):
            values = [scores.subset(chosen).score(metric) for chosen in attributes.values()]
            axes.plot(values, rows, "osD^v<>"[index % 7], color=_get_line_style(index)["color"], clip_on=False)
        axes.set(xlim=(0, 100), xlabel=f"{metric.key.upper()} (%)")
        axes.grid(alpha=0.3)
    panels[0].set(ylim=(len(rows) - 0.5, -0.5), ylabel="Attribute (sequences)")
    panels[0].set_title(f"{title}: scores by attribute", loc="left")
    _add_legend(figure, list(trackers))
    return figure


def _get_line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def _add_legend(figure: Figure, labels: list[str]) -> None:
    """Beside the last panel, where it hides no curve. Names are shown as typed, never as formulas."""
    axes = figure.axes[-1]
    legend = axes.legend(axes.lines[: len(labels)], labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
