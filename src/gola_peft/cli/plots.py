"""The paper's three plots of an adapter: rank importance, overlap between groups, and a t-SNE of the ranks."""

import tempfile
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from sklearn.manifold import TSNE

from ..checkpoints.adapter import AdapterCheckpoint, LayerCheckpoint
from ..ops.partition import score_ranks
from ..utils.key_names import format_name_list
from .report import compute_group_overlaps, get_rank_vectors

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("Plots need matplotlib: pip install matplotlib") from error


def validate_plot_path(output_path: str) -> None:
    if Path(output_path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, but is '{output_path}'.")
    if Path(output_path).exists():
        raise FileExistsError(f"{output_path} already exists, and nothing is overwritten. Choose a new name.")


def save_plots(adapter: AdapterCheckpoint, output_path: str, layer_name: str | None) -> None:
    """Write the three plots to one file. `layer_name` selects the t-SNE's layer, by default the middle one."""
    layers = {name: layer for name, layer in adapter.layers.items() if layer.num_groups > 1 and layer.lora_b.any()}
    if not layers:
        raise ValueError(f"{adapter.origin} has no trained layer of three ranks or more, so there is nothing to plot.")
    layer_name = layer_name or list(layers)[len(layers) // 2]
    if layer_name not in layers:
        raise ValueError(f"--layer '{layer_name}' is not a trained layer. Choose one of {format_name_list(layers)}.")
    figure = Figure((16, 4.8), layout="constrained")
    axes = figure.subplots(1, 3)
    trained_experts = {
        name: [layer for layer in fused_layer.split_experts() if layer.lora_b.any()]
        for name, fused_layer in layers.items()
    }
    all_experts = [layer for experts in trained_experts.values() for layer in experts]
    _plot_importance(axes[0], all_experts)
    _plot_overlap(axes[1], all_experts)
    subtitle = f"{layer_name}, one expert" if layers[layer_name].expert_count > 1 else layer_name
    _plot_tsne(axes[2], trained_experts[layer_name][0], subtitle)
    path = Path(output_path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as temporary_directory:
        figure.savefig(Path(temporary_directory, path.name), dpi=110)
        Path(temporary_directory, path.name).rename(path)


def _plot_importance(axes: Any, layers: list[LayerCheckpoint]) -> None:
    crucial_scores, redundant_scores = [], []
    for layer in layers:
        scores = score_ranks(layer.lora_b, layer.crucial_ranks or max(1, layer.rank // 4))
        relative_scores = (scores / scores.max()).nan_to_num().tolist()
        crucial_scores += relative_scores[: layer.crucial_ranks]
        redundant_scores += relative_scores[layer.crucial_ranks :]
    labels, colors = ["redundant", "crucial"], ["tab:blue", "black"]
    axes.hist([redundant_scores, crucial_scores], 30, range=(0, 1), stacked=True, label=labels, color=colors)
    axes.set(title="Rank importance, all layers", xlabel="score / the layer's highest", ylabel="ranks")
    axes.legend()


def _plot_overlap(axes: Any, layers: list[LayerCheckpoint]) -> None:
    num_groups = mode(layer.num_groups for layer in layers)
    matching_layers = [layer for layer in layers if layer.num_groups == num_groups]
    overlaps = torch.stack(
        [compute_group_overlaps(get_rank_vectors(layer)[1], layer) for layer in matching_layers]
    ).mean(0)
    axes.figure.colorbar(axes.imshow(overlaps, vmin=0), label="mean |cosine| of B's columns")
    title = f"Overlap between groups, {len(matching_layers)} layers"
    axes.set(title=title, xlabel="group", ylabel="group", xticks=range(num_groups), yticks=range(num_groups))


def _plot_tsne(axes: Any, layer: LayerCheckpoint, name: str) -> None:
    columns, crucial_ranks = get_rank_vectors(layer)[1], layer.crucial_ranks
    tsne = TSNE(perplexity=min(10, max(1, layer.rank / 4)), init="random", method="exact", random_state=0)
    points = torch.from_numpy(tsne.fit_transform((columns / columns.norm()).numpy()))
    if crucial_ranks:
        axes.scatter(*points[:crucial_ranks].T, marker="*", s=90, color="black", label="crucial")
    for index, group in enumerate(points[crucial_ranks:].chunk(layer.num_groups)):
        axes.scatter(*group.T, label=f"group {index}")
    axes.set_title(f"t-SNE of B's columns\n{name}", parse_math=False)
    axes.set(xticks=[], yticks=[])
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
