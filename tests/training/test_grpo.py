"""TRL's GRPO: the choice of reference model, the penalty and replay."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from peft import get_peft_model

from gola_peft import drift, from_lora

from ..helpers import (
    TOKENS,
    build_llama,
    build_tokenizer,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    list_factors,
)
from ..trainers import build_training_arguments

PROMPTS = Dataset.from_dict({"prompt": [f"w{index} w9" for index in range(3, 11)]})


def reward_low_token_ids(completion_ids, **_):
    return [-float(sum(ids)) for ids in completion_ids]


def build_grpo_trainer(lora, is_wrapped, output_directory, beta, step_count):
    config = from_lora(lora, calibration=[{"input_ids": TOKENS}])
    model_arguments = (
        {"model": get_peft_model(build_llama(), config)}
        if is_wrapped
        else {"model": build_llama(), "peft_config": config}
    )
    grpo_config = build_training_arguments(
        output_directory, trl.GRPOConfig, beta=beta, max_steps=step_count, num_generations=4, max_completion_length=4
    )
    return trl.GRPOTrainer(
        **model_arguments,
        reward_funcs=reward_low_token_ids,
        args=grpo_config,
        train_dataset=PROMPTS,
        processing_class=build_tokenizer(),
    )


@pytest.mark.parametrize("beta", [0, 0.1])
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_grpo_reference_is_source_lora(is_wrapped, beta, tmp_path):
    lora = build_trained_lora(build_llama(), task_type="CAUSAL_LM")
    trainer = build_grpo_trainer(lora, is_wrapped, tmp_path, beta, step_count=2)
    model = trainer.model
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5
    state_before = copy.deepcopy(model.state_dict())
    trainer.train()

    changed_keys = {key for key, tensor in model.state_dict().items() if not torch.equal(tensor, state_before[key])}
    trainable_keys = {key for key in state_before if key.endswith(".default.redundant")}
    assert (
        trainable_keys and {key for key in changed_keys if not key.endswith(".default.gola_progress")} == trainable_keys
    )
    assert not any(factor.crucial.requires_grad for factor in list_factors(model))
    first_log, second_log = trainer.state.log_history[:2]
    assert first_log["orth_penalty"] > 0 and second_log["drift"] > 0
    assert list(model.peft_config) == (["default", "ref"] if beta else ["default"])
    if beta:
        assert first_log["kl"] == pytest.approx(0, abs=1e-8) and second_log["kl"] > 1e-7
        model.set_adapter("ref")
        assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_replay_reduces_drift_under_grpo(is_wrapped, tmp_path):
    def measure_drift(rehearsal_weight):
        trainer = build_grpo_trainer(
            build_trained_lora(build_llama(), task_type="CAUSAL_LM"), is_wrapped, tmp_path, 0.1, step_count=6
        )
        trainer.model.peft_config["default"].rehearsal_weight = rehearsal_weight  # the projector is unchanged
        trainer.train()
        return drift(trainer.model)

    assert measure_drift(4) < 0.8 * measure_drift(0)
