"""Adapters saved by earlier releases still load completely. The files in data/ are never regenerated."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn

from gola_peft import drift, from_lora, last_penalty, repartition, to_lora

from ..helpers import (
    TOKENS,
    build_gola,
    build_llama,
    compute_outputs,
    compute_relative_error,
    get_state,
    list_factors,
    train_model,
)

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
INPUTS = torch.arange(48.0).view(4, 12).cos()
CALIBRATION_INPUTS = torch.arange(768.0).view(64, 12).square().sin()  # those of the format 3 adapter


def build_base():
    model = nn.Sequential(nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 9), nn.Linear(9, 2))
    for parameter in model.parameters():
        parameter.data = torch.arange(float(parameter.numel())).sin().view(parameter.shape) / 3
    return model


def build_small_llama():
    model = build_llama(hidden_size=16, num_hidden_layers=1)
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()).square() % 17 - 8.0).div(8).view(parameter.shape) / 3
    return model


@pytest.mark.parametrize("variant", ["converted", "calibrated"])
@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_saved_format_loads_exports_and_trains(format_version, variant, tmp_path):
    fixture_name = f"format-{format_version}-{variant}"
    expected = load_file(DATA_DIRECTORY / fixture_name / "outputs.safetensors")["outputs"]
    model = PeftModel.from_pretrained(build_base(), DATA_DIRECTORY / fixture_name, is_trainable=True)
    assert compute_relative_error(model(INPUTS), expected) < 1e-5
    assert [(factor.crucial_ranks, factor.groups) for factor in list_factors(model)] == [(2, 3)] * 4
    to_lora(DATA_DIRECTORY / fixture_name, tmp_path)
    assert compute_relative_error(PeftModel.from_pretrained(build_base(), tmp_path)(INPUTS), expected) < 1e-5
    model(INPUTS).sum().backward()
    if variant == "calibrated":
        with pytest.raises(RuntimeError, match="replay_buffer="):
            torch.optim.SGD(model.parameters()).step()
        repartition(model, [{"input": CALIBRATION_INPUTS}])
        model(INPUTS).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert last_penalty(model) > 0


def test_format_1_projector_is_applied_and_not_saved_again(tmp_path):
    saved_tensors = load_file(DATA_DIRECTORY / "format-1-calibrated" / "adapter_model.safetensors")
    directions = saved_tensors["base_model.model.0.lora_A.directions"]
    model = PeftModel.from_pretrained(build_base(), DATA_DIRECTORY / "format-1-calibrated", is_trainable=True)
    lora_a = list_factors(model)[0]
    model(INPUTS).sum().backward()
    expected, weight_before = -lora_a.redundant.grad.clone(), lora_a.redundant.detach().clone()
    for _ in range(2):  # the projector applies to the gradient, and then to the update
        expected -= expected @ directions.T @ directions
    model.peft_config["default"].orth_weight = model.peft_config["default"].rehearsal_weight = 0
    torch.optim.SGD(model.parameters(), 1).step()
    assert compute_relative_error(lora_a.redundant - weight_before, expected) < 1e-4

    model.save_pretrained(tmp_path)
    reloaded_model = PeftModel.from_pretrained(build_base(), tmp_path)
    assert torch.equal(reloaded_model(INPUTS), model(INPUTS))
    assert list_factors(reloaded_model)[0].directions is None
    assert len(get_state(reloaded_model).calibration_ids) == 1


def test_format_2_restores_its_projector_and_step():
    saved_tensors = load_file(DATA_DIRECTORY / "format-2-calibrated" / "adapter_model.safetensors")
    model = PeftModel.from_pretrained(build_base(), DATA_DIRECTORY / "format-2-calibrated", is_trainable=True)
    lora_a, prefix = list_factors(model)[0], "base_model.model.0.lora_A."
    torch.testing.assert_close(lora_a.energies, saved_tensors[f"{prefix}energies"])
    assert torch.cosine_similarity(lora_a.directions, saved_tensors[f"{prefix}directions"].float()).abs().min() > 0.999
    assert model.state_dict()[f"{prefix}default.gola_progress"][:2].tolist() == [3, 1]


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("format_version", [1, 2])
def test_saved_llama_matches_outputs_with_every_loader(format_version, is_calibrated, tmp_path):
    directory = DATA_DIRECTORY / f"format-{format_version}-llama"
    expected, model = load_file(directory / "outputs.safetensors")["outputs"], build_small_llama()
    model.load_adapter(str(directory), is_trainable=True)
    assert compute_relative_error(compute_outputs(model), expected) < 1e-5
    model.save_pretrained(tmp_path)
    for source in (directory, tmp_path):
        assert (
            compute_relative_error(compute_outputs(PeftModel.from_pretrained(build_small_llama(), source)), expected)
            < 1e-5
        )

    # A full state dict, as Lightning saves it, includes the projector.
    resumed_model = build_gola(build_small_llama, {"target_modules": ["q_proj"]})
    if is_calibrated:
        repartition(resumed_model, [{"input_ids": TOKENS}])
    state_dict = load_file(directory / "adapter_model.safetensors")
    state_dict = {"{}.default.{}".format(*key.rsplit(".", 1)): tensor for key, tensor in state_dict.items()}
    resumed_model.load_state_dict(
        {key: tensor for key, tensor in resumed_model.state_dict().items() if ".lora_" not in key} | state_dict
    )
    assert compute_relative_error(compute_outputs(resumed_model), expected) < 1e-5
    for loaded_model in (model, resumed_model):
        loaded_model.peft_config["default"].rehearsal_weight = 0
        assert (
            compute_relative_error(
                compute_outputs(train_model(loaded_model, 1, torch.optim.SGD(loaded_model.parameters(), 0))), expected
            )
            < 1e-5
        )
        assert all(factor.anchor is None for factor in list_factors(loaded_model))


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_from_lora_continues_saved_format_and_requires_its_calibration(format_version):
    directory = DATA_DIRECTORY / f"format-{format_version}-calibrated"
    model = get_peft_model(build_base(), from_lora(directory))
    assert compute_relative_error(model(INPUTS), load_file(directory / "outputs.safetensors")["outputs"]) < 1e-5
    assert len(get_state(model).calibration_ids) == 1 and get_state(model).replay is None


def test_replay_buffer_format_1_restores_its_teacher():
    replay_buffer = DATA_DIRECTORY / "replay-buffer-1.safetensors"
    model = get_peft_model(build_base(), from_lora(DATA_DIRECTORY / "format-3-calibrated", replay_buffer=replay_buffer))
    expected = load_file(DATA_DIRECTORY / "format-3-calibrated" / "outputs.safetensors")["drift"]
    assert drift(model) == pytest.approx(expected.item(), rel=1e-3) and expected > 1e-4
    assert get_state(model).match_buffers() == get_state(model).replay.buffers
