"""Tuner behaviour that PEFT provides from 0.21, and that gola_peft backports to earlier releases."""

import pytest
import torch
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

from gola_peft import GOLAConfig, from_lora
from gola_peft.utils.patching import intercept_function

from ..helpers import (
    build_gola,
    build_gpt2,
    build_llama,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    train_model,
)


def test_intercept_function_affects_existing_references():
    def add_numbers(a, b=2):
        return a + b

    add_alias = add_numbers
    intercept_function(add_numbers, lambda original, a, b: original(a, b) * 10 + b)
    assert (add_alias(1), add_alias(1, b=3)) == (32, 43)


def test_set_state_dict_rejects_mismatched_keys():
    source_model, model = train_model(build_gola()), build_gola()
    state_dict = get_peft_model_state_dict(source_model)
    incomplete_state = {key: tensor for key, tensor in state_dict.items() if "1.self_attn.v_proj.lora_B" not in key}
    extended_state = state_dict | {key.replace("v_proj", "k_proj"): tensor for key, tensor in state_dict.items()}
    lora_state = get_peft_model_state_dict(build_trained_lora(build_llama()))
    for invalid_state, message in (
        (incomplete_state, r"Missing: \S*v_proj"),
        ({}, "Missing"),
        (extended_state, r"Unexpected: \S*k_proj"),
        (lora_state, "plain"),
    ):
        with pytest.raises(ValueError, match=message):
            set_peft_model_state_dict(model, invalid_state)
    set_peft_model_state_dict(model, state_dict)
    assert torch.equal(compute_outputs(model), compute_outputs(source_model))


def test_peft_model_state_dict_loads_into_unwrapped_model():
    source_model, model = train_model(build_gola()), build_llama()
    model.add_adapter(from_lora(build_trained_lora(build_llama())))
    set_peft_model_state_dict(model, get_peft_model_state_dict(source_model))
    assert torch.equal(compute_outputs(model), compute_outputs(source_model))
    model.delete_adapter("default")
    assert torch.equal(compute_outputs(model), compute_outputs(build_llama()))


def test_state_dict_includes_own_biases_and_excludes_other_adapters():
    model = get_peft_model(build_gpt2(), GOLAConfig(bias="lora_only", fan_in_fan_out=True))
    single_adapter_keys = get_peft_model_state_dict(model).keys()
    model.add_adapter("default2", GOLAConfig(target_modules=["c_fc"], fan_in_fan_out=True))
    assert sum(key.endswith("c_attn.base_layer.bias") for key in single_adapter_keys) == 2
    assert not any("c_fc.lora" in key for key in get_peft_model_state_dict(model))


def test_multihead_attention_is_scaled_correctly_or_raises():
    def build_base():
        torch.manual_seed(0)
        return torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0)

    lora = build_trained_lora(build_base(), target_modules=["self_attn"])
    output_projection, weight = lora.self_attn.base_layer.out_proj, build_base().self_attn.out_proj.weight
    expected_weight = weight + output_projection.get_delta_weight("default")
    if compute_relative_error(lora.merge_and_unload().self_attn.out_proj.weight, expected_weight) < 1e-5:
        get_peft_model(build_base(), GOLAConfig(target_modules=["self_attn"]))
    else:
        with pytest.raises(ValueError, match=r"Upgrade to PEFT 0\.22"):
            get_peft_model(build_base(), GOLAConfig(target_modules=["self_attn"]))
