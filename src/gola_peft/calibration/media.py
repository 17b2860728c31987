"""Convert calibration examples that have images or audio to tensors, with the model's processor."""

import io
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.image_utils import load_image

from ..utils.modules import get_float_dtype
from .formats import Conversation, Message, TextExample, get_images, list_parts
from .generation import generate_answer_text
from .loss_masks import compute_loss_mask
from .records import Record
from .token_samples import IGNORED_LABEL, MAX_SAMPLE_TOKENS, count_common_prefix, limit_sample_length
from .tokenization import CalibrationTokenizer

_IMAGE_SOURCE_KEYS = ("image", "url", "path", "base64")
_IMAGE_MARKER = "<image>"  # in the texts of LLaVA's, LLaMA-Factory's and ms-swift's datasets


def has_media(record: Record, example: Conversation | TextExample | None) -> bool:
    parts = list_parts(example.messages) if isinstance(example, Conversation) else []
    return bool(get_images(record)) or "audio" in record or any(part["type"] == "image" for part in parts)


def process_media_example(
    name: str, record: Record, example: Conversation | TextExample | None, tokenizer: CalibrationTokenizer
) -> dict[str, Tensor]:
    """Return a batch of one sample. `example` is the text of `record`, if it has any."""
    processor = tokenizer.processor
    if isinstance(processor, PreTrainedTokenizerBase):
        media_field = "audio" if "audio" in record else "images"
        raise ValueError(
            f"{name} has `{media_field}`, which a tokenizer cannot read. Pass a processor as `tokenizer=`."
        )
    if isinstance(example, Conversation):
        return _process_conversation(example, tokenizer)
    if "audio" in record:
        if tokenizer.is_causal and example is not None:
            raise ValueError(f"{name} has `audio` and text. Pass the batches that your processor makes of them.")
        audio, extractor = record["audio"], getattr(processor, "feature_extractor", processor)
        features = extractor(audio["array"], sampling_rate=audio["sampling_rate"], return_tensors="pt")
        return _cast_inputs(features, tokenizer)
    images = [_load_image(name, image) for image in get_images(record) or []]
    if example is None or not hasattr(processor, "tokenizer"):
        return _cast_inputs(processor(images=images, return_tensors="pt"), tokenizer)
    return _process_text(example, images, tokenizer)


def stack_batches(batches: list[Mapping[str, Tensor]]) -> list[Mapping[str, Tensor]]:
    """Concatenate one-sample batches of equal shapes, unless a tensor's first axis is not the batch axis."""
    buckets: dict[Any, list[Mapping[str, Tensor]]] = {}
    for index, batch in enumerate(batches):
        shapes = tuple((key, batch[key].shape) for key in sorted(batch))
        buckets.setdefault(shapes if all(shape[:1] == (1,) for _, shape in shapes) else index, []).append(batch)
    return [{key: torch.cat([batch[key] for batch in bucket]) for key in bucket[0]} for bucket in buckets.values()]


def _process_text(example: TextExample, images: list[Any], tokenizer: CalibrationTokenizer) -> dict[str, Tensor]:
    """Process a caption, or a prompt string with its completion."""
    # TRL's collator adds no special tokens to a text that has image tokens.
    has_image_token = tokenizer.is_causal and _get_image_token(tokenizer) in example.text
    adds_special_tokens = tokenizer.needs_special_tokens(example.text) and not has_image_token

    def process_text(text: str) -> dict[str, Tensor]:
        options = {} if adds_special_tokens else {"add_special_tokens": False}
        return _cast_inputs(tokenizer.processor(images=images, text=text, return_tensors="pt", **options), tokenizer)

    if not (example.is_prompt and tokenizer.is_causal):
        return process_text(example.text + (example.completion or ""))
    prompt, completion = process_text(example.text), example.completion
    if completion is None:
        completion = generate_answer_text(tokenizer.transformers_model, prompt, tokenizer.tokenizer)
    batch = process_text(example.text + completion)
    batch["labels"] = batch["input_ids"].clone()
    prompt_count = count_common_prefix(prompt["input_ids"][0].tolist(), batch["input_ids"][0].tolist())
    batch["labels"][:, :prompt_count] = IGNORED_LABEL
    return batch


def _process_conversation(conversation: Conversation, tokenizer: CalibrationTokenizer) -> dict[str, Tensor]:
    template = tokenizer.require_chat_template(conversation)
    messages, images = _resolve_images(conversation, _get_image_token(tokenizer))
    conversation = template.adapt_conversation(replace(conversation, messages=messages))

    def process_messages(messages: list[Message], is_prompt: bool) -> dict[str, Tensor]:
        text = template.render_messages(conversation, messages, is_prompt)
        text_sample = {"input_ids": tokenizer.encode_text(text, adds_special_tokens=False)}
        limit_sample_length(conversation.name, text_sample, MAX_SAMPLE_TOKENS, is_causal=False)
        options = {} if tokenizer.adds_special_tokens(conversation, text) else {"add_special_tokens": False}
        return _cast_inputs(
            tokenizer.processor(images=[images], text=[text], return_tensors="pt", **options), tokenizer
        )

    if not tokenizer.is_causal:
        return process_messages(conversation.messages, is_prompt=False)
    if conversation.needs_answer:
        prompt = process_messages(conversation.messages, is_prompt=True)
        answer = generate_answer_text(tokenizer.transformers_model, prompt, tokenizer.tokenizer)
        conversation.messages.append(template.adapt_content({"role": "assistant", "content": answer}))
    batch = process_messages(conversation.messages, is_prompt=False)
    loss_mask = torch.tensor(compute_loss_mask(template, conversation, batch["input_ids"][0].tolist()))
    return batch | {"labels": batch["input_ids"].masked_fill(~loss_mask, IGNORED_LABEL)}


def _resolve_images(conversation: Conversation, image_token: str) -> tuple[list[Message], list[Any]]:
    """Return messages with one placeholder for each image, and the images in that order.

    A placeholder is an image part, or the processor's `image_token` within a text.
    """
    column_images = conversation.images or []
    has_image_parts = any(part["type"] == "image" for part in list_parts(conversation.messages))
    splits_markers = bool(column_images) and not has_image_parts and image_token != _IMAGE_MARKER
    messages, sources = [], []  # None denotes the next image of the column
    for message in conversation.messages:
        content = message.get("content")
        if not isinstance(content, str | list):
            messages.append(message)
            continue
        parts: list[dict[str, Any]] = []
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            has_marker = splits_markers and part["type"] == "text" and _IMAGE_MARKER in part["text"]
            parts += _split_at_markers(part["text"]) if has_marker else [part]
        for part in parts:
            if part["type"] == "image":
                sources.append(next((part[key] for key in _IMAGE_SOURCE_KEYS if key in part), None))
            elif part["type"] == "text":
                sources += [None] * part["text"].count(image_token)
        messages.append(
            message | {"content": [{"type": "image"} if part["type"] == "image" else part for part in parts]}
        )

    user_message = next((message for message in messages if message["role"] == "user"), None)
    if not sources and user_message is not None:  # as in TRL, the images then open the first user turn
        user_message["content"] = [*({"type": "image"} for _ in column_images), *user_message["content"]]
        sources = [None] * len(column_images)
    placeholder_count = sum(source is None for source in sources)
    if len(column_images) == len(sources):  # a dataset may have file names in the parts, and the images in the column
        sources = column_images
    elif len(column_images) == placeholder_count:
        remaining_images = iter(column_images)
        sources = [next(remaining_images) if source is None else source for source in sources]
    else:
        raise ValueError(
            f"{conversation.name} has {len(column_images)} `images`, and {placeholder_count} image placeholders in "
            f"`{conversation.source_field}`. Give one image for each placeholder."
        )
    return messages, [_load_image(conversation.name, source) for source in sources]


def _split_at_markers(text: str) -> list[dict[str, Any]]:
    segments = [segment for segment in re.split(f"({_IMAGE_MARKER})", text) if segment]
    return [
        {"type": "image"} if segment == _IMAGE_MARKER else {"type": "text", "text": segment} for segment in segments
    ]


def _get_image_token(tokenizer: CalibrationTokenizer) -> str:
    return str(getattr(tokenizer.processor, "image_token", None) or _IMAGE_MARKER)


def _load_image(name: str, source: Any) -> Any:
    """Load a Pillow image, a path, a URL, base64 text, or the `bytes` and `path` that a Parquet file stores."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if hasattr(source, "shape"):
        return source
    try:
        if isinstance(source, bytes):
            from PIL import Image

            source = Image.open(io.BytesIO(source))
        return load_image(os.fspath(source) if isinstance(source, os.PathLike) else source)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(
            f"{name} has the image {str(source)[:100]!r}, which cannot be loaded. Give a Pillow image, or a path "
            "that is absolute or relative to the working directory."
        ) from error


def _cast_inputs(batch: Mapping[str, Any], tokenizer: CalibrationTokenizer) -> dict[str, Tensor]:
    """Cast a processor's float32 tensors to the model's dtype."""
    dtype = None if tokenizer.transformers_model is None else get_float_dtype(tokenizer.transformers_model)
    tensors = {key: torch.as_tensor(value) for key, value in batch.items() if value is not None}
    return {key: tensor.to(dtype=dtype) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
