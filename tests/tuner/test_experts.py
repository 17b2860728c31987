"""LoRAs on fused mixture-of-experts weights, compared with PEFT's LoRA."""

import copy
import json
from collections import OrderedDict
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers.integrations.peft
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import ParamWrapper
from safetensors.torch import load_file, save_file
from transformers import Trainer

from gola_peft import GOLAConfig, drift, from_lora, last_penalty, orthogonal_loss, repartition, to_lora
from gola_peft.layers.experts import PartitionedExpertWeight
from gola_peft_cli import main

from ..architectures import build_gpt_oss, build_mixtral, build_qwen2_moe, build_qwen3_moe
from ..helpers import (
    TOKENS,
    build_gola,
    build_llama,
    build_trained_lora,
    compute_literal_term,
    compute_outputs,
    compute_relative_error,
    flatten_ranks,
    list_factors,
    snapshot_state,
    train_model,
)
from ..trainers import TOKEN_DATASET, build_training_arguments

EXPERT_TARGETS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PER_LAYER_SCALES = {"rank_pattern": {"experts.gate_up_proj": 6}, "alpha_pattern": {"down_proj": 5}, "use_rslora": True}
CASES = {
    "mixtral": (build_mixtral, EXPERT_TARGETS),
    "qwen3": (build_qwen3_moe, EXPERT_TARGETS | PER_LAYER_SCALES | {"target_modules": ["q_proj"]}),
    "gpt-oss": (build_gpt_oss, EXPERT_TARGETS | PER_LAYER_SCALES),
    "one block": (build_gpt_oss, {"target_modules": ["v_proj"], "target_parameters": ["1.mlp.experts.down_proj"]}),
    "all linear": (build_mixtral, {"target_modules": "all-linear"}),
    "shared experts": (build_qwen2_moe, {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "attention only": (build_mixtral, {"target_modules": ["q_proj"]}),
    "2d parameter": (
        build_llama,
        {"target_modules": [], "target_parameters": ["v_proj.weight"], "rank_pattern": {"weight": 4}},
    ),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_outputs_match(model, expected_model):
    assert compute_relative_error(compute_outputs(model), compute_outputs(expected_model)) < 1e-5


def list_expert_factors(model):
    factors = [factor for factor in list_factors(model) if isinstance(factor, PartitionedExpertWeight)]
    assert factors
    return factors


def is_expert_a_on_outputs():
    """Return whether the installed PEFT puts an expert's A factor on the output side, as early releases do."""
    layer = build_trained_lora(build_mixtral(), **EXPERT_TARGETS).base_model.model.model.layers[0].mlp.experts
    return layer.out_features != 16


@pytest.mark.excludes_version("peft", "0.19", "cannot load a LoRA into fused experts")
@pytest.mark.parametrize("case", CASES)
def test_expert_adapter_converts_trains_saves_exports_and_merges(case):
    build_base, settings = CASES[case]
    lora = build_trained_lora(build_base(), **settings)
    lora.save_pretrained("lora")
    assert compute_relative_error(compute_outputs(lora), compute_outputs(build_base())) > 0.01
    assert_outputs_match(get_peft_model(build_base(), from_lora(lora, r=20)), lora)
    model = get_peft_model(build_base(), from_lora("lora"))
    assert_outputs_match(model, lora)
    crucial_before = flatten_ranks(model, "crucial")
    assert compute_relative_error(compute_outputs(train_model(model)), compute_outputs(lora)) > 0.01
    assert torch.equal(flatten_ranks(model, "crucial"), crucial_before) and last_penalty(model) > 0
    model.save_pretrained("gola")
    to_lora(model, "export")
    for directory in ("gola", "export"):
        assert_outputs_match(PeftModel.from_pretrained(build_base(), directory), model)
    assert_outputs_match(PeftModel.from_pretrained(build_base(), "gola", low_cpu_mem_usage=True), model)
    assert_outputs_match(copy.deepcopy(model).merge_and_unload(), model)


@pytest.mark.excludes_version("peft", "0.19", "cannot load a LoRA into fused experts")
@pytest.mark.parametrize("case", ["qwen3", "gpt-oss", "all linear"])
def test_cli_commands_preserve_expert_outputs(case, capsys):
    build_base, settings = CASES[case]
    build_base().save_pretrained("base")
    load_model = type(build_base()).from_pretrained
    lora = build_trained_lora(load_model("base"), **settings)
    lora.save_pretrained("lora")
    for command_line in (
        "convert lora gola --rank 20",
        "export gola export",
        "merge gola merged",
        "merge lora as-lora",
    ):
        assert main(command_line.split()) == 0
    for model in (PeftModel.from_pretrained(build_base(), "export"), load_model("merged"), load_model("as-lora")):
        assert_outputs_match(model, lora)
    capsys.readouterr()
    assert main(["inspect", "gola", "--against", "lora", "--json"]) == 0
    for layer_metrics in json.loads(capsys.readouterr().out)["layers"].values():
        assert (
            layer_metrics["rank"] == 20 and layer_metrics["change"] < 1e-6 and 1 < layer_metrics["effective_rank"] <= 16
        )


@pytest.mark.excludes_version("peft", "0.19", "cannot load a LoRA into fused experts")
def test_transformers_load_adapter_matches_or_raises(monkeypatch):
    (model := build_gola(build_qwen3_moe, CASES["qwen3"][1])).save_pretrained("gola")
    loaded_model = build_qwen3_moe()
    if hasattr(transformers.integrations.peft, "patch_moe_parameter_targeting"):
        monkeypatch.setattr(ParamWrapper, "update_layer", ParamWrapper.update_layer)  # to undo that patch afterwards
        with pytest.raises(ValueError, match=r"use PeftModel\.from_pretrained"):
            loaded_model.load_adapter("gola")
    else:
        loaded_model.load_adapter("gola")
        assert_outputs_match(loaded_model, model)


def test_inspect_averages_metrics_over_experts(capsys):
    lora, later_lora = (
        build_trained_lora(build_mixtral(), **EXPERT_TARGETS),
        build_trained_lora(build_mixtral(), seed=2, **EXPERT_TARGETS),
    )
    lora.save_pretrained("lora")
    later_lora.save_pretrained("later")
    assert main(["inspect", "later", "--against", "lora", "--json"]) == 0
    layer_metrics = json.loads(capsys.readouterr().out)["layers"][layer_name := "model.layers.0.mlp.experts"]
    initial_delta, later_delta = (
        peft_model.get_base_model().get_submodule(layer_name).get_delta_weight("default")
        for peft_model in (lora, later_lora)
    )
    singular_values = torch.linalg.svdvals(later_delta.detach())[:, :8]
    entropy = torch.special.entr(singular_values / singular_values.sum(1, keepdim=True)).sum(1)
    assert (layer_metrics["change"], layer_metrics["effective_rank"]) == pytest.approx(
        (compute_relative_error(later_delta, initial_delta), float(entropy.exp().mean())), 1e-4
    )


def test_inspect_plots_experts():
    pytest.importorskip("matplotlib")
    build_trained_lora(build_mixtral(), **EXPERT_TARGETS).save_pretrained("lora")
    assert main(["inspect", "lora", "--plot", "ranks.svg"]) == 0
    assert "one expert" in Path("ranks.svg").read_text()


def test_lora_converts_on_its_own_base_after_forward_pass():
    """PEFT registers a parameter again after each pass, and the parameter order determines the wrapper order."""
    lora = build_trained_lora(build_gpt_oss(), **CASES["gpt-oss"][1])
    outputs_before, config = compute_outputs(lora), from_lora(lora)
    assert compute_relative_error(compute_outputs(get_peft_model(lora.unload(), config)), outputs_before) < 1e-5


def test_each_expert_freezes_its_largest_ranks():
    lora, largest_ranks = build_trained_lora(build_mixtral(), **EXPERT_TARGETS), {0: [1, 6], 1: [0, 3], 2: [4, 7]}
    lora_b = lora.base_model.model.model.layers[0].mlp.experts.lora_B["default"].weight.data.view(-1, 8, 3)
    for expert_index, rank_indices in largest_ranks.items():
        lora_b[:, rank_indices, expert_index] *= 10
    model = get_peft_model(build_mixtral(), from_lora(lora))
    weights_before = [factor.redundant.clone() for factor in list_expert_factors(model)]
    factor = train_model(model).base_model.model.model.layers[0].mlp.experts.lora_B["default"]
    for expert_index, rank_indices in largest_ranks.items():
        assert sorted(factor.weight.view(-1, 8, 3)[:, :2, expert_index].T.tolist()) == sorted(
            lora_b[:, rank_indices, expert_index].T.tolist()
        )
    assert all(
        (expert_factor.redundant != weight_before).all()
        for expert_factor, weight_before in zip(list_expert_factors(model), weights_before, strict=True)
    )
    with pytest.raises(RuntimeError, match="would be lost"):
        factor.weight.data.zero_()


def test_penalty_is_mean_over_experts():
    model = build_gola(build_mixtral, EXPERT_TARGETS, num_groups=2, orth_weight=0.5)
    weights = [factor.redundant for factor in list_expert_factors(model)]
    terms = [
        compute_literal_term(weight, factor.axis, 2, 0, 1)
        for factor in list_expert_factors(model)
        for weight in factor.redundant.unbind(2)
    ]
    expected, actual = 0.5 * torch.stack(terms).mean(), orthogonal_loss(model)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, weights), torch.autograd.grad(expected, weights))


@pytest.mark.parametrize("case", ["mixtral", "qwen3", "gpt-oss"])
def test_replay_reduces_expert_drift(case):
    build_base, settings = CASES[case]

    def measure_drift(rehearsal_weight):
        model = build_gola(build_base, settings, calibration=[{"input_ids": TOKENS}])
        assert_outputs_match(model, build_trained_lora(build_base(), **settings))
        model.peft_config["default"].rehearsal_weight = rehearsal_weight
        return drift(train_model(model, 8))

    assert measure_drift(4) < 0.7 * measure_drift(0)


def test_trainer_resume_reproduces_uninterrupted_expert_weights():
    def run_training(output_directory, checkpoint=None):
        model = build_gola(build_qwen3_moe, CASES["qwen3"][1], calibration=[{"input_ids": TOKENS}])
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True}
        Trainer(
            model,
            build_training_arguments(output_directory, optim="adamw_torch", learning_rate=1e-2, **settings),
            None,
            TOKEN_DATASET,
        ).train(checkpoint)
        return flatten_ranks(model, "redundant")

    assert torch.equal(run_training("uninterrupted"), run_training("resumed", "uninterrupted/checkpoint-2"))


@pytest.mark.excludes_version("peft", "0.19", "cannot load a LoRA into fused experts")
@pytest.mark.parametrize("case", ["gpt-oss", "all linear"])
def test_new_adapter_matches_lora_targets_and_repartitions(case):
    build_base, settings = CASES[case]
    model = get_peft_model(build_base(), GOLAConfig(**copy.deepcopy(settings)))
    lora = get_peft_model(build_base(), LoraConfig(**copy.deepcopy(settings)))
    assert model.get_nb_trainable_parameters() == lora.get_nb_trainable_parameters()
    outputs_before = compute_outputs(train_model(model))
    model.save_pretrained("new")
    to_lora("new", "export")
    repartition(model)
    assert all(factor.crucial_ranks for factor in list_factors(model))
    for candidate_model in (
        model,
        *(PeftModel.from_pretrained(build_base(), directory) for directory in ("new", "export")),
    ):
        assert compute_relative_error(compute_outputs(candidate_model), outputs_before) < 1e-5


def test_experts_train_on_bfloat16_base():
    def build_base():
        return build_gpt_oss().bfloat16()

    model = build_gola(build_base, EXPERT_TARGETS)
    assert (
        compute_relative_error(
            compute_outputs(model), compute_outputs(build_trained_lora(build_base(), **EXPERT_TARGETS))
        )
        < 2**-7
    )
    assert last_penalty(train_model(model, 1)) > 0 and flatten_ranks(model, "redundant").dtype == torch.float32


def assert_injection_rejected(base, config, message):
    state_before = snapshot_state(base)
    with pytest.raises(ValueError, match=message):
        get_peft_model(base, config)
    assert snapshot_state(base) == state_before


def test_transposed_square_experts_raise():
    build_base = partial(build_mixtral, intermediate_size=16)
    build_trained_lora(build_base(), target_modules=[], target_parameters=["experts.down_proj"]).save_pretrained("lora")
    config_path, other_version = Path("lora/adapter_config.json"), "0.22.0" if is_expert_a_on_outputs() else "0.18.1"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"peft_version": other_version}))
    assert_injection_rejected(build_base(), from_lora("lora"), "with swapped features")


def test_expert_count_mismatch_raises():
    assert_injection_rejected(
        build_mixtral(num_local_experts=4),
        from_lora(build_trained_lora(build_mixtral(), **EXPERT_TARGETS)),
        "does not fit",
    )


def test_ambiguous_target_parameters_raise():
    target_parameters = ["experts.down_proj", "experts.down_proj_bias"]
    lora = build_trained_lora(
        build_gpt_oss(), target_modules=[], target_parameters=target_parameters, alpha_pattern={"down_proj": 3}
    )
    with pytest.raises(ValueError, match="do not distinguish them"):
        from_lora(lora)


UNFUSED_MODULE_NAMES = {  # the block's name in transformers 4, and those of its gate, up and down projections
    build_mixtral: ("block_sparse_moe", ["w1", "w3", "w2"]),
    build_qwen3_moe: ("mlp", ["gate_proj", "up_proj", "down_proj"]),
}


@torch.no_grad()
def save_unfused_lora(build_base, projection_indices=(0, 1, 2), **settings):
    """Write a LoRA with a layer for each expert, and return the base with its updates added."""
    (block_name, projection_names), model, tensors = UNFUSED_MODULE_NAMES[build_base], build_base(), {}
    config = LoraConfig(
        target_modules=[
            "q_proj",
            "gate",
            *(projection_names[projection_index] for projection_index in projection_indices),
        ],
        lora_alpha=12,
        **settings,
    )
    for index, layer in enumerate(model.model.layers):
        weights = {"self_attn.q_proj": layer.self_attn.q_proj.weight, f"{block_name}.gate": layer.mlp.gate.weight}
        for expert_index, down_weight in enumerate(layer.mlp.experts.down_proj):
            projections = (*layer.mlp.experts.gate_up_proj[expert_index].chunk(2), down_weight)
            weights |= {
                f"{block_name}.experts.{expert_index}.{projection_names[projection_index]}": projections[
                    projection_index
                ]
                for projection_index in projection_indices
            }
        for layer_name, weight in weights.items():
            lora_a, lora_b = 0.1 * torch.randn(8, weight.shape[1]), 0.1 * torch.randn(len(weight), 8)
            weight += 12 / (8**0.5 if config.use_rslora else 8) * lora_b @ lora_a
            prefix = f"base_model.model.model.layers.{index}.{layer_name}"
            tensors |= {f"{prefix}.lora_A.weight": lora_a, f"{prefix}.lora_B.weight": lora_b}
    config.peft_version = "0.15.0"
    config.save_pretrained("lora")
    save_file(tensors, "lora/adapter_model.safetensors")
    return model


@pytest.mark.excludes_version("peft", "0.19", "cannot load a LoRA into fused experts")
@pytest.mark.parametrize(
    ("build_base", "settings"),
    [
        (build_mixtral, {}),
        (build_qwen3_moe, {}),
        (build_qwen3_moe, {"use_rslora": True}),
        (build_mixtral, {"projection_indices": (0, 1)}),
    ],
)
def test_per_expert_lora_layers_are_fused(build_base, settings):
    expected = save_unfused_lora(build_base, **settings)
    if is_expert_a_on_outputs():
        assert_injection_rejected(build_base(), from_lora("lora"), "with swapped features")
        return
    if not settings:
        assert_outputs_match(PeftModel.from_pretrained(build_base(), "lora"), expected)
    build_base().save_pretrained("base")
    for command_line in ("convert lora converted", "merge lora merged --base base"):
        assert main(command_line.split()) == 0
    assert_outputs_match(PeftModel.from_pretrained(build_base(), "converted"), expected)
    assert_outputs_match(type(expected).from_pretrained("merged"), expected)
    model = get_peft_model(build_base(), from_lora("lora", calibration=[{"input_ids": TOKENS}]))
    assert_outputs_match(model, expected)
    train_model(model).save_pretrained("gola")
    to_lora(model, "export")
    for directory in ("gola", "export"):
        assert_outputs_match(PeftModel.from_pretrained(build_base(), directory), model)


def test_fusing_preserves_crucial_ranks_and_groups():
    if is_expert_a_on_outputs():
        pytest.skip("this PEFT cannot hold such a LoRA")
    save_unfused_lora(build_qwen3_moe)
    assert main(["convert", "lora", "gola"]) == 0
    saved_tensors, layer_name = (
        load_file("gola/adapter_model.safetensors"),
        "base_model.model.model.layers.1.mlp.experts",
    )
    lora_a = PeftModel.from_pretrained(build_qwen3_moe(), "gola").get_submodule(
        f"{layer_name}.base_layer.lora_A.default"
    )
    for part, group_count in (("crucial", 1), ("redundant", lora_a.groups)):
        gate_groups, up_groups = (
            saved_tensors[f"{layer_name}.2.{projection}.lora_A.{part}"].chunk(group_count)
            for projection in ("gate_proj", "up_proj")
        )
        assert torch.equal(
            getattr(lora_a, part)[..., 2],
            torch.cat([group for pair in zip(gate_groups, up_groups, strict=True) for group in pair]),
        )


def test_unfused_experts_keep_separate_layers():
    def build_base():
        model = build_llama()
        for layer in model.model.layers:
            experts = torch.nn.Sequential(layer.mlp, copy.deepcopy(layer.mlp))
            layer.mlp = torch.nn.Sequential(OrderedDict(experts=experts))
        return model

    lora = build_trained_lora(build_base(), target_modules=["gate_proj", "down_proj"], lora_dropout=0.1)
    model = get_peft_model(build_base(), from_lora(lora))
    assert_outputs_match(model, lora)
    assert [factor.redundant.ndim for factor in list_factors(model)] == [2] * 16


@pytest.mark.parametrize(
    ("settings", "message"), [({"projection_indices": (0, 2)}, "only some"), ({"lora_dropout": 0.1}, "lora_dropout=0")]
)
def test_unfusable_lora_raises(settings, message):
    save_unfused_lora(build_mixtral, **settings)
    assert_injection_rejected(build_mixtral(), from_lora("lora"), message)
