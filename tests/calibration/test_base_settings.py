"""Settings in a base's config or generation config do not change the result of a calibration."""

import copy

import numpy as np
import pytest
import torch
import transformers
from peft import get_peft_model

from gola_peft import drift, from_lora

from ..helpers import (
    TOKENS,
    build_llama,
    build_t5,
    build_tokenizer,
    build_trained_lora,
    get_state,
    train_model,
)
from .samples import read_batches

pytestmark = pytest.mark.filterwarnings("ignore:The calibration examples hold")

EXAMPLES = [{"prompt": "w10 w11"}, {"prompt": "w12"}, "w13 w14 w15 w16", "w17 w18 w19 w20"]
GENERATION_SETTINGS = {
    "constraints": {"suppress_tokens": list(range(3, 40)), "begin_suppress_tokens": [41], "bad_words_ids": [[42]]},
    "forced tokens": {"forced_eos_token_id": 7, "sequence_bias": [[[9], 10.0]]},
    "beams": {"num_beams": 4, "num_return_sequences": 2, "length_penalty": 2.0},
    "sampling": {"do_sample": True, "temperature": 9.0, "repetition_penalty": 3.0, "no_repeat_ngram_size": 1},
    "stopping": {"stop_strings": ["w9"], "max_time": 1e-9, "min_length": 60, "min_new_tokens": 40, "max_length": 3},
    "cache": {"cache_implementation": "quantized", "use_cache": False, "prompt_lookup_num_tokens": 3},
    "outputs": {"output_hidden_states": True, "output_scores": True, "guidance_scale": 2.0},
}


def build_mixtral():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
    return transformers.MixtralForCausalLM(config)


def calibrate_base(build_base, config_name="config", **settings):
    base = build_base()
    for name, value in settings.items():
        setattr(getattr(base, config_name), name, value)
    lora = build_trained_lora(build_base(), target_modules=["q_proj", "q"])
    return get_peft_model(base, from_lora(lora, calibration=EXAMPLES, tokenizer=build_tokenizer()))


def assert_equal_buffers(actual_model, expected_model):
    (actual,), (expected,) = (get_state(model).replay.buffers for model in (actual_model, expected_model))
    for actual_batch, expected_batch in zip(actual.batches, expected.batches, strict=True):
        for name in expected_batch.inputs.inputs.keys() & {"input_ids", "decoder_input_ids"}:
            assert torch.equal(actual_batch.inputs.inputs[name], expected_batch.inputs.inputs[name])
        torch.testing.assert_close(actual_batch.targets, expected_batch.targets)


@pytest.mark.parametrize("build_base", [build_llama, build_t5])
@pytest.mark.parametrize("group", GENERATION_SETTINGS)
def test_generation_config_is_ignored_and_preserved(build_base, group):
    settings = GENERATION_SETTINGS[group]
    model = calibrate_base(build_base, "generation_config", **copy.deepcopy(settings))
    assert_equal_buffers(model, calibrate_base(build_base))
    assert {name: getattr(model.generation_config, name) for name in settings} == settings


@pytest.mark.parametrize(
    ("name", "value"),
    [("output_router_logits", True), ("output_hidden_states", True), ("output_attentions", True), ("use_cache", False)],
)
def test_config_outputs_are_ignored_and_preserved(name, value):
    def build_base():
        base = build_mixtral()
        base.set_attn_implementation("eager")
        return base

    model = calibrate_base(build_base, **{name: value})
    assert_equal_buffers(model, calibrate_base(build_base))
    assert getattr(model.config, name) is value and drift(train_model(model)) > 0


def test_config_without_return_dict_still_distils_logits():
    model = calibrate_base(build_t5, return_dict=False)
    assert_equal_buffers(model, calibrate_base(build_t5))
    assert model.config.return_dict is False and drift(model) < 1e-6


@pytest.mark.parametrize("head", ["CausalLM", "SequenceClassification"])
def test_stored_inputs_have_no_cache(head):
    batch = {"input_ids": TOKENS, "use_cache": True, "past_key_values": transformers.DynamicCache()}
    for stored in read_batches(build_llama(head), [batch]):
        assert stored.inputs.keys() == {"input_ids", "use_cache"} and stored.inputs["use_cache"] is False


def test_array_input_is_stored_as_a_tensor():
    batches = read_batches(build_llama(), [{"input_ids": TOKENS, "attention_mask": np.ones((8, 10), dtype=int)}])
    assert {type(batch.inputs["attention_mask"]) for batch in batches} == {torch.Tensor}


def test_input_that_cannot_be_serialised_raises():
    with pytest.raises(TypeError, match="object in `callback`"):
        read_batches(build_llama(), [{"input_ids": TOKENS, "callback": object()}])
