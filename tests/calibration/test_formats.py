"""Each dataset format gives the tokens and targets that training would, or an error that names the field."""

import base64
import io
import json

import pandas as pd
import pytest
import transformers
from datasets import Dataset
from PIL import Image

from gola_peft.tools import read_calibration

from .samples import (
    build_byte_llama,
    build_byte_llava,
    build_byte_processor,
    build_byte_tokenizer,
    build_messages,
    format_sample,
    list_samples,
    read_batches,
    read_template,
    read_texts,
)

TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson if tools }}{{ mode }}{% for document in documents or [] %}{{ document.text }}"
    "{% endfor %}{% for message in messages %}<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<eos>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
CHAT = build_messages("user", "Q", "assistant", "A")
RENDERED_CHAT = "<user>Q<eos><assistant>«A<eos>»"
FUNCTION_CALL = {"name": "f", "arguments": {"x": 1}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL_MESSAGE = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION_CALL}]}
RENDERED_CALL = f"<user>Q<eos><assistant>«{json.dumps(FUNCTION_CALL)}<eos>»"
requires_image_processors = pytest.mark.requires_version("transformers", "5.6", "Pillow's image processors")


def build_sharegpt(*turns):
    return [{"from": message["role"], "value": message["content"]} for message in build_messages(*turns)]


SHAREGPT_TOOL_CHAT = build_sharegpt(
    "human", "Q", "function_call", json.dumps(FUNCTION_CALL), "observation", "R", "gpt", "A"
)
RECORDS = {
    "tools": ({"messages": CHAT, "tools": TOOLS}, json.dumps(TOOLS) + RENDERED_CHAT),
    "tools as JSON": ({"messages": CHAT, "tools": json.dumps(TOOLS)}, json.dumps(TOOLS) + RENDERED_CHAT),
    "empty columns": ({"messages": CHAT, "tools": "", "system": None, "images": []}, RENDERED_CHAT),
    "template kwargs": ({"messages": CHAT, "chat_template_kwargs": {"mode": "M"}}, "M" + RENDERED_CHAT),
    "documents": ({"messages": CHAT, "documents": [{"text": "D"}]}, "D" + RENDERED_CHAT),
    "system": ({"messages": CHAT, "system": "S"}, "<system>S<eos>" + RENDERED_CHAT),
    "response": ({"prompt": CHAT[:1], "response": "A"}, RENDERED_CHAT),
    "prompt string with messages": ({"prompt": "Q", "chosen": CHAT[1:]}, RENDERED_CHAT),
    "text parts": (build_messages("user", [{"type": "text", "text": "Q"}], "assistant", "A"), RENDERED_CHAT),
    "no content": ([CHAT[0], CALL_MESSAGE], RENDERED_CALL),
    "final tool turn": ([CHAT[0], CALL_MESSAGE, {"role": "tool", "content": "R"}], RENDERED_CALL + "<tool>R<eos>"),
    "two exchanges": (CHAT * 2, RENDERED_CHAT * 2),
    "sharegpt tools": (
        {"conversations": SHAREGPT_TOOL_CHAT, "tools": '[{"name": "f"}]'},
        f"{json.dumps(TOOLS)}{RENDERED_CALL}<tool>R<eos><assistant>«A<eos>»",
    ),
    "alpaca": ({"instruction": "Q", "input": "", "output": "A"}, RENDERED_CHAT),
    "alpaca with context": (
        {"instruction": "I", "input": "X", "output": "O", "system": "S", "history": [["Q", "A"]]},
        f"<system>S<eos>{RENDERED_CHAT}<user>I\nX<eos><assistant>«O<eos>»",
    ),
    "text column": ({"text": "plain"}, "«plain<eos>»"),
    "prompt and response strings": ({"prompt": "Q", "response": "A"}, "Q«A<eos>»"),
    "rendered": (f"<bos><user>{'Q' * 400}<eos><assistant>A<eos>", f"«<user>{'Q' * 400}<eos><assistant>A<eos>»"),
}


@pytest.mark.parametrize("form", RECORDS)
def test_record_gives_expected_tokens_and_targets(form):
    record, expected = RECORDS[form]
    assert read_texts([record], build_byte_tokenizer(TEMPLATE)) == ["<bos>" + expected]


def test_final_user_turn_is_answered_and_earlier_answers_stay_targets():
    (text,) = read_texts([[*CHAT, CHAT[0]]], build_byte_tokenizer(TEMPLATE))
    assert text.startswith(f"<bos>{RENDERED_CHAT}<user>Q<eos><assistant>«") and text.endswith("»")


def test_repeated_turns_are_located_when_the_template_renders_the_last_differently():
    (text,) = read_texts([CHAT * 2], build_byte_tokenizer(read_template("qwen3")))
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert text == f"{prompt}«A<|im_end|>\n»{prompt}«<think>\n\n</think>\n\nA<|im_end|>\n»"


@pytest.mark.parametrize(
    ("record", "template_name", "field"),
    [
        ({"instruction": "Q", "output": "A"}, None, "`instruction`.*no chat template"),
        ({"instruction": "Q", "context": "C", "response": "A"}, "qwen3", "`context`"),
        ({"prompt": "Q", "completion": "A", "system": "S"}, "qwen3", "`system`"),
        ({"messages": build_messages("system", "S") + CHAT, "system": "other"}, "qwen3", "`system`"),
        ({"prompt": "Q", "response": "A", "text": "Human: Q Bot: A"}, None, "`prompt` and `text`"),
        ({"text": "premise", "text_pair": "hypothesis"}, None, "`text_pair`"),
        ({"messages": "Q"}, "qwen3", "`messages`"),
        ({"messages": [{"role": "user", "text": None}]}, "qwen3", r"`messages`\[0\] has no `content`"),
        ({"messages": CHAT, "videos": ["a.mp4"]}, "qwen3", "`videos`"),
        ({"messages": CHAT, "images": ["a.png"]}, "qwen3", "`images`"),
        (build_messages("user", [{"type": "audio", "path": "a.wav"}]), "qwen3", "'audio'"),
        (build_messages("narrator", "Once") + CHAT, "qwen3", "`narrator`"),
        ({"conversations": SHAREGPT_TOOL_CHAT}, "phi3", "`function_call`"),
        (build_messages("system", "S") + CHAT, "gemma", "`messages`.*System role"),
    ],
)
def test_unusable_field_raises_with_its_name(record, template_name, field):
    with pytest.raises(ValueError, match=rf"calibration\[1\].*{field}"):
        read_texts([{"text": "valid"}, record], build_byte_tokenizer(template_name and read_template(template_name)))


def write_file(rows, path):
    getattr(pd.DataFrame(rows), f"to_{path.suffix[1:]}")(path)
    return path


CONTAINERS = {
    "data frame": lambda rows, _: pd.DataFrame(rows),
    "parquet frame": lambda rows, directory: pd.read_parquet(write_file(rows, directory / "a.parquet")),
    "parquet file": lambda rows, directory: read_calibration(write_file(rows, directory / "a.parquet")),
    "csv frame": lambda rows, directory: pd.read_csv(write_file(rows, directory / "a.csv")),
    "csv file": lambda rows, directory: read_calibration(write_file(rows, directory / "a.csv")),
    "slice": lambda rows, _: Dataset.from_list(rows)[:],
    "slices": lambda rows, _: list(Dataset.from_list(rows).iter(2)),
    "arrow table": lambda rows, _: Dataset.from_list(rows).data.table,
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_container_gives_the_same_samples_as_a_list(container, tmp_path):
    other_call = {"type": "function", "function": {"name": "g", "arguments": {"y": "z"}}}
    rows = [
        {"messages": [CHAT[0], CALL_MESSAGE], "tools": TOOLS},
        {"messages": [CHAT[0], {"role": "assistant", "tool_calls": [other_call]}], "tools": None},
        {"messages": CHAT, "tools": None},
    ]
    tokenizer = build_byte_tokenizer(TEMPLATE)
    assert read_texts(CONTAINERS[container](rows, tmp_path), tokenizer) == read_texts(rows, tokenizer)


@pytest.mark.parametrize("mask_field", ["completion_mask", "assistant_masks"])
def test_mask_column_of_token_ids_selects_the_targets(mask_field):
    batches = read_batches(build_byte_llama(), [{"input_ids": [5, 6, 7, 8], mask_field: [0, 0, 1, 0]}])
    assert list_samples(batches) == [([5, 6, 7, 8], [False, False, True, False])]


@pytest.mark.parametrize("boundaries", [{"seq_lengths": [2, 3]}, {"position_ids": [0, 1, 0, 1, 2]}])
def test_packed_sequences_are_separated(boundaries):
    samples = list_samples(read_batches(build_byte_llama(), [{"input_ids": [5, 6, 7, 8, 9]} | boundaries]))
    assert sorted(token_ids for token_ids, _ in samples) == [[5, 6], [7, 8, 9]]


@requires_image_processors
@pytest.mark.parametrize("has_processor", [True, False])
def test_string_content_reaches_a_template_that_reads_only_parts(has_processor):
    processor = build_byte_processor(read_template("smolvlm"))
    (text,) = read_texts([{"messages": CHAT, "images": []}], processor if has_processor else processor.tokenizer)
    assert text == "<|im_start|>User: Q<end_of_utterance>\nAssistant:« A<end_of_utterance>\n»"


@requires_image_processors
@pytest.mark.parametrize("form", ["marker", "foreign marker", "image_url", "base64", "path", "bytes"])
def test_image_reference_gives_one_image(form, tmp_path):
    Image.new("RGB", (8, 8), "red").save(buffer := io.BytesIO(), "png")
    (path := tmp_path / "red.png").write_bytes(buffer.getvalue())
    encoded = base64.b64encode(buffer.getvalue()).decode()
    parts = {
        "image_url": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}},
        "base64": {"type": "image", "base64": encoded},
        "path": {"type": "image", "path": str(path)},
    }
    content = [parts[form], {"type": "text", "text": "Q"}] if form in parts else "<image>Q"
    images = [] if form in parts else [{"bytes": buffer.getvalue(), "path": None} if form == "bytes" else path]
    image_token = "<img>" if form == "foreign marker" else "<image>"
    processor = build_byte_processor(read_template("idefics3").replace("<image>", image_token))
    processor.image_token, processor.image_token_id = image_token, processor.tokenizer.vocab[image_token]
    record = {"messages": build_messages("user", content, "assistant", "A"), "images": images}
    (batch,) = read_batches(build_byte_llava(), [record], processor)
    text = format_sample(processor.tokenizer, *list_samples([batch])[0])
    assert text.endswith(f"{image_token * 4}Q<end_of_utterance>\nAssistant:« A<end_of_utterance>\n»")
    assert text.count(image_token) == 4 and len(batch.inputs["pixel_values"]) == 1


@requires_image_processors
def test_prompt_string_beside_an_image_reaches_the_model():
    record = {"prompt": "<image>Q", "completion": "A", "image": Image.new("RGB", (8, 8))}
    assert read_texts([record], build_byte_processor(None), build_byte_llava()) == ["<image>" * 4 + "Q«A»"]


@requires_image_processors
def test_more_placeholders_than_images_raise():
    record = {"messages": build_messages("user", "<image><image>"), "image": Image.new("RGB", (8, 8))}
    with pytest.raises(ValueError, match="1 `images`, and 2 image placeholders"):
        read_batches(build_byte_llava(), [record], build_byte_processor(read_template("idefics3")))


@pytest.mark.parametrize("template_location", ["adapter", "base"])
def test_template_and_tokenizer_may_come_from_different_directories(template_location, tmp_path):
    build_byte_llama().save_pretrained(tmp_path / "base")
    (adapter := tmp_path / "adapter").mkdir()
    if template_location == "adapter":
        build_byte_tokenizer("unused").save_pretrained(tmp_path / "base")
        (adapter / "chat_template.jinja").write_text(TEMPLATE)
    else:
        build_byte_tokenizer(TEMPLATE).save_pretrained(tmp_path / "base")
        build_byte_tokenizer().save_pretrained(adapter)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    (sample,) = list_samples(read_batches(model, [CHAT], source=adapter))
    assert format_sample(build_byte_tokenizer(), *sample) == "<bos>" + RENDERED_CHAT


@requires_image_processors
@pytest.mark.parametrize("has_image", [False, True])
def test_vision_language_adapter_needs_only_a_tokenizer(has_image, tmp_path):
    processor = build_byte_processor(read_template("idefics3"))
    build_byte_llava().save_pretrained(tmp_path / "base")
    if has_image:
        processor.save_pretrained(tmp_path / "base")
    processor.tokenizer.save_pretrained(tmp_path / "adapter")
    model = transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path / "base")
    records = [{"messages": CHAT, "images": [Image.new("RGB", (8, 8))] if has_image else []}]
    expected = list_samples(read_batches(model, records, processor))
    assert list_samples(read_batches(model, records, source=tmp_path / "adapter")) == expected
