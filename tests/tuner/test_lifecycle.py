"""Convert, train, save, reload, export and merge, compared with PEFT's LoRA."""

import copy
import dataclasses
import json
import shutil
from functools import partial

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM, PeftModel, get_peft_model
from safetensors.torch import load_file

from gola_peft import GOLAConfig, GOLAModel, from_lora, last_penalty, to_lora

from ..cases import CASES, REQUIRES_PADDED_CONV_MERGE
from ..helpers import (
    TOKENS,
    ConvNet,
    build_gola,
    build_llama,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    flatten_ranks,
    get_trainable_parameters,
    list_factors,
    train_model,
)

CASE_MARKS = {
    "conv2d": REQUIRES_PADDED_CONV_MERGE,
    "dora conv2d": REQUIRES_PADDED_CONV_MERGE,
    "own biases": pytest.mark.requires_version("peft", "0.21", "saving bias='lora_only'"),
    "velora": pytest.mark.requires_version("peft", "0.20", "VeLoRA"),
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=CASE_MARKS.get(case, ())) for case in CASES])
def test_saved_exported_and_merged_outputs_match(case, tmp_path):
    build_base, settings = CASES[case]
    lora = build_trained_lora(build_base(), **settings)
    lora.save_pretrained(tmp_path / "lora")
    model = get_peft_model(build_base(), from_lora(tmp_path / "lora"))
    shutil.rmtree(tmp_path / "lora")
    assert isinstance(model.base_model, GOLAModel)
    assert compute_relative_error(compute_outputs(build_base()), compute_outputs(lora)) > 1e-3
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5

    crucial_before, redundant_before = flatten_ranks(model, "crucial"), flatten_ranks(model, "redundant")
    expected = compute_outputs(train_model(model))
    assert torch.equal(flatten_ranks(model, "crucial"), crucial_before)
    assert not torch.equal(flatten_ranks(model, "redundant"), redundant_before)
    assert last_penalty(model) > 0

    model.save_pretrained(tmp_path / "gola")
    for low_cpu_mem_usage in (False, True):
        reloaded_model = PeftModel.from_pretrained(build_base(), tmp_path / "gola", low_cpu_mem_usage=low_cpu_mem_usage)
        assert torch.equal(compute_outputs(reloaded_model), expected)
    for subdirectory, source in (("from-model", model), ("from-folder", tmp_path / "gola")):
        to_lora(source, tmp_path / subdirectory)
        exported_model = PeftModel.from_pretrained(build_base(), tmp_path / subdirectory)
        assert not list_factors(exported_model)
        assert compute_relative_error(compute_outputs(exported_model), expected) < 1e-5

    model.merge_adapter()
    assert compute_relative_error(compute_outputs(model), expected) < 1e-5
    model.unmerge_adapter()
    assert compute_relative_error(compute_outputs(model), expected) < 1e-5
    merged_model = model.merge_and_unload()
    assert not list_factors(merged_model)
    assert compute_relative_error(compute_outputs(merged_model), expected) < 1e-5
    if build_base is not ConvNet:
        merged_model.save_pretrained(tmp_path / "merged")
        assert (
            compute_relative_error(compute_outputs(type(merged_model).from_pretrained(tmp_path / "merged")), expected)
            < 1e-5
        )


@pytest.mark.parametrize("case", ["linear", "embedding", "dora", "lora_bias", "head"])
def test_low_cpu_mem_usage_preserves_weights(case):
    build_base, settings = CASES[case]
    lora = build_trained_lora(build_base(), **settings)
    model = get_peft_model(build_base(), from_lora(lora), low_cpu_mem_usage=True)
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5
    assert last_penalty(train_model(model)) > 0


@pytest.mark.parametrize("case", ["linear", "embedding", "dora"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_base_keeps_adapter_in_float32(case, dtype, tmp_path):
    build_base, settings = CASES[case]
    lora = build_trained_lora(build_base(), **settings)
    lora.save_pretrained(tmp_path, save_embedding_layers=False)
    config = from_lora(tmp_path)
    model = get_peft_model(build_base().to(dtype), config)
    assert torch.equal(flatten_ranks(model, "crucial"), flatten_ranks(get_peft_model(build_base(), config), "crucial"))
    assert {parameter.dtype for parameter in get_trainable_parameters(model)} == {torch.float32}

    uncast_model = get_peft_model(build_base().to(dtype), config, autocast_adapter_dtype=False)
    assert {parameter.dtype for parameter in uncast_model.parameters()} == {dtype}
    assert last_penalty(train_model(uncast_model, 1, torch.optim.SGD(get_trainable_parameters(uncast_model), 0.1))) > 0


def test_unmerge_restores_weight_tying():
    model = build_gola(*CASES["tied output"])
    model.merge_adapter()
    model.unmerge_adapter()
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_bf16_merge_is_as_accurate_as_lora_merge(tmp_path):
    lora = build_trained_lora(build_llama(), target_modules="all-linear")
    lora.save_pretrained(tmp_path)
    merged_models = [
        PeftModel.from_pretrained(build_llama().bfloat16(), tmp_path).merge_and_unload(),
        get_peft_model(build_llama().bfloat16(), from_lora(tmp_path)).merge_and_unload(),
        lora.merge_and_unload(),
    ]
    lora_weights, gola_weights, float32_weights = (
        torch.cat([parameter.detach().float().flatten() for parameter in model.parameters()]) for model in merged_models
    )
    # The ranks are summed in another order.
    assert compute_relative_error(gola_weights, float32_weights) <= compute_relative_error(
        lora_weights, float32_weights
    ) * (1 + 1e-4)


def test_saved_config_and_tensors_follow_format_3(tmp_path):
    build_gola(lora={"r": 16}).save_pretrained(tmp_path)
    saved_config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (saved_config["peft_type"], saved_config["format_version"]) == ("GOLA", 3)
    assert "source_weights" not in saved_config
    layer_name = "model.layers.0.self_attn.q_proj"
    assert sorted(map(int, saved_config["layout"][layer_name].pop("order").split())) == list(range(16))
    assert saved_config["layout"][layer_name] == {
        "in_features": 32,
        "out_features": 32,
        "crucial_ranks": 4,
        "num_groups": 6,
    }
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    assert {
        key.removeprefix(f"base_model.model.{layer_name}."): tensor.shape
        for key, tensor in tensors.items()
        if layer_name in key
    } == {
        "lora_A.crucial": (4, 32),
        "lora_A.redundant": (12, 32),
        "lora_B.crucial": (32, 4),
        "lora_B.redundant": (32, 12),
    }

    (tmp_path / "adapter_config.json").write_text(json.dumps(saved_config | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        PeftModel.from_pretrained(build_llama(), tmp_path)


def test_adapter_loads_without_layout(tmp_path):
    model = build_gola(crucial_ranks=4, num_groups=2)
    model.save_pretrained(tmp_path)
    GOLAConfig(r=8, lora_alpha=16, crucial_ranks=4, num_groups=2).save_pretrained(tmp_path)
    assert torch.equal(compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path)), compute_outputs(model))


@pytest.mark.parametrize(("task_type", "auto_class"), [("CAUSAL_LM", AutoPeftModelForCausalLM), (None, AutoPeftModel)])
def test_auto_classes_load_gola_and_exported_adapters(task_type, auto_class, tmp_path):
    build_llama().save_pretrained(tmp_path / "base")
    model = train_model(
        build_gola(lambda: type(build_llama()).from_pretrained(tmp_path / "base"), {"task_type": task_type})
    )
    model.save_pretrained(tmp_path / "gola")
    to_lora(model, tmp_path / "lora")
    assert torch.equal(compute_outputs(auto_class.from_pretrained(tmp_path / "gola")), compute_outputs(model))
    assert (
        compute_relative_error(compute_outputs(auto_class.from_pretrained(tmp_path / "lora")), compute_outputs(model))
        < 1e-5
    )
    assert model.generate(input_ids=TOKENS, max_new_tokens=2).shape == (8, 12)


def test_config_is_reusable_and_copyable():
    lora = build_trained_lora(build_llama())
    config = from_lora(lora)
    train_model(get_peft_model(build_llama(), config))
    for reused_config in (config, copy.deepcopy(config), dataclasses.replace(config, orth_weight=1.0)):
        assert (
            compute_relative_error(compute_outputs(get_peft_model(build_llama(), reused_config)), compute_outputs(lora))
            < 1e-5
        )
    assert "tensor" not in repr(config)


def test_deep_copy_trains_identically():
    model = build_gola(ConvNet, CASES["conv2d"][1], orth_weight=1.0)
    model_copy = copy.deepcopy(model)
    assert torch.equal(
        flatten_ranks(train_model(model_copy), "redundant"), flatten_ranks(train_model(model), "redundant")
    )
    assert last_penalty(model_copy) == last_penalty(model) > 0


def test_new_adapter_trains_all_ranks_in_groups(tmp_path):
    model = get_peft_model(build_llama(), GOLAConfig(r=8))
    assert torch.equal(compute_outputs(model), compute_outputs(build_llama()))
    assert {(factor.crucial, factor.groups) for factor in list_factors(model)} == {(None, 4)}
    assert sum(map(torch.numel, get_trainable_parameters(model))) == sum(
        map(torch.numel, get_trainable_parameters(build_trained_lora(build_llama())))
    )
    assert last_penalty(train_model(model)) > 0
    model.save_pretrained(tmp_path / "gola")
    to_lora(tmp_path / "gola", tmp_path / "lora")
    for subdirectory in ("gola", "lora"):
        assert (
            compute_relative_error(
                compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path / subdirectory)),
                compute_outputs(model),
            )
            < 1e-5
        )


@pytest.mark.parametrize(
    ("build_base", "settings"),
    [
        (partial(ConvNet, groups=2), {"target_modules": ["point"], "modules_to_save": ["norm"]}),
        (
            build_llama,
            {"target_modules": [], "target_parameters": ["q_proj.weight"], "rank_pattern": {"q_proj.weight": 4}},
        ),
        pytest.param(
            build_llama, {"init_lora_weights": "mica"}, marks=pytest.mark.requires_version("peft", "0.20", "MiCA")
        ),
        pytest.param(
            build_llama, {"kasa_config": {"beta": 0.1}}, marks=pytest.mark.requires_version("peft", "0.21", "KaSA")
        ),
        pytest.param(
            build_llama,
            {"monteclora_config": {"num_samples": 2}},
            marks=pytest.mark.requires_version("peft", "0.20", "MonteCLoRA"),
        ),
    ],
    ids=["grouped", "parameters", "mica", "kasa", "monteclora"],
)
def test_new_adapter_supports_unpartitionable_variants(build_base, settings, tmp_path):
    model = train_model(get_peft_model(build_base(), GOLAConfig(use_rslora=True, **settings)))
    assert last_penalty(model) > 0
    model.save_pretrained(tmp_path / "gola")
    to_lora(model, tmp_path / "lora")
    for subdirectory in ("gola", "lora"):
        assert (
            compute_relative_error(
                compute_outputs(PeftModel.from_pretrained(build_base(), tmp_path / subdirectory)),
                compute_outputs(model),
            )
            < 1e-5
        )


@pytest.mark.parametrize(("rank", "expected_alpha"), [(16, 32), (12, 24), (9, 9)])
def test_export_has_integer_alpha_after_rank_expansion(rank, expected_alpha, tmp_path):
    """Ollama reads `lora_alpha` as an integer."""
    model = build_gola(lora={"lora_alpha": 3} if rank == 9 else {}, r=rank)
    to_lora(model, tmp_path)
    saved_alpha = json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"]
    assert (type(saved_alpha), saved_alpha) == (int, expected_alpha)
    assert (
        compute_relative_error(
            compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path)), compute_outputs(model)
        )
        < 1e-5
    )


def test_export_has_uniform_rank_and_scale(tmp_path):
    """vLLM and llama.cpp do not support per-layer scales, and llama.cpp does not support rsLoRA."""
    to_lora(build_gola(lora=CASES["rslora"][1]), tmp_path)
    saved_config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (saved_config["peft_type"], saved_config["r"], saved_config["lora_alpha"]) == ("LORA", 16, 16)
    assert not any(saved_config[key] for key in ("use_rslora", "rank_pattern", "alpha_pattern"))
    assert not saved_config.keys() & {"crucial_ranks", "layout", "format_version"}
    for key, tensor in load_file(tmp_path / "adapter_model.safetensors").items():
        assert key.startswith("base_model.model.") and key.endswith((".lora_A.weight", ".lora_B.weight"))
        assert tensor.shape[".lora_B." in key] == 16


def test_adapted_layer_prints_as_peft_layer():
    assert "(q_proj): lora.Linear(" in repr(build_gola())
