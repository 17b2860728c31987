"""Statistics of an adapter's ranks. Everything is computed from r × r Gram matrices."""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm

from ..checkpoints.adapter import AdapterCheckpoint, LayerCheckpoint
from ..config import GOLAConfig
from ..ops.partition import choose_partition_sizes, order_ranks, select_ranks

_COLUMNS = {
    "rank": ("r", ".3g"),
    "crucial_ranks": ("k", ".3g"),
    "num_groups": ("n", ".3g"),
    "effective_rank": ("effective rank", ".1f"),
    "crucial_share": ("crucial share", ".1%"),
    "overlap_a": ("overlap A", ".3f"),
    "overlap_b": ("overlap B", ".3f"),
    "change": ("change", ".1%"),
}


def order_checkpoint_ranks(adapter: AdapterCheckpoint) -> AdapterCheckpoint:
    """Order a LoRA's ranks as `from_lora` would. Layers too small to split stay one group."""
    if not adapter.is_regular():
        raise ValueError(
            f"{adapter.origin} has grouped convolutions or a LoRA variant, whose ranks cannot be compared."
        )
    if not isinstance(adapter.config, GOLAConfig):
        for layer in tqdm(adapter.layers.values(), "Partitioning", unit="layer", delay=2, leave=False):
            if layer.rank >= 3:
                layer.crucial_ranks, layer.num_groups = choose_partition_sizes(layer.rank)
                permutation = order_ranks(
                    layer.lora_a, layer.lora_b, layer.crucial_ranks, layer.num_groups, GOLAConfig.seed
                )
                layer.lora_a, layer.lora_b = select_ranks(layer.lora_a, layer.lora_b, permutation)
    return adapter


def get_rank_vectors(layer: LayerCheckpoint) -> tuple[Tensor, Tensor]:
    """Return A's rows and B's columns in float64, with shapes (r, in_features) and (r, out_features)."""
    return layer.lora_a.flatten(1).double(), layer.lora_b.flatten(1).T.double()


def compute_group_overlaps(vectors: Tensor, layer: LayerCheckpoint) -> Tensor:
    """Return the mean absolute cosine between the distinct ranks of each two groups.

    Args:
        vectors: One of the results of `get_rank_vectors`, of shape (r, features).
        layer: The layer that gives the partition's sizes.

    Returns:
        Shape (num_groups, num_groups).
    """
    unit_vectors = F.normalize(vectors[layer.crucial_ranks :], dim=1)
    num_groups, group_size = layer.num_groups, len(unit_vectors) // layer.num_groups
    cosine_sums = (
        (unit_vectors @ unit_vectors.T)
        .abs()
        .fill_diagonal_(0)
        .view(num_groups, group_size, num_groups, group_size)
        .sum((1, 3))
    )
    return cosine_sums / (group_size**2 - group_size * torch.eye(num_groups)).clamp(min=1)


def _average_rows(rows: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {key: [row[key] for row in rows if row[key] is not None] for key in rows[0]}
    return {key: fmean(values) if values else None for key, values in columns.items()}


def _compute_layer_statistics(layer: LayerCheckpoint) -> dict[str, Any]:
    sizes = {"rank": layer.rank, "crucial_ranks": layer.crucial_ranks, "num_groups": layer.num_groups}
    return sizes | _average_rows([_compute_expert_statistics(expert) for expert in layer.split_experts()])


def _compute_expert_statistics(layer: LayerCheckpoint) -> dict[str, Any]:
    vectors_a, vectors_b = get_rank_vectors(layer)
    gram_a, gram_b, crucial_ranks, num_groups = (
        vectors_a @ vectors_a.T,
        vectors_b @ vectors_b.T,
        layer.crucial_ranks,
        layer.num_groups,
    )
    eigenvalues, eigenvectors = torch.linalg.eigh(gram_a)
    gram_a_root = eigenvectors * eigenvalues.clamp(min=0).sqrt()
    singular_values = torch.linalg.eigvalsh(gram_a_root.T @ gram_b @ gram_a_root).clamp(min=0).sqrt()
    energy = gram_a * gram_b
    crucial_energy, redundant_energy = (
        energy[:crucial_ranks, :crucial_ranks].sum(),
        energy[crucial_ranks:, crucial_ranks:].sum(),
    )
    is_trained, off_diagonal = bool(singular_values.any()), ~torch.eye(num_groups, dtype=torch.bool)
    return {
        "effective_rank": float(torch.special.entr(singular_values / singular_values.sum()).sum().exp())
        if is_trained
        else 0.0,
        "crucial_share": float(crucial_energy / (crucial_energy + redundant_energy)) if is_trained else None,
        "overlap_a": float(compute_group_overlaps(vectors_a, layer)[off_diagonal].mean()) if num_groups > 1 else None,
        "overlap_b": float(compute_group_overlaps(vectors_b, layer)[off_diagonal].mean()) if num_groups > 1 else None,
    }


def _compute_relative_change(adapter: AdapterCheckpoint, earlier_adapter: AdapterCheckpoint, name: str) -> float | None:
    """Return ‖ΔW − ΔW₀‖ / ‖ΔW₀‖, where ΔW is scale · B A."""
    layer, earlier_layer = adapter.layers[name], earlier_adapter.layers[name]
    if (layer.lora_a.shape[1:], len(layer.lora_b)) != (earlier_layer.lora_a.shape[1:], len(earlier_layer.lora_b)):
        raise ValueError(
            f"{name} has other in_features or out_features in {earlier_adapter.origin} than in {adapter.origin}. "
            "Compare adapters of one base model."
        )
    scale, earlier_scale, squared_change, squared_norm = (
        adapter.get_scale(name),
        earlier_adapter.get_scale(name),
        0.0,
        0.0,
    )
    for expert, earlier_expert in zip(layer.split_experts(), earlier_layer.split_experts(), strict=True):
        (vectors_a, vectors_b), (earlier_a, earlier_b) = get_rank_vectors(expert), get_rank_vectors(earlier_expert)
        vectors_a, vectors_b = (
            torch.cat([vectors_a, earlier_a]),
            torch.cat([vectors_b * scale, earlier_b * -earlier_scale]),
        )
        energy = (vectors_a @ vectors_a.T) * (vectors_b @ vectors_b.T)
        squared_change, squared_norm = (
            squared_change + float(energy.sum()),
            squared_norm + float(energy[-len(earlier_a) :, -len(earlier_a) :].sum()),
        )
    return (max(squared_change, 0) / squared_norm) ** 0.5 if squared_norm > 0 else None


def summarize_adapter(adapter: AdapterCheckpoint, earlier_adapter: AdapterCheckpoint | None = None) -> dict[str, Any]:
    layers = {name: _compute_layer_statistics(layer) for name, layer in adapter.layers.items()}
    summary: dict[str, Any] = {"type": "GOLA" if isinstance(adapter.config, GOLAConfig) else "LoRA", "layers": layers}
    if earlier_adapter is not None:
        if adapter.layers.keys() != earlier_adapter.layers.keys():
            raise ValueError(
                f"--against {earlier_adapter.origin} adapts other layers than {adapter.origin}. Compare two "
                "checkpoints of one adapter."
            )
        for name, row in layers.items():
            row["change"] = _compute_relative_change(adapter, earlier_adapter, name)
        summary["mean_before"] = summarize_adapter(earlier_adapter)["mean"]
    return summary | {"mean": _average_rows(list(layers.values()))}


def format_table(summary: dict[str, Any]) -> str:
    keys = list(summary["mean"])
    named_rows = [*summary["layers"].items(), ("mean", summary["mean"])]
    if "mean_before" in summary:
        named_rows.append(("mean before", summary["mean_before"]))
    rows = [[f"{summary['type']} layer", *(_COLUMNS[key][0] for key in keys)]]
    for name, row in named_rows:
        cells = ("-" if row.get(key) is None else format(row[key], _COLUMNS[key][1]) for key in keys)
        rows.append([repr(name)[1:-1], *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
