"""Calibration accepts examples in each documented container, and no saved file contains them."""

import copy
import json
import warnings

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from datasets import Dataset, DatasetDict
from peft import PeftModel, get_peft_model
from PIL import Image
from tokenizers.processors import TemplateProcessing

from gola_peft import GOLAConfig, drift, from_lora, repartition, to_lora
from gola_peft.calibration.media import stack_batches
from gola_peft.calibration.records import MAX_SAMPLE_COUNT

from ..architectures import build_llava
from ..helpers import (
    TOKENS,
    ConvNet,
    build_chat_tokenizer,
    build_gola,
    build_llama,
    build_t5,
    build_tokenizer,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    get_state,
    train_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:The calibration examples hold")

QUESTIONS = [f"w{10 + i} w{20 + i} w{30 + i} w9" for i in range(8)]


def build_prompt(question):
    return [{"role": "system", "content": "w6"}, {"role": "user", "content": question}]


ANSWER = [{"role": "assistant", "content": "w7 w8"}]


def build_calibrated(examples, base=build_llama, **options):
    return get_peft_model(base(), from_lora(build_trained_lora(base()), calibration=examples, **options))


def list_stored_batches(model):
    (buffer,) = get_state(model).replay.buffers
    return [batch.inputs for batch in buffer.batches + buffer.held_out]


def list_stored_texts(model, is_synthetic=False):
    """Return the replay buffer's samples as sorted texts, in which an asterisk precedes each target token."""
    texts, tokenizer = [], build_tokenizer()
    for batch in list_stored_batches(model):
        if batch.is_synthetic != is_synthetic:
            continue
        token_ids = batch.inputs["input_ids"]
        token_mask = batch.inputs.get("attention_mask", torch.ones_like(token_ids)).bool()
        target_mask = torch.zeros_like(token_mask) if batch.loss_mask is None else batch.loss_mask.roll(1, 1)
        for row, row_mask, row_targets in zip(token_ids, token_mask, target_mask, strict=True):
            tokens = zip(tokenizer.convert_ids_to_tokens(row[row_mask].tolist()), row_targets[row_mask], strict=True)
            texts.append(" ".join(f"*{token}" if is_target else token for token, is_target in tokens))
    return sorted(texts)


TERMINATED_QUESTIONS = [f"{question} <eos>" for question in QUESTIONS]
IDS = build_tokenizer()(TERMINATED_QUESTIONS)["input_ids"]
TEXT_CONTAINERS = {
    "strings": lambda: ["", *QUESTIONS, " \r\n"],
    "generator": lambda: iter(QUESTIONS),
    "dataset": lambda: Dataset.from_dict({"text": QUESTIONS, "label": range(8)}),
    "stream": lambda: Dataset.from_dict({"text": QUESTIONS}).to_iterable_dataset(),
    "column": lambda: Dataset.from_dict({"text": QUESTIONS})["text"],
    "another column": lambda: Dataset.from_dict({"sentence": QUESTIONS, "label": range(8)}),
    "with ids": lambda: [{"id": "7", "review": item, "label_text": "good"} for item in QUESTIONS],
    "with an origin": lambda: [{"source": "forum", "content": item} for item in QUESTIONS],
    "words": lambda: [{"id": "7", "tokens": item.split(), "ner_tags": [0] * 4} for item in QUESTIONS],
    "slice": lambda: Dataset.from_dict({"text": QUESTIONS, "label": range(8)})[:],
    "text loader": lambda: torch.utils.data.DataLoader([{"text": text, "label": 0} for text in QUESTIONS], 3),
    "table": lambda: pd.DataFrame({"text": QUESTIONS}),
    "series": lambda: pd.Series(QUESTIONS, index=range(10, 18)),
    "array": lambda: np.array(QUESTIONS),
    "tokenised": lambda: Dataset.from_dict({"input_ids": IDS}),
    "tokenised as tensors": lambda: Dataset.from_dict({"input_ids": IDS}).with_format("torch"),
    "encoding": lambda: build_tokenizer()(TERMINATED_QUESTIONS),
    "batch": lambda: build_tokenizer()(TERMINATED_QUESTIONS, padding="max_length", max_length=30, return_tensors="pt"),
    "loader": lambda: torch.utils.data.DataLoader(Dataset.from_dict({"input_ids": IDS}).with_format("torch"), 3),
}


@pytest.mark.parametrize("form", TEXT_CONTAINERS)
def test_text_containers_give_the_same_samples(form):
    assert (
        list_stored_texts(build_calibrated(TEXT_CONTAINERS[form](), tokenizer=build_tokenizer()))
        == TERMINATED_QUESTIONS
    )


CHAT_FORMATS = {
    "lists": lambda question: build_prompt(question) + ANSWER,
    "messages": lambda question: {"messages": build_prompt(question) + ANSWER},
    "completion": lambda question: {"prompt": build_prompt(question), "completion": ANSWER},
    "preference": lambda question: {"prompt": build_prompt(question), "chosen": ANSWER, "rejected": build_prompt("w9")},
    "implicit prompt": lambda question: {"chosen": build_prompt(question) + ANSWER, "rejected": build_prompt("w9")},
    "sharegpt": lambda question: {
        "conversations": [
            {"from": role, "value": text} for role, text in (("system", "w6"), ("human", question), ("gpt", "w7 w8"))
        ]
    },
}


@pytest.mark.parametrize("form", CHAT_FORMATS)
def test_chat_formats_give_the_same_samples(form):
    examples = [CHAT_FORMATS[form](question) for question in QUESTIONS]
    model = build_calibrated(
        examples if form == "lists" else Dataset.from_list(examples), tokenizer=build_chat_tokenizer()
    )
    assert list_stored_texts(model) == [f"w3 w6 <eos> w4 {question} <eos> w5 *w7 *w8 *<eos>" for question in QUESTIONS]


@pytest.mark.parametrize("chat", [False, True])
def test_prompts_get_the_greedy_answer_of_the_lora(chat):
    tokenizer, lora = build_chat_tokenizer(), build_trained_lora(build_llama()).eval()
    model = build_calibrated(
        [{"prompt": build_prompt(item) if chat else item} for item in QUESTIONS], tokenizer=tokenizer
    )
    for row in list_stored_texts(model):
        prompt, _, answer = row.partition(" *")
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        generated_ids = lora.generate(input_ids=ids, max_new_tokens=48, do_sample=False, eos_token_id=[1, 2])[
            0, ids.shape[1] :
        ]
        assert tokenizer.convert_ids_to_tokens(generated_ids) == answer.replace("*", "").split()


def test_bare_strings_for_a_chat_model_are_kept_as_texts_and_as_user_turns():
    texts = list_stored_texts(build_calibrated(QUESTIONS, tokenizer=build_chat_tokenizer()))
    prompts = [f"w4 {question} <eos> w5" for question in QUESTIONS]
    assert [text.partition(" *")[0] for text in texts] == TERMINATED_QUESTIONS + prompts


def test_synthetic_samples_start_with_prefixes_of_replayed_texts():
    model = build_calibrated(QUESTIONS, tokenizer=build_tokenizer())
    (held_out,) = get_state(model).replay.buffers[0].held_out
    prefixes = {row[:7] for row in list_stored_texts(model, is_synthetic=True)}
    assert len(list_stored_texts(model, is_synthetic=True)) > 4 * len(QUESTIONS)
    assert prefixes == {item[:7] for item in QUESTIONS} - {
        build_tokenizer().decode(held_out.inputs.inputs["input_ids"][0, :2])
    }


@pytest.mark.parametrize(
    ("base", "tokenizer"), [(build_llama, None), (build_llama, build_chat_tokenizer), (build_t5, None)]
)
def test_self_calibration_is_deterministic_and_reduces_drift(base, tokenizer):
    lora, before = build_trained_lora(base()), torch.get_rng_state()
    config = from_lora(lora, calibration="self", tokenizer=tokenizer and tokenizer())
    model = get_peft_model(base(), config)
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5 and drift(model) < 1e-6
    rows = list_stored_texts(model, is_synthetic=True)
    assert len(set(rows)) > 100 and all(row.startswith("w4 ") and " w5 *" in row for row in rows if tokenizer)
    torch.set_rng_state(before)
    assert list_stored_texts(get_peft_model(base(), config), is_synthetic=True) == rows
    unreplayed_model = copy.deepcopy(model)
    unreplayed_model.peft_config["default"].rehearsal_weight = 0
    assert drift(train_model(model, 20)) < drift(train_model(unreplayed_model, 20))


@pytest.mark.parametrize(("template", "expected_fraction"), [("<eos> $A", 1), ("$A", 0), (None, 0.5)])
def test_self_calibration_adds_bos_as_the_tokenizer_does(template, expected_fraction):
    """Token 1 is this model's BOS. Without a tokenizer, half of the samples start with it."""
    tokenizer = template and build_tokenizer()
    if tokenizer:
        processor = tokenizers.processors.TemplateProcessing(single=template, special_tokens=[("<eos>", 1)])
        tokenizer.backend_tokenizer.post_processor = processor
    (buffer,) = get_state(build_calibrated("self", tokenizer=tokenizer)).replay.buffers
    first = torch.cat([batch.inputs.inputs["input_ids"][:, 0] for batch in buffer.batches])
    assert float((first == 1).float().mean()) == pytest.approx(expected_fraction, abs=0.06)


def test_self_calibration_varies_question_lengths():
    rows = list_stored_texts(build_calibrated("self", tokenizer=build_chat_tokenizer()), is_synthetic=True)
    lengths = sorted(len(row.partition("*")[0].split()) for row in rows)
    assert lengths[len(lengths) // 2 - 1] <= 9 + 3 and lengths[-1] == 24 + 3  # the template adds three


def test_self_calibration_needs_a_language_model():
    with pytest.raises(ValueError, match="generates text"):
        build_calibrated("self", lambda: build_llama("SequenceClassification"))


def test_decoder_inputs_are_generated_or_taken_from_completions():
    def get_decoder_inputs(examples):
        (buffer,) = get_state(build_calibrated(examples, build_t5, tokenizer=build_tokenizer())).replay.buffers
        return [batch.inputs.inputs["decoder_input_ids"] for batch in buffer.batches]

    assert get_decoder_inputs(QUESTIONS)[0].shape[1] > 2
    assert (
        get_decoder_inputs([{"prompt": item, "completion": "w7 w8 w9"} for item in QUESTIONS])[0].tolist()
        == [[0, 7, 8]] * 7
    )


@pytest.mark.parametrize("location", ["lora", "base"])
def test_the_tokenizer_comes_from_the_adapter_or_else_its_base(location, tmp_path):
    build_llama().save_pretrained(tmp_path / "base")
    build_trained_lora(build_llama()).save_pretrained(tmp_path / "lora")

    def build_model():
        config = from_lora(tmp_path / "lora", calibration=[build_prompt(item) + ANSWER for item in QUESTIONS])
        return get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)

    with pytest.raises(ValueError, match="tokenizer="):
        build_model()
    build_tokenizer().save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="no chat template"):
        build_model()
    build_chat_tokenizer().save_pretrained(tmp_path / location)
    assert len(list_stored_texts(build_model())) == len(QUESTIONS)

    build_model().save_pretrained(tmp_path / "gola")
    build_tokenizer().save_pretrained(tmp_path / "base")
    build_chat_tokenizer().save_pretrained(tmp_path / "gola")
    model = PeftModel.from_pretrained(
        type(build_llama()).from_pretrained(tmp_path / "base"), tmp_path / "gola", is_trainable=True
    )
    repartition(model, [build_prompt(item) + ANSWER for item in QUESTIONS])
    assert len(list_stored_texts(model)) == len(QUESTIONS)


def test_a_hub_adapters_tokenizer_comes_from_its_own_subfolder_and_revision(tmp_path, monkeypatch):
    """Mock the Hub with one directory for each revision."""
    for item in (build_gola(), build_chat_tokenizer()):
        item.save_pretrained(directory := tmp_path / "second" / "chat")
    load = transformers.AutoTokenizer.from_pretrained

    def resolve_repository(name, revision):
        assert name == "me/adapter"
        return tmp_path / (revision or "main")

    monkeypatch.setattr("peft.config.hf_hub_download", lambda name, file, **_: directory / file)
    monkeypatch.setattr(
        "gola_peft.calibration.processor_loading.has_file",
        lambda name, file, revision: (resolve_repository(name, revision) / file).exists(),
    )
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda name, revision=None, **options: load(resolve_repository(name, revision), **options),
    )
    config = GOLAConfig.from_pretrained("me/adapter", subfolder="chat", revision="second")
    model = PeftModel.from_pretrained(build_llama(), directory, config=config, is_trainable=True)
    repartition(model, [build_prompt(item) + ANSWER for item in QUESTIONS])
    assert len(list_stored_texts(model)) == len(QUESTIONS)


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.requires_version("transformers", "5.6", "Pillow's image processors")
def test_images_are_stored_as_pixel_values(as_dataset):
    def build_vit():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))

    images = [Image.new("L", (9 + intensity, 12), 30 * intensity) for intensity in range(8)]
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    model = build_gola(build_vit, {"target_modules": ["q_proj"]})
    repartition(
        model, Dataset.from_dict({"image": images, "label": range(8)}) if as_dataset else images, tokenizer=processor
    )
    (buffer,) = get_state(model).replay.buffers
    pixel_values = torch.cat([batch.inputs.inputs["pixel_values"] for batch in buffer.batches + buffer.held_out])
    torch.testing.assert_close(pixel_values.mean((1, 2, 3)).sort().values, torch.arange(8) * 30 / 127.5 - 1)


def test_audio_calibrates_without_changing_the_random_state():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,), "num_conv_pos_embedding_groups": 2}
    base = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **convolutions))
    model = build_gola(lambda: copy.deepcopy(base).bfloat16(), {"target_modules": ["q_proj"]})
    rows = [
        {"audio": {"array": np.sin(np.arange(400) * frequency), "sampling_rate": 16000}, "text": "a"}
        for frequency in (1, 2, 3)
    ]
    before = torch.get_rng_state()
    repartition(model, rows, tokenizer=transformers.Wav2Vec2FeatureExtractor())
    assert drift(model) < 1e-6 and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "row",
    [{"id": "7", "answers": ["w3"]}, {"question": "w3", "passage": "w4", "label": 1}, {"source": "w3", "target": "w4"}],
)
def test_record_with_ambiguous_text_fields_raises(row):
    with pytest.raises(ValueError, match="input is ambiguous"):
        build_calibrated([row] * 8, tokenizer=build_tokenizer())


def test_decoder_classifier_calibrates_without_a_padding_token():
    model = build_calibrated(
        [*QUESTIONS, "w3 w4"],
        lambda: build_llama("SequenceClassification", pad_token_id=None),
        tokenizer=build_tokenizer(),
    )
    assert list_stored_texts(model) == [*QUESTIONS, "w3 w4"] and drift(model) < 1e-6


def build_llava_processor():
    tokenizer = build_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["w63"]})
    template = (
        "{% for m in messages %}{{ 'w4' if m.role == 'user' else 'w5' }} {% for part in m.content %}"
        "{{ 'w63' if part.type == 'image' else part.text }} {% endfor %}<eos> {% endfor %}"
        "{{ 'w5 ' if add_generation_prompt }}"
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    settings = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, tokenizer, chat_template=template, image_token="w63", **settings)


def build_image_prompt(image_fields):
    return [{"role": "user", "content": [{"type": "image"} | image_fields, {"type": "text", "text": "w9"}]}]


IMAGE_FORMATS = {
    "inline": lambda image: build_image_prompt({"image": image}) + ANSWER,
    "beside": lambda image: {"images": [image], "messages": build_image_prompt({}) + ANSWER},
    "strings": lambda image: {"image": image, "messages": [{"role": "user", "content": "w9"}, *ANSWER]},
    "prompt": lambda image: {"images": [image], "prompt": build_image_prompt({})},
}


@pytest.mark.parametrize("form", IMAGE_FORMATS)
@pytest.mark.requires_version("transformers", "5.6", "Pillow's image processors")
def test_image_formats_give_the_same_samples(form):
    examples = [IMAGE_FORMATS[form](Image.new("RGB", (8, 8), (30 * intensity, 0, 200))) for intensity in range(8)]
    model = build_gola(
        build_llava, {"target_modules": ["q_proj"]}, calibration=examples, tokenizer=build_llava_processor()
    )
    start = "w4 w63 w63 w63 w63 w9 <eos> w5 *" + "w7 *w8 *<eos>" * (form != "prompt")
    assert len(rows := list_stored_texts(model)) == 8 and all(row.startswith(start) for row in rows)


@pytest.mark.parametrize("template_prefix", ["", "w3 "])
@pytest.mark.requires_version("transformers", "5.6", "Pillow's image processors")
def test_conversation_with_inline_images_has_one_bos(template_prefix):
    """Gemma 3's template writes it, and its tokenizer adds it too. LLaVA's template leaves it to the tokenizer."""
    processor = build_llava_processor()
    processor.chat_template, processor.tokenizer.bos_token = template_prefix + processor.chat_template, "w3"
    processor.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("w3 $A", special_tokens=[("w3", 3)])
    examples = [IMAGE_FORMATS["inline"](Image.new("RGB", (8, 8)))] * 2
    model = build_gola(build_llava, {"target_modules": ["q_proj"]}, calibration=examples, tokenizer=processor)
    assert [row.split()[:2] for row in list_stored_texts(model)] == [["w3", "w4"]] * 2


def test_samples_with_patches_on_the_first_axis_are_not_stacked():
    """Qwen-VL has this layout. Concatenated, the samples could only be replayed together."""
    batches = [{"input_ids": TOKENS[:1], "pixel_values": torch.zeros(patches, 3)} for patches in (4, 4, 1, 1)]
    assert [len(batch["input_ids"]) for batch in stack_batches(batches)] == [1, 1, 2]


def test_batch_with_dependent_samples_is_not_split():
    class BatchCenteredNet(ConvNet):
        def forward(self, images):
            return 100 * (result := super().forward(images)) - 100 * result.mean(0)

    model = build_gola(BatchCenteredNet, {"target_modules": ["conv"]})
    repartition(model, [{"images": torch.randn(6, 3, 8, 8)} for _ in range(2)])
    (buffer,) = get_state(model).replay.buffers
    assert [len(batch.inputs.inputs["images"]) for batch in buffer.batches + buffer.held_out] == [6, 6]


def test_large_dataset_and_infinite_stream_are_sampled():
    def yield_batches_forever():
        while True:
            yield {"input_ids": TOKENS}

    for examples in (yield_batches_forever(), Dataset.from_dict({"input_ids": IDS * 2000})):
        assert len(list_stored_texts(build_calibrated(examples, rehearsal_weight=0))) == MAX_SAMPLE_COUNT


@pytest.mark.requires_version("peft", "0.22", "reading a nameless base unreplayed_model a warning")
def test_only_few_examples_give_a_warning():
    with pytest.warns(UserWarning, match="hold 40 tokens"):
        build_calibrated(QUESTIONS, tokenizer=build_tokenizer())
    with warnings.catch_warnings(action="error"):
        build_calibrated([{"input_ids": TOKENS}])


def test_dataset_with_splits_raises():
    with pytest.raises(ValueError, match="Choose one"):
        build_calibrated(DatasetDict(train=Dataset.from_dict({"text": QUESTIONS})))


def test_saved_files_are_small_and_contain_no_example(tmp_path):
    def build_base():
        return build_llama(hidden_size=256, intermediate_size=512)

    private_text, lora = (
        "w41 w42 w43 w44 w45 w46 w47 w48",
        build_trained_lora(build_base(), r=16, target_modules="all-linear"),
    )
    lora.save_pretrained(tmp_path / "lora")
    config = from_lora(lora, calibration=[private_text] * 16, tokenizer=build_tokenizer())
    model = train_model(get_peft_model(build_base(), config))
    model.save_pretrained(tmp_path / "gola")
    to_lora(model, tmp_path / "export")
    assert torch.equal(
        compute_outputs(PeftModel.from_pretrained(build_base(), tmp_path / "gola")), compute_outputs(model)
    )
    sizes = {name: sum(file.stat().st_size for file in (tmp_path / name).iterdir()) for name in ("lora", "gola")}
    assert sizes["lora"] < sizes["gola"] <= 1.2 * sizes["lora"]

    torch.save(model.state_dict(), tmp_path / "state.pt")
    torch.save(model.merge_and_unload(), tmp_path / "merged.pt")
    forms = [private_text.encode(), *(np.arange(41, 49, dtype=dtype).tobytes() for dtype in ("int64", "int32"))]
    for file in (path for path in tmp_path.rglob("*") if path.is_file()):
        assert not any(form in file.read_bytes() for form in forms), file
    assert b"gola_peft" not in (tmp_path / "merged.pt").read_bytes()
    assert "w41" not in repr(config) + json.dumps(config.to_dict(), default=list)
