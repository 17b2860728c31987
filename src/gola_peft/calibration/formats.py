"""Convert a record in any dataset format to a `Conversation` of standard messages, or to a `TextExample`."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from .records import Record, UnnamedTextRecord, is_conversation

Message = dict[str, Any]

_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
_COMPLETION_FIELDS = ("completion", "chosen", "response", "output")
_SYSTEM_FIELDS = ("system", "system_prompt")
_TOOL_FIELDS = ("tools", "functions")
_STRUCTURED_FIELDS = ("messages", "conversations", "history", "chat_template_kwargs", *_TOOL_FIELDS)
_METADATA_FIELD = re.compile(r"(.*_)?(id|idx|guid|labels?|path|url|source|file(_?name)?)|label_.*|", re.IGNORECASE)


@dataclass
class Conversation:
    """Standard messages, with everything else that their chat template takes.

    Args:
        name: The example's name in error messages, such as "calibration[3]".
        source_field: The record's field that holds the messages.
        template_kwargs: Keyword arguments of `apply_chat_template`, such as `tools`.
        prompt_length: The number of leading messages that are context only. None if the record has no `prompt`.
        required_texts: Texts that the template must render, each with the role that the record gave it.
        images: The record's image column. None if it has none.
        is_optional: Whether to skip the conversation, rather than raise an error, if its prompt is too long.
    """

    name: str
    messages: list[Message]
    source_field: str = "messages"
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    prompt_length: int | None = None
    required_texts: list[tuple[str, str]] = field(default_factory=list)
    images: list[Any] | None = None
    is_optional: bool = False

    @property
    def needs_answer(self) -> bool:
        """Whether the model must generate a final assistant turn."""
        if self.prompt_length is not None:
            return self.prompt_length == len(self.messages)
        roles = [message["role"] for message in self.messages]
        return roles[-1] == "user" or "assistant" not in roles


@dataclass
class TextExample:
    """A text that takes no chat template.

    Args:
        text: The whole text, or the prompt if `is_prompt`.
        completion: The prompt's completion. None if the model must generate it.
        has_unknown_format: Whether the text has no column name that identifies its training format.
    """

    name: str
    text: str
    is_prompt: bool = False
    completion: str | None = None
    has_unknown_format: bool = False


def parse_record(name: str, record: Record) -> Conversation | TextExample | None:
    """Return the text of a record. None if it has images or audio, and no text in a known field."""
    has_unknown_format = isinstance(record, UnnamedTextRecord)
    record = {key: _decode_field(name, key, value) for key, value in record.items()}
    for media_field in ("video", "videos", "audios"):
        if _has_value(record, media_field):
            raise ValueError(f"{name} has `{media_field}`. Pass the batches that your processor makes of it instead.")
    if conversation := _parse_conversation(name, record):
        _add_context_fields(conversation, record)
        return conversation
    if isinstance(record.get("prompt"), str):
        for context_field in (*_SYSTEM_FIELDS, *_TOOL_FIELDS, "history", "input"):
            if _has_value(record, context_field):
                raise ValueError(
                    f"{name} has `{context_field}` and a `prompt` string, which takes no chat template. Give "
                    f"`prompt` as a list of messages, or remove `{context_field}`."
                )
        if _has_value(record, "text") and "completion" not in record:
            raise ValueError(f"{name} has both `prompt` and `text`. Keep only the one that training used.")
        completion_field = next((key for key in _COMPLETION_FIELDS if key in record), "completion")
        if not isinstance(completion := record.get(completion_field), str | None):
            raise ValueError(f"{name} has a `{completion_field}` of type {type(completion).__name__}. Give a string.")
        return TextExample(name, record["prompt"], is_prompt=True, completion=completion)
    if _has_value(record, "text_pair"):
        raise ValueError(f"{name} has `text_pair`. Tokenise the pair as training does, and give its `input_ids`.")
    if isinstance(record.get("text"), str):
        return TextExample(name, record["text"], has_unknown_format=has_unknown_format)
    if get_images(record) or "audio" in record:
        return None
    return _parse_unknown_fields(name, record)


def get_images(record: Record) -> list[Any] | None:
    """Return the record's `images` or `image` as a list. None if it has neither field."""
    images = record.get("images", record.get("image"))
    if isinstance(images, str) and images.startswith("["):
        images = _parse_literal(images) if _parse_literal(images) is not None else images
    if isinstance(images, str) and not images:
        return []
    if isinstance(images, list | tuple):
        return [image for image in images if image is not None]
    return None if images is None else [images]


def list_parts(messages: list[Message]) -> list[dict[str, Any]]:
    return [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]


def _has_value(record: Record, key: str) -> bool:
    value = record.get(key)
    return len(value) > 0 if isinstance(value, str | list | dict) else value is not None


def _decode_field(name: str, key: str, value: Any) -> Any:
    """Return a text field as plain Python data. CSV files and some datasets store nested data as strings."""
    if key not in (*_STRUCTURED_FIELDS, *_COMPLETION_FIELDS, "prompt", "tokens"):
        return value
    if not isinstance(value, str):
        return _convert_arrays(value)
    if key in _STRUCTURED_FIELDS:
        decoded = _parse_literal(value) if value.strip() not in ("", "null") else []
        if not isinstance(decoded, list | dict):
            raise ValueError(f"{name} has the string {value[:60]!r} as `{key}`. Give a list or dict, or its JSON.")
        return decoded
    if re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", value):
        if is_conversation(decoded := _parse_literal(value)):
            return decoded
        if key == "prompt":
            raise ValueError(f"{name} has malformed messages as `prompt`: {value[:60]!r}. Store them as JSON.")
    return value


def _parse_literal(text: str) -> Any:
    """Parse JSON, or the `repr` that pandas writes to a CSV file. Return None if `text` is neither."""
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        return ast.literal_eval(re.sub(r"\}\r?\n\s*\{", "}, {", text.strip()))  # NumPy's `repr` has no commas
    except (ValueError, SyntaxError, TypeError):
        return None


def _convert_arrays(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):  # an image may be an array
        return {key: item if key == "image" else _convert_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_arrays(item) for item in value]
    return value.item() if isinstance(value, Tensor) and not value.ndim else value


def _parse_conversation(name: str, record: Record) -> Conversation | None:
    completion_field = next((key for key in _COMPLETION_FIELDS if _has_value(record, key)), "completion")
    prompt, completion = record.get("prompt"), record.get(completion_field)
    source_field = next((key for key in ("messages", "conversations") if _has_value(record, key)), None)
    conversation = Conversation(name, [], source_field or "prompt", images=get_images(record))

    def append_turns(key: str, value: Any, role: str | None = None) -> None:
        if role and isinstance(value, str | int | float):
            value = [{"role": role, "content": str(value)}]
        for index, message in enumerate(value if isinstance(value, list) else [value]):
            conversation.messages.append(_convert_message(conversation, f"`{key}`[{index}]", message))

    has_message_completion = is_conversation(completion) or is_conversation([completion])
    if source_field:
        append_turns(source_field, record[source_field])
        if conversation.messages[-1]["role"] == "assistant":
            return conversation
    elif is_conversation(prompt):
        append_turns("prompt", prompt)
        conversation.prompt_length = len(conversation.messages)
    elif "instruction" in record and "text" not in record and prompt is None:  # Alpaca
        if _has_value(record, "context"):
            raise ValueError(f"{name} has `context` and `instruction`. Rename it to `input`, or give `messages`.")
        conversation.source_field = "instruction"
        texts = [str(record[key]) for key in ("instruction", "input") if _has_value(record, key)]
        append_turns("instruction", "\n".join(texts), "user")
    elif has_message_completion:
        conversation.source_field = completion_field
        append_turns(completion_field, completion)
        if isinstance(prompt, str) and all(message["role"] != "user" for message in conversation.messages):
            conversation.messages.insert(0, {"role": "user", "content": prompt})
        return conversation
    else:
        return None
    if _has_value(record, completion_field):
        append_turns(completion_field, completion, "assistant")
    return conversation


def _convert_message(conversation: Conversation, location: str, source: Any) -> Message:
    """Return a standard message. `location` names `source` within its record, such as "`messages`[2]"."""
    location = f"{conversation.name}: {location}"
    if not isinstance(source, Mapping) or not isinstance(source.get("role") or source.get("from"), str):
        raise ValueError(f"{location} is {str(source)[:60]!r}. Give a dict with a `role` string and a `content`.")
    message = {key: value for key, value in source.items() if value is not None}
    source_role = message.pop("from", None) if "role" not in message else message["role"]
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    message["role"] = _ROLE_ALIASES.get(source_role, source_role)
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = [_convert_part(location, part) for part in content]
    elif content is None and not message.keys() - {"role", "name"} and message["role"] != "assistant":
        raise ValueError(f"{location} has no `content`. Add it, or remove the message.")

    if source_role == "function_call" or "function_call" in message:
        calls = message.pop("function_call") if "function_call" in message else message.pop("content", None)
        calls = _parse_literal(calls) if isinstance(calls, str) else calls
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
            raise ValueError(f"{location} is a `function_call` that is not JSON with a `name` and `arguments`.")
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        conversation.required_texts += [("function_call", call["name"]) for call in calls]
    elif source_role not in (*_STANDARD_ROLES, "human", "gpt", "model") and isinstance(content, str):
        # The longest word survives a template's escaping and trimming.
        conversation.required_texts.append((source_role, max(re.findall(r"\w+", content, re.A), key=len, default="")))
    return message


def _convert_part(location: str, source: Any) -> dict[str, Any]:
    if isinstance(source, str):
        return {"type": "text", "text": source}
    part = {key: value for key, value in source.items() if value is not None} if isinstance(source, Mapping) else {}
    part_type = part.get("type") or next((key for key in ("text", "image", "image_url") if key in part), None)
    if part_type is None:
        raise ValueError(f"{location} has a `content` part without a `type`: {str(source)[:60]!r}.")
    if part_type.removeprefix("input_").removesuffix("_url") in ("audio", "video"):
        raise ValueError(
            f"{location} has a `content` part of type '{part_type}'. Pass the batches that your processor makes of "
            "conversations with audio or video."
        )
    if part_type == "image_url":
        url = part.get("image_url")
        return {"type": "image", "url": url.get("url") if isinstance(url, Mapping) else url}
    return part | {"type": part_type}


def _add_context_fields(conversation: Conversation, record: Record) -> None:
    """Apply the context columns: `system`, `history`, `tools`, `documents` and `chat_template_kwargs`."""
    name, messages, original_length = conversation.name, conversation.messages, len(conversation.messages)
    if "audio" in record:
        raise ValueError(f"{name} has `audio` and a conversation. Pass the batches that your processor makes of it.")
    for key in _SYSTEM_FIELDS:
        if not _has_value(record, key):
            continue
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": str(record[key])})
        elif messages[0].get("content") != record[key]:
            raise ValueError(f"{name} has `{key}` and a different system message. Remove one of them.")

    history = record.get("history") or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError(f"{name} has a `history` that is not a list of [user, assistant] pairs. Give `messages`.")
    start = 1 if messages[0]["role"] == "system" else 0
    messages[start:start] = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    if conversation.prompt_length is not None:
        conversation.prompt_length += len(messages) - original_length

    if tools := record.get("tools") or record.get("functions"):
        tools = tools if isinstance(tools, list) else [tools]
        if conversation.source_field == "conversations" or not record.get("tools"):  # these formats omit the wrapper
            tools = [{"type": "function", "function": tool} if _is_unwrapped_schema(tool) else tool for tool in tools]
        conversation.template_kwargs["tools"] = tools
    documents = _convert_arrays(record.get("documents"))
    if documents and isinstance(documents, list) and all(isinstance(document, dict) for document in documents):
        conversation.template_kwargs["documents"] = documents
    template_kwargs = record.get("chat_template_kwargs") or {}
    if not isinstance(template_kwargs, dict):
        raise ValueError(f"{name} has a `chat_template_kwargs` of type {type(template_kwargs).__name__}. Give a dict.")
    conversation.template_kwargs |= template_kwargs


def _is_unwrapped_schema(tool: Any) -> bool:
    return isinstance(tool, dict) and "function" not in tool


def _parse_unknown_fields(name: str, record: Record) -> TextExample:
    """Return the record's text, if only one of its fields can be the model's input."""
    if isinstance(words := record.get("tokens"), list) and all(isinstance(word, str) for word in words):
        return TextExample(name, " ".join(words))
    if isinstance(record.get("chosen"), str):
        return TextExample(name, record["chosen"])
    keys = [
        key
        for key, value in record.items()
        if isinstance(value, str | list) and key != "images" and not _METADATA_FIELD.fullmatch(str(key))
    ]
    # `source` may be the text's origin, or the model's input, as it is in a record with a `target`.
    is_ambiguous = "source" in record and not {"content", "document", "sentence"}.intersection(keys)
    if len(keys) == 1 and isinstance(record[keys[0]], str) and not is_ambiguous:
        return TextExample(name, record[keys[0]], has_unknown_format=True)
    raise ValueError(
        f"{name} has the fields {list(record)}, and the model's input is ambiguous. Give strings, conversations, "
        "or rows with a `text` string, `messages`, `prompt`, `instruction`, `input_ids`, `image` or `audio`."
    )
