"""A language model that is continued on a different text domain."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..samples import Samples
from .corpora import load_banking77
from .task import LOAD_OPTIONS, HiddenStates, Task, TaskOutputs

SEQUENCE_LENGTH = 64
GENERATED_SAMPLE_COUNT = 256


def _build_next_token_samples(token_ids: Tensor) -> Samples:
    return {"input_ids": token_ids[:, :-1], "labels": token_ids[:, 1:]}


class LanguageTask(Task):
    """distilgpt2 moves from Shakespeare to Banking77's lines. Scores are log-likelihoods per token.

    The vocabulary is restricted to the tokens that occur in the two corpora, which nearly halves the time of a step.
    """

    title = "Language"
    checkpoint = "distilbert/distilgpt2"
    unit = "nats"
    forgetting_resolution = 0.005
    batch_size = 3
    source_step_count = 200
    step_count = 300
    calibration_sample_count = 64
    learning_rate = 2e-3
    gola_learning_rate = 8e-3
    generates_samples = True

    def load_splits(self, data_directory: Path) -> dict[str, dict[str, Samples]]:
        tokenizer = AutoTokenizer.from_pretrained(self.checkpoint)
        shakespeare_text = (data_directory / "shakespeare.txt").read_text("utf-8")
        held_out_length = len(shakespeare_text) // 20
        texts = {
            "old": {
                "train": shakespeare_text[2 * held_out_length :],
                "validation": shakespeare_text[:held_out_length],
                "test": shakespeare_text[held_out_length : 2 * held_out_length],
            },
            "new": {
                split: "\n".join(text for text, _ in samples)
                for split, samples in load_banking77(data_directory).items()
            },
        }
        token_ids = {}
        for domain, splits in texts.items():
            for split, text in splits.items():
                samples = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(
                    0, SEQUENCE_LENGTH + 1, SEQUENCE_LENGTH
                )
                token_ids[domain, split] = (
                    samples if split == "train" else samples[:: len(samples) // 32][:32]
                ).contiguous()
        used_token_ids = torch.cat(list(token_ids.values())).unique()
        self.vocabulary = torch.cat([used_token_ids, torch.tensor([tokenizer.eos_token_id])])
        return {
            domain: {
                split: _build_next_token_samples(torch.searchsorted(used_token_ids, token_ids[domain, split]))
                for split in splits
            }
            for domain, splits in texts.items()
        }

    def load_base_model(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(
            self.checkpoint, activation_function="gelu_pytorch_tanh", **LOAD_OPTIONS
        )
        embedding = model.get_input_embeddings()
        vocabulary_size = len(self.vocabulary)
        embedding.weight.data = embedding.weight.data[self.vocabulary]
        model.config.vocab_size = embedding.num_embeddings = model.lm_head.out_features = vocabulary_size
        for config in (model.config, model.generation_config):
            config.bos_token_id = config.eos_token_id = config.pad_token_id = vocabulary_size - 1
        model.name_or_path = model.config.name_or_path = ""  # the checkpoint's tokenizer no longer matches
        return model

    def compute_outputs(
        self, model: Any, heads: nn.ModuleDict, domain: str, samples: Samples, output_hidden_states: bool = False
    ) -> TaskOutputs:
        output = model(input_ids=samples["input_ids"], use_cache=False, output_hidden_states=output_hidden_states)
        return TaskOutputs(
            output.logits,
            samples["labels"],
            (HiddenStates(output.hidden_states[1:], None),) if output_hidden_states else (),
        )

    def compute_scores(self, outputs: TaskOutputs) -> Tensor:
        return -outputs.compute_losses()

    def generate_samples(self, model: Any) -> Samples:
        bos_input_ids = torch.full((64, 1), model.config.bos_token_id)
        generation_options = {
            "do_sample": True,
            "top_k": 0,
            "min_new_tokens": SEQUENCE_LENGTH + 1,
            "max_new_tokens": SEQUENCE_LENGTH + 1,
        }
        batches = [
            model.generate(input_ids=bos_input_ids, attention_mask=torch.ones_like(bos_input_ids), **generation_options)
            for _ in range(GENERATED_SAMPLE_COUNT // len(bos_input_ids))
        ]
        return _build_next_token_samples(torch.cat(batches)[:, 1:])  # the old task's samples have no start token
