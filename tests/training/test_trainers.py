"""Training with transformers, TRL, Accelerate, Lightning and torch.compile, without mocks."""

import copy
import warnings

import lightning
import pytest
import torch
import trl
from accelerate import Accelerator
from peft import PeftModel, get_peft_model
from transformers import Trainer, TrainerCallback

from gola_peft import from_lora, last_penalty, orthogonal_loss

from ..helpers import (
    TOKENS,
    build_gola,
    build_llama,
    build_tokenizer,
    build_trained_lora,
    compute_bounded_gradient,
    compute_literal_penalty,
    compute_outputs,
    compute_relative_error,
    flatten_ranks,
    get_trainable_parameters,
    list_factors,
    run_forward,
    train_model,
)
from ..trainers import LEARNING_RATE, PREFERENCE_DATASET, TOKEN_DATASET, build_training_arguments

EXACT_PENALTY_SETTINGS = {"num_groups": 2, "orth_channels": None}
ORTH_WEIGHT = 0.007


def assert_penalty_gradient_applied(run_step, task_type="CAUSAL_LM", is_explicit=False):
    """Assert that one SGD step by `run_step(config)`, with and without the penalty, differs by its gradient."""
    lora = build_trained_lora(build_llama(), task_type=task_type)
    reference_model, orth_weight = (
        get_peft_model(build_llama(), from_lora(lora, **EXACT_PENALTY_SETTINGS)),
        0.5 if is_explicit else ORTH_WEIGHT,
    )
    penalty = compute_literal_penalty(reference_model, orth_weight)
    penalty.backward()
    unpenalized_model, model = (
        run_step(from_lora(lora, orth_weight=penalty_weight, **EXACT_PENALTY_SETTINGS))
        for penalty_weight in (0, orth_weight)
    )
    expected = []
    for initial_factor, updated_factor in zip(
        list_factors(reference_model), list_factors(unpenalized_model), strict=True
    ):
        task_gradient, penalty_gradient = (
            (initial_factor.redundant - updated_factor.redundant).detach() / LEARNING_RATE,
            initial_factor.redundant.grad,
        )
        expected.append(
            (
                penalty_gradient
                if is_explicit
                else compute_bounded_gradient(task_gradient, penalty_gradient, initial_factor, orth_weight)
            ).flatten()
        )
    assert (
        compute_relative_error(
            (flatten_ranks(unpenalized_model, "redundant") - flatten_ranks(model, "redundant")) / LEARNING_RATE,
            torch.cat(expected),
        )
        < 1e-4
    )
    assert torch.equal(flatten_ranks(model, "crucial"), flatten_ranks(reference_model, "crucial"))
    assert last_penalty(model) == pytest.approx(penalty.item())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"accumulation": 2},
        {"accumulation": 4},
        {"accumulation": 4, "label_smoothing_factor": 0.1},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
        {"bf16": True},
        {"torch_compile": True, "torch_compile_backend": "aot_eager"},
    ],
    ids=str,
)
@pytest.mark.parametrize("task_type", ["CAUSAL_LM", None])
def test_trainer_applies_penalty(settings, task_type, tmp_path):
    def run_step(config):
        trainer = Trainer(
            get_peft_model(build_llama(), config),
            build_training_arguments(tmp_path, **settings),
            train_dataset=TOKEN_DATASET,
        )
        trainer.train()
        assert trainer.state.log_history[0]["orth_penalty"] == last_penalty(trainer.model)
        return trainer.model

    assert_penalty_gradient_applied(run_step, task_type)


def test_trainer_applies_explicit_penalty_once(tmp_path):
    class ExplicitPenaltyTrainer(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs) + orthogonal_loss(model) / 4

    def run_step(config):
        trainer = ExplicitPenaltyTrainer(
            get_peft_model(build_llama(), config),
            build_training_arguments(tmp_path, accumulation=4),
            train_dataset=TOKEN_DATASET,
        )
        trainer.train()
        return trainer.model

    assert_penalty_gradient_applied(run_step, is_explicit=True)


def test_callbacks_receive_penalty_only_for_gola(tmp_path):
    has_penalty = []

    class LogRecorder(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            has_penalty.append("orth_penalty" in logs)

    for model in (build_gola(), build_trained_lora(build_llama())):
        Trainer(
            model, build_training_arguments(tmp_path), train_dataset=TOKEN_DATASET, callbacks=[LogRecorder()]
        ).train()
    assert has_penalty == [True, False, False, False]  # each run logs its step, then its summary


def test_trainer_resume_reproduces_uninterrupted_weights(tmp_path):
    def run_training(checkpoint):
        model = build_gola(lora={"lora_dropout": 0.1, "task_type": "CAUSAL_LM"}, orth_weight=0.1, orth_channels=8)
        settings = {"optim": "adamw_torch_fused", "weight_decay": 0.1, "max_steps": 6, "save_strategy": "steps"}
        args = build_training_arguments(tmp_path, accumulation=2, save_steps=3, **settings)
        Trainer(model, args, train_dataset=TOKEN_DATASET).train(checkpoint)
        return model

    uninterrupted_model, resumed_model = run_training(None), run_training(str(tmp_path / "checkpoint-3"))
    assert torch.equal(flatten_ranks(uninterrupted_model, "redundant"), flatten_ranks(resumed_model, "redundant"))
    assert torch.equal(flatten_ranks(build_gola(), "crucial"), flatten_ranks(resumed_model, "crucial"))


def test_trainer_loads_best_checkpoint(tmp_path):
    model = build_gola(lora={"task_type": "CAUSAL_LM"})
    schedule = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "max_steps": 3}
    selection_settings = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    Trainer(
        model,
        build_training_arguments(tmp_path, **schedule, **selection_settings),
        train_dataset=TOKEN_DATASET,
        eval_dataset=TOKEN_DATASET,
    ).train()
    first_outputs, last_outputs = (
        compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path / f"checkpoint-{step}")) for step in (1, 3)
    )
    assert torch.equal(compute_outputs(model), first_outputs) and not torch.equal(first_outputs, last_outputs)


def build_trl_trainer(method, config, is_wrapped, output_directory, **settings):
    trainer_class, config_class, dataset = {
        "sft": (trl.SFTTrainer, trl.SFTConfig, TOKEN_DATASET),
        "dpo": (trl.DPOTrainer, trl.DPOConfig, PREFERENCE_DATASET),
        "kto": (trl.KTOTrainer, trl.KTOConfig, PREFERENCE_DATASET),
    }[method]
    model_arguments = (
        {"model": get_peft_model(build_llama(), config)}
        if is_wrapped
        else {"model": build_llama(), "peft_config": config}
    )
    return trainer_class(
        **model_arguments,
        args=build_training_arguments(output_directory, config_class, 4, **settings),
        train_dataset=dataset,
        processing_class=build_tokenizer(),
    )


@pytest.mark.parametrize("is_wrapped", [True, False])
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_trl_trainer_applies_penalty(method, is_wrapped, tmp_path):
    def run_step(config):
        trainer = build_trl_trainer(method, config, is_wrapped, tmp_path)
        trainer.train()
        assert "orth_penalty" in trainer.state.log_history[0]
        if "ref" in trainer.model.peft_config:
            trainer.model.delete_adapter("ref")
        return trainer.model

    assert_penalty_gradient_applied(run_step)


@pytest.mark.parametrize("is_wrapped", [True, False])
@pytest.mark.parametrize("trainer_name", ["dpo", "kto"])
def test_preference_trainer_reference_is_source_lora(trainer_name, is_wrapped, tmp_path):
    lora = build_trained_lora(build_llama(), task_type="CAUSAL_LM")
    trainer = build_trl_trainer(trainer_name, from_lora(lora), is_wrapped, tmp_path, max_steps=2)
    trainer.train()
    assert trainer.state.log_history[0]["rewards/chosen"] == pytest.approx(0, abs=1e-6)
    trainer.model.set_adapter("ref")
    assert compute_relative_error(compute_outputs(trainer.model), compute_outputs(lora)) < 1e-5


def test_accelerate_applies_penalty():
    def run_step(config):
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
        model = get_peft_model(build_llama(), config)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(get_trainable_parameters(model), LEARNING_RATE))
        for input_ids in TOKENS.chunk(4):
            with accelerator.accumulate(model):
                accelerator.backward(model(input_ids=input_ids, labels=input_ids).loss)
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_penalty_gradient_applied(run_step)


class CausalLMModule(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, input_ids):
        return self.model(input_ids=input_ids, labels=input_ids).loss

    def configure_optimizers(self):
        return torch.optim.SGD(get_trainable_parameters(self), LEARNING_RATE)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_applies_penalty(precision):
    def run_step(config):
        module = CausalLMModule(get_peft_model(build_llama(), config))
        settings = {"accumulate_grad_batches": 4, "precision": precision, "accelerator": "cpu", "barebones": True}
        lightning.Trainer(max_steps=1, **settings).fit(module, torch.utils.data.DataLoader(TOKENS, 2))
        return module.model

    assert_penalty_gradient_applied(run_step)


def test_compiled_model_trains_without_graph_break_and_reloads(tmp_path):
    model = build_gola(lora={"target_modules": ["embed_tokens", "q_proj", "down_proj"]})
    eager_model = copy.deepcopy(model)
    compiled_model = torch.compile(model, backend="aot_eager", fullgraph=True)
    for trained_model in (compiled_model, eager_model):
        train_model(trained_model, 3, torch.optim.SGD(get_trainable_parameters(trained_model), LEARNING_RATE))
    assert (
        compute_relative_error(flatten_ranks(compiled_model, "redundant"), flatten_ranks(eager_model, "redundant"))
        < 1e-6
    )
    compiled_model.save_pretrained(tmp_path)
    assert torch.equal(compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path)), compute_outputs(model))


def test_compiled_optimizer_applies_penalty():
    def run_step(config):
        model = get_peft_model(build_llama(), config)
        optimizer = torch.optim.SGD(get_trainable_parameters(model), LEARNING_RATE)
        run_forward(model).sin().mean().backward()
        with warnings.catch_warnings(action="ignore"):
            torch.compile(lambda: optimizer.step(), backend="eager")()
        return model

    assert_penalty_gradient_applied(run_step)
