"""Calibration gives the tokens and the loss mask of TRL's SFTTrainer, for the chat templates that TRL ships."""

import copy
import json
import random
import re
import warnings
from types import SimpleNamespace

import pytest
from datasets import Dataset, IterableDataset
from jinja2 import TemplateError
from PIL import Image
from trl import SFTConfig, SFTTrainer

from .samples import (
    TEMPLATE_DIRECTORY,
    build_byte_llama,
    build_byte_llava,
    build_byte_processor,
    build_byte_tokenizer,
    build_messages,
    format_sample,
    list_samples,
    read_batches,
    read_template,
)

ALL_TEMPLATES = sorted(path.name[:-6] for path in TEMPLATE_DIRECTORY.iterdir() if path.name.endswith(".jinja"))
PARTS_TEMPLATES = ("idefics", "llava", "smolvlm")  # these accept only lists of parts, which TRL gives a processor
TEXT_TEMPLATES = [name for name in ALL_TEMPLATES if not name.startswith(PARTS_TEMPLATES)]
# Each of these renders earlier turns, tool calls or the end of a turn in its own way. A seeded sample adds others.
REQUIRED_TEMPLATES = [
    *("qwen2_5", "qwen3", "qwen3_training", "llama3_1", "gemma3", "gemma4", "gptoss", "glm4moe", "deepseekv3"),
    *("mistral_nemo", "phi4", "olmo3_instruct", "cohere2"),
]
TEMPLATES = sorted({*REQUIRED_TEMPLATES, *random.Random(0).sample(TEXT_TEMPLATES, 16)})
# For `assistant_only_loss`, TRL substitutes an edited template. These edits move a delimiter, such as `<think>` or
# the role's header, across the boundary that the original's generation prompt or generation tags define.
MOVED_DELIMITER_TEMPLATES = (
    *("deepseekv4", "diffusion_gemma", "gemma4_v", "laguna", "lfm2_2_5_v3", "lfm3", "llama3_1_v2", "muse_spark"),
    *("nemotron", "olmo3_think", "phi3", "qwen3_6_v2", "qwen3_8_v2", "smollm3"),
)
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"type": "function", "function": {"name": "get_tide", "description": "Tides.", "parameters": PARAMETERS}}]
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, RuntimeError)


def build_records(seed):
    """Build one record of each format. Each text starts with its role's initial and a digit, as in "U7 tide"."""
    rng = random.Random(seed)

    def draw_text(initial):
        words = rng.choices(["tide", "at", "noon,", "42", "is\nhigh", '"low"'], k=rng.randint(1, 4))
        return f"{initial}{rng.randrange(10**4):04} {' '.join(words)}"

    def draw_messages(*roles):
        return [{"role": role, "content": draw_text(role[0].upper())} for role in roles]

    def draw_tool_turns():
        function = {"name": "get_tide", "arguments": {"port": f"A{rng.randrange(10**4):04}"}}
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call12345", "type": "function", "function": function}],
        }
        return [call, draw_messages("tool")[0] | {"name": "get_tide", "tool_call_id": "call12345"}]

    reasoning = draw_messages("user", "assistant", "user", "assistant")
    for message in reasoning[1::2]:
        message["reasoning_content"] = draw_text("R")
    return {
        "single turn": {"messages": draw_messages("user", "assistant")},
        "multi-turn": {"messages": draw_messages("system", *["user", "assistant"] * 3)},
        "reasoning": {"messages": reasoning},
        "template kwargs": {
            "messages": draw_messages("user", "assistant"),
            "chat_template_kwargs": {"enable_thinking": False},
        },
        "tools": {"messages": draw_messages("user") + draw_tool_turns() + draw_messages("assistant"), "tools": TOOLS},
        "final tool turn": {"messages": draw_messages("user") + draw_tool_turns(), "tools": json.dumps(TOOLS)},
        "from and value": {
            "conversations": [
                {"from": turn["role"], "value": turn["content"]} for turn in draw_messages("user", "assistant")
            ]
        },
        "prompt messages": {
            "prompt": draw_messages("user", "assistant", "user"),
            "completion": draw_messages("assistant"),
        },
        "prompt string": {"prompt": draw_text("U"), "completion": draw_text(" A")},
        "text": {"text": draw_text("A")},
    }


def build_trainer(model, processor, output_directory, train_dataset, eval_datasets=None, **settings):
    arguments = SFTConfig(
        str(output_directory), use_cpu=True, bf16=False, report_to=[], max_length=2048, max_steps=1, **settings
    )
    return SFTTrainer(
        model, arguments, train_dataset=train_dataset, eval_dataset=eval_datasets, processing_class=processor
    )


def convert_to_sample(token_ids, labels):
    return token_ids, [False, *(label != -100 for label in labels[1:])]


def prepare_with_trl(model, tokenizer, output_directory, records, **settings):
    """Return TRL's sample for each record that it accepts."""

    def yield_record(record):
        yield copy.deepcopy(record)

    streams = {
        name: IterableDataset.from_generator(yield_record, gen_kwargs={"record": record})
        for name, record in records.items()
    }
    try:
        trainer = build_trainer(model, tokenizer, output_directory, next(iter(streams.values())), streams, **settings)
        return {
            name: convert_to_sample(row["input_ids"], row["labels"])
            for name, stream in trainer.eval_dataset.items()
            for row in stream
        }
    except TEMPLATE_ERRORS:
        samples = {}
        if len(records) > 1:
            for name, record in records.items():
                samples |= prepare_with_trl(model, tokenizer, output_directory, {name: record}, **settings)
        return samples


def strip_span_whitespace(text):
    """Move the whitespace at either end of each run of targets out of it. TRL's edited templates differ in it."""
    return re.sub(r"«(\s*)(.*?)(\s*)»", r"\1«\2»\3", text, flags=re.S)


@pytest.fixture(scope="module")
def comparisons(tmp_path_factory):
    """Return a namespace for each template and record, with our sample or error, and TRL's samples."""
    model, output_directory, results = build_byte_llama(), tmp_path_factory.mktemp("trl"), []
    for template_name in TEMPLATES:
        tokenizer, records = build_byte_tokenizer(read_template(template_name)), build_records(template_name)
        default_samples = prepare_with_trl(model, tokenizer, output_directory, records, completion_only_loss=True)
        chats = {name: records[name] for name in default_samples if {"messages", "conversations"} & {*records[name]}}
        masked_samples = chats and prepare_with_trl(model, tokenizer, output_directory, chats, assistant_only_loss=True)
        for name, record in records.items():
            result = SimpleNamespace(label=(template_name, name), tokenizer=tokenizer, is_chat=name in chats)
            result.expected, result.masked = default_samples.get(name), masked_samples.get(name)
            try:
                with warnings.catch_warnings(action="ignore"):
                    (result.actual,), result.error = list_samples(read_batches(model, [record], tokenizer)), None
            except ValueError as error:
                result.actual, result.error = None, str(error)
            results.append(result)
    return results


@pytest.fixture(scope="module")
def accepted(comparisons):
    """The comparisons that both sides have a sample for."""
    return [result for result in comparisons if result.actual and result.expected]


def test_tokens_equal_trl(accepted):
    assert len(accepted) > 8 * len(TEMPLATES)
    for result in accepted:
        assert result.actual[0] == result.expected[0], result.label


def test_loss_mask_of_texts_and_completions_equals_trl(accepted):
    results = [result for result in accepted if not result.is_chat]
    assert len(results) >= 2 * len(TEMPLATES)
    for result in results:
        assert result.actual == result.expected, result.label


def test_loss_mask_of_conversations_equals_trl_assistant_only_loss(accepted):
    results = [result for result in accepted if result.masked and result.masked[0] == result.actual[0]]
    results = [result for result in results if not result.label[0].startswith(MOVED_DELIMITER_TEMPLATES)]
    assert len(results) > 3 * len(TEMPLATES)
    for result in results:
        actual, expected = (format_sample(result.tokenizer, *sample) for sample in (result.actual, result.masked))
        assert strip_span_whitespace(actual) == strip_span_whitespace(expected), result.label
    assert sum(result.actual == result.masked for result in results) > 0.9 * len(results)


def test_every_assistant_text_is_a_target_and_no_other_text_is(accepted):
    for result in filter(lambda result: result.is_chat, accepted):
        segments = re.split("[«»]", format_sample(result.tokenizer, *result.actual))
        context, targets = " ".join(segments[::2]), " ".join(segments[1::2])
        assert not re.search(r"[AR]\d{4}", context) and not re.search(r"[SUT]\d{4}", targets), result.label


def test_errors_name_the_field_and_are_rare_where_trl_accepts(comparisons, accepted):
    rejected = [result for result in comparisons if result.error]
    for result in rejected:
        assert re.match(r"calibration\[0\].*(`(messages|conversations|prompt)`|above the limit)", result.error)
    # With one token for each byte, some tool preambles fill the limit. TRL then truncates the whole answer.
    lengths = [len(result.expected[0]) for result in rejected if result.expected]
    assert set(lengths) <= {2048} and len(lengths) <= 0.02 * len(accepted)


@pytest.mark.requires_version("transformers", "5.6", "Pillow's image processors")
@pytest.mark.parametrize("template_name", ["llava_next", "idefics3", "smolvlm"])
@pytest.mark.parametrize("form", ["messages", "completion", "empty images", "no image column"])
def test_vision_language_sample_equals_trl(template_name, form, tmp_path):
    model, processor = build_byte_llava(), build_byte_processor(read_template(template_name))
    images = [Image.new("RGB", (8, 8), color) for color in ("red", "blue")]
    messages = build_messages("user", "U1", "assistant", "A1", "user", "U2", "assistant", "A2")
    record = {
        "messages": {"messages": messages, "images": images},
        "completion": {"prompt": messages[:3], "completion": messages[3:], "images": images},
        "empty images": {"messages": messages, "images": []},
        "no image column": {"messages": messages},
    }[form]
    dataset = Dataset.from_list([record])
    trainer = build_trainer(model, processor, tmp_path, dataset, assistant_only_loss=form != "completion")
    batch = trainer.data_collator([trainer.train_dataset[0]])
    expected = convert_to_sample(batch["input_ids"][0].tolist(), batch["labels"][0].tolist())
    (actual,) = list_samples(read_batches(model, dataset, processor))
    actual_text, expected_text = (format_sample(processor.tokenizer, *sample) for sample in (actual, expected))
    assert strip_span_whitespace(actual_text) == strip_span_whitespace(expected_text)
