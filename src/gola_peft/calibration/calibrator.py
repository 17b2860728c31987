"""Calibrator: compute an adapter's new ranks, projectors and replay buffer, without changing the model."""

import warnings
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..config import validate_calibration
from ..distillation.buffer import ReplayBuffer
from ..distillation.inputs import InputBatch
from ..layers.weight import PartitionedLoraWeight
from ..ops.projection import GradientProjector
from ..training.state import AdapterTrainingState
from ..utils.modules import eval_mode, override_parameters
from .activations import sketch_layer_inputs
from .examples import read_examples
from .identity import compute_base_signature, compute_calibration_id, compute_vocabulary_fingerprint
from .padding import get_input_id_mask
from .projectors import build_a_projector, build_b_projector
from .ranks import RankPartition, keep_ranks, partition_layers
from .teacher import record_replay_buffer
from .tokenization import CalibrationTokenizer

_DEFAULT_DIRECTION_COUNT = 128
_MIN_INPUT_COUNT = 64  # tokens, patches or vectors, below which a calibration gets a warning


class CalibrationResult(NamedTuple):
    """Everything that a repartition changes.

    Args:
        buffers: The restored replay buffers, followed by that of the new examples.
    """

    ranks: dict[PartitionedLoraWeight, RankPartition]
    projectors: dict[PartitionedLoraWeight, GradientProjector]
    buffers: list[ReplayBuffer]


class Calibrator:
    """One calibration of one adapter.

    Args:
        model: The module that takes the examples as keyword inputs.
        factors_by_layer: A and B of each adapted layer.
    """

    def __init__(
        self,
        model: nn.Module,
        state: AdapterTrainingState,
        factors_by_layer: dict[nn.Module, list[PartitionedLoraWeight]],
    ) -> None:
        self.model, self.state, self.config, self.factors_by_layer = model, state, state.config, factors_by_layer

    @torch.no_grad()
    def calibrate(
        self,
        examples: Any,
        tokenizer: CalibrationTokenizer,
        restored_buffers: list[ReplayBuffer],
        direction_count: int | None = None,
    ) -> CalibrationResult:
        """Partition the ranks, record the examples, and build projectors if there will be no replay.

        Args:
            examples: None if there are no new ones.
            direction_count: If given, projectors of this size are built even if replay is enabled.
        """
        has_samples = examples is not None or bool(restored_buffers)
        adds_projectors = has_samples and (direction_count is not None or not self.config.rehearsal_weight)
        batches, held_out = ([], []) if examples is None else self._read_batches(examples, tokenizer)
        ranks = self._choose_ranks(has_samples, adds_projectors)
        buffers = list(restored_buffers)
        # The targets come from the new ranks, whose rounding differs, so that training starts at zero loss.
        parameters = {factor: {"crucial": new.crucial, "redundant": new.redundant} for factor, new in ranks.items()}
        with eval_mode(self.model), override_parameters(parameters):
            if examples is not None:
                buffers.append(self._record_buffer(batches, held_out, tokenizer))
                _validate_input_count(buffers[-1])
            observed_buffers = buffers if adds_projectors else []
            sketches = sketch_layer_inputs(
                self.model,
                list(self.factors_by_layer),
                [batch.inputs for buffer in observed_buffers for batch in buffer.list_representative_batches()],
                direction_count or _DEFAULT_DIRECTION_COUNT,
                generator := self._create_generator(),
            )
        projectors = {}
        for layer, (a, b) in self.factors_by_layer.items():
            if projector := build_a_projector(a.get_projector(), sketches.get(layer), a.redundant.device, generator):
                projectors[a], projectors[b] = projector, build_b_projector(projector, ranks[a].redundant, generator)
        return CalibrationResult(ranks, projectors, buffers)

    def _create_generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.config.seed)

    def _read_batches(
        self, examples: Any, tokenizer: CalibrationTokenizer
    ) -> tuple[list[InputBatch], list[InputBatch]]:
        validate_calibration(examples)
        # Generating samples takes hundreds of forward passes, which then need not concatenate the ranks.
        parameters = {
            factor: {"crucial": None, "redundant": factor.concatenate_ranks()} for factor in self.state.factors
        }
        with eval_mode(self.model), override_parameters(parameters):
            adds_synthetic_samples = self.config.rehearsal_weight > 0
            return read_examples(self.model, examples, tokenizer, adds_synthetic_samples, self._create_generator())

    def _choose_ranks(self, has_samples: bool, adds_projectors: bool) -> dict[PartitionedLoraWeight, RankPartition]:
        state, layer_factors = self.state, self.factors_by_layer.values()
        if any(a.concatenate_ranks().any() and b.concatenate_ranks().any() for a, b in layer_factors):
            is_calibrated = has_samples or bool(state.calibration_ids)
            enlarges_columns = adds_projectors and not (state.has_projectors or state.calibration_ids)
            return partition_layers(self.factors_by_layer, self.config, is_calibrated, enlarges_columns)
        if has_samples:  # the teacher is the base model
            return keep_ranks(state.factors)
        raise ValueError(
            f"Adapter '{state.adapter_name}' is untrained: every layer has a zero factor, so there are no ranks to "
            "freeze. Train it for some steps first."
        )

    def _record_buffer(
        self, batches: list[InputBatch], held_out: list[InputBatch], tokenizer: CalibrationTokenizer
    ) -> ReplayBuffer:
        includes_outputs = not (self.state.has_untrained_head and self.state.step == 0)
        buffer = record_replay_buffer(
            self.model, list(self.factors_by_layer), batches, held_out, includes_outputs, self._create_generator()
        )
        if buffer.is_classifier:  # its features must be free to change, or later classes cannot be separated
            buffer = buffer.drop_hidden_states()
        buffer.calibration_id = compute_calibration_id([*batches, *held_out])
        buffer.base_signature = compute_base_signature(self.model)
        if tokenizer.is_loaded:
            buffer.vocabulary = compute_vocabulary_fingerprint(tokenizer.tokenizer)
            if buffer.vocabulary is not None:
                buffer.held_out_texts = _decode_samples(held_out, tokenizer.tokenizer)
        return buffer


def _decode_samples(batches: list[InputBatch], tokenizer: Any) -> list[str] | None:
    texts = []
    for batch in batches:
        token_ids = batch.inputs.get("input_ids")
        if not isinstance(token_ids, Tensor) or len(token_ids) != batch.sample_count:
            return None
        mask = get_input_id_mask(batch) & (token_ids >= 0)
        samples = [ids[is_token].tolist() for ids, is_token in zip(token_ids, mask, strict=True)]
        texts += tokenizer.batch_decode(samples, skip_special_tokens=True)
    return texts


def _validate_input_count(buffer: ReplayBuffer) -> None:
    batches, layer = buffer.list_representative_batches(), buffer.observed_layer
    if all("input_ids" in batch.inputs.inputs for batch in batches):
        input_count = sum(int(get_input_id_mask(batch.inputs).sum()) for batch in batches)
    else:
        element_count = sum(batch.sample_size * batch.inputs.sample_count for batch in batches)
        in_features = cast(int, layer.in_features)
        input_count = max(round(element_count / in_features), sum(batch.inputs.sample_count for batch in batches))
    advice = "which is too little to protect the old task. Give a few thousand: about 64 texts or images."
    if input_count == 1:
        raise ValueError(f"The calibration examples hold one token, patch or vector, {advice}")
    if input_count < _MIN_INPUT_COUNT:
        warnings.warn(f"The calibration examples hold {input_count} tokens, patches or vectors, {advice}", stacklevel=2)
