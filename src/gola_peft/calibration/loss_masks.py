"""Find the tokens of a rendered conversation that belong to assistant turns."""

import re
from difflib import SequenceMatcher

from .chat_template import ChatTemplate
from .formats import Conversation, Message
from .token_samples import count_common_prefix

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_ANCHOR = re.compile(r"GOLAxANCHOR(\d+)x")


def compute_loss_mask(template: ChatTemplate, conversation: Conversation, token_ids: list[int]) -> list[bool]:
    """Return whether each token is a target: part of an assistant turn, and not of the record's `prompt`.

    Args:
        token_ids: The model's input for `conversation`. It may have more tokens than the rendered text, such as a
            BOS token or the patches of an image.
    """
    messages, prompt_length = conversation.messages, conversation.prompt_length
    if all(message["role"] != "assistant" for message in messages[prompt_length:]):
        return [False] * len(token_ids)
    text = template.render_messages(conversation, messages, conversation.needs_answer)
    text_ids = _encode_text(template, text)
    if prompt_length is not None and all(message["role"] == "assistant" for message in messages[prompt_length:]):
        mask = [True] * len(text_ids)
    else:
        mask = _read_generation_tags(template, conversation) or _infer_assistant_mask(template, conversation, text)
    if prompt_length is not None:
        prompt = template.render_messages(conversation, messages[:prompt_length], is_prompt=True)
        prompt_token_count = count_common_prefix(_encode_text(template, prompt), text_ids)
        mask[:prompt_token_count] = [False] * prompt_token_count
    return mask if text_ids == token_ids else _transfer_mask(conversation, mask, text_ids, token_ids)


def _encode_text(template: ChatTemplate, text: str) -> list[int]:
    return template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _read_generation_tags(template: ChatTemplate, conversation: Conversation) -> list[bool] | None:
    """Return the mask that the template's own `{% generation %}` tags give, or None if it has none."""
    source = template.get_source(conversation)
    if not _GENERATION_TAG.search(source) or not template.tokenizer.is_fast:
        return None
    arguments = conversation.template_kwargs | {
        "chat_template": source,
        "add_generation_prompt": conversation.needs_answer,
        "tokenize": True,
        "return_dict": True,
        "return_assistant_tokens_mask": True,
    }
    mask = template.tokenizer.apply_chat_template(conversation.messages, **arguments)["assistant_masks"]
    return list(map(bool, mask)) if any(mask) else None


def _infer_assistant_mask(template: ChatTemplate, conversation: Conversation, text: str) -> list[bool]:
    """Locate each assistant turn in `text`, by rendering the conversation up to the turn's start and up to its end.

    Many templates render a turn differently once others follow it, so those renderings need not be prefixes of
    `text`. They are compared from an anchor in the preceding message instead, up to one in the following message.
    """
    messages = [_insert_anchor(message, index) for index, message in enumerate(conversation.messages)]
    anchored_text, anchors = _remove_anchors(
        template.render_messages(conversation, messages, conversation.needs_answer)
    )
    if anchored_text != text:  # the template interprets the text that holds an anchor
        messages, anchors = conversation.messages, {}
    text_ids = _encode_text(template, text)

    def find_token_index(offset: int) -> int:
        return count_common_prefix(_encode_text(template, text[:offset]), text_ids)

    def render_prefix(message_count: int, turn_index: int, is_prompt: bool) -> str:
        """Render the first messages, with `text`'s own characters up to the last anchor before the turn."""
        prefix, prefix_anchors = _remove_anchors(
            template.render_messages(conversation, messages[:message_count], is_prompt)
        )
        shared = [index for index in anchors.keys() & prefix_anchors.keys() if index < turn_index]
        return text[: anchors[max(shared)]] + prefix[prefix_anchors[max(shared)] :] if shared else prefix

    mask = [False] * len(text_ids)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        try:
            prompt = render_prefix(index, index, is_prompt=True)
            turn = text if index == len(messages) - 1 else render_prefix(index + 1, index, is_prompt=False)
        except ValueError:  # no template renders an empty conversation, and some require a user turn
            content = _get_first_text(message).strip()
            offset = text.find(content)
            prompt, turn = text[: max(offset, 0)], text[: offset + len(content)] if offset >= 0 else ""
        start = count_common_prefix(_encode_text(template, prompt), text_ids)
        if text.startswith(turn):
            end = find_token_index(len(turn))
        else:
            limit = find_token_index(min((anchors[key] for key in anchors if key > index), default=len(text)))
            end = start + _measure_shared_span(_encode_text(template, turn)[start:], text_ids[start:limit])
        if end < len(text_ids) and template.is_turn_terminator(text_ids[end], text_ids[start:end]):
            end += 1
        mask[start:end] = [True] * len(mask[start:end])
    return mask


def _measure_shared_span(turn_ids: list[int], region_ids: list[int]) -> int:
    """Return the number of tokens of `region_ids` up to the end of its last run in common with `turn_ids`."""
    blocks = SequenceMatcher(None, turn_ids, region_ids, autojunk=False).get_matching_blocks()
    min_size = 2 if any(block.size > 1 for block in blocks) else 1  # a single token may match by chance
    return max((block.b + block.size for block in blocks if block.size >= min_size), default=0)


def _get_first_text(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return next((part["text"] for part in content if "text" in part), "")
    return content if isinstance(content, str) else ""


def _insert_anchor(message: Message, index: int) -> Message:
    """Insert an anchor after the first word of a message that is not the assistant's."""
    text = _get_first_text(message)
    if message["role"] == "assistant" or not text.strip():
        return message
    anchored_text = re.sub(r"\S+", rf"\g<0>GOLAxANCHOR{index}x", text, count=1)
    if isinstance(message["content"], str):
        return message | {"content": anchored_text}
    parts = list(message["content"])
    part_index = next(part_index for part_index, part in enumerate(parts) if "text" in part)
    parts[part_index] = parts[part_index] | {"text": anchored_text}
    return message | {"content": parts}


def _remove_anchors(text: str) -> tuple[str, dict[int, int]]:
    """Return `text` without anchors, and each anchor's offset in that result, by the index of its message."""
    offsets, removed_length = {}, 0
    for match in _ANCHOR.finditer(text):
        offsets[int(match[1])] = match.start() - removed_length
        removed_length += len(match[0])
    return _ANCHOR.sub("", text), offsets


def _transfer_mask(
    conversation: Conversation, mask: list[bool], text_ids: list[int], token_ids: list[int]
) -> list[bool]:
    """Convert a mask over `text_ids` to one over `token_ids`, in which a processor has inserted tokens."""
    result, shift = [False] * len(token_ids), len(token_ids) - len(text_ids)
    # From the last span to the first, the number of tokens inserted before the span can only decrease.
    for span in reversed(list(re.finditer(b"\x01+", bytes(mask)))):
        start, end = span.span()
        context_start = max(0, start - 2)  # the header tells a turn from a user's repetition of its text
        while shift >= 0 and token_ids[context_start + shift : end + shift] != text_ids[context_start:end]:
            shift -= 1
        if shift < 0:
            raise ValueError(
                f"{conversation.name}: the processor changes an assistant turn of `{conversation.source_field}`, such "
                "as one with an image. Pass batches with `input_ids` and `labels` instead."
            )
        result[start + shift : end + shift] = [True] * (end - start)
    return result
