"""Two published baselines. Both merge the source adapter and train a new one, so they export at twice the rank."""

import functools
from collections import defaultdict
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..samples import Samples, concatenate_samples, split_batches
from ..source_lora import build_initial_heads, draw_calibration_samples
from ..tasks import Task
from .method import LoraMethod, SearchAxis, build_learning_rate_axis


def _get_lora_layers(model: Any) -> dict[str, LoraLayer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}


def _get_lora_a(layer: LoraLayer) -> nn.Parameter:
    return layer.lora_A["default"].weight


@torch.no_grad()
def _compute_input_moments(task: Task, model: Any, samples: Samples) -> dict[str, Tensor]:
    """Return XᵀX of each adapted layer's inputs, excluding padded positions."""
    moments: dict[str, Any] = defaultdict(int)

    def accumulate_moment(name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        matching_masks = [mask for mask in token_masks if mask.shape == args[0].shape[:-1]]
        layer_inputs = (args[0][matching_masks[0]] if matching_masks else args[0].flatten(0, -2)).float()
        moments[name] += layer_inputs.T @ layer_inputs

    hooks = [
        layer.register_forward_pre_hook(functools.partial(accumulate_moment, name))
        for name, layer in _get_lora_layers(model).items()
    ]
    heads = build_initial_heads(task, model.eval(), 0)
    for batch in split_batches(samples, 32):
        token_masks = task.get_token_masks(batch)
        task.compute_outputs(model, heads, task.domains[0], batch)
    for hook in hooks:
        hook.remove()
    return moments


def compute_residual_directions(old_moment: Tensor, new_moment: Tensor, rank: int, energy: float) -> Tensor:
    """Return the principal directions of the new inputs, outside the principal subspace of the old inputs.

    Args:
        old_moment: XᵀX of the old inputs. Shape (in_features, in_features).
        new_moment: XᵀX of the new inputs, with the same shape.
        rank: Number of directions to return.
        energy: Fraction of the trace of `old_moment` that the excluded subspace covers.

    Returns:
        Shape (rank, in_features), with orthonormal rows.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(old_moment)  # in ascending order
    residual_count = int((eigenvalues.cumsum(0) <= (1 - energy) * eigenvalues.sum()).sum())
    residual_basis = eigenvectors[:, : max(rank, residual_count)]
    leading_directions = torch.svd_lowrank(
        residual_basis.T @ new_moment @ residual_basis, q=min(2 * rank, residual_basis.shape[1]), niter=6
    )[0]
    return (residual_basis @ leading_directions[:, :rank]).T


def _compute_frozen_factors(
    task: Task, model: Any, old_samples: Samples, new_samples: Samples, energy: float
) -> dict[str, Tensor]:
    old_moments = _compute_input_moments(task, model, old_samples)
    new_moments = _compute_input_moments(task, model, new_samples)
    return {
        name: compute_residual_directions(old_moments[name], new_moments[name], task.rank, energy)
        for name in old_moments
    }


@functools.lru_cache(4)
def _compute_first_factors(task: Task, energy: float, seed: int) -> dict[str, Tensor]:
    """Return the second domain's A factors. Cached, since they do not depend on the learning rate being searched."""
    old_samples, new_samples = (draw_calibration_samples(task, domain, seed) for domain in task.domains[:2])
    return _compute_frozen_factors(task, task.load_source_lora(), old_samples, new_samples, energy)


class InfLoraMethod(LoraMethod):
    """Liang and Li, CVPR 2024. Only B is trained; A is frozen and nearly orthogonal to the old inputs."""

    label, old_data = "InfLoRA", "inputs"
    old_samples: Samples | None = None

    @classmethod
    def get_search_axes(cls, task_class: type[Task]) -> dict[str, SearchAxis]:
        return {
            "rate": build_learning_rate_axis(2 * task_class.learning_rate),
            "energy": SearchAxis((0.8, 0.95, 0.99, 0.999), 0.95),
        }

    def prepare_next_model(self, model: Any, calibration_samples: Samples, domain: str) -> Any:
        task, energy = self.task, self.settings["energy"]
        if self.old_samples is None:
            self.old_samples = calibration_samples
            factors = _compute_first_factors(task, energy, self.seed)
        else:
            self.old_samples = concatenate_samples([self.old_samples, calibration_samples])
            factors = _compute_frozen_factors(
                task, model, self.old_samples, draw_calibration_samples(task, domain, self.seed), energy
            )
        model = task.add_new_lora(model.merge_and_unload())
        for name, layer in _get_lora_layers(model).items():
            _get_lora_a(layer).requires_grad_(False).copy_(factors[name])
        return model


class OLoraMethod(LoraMethod):
    """Wang et al., Findings of EMNLP 2023. The new adapter trains under the penalty weight · sum|A_old A_newᵀ|."""

    label, generative_tasks_only = "O-LoRA", True

    @classmethod
    def get_search_axes(cls, task_class: type[Task]) -> dict[str, SearchAxis]:
        return {
            "rate": build_learning_rate_axis(task_class.learning_rate),
            "weight": SearchAxis((0.005, 0.05, 0.5, 5), 0.5),
        }

    def prepare_next_model(self, model: Any, calibration_samples: Samples, domain: str) -> Any:
        old_factors = {name: _get_lora_a(layer).detach() for name, layer in _get_lora_layers(model).items()}
        model = self.task.add_new_lora(model.merge_and_unload())
        self.factor_pairs = [(old_factors[name], _get_lora_a(layer)) for name, layer in _get_lora_layers(model).items()]
        return model

    def compute_extra_loss(self, model: Any, heads: nn.ModuleDict) -> Tensor:
        return self.settings["weight"] * sum(
            (old_factor @ new_factor.T).abs().sum().float() for old_factor, new_factor in self.factor_pairs
        )
