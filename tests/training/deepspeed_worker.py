"""Run by torchrun for test_deepspeed.py: train under DeepSpeed, and write the results as JSON."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from peft import PeftModel, get_peft_model
from transformers import Trainer

from gola_peft import drift, from_lora, orthogonal_loss, to_lora

from ..helpers import build_llama, build_trained_lora, compute_outputs, compute_relative_error
from ..trainers import TOKEN_DATASET, build_training_arguments

OLD_TOKENS = torch.randint(3, 30, (32, 10), generator=torch.Generator().manual_seed(1))


class ExplicitPenaltyTrainer(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, inputs, **kwargs) + orthogonal_loss(model)


def build_model(calibration_ids=OLD_TOKENS, **overrides):
    lora = build_trained_lora(build_llama(), task_type="CAUSAL_LM", r=16, modules_to_save=["lm_head"])
    return get_peft_model(
        build_llama(),
        from_lora(lora, calibration=None if calibration_ids is None else [{"input_ids": calibration_ids}], **overrides),
    )


def run_trainer(
    model, output_directory, zero_stage=2, trainer_class=Trainer, checkpoint=None, engine_config=None, **settings
):
    """Train under ZeRO stage `zero_stage`, or under DDP if it is None. Return the logged penalties."""
    AcceleratorState._reset_state()
    auto_settings = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    deepspeed_config = (
        None
        if zero_stage is None
        else {"zero_optimization": {"stage": zero_stage}, **auto_settings, **(engine_config or {})}
    )
    defaults = {
        "max_steps": 6,
        "learning_rate": 3e-3,
        "save_strategy": "steps",
        "save_steps": 3,
        "optim": "adamw_torch",
    }
    defaults |= {"accumulation": 2, "per_device_train_batch_size": 2, "adam_epsilon": 1e-4}
    trainer = trainer_class(
        model,
        build_training_arguments(output_directory, deepspeed=deepspeed_config, **defaults | settings),
        train_dataset=TOKEN_DATASET,
    )
    trainer.train(checkpoint and str(checkpoint))
    dist.barrier()
    return [log_entry["orth_penalty"] for log_entry in trainer.state.log_history if "loss" in log_entry]


def capture_error_message(action):
    try:
        action()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "no error was raised"


def do_replicas_differ(model):
    dist.all_gather_object(
        replica_parameters := [None, None], [parameter.detach().clone() for parameter in model.parameters()]
    )
    return not all(map(torch.equal, *replica_parameters))


def main(output_directory):
    results, reference_model, explicit_reference_model = {}, build_model(), build_model()
    run_trainer(reference_model, output_directory / "ddp", None)
    run_trainer(explicit_reference_model, output_directory / "ddp", None, ExplicitPenaltyTrainer)
    run_trainer(
        model := build_model(local_tokens := OLD_TOKENS.roll(7 * dist.get_rank())),
        output_directory / "ddp",
        None,
        max_steps=15,
        save_strategy="no",
    )
    results["ddp drift"] = drift(model)
    (model := build_model(local_tokens)).peft_config["default"].rehearsal_weight = 0
    run_trainer(model, output_directory / "ddp", None, max_steps=15, save_strategy="no")
    results["no replay drift"] = drift(model)
    results["output change"] = compute_relative_error(compute_outputs(build_model()), compute_outputs(reference_model))
    for zero_stage in (1, 2):
        run_directory, uninterrupted_model, resumed_model = (
            output_directory / str(zero_stage),
            build_model(),
            build_model(),
        )
        engine_config = {"zero_optimization": {"stage": zero_stage, "round_robin_gradients": zero_stage == 2}}
        results[zero_stage] = {
            "penalties": run_trainer(uninterrupted_model, run_directory, zero_stage, engine_config=engine_config)
        }
        results[zero_stage]["ddp error"] = compute_relative_error(
            compute_outputs(uninterrupted_model), compute_outputs(reference_model)
        )
        results[zero_stage]["resumed penalties"] = run_trainer(
            resumed_model,
            run_directory,
            zero_stage,
            engine_config=engine_config,
            checkpoint=run_directory / "checkpoint-3",
        )
        results[zero_stage]["resumed error"] = compute_relative_error(
            compute_outputs(resumed_model), compute_outputs(uninterrupted_model)
        )
        to_lora(run_directory / "checkpoint-6", export_directory := run_directory / f"exported-{dist.get_rank()}")
        for name, adapter_directory in (("saved", run_directory / "checkpoint-6"), ("exported", export_directory)):
            results[zero_stage][f"{name} error"] = compute_relative_error(
                compute_outputs(PeftModel.from_pretrained(build_llama(), adapter_directory)),
                compute_outputs(uninterrupted_model),
            )

    run_trainer(
        model := build_model(), output_directory / "explicit", trainer_class=ExplicitPenaltyTrainer, save_strategy="no"
    )
    results["explicit error"] = compute_relative_error(
        compute_outputs(model), compute_outputs(explicit_reference_model)
    )
    bf16_config = {"bf16": {"enabled": True}}
    for name, zero_stage, engine_config in (
        ("no zero", 0, {}),
        ("bf16", 2, bf16_config),
        ("bf16 with float32 gradients", 1, bf16_config | {"data_types": {"grad_accum_dtype": "fp32"}}),
    ):
        model = build_model(local_tokens)
        run_trainer(
            model,
            output_directory / name,
            zero_stage,
            engine_config=engine_config,
            bf16=bool(engine_config),
            max_steps=15,
            save_strategy="no",
        )
        results[name] = {"replicas differ": do_replicas_differ(model), "drift": drift(model)}

    results["different crucial ranks"] = capture_error_message(
        lambda: run_trainer(
            build_model(None), output_directory / "2", checkpoint=output_directory / "2" / "checkpoint-3"
        )
    )
    results["zero-3"] = capture_error_message(
        lambda: run_trainer(build_model(None, orth_weight=0), output_directory / "3", 3)
    )
    results["zero-3 calibrated"] = capture_error_message(lambda: run_trainer(build_model(), output_directory / "3", 3))
    (output_directory / f"results-{dist.get_rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    dist.barrier()
    os._exit(0)  # the engines keep gloo's threads alive, and those can abort a Python that is shutting down
