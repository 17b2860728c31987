"""Record the model's current outputs on the calibration samples, as the targets of a replay buffer."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..distillation.buffer import DistillationBatch, ReplayBuffer
from ..distillation.capture import FeatureExtractorConfig, OutputKey, capture_outputs
from ..distillation.handlers.base import OutputHandler
from ..distillation.inputs import InputBatch
from ..distillation.targets import TeacherTarget, sample_positions
from .padding import PaddingTracker, get_transformers_model

_BLOCK_COUNT = 4  # whose hidden states are stored
_MAX_LOGIT_POSITIONS = 256  # per sample
# The hidden states may take the larger of these two sizes.
_MIN_HIDDEN_STATE_BYTES, _MODEL_SIZE_FRACTION = 48 * 2**20, 0.05


def record_replay_buffer(
    model: nn.Module,
    layers: Collection[nn.Module],
    batches: list[InputBatch],
    held_out: list[InputBatch],
    includes_outputs: bool,
    generator: torch.Generator,
) -> ReplayBuffer:
    """Return the buffer. Its samples' sizes are measured at the input of the first adapted layer to run.

    Args:
        layers: The adapted layers.
        includes_outputs: False stores only hidden states, because the head is untrained.
    """
    transformers_model = get_transformers_model(model)
    lm_head = None
    if includes_outputs and transformers_model is not None and transformers_model.can_generate():
        lm_head = transformers_model.get_output_embeddings()
    model_config = getattr(transformers_model, "config", None)
    features = FeatureExtractorConfig(_select_blocks(model, layers), lm_head, includes_outputs, model_config)
    all_batches = [*batches, *held_out]
    recorder = _TargetRecorder(model, features, sum(batch.sample_count for batch in all_batches), generator)
    with ExitStack() as hooks:
        hooks.enter_context(recorder.padding.track_forward_passes())
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(recorder.measure_input))
        recorded = [recorder.record_batch(batch) for batch in tqdm(all_batches, "Recording", delay=2, leave=False)]
    for (_, handler), targets in recorder.output_targets.items():
        handler.normalize_targets_(targets)
    observed_layer = next(iter(layers)) if recorder.first_layer is None else recorder.first_layer
    return ReplayBuffer(features, recorded[: len(batches)], recorded[len(batches) :], observed_layer)


class _TargetRecorder:
    def __init__(
        self, model: nn.Module, features: FeatureExtractorConfig, sample_count: int, generator: torch.Generator
    ) -> None:
        self.model, self.features, self.generator, self.padding = model, features, generator, PaddingTracker(model)
        model_bytes = sum(parameter.nbytes for parameter in model.parameters())
        total_bytes = max(_MIN_HIDDEN_STATE_BYTES, _MODEL_SIZE_FRACTION * model_bytes)
        dense_target_count = len(features.blocks) + (1 if features.lm_head is None else 0)
        self.bytes_per_target = total_bytes / sample_count / max(1, dense_target_count)
        self.first_layer: nn.Module | None = None
        self.element_count = 1  # of the latest input of `first_layer`
        self.output_targets: dict[tuple[str, OutputHandler], list[TeacherTarget]] = defaultdict(list)

    def measure_input(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args and self.first_layer in (None, layer):
            self.first_layer, self.element_count = layer, args[0].numel()

    def record_batch(self, batch: InputBatch) -> DistillationBatch:
        positions_and_weights = {}

        def select_positions(key: OutputKey, tensor: Tensor) -> Tensor:
            mask = self.padding.find_mask(tensor, prefers_loss_mask=True)
            mask = torch.ones(tensor.shape[:2], dtype=torch.bool) if mask is None else mask.view(len(tensor), -1)
            max_count = _MAX_LOGIT_POSITIONS if key == "logits" else int(self.bytes_per_target / 2 / tensor.shape[2])
            positions_and_weights[key] = sample_positions(mask, max_count, self.generator)
            return positions_and_weights[key][0]

        self.padding.begin_batch(batch)
        captured = capture_outputs(self.model, self.features, batch, select_positions)
        if not captured:
            raise ValueError("This model returns no floating-point tensor to distil. Set rehearsal_weight=0.")
        targets = {}
        for key, (handler, values) in captured.items():
            target = targets[key] = TeacherTarget(*positions_and_weights[key], *handler.compress_teacher_output(values))
            if target.values.isnan().any() or target.values.isposinf().any():
                raise ValueError("The `calibration` inputs give NaN or infinite outputs. Check the examples.")
            if isinstance(key, str):
                self.output_targets[key, handler].append(target)
        return DistillationBatch(batch, targets, self.element_count / batch.sample_count)


def _select_blocks(model: nn.Module, layers: Collection[nn.Module]) -> list[nn.Module]:
    """Choose evenly spaced members of the model's outermost module lists, from the first adapted one to the last."""
    adapted_layers = set(layers)

    def list_blocks(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList) and not adapted_layers.isdisjoint(module.modules()):
            return list(module)
        if module in adapted_layers:
            return []
        return [block for child in module.children() for block in list_blocks(child)]

    blocks = list(dict.fromkeys(list_blocks(model)))
    while blocks and adapted_layers.isdisjoint(blocks[0].modules()):
        del blocks[0]
    block_count = min(_BLOCK_COUNT, len(blocks))
    return [blocks[len(blocks) * (index + 1) // block_count - 1] for index in range(block_count)]
