"""Mismatched bases and unsupported settings raise a specific error, and leave the model unchanged."""

import re
from functools import partial

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model
from peft.utils.hotswap import hotswap_adapter
from safetensors.torch import load_file, save_file

from gola_peft import GOLAConfig, from_lora, to_lora
from gola_peft_cli import main

from ..helpers import (
    ConvNet,
    build_gola,
    build_gpt2,
    build_llama,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    snapshot_state,
)


def assert_raises_without_mutation(model, message, operation):
    state_before = snapshot_state(model)
    with pytest.raises(ValueError, match=message):
        operation(model)
    assert snapshot_state(model) == state_before


MISMATCHED_BASES = {
    "fewer blocks": (partial(build_llama, num_hidden_layers=1), r"the model lacks \(model.layers.1.self_attn.q_proj"),
    "more blocks": (partial(build_llama, num_hidden_layers=3), r"no weights for .*model.layers.2.self_attn.q_proj"),
    "larger hidden size": (partial(build_llama, hidden_size=48), "maps 32 to 32 features in the adapter, and 48 to 48"),
    "different architecture": (build_gpt2, "the model lacks"),
}


@pytest.mark.parametrize("case", MISMATCHED_BASES)
def test_mismatched_base_raises(case, tmp_path):
    build_base, message = MISMATCHED_BASES[case]
    config = from_lora(build_trained_lora(build_llama()))
    assert_raises_without_mutation(build_base(), message, lambda model: get_peft_model(model, config))
    assert_raises_without_mutation(build_base(), message, lambda model: model.add_adapter(config))
    get_peft_model(build_llama(), config).save_pretrained(tmp_path)
    assert_raises_without_mutation(build_base(), message, lambda model: PeftModel.from_pretrained(model, tmp_path))


def test_unused_or_missing_head_tensors_raise():
    build_classifier = partial(build_llama, "SequenceClassification")
    config = from_lora(build_trained_lora(build_classifier(), modules_to_save=["score"], bias="all"))
    assert_raises_without_mutation(
        build_llama(), r"no parameter of the model \(score.weight", lambda model: get_peft_model(model, config)
    )
    config = from_lora(build_trained_lora(build_llama(), modules_to_save=["score"]))
    assert_raises_without_mutation(
        build_classifier(), r"lacks tensors .*score.weight", lambda model: get_peft_model(model, config)
    )


def test_failed_add_adapter_preserves_existing_adapter():
    model, config = build_gola(), from_lora(build_trained_lora(build_llama(hidden_size=48)))
    assert_raises_without_mutation(model, "features", lambda model: model.add_adapter("second", config))
    model.add_adapter("second", from_lora(build_trained_lora(build_llama(), seed=2)))
    model.set_adapter("second")
    assert (
        compute_relative_error(compute_outputs(model), compute_outputs(build_trained_lora(build_llama(), seed=2)))
        < 1e-5
    )


@pytest.mark.parametrize("use_inner_model", [False, True])
def test_wrapping_adapted_model_raises(use_inner_model):
    lora = build_trained_lora(build_llama())
    assert_raises_without_mutation(
        lora.get_base_model() if use_inner_model else lora,
        "would be lost",
        lambda model: get_peft_model(model, GOLAConfig()),
    )


def build_mamba():
    return transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1))


@pytest.mark.parametrize(
    ("build_base", "settings", "message"),
    [
        (build_llama, {"crucial_ranks": 2}, "from_lora"),
        (build_llama, {"num_groups": 3}, r"one of \[2, 4, 8\]"),
        (build_llama, {"r": 1}, "r=3 or more"),
        (build_mamba, {"target_modules": ["out_proj"]}, "Mamba"),
        pytest.param(
            partial(build_llama, tie_word_embeddings=True),
            {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
            "ensure_weight_tying",
            marks=pytest.mark.requires_version("peft", "0.19", "tying targeted embeddings"),
        ),
    ],
)
def test_unsupported_config_raises_on_injection(build_base, settings, message):
    assert_raises_without_mutation(build_base(), message, lambda model: get_peft_model(model, GOLAConfig(**settings)))


def test_hot_swapping_raises(tmp_path):
    build_gola().save_pretrained(tmp_path)
    assert_raises_without_mutation(
        build_gola(), "Hotswapping only supports", lambda model: hotswap_adapter(model, tmp_path, "default")
    )


def test_mixed_model_raises():
    assert_raises_without_mutation(build_llama(), "GOLA", lambda model: get_peft_model(model, GOLAConfig(), mixed=True))


@pytest.mark.parametrize(
    "setting",
    [
        {"crucial_ranks": -1},
        {"num_groups": 1},
        {"num_groups": 2.0},
        {"orth_weight": float("nan")},
        {"orth_weight": "1e-3"},
        {"orth_channels": 0},
        {"orth_pairs": None},
        {"orth_sides": "AB"},
        {"seed": -1},
        {"init_lora_weights": "pissa"},
        {"use_qalora": True},
        {"layer_replication": [(0, 1)]},
    ],
    ids=str,
)
def test_invalid_setting_raises_with_parameter_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        GOLAConfig(**setting)


def test_overrides_that_invalidate_scale_or_partition_raise():
    lora = build_trained_lora(build_llama())
    with pytest.raises(ValueError, match="lora_alpha"):
        from_lora(lora, lora_alpha=1)
    with pytest.raises(ValueError, match=r"q_proj: r=8 .* one of \[2, 3, 6\]"):
        from_lora(lora, crucial_ranks=2, num_groups=8)
    config = from_lora(lora)
    config.num_groups = 2
    assert_raises_without_mutation(
        build_llama(), "Pass other values to from_lora", lambda model: get_peft_model(model, config)
    )


def test_loading_lora_or_incomplete_weights_raises(tmp_path):
    model = build_gola()
    build_trained_lora(build_llama()).save_pretrained(tmp_path)
    assert_raises_without_mutation(model, "plain LoRA weights", lambda model: model.load_adapter(tmp_path, "default"))
    model.save_pretrained(tmp_path)
    weights_path = tmp_path / "adapter_model.safetensors"
    save_file(
        {key: torch.clone(tensor) for key, tensor in load_file(weights_path).items() if "B.crucial" not in key},
        weights_path,
    )
    assert_raises_without_mutation(
        model, r"Missing: .*lora_B.crucial", lambda model: model.load_adapter(tmp_path, "default")
    )


@pytest.mark.parametrize("missing_pattern", ["crucial", r"1\.self_attn\.v_proj.*crucial", "wte", "score"])
def test_checkpoint_with_missing_tensors_raises_in_every_loader(missing_pattern, tmp_path, capsys):
    """ZeRO-3 saves only trainable parameters."""
    build_base = build_gpt2 if missing_pattern == "wte" else partial(build_llama, "SequenceClassification")
    lora = build_trained_lora(build_base(), modules_to_save=["score"] if missing_pattern == "score" else None)
    lora.save_pretrained(tmp_path / "lora", save_embedding_layers=missing_pattern == "wte")
    get_peft_model(build_base(), from_lora(tmp_path / "lora")).save_pretrained(directory := tmp_path / "gola")
    weights_path = directory / "adapter_model.safetensors"
    save_file(
        {key: tensor.clone() for key, tensor in load_file(weights_path).items() if not re.search(missing_pattern, key)},
        weights_path,
    )
    with pytest.raises(ValueError, match="frozen tensors"):
        PeftModel.from_pretrained(build_base(), directory)
    if missing_pattern != "wte":
        with pytest.raises(ValueError, match="frozen tensors"):
            build_base().load_adapter(str(directory))
    if missing_pattern == "score":
        return  # without the base, it is unknown whether an entry of `modules_to_save` matches a module
    with pytest.raises(ValueError, match="frozen tensors"):
        to_lora(directory, tmp_path / "out")
    for command in (
        ["export", directory, tmp_path / "out"],
        ["merge", directory, tmp_path / "out"],
        ["inspect", directory],
    ):
        assert main(list(map(str, command))) == 1
        assert "frozen tensors" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_grouped_convolution_lora_raises():
    with pytest.raises(ValueError, match=r"point .*grouped convolution"):
        from_lora(build_trained_lora(ConvNet(groups=2), target_modules=["conv", "point"]))
