"""Adapters from older releases of transformers and PEFT reproduce their outputs with every loader."""

import re

import pytest
import torch
from peft import PeftModel, get_peft_model

from gola_peft import from_lora, to_lora
from gola_peft_cli import main

from ..architectures import build_llava, build_roberta, build_vit, rewrite_adapter
from ..helpers import IMAGES, TOKENS, build_llama, build_trained_lora, compute_relative_error


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@torch.no_grad()
def compute_logits(model):
    if model.config.model_type == "vit":
        return model.eval()(pixel_values=IMAGES).logits
    if model.config.model_type == "llava":
        tokens = TOKENS[:4].index_fill(1, torch.arange(4), 63)
        return model.eval()(input_ids=tokens, pixel_values=IMAGES).logits
    return model.eval()(input_ids=TOKENS).logits


def assert_every_loader_matches(build_base, expected):
    build_base().save_pretrained("base")
    for command_line in ("convert old gola", "merge old merged --base base", "merge gola merged-gola --base base"):
        assert main(command_line.split()) == 0
    converted_model, reloaded_model, transformers_model = (
        get_peft_model(build_base(), from_lora("old")),
        build_base(),
        build_base(),
    )
    reloaded_model = PeftModel.from_pretrained(reloaded_model, "gola")
    transformers_model.load_adapter("gola")
    reloaded_model.save_pretrained("again")
    to_lora(converted_model, "export")
    models = [converted_model, reloaded_model, transformers_model]
    models += [PeftModel.from_pretrained(build_base(), directory) for directory in ("again", "export")]
    models += [type(build_base()).from_pretrained(directory) for directory in ("merged", "merged-gola")]
    assert [compute_relative_error(compute_logits(model), expected) < 1e-5 for model in models] == [True] * len(models)


def make_key_renamer(rename_key):
    return lambda tensors: {rename_key(key): tensor for key, tensor in tensors.items()}


def get_legacy_vit_name(name):
    name = name.replace("attention.q_proj", "attention.attention.query").replace("mlp.fc1", "intermediate.dense")
    return name.replace("attention.v_proj", "attention.attention.value").replace("layers.", "encoder.layer.")


@pytest.mark.requires_version("transformers", "5.27", "modules_to_save in load_adapter")
@pytest.mark.parametrize("saved_module", ["classifier", "layernorm_after", "mlp.fc1", "layers.1"])
def test_legacy_layer_and_saved_module_names_load(saved_module):
    lora = build_trained_lora(
        build_vit(), target_modules=["q_proj", "v_proj"], rank_pattern={"v_proj": 4}, modules_to_save=[saved_module]
    )
    lora.save_pretrained("old")
    settings = {
        "target_modules": ["query", "value"],
        "rank_pattern": {"value": 4},
        "modules_to_save": [get_legacy_vit_name(saved_module)],
    }
    rewrite_adapter("old", make_key_renamer(get_legacy_vit_name), **settings)
    assert_every_loader_matches(build_vit, compute_logits(lora))
    with pytest.raises(ValueError, match=r"no weights for .*layers\.2"):
        get_peft_model(build_vit(num_hidden_layers=3), from_lora("old"))


@pytest.mark.requires_version("transformers", "5.27", "modules_to_save in load_adapter")
def test_legacy_vision_language_adapter_loads_with_projector():
    def get_legacy_name(name):
        name = name.replace("model.model.language_model", "model.language_model.model")
        name = name.replace("model.model.vision_tower", "model.vision_tower.vision_model")
        return name.replace("model.model.multi", "model.multi").replace("model.lm_head", "model.language_model.lm_head")

    lora = build_trained_lora(
        build_llava(), target_modules=["q_proj"], modules_to_save=["multi_modal_projector", "lm_head"]
    )
    lora.save_pretrained("old")
    rewrite_adapter("old", make_key_renamer(get_legacy_name), task_type="CAUSAL_LM", auto_mapping=None)
    assert_every_loader_matches(build_llava, compute_logits(lora))


@pytest.mark.parametrize("is_trained", [False, True])
def test_removed_layer_raises_only_if_trained(is_trained):
    lora = build_trained_lora(build_llama(), task_type="CAUSAL_LM")
    lora.save_pretrained("old")
    layer_name = "base_model.model.model.layers.1.shared_attn.v_proj"
    removed_tensors = {
        f"{layer_name}.lora_A.weight": torch.ones(8, 32),
        f"{layer_name}.lora_B.weight": torch.full((32, 8), float(is_trained)),
    }
    rewrite_adapter("old", lambda tensors: tensors | removed_tensors)
    if is_trained:
        with pytest.raises(ValueError, match=r"the model lacks \(model.layers.1.shared_attn.v_proj"):
            get_peft_model(build_llama(), from_lora("old"))
    else:
        assert_every_loader_matches(build_llama, compute_logits(lora))


@pytest.mark.requires_version("transformers", "5.27", "modules_to_save in load_adapter")
@pytest.mark.parametrize(
    ("build_base", "head_name", "layer_name"),
    [
        (lambda: build_llama("SequenceClassification"), "score", "score"),
        (build_roberta, "classifier", "classifier.dense"),
    ],
)
def test_legacy_lora_on_saved_head_loads(build_base, head_name, layer_name):
    """Older PEFT adapted the head and then copied it, and saved the factors of both under three names."""
    lora = build_trained_lora(build_base(), target_modules=["q_proj", "query", layer_name])
    head_module = lora.get_base_model().get_submodule(head_name)
    for parameter in head_module.parameters():
        parameter.data += 0.01
    lora.save_pretrained("old")
    prefix, extra_tensors = f"base_model.model.{head_name}", {}
    for key, tensor in head_module.state_dict().items():
        key = key.replace(".default", "")
        extra_tensors[f"{prefix}.{key}"] = tensor
        if re.search("lora_[AB]", key):
            extra_tensors |= {f"{prefix}.modules_to_save.{key}": tensor, f"{prefix}.original_module.{key}": tensor * 0}
    rewrite_adapter("old", lambda tensors: tensors | extra_tensors, task_type="SEQ_CLS", modules_to_save=[head_name])
    assert_every_loader_matches(build_base, compute_logits(lora))

    rewrite_adapter("old", lambda tensors: {key: tensor for key, tensor in tensors.items() if "base_layer" not in key})
    with pytest.raises(ValueError, match=f"LoRA on {layer_name}.*lacks the layer's own weight"):
        from_lora("old")
