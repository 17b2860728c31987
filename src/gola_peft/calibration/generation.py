"""Generate tokens for calibration, independently of the model's generation config and the global random state."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationConfig, LogitsProcessorList

from ..utils.modules import get_input_device
from ..utils.patching import override_attributes
from .forward_options import get_output_overrides, keep_last_logits
from .padding import has_decoder

MAX_ANSWER_TOKENS = 48
_MAX_BATCH_SIZE, _MAX_BATCH_TOKENS = 64, 8192
_DECODER_PROMPT_TOKENS = 5  # Whisper's start token, and up to four that select the task
_SPECIAL_TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def get_end_token_ids(transformers_model: Any, tokenizer: Any = None) -> list[int]:
    token_ids: set[int | None] = set()
    for setting in (transformers_model.generation_config.eos_token_id, getattr(tokenizer, "eos_token_id", None)):
        token_ids.update(setting if isinstance(setting, list) else [setting])
    return sorted(token_id for token_id in token_ids if token_id is not None)


def get_context_length(transformers_model: Any) -> int:
    config = transformers_model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    return length if length and length > 0 else 2**20


def generate_tokens(
    transformers_model: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    end_token_ids: list[int],
    generator: torch.Generator | None = None,
) -> list[list[int]]:
    """Return a causal model's continuation of each prompt, including its end token.

    Args:
        end_token_ids: The tokens that end a continuation. If empty, the model's own end tokens are suppressed.
        generator: Samples the tokens. If None, decoding is greedy.
    """
    context_length = get_context_length(transformers_model)
    budgets = [min(max_new_tokens, context_length - len(prompt)) for prompt in prompts]
    pending = [index for index in range(len(prompts)) if budgets[index] > 0]
    pending.sort(key=lambda index: -len(prompts[index]))
    continuations: list[list[int]] = [[] for _ in prompts]
    while pending:
        width, budget = len(prompts[pending[0]]), budgets[pending[0]]
        batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_TOKENS // (width + max_new_tokens)))
        indices = [index for index in pending[:batch_size] if budgets[index] == budget]
        pending = pending[len(indices) :]
        sequences = [torch.tensor(prompts[index]) for index in indices]
        pad_left = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        inputs = {"input_ids": pad_left(sequences), "attention_mask": pad_left(list(map(torch.ones_like, sequences)))}
        outputs = _run_generate(
            transformers_model,
            inputs,
            generator,
            max_new_tokens=budget,
            min_new_tokens=0 if end_token_ids else budget,
            **_get_stop_settings(end_token_ids),
        )
        for index, tokens in zip(indices, outputs[:, width:].tolist(), strict=True):
            length = next((position + 1 for position, token in enumerate(tokens) if token in end_token_ids), None)
            continuations[index] = tokens[:length]
    return continuations


def generate_decoder_inputs(
    transformers_model: Any, inputs: dict[str, Any], generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Return an encoder-decoder's own answers as `decoder_input_ids`, and their mask."""
    max_new_tokens = min(MAX_ANSWER_TOKENS, get_context_length(transformers_model) - _DECODER_PROMPT_TOKENS)
    chunks = [inputs]
    if "input_ids" in inputs and inputs.keys() <= {"input_ids", "attention_mask"}:
        sample_count, width = inputs["input_ids"].shape
        chunk_indices = torch.arange(sample_count).split(max(1, _MAX_BATCH_TOKENS // width))
        chunks = [{name: tensor[indices] for name, tensor in inputs.items()} for indices in chunk_indices]
    sequences = [
        sequence[:-1]
        for chunk in chunks
        for sequence in _run_generate(transformers_model, chunk, generator, max_new_tokens=max_new_tokens)
    ]
    token_ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    is_generated = torch.arange(token_ids.shape[1]) < torch.tensor(list(map(len, sequences)))[:, None]
    end_token_ids = torch.tensor(get_end_token_ids(transformers_model), dtype=torch.long)
    has_ended = torch.isin(token_ids[:, 1:], end_token_ids).cumsum(1) > 0
    return token_ids, F.pad(~has_ended, (1, 0), value=True) & is_generated


def generate_answer_text(transformers_model: Any, inputs: dict[str, Tensor], tokenizer: Any) -> str:
    """Return a causal model's greedy answer to one prompt, whose inputs may include images."""
    stop_settings = _get_stop_settings(get_end_token_ids(transformers_model, tokenizer))
    outputs = _run_generate(transformers_model, inputs, None, max_new_tokens=MAX_ANSWER_TOKENS, **stop_settings)
    return tokenizer.decode(outputs[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def _get_stop_settings(end_token_ids: list[int]) -> dict[str, Any]:
    return {"eos_token_id": end_token_ids, "pad_token_id": end_token_ids[0]} if end_token_ids else {"pad_token_id": 0}


def _build_generation_config(transformers_model: Any, settings: dict[str, Any]) -> GenerationConfig:
    """Return a config for plain greedy decoding, with the model's special tokens and none of its constraints."""
    original, config = transformers_model.generation_config, GenerationConfig()
    names = list(_SPECIAL_TOKEN_SETTINGS)
    if has_decoder(transformers_model):
        # These select the task: a translation model's target language, and Whisper's own settings.
        names += ["forced_bos_token_id", *(vars(original).keys() - vars(config).keys())]
    values = {name: getattr(original, name, None) for name in names if not name.startswith("_")}
    values |= {"do_sample": False, "num_beams": 1, "use_cache": True, "return_dict_in_generate": True}
    for name, value in (values | settings).items():
        setattr(config, name, value)
    return config


def _sample_token(generator: torch.Generator, input_ids: Tensor, scores: Tensor) -> Tensor:
    """Mask all but one token of each sample, drawn by its probability, so that greedy decoding selects it."""
    cumulative = scores.softmax(-1).cumsum(-1)
    thresholds = torch.rand(len(scores), 1, generator=generator).to(scores.device) * cumulative[:, -1:]
    token_ids = torch.searchsorted(cumulative, thresholds, right=True).clamp(max=scores.shape[1] - 1)
    return torch.full_like(scores, -torch.inf).scatter_(1, token_ids, 0)


def _run_generate(
    transformers_model: Any, inputs: dict[str, Any], generator: torch.Generator | None, **settings: Any
) -> Tensor:
    """Call `generate` with `settings` of `GenerationConfig`, and return the sequences on the CPU."""
    config, overrides = _build_generation_config(transformers_model, settings), get_output_overrides(transformers_model)
    processors = LogitsProcessorList([] if generator is None else [partial(_sample_token, generator)])
    inputs = send_to_device(inputs, get_input_device(transformers_model))

    def override_outputs(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | overrides

    # `generate` fills every unset field from a `generation_config` attribute, also that of a nested language model.
    owners = [module for module in transformers_model.modules() if vars(module).get("generation_config") is not None]
    with ExitStack() as stack:
        stack.enter_context(override_attributes([(owner, "generation_config", config) for owner in owners]))
        stack.enter_context(transformers_model.register_forward_pre_hook(override_outputs, with_kwargs=True))
        stack.enter_context(keep_last_logits(transformers_model))
        outputs = transformers_model.generate(**inputs, generation_config=config, logits_processor=processors)
    return outputs["sequences"].cpu()
