"""Two tasks for a sentence encoder: new intents under a new head, and new intents under the old head."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from peft import load_peft_weights, set_peft_model_state_dict
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from ..samples import Samples, drop_labels
from .corpora import Corpus, list_intents, load_banking77, load_clinc150
from .task import LOAD_OPTIONS, Task, TaskOutputs, build_classifier_outputs

MINILM_CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"


def _encode_corpus(corpus: Corpus, classes: list[str], included_classes: list[str]) -> dict[str, Samples]:
    tokenizer = AutoTokenizer.from_pretrained(MINILM_CHECKPOINT)
    splits = {}
    for split, samples in corpus.items():
        samples = [sample for sample in samples if sample[1] in included_classes]
        texts, labels = zip(*(samples if split == "train" else samples[:1500]), strict=True)
        encoding = tokenizer(list(texts), padding=True, truncation=True, max_length=16, return_tensors="pt")
        splits[split] = {**encoding, "labels": torch.tensor([*map(classes.index, labels)])}
    return splits


class IntentsTask(Task):
    """The encoder moves from Banking77's intents to CLINC150's, with a new head. Scores are accuracies."""

    title = "Intents"
    checkpoint = MINILM_CHECKPOINT
    forgetting_resolution = 100 / 1500
    rank = 64
    batch_size = 32
    source_step_count = 400
    step_count = 400
    calibration_sample_count = 256
    learning_rate = 1e-3

    def load_splits(self, data_directory: Path) -> dict[str, dict[str, Samples]]:
        corpora = {"old": load_banking77(data_directory), "new": load_clinc150(data_directory)}
        return {
            domain: _encode_corpus(corpus, list_intents(corpus), list_intents(corpus))
            for domain, corpus in corpora.items()
        }

    def load_base_model(self) -> Any:
        return AutoModel.from_pretrained(self.checkpoint, **LOAD_OPTIONS, add_pooling_layer=False)

    def build_heads(self, model: Any) -> nn.ModuleDict:
        return nn.ModuleDict({"old": nn.Linear(384, 77), "new": nn.Linear(384, 150)})

    def compute_outputs(
        self, model: Any, heads: nn.ModuleDict, domain: str, samples: Samples, output_hidden_states: bool = False
    ) -> TaskOutputs:
        output = model(**drop_labels(samples), output_hidden_states=output_hidden_states)
        mask = samples["attention_mask"][..., None]
        return build_classifier_outputs(heads[domain]((output[0] * mask).sum(1) / mask.sum(1)), output, samples)


class NewClassesTask(Task):
    """A classifier of ten CLINC150 intents learns ten more, and sees only those. Accuracies are over all twenty."""

    title = "New classes"
    checkpoint = MINILM_CHECKPOINT
    forgetting_resolution = 100 / 300
    batch_size = 16
    source_step_count = 150
    step_count = 150
    calibration_sample_count = 128
    learning_rate = 1e-3
    gola_learning_rate = 2e-3
    adapter_options: ClassVar = {"task_type": "SEQ_CLS"}
    old_class_count, total_class_count = 10, 20

    def load_splits(self, data_directory: Path) -> dict[str, dict[str, Samples]]:
        corpus = load_clinc150(data_directory)
        classes = list_intents(corpus)[: self.total_class_count]
        return {
            "old": _encode_corpus(corpus, classes, classes[: self.old_class_count]),
            "new": _encode_corpus(corpus, classes, classes[self.old_class_count :]),
        }

    def load_base_model(self, label_count: int = total_class_count) -> Any:
        return AutoModelForSequenceClassification.from_pretrained(
            self.checkpoint, num_labels=label_count, **LOAD_OPTIONS
        )

    def build_untrained_lora(self) -> Any:
        return self.add_new_lora(self.load_base_model(self.old_class_count))

    def load_source_lora(self) -> Any:
        """Load the LoRA and extend its head, which PEFT cannot do: new classes get zero weights and a bias of −3."""
        model = self.add_new_lora(self.load_base_model())
        weights = load_peft_weights(str(self.source_lora_directory), "cpu")
        for key, old_weight in weights.items():
            if ".classifier." in key:
                shape = (self.total_class_count - self.old_class_count, *old_weight.shape[1:])
                weights[key] = torch.cat(
                    [old_weight, old_weight.new_full(shape, -3.0 if key.endswith("bias") else 0.0)]
                )
        set_peft_model_state_dict(model, weights)
        return model

    def compute_outputs(
        self, model: Any, heads: nn.ModuleDict, domain: str, samples: Samples, output_hidden_states: bool = False
    ) -> TaskOutputs:
        output = model(**drop_labels(samples), output_hidden_states=output_hidden_states)
        return build_classifier_outputs(output.logits, output, samples)
