"""The adapter lifecycle on one GPU, two GPUs and MPS, compared with the CPU."""

import functools

import pytest
import torch
from accelerate import dispatch_model
from peft import PeftModel, get_peft_model

from gola_peft import drift, from_lora, last_penalty, orthogonal_loss, repartition, to_lora

from ..helpers import (
    IMAGES,
    TOKENS,
    ConvNet,
    build_llama,
    build_trained_lora,
    compute_relative_error,
    get_trainable_parameters,
)
from .devices import use_devices

pytestmark = pytest.mark.gpu

DEVICE_LAYOUTS = {"one GPU": ("cuda:0",), "two GPUs": ("cuda:0", "cuda:1"), "MPS": ("mps:0",)}
CUDA_LAYOUTS_ONLY = pytest.mark.parametrize("devices", ["one GPU", "two GPUs"], indirect=True)
ATTENTION_MASK = (torch.arange(10) < torch.tensor([7, 8, 8, 9, 9, 10, 10, 10])[:, None]).long()
CALIBRATION_BATCHES = [{"input_ids": TOKENS.flip(1), "attention_mask": ATTENTION_MASK}]


@pytest.fixture(params=DEVICE_LAYOUTS)
def devices(request):
    return DEVICE_LAYOUTS[request.param]


def build_base(devices, head="CausalLM"):
    """Build a Llama with one block per device. Its short context keeps synthetic calibration samples short."""
    model = build_llama(head, max_position_embeddings=12)
    if len(devices) == 1:
        return model.to(*devices)
    first_device, last_device = devices
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first_device)
    device_map |= dict.fromkeys(
        ["model.layers.1", "model.norm", "lm_head" if head == "CausalLM" else "score"], last_device
    )
    return dispatch_model(model, device_map)


@functools.cache
def get_source_lora(head="CausalLM", dropout=0.0):
    task_type = {"CausalLM": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}[head]
    target_modules = ["q_proj", "v_proj", "down_proj"]
    return build_trained_lora(
        build_llama(head), task_type=task_type, target_modules=target_modules, lora_dropout=dropout
    )


def build_converted_model(devices, is_calibrated, head="SequenceClassification", dropout=0.0, **settings):
    config = from_lora(
        get_source_lora(head, dropout), calibration=CALIBRATION_BATCHES if is_calibrated else None, **settings
    )
    return get_peft_model(build_base(devices, head), config)


def make_step_function(model, optimizer, device, autocast_dtype=None, explicit=False):
    batch = {"input_ids": TOKENS.to(device), "attention_mask": ATTENTION_MASK.to(device)}

    def run_step():
        with torch.autocast(torch.device(device).type, autocast_dtype, enabled=autocast_dtype is not None):
            loss = model.train()(**batch).logits.float().sin().mean()
        (loss + orthogonal_loss(model) if explicit else loss).backward()
        torch.nn.utils.clip_grad_norm_(get_trainable_parameters(model), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def train_on_device(model, device, **settings):
    run_step = make_step_function(model, torch.optim.SGD(get_trainable_parameters(model), 0.2), device, **settings)
    for _ in range(3):
        run_step()
    return model


def exclude_mask_syncs(syncs):
    """Drop the synchronisations of transformers' attention mask code, which occur without an adapter too."""
    return [sync for sync in syncs if "masking_utils.py" not in sync]


@torch.no_grad()
def compute_logits(model, device):
    return model.eval()(input_ids=TOKENS.to(device)).logits.cpu()


@pytest.mark.parametrize("training_mode", ["automatic penalty", "explicit penalty", "calibrated"])
def test_training_matches_cpu(training_mode, devices):
    def run_training(devices):
        model = build_converted_model(devices, training_mode == "calibrated", orth_channels=16)
        initial_logits = compute_logits(model, devices[0])
        train_on_device(model, devices[0], explicit=training_mode == "explicit penalty")
        assert {str(parameter.device) for parameter in model.parameters()} == set(devices)
        return compute_logits(model, devices[0]) - initial_logits, drift(
            model
        ) if training_mode == "calibrated" else last_penalty(model)

    expected_change, expected_metric = run_training(["cpu"])
    with use_devices(*devices):
        logit_change, actual_metric = run_training(devices)
    assert compute_relative_error(logit_change, expected_change) < 1e-2
    assert expected_metric > 0 and actual_metric == pytest.approx(expected_metric, rel=1e-2)


@CUDA_LAYOUTS_ONLY
@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize(
    ("autocast_dtype", "fused", "explicit", "dropout"),
    [(None, None, False, 0.0), (torch.bfloat16, True, False, 0.1), (torch.float16, True, True, 0.0)],
)
def test_step_does_not_synchronize(devices, is_calibrated, autocast_dtype, fused, explicit, dropout):
    """The first step validates the adapter, and may synchronise."""
    with use_devices(*devices) as record_syncs:
        model = build_converted_model(devices, is_calibrated, dropout=dropout)
        run_step = make_step_function(
            model, torch.optim.AdamW(get_trainable_parameters(model), fused=fused), devices[0], autocast_dtype, explicit
        )
        run_step()
        assert exclude_mask_syncs(record_syncs(lambda: (run_step(), run_step()))) == []
        assert exclude_mask_syncs(record_syncs(lambda: last_penalty(model)))


def test_checkpointed_step_does_not_synchronize():
    with use_devices("cuda:0") as record_syncs:
        model = build_converted_model(["cuda:0"], True)
        model.gradient_checkpointing_enable()
        run_step = make_step_function(model, torch.optim.AdamW(get_trainable_parameters(model)), "cuda:0")
        run_step()
        assert exclude_mask_syncs(record_syncs(run_step)) == []


def test_float16_overflow_skips_step_without_sync():
    with use_devices("cuda:0") as record_syncs:
        model, scaler = build_converted_model(["cuda:0"], True).train(), torch.amp.GradScaler("cuda", 256)
        optimizer, tokens = torch.optim.AdamW(get_trainable_parameters(model), fused=True), TOKENS.to("cuda:0")

        def run_step(loss_multiplier):
            with torch.autocast("cuda", torch.float16):
                loss = model(input_ids=tokens, attention_mask=tokens > 0).logits.float().sin().mean()
            scaler.scale(loss_multiplier * loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        run_step(1)
        logits_before = compute_logits(model, "cuda:0")
        assert exclude_mask_syncs(record_syncs(lambda: run_step(1e9))) == []
        assert (
            compute_relative_error(compute_logits(model, "cuda:0"), logits_before) < 1e-6 and scaler.get_scale() == 128
        )


def test_language_model_calibrates_trains_and_generates(devices):
    expected = compute_logits(get_source_lora(), "cpu")
    with use_devices(*devices) as record_syncs:
        model = build_converted_model(devices, True, "CausalLM")
        assert compute_relative_error(compute_logits(model, devices[0]), expected) < 1e-4 and drift(model) < 1e-5
        assert drift(train_on_device(model, devices[0])) > 1e-5
        if "cuda:0" in devices:
            assert (
                exclude_mask_syncs(
                    record_syncs(
                        make_step_function(model, torch.optim.SGD(get_trainable_parameters(model), 0.1), devices[0])
                    )
                )
                == []
            )
        generated_ids = model.eval().generate(input_ids=TOKENS[:2].to(devices[0]), max_new_tokens=1).cpu()
        assert torch.equal(generated_ids[:, -1], compute_logits(model, devices[0])[:2, -1].argmax(-1))


def test_save_load_repartition_and_merge_preserve_outputs(devices, tmp_path):
    head = "SequenceClassification"
    with use_devices(*devices):
        model = train_on_device(build_converted_model(devices, True), devices[0])
        expected = compute_logits(model, devices[0])
        model.save_pretrained(tmp_path / "gola")
        loaded_model = PeftModel.from_pretrained(build_base(devices, head), tmp_path / "gola", is_trainable=True)
        assert compute_relative_error(compute_logits(loaded_model, devices[0]), expected) < 1e-4
        for calibration in (None, CALIBRATION_BATCHES):
            repartition(loaded_model, calibration)
            assert compute_relative_error(compute_logits(loaded_model, devices[0]), expected) < 1e-4
        assert compute_relative_error(compute_logits(model.merge_and_unload(), devices[0]), expected) < 1e-4
    to_lora(tmp_path / "gola", tmp_path / "lora")
    assert (
        compute_relative_error(
            compute_logits(PeftModel.from_pretrained(build_base(["cpu"], head), tmp_path / "lora"), "cpu"), expected
        )
        < 1e-4
    )


@pytest.mark.parametrize("device", ["cuda:0", "mps:0"])
def test_replay_follows_model_to_device(device):
    """A Trainer moves the model after calibration. ConvNet also covers convolutional layers."""

    def measure_drift(device):
        source_lora = build_trained_lora(ConvNet(), target_modules=["conv", "fc"])
        model = get_peft_model(ConvNet(), from_lora(source_lora, calibration=[{"images": IMAGES.repeat(2, 1, 1, 1)}]))
        optimizer = torch.optim.SGD(get_trainable_parameters(model.to(device)), 0.2)
        for _ in range(3):
            model(-IMAGES.to(device)).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return drift(model)

    expected = measure_drift("cpu")
    with use_devices(device):
        assert expected > 0 and measure_drift(device) == pytest.approx(expected, rel=2e-2)
