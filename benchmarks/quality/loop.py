"""The training loop and the evaluation loop that all methods share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .samples import count_samples, draw_samples, select_samples
from .tasks.task import Task


class Evaluation(NamedTuple):
    score: float  # in the task's unit; higher is better
    loss: float


def train_on_domain(
    task: Task,
    model: Any,
    heads: nn.ModuleDict,
    domain: str,
    learning_rate: float,
    seed: int,
    compute_extra_loss: Callable[[Any, nn.ModuleDict], Tensor | None] | None = None,
    clip_separately: bool = False,
    after_step: Callable[[int], None] | None = None,
) -> None:
    """Train with AdamW, gradient clipping, a warm-up over 10% of the steps and a linear decay.

    Args:
        task: Provides the samples, the batch size and the step count.
        model: The PEFT model, which is trained in place.
        heads: Heads outside the adapter, by domain. Only the head of `domain` is trained.
        domain: One of `task.domains`.
        learning_rate: Peak learning rate of the adapter.
        seed: Seed of the batch sampler.
        compute_extra_loss: Returns the method's additional loss term, or None, given `model` and `heads`.
        clip_separately: Clip the additional term's gradient separately and then add it to the task gradient, so that
            a large task gradient does not scale it down.
        after_step: Called after each step with the number of completed steps.
    """
    samples = task.splits[domain]["train"]
    step_count = task.source_step_count if domain == task.domains[0] else task.step_count
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parameter_groups = [{"params": trainable_parameters, "lr": learning_rate}]
    heads.requires_grad_(False)
    if domain in heads:
        parameter_groups.append(
            {"params": list(heads[domain].requires_grad_().parameters()), "lr": task.head_learning_rate}
        )
    optimizer = torch.optim.AdamW(parameter_groups, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (step_count / 10), (step_count - step) / (0.9 * step_count))
    )
    generator = torch.Generator().manual_seed(seed)

    model.eval()  # no dropout, which is slow on a CPU
    for step in range(step_count):
        batch = draw_samples(samples, task.batch_size, generator)
        loss = task.compute_outputs(model, heads, domain, batch).compute_losses().mean()
        extra_loss = compute_extra_loss(model, heads) if compute_extra_loss else None
        if extra_loss is not None and not clip_separately:
            loss = loss + extra_loss
        loss.backward()
        nn.utils.clip_grad_norm_(trainable_parameters, 1.0, foreach=True)
        if extra_loss is not None and clip_separately:
            _add_clipped_gradients(extra_loss, trainable_parameters)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if after_step:
            after_step(step + 1)


def _add_clipped_gradients(loss: Tensor, parameters: list[nn.Parameter]) -> None:
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    scale = 1 / max(1.0, float(nn.utils.get_total_norm(gradients, foreach=True)))
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad.add_(gradient, alpha=scale)


@torch.no_grad()
def evaluate_split(task: Task, model: Any, heads: nn.ModuleDict, domain: str, split: str) -> Evaluation:
    samples = task.splits[domain][split]
    scores = []
    losses = []
    if "attention_mask" in samples:
        sorted_indices = samples["attention_mask"].sum(1).argsort(stable=True)  # by length, to minimise padding
    else:
        sorted_indices = torch.arange(count_samples(samples))
    for batch_indices in sorted_indices.split(4 * task.batch_size):
        outputs = task.compute_outputs(model.eval(), heads, domain, select_samples(samples, batch_indices))
        scores.append(task.compute_scores(outputs))
        losses.append(outputs.compute_losses())
    return Evaluation(float(torch.cat(scores).mean()), float(torch.cat(losses).mean()))
