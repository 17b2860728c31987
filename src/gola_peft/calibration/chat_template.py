"""Render conversations with the chat template of a tokenizer or processor."""

import functools
import json
from dataclasses import replace
from typing import Any

from .formats import Conversation, Message
from .token_samples import count_common_prefix

# Alphanumeric, so that no template trims or escapes them.
USER_SENTINEL, _ASSISTANT_SENTINEL = "GOLAxUSERxTEXT", "GOLAxASSISTANTxTEXT"


class ChatTemplate:
    """The chat template of `processor`, which may be a tokenizer."""

    def __init__(self, processor: Any) -> None:
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.owner = processor if getattr(processor, "chat_template", None) else self.tokenizer
        self.has_processor = processor is not self.tokenizer

    def get_source(self, conversation: Conversation) -> str:
        """Return the Jinja source that renders `conversation`."""
        template_name, tools = map(conversation.template_kwargs.get, ("chat_template", "tools"))
        if self.owner is self.tokenizer:
            return self.tokenizer.get_chat_template(template_name, tools)
        templates = self.owner.chat_template
        return templates[template_name or "default"] if isinstance(templates, dict) else template_name or templates

    def render_messages(self, conversation: Conversation, messages: list[Message], is_prompt: bool = False) -> str:
        """Render `messages` with the arguments of `conversation`. A prompt ends with the assistant's header."""
        arguments = conversation.template_kwargs | {"tokenize": False, "add_generation_prompt": is_prompt}
        try:
            return self.owner.apply_chat_template(messages, **arguments)
        except Exception as error:  # a template is a program, and can raise any exception
            roles = list(dict.fromkeys(message["role"] for message in messages))
            fields = ", ".join(f"`{key}`" for key in (conversation.source_field, *conversation.template_kwargs))
            raise ValueError(
                f"{conversation.name}: the chat template rejects {fields}, with the roles {roles}: {error}. Correct "
                "the example, or pass the tokenizer that the LoRA was trained with as `tokenizer=`."
            ) from error

    def adapt_conversation(self, conversation: Conversation) -> Conversation:
        """Return `conversation` with its messages in the form that this template reads."""
        messages = [self.adapt_content(message) for message in conversation.messages]
        try:
            text = self.render_messages(conversation, messages, conversation.needs_answer)
        except ValueError:
            messages = [self.adapt_content(_complete_message(message)) for message in messages]
            text = self.render_messages(conversation, messages, conversation.needs_answer)
        if conversation.required_texts:
            without_tools = replace(conversation, template_kwargs=conversation.template_kwargs | {"tools": None})
            text = self.render_messages(without_tools, messages, conversation.needs_answer)
        for role, required_text in conversation.required_texts:
            if required_text not in text:
                raise ValueError(
                    f"{conversation.name}: the chat template does not render the `{role}` turn of "
                    f"`{conversation.source_field}`. Give the rendered conversation as `text`, or pass `tokenizer=`."
                )
        return replace(conversation, messages=messages)

    def adapt_content(self, message: Message) -> Message:
        """Convert `content` between a string and a list of parts, where the template would lose the given form."""
        content = message.get("content")
        if isinstance(content, str) and (self.has_processor or not self._accepts_strings) and self._accepts_parts:
            return message | {"content": [{"type": "text", "text": content}]}
        if isinstance(content, list) and all(part["type"] == "text" for part in content) and not self._accepts_parts:
            return message | {"content": "".join(part.get("text", "") for part in content)}
        return message

    def is_rendered(self, text: str) -> bool:
        """Return whether `text` already contains this template's turn delimiters."""
        return any(delimiter in text for delimiter in self._turn_delimiters)

    def is_turn_terminator(self, token_id: int, turn_ids: list[int]) -> bool:
        """Return whether `token_id`, which follows the assistant turn `turn_ids`, is the token that ends the turn.

        Some templates end the last turn with another token than the earlier ones. Others have no end token, and the
        model stops by generating the special token that opens the next turn.
        """
        if not self._has_turn_ending:
            return token_id in self.tokenizer.added_tokens_decoder
        return token_id == self._end_of_turn_id and token_id not in turn_ids

    def render_user_turn(self, is_prompt: bool = False) -> str:
        """Render one user turn whose text is `USER_SENTINEL`."""
        messages = [self.adapt_content({"role": "user", "content": USER_SENTINEL})]
        return self.render_messages(Conversation("calibration", messages), messages, is_prompt)

    @functools.cached_property
    def _end_of_turn_id(self) -> int | None:
        """The special token that follows an assistant's text in the middle of a conversation, if there is one."""
        ending = self._render_exchange(not self._accepts_strings, turn_count=3).partition(_ASSISTANT_SENTINEL)[2]
        token_ids = self.tokenizer(ending.lstrip(), add_special_tokens=False)["input_ids"]
        return token_ids[0] if token_ids and token_ids[0] in self.tokenizer.added_tokens_decoder else None

    @functools.cached_property
    def _has_turn_ending(self) -> bool:
        return bool(self._render_exchange(not self._accepts_strings).partition(_ASSISTANT_SENTINEL)[2].strip())

    @functools.cached_property
    def _turn_delimiters(self) -> list[str]:
        opening, _, prompt_ending = self.render_user_turn(is_prompt=True).partition(USER_SENTINEL)
        exchange = self._render_exchange(not self._accepts_strings).partition(USER_SENTINEL)[2]
        user_header = opening.strip().rpartition("\n")[2].removeprefix(self.tokenizer.bos_token or "")
        delimiters = (user_header.strip(), exchange[: count_common_prefix(prompt_ending, exchange)].strip())
        return [delimiter for delimiter in delimiters if len(delimiter) > 1]

    @functools.cached_property
    def _accepts_strings(self) -> bool:
        return _is_faithful(self._render_exchange(uses_parts=False))

    @functools.cached_property
    def _accepts_parts(self) -> bool:
        return _is_faithful(self._render_exchange(uses_parts=True))

    def _render_exchange(self, uses_parts: bool, turn_count: int = 2) -> str:
        """Render alternating user and assistant turns of sentinels. Return "" if the template rejects them."""
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if uses_parts else text}
            for role, text in ([("user", USER_SENTINEL), ("assistant", _ASSISTANT_SENTINEL)] * 2)[:turn_count]
        ]
        try:
            return self.render_messages(Conversation("calibration", messages), messages)
        except ValueError:
            return ""


def _is_faithful(exchange: str) -> bool:
    """Return whether both sentinels were rendered, and not as the quoted values of a serialised list."""
    return all(
        sentinel in exchange and f"{sentinel}'}}" not in exchange and f'{sentinel}"}}' not in exchange
        for sentinel in (USER_SENTINEL, _ASSISTANT_SENTINEL)
    )


def _complete_message(message: Message) -> Message:
    """Add what stricter templates require: a `content`, and tool arguments as a dict rather than as JSON."""
    message = {"content": ""} | message
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_decode_arguments(call) for call in message["tool_calls"]]
    return message


def _decode_arguments(call: Any) -> Any:
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    except (KeyError, TypeError, ValueError):
        return call
