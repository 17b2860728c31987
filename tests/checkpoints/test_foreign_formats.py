"""Files that diffusers and torchtune write are converted or get advice that works, and exports suit vLLM's loader."""

import json
import re
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from diffusers.loaders import StableDiffusionLoraLoaderMixin
from peft import get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from gola_peft import from_lora, to_lora
from gola_peft_cli import main

from ..helpers import (
    IMAGES,
    TOKENS,
    build_gola,
    build_llama,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
)

UNET_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
TEXT_ENCODER_TARGETS = ["q_proj", "k_proj", "v_proj", "out_proj"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        in_channels=3,
        block_out_channels=(8,),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=8,
        attention_head_dim=2,
    )


def build_text_encoder():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, num_attention_heads=2))


@torch.no_grad()
def predict_noise(unet):
    return unet.eval()(IMAGES, 3, IMAGES[:, 0]).sample


@torch.no_grad()
def encode_tokens(text_encoder):
    return text_encoder.eval()(TOKENS).last_hidden_state


def get_legacy_state_dict(lora, substitutions, prefix):
    """Return a LoRA's tensors with diffusers' `lora.down` and `lora.up` keys, then rewritten by `substitutions`."""
    tensors = {}
    for key, tensor in get_peft_model_state_dict(lora).items():
        key = key.removeprefix("base_model.model.").replace("lora_A", "lora.down").replace("lora_B", "lora.up")
        for pattern, replacement in substitutions:
            key = re.sub(pattern, replacement, key)
        tensors[prefix + key] = tensor
    return tensors


PROCESSOR_KEYS = [(r"(to_\w+)(\.0)?\.lora\.", r"processor.\1_lora.")]
UNET_SPELLINGS = {
    "processor": PROCESSOR_KEYS,
    "no processor": [(r"(to_\w+)(\.0)?\.lora\.", r"\1_lora.")],
    "lora layer": [],
}
TEXT_ENCODER_SPELLINGS = {
    "processor": [(r"(\w+)_proj\.lora\.", r"to_\1_lora."), (r"(\w+)_proj\.lora_mag", r"to_\1.lora_mag")],
    "linear layer": [(r"\.lora\.", ".lora_linear_layer.")],
}


@pytest.mark.parametrize("prefix", ["unet.", ""])
@pytest.mark.parametrize("spelling", UNET_SPELLINGS)
def test_legacy_unet_keys_give_the_outputs_of_diffusers_loader(spelling, prefix):
    lora = build_trained_lora(build_unet(), target_modules=UNET_TARGETS)
    tensors = get_legacy_state_dict(lora, UNET_SPELLINGS[spelling], prefix)
    save_file(tensors, "style.safetensors")
    reference, model = build_unet(), build_unet()
    reference.load_lora_adapter(tensors, prefix="unet" if prefix else None)
    model.add_adapter(from_lora("style.safetensors", component="unet"))
    assert compute_relative_error(predict_noise(build_unet()), predict_noise(reference)) > 1e-3
    assert compute_relative_error(predict_noise(model), predict_noise(reference)) < 1e-5


@pytest.mark.parametrize("use_dora", [False, True])
def test_legacy_bin_file_is_found_in_its_directory(use_dora):
    lora = build_trained_lora(build_unet(), target_modules=UNET_TARGETS, lora_alpha=8, use_dora=use_dora)
    substitutions = [*PROCESSOR_KEYS, (r"to_out\.0\.lora_mag", "to_out.lora_mag")]
    torch.save(get_legacy_state_dict(lora, substitutions, ""), "pytorch_lora_weights.bin")
    model = build_unet()
    model.add_adapter(from_lora(Path.cwd()))
    assert compute_relative_error(predict_noise(model), predict_noise(lora)) < 1e-5


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("spelling", TEXT_ENCODER_SPELLINGS)
def test_legacy_text_encoder_keys_give_the_loras_outputs(spelling, use_dora):
    lora = build_trained_lora(
        build_text_encoder(), target_modules=TEXT_ENCODER_TARGETS, lora_alpha=8, use_dora=use_dora
    )
    substitutions = [*TEXT_ENCODER_SPELLINGS[spelling], (r"^(text_model\.)?", "text_model.")]
    save_file(get_legacy_state_dict(lora, substitutions, "text_encoder."), "style.safetensors")
    model = get_peft_model(build_text_encoder(), from_lora("style.safetensors"))
    assert compute_relative_error(encode_tokens(model), encode_tokens(lora)) < 1e-5


def test_advice_for_a_kohya_file_gives_the_loras_outputs():
    lora = build_trained_lora(build_unet(), target_modules=UNET_TARGETS)
    tensors = {}
    for key, tensor in get_legacy_state_dict(lora, [], "lora_unet_").items():
        layer_name, suffix = key.split(".lora.")
        layer_name = layer_name.replace(".", "_")
        tensors |= {f"{layer_name}.lora_{suffix}": tensor, f"{layer_name}.alpha": torch.tensor(16.0)}
    save_file(tensors, "style.safetensors")
    with pytest.raises(ValueError, match=r"Kohya.*load_lora_weights.*unload"):
        from_lora("style.safetensors")

    model = build_unet()
    state_dict, alphas = StableDiffusionLoraLoaderMixin.lora_state_dict(tensors)
    StableDiffusionLoraLoaderMixin.load_lora_into_unet(state_dict, alphas, model)
    config = from_lora(model)
    model.unload_lora()
    model.add_adapter(config)
    assert compute_relative_error(predict_noise(model), predict_noise(lora)) < 1e-5


@pytest.mark.parametrize("key", ["mid_block.attn1.to_q.down", "double_blocks.0.processor.qkv_lora1.down.weight"])
def test_error_for_unknown_keys_names_diffusers_loaders(key):
    save_file({key: torch.ones(4, 8)}, "style.safetensors")
    with pytest.raises(ValueError, match=r"load_lora_weights.*load_lora_adapter"):
        from_lora("style.safetensors")


def test_advice_for_misnamed_peft_weights_gives_the_loras_outputs():
    lora = build_trained_lora(build_llama())
    lora.save_pretrained("lora")
    misnamed_path = Path("lora/adapter_model.safetensors").rename("pytorch_lora_weights.safetensors")
    with pytest.raises(ValueError, match=r"under the name adapter_model\.safetensors"):
        from_lora(misnamed_path)
    misnamed_path.rename("lora/adapter_model.safetensors")
    model = get_peft_model(build_llama(), from_lora("lora"))
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5


def save_lora_with_merged_model(file_name):
    """Save a base, and its LoRA with the merged weights in `file_name`. Return the LoRA's outputs."""
    build_llama().save_pretrained("base")
    lora = build_trained_lora(transformers.AutoModelForCausalLM.from_pretrained("base"), task_type="CAUSAL_LM")
    expected = compute_outputs(lora)
    lora.save_pretrained("lora")
    merged = lora.merge_and_unload()
    merged.config.save_pretrained("lora")
    save = save_file if file_name.endswith(".safetensors") else torch.save
    save(merged.state_dict(), f"lora/{file_name}")
    return expected


def save_torchtune_output(file_name):
    expected = save_lora_with_merged_model(file_name)
    torch.save({"layers.0.attn.q_proj.lora_a.weight": torch.ones(8, 32)}, "lora/adapter_model.pt")
    torch.save({"optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}}, "lora/recipe_state.pt")
    return expected


@pytest.mark.parametrize(
    "file_name",
    [
        "hf_model_0001_0.pt",
        "meta_model_0.pt",
        "ft-model-00001-of-00001.safetensors",
        "model-00001-of-00001.safetensors",
    ],
)
def test_torchtune_output_applies_the_lora_once(file_name):
    expected = save_torchtune_output(file_name)
    assert compute_relative_error(compute_outputs(get_peft_model(build_llama(), from_lora("lora"))), expected) < 1e-5
    assert main(["merge", "lora", "merged"]) == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert compute_relative_error(compute_outputs(merged), expected) < 1e-5


def test_merge_rejects_torchtunes_merged_model_as_the_base(capsys):
    save_torchtune_output("model.safetensors")
    assert main(["merge", "lora", "merged", "--base", "lora"]) == 1
    assert "already merged" in capsys.readouterr().err


def test_advice_for_a_merged_model_with_another_name_applies_the_lora_once():
    expected = save_lora_with_merged_model("final.pt")
    with pytest.raises(ValueError, match=r"merged model.*do not load it into the base.*move final\.pt"):
        from_lora("lora")
    Path("lora/final.pt").rename("final.pt")
    assert compute_relative_error(compute_outputs(get_peft_model(build_llama(), from_lora("lora"))), expected) < 1e-5


def test_copy_of_the_lora_with_legacy_keys_is_ignored():
    lora = build_trained_lora(build_unet(), target_modules=UNET_TARGETS)
    lora.save_pretrained("lora")
    torch.save(get_legacy_state_dict(lora, PROCESSOR_KEYS, ""), "lora/pytorch_lora_weights.bin")
    model = get_peft_model(build_unet(), from_lora("lora"))
    assert compute_relative_error(predict_noise(model), predict_noise(lora)) < 1e-5


@pytest.mark.parametrize(
    ("head", "task_type", "expected_extra_keys"),
    [("CausalLM", "CAUSAL_LM", set()), ("SequenceClassification", "SEQ_CLS", {"base_model.model.score.weight"})],
)
def test_export_adds_nothing_that_vllm_rejects(head, task_type, expected_extra_keys):
    to_lora(build_gola(lambda: build_llama(head), {"task_type": task_type}), "export")
    settings = json.loads(Path("export/adapter_config.json").read_text())
    assert set(settings["modules_to_save"] or ()) <= {"score", "classifier"}
    assert settings["bias"] == "none"
    assert not any(settings[name] for name in ("lora_bias", "use_dora", "trainable_token_indices"))
    keys = load_file("export/adapter_model.safetensors").keys()
    assert {key for key in keys if not key.endswith((".lora_A.weight", ".lora_B.weight"))} == expected_extra_keys
