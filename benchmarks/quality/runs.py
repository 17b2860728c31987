"""A run continues a task's source LoRA with one method, one set of settings and one seed, and evaluates it."""

import functools
import time
from statistics import fmean
from typing import Any

import torch

from .loop import Evaluation, evaluate_split, train_on_domain
from .methods.method import LoraMethod, Settings
from .source_lora import build_initial_heads, draw_calibration_samples
from .tasks import Task

SPLITS = ("validation", "test")
TRACE_POINT_COUNT = 4  # evenly spread over the second domain's steps


@functools.cache
def evaluate_source_lora(task: Task, split: str) -> Evaluation:
    model = task.load_source_lora()
    return evaluate_split(task, model, build_initial_heads(task, model, 0), task.domains[0], split)


def execute_run(
    task: Task,
    method_class: type[LoraMethod],
    settings: Settings,
    seed: int,
    splits: tuple[str, ...] = SPLITS,
    record_trace: bool = False,
) -> dict[str, Any]:
    """Train on each domain after the first, and return the metrics of each split and the CPU seconds.

    Args:
        task: A task whose source LoRA is already trained.
        method_class: The method that continues the source LoRA.
        settings: A value for each of the method's search axes. "rate" is the learning rate.
        seed: Seeds the calibration samples, new heads and batches.
        splits: The splits to evaluate.
        record_trace: If the method measures drift, add "trace": [step, drift, score decrease, loss increase] on the
            first domain's validation split, at `TRACE_POINT_COUNT` steps.

    Returns:
        For each split, "new" is a domain's score right after training on it, "old" its score at the end of the run,
        and "forgotten" the decrease between the two. With more than two domains, each is a mean.
    """
    evaluations_after_training = {split: [evaluate_source_lora(task, split)] for split in splits}
    start_time = time.process_time()
    trace_points = []
    training_seconds = 0.0
    torch.manual_seed(seed)
    method = method_class(task, settings, seed)
    model = method.prepare_first_model(draw_calibration_samples(task, task.domains[0], seed))
    heads = build_initial_heads(task, model, seed)

    def record_trace_point(step: int) -> None:
        nonlocal training_seconds
        if step % (task.step_count // TRACE_POINT_COUNT) or len(trace_points) == TRACE_POINT_COUNT:
            return
        trace_start_time = time.process_time()
        if (drift := method.measure_drift(model)) is not None:
            initial_evaluation = evaluate_source_lora(task, "validation")
            current_evaluation = evaluate_split(task, model, heads, task.domains[0], "validation")
            score_decrease = round(initial_evaluation.score - current_evaluation.score, 4)
            loss_increase = round(current_evaluation.loss - initial_evaluation.loss, 4)
            trace_points.append([step, drift, score_decrease, loss_increase])
        training_seconds -= time.process_time() - trace_start_time

    for previous_index, domain in enumerate(task.domains[1:]):
        if previous_index > 0:
            calibration_samples = draw_calibration_samples(task, task.domains[previous_index], seed)
            model = method.prepare_next_model(model, calibration_samples, domain)
        clip_separately = settings.get("clipping") == "apart"
        after_step = record_trace_point if record_trace else None
        training_seconds -= time.process_time()
        train_on_domain(
            task, model, heads, domain, settings["rate"], seed, method.compute_extra_loss, clip_separately, after_step
        )
        training_seconds += time.process_time()
        for split in splits:
            evaluations_after_training[split].append(evaluate_split(task, model, heads, domain, split))

    result: dict[str, Any] = {}
    for split in splits:
        final_evaluations = [evaluate_split(task, model, heads, domain, split) for domain in task.domains[:-1]]
        initial_evaluation = _average_evaluations(evaluations_after_training[split][:-1])
        old_evaluation = _average_evaluations(final_evaluations)
        new_evaluation = _average_evaluations(evaluations_after_training[split][1:])
        metrics = {
            "old": old_evaluation.score,
            "new": new_evaluation.score,
            "forgotten": initial_evaluation.score - old_evaluation.score,
        }
        metrics |= {"old_loss": old_evaluation.loss, "new_loss": new_evaluation.loss}
        result[split] = {key: round(value, 4) for key, value in metrics.items()}
    result |= {"seconds": round(time.process_time() - start_time, 1), "training_seconds": round(training_seconds, 1)}
    return result | ({"trace": trace_points} if trace_points else {})


def _average_evaluations(evaluations: list[Evaluation]) -> Evaluation:
    return Evaluation(*map(fmean, zip(*evaluations, strict=True)))
