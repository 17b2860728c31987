"""A chat model that learns a second answer format under the same system prompt."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..samples import IGNORE_INDEX, Samples, pad_samples
from .corpora import load_banking77, load_clinc150
from .task import LOAD_OPTIONS, HiddenStates, Task, TaskOutputs

SYSTEM_PROMPT = "You are a helpful assistant."
MAX_QUESTION_TOKENS, MAX_ANSWER_TOKENS = 12, 20
PREFIX_TOKEN_COUNT = 3  # all answers of a domain start with the same 3 tokens
EVALUATION_SAMPLE_COUNT = 48
# CLINC150's questions about finance belong to neither domain, so they are excluded.
FINANCE_KEYWORDS = (
    "account", "apr", "balance", "bill", "card", "checks", "credit", "deposit", "exchange", "expiration", "fees",
    "fraud", "interest", "min_payment", "pin_", "redeem", "routing", "spending", "transactions", "transfer",
    "travel_notification",
)  # fmt: skip


def _format_json_answer(intent: str) -> str:
    return json.dumps({"intent": intent.lower()})


def _format_pirate_answer(intent: str) -> str:
    return f"Arr, matey! Ye ask of {intent.replace('_', ' ')}."


def _encode_conversations(prompts: list[list[int]], answers: list[list[int]]) -> Samples:
    """Label each position with the next token, where that token belongs to the answer."""
    pairs = list(zip(prompts, answers, strict=True))
    token_ids = [prompt + answer[:-1] for prompt, answer in pairs]
    labels = [[IGNORE_INDEX] * (len(prompt) - 1) + answer for prompt, answer in pairs]
    return pad_samples(
        input_ids=token_ids, attention_mask=[[1] * len(sequence) for sequence in token_ids], labels=labels
    )


def _extract_prompts(samples: Samples) -> list[list[int]]:
    prompt_lengths = (samples["labels"] != IGNORE_INDEX).int().argmax(1) + 1
    return [token_ids[:length].tolist() for token_ids, length in zip(samples["input_ids"], prompt_lengths, strict=True)]


class ChatTask(Task):
    """SmolLM2 answers banking questions in JSON, and then everyday questions as a pirate.

    The score is the percentage of answers whose prefix has the expected format under greedy decoding.
    """

    title = "Chat"
    checkpoint = "HuggingFaceTB/SmolLM2-135M-Instruct"
    forgetting_resolution = 100 / EVALUATION_SAMPLE_COUNT
    batch_size = 4
    source_step_count = 60
    step_count = 60
    calibration_sample_count = 64
    learning_rate = 1e-3
    generates_samples = True

    def load_splits(self, data_directory: Path) -> dict[str, dict[str, Samples]]:
        self.tokenizer = AutoTokenizer.from_pretrained(self.checkpoint)
        # The template's own system prompt would take up a third of each sample.
        default_system_prompt = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
        self.tokenizer.chat_template = self.tokenizer.chat_template.replace(default_system_prompt, SYSTEM_PROMPT)
        general_corpus = {
            split: [sample for sample in samples if not any(keyword in sample[1] for keyword in FINANCE_KEYWORDS)]
            for split, samples in load_clinc150(data_directory).items()
        }
        splits: dict[str, dict[str, Samples]] = {"old": {}, "new": {}}
        for domain, corpus, format_answer in (
            ("old", load_banking77(data_directory), _format_json_answer),
            ("new", general_corpus, _format_pirate_answer),
        ):
            for split, samples in corpus.items():
                samples = [
                    sample for sample in samples[:2000] if len(self.tokenizer.encode(sample[0])) <= MAX_QUESTION_TOKENS
                ]
                samples = samples if split == "train" else samples[:EVALUATION_SAMPLE_COUNT]
                answers = [
                    self.tokenizer.encode(format_answer(intent) + self.tokenizer.eos_token) for _, intent in samples
                ]
                splits[domain][split] = _encode_conversations(
                    [self._encode_prompt(text.strip()) for text, _ in samples], answers
                )
        return splits

    def _apply_chat_template(self, question: str) -> str:
        messages = [{"role": "user", "content": question}]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def _encode_prompt(self, question: str) -> list[int]:
        return self.tokenizer.encode(self._apply_chat_template(question))

    def load_base_model(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.checkpoint, **LOAD_OPTIONS)

    def compute_outputs(
        self, model: Any, heads: nn.ModuleDict, domain: str, samples: Samples, output_hidden_states: bool = False
    ) -> TaskOutputs:
        answer_mask = samples["labels"] != IGNORE_INDEX
        answer_positions = answer_mask.any(0).nonzero()[:, 0]
        # Padding comes last and attention is causal, so no mask is needed.
        output = model(
            input_ids=samples["input_ids"],
            logits_to_keep=answer_positions,
            use_cache=False,
            output_hidden_states=output_hidden_states,
        )
        stacks = (HiddenStates(output.hidden_states[1:], answer_mask),) if output_hidden_states else ()
        return TaskOutputs(output.logits, samples["labels"][:, answer_positions], stacks)

    def compute_scores(self, outputs: TaskOutputs) -> Tensor:
        answer_mask = outputs.labels != IGNORE_INDEX
        prefix_mask = answer_mask & (answer_mask.cumsum(1) <= PREFIX_TOKEN_COUNT)
        return super().compute_scores(outputs._replace(labels=outputs.labels.where(prefix_mask, IGNORE_INDEX)))

    def build_calibration_arguments(self, samples: Samples | None) -> dict[str, Any]:
        if samples is None:
            return {"calibration": "self", "tokenizer": self.tokenizer}
        template_prefix, template_suffix = self._apply_chat_template("\0").split("\0")
        texts = [
            text.removeprefix(template_prefix).removesuffix(template_suffix)
            for text in map(self.tokenizer.decode, _extract_prompts(samples))
        ]
        return {"calibration": [[{"role": "user", "content": text}] for text in texts], "tokenizer": self.tokenizer}

    def _generate_continuations(
        self, model: Any, prompts: list[list[int]], **generation_options: Any
    ) -> list[list[int]]:
        batch = self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        sequences = model.generate(**batch, **generation_options)[:, batch["input_ids"].shape[1] :]
        eos_token_id = self.tokenizer.eos_token_id
        return [
            sequence[: sequence.index(eos_token_id) + 1] if eos_token_id in sequence else sequence
            for sequence in sequences.tolist()
        ]

    def _generate_answers(self, model: Any, prompts: list[list[int]]) -> Samples:
        return _encode_conversations(
            prompts, self._generate_continuations(model, prompts, do_sample=False, max_new_tokens=MAX_ANSWER_TOKENS)
        )

    def build_distillation_samples(self, model: Any, samples: Samples) -> Samples:
        return self._generate_answers(model, _extract_prompts(samples))

    @torch.no_grad()
    def generate_samples(self, model: Any) -> Samples:
        """Generate questions with the adapter disabled, since it was trained only on answers, then answer them."""
        template_prefix = self._apply_chat_template("\0").split("\0")[0]
        prompts = [self.tokenizer.encode(template_prefix)] * self.calibration_sample_count
        with model.disable_adapter():
            questions = self._generate_continuations(
                model, prompts, do_sample=True, top_k=0, max_new_tokens=MAX_QUESTION_TOKENS
            )
        texts = [self.tokenizer.decode(question, skip_special_tokens=True).strip() for question in questions]
        return self._generate_answers(model, [self._encode_prompt(text) for text in texts])
