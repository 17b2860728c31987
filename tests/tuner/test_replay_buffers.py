"""Calibrations across processes: replay buffer files, missing calibrations, growing heads and the retention report."""

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from gola_peft import (
    GOLAConfig,
    drift,
    drop_calibration,
    evaluate_retention,
    from_lora,
    repartition,
    save_replay_buffer,
)
from gola_peft.calibration.identity import compute_calibration_id
from gola_peft.distillation import storage
from gola_peft.distillation.inputs import InputBatch

from ..helpers import (
    IMAGES,
    TOKENS,
    ConvNet,
    build_chat_tokenizer,
    build_llama,
    build_t5,
    build_tokenizer,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    flatten_ranks,
    get_state,
    get_trainable_parameters,
    snapshot_state,
    train_model,
)
from ..training.calibrated import OLD_TOKENS, build_calibrated, compute_loss, sample_noise, set_rehearsal_weight

FIRST_EXAMPLES, SECOND_EXAMPLES = [{"input_ids": OLD_TOKENS}], [{"input_ids": OLD_TOKENS + 30}]
TEXTS = [" ".join(f"w{token}" for token in token_ids) for token_ids in OLD_TOKENS.tolist()]


def save_update(model, directory):
    model.save_pretrained(directory / "adapter")
    save_replay_buffer(model, directory / "replay.safetensors")
    return directory / "adapter", directory / "replay.safetensors"


@pytest.fixture
def first_update(tmp_path):
    """The adapter's directory and the replay buffer's path, after training with FIRST_EXAMPLES."""
    return save_update(train_model(build_calibrated(examples=FIRST_EXAMPLES)), tmp_path)


@pytest.mark.parametrize(
    ("build_base", "lora_settings", "examples"),
    [
        (build_llama, {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}, FIRST_EXAMPLES),
        (lambda: build_llama("SequenceClassification", num_labels=3), {"task_type": "SEQ_CLS"}, FIRST_EXAMPLES),
        (build_t5, {"r": 8}, [{"input_ids": OLD_TOKENS, "decoder_input_ids": OLD_TOKENS.flip(1)}]),
        (
            ConvNet,
            {"target_modules": ["conv", "fc"], "modules_to_save": ["norm"]},
            [{"images": IMAGES.repeat(4, 1, 1, 1)}],
        ),
    ],
)
def test_restored_buffer_keeps_original_teacher(build_base, lora_settings, examples, tmp_path):
    model = train_model(build_calibrated(build_base, lora_settings, examples))
    adapter, replay_buffer = save_update(model, tmp_path)
    restored_model = get_peft_model(build_base(), from_lora(adapter, replay_buffer=replay_buffer))
    assert compute_relative_error(compute_outputs(restored_model), compute_outputs(model)) < 1e-5
    assert drift(restored_model) == pytest.approx(drift(model), rel=1e-2) and drift(model) > 1e-5
    assert drift(train_model(restored_model)) != drift(model)


def test_new_calibration_follows_restored_ones_and_drift_is_their_maximum(first_update, tmp_path):
    adapter, replay_buffer = first_update
    model = get_peft_model(build_llama(), from_lora(adapter, calibration=SECOND_EXAMPLES, replay_buffer=replay_buffer))
    first_result, second_result = evaluate_retention(model).calibrations
    assert drift(model) == first_result.drift > 1e-5 > 10 * second_result.drift

    adapter, replay_buffer = save_update(train_model(model), tmp_path / "second")
    reloaded_model = PeftModel.from_pretrained(build_llama(), adapter, is_trainable=True)
    for _ in range(2):  # restoring twice adds nothing
        repartition(reloaded_model, replay_buffer=replay_buffer)
    expected, actual = (
        [result.drift for result in evaluate_retention(evaluated_model).calibrations]
        for evaluated_model in (model, reloaded_model)
    )
    assert actual == pytest.approx(expected, rel=1e-2)


def load_with_transformers(adapter):
    model = build_llama()
    model.load_adapter(str(adapter), is_trainable=True)
    return model


@pytest.mark.parametrize(
    "load_model",
    [
        lambda adapter: PeftModel.from_pretrained(build_llama(), adapter, is_trainable=True),
        lambda adapter: get_peft_model(build_llama(), from_lora(adapter)),
        lambda adapter: get_peft_model(build_llama(), from_lora(adapter, calibration=SECOND_EXAMPLES)),
        load_with_transformers,
    ],
)
def test_training_with_missing_calibration_raises_before_any_update(load_model, first_update):
    model = load_model(first_update[0])
    ranks_before = flatten_ranks(model, "redundant")
    with pytest.raises(RuntimeError, match=r"indices \[0\].*replay_buffer="):
        train_model(model)
    assert torch.equal(flatten_ranks(model, "redundant"), ranks_before)


@pytest.mark.parametrize(
    "examples",
    [[{"input_ids": OLD_TOKENS}], TEXTS, [[{"role": "user", "content": text}] for text in TEXTS], "self"],
    ids=["token ids", "texts", "prompts", "self"],
)
def test_same_examples_supply_missing_calibration(examples, tmp_path):
    tokenizer = build_tokenizer() if examples is TEXTS else build_chat_tokenizer()
    config = from_lora(build_trained_lora(build_llama()), calibration=examples, tokenizer=tokenizer)
    train_model(get_peft_model(build_llama(), config), 10).save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(build_llama(), tmp_path, is_trainable=True)
    repartition(model, examples if examples == "self" else examples[::-1], tokenizer=tokenizer)
    assert len(evaluate_retention(train_model(model)).calibrations) == 1


def test_same_prompts_with_other_images_have_another_calibration_id():
    def compute_id(images):
        inputs = {"input_ids": TOKENS[:1].repeat(len(images), 1), "pixel_values": images}
        return compute_calibration_id([InputBatch(inputs, len(images), torch.float32)])

    assert compute_id(IMAGES) == compute_id(IMAGES.flip(0)) != compute_id(-IMAGES)


def test_zero_rehearsal_weight_trains_with_missing_calibration(first_update):
    model = get_peft_model(build_llama(), from_lora(first_update[0], rehearsal_weight=0))
    ranks_before = flatten_ranks(model, "redundant")
    with pytest.warns(UserWarning, match="replay_buffer="):
        train_model(model)
    assert not torch.equal(flatten_ranks(model, "redundant"), ranks_before)


@pytest.mark.parametrize("is_restored", [False, True])
def test_dropped_calibration_is_no_longer_required_or_saved(is_restored, first_update, tmp_path):
    adapter, replay_buffer = first_update
    config = from_lora(adapter, calibration=SECOND_EXAMPLES, replay_buffer=replay_buffer if is_restored else None)
    model = get_peft_model(build_llama(), config)
    with pytest.raises(ValueError, match="index=2"):
        drop_calibration(model, 2)
    drop_calibration(model, 0)
    adapter, replay_buffer = save_update(train_model(model), tmp_path / "second")
    (buffer,) = get_state(
        get_peft_model(build_llama(), from_lora(adapter, replay_buffer=replay_buffer))
    ).match_buffers()
    assert buffer.held_out[0].inputs.inputs["input_ids"].min() > 30


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def set_future_version(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"version": "2"}
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize(
    ("damage_file", "message"),
    [
        (flip_last_byte, "checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not a replay buffer"),
        (set_future_version, "Upgrade"),
        (lambda path: path.unlink(), "not a file"),
    ],
)
def test_damaged_buffer_raises_and_leaves_model_unchanged(damage_file, message, first_update):
    adapter, replay_buffer = first_update
    damage_file(replay_buffer)
    model = PeftModel.from_pretrained(build_llama(), adapter, is_trainable=True)
    state_before = snapshot_state(model)
    with pytest.raises((ValueError, FileNotFoundError), match=f"replay.safetensors.*{message}"):
        repartition(model, replay_buffer=replay_buffer)
    assert snapshot_state(model) == state_before


def test_buffer_accepts_cast_and_resized_base_and_rejects_another(first_update):
    adapter, replay_buffer = first_update
    config, resized_base = from_lora(adapter, replay_buffer=replay_buffer), build_llama().bfloat16()
    resized_base.resize_token_embeddings(70, mean_resizing=False)
    assert drift(train_model(get_peft_model(resized_base, config))) > 0
    with pytest.raises(ValueError, match="another base model"):
        get_peft_model(build_llama(initializer_range=0.03), config)


def test_buffer_accepts_added_tokens_and_rejects_another_tokenizer(tmp_path):
    adapter, replay_buffer = save_update(build_calibrated(examples=TEXTS, tokenizer=build_tokenizer()), tmp_path)
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["added"])
    assert (
        drift(get_peft_model(build_llama(), from_lora(adapter, replay_buffer=replay_buffer, tokenizer=tokenizer)))
        < 1e-6
    )
    tokenizer.convert_ids_to_tokens = lambda ids: [f"other{token_id}" for token_id in ids]
    with pytest.raises(ValueError, match="another tokenizer"):
        get_peft_model(build_llama(), from_lora(adapter, replay_buffer=replay_buffer, tokenizer=tokenizer))


def test_saving_never_overwrites_source_or_other_file(first_update):
    adapter, replay_buffer = first_update
    model = get_peft_model(build_llama(), from_lora(adapter, replay_buffer=replay_buffer))
    for path in (replay_buffer, adapter / "adapter_model.safetensors"):
        content = path.read_bytes()
        with pytest.raises(FileExistsError, match="Choose a new"):
            save_replay_buffer(model, path)
        assert path.read_bytes() == content


def test_size_limit_keeps_every_calibration(monkeypatch, tmp_path):
    model = build_calibrated(examples=[{"input_ids": OLD_TOKENS.repeat(8, 1)}])
    repartition(model, SECOND_EXAMPLES)
    full_size = save_update(model, tmp_path / "full")[1].stat().st_size
    monkeypatch.setattr(storage, "MAX_TENSOR_BYTES", full_size // 4)
    adapter, replay_buffer = save_update(model, tmp_path / "limited")
    assert sum(tensor.nbytes for tensor in load_file(replay_buffer).values()) < 1.01 * full_size / 4
    buffers = get_state(get_peft_model(build_llama(), from_lora(adapter, replay_buffer=replay_buffer))).replay.buffers
    assert len(buffers) == 2 and all(
        buffer.held_out and not buffer.batches[0].inputs.is_synthetic for buffer in buffers
    )


def test_head_grows_in_every_update_and_keeps_earlier_classes(tmp_path):
    """Each class is a set of tokens. Each update adds two classes and sees only those."""

    def sample_task(task_index):
        labels = torch.arange(64) % 2 + 2 * task_index
        offsets = torch.randint(8, (64, 6), generator=torch.Generator().manual_seed(task_index))
        return {"input_ids": 3 + 8 * labels[:, None] + offsets}, labels

    def build_classifier(task_index):
        return build_llama("SequenceClassification", num_labels=2 * task_index + 2, initializer_range=0.2)

    def build_base(task_index):  # the same encoder under each head
        base = build_classifier(task_index)
        base.model.load_state_dict(build_classifier(0).model.state_dict())
        return base

    config = GOLAConfig(task_type="SEQ_CLS", target_modules="all-linear")
    for task_index in range(3):
        model, (inputs, labels) = get_peft_model(build_base(task_index), config), sample_task(task_index)
        optimizer = torch.optim.AdamW(get_trainable_parameters(model), 1e-2)
        for _ in range(40):
            F.cross_entropy(model(**inputs).logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(adapter := tmp_path / str(task_index))
        replay_buffer = tmp_path / f"{task_index}.safetensors" if task_index else None
        if replay_buffer is not None:
            save_replay_buffer(model, replay_buffer)
        config = from_lora(adapter, calibration=[inputs], replay_buffer=replay_buffer)
    for inputs, labels in map(sample_task, range(3)):
        assert (model(**inputs).logits.argmax(1) == labels).float().mean() > 0.9
    assert all(result.agreement > 0.7 for result in evaluate_retention(model).calibrations)


def test_from_lora_keeps_gola_settings_unless_overridden(tmp_path):
    build_calibrated(orth_weight=0.01, seed=3, crucial_ranks=4).save_pretrained(tmp_path)
    config = from_lora(tmp_path, seed=5)
    assert (config.orth_weight, config.seed, config.crucial_ranks) == (0.01, 5, 4)
    assert from_lora(tmp_path, r=32).r == 32


def test_new_adapter_distils_base_model():
    def measure_forgetting(rehearsal_weight):
        config = GOLAConfig(target_modules="all-linear", calibration=FIRST_EXAMPLES)
        model = set_rehearsal_weight(get_peft_model(build_llama(), config), rehearsal_weight)
        assert torch.equal(compute_outputs(model), compute_outputs(build_llama())) and drift(model) < 1e-6
        optimizer = torch.optim.AdamW(get_trainable_parameters(model), 3e-3)
        for _ in range(30):
            (loss := compute_loss(model, TOKENS % 30 + 32)).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert loss < compute_loss(build_llama(), TOKENS % 30 + 32) - 0.1
        return compute_relative_error(model(input_ids=OLD_TOKENS).logits, build_llama()(input_ids=OLD_TOKENS).logits)

    assert measure_forgetting(1) < 0.6 * measure_forgetting(0)


def test_new_adapter_leaves_untrained_head_free(tmp_path):
    build_llama().save_pretrained(tmp_path)
    base = type(build_llama("SequenceClassification")).from_pretrained(tmp_path)
    model = get_peft_model(base, GOLAConfig(task_type="SEQ_CLS", calibration=FIRST_EXAMPLES))
    get_trainable_parameters(model)[-1].data.neg_()
    assert drift(model) < 1e-6


def test_retention_report_matches_literal_agreement_and_prints_changed_samples():
    model = build_calibrated(lora={"modules_to_save": ["lm_head"]}, examples=TEXTS, tokenizer=build_tokenizer())
    held_out = get_state(model).replay.buffers[0].held_out

    def predict_tokens():
        return [
            model(**batch.inputs.inputs).logits.argmax(-1).gather(1, batch.targets["logits"].positions)
            for batch in held_out
        ]

    teacher_tokens = predict_tokens()
    get_trainable_parameters(model)[-1].data += 0.02 * sample_noise(64, 32)
    agreements = [
        (sample_tokens == sample_teacher_tokens)[weights > 0].float().mean()
        for batch, tokens, expected in zip(held_out, predict_tokens(), teacher_tokens, strict=True)
        for sample_tokens, sample_teacher_tokens, weights in zip(
            tokens, expected, batch.targets["logits"].weights, strict=True
        )
    ]

    report = evaluate_retention(model)
    (result,) = report.calibrations
    assert result.agreement == pytest.approx(torch.stack(agreements).mean().item())
    assert 0 < result.agreement < 1
    assert result.drift == drift(model) < result.most_changed[0].drift
    assert result.most_changed[0].text in TEXTS and repr(result.most_changed[0].text) in str(report)


def test_deleted_adapter_leaves_no_examples_in_base_model():
    model = build_calibrated()
    model.add_adapter("other", GOLAConfig())
    model.delete_adapter("default")
    assert not model.get_input_embeddings()._forward_hooks
