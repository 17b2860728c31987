"""Tokenise texts and conversations as training does, and generate the answers that prompts lack."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config import HubLocation
from .chat_template import ChatTemplate
from .formats import Conversation, TextExample
from .generation import MAX_ANSWER_TOKENS, generate_tokens, get_context_length, get_end_token_ids
from .loss_masks import compute_loss_mask
from .padding import has_decoder
from .processor_loading import load_processor
from .token_samples import (
    MAX_SAMPLE_TOKENS,
    TokenizedSample,
    build_labeled_sample,
    count_common_prefix,
    limit_sample_length,
)

_ROBERTA_POSITION_COUNT = 514  # of which two are reserved


class _Prompt(NamedTuple):
    """A sample whose answer the model has yet to generate."""

    token_ids: list[int]
    loss_mask: list[bool]


class CalibrationTokenizer:
    """Converts the texts and conversations of one calibration to token ids.

    Args:
        transformers_model: The transformers model within the calibrated model, or None.
        processor: The user's tokenizer or processor. If None, the adapter's or the base's is loaded on first use.
        source: Where the adapter was loaded from, or None.
    """

    def __init__(self, transformers_model: Any, processor: Any, source: Path | HubLocation | None) -> None:
        self.transformers_model, self.user_processor, self.source = transformers_model, processor, source

    @functools.cached_property
    def processor(self) -> Any:
        if self.user_processor is not None:
            return self.user_processor
        return load_processor(self.transformers_model, self.source)

    @property
    def is_loaded(self) -> bool:
        """Whether `processor` is available without reading any file."""
        return self.user_processor is not None or "processor" in vars(self)

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate | None:
        has_template = any(getattr(owner, "chat_template", None) for owner in (self.processor, self.tokenizer))
        return ChatTemplate(self.processor) if has_template else None

    @functools.cached_property
    def is_causal(self) -> bool:
        """Whether the model is a decoder-only language model."""
        model = self.transformers_model
        return model is not None and model.can_generate() and not has_decoder(model)

    @functools.cached_property
    def max_token_count(self) -> int:
        limit = min(MAX_SAMPLE_TOKENS, self.tokenizer.model_max_length)
        if self.transformers_model is not None:
            limit = min(limit, get_context_length(self.transformers_model))
        return limit - 2 if limit == _ROBERTA_POSITION_COUNT else limit

    def tokenize_examples(self, examples: Sequence[TextExample | Conversation]) -> list[TokenizedSample]:
        """Return the examples' samples, in order. A long text gives several, and a blank one gives none."""
        results: list[TokenizedSample | _Prompt] = []
        for example in examples:
            if isinstance(example, Conversation):
                results += self._tokenize_conversation(example)
            elif example.is_prompt:
                results += self._tokenize_prompt(example)
            elif example.text.strip():
                results += self._tokenize_text(example)
        prompts = [result.token_ids for result in results if isinstance(result, _Prompt)]
        answers = iter(self._generate_answers(prompts))
        samples = []
        for result in results:
            if isinstance(result, _Prompt):
                answer = next(answers)[: self.max_token_count - len(result.token_ids)]
                result = build_labeled_sample(result.token_ids + answer, result.loss_mask + [True] * len(answer))
            samples.append(result)
        return samples

    def require_chat_template(self, conversation: Conversation) -> ChatTemplate:
        if self.chat_template is None:
            raise ValueError(
                f"{conversation.name} has `{conversation.source_field}`, and the tokenizer has no chat template. Pass "
                "one that has as `tokenizer=`, or give the formatted text as `text`, or as `prompt` and `completion`."
            )
        return self.chat_template

    def needs_special_tokens(self, text: str) -> bool:
        """Return whether the tokenizer should add its special tokens: not if `text` already starts with BOS."""
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def adds_special_tokens(self, conversation: Conversation, text: str) -> bool:
        """Return whether training adds special tokens to `text`, the rendering of `conversation`.

        A processor does, except in TRL's collator for datasets with an image column. A tokenizer never does.
        """
        has_processor = self.processor is not self.tokenizer
        return has_processor and conversation.images is None and self.needs_special_tokens(text)

    def encode_text(self, text: str, adds_special_tokens: bool) -> list[int]:
        return self.tokenizer(text, add_special_tokens=adds_special_tokens, verbose=False)["input_ids"]

    def _tokenize_text(self, example: TextExample) -> list[TokenizedSample | _Prompt]:
        text, limit = example.text, self.max_token_count
        if not self.is_causal:
            return [self._encode_truncated(text)]
        token_ids = self.encode_text(self._append_eos(text), self.needs_special_tokens(text))
        if self.chat_template is not None and self.chat_template.is_rendered(text):
            return [limit_sample_length(example.name, {"input_ids": token_ids}, limit, is_causal=True)]
        results: list[TokenizedSample | _Prompt] = [
            {"input_ids": token_ids[start : start + limit]} for start in range(0, len(token_ids), limit)
        ]
        if example.has_unknown_format and self.chat_template is not None and len(token_ids) < limit:
            messages = [{"role": "user", "content": text}]
            results += self._tokenize_conversation(Conversation(example.name, messages, is_optional=True))
        return results

    def _tokenize_prompt(self, example: TextExample) -> list[TokenizedSample | _Prompt]:
        prompt, completion, limit = example.text, example.completion, self.max_token_count
        if has_decoder(self.transformers_model):
            sample = self._encode_truncated(prompt)
            if completion is not None:
                sample["labels"] = self.tokenizer(text_target=completion, truncation=True, max_length=limit).input_ids
            return [sample]
        if not self.is_causal:
            return [self._encode_truncated(prompt + (completion or ""))]
        adds_special_tokens = self.needs_special_tokens(prompt)
        prompt_ids = self.encode_text(prompt, adds_special_tokens)
        if completion is None:
            return [self._build_prompt(example.name, prompt_ids, [False] * len(prompt_ids))] if prompt_ids else []
        token_ids = self.encode_text(prompt + self._append_eos(completion), adds_special_tokens)
        prompt_count = count_common_prefix(prompt_ids, token_ids)
        sample = build_labeled_sample(token_ids, [index >= prompt_count for index in range(len(token_ids))])
        return [limit_sample_length(example.name, sample, limit, is_causal=True)]

    def _tokenize_conversation(self, conversation: Conversation) -> list[TokenizedSample | _Prompt]:
        template, name, limit = self.require_chat_template(conversation), conversation.name, self.max_token_count
        conversation = template.adapt_conversation(conversation)
        is_prompt = self.is_causal and conversation.needs_answer
        text = template.render_messages(conversation, conversation.messages, is_prompt)
        token_ids = self.encode_text(text, self.adds_special_tokens(conversation, text))
        if not self.is_causal:  # such as a reward model
            return [limit_sample_length(name, {"input_ids": token_ids}, limit, is_causal=False)]
        if conversation.is_optional and len(token_ids) >= limit:
            return []
        loss_mask = compute_loss_mask(template, conversation, token_ids)
        if is_prompt and (len(token_ids) < limit or not any(loss_mask)):
            return [self._build_prompt(name, token_ids, loss_mask)]
        if not any(loss_mask):
            raise ValueError(
                f"{name}: the chat template renders no assistant turn of `{conversation.source_field}`. Correct the "
                "example, or pass the tokenizer that the LoRA was trained with as `tokenizer=`."
            )
        return [limit_sample_length(name, build_labeled_sample(token_ids, loss_mask), limit, is_causal=True)]

    def _build_prompt(self, name: str, token_ids: list[int], loss_mask: list[bool]) -> _Prompt:
        if len(token_ids) >= self.max_token_count:
            raise ValueError(
                f"{name} has a prompt of {len(token_ids)} tokens, so no answer fits within the limit of "
                f"{self.max_token_count}. Shorten or remove it."
            )
        return _Prompt(token_ids, loss_mask)

    def _generate_answers(self, prompts: list[list[int]]) -> list[list[int]]:
        if not prompts:
            return []
        end_token_ids = get_end_token_ids(self.transformers_model, self.tokenizer)
        return generate_tokens(self.transformers_model, prompts, MAX_ANSWER_TOKENS, end_token_ids)

    def _append_eos(self, text: str) -> str:
        eos_token = self.tokenizer.eos_token or ""
        return text if text.endswith(eos_token) else text + eos_token

    def _encode_truncated(self, text: str) -> TokenizedSample:
        """Encode the input of a model that is not causal, with the tokenizer's own truncation, as its training does."""
        options = {"truncation": True, "max_length": self.max_token_count}
        return dict(self.tokenizer(text, add_special_tokens=self.needs_special_tokens(text), **options))
