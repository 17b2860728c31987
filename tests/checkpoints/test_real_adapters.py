"""Published adapters on their pretrained bases, and reference values from the GOLA authors' implementation."""

import json

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file

from gola_peft import from_lora, to_lora
from gola_peft.ops.orthogonality import compute_term_gradients

from ..helpers import TOKENS, compute_relative_error, flatten_ranks, get_trainable_parameters

MINILM_ADAPTER = "minilm-banking-r64-bf16"
GPT2_BASE = ("AutoModelForSequenceClassification", "openai-community/gpt2", {"pad_token_id": 0})
BASES = {
    "gpt2-cls-r8-bin": GPT2_BASE,
    "gpt2-cls-r8-cproj": GPT2_BASE,
    "distilbert-cls-r8": ("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased", {}),
    MINILM_ADAPTER: ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", {}),
    "vit-r16-head": (
        "AutoModelForImageClassification",
        "google/vit-base-patch16-224",
        {"num_labels": 7, "ignore_mismatched_sizes": True},
    ),
}
CASE_MARKS = {
    "vit-r16-head": pytest.mark.requires_version("transformers", "5.17", "the current module names of vision models")
}


def load_base(adapter_name):
    auto_class, repository, settings = BASES[adapter_name]
    return getattr(transformers, auto_class).from_pretrained(repository, **settings)


def run_forward(model):
    if model.config.model_type == "vit":
        return model(pixel_values=torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)))[0]
    return model(input_ids=TOKENS[:2] + 2000)[0]


def load_reference_model(adapter_name, directory):
    if adapter_name != "vit-r16-head":
        return PeftModel.from_pretrained(load_base(adapter_name), directory)
    # PEFT no longer matches this adapter's module names, so merge it manually. Its scale is 1.
    model, tensors = load_base(adapter_name), load_file(directory / "adapter_model.safetensors")
    for index, block in enumerate(model.vit.layers):
        for old_name, layer in (("query", block.attention.q_proj), ("value", block.attention.v_proj)):
            key = f"base_model.model.vit.encoder.layer.{index}.attention.attention.{old_name}"
            layer.weight.data += tensors[f"{key}.lora_B.weight"] @ tensors[f"{key}.lora_A.weight"]
    model.classifier.load_state_dict({key: tensors[f"base_model.model.classifier.{key}"] for key in ("weight", "bias")})
    return model


@pytest.mark.parametrize(
    "adapter_name", [pytest.param(adapter_name, marks=CASE_MARKS.get(adapter_name, ())) for adapter_name in BASES]
)
def test_published_adapter_converts_trains_and_exports(adapter_name, shared_data, tmp_path):
    directory = shared_data / "adapters" / adapter_name
    model = get_peft_model(load_base(adapter_name), from_lora(directory))
    initial_outputs = run_forward(model.eval())
    assert compute_relative_error(initial_outputs, run_forward(load_reference_model(adapter_name, directory))) < 1e-5

    crucial_before = flatten_ranks(model, "crucial")
    run_forward(model.train()).sin().mean().backward()
    torch.optim.AdamW(model.parameters(), 1e-4).step()
    assert torch.equal(flatten_ranks(model, "crucial"), crucial_before)
    model.save_pretrained(tmp_path / "gola")
    to_lora(model, tmp_path / "lora")
    with torch.no_grad():
        expected = run_forward(model.eval())
        assert compute_relative_error(expected, initial_outputs) > 1e-4
        for subdirectory in ("gola", "lora"):
            assert (
                compute_relative_error(
                    run_forward(PeftModel.from_pretrained(load_base(adapter_name), tmp_path / subdirectory)), expected
                )
                < 1e-5
            )
        assert compute_relative_error(run_forward(model.merge_and_unload()), expected) < 1e-5


def test_partition_and_penalty_match_reference_implementation(shared_data):
    directory = shared_data / "adapters" / MINILM_ADAPTER
    reference_layers = json.loads((shared_data / "golden" / "minilm-partition.json").read_text())
    source_tensors = {key: tensor.float() for key, tensor in load_file(directory / "adapter_model.safetensors").items()}
    model = get_peft_model(load_base(MINILM_ADAPTER), from_lora(directory))
    assert len(reference_layers) == 36
    assert sum(map(torch.numel, get_trainable_parameters(model))) == 0.75 * sum(
        map(torch.numel, source_tensors.values())
    )

    inertia = 0
    for layer_name, expected in reference_layers.items():
        layer = model.get_base_model().get_submodule(layer_name)
        lora_a, lora_b = (source_tensors[f"base_model.model.{layer_name}.lora_{side}.weight"] for side in "AB")
        assert torch.equal(layer.lora_A["default"].crucial, lora_a[expected["crucial"]])
        assert torch.equal(layer.lora_B["default"].crucial, lora_b[:, expected["crucial"]])
        groups = layer.lora_B["default"].redundant.detach().T.reshape(8, 6, -1)
        inertia += (groups - groups.mean(1, keepdim=True)).square().sum()

        rank_order = torch.tensor(expected["groups"]).flatten()
        group_pairs = [
            torch.stack(weight.split(6, axis)[:2])[:, None]
            for axis, weight in enumerate((lora_a[rank_order], lora_b[:, rank_order]))
        ]
        penalties = [float(compute_term_gradients(pair, axis, 1, None, 0)[1]) for axis, pair in enumerate(group_pairs)]
        assert penalties == pytest.approx([expected[f"penalty_{side}_groups_0_1"] for side in "AB"], rel=1e-5)
    assert inertia <= 1.01 * sum(layer["inertia"] for layer in reference_layers.values())
