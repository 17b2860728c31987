"""ReplayBuffer: the samples of one calibration, with their teacher's targets."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..utils.modules import get_input_device
from .capture import FeatureExtractorConfig, OutputKey, capture_outputs
from .inputs import InputBatch
from .targets import TeacherTarget


class DistillationLosses(NamedTuple):
    """Lists of tensors of shape (sample_count,).

    Args:
        outputs: The loss of each distilled output.
        hidden_states: The loss of each hidden state.
        agreements: Without gradients, the agreement with the teacher for each output that holds predictions.
    """

    outputs: list[Tensor]
    hidden_states: list[Tensor]
    agreements: list[Tensor]


@dataclass
class DistillationBatch:
    """Inputs with the teacher's targets for them.

    Args:
        sample_size: The elements that one sample has in the input of the first adapted layer to run.
    """

    inputs: InputBatch
    targets: dict[OutputKey, TeacherTarget]
    sample_size: float

    def count_predictions(self, indices: Tensor) -> int:
        """Count the positions at which these samples' outputs are distilled, or else their hidden states."""
        output_targets = [target for key, target in self.targets.items() if isinstance(key, str)]
        return max(int(target.weights[indices].count_nonzero()) for target in output_targets or self.targets.values())

    def compute_losses(
        self, model: nn.Module, features: FeatureExtractorConfig, indices: Tensor, temperature: float = 1
    ) -> DistillationLosses:
        """Run the samples at `indices`, and compare the results with the targets."""
        device = get_input_device(model)
        targets = {key: target.select_samples(indices, device) for key, target in self.targets.items()}

        def get_positions(key: OutputKey, tensor: Tensor) -> Tensor:
            return targets[key].positions if key in targets else torch.zeros(len(tensor), 1, dtype=torch.long)

        captured = capture_outputs(model, features, self.inputs.select_samples(indices), get_positions)
        losses = DistillationLosses([], [], [])
        for key, (handler, values) in captured.items():
            if key in targets:
                loss = handler.compute_distillation_loss(values.to(device), targets[key], temperature)
                (losses.outputs if isinstance(key, str) else losses.hidden_states).append(loss)
                agreement = None if loss.requires_grad else handler.compute_agreement(values.to(device), targets[key])
                if agreement is not None:
                    losses.agreements.append(agreement)
        return losses


class VocabularyFingerprint(NamedTuple):
    token_count: int
    digest: str


@dataclass(eq=False)
class ReplayBuffer:
    """The result of one calibration.

    Args:
        batches: The samples that training replays.
        held_out: The samples that measure drift. They are never replayed.
        observed_layer: The adapted layer at whose input the samples' sizes were measured.
        calibration_id: Identifies the examples, without revealing them.
        vocabulary: Identifies the tokenizer, if one was used.
        base_signature: Identifies the base model, if possible.
        held_out_texts: The decoded held-out samples, if a tokenizer was used.
    """

    features: FeatureExtractorConfig
    batches: list[DistillationBatch]
    held_out: list[DistillationBatch]
    observed_layer: nn.Module
    calibration_id: str = ""
    vocabulary: VocabularyFingerprint | None = None
    base_signature: Tensor | None = None
    held_out_texts: list[str] | None = None

    @property
    def max_sample_size(self) -> float:
        return max(batch.sample_size for batch in self.batches)

    @property
    def is_classifier(self) -> bool:
        """Whether each sample has one distribution over classes, as opposed to one for each token or none."""
        targets = (batch.targets.get("logits") for batch in self.batches)
        return self.features.lm_head is None and all(
            target is not None and target.classes is not None and target.positions.shape[1] == 1 for target in targets
        )

    def list_representative_batches(self) -> list[DistillationBatch]:
        """Return the user's samples, or for `calibration="self"` the model's."""
        batches = [*self.batches, *self.held_out]
        return [batch for batch in batches if not batch.inputs.is_synthetic] or batches

    def drop_hidden_states(self) -> "ReplayBuffer":
        """Return a buffer that distils only the model's outputs."""

        def keep_outputs(batch: DistillationBatch) -> DistillationBatch:
            return replace(batch, targets={key: value for key, value in batch.targets.items() if isinstance(key, str)})

        batches, held_out = [*map(keep_outputs, self.batches)], [*map(keep_outputs, self.held_out)]
        return replace(self, features=self.features._replace(blocks=[]), batches=batches, held_out=held_out)

    def evaluate_held_out(self, model: nn.Module) -> tuple[list[float], list[float]]:
        """Return each held-out sample's loss and agreement. Call this without gradients.

        The loss is that of the outputs, or of the hidden states if no output is stored. The list of agreements is
        empty if no output holds predictions.
        """
        sample_losses, agreements = [], []
        for batch in self.held_out:
            losses = batch.compute_losses(model, self.features, torch.arange(batch.inputs.sample_count))
            sample_losses += torch.stack(losses.outputs or losses.hidden_states).mean(0).clamp(min=0).tolist()
            if losses.agreements:
                agreements += torch.stack(losses.agreements).mean(0).tolist()
        return sample_losses, agreements
