"""`gola-peft merge` preserves every base tensor, and the adapter's tokenizer and generation files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gola_peft_cli import main

from ..architectures import build_llava, build_qwen_with_vision, build_vit, build_whisper, rewrite_adapter
from ..helpers import IMAGES, build_llama, build_tokenizer, build_trained_lora, compute_outputs, compute_relative_error


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_merge(*options):
    return main(["merge", "lora", "merged", *options])


@pytest.mark.parametrize("task_type", ["CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION", None])
@pytest.mark.parametrize(
    "build_base",
    [
        build_llava,
        pytest.param(build_qwen_with_vision, marks=pytest.mark.requires_version("transformers", "5.6", "Qwen3.5")),
        build_whisper,
    ],
)
def test_merge_preserves_model_class_for_any_task_type(build_base, task_type):
    build_base().save_pretrained("base")
    lora = build_trained_lora(build_base(), target_modules=["q_proj"])
    lora.save_pretrained("lora")
    rewrite_adapter("lora", task_type=task_type, auto_mapping=None)
    assert run_merge("--base", "base") == 0
    assert load_file("merged/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    merged_model = type(build_base()).from_pretrained("merged")
    torch.testing.assert_close(merged_model.state_dict(), lora.merge_and_unload().state_dict())


@pytest.mark.requires_version("transformers", "5.17", "Qwen3.5 without linear attention")
@pytest.mark.parametrize("modules_to_save", [None, ["lm_head"]])
def test_merge_restores_vision_tower_and_draft_head(modules_to_save):
    build_qwen_with_vision().save_pretrained("base")
    base_tensors = {key: tensor.clone() for key, tensor in load_file("base/model.safetensors").items()}
    base_tensors["mtp.fc.weight"] = torch.ones(2, 2)
    save_file(base_tensors, "base/model.safetensors", {"format": "pt"})
    language_model = transformers.AutoModelForCausalLM.from_pretrained("base")
    lora = build_trained_lora(
        language_model, target_modules=["q_proj"], task_type="CAUSAL_LM", modules_to_save=modules_to_save
    )
    lora.save_pretrained("lora")
    assert run_merge() == 0
    merged_tensors = load_file("merged/model.safetensors")
    assert merged_tensors.keys() == base_tensors.keys()
    assert all(
        torch.equal(merged_tensors[key], base_tensors[key]) for key in base_tensors if "visual" in key or "mtp" in key
    )
    assert (
        compute_relative_error(
            compute_outputs(transformers.AutoModelForImageTextToText.from_pretrained("merged")), compute_outputs(lora)
        )
        < 1e-5
    )


@pytest.mark.requires_version("transformers", "5.17", "the current module names of vision models")
def test_merge_resizes_image_classifier_head():
    build_vit(num_labels=9).save_pretrained("base")
    base = type(build_vit()).from_pretrained("base", id2label=dict(enumerate("abc")), ignore_mismatched_sizes=True)
    lora = build_trained_lora(base, target_modules=["q_proj"], modules_to_save=["classifier"])
    lora.save_pretrained("lora")
    base.config.save_pretrained("lora")
    rewrite_adapter("lora", task_type="SEQ_CLS")
    assert run_merge() == 0
    merged_model = type(build_vit()).from_pretrained("merged")
    assert compute_relative_error(merged_model(IMAGES).logits, lora(IMAGES).logits) < 1e-5
    assert merged_model.config.id2label == dict(enumerate("abc"))


@pytest.fixture
def saved_lora():
    build_llama().save_pretrained("base")
    model = build_trained_lora(type(build_llama()).from_pretrained("base"), task_type="CAUSAL_LM")
    model.save_pretrained("lora")
    return model


def test_merge_into_quantized_base_requires_base_option(saved_lora, capsys):
    quantization_config = transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict()
    Path("4bit").mkdir()
    config = json.loads(Path("base/config.json").read_text()) | {"quantization_config": quantization_config}
    Path("4bit/config.json").write_text(json.dumps(config))
    rewrite_adapter("lora", base_model_name_or_path="4bit")
    assert run_merge() == 1
    assert "Give the unquantised model that it was made from with --base" in capsys.readouterr().err
    assert run_merge("--base", "base") == 0
    assert (
        compute_relative_error(
            compute_outputs(type(build_llama()).from_pretrained("merged")), compute_outputs(saved_lora)
        )
        < 1e-5
    )


@pytest.mark.requires_version("transformers", "5.27", "loading a base from an adapter's directory")
def test_full_model_in_adapter_directory_requires_base_option(saved_lora, capsys):
    shutil.copytree("base", "lora", dirs_exist_ok=True)
    assert run_merge() == 1 and "--base lora or --base base" in capsys.readouterr().err
    assert run_merge("--base", "lora") == 0
    assert (
        compute_relative_error(
            compute_outputs(type(build_llama()).from_pretrained("merged")), compute_outputs(saved_lora)
        )
        < 1e-5
    )


def test_merge_prefers_adapter_chat_template_and_generation_config(saved_lora):
    for directory in ("base", "lora"):
        build_tokenizer().save_pretrained(directory)
    Path("base/chat_template.jinja").write_text("the base's")
    config_path = Path("lora/tokenizer_config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"chat_template": "the adapter's"}))
    transformers.GenerationConfig(eos_token_id=7).save_pretrained("lora")
    assert run_merge() == 0
    assert transformers.AutoTokenizer.from_pretrained("merged").chat_template == "the adapter's"
    assert transformers.GenerationConfig.from_pretrained("merged").eos_token_id == 7
