"""Generate synthetic samples of a language model's own task, since replay overfits a small set."""

import itertools
from typing import Any

import torch

from ..distillation.inputs import InputBatch
from ..utils.internals.peft_internals import disable_adapters
from .batches import TEXT_INPUTS
from .chat_template import USER_SENTINEL, ChatTemplate
from .formats import Conversation
from .generation import generate_decoder_inputs, generate_tokens, get_end_token_ids
from .padding import get_token_mask
from .token_samples import TokenizedSample
from .tokenization import CalibrationTokenizer

_SAMPLE_COUNT, _CONVERSATION_COUNT = 256, 128
_MAX_NEW_TOKENS = 64
_CONTINUATIONS_PER_SAMPLE = 8
_QUESTION_LENGTHS = (6, 9, 14, 24)  # in tokens. They vary, so that length does not identify a replayed sample


def generate_continuations(
    transformers_model: Any, batches: list[InputBatch], generator: torch.Generator
) -> list[TokenizedSample]:
    """Return samples that start as the plain texts in `batches` do, and continue with the model's sampled tokens."""
    sequences = [sequence for batch in batches for sequence in _list_plain_sequences(batch)]
    if not sequences:
        return []
    order = torch.randperm(len(sequences), generator=generator).tolist()
    indices = itertools.islice(itertools.cycle(order), min(_SAMPLE_COUNT, _CONTINUATIONS_PER_SAMPLE * len(sequences)))
    prefixes = [sequences[index][: max(1, len(sequences[index]) // 2)] for index in indices]
    end_token_ids = get_end_token_ids(transformers_model)
    continuations = generate_tokens(transformers_model, prefixes, max(map(len, prefixes)), end_token_ids, generator)
    return [{"input_ids": prefix + tokens} for prefix, tokens in zip(prefixes, continuations, strict=True)]


def generate_unconditional_samples(
    tokenizer: CalibrationTokenizer, generator: torch.Generator
) -> list[TokenizedSample]:
    """Return the samples of `calibration="self"`."""
    model = tokenizer.transformers_model
    if not tokenizer.is_causal:
        return _generate_encoder_inputs(model, generator)
    try:
        text_tokenizer = tokenizer.tokenizer
    except ValueError:  # a model without a tokenizer can still generate token ids
        text_tokenizer = None
    if text_tokenizer is not None and tokenizer.chat_template is not None:
        return _generate_conversations(tokenizer, tokenizer.chat_template, generator)
    candidates = [model.generation_config.bos_token_id, *get_end_token_ids(model), 0]
    prompt = [next(token_id for token_id in candidates if token_id is not None)]
    continuations = generate_tokens(model, [prompt] * _SAMPLE_COUNT, _MAX_NEW_TOKENS, [], generator)
    # The samples must start as real texts do, or the model learns to keep its behaviour only after a BOS token.
    if text_tokenizer is None:
        prefixes = [prompt, []]
    else:
        prefixes = [prompt if text_tokenizer("a")["input_ids"][:1] == prompt else []]
    return [{"input_ids": prefix + tokens} for prefix, tokens in zip(itertools.cycle(prefixes), continuations)]


def _list_plain_sequences(batch: InputBatch) -> list[list[int]]:
    """Return the first tokens of each sample, or nothing if the batch has prompts or other inputs than text."""
    if "input_ids" not in batch.inputs or not batch.inputs.keys() <= TEXT_INPUTS:
        return []
    token_ids, mask = batch.inputs["input_ids"], get_token_mask(batch.inputs)
    mask = torch.ones_like(token_ids, dtype=torch.bool) if mask is None else mask
    if batch.loss_mask is not None and (batch.loss_mask.sum(1) < mask.sum(1) - 2).any():
        return []
    return [row[row_mask][: 2 * _MAX_NEW_TOKENS].tolist() for row, row_mask in zip(token_ids, mask, strict=True)]


def _generate_encoder_inputs(transformers_model: Any, generator: torch.Generator) -> list[TokenizedSample]:
    """Generate an encoder-decoder's inputs, as its base's answers to random tokens."""
    vocabulary_size = transformers_model.get_input_embeddings().weight.shape[0]
    random_ids = torch.randint(vocabulary_size, (_SAMPLE_COUNT, 8), generator=generator)
    samples = []
    with disable_adapters(transformers_model):
        for chunk in random_ids.split(64):
            token_ids, mask = generate_decoder_inputs(transformers_model, {"input_ids": chunk}, generator)
            samples += [{"input_ids": row[keep][1:].tolist()} for row, keep in zip(token_ids, mask, strict=True)]
    return samples


def _generate_conversations(
    tokenizer: CalibrationTokenizer, template: ChatTemplate, generator: torch.Generator
) -> list[TokenizedSample]:
    """Generate questions with the base, and answers with the adapter, whose own questions would resemble answers."""
    model, user_header = tokenizer.transformers_model, template.render_user_turn().partition(USER_SENTINEL)[0]
    prompts = [tokenizer.encode_text(user_header, adds_special_tokens=False) or [0]] * _CONVERSATION_COUNT
    with disable_adapters(model):
        end_token_ids = get_end_token_ids(model, tokenizer.tokenizer)
        questions = generate_tokens(model, prompts, max(_QUESTION_LENGTHS), end_token_ids, generator)
    questions = [question[:length] for question, length in zip(questions, itertools.cycle(_QUESTION_LENGTHS))]
    return tokenizer.tokenize_examples(
        [
            Conversation('calibration="self"', [{"role": "user", "content": text}], is_optional=True)
            for text in tokenizer.tokenizer.batch_decode(questions, skip_special_tokens=True)
        ]
    )
