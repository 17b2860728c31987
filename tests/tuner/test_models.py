"""Quantised bases, several adapters, transformers' own adapter methods and renamed modules."""

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from torch import nn

from gola_peft import GOLAConfig, from_lora, last_penalty, repartition, to_lora

from ..helpers import (
    IMAGES,
    TOKENS,
    build_gola,
    build_llama,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    flatten_ranks,
    get_trainable_parameters,
    list_factors,
    run_forward,
    train_model,
)

LORA_SETTINGS = {"target_modules": ["embed_tokens", "q_proj"]}


@pytest.mark.parametrize("quantization_option", ["load_in_4bit", "load_in_8bit"])
def test_quantized_base_converts_trains_exports_and_merges(quantization_option, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    build_llama(**sizes).save_pretrained(tmp_path / "base")
    build_trained_lora(build_llama(**sizes), target_modules="all-linear").save_pretrained(tmp_path / "lora")

    def build_base():
        settings = {
            "quantization_config": transformers.BitsAndBytesConfig(**{quantization_option: True}),
            "device_map": "cpu",
        }
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **settings)
        return prepare_model_for_kbit_training(model)

    def compute_training_outputs(model):
        # In evaluation, bitsandbytes rounds 4-bit layers' inputs to bf16 on some CPUs.
        return run_forward(model.train())

    model = get_peft_model(build_base(), from_lora(tmp_path / "lora"))
    assert "bit" in type(model.get_base_model().model.layers[0].mlp.up_proj).__name__
    crucial_before, outputs_before = flatten_ranks(model, "crucial"), compute_training_outputs(model)
    assert (
        compute_relative_error(
            outputs_before, compute_training_outputs(PeftModel.from_pretrained(build_base(), tmp_path / "lora"))
        )
        < 1e-5
    )
    calibrated_model = get_peft_model(build_base(), from_lora(tmp_path / "lora"))
    repartition(calibrated_model, [{"input_ids": TOKENS}])
    for peft_model in (model, calibrated_model):
        peft_model.get_input_embeddings().requires_grad_(True)
        compute_training_outputs(peft_model).sin().sum().backward()
        peft_model.get_input_embeddings().requires_grad_(False)
    assert (
        compute_relative_error(
            calibrated_model.get_input_embeddings().weight.grad, model.get_input_embeddings().weight.grad
        )
        < 1e-3
    )
    train_model(model).save_pretrained(tmp_path / "gola")
    assert torch.equal(flatten_ranks(model, "crucial"), crucial_before) and last_penalty(model) > 0
    expected = compute_training_outputs(model)
    assert (
        compute_relative_error(
            compute_training_outputs(PeftModel.from_pretrained(build_base(), tmp_path / "gola")), expected
        )
        < 1e-5
    )
    to_lora(model, tmp_path / "export")
    lora_model = PeftModel.from_pretrained(build_base(), tmp_path / "export").merge_and_unload()
    assert (
        compute_relative_error(compute_training_outputs(model.merge_and_unload()), compute_training_outputs(lora_model))
        < 1e-5
    )


def build_4_bit_gola(directory, **overrides):
    build_llama(hidden_size=64, intermediate_size=128).save_pretrained(directory)
    settings = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    return build_gola(lambda: transformers.AutoModelForCausalLM.from_pretrained(directory, **settings), **overrides)


def test_evaluation_does_not_change_4_bit_gradients_or_merge(tmp_path):
    reference_model, evaluated_model = build_4_bit_gola(tmp_path / "a"), build_4_bit_gola(tmp_path / "b")
    from bitsandbytes.functional import has_avx512bf16

    compute_outputs(evaluated_model)
    grads = [
        torch.autograd.grad(run_forward(peft_model.train()).sum(), get_trainable_parameters(peft_model))
        for peft_model in (reference_model, evaluated_model)
    ]
    torch.testing.assert_close(*grads)
    merged_models = [peft_model.merge_and_unload().train() for peft_model in (reference_model, evaluated_model)]
    torch.testing.assert_close(*map(run_forward, merged_models))
    assert merged_models[0].model.layers[0].mlp.up_proj.support_avx512bf16_for_cpu == has_avx512bf16()


def test_calibration_in_inference_mode_keeps_4_bit_base_mergeable(tmp_path):
    model = build_4_bit_gola(tmp_path, inference_mode=True)
    outputs_before = run_forward(model.train())
    repartition(model, [{"input_ids": TOKENS}])
    assert compute_relative_error(run_forward(model), outputs_before) < 1e-5
    assert run_forward(model.merge_and_unload()).isfinite().all()


def test_repacked_4_bit_weights_raise_on_merge_and_injection(tmp_path):
    model = build_4_bit_gola(tmp_path, inference_mode=True)
    outputs_before = compute_outputs(model)
    if not model.get_base_model().model.layers[0].self_attn.q_proj.base_layer.support_avx512bf16_for_cpu:
        pytest.skip("bitsandbytes repacks only on CPUs with AVX-512 BF16")
    with pytest.raises(ValueError, match="fresh base"):
        model.merge_and_unload()
    assert torch.equal(compute_outputs(model), outputs_before)
    with pytest.raises(ValueError, match="fresh base"):
        get_peft_model(model.unload(), GOLAConfig())


def build_multi_adapter_models(adapter_names, **settings):
    """The same adapters on one stock LoRA model and on one GOLA model."""
    loras = {
        adapter_name: build_trained_lora(build_llama(), seed, **settings)
        for seed, adapter_name in enumerate(adapter_names)
    }
    lora_model = get_peft_model(build_llama(), LoraConfig(r=8, lora_alpha=16, **settings), adapter_names[0])
    model = get_peft_model(build_llama(), from_lora(loras[adapter_names[0]]), adapter_names[0])
    for adapter_name, lora in loras.items():
        if adapter_name != adapter_names[0]:
            lora_model.add_adapter(adapter_name, LoraConfig(r=8, lora_alpha=16, **settings))
            model.add_adapter(adapter_name, from_lora(lora))
        lora_model.load_state_dict(
            {key.replace("default", adapter_name): tensor for key, tensor in lora.state_dict().items()}, strict=False
        )
    return lora_model, model


def test_adapters_train_and_save_independently(tmp_path):
    adapter_names = ["foo", "foobar", "attn"]
    lora_model, model = build_multi_adapter_models(adapter_names, **LORA_SETTINGS)
    model.set_adapter("foobar")
    train_model(model).save_pretrained(tmp_path)
    for adapter_name in adapter_names:
        model.set_adapter(adapter_name)
        lora_model.set_adapter(adapter_name)
        assert (compute_relative_error(compute_outputs(model), compute_outputs(lora_model)) < 1e-5) == (
            adapter_name != "foobar"
        )
        assert (last_penalty(model) is None) == (adapter_name != "foobar")
        assert sum(
            ".lora_" in key for key in load_file(tmp_path / adapter_name / "adapter_model.safetensors")
        ) == 3 * 4 + (adapter_name == "foobar")
        assert torch.equal(
            compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path / adapter_name)), compute_outputs(model)
        )
    model.delete_adapter("foo")
    assert len(list_factors(model)) == 2 * 3 * 2


def test_mixed_batches_and_multiple_active_adapters_match_lora():
    lora_model, model = build_multi_adapter_models(["one", "two"], **LORA_SETTINGS)
    sample_adapters = ["one", "__base__", "two", "one"] * 2
    assert (
        compute_relative_error(
            compute_outputs(model, adapter_names=sample_adapters),
            compute_outputs(lora_model, adapter_names=sample_adapters),
        )
        < 1e-5
    )
    for peft_model in (lora_model, model):
        peft_model.base_model.set_adapter(["one", "two"])
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora_model)) < 1e-5


@pytest.mark.parametrize("combination_type", ["cat", "svd", "linear", "ties"])
def test_add_weighted_adapter_matches_lora(combination_type, tmp_path):
    lora_model, model = build_multi_adapter_models(["one", "two"], **LORA_SETTINGS)
    for peft_model in (lora_model, model):
        peft_model.add_weighted_adapter(["one", "two"], [0.3, 0.7], "both", combination_type, density=0.5)
        peft_model.set_adapter("both")
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora_model)) < 1e-4
    train_model(model).save_pretrained(tmp_path, selected_adapters=["both"])
    assert last_penalty(model) > 0
    assert (
        compute_relative_error(
            compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path / "both")), compute_outputs(model)
        )
        < 1e-5
    )


@pytest.mark.parametrize(
    "settings",
    [
        LORA_SETTINGS,
        pytest.param(
            {"modules_to_save": ["lm_head"]},
            marks=pytest.mark.requires_version("transformers", "5.27", "modules_to_save in load_adapter"),
        ),
        {"use_dora": True},
    ],
    ids=str,
)
def test_transformers_adapter_methods_preserve_outputs(settings, tmp_path):
    build_llama().save_pretrained(tmp_path / "base")
    lora, model = (
        build_trained_lora(build_llama(), **settings),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
    )
    model.add_adapter(from_lora(lora))
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5
    train_model(model).save_pretrained(tmp_path / "gola")
    assert last_penalty(model) > 0

    loaded_model = build_llama()
    loaded_model.load_adapter(str(tmp_path / "gola"), is_trainable=True)
    for reloaded_model in (loaded_model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "gola")):
        assert torch.equal(compute_outputs(reloaded_model), compute_outputs(model))
    assert all(
        factor.redundant.requires_grad and not factor.crucial.requires_grad for factor in list_factors(loaded_model)
    )
    assert (
        torch.equal(flatten_ranks(train_model(loaded_model), "crucial"), flatten_ranks(model, "crucial"))
        and last_penalty(loaded_model) > 0
    )
    to_lora(loaded_model, tmp_path / "export")
    assert (
        compute_relative_error(
            compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path / "export")),
            compute_outputs(loaded_model),
        )
        < 1e-5
    )


@pytest.mark.requires_version("peft", "0.22", "correct scaling on MultiheadAttention")
def test_multihead_attention_converts_trains_and_reloads(tmp_path):
    def build_base():
        torch.manual_seed(0)
        return nn.TransformerEncoderLayer(8, 2, 16, dropout=0)

    lora = build_trained_lora(build_base(), target_modules=["self_attn"])
    model = get_peft_model(build_base(), from_lora(lora))
    assert compute_relative_error(model(IMAGES[0]), lora(IMAGES[0])) < 1e-5
    model(IMAGES[0]).sin().sum().backward()
    torch.optim.SGD(get_trainable_parameters(model), 0.1).step()
    model.save_pretrained(tmp_path)
    assert compute_relative_error(model(IMAGES[0]), lora(IMAGES[0])) > 1e-3
    assert compute_relative_error(PeftModel.from_pretrained(build_base(), tmp_path)(IMAGES[0]), model(IMAGES[0])) < 1e-5
