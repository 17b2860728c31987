"""Five tasks from Super-NaturalInstructions, learnt one after another."""

import json
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from ..samples import IGNORE_INDEX, Samples, drop_labels, pad_samples
from .corpora import shuffle_with_fixed_seed
from .task import LOAD_OPTIONS, HiddenStates, Task, TaskOutputs

MAX_PROMPT_TOKENS, MAX_ANSWER_TOKENS = 96, 16
VALIDATION_SAMPLE_COUNT = 100  # from train.json, since dev.json duplicates test.json


class SuperNITask(Task):
    """flan-t5-small learns five tasks with short texts. The score is the percentage of answers that match exactly.

    A prompt is the first sentence of the task's definition, and then the input.
    """

    title = "SuperNI"
    checkpoint = "google/flan-t5-small"
    forgetting_resolution = 100 / 400
    held_out = True
    domains = (
        "task1510_evalution_relation_extraction",
        "task875_emotion_classification",
        "task363_sst2_polarity_classification",
        "task073_commonsenseqa_answer_generation",
        "task1687_sentiment140_classification",
    )
    batch_size = 8
    source_step_count = 100
    step_count = 48
    calibration_sample_count = 64
    learning_rate = 2e-3
    adapter_options: ClassVar = {"task_type": "SEQ_2_SEQ_LM"}

    def load_splits(self, data_directory: Path) -> dict[str, dict[str, Samples]]:
        self.tokenizer = AutoTokenizer.from_pretrained(self.checkpoint)
        splits = {}
        for domain in self.domains:
            train_data, test_data = (
                json.loads((data_directory / "superni" / domain / name).read_bytes())
                for name in ("train.json", "test.json")
            )
            instruction = train_data["Definition"][0].split(". ")[0].rstrip(".")
            samples = shuffle_with_fixed_seed(train_data["Instances"])
            instances_by_split = {
                "train": samples[VALIDATION_SAMPLE_COUNT:],
                "validation": samples[:VALIDATION_SAMPLE_COUNT],
                "test": test_data["Instances"],
            }
            splits[domain] = {
                split: self._encode_instances(instruction, instances) for split, instances in instances_by_split.items()
            }
        return splits

    def _encode_instances(self, instruction: str, instances: list[dict[str, Any]]) -> Samples:
        prompts = [f"{instruction}. Input: {instance['input']}" for instance in instances]
        outputs = [instance["output"] for instance in instances]
        answers = [output if isinstance(output, str) else output[0] for output in outputs]
        labels = self.tokenizer(answers, truncation=True, max_length=MAX_ANSWER_TOKENS)["input_ids"]
        return pad_samples(**self.tokenizer(prompts, truncation=True, max_length=MAX_PROMPT_TOKENS), labels=labels)

    def load_base_model(self) -> Any:
        return AutoModelForSeq2SeqLM.from_pretrained(self.checkpoint, **LOAD_OPTIONS)

    def get_token_masks(self, samples: Samples) -> list[Tensor]:
        return [samples["attention_mask"].bool(), samples["labels"] != IGNORE_INDEX]

    def compute_outputs(
        self, model: Any, heads: nn.ModuleDict, domain: str, samples: Samples, output_hidden_states: bool = False
    ) -> TaskOutputs:
        decoder_input_ids = model.prepare_decoder_input_ids_from_labels(samples["labels"])
        output = model(
            **drop_labels(samples),
            decoder_input_ids=decoder_input_ids,
            use_cache=False,
            output_hidden_states=output_hidden_states,
        )
        stacks = (output.encoder_hidden_states, output.decoder_hidden_states) if output_hidden_states else ()
        pairs = zip(stacks, self.get_token_masks(samples), strict=False)
        return TaskOutputs(
            output.logits, samples["labels"], tuple(HiddenStates(stack[1:], mask) for stack, mask in pairs)
        )

    def build_distillation_samples(self, model: Any, samples: Samples) -> Samples:
        answers = model.generate(**drop_labels(samples), do_sample=False, max_new_tokens=MAX_ANSWER_TOKENS)[:, 1:]
        is_eos = (answers == self.tokenizer.eos_token_id).int()
        return samples | {"labels": answers.masked_fill(is_eos.cumsum(1) > is_eos, IGNORE_INDEX)}
