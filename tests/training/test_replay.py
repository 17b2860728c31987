"""Replay runs once per step, covers every trainable parameter, and has no side effects."""

import copy
import threading

import diffusers
import lightning
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F

from gola_peft import drift, drop_calibration, from_lora, orthogonal_loss, repartition

from ..helpers import (
    IMAGES,
    TOKENS,
    ConvNet,
    build_gola,
    build_llama,
    build_t5,
    build_tokenizer,
    build_trained_lora,
    compute_relative_error,
    flatten_ranks,
    get_state,
    get_trainable_parameters,
    list_factors,
    train_model,
)
from ..trainers import TOKEN_DATASET, build_training_arguments
from .calibrated import (
    OLD_TOKENS,
    build_calibrated,
    build_drifted,
    compute_loss,
    run_replay_pass,
    sample_noise,
    set_rehearsal_weight,
)

LARGE_TOKEN_SET = torch.randint(3, 30, (128, 10), generator=torch.Generator().manual_seed(1))
SMALL_MODEL_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def make_seeded_builder(build_model):
    def build_seeded():
        torch.manual_seed(0)
        return build_model()

    return build_seeded


def build_whisper():
    sizes = {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    token_settings = {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 1,
        "decoder_start_token_id": 2,
        "begin_suppress_tokens": None,
    }
    shape_settings = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 12}
    return transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(vocab_size=64, d_model=16, **sizes, **token_settings, **shape_settings)
    )


def build_unet():
    block_settings = {
        "down_block_types": ("AttnDownBlock2D",),
        "up_block_types": ("AttnUpBlock2D",),
        "block_out_channels": (16,),
    }
    return diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **block_settings)


def build_text_inputs(is_new_task):
    return {"input_ids": OLD_TOKENS + 32 * is_new_task}


# (base model builder, LoRA settings, builder of inputs for the old or new task)
MODEL_CASES = {
    "decoder": (build_llama, {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}, build_text_inputs),
    "encoder-decoder": (
        build_t5,
        {},
        lambda is_new_task: (
            build_text_inputs(is_new_task) | {"decoder_input_ids": OLD_TOKENS.flip(1) + 32 * is_new_task}
        ),
    ),
    "classifier": (
        lambda: build_llama("SequenceClassification", num_labels=3),
        {"task_type": "SEQ_CLS"},
        build_text_inputs,
    ),
    "regressor": (
        lambda: build_llama("SequenceClassification", num_labels=1),
        {"task_type": "SEQ_CLS"},
        lambda is_new_task: {
            "input_ids": LARGE_TOKEN_SET + 32 * is_new_task
        },  # one output per sample, so four held-out samples are too noisy
    ),
    "embedder": (
        make_seeded_builder(
            lambda: transformers.BertModel(transformers.BertConfig(vocab_size=64, **SMALL_MODEL_SIZES))
        ),
        {"bias": "all"},
        build_text_inputs,
    ),
    "vision": (
        make_seeded_builder(
            lambda: transformers.ViTForImageClassification(
                transformers.ViTConfig(**SMALL_MODEL_SIZES, image_size=8, patch_size=4)
            )
        ),
        {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["classifier"]},
        lambda is_new_task: {"pixel_values": sample_noise(32, 3, 8, 8, shift=is_new_task)},
    ),
    "speech": (
        make_seeded_builder(build_whisper),
        {"target_modules": ["q_proj", "v_proj"]},
        lambda is_new_task: {
            "input_features": sample_noise(32, 8, 20, shift=is_new_task),
            "decoder_input_ids": OLD_TOKENS + 32 * is_new_task,
        },
    ),
    "diffusion": (
        make_seeded_builder(build_unet),
        {"target_modules": ["to_q", "to_v", "conv1"]},
        lambda is_new_task: {"sample": sample_noise(16, 3, 8, 8, shift=is_new_task), "timestep": torch.arange(16) * 9},
    ),
    "custom module": (
        ConvNet,
        {"target_modules": ["conv", "fc"], "modules_to_save": ["head"]},
        lambda is_new_task: {"images": sample_noise(32, 3, 8, 8, shift=2 * is_new_task)},
    ),
}
MODEL_MARKS = {
    "vision": pytest.mark.requires_version("transformers", "5.17", "the current module names of vision models")
}


def get_first_output(output):
    return output if torch.is_tensor(output) else output[0]


@pytest.mark.parametrize("case", [pytest.param(case, marks=MODEL_MARKS.get(case, ())) for case in MODEL_CASES])
def test_replay_reduces_old_task_drift_while_learning_new_task(case):
    build_base, settings, build_inputs = MODEL_CASES[case]

    def run_training(rehearsal_weight):
        model = set_rehearsal_weight(
            build_calibrated(build_base, settings or {"r": 8}, [build_inputs(0)]), rehearsal_weight
        ).eval()
        assert drift(model) < 1e-6
        old_outputs, new_outputs = (
            get_first_output(model(**build_inputs(task_index))).detach() for task_index in (0, 1)
        )
        target = new_outputs + new_outputs.std() * sample_noise(*[1] * (new_outputs.ndim - 1), new_outputs.shape[-1])
        optimizer = torch.optim.AdamW(get_trainable_parameters(model), 3e-3)
        for _ in range(40):
            (loss := F.mse_loss(get_first_output(model(**build_inputs(1))), target)).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert loss < F.mse_loss(new_outputs, target)
        return compute_relative_error(get_first_output(model(**build_inputs(0))), old_outputs), drift(model)

    errors, drifts = zip(run_training(4.0), run_training(1.0), run_training(0), strict=True)
    assert max(drifts[:2]) < 0.8 * drifts[2] and errors[0] < 0.8 * errors[2]


@pytest.mark.parametrize("batch_size", [1, 128])
def test_regression_drift_is_normalized_over_all_samples(batch_size):
    inputs = torch.arange(-64.0, 64).view(-1, 1) * torch.ones(8)
    build_base = make_seeded_builder(lambda: nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 1)))
    model = build_calibrated(
        build_base, {"target_modules": ["0"]}, [{"input": batch} for batch in inputs.split(batch_size)]
    )
    output_rms = model(inputs).detach().square().mean().sqrt()
    model.get_base_model()[1].bias.data += output_rms / 2
    assert drift(model) == pytest.approx(1 / 4, rel=1e-3)


@pytest.mark.requires_version("transformers", "5.17", "the current module names of vision models")
@pytest.mark.parametrize("is_multilabel", [False, True])
def test_logit_shift_causes_drift_only_for_multilabel_outputs(is_multilabel):
    model = build_calibrated(MODEL_CASES["vision"][0], MODEL_CASES["vision"][1], [MODEL_CASES["vision"][2](0)])
    model(**MODEL_CASES["vision"][2](1), labels=torch.ones(32, 2) if is_multilabel else torch.ones(32).long())
    get_trainable_parameters(model)[-1].data += 2
    assert drift(model) == pytest.approx(4 * is_multilabel, abs=1e-4)


def test_replay_limits_logit_positions_for_large_vocabulary():
    model = build_calibrated(
        lambda: build_llama(vocab_size=20_000),
        examples=[{"input_ids": OLD_TOKENS.view(1, -1).repeat(2, 2)}],
        rehearsal_weight=0,
    )
    model.peft_config["default"].rehearsal_weight = 1
    logit_shapes = []
    model.get_output_embeddings().register_forward_hook(
        lambda *hook_arguments: logit_shapes.append(hook_arguments[2].shape[:2])
    )
    train_model(model, 1)
    assert logit_shapes == [TOKENS.shape, (1, 256)]


def train_with_manual_loop(model, microbatch_count=1, scaler=None, use_closure=False, forward_model=None, fused=False):
    optimizer = torch.optim.SGD(get_trainable_parameters(model), 0.1, fused=fused)

    def run_backward():
        optimizer.zero_grad()
        for input_ids in TOKENS.chunk(microbatch_count):
            loss = compute_loss(model if forward_model is None else forward_model, input_ids) / microbatch_count
            (scaler.scale(loss) if scaler else loss).backward()

    for _ in range(3):
        if use_closure:
            optimizer.step(run_backward)
            continue
        run_backward()
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()


def train_with_checkpointing(model, use_reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.enable_input_require_grads()
    train_with_manual_loop(model.train())


def train_with_wrapped_blocks(model):
    """Apply activation checkpointing from outside the blocks, as Accelerate does for FSDP2 and diffusers does."""
    blocks = model.get_base_model().model.layers
    for index, block in enumerate(blocks):
        blocks[index] = checkpoint_wrapper(block)
    model.config.use_cache = False
    train_with_manual_loop(model)


def train_with_compiled_blocks(model):
    for block in model.get_base_model().model.layers:
        block.compile(backend="aot_eager", fullgraph=True)
    train_with_manual_loop(model)


def train_with_accelerate(model):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(get_trainable_parameters(model), 0.1))
    for input_ids in TOKENS.chunk(2) * 3:
        with accelerator.accumulate(model):
            accelerator.backward(compute_loss(model, input_ids))
            optimizer.step()
            optimizer.zero_grad()


class CausalLMModule(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, input_ids):
        return compute_loss(self.model, input_ids)

    def configure_optimizers(self):
        return torch.optim.SGD(get_trainable_parameters(self), 0.1)


def train_with_lightning(model):
    trainer = lightning.Trainer(max_steps=3, accumulate_grad_batches=2, accelerator="cpu", barebones=True)
    trainer.fit(CausalLMModule(model), torch.utils.data.DataLoader(TOKENS, 4))


CONSTANT_LR_SETTINGS = {"max_steps": 3, "lr_scheduler_type": "constant"}
TRAINING_LOOPS = {
    "accumulated": lambda model: train_with_manual_loop(model, microbatch_count=4),
    "scaled": lambda model: train_with_manual_loop(model, scaler=torch.amp.GradScaler("cpu")),
    "scaled fused": lambda model: train_with_manual_loop(model, scaler=torch.amp.GradScaler("cpu"), fused=True),
    "closure": lambda model: train_with_manual_loop(model, use_closure=True),
    "checkpointed": lambda model: train_with_checkpointing(model, False),
    "reentrant": lambda model: train_with_checkpointing(model, True),
    "compiled": lambda model: train_with_manual_loop(
        model, forward_model=torch.compile(model, backend="aot_eager", fullgraph=True)
    ),
    "wrapped blocks": train_with_wrapped_blocks,
    "compiled blocks": train_with_compiled_blocks,
    "accelerate": train_with_accelerate,
    "lightning": train_with_lightning,
    "trainer": lambda model: transformers.Trainer(
        model, build_training_arguments("run", accumulation=2, **CONSTANT_LR_SETTINGS), train_dataset=TOKEN_DATASET
    ).train(),
    "trl": lambda model: trl.SFTTrainer(
        model,
        build_training_arguments("run", trl.SFTConfig, 2, **CONSTANT_LR_SETTINGS),
        train_dataset=TOKEN_DATASET,
        processing_class=build_tokenizer(),
    ).train(),
}
LOOP_MARKS = dict.fromkeys(
    ("trainer", "trl"),
    pytest.mark.requires_version("transformers", "5.17", "a Trainer that counts only predicted tokens"),
)


@pytest.mark.parametrize(
    "loop_name", [pytest.param(loop_name, marks=LOOP_MARKS.get(loop_name, ())) for loop_name in TRAINING_LOOPS]
)
def test_replay_update_is_equal_across_training_loops(loop_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference_model, model, no_replay_model = (build_drifted() for _ in range(3))
    no_replay_model.peft_config["default"].rehearsal_weight = 0
    redundant_before = flatten_ranks(model, "redundant")
    train_with_manual_loop(reference_model), train_with_manual_loop(no_replay_model), TRAINING_LOOPS[loop_name](model)
    expected, actual, no_replay_update = (
        flatten_ranks(trained_model, "redundant") - redundant_before
        for trained_model in (reference_model, model, no_replay_model)
    )
    assert compute_relative_error(actual, expected) < 1e-3 and compute_relative_error(no_replay_update, expected) > 0.1


def test_head_with_separate_optimizer_shares_one_replay_pass():
    def run_training(rehearsal_weight):
        model = set_rehearsal_weight(build_calibrated(lora={"modules_to_save": ["lm_head"]}), rehearsal_weight)
        *factors, head = get_trainable_parameters(model)
        optimizers, forward_calls = (
            [
                torch.optim.Adam(parameters, learning_rate)
                for parameters, learning_rate in (([head], 1e-2), (factors, 0))
            ],
            [],
        )
        with model.register_forward_pre_hook(lambda *_: forward_calls.append(1)):
            for _ in range(30):
                compute_loss(model, OLD_TOKENS + 32).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        return drift(model), len(forward_calls)

    (replay_drift, forward_calls), (no_replay_drift, no_replay_forward_count) = run_training(4.0), run_training(0)
    assert replay_drift < no_replay_drift / 2 and (forward_calls, no_replay_forward_count) == (60, 30)


def test_replay_batch_follows_training_batch_size_and_dtype():
    model, sizes_and_dtypes = build_calibrated(), []
    optimizer = torch.optim.SGD(get_trainable_parameters(model), 0.1)
    model.get_output_embeddings().register_forward_hook(
        lambda *hook_arguments: sizes_and_dtypes.append((len(hook_arguments[2]), hook_arguments[2].dtype))
    )
    for input_ids, use_autocast in ((TOKENS, False), (TOKENS.repeat(12, 1), True)):
        with torch.autocast("cpu", enabled=use_autocast):
            loss = compute_loss(model, input_ids)
        loss.backward()
        optimizer.step()
    assert (
        sizes_and_dtypes[1] == (1, torch.float32)
        and sizes_and_dtypes[3][1] == torch.bfloat16
        and 1 < sizes_and_dtypes[3][0] <= 96 / 8
    )


def test_float16_replay_scales_loss_without_autocast():
    model, gradient_norms = train_model(build_calibrated()), []
    list_factors(model)[-1].redundant.register_hook(lambda grad: gradient_norms.append(float(grad.float().norm())))
    for dtype in (torch.float32, torch.float16):
        run_replay_pass(model.to(dtype))
    assert gradient_norms[1] / gradient_norms[0] == pytest.approx(256, rel=0.05)


def test_replay_preserves_rng_state_buffers_and_training_mode():
    def run_training(rehearsal_weight):
        model = build_calibrated(
            ConvNet,
            {"target_modules": ["fc"], "lora_dropout": 0.5},
            [{"images": sample_noise(80, 3, 8, 8)}],
            rehearsal_weight=rehearsal_weight,
        )
        torch.manual_seed(1)
        train_model(model)
        assert drift(model) > 0 and all(module.training for module in model.modules())
        return torch.get_rng_state(), *model.get_base_model().norm.buffers()

    assert all(map(torch.equal, run_training(1.0), run_training(0)))


def test_trainer_logs_drift_and_resumes_exactly(tmp_path):
    def run_training(checkpoint):
        config = from_lora(
            build_trained_lora(build_llama(), task_type="CAUSAL_LM", lora_dropout=0.1),
            calibration=[{"input_ids": OLD_TOKENS}],
        )
        settings = {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "max_steps": 6, "save_strategy": "steps"}
        args = build_training_arguments(tmp_path, trl.SFTConfig, 2, save_steps=3, **settings)
        trainer = trl.SFTTrainer(
            build_llama(), args, train_dataset=TOKEN_DATASET, processing_class=build_tokenizer(), peft_config=config
        )
        trainer.train(checkpoint)
        assert trainer.state.log_history[-2]["drift"] == drift(trainer.model) > 0
        return flatten_ranks(trainer.model, "redundant")

    assert torch.equal(run_training(None), run_training(str(tmp_path / "checkpoint-3")))


def test_second_calibration_retains_first_replay_buffer():
    def run_training(keep_first_buffer):
        model = build_calibrated(
            lora={"target_modules": "all-linear", "modules_to_save": ["lm_head"]},
            examples=[{"input_ids": OLD_TOKENS % 20}],
        )
        logits_before = model(input_ids=OLD_TOKENS % 20).logits.detach()
        if not keep_first_buffer:
            drop_calibration(model, 0)
        repartition(model, [{"input_ids": OLD_TOKENS % 20 + 20}])
        optimizer = torch.optim.AdamW(get_trainable_parameters(model), 3e-3)
        for _ in range(40):
            compute_loss(model, OLD_TOKENS % 20 + 40).backward()
            optimizer.step()
            optimizer.zero_grad()
        return F.kl_div(
            model(input_ids=OLD_TOKENS % 20).logits.log_softmax(-1), logits_before.softmax(-1), reduction="batchmean"
        )

    assert run_training(True) < 0.7 * run_training(False)


def test_untrained_head_is_excluded_from_drift():
    lora = build_trained_lora(build_llama("SequenceClassification", num_labels=3), task_type="SEQ_CLS")
    config = from_lora(lora, keep_heads=False, calibration=[{"input_ids": OLD_TOKENS}])
    model = get_peft_model(build_llama("SequenceClassification", num_labels=5), config)
    get_trainable_parameters(model)[-1].data.neg_()
    assert drift(model) < 1e-6


def test_master_weights_get_replay_through_explicit_loss():
    def run_training(rehearsal_weight):
        model = set_rehearsal_weight(build_calibrated(lora={"modules_to_save": ["lm_head"]}), rehearsal_weight)
        master_weights = [parameter.detach().clone() for parameter in get_trainable_parameters(model)]
        optimizer = torch.optim.Adam(master_weights, 3e-3)
        for _ in range(30):
            model.zero_grad()
            (compute_loss(model, OLD_TOKENS + 32) + orthogonal_loss(model)).backward()
            for master_weight, parameter in zip(master_weights, get_trainable_parameters(model), strict=True):
                master_weight.grad = parameter.grad
            optimizer.step()
            for master_weight, parameter in zip(master_weights, get_trainable_parameters(model), strict=True):
                parameter.data.copy_(master_weight)
        return drift(model)

    assert run_training(4.0) < run_training(0) / 2


def test_manual_update_of_calibrated_model_raises():
    model = build_calibrated(orth_weight=0)
    compute_loss(model).backward()
    for parameter in get_trainable_parameters(model):
        parameter.data -= parameter.grad
    with pytest.raises(RuntimeError, match="orthogonal_loss"):
        compute_loss(model).backward()


def test_optimizer_step_inside_backward_raises():
    model = build_calibrated()
    optimizer = torch.optim.SGD(get_trainable_parameters(model)[:1])
    get_trainable_parameters(model)[0].register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(RuntimeError, match="inside the backward pass"):
        compute_loss(model).backward()


def test_deep_copy_replays_independently():
    model = build_calibrated()
    model_copy = train_model(copy.deepcopy(model))
    assert drift(model) < 1e-6 < drift(model_copy) == drift(train_model(model))


def test_second_adapter_is_calibrated_on_its_own_outputs():
    model = build_gola()
    model.add_adapter(
        "other", from_lora(build_trained_lora(build_llama(), seed=2), calibration=[{"input_ids": OLD_TOKENS}])
    )
    assert model.active_adapters == ["default"]
    model.set_adapter("other")
    assert drift(model) < 1e-6


@pytest.mark.parametrize("adapter_status", ["merged", "disabled", "inactive", "deleted"])
def test_unused_adapter_runs_no_replay_pass(adapter_status):
    def count_forward_calls(**overrides):
        model, config = build_gola(**overrides), LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"])
        training_state = get_state(model)  # kept alive, as by a user's variable or a reference cycle
        if adapter_status == "merged":
            model = get_peft_model(model.merge_and_unload(), config)
        elif adapter_status == "disabled":
            model.base_model.disable_adapter_layers()
            model.get_output_embeddings().requires_grad_(True)
        else:
            model.add_adapter("later", from_lora(build_trained_lora(build_llama(), seed=2)))
            model.set_adapter("later")
            if adapter_status == "deleted":
                model.delete_adapter("default")
        forward_calls = []
        model.get_output_embeddings().register_forward_hook(lambda *_: forward_calls.append(training_state))
        train_model(model)
        return len(forward_calls)

    assert count_forward_calls(calibration=[{"input_ids": OLD_TOKENS}]) == count_forward_calls() == 3


def test_multiple_optimizers_share_step_counter():
    model = build_calibrated(lora={"modules_to_save": ["lm_head"]})
    optimizers = [
        torch.optim.SGD(parameters)
        for parameters in (
            get_trainable_parameters(model)[-1:],
            get_trainable_parameters(model)[:3],
            get_trainable_parameters(model)[3:-1],
        )
    ]
    for _ in range(3):
        compute_loss(model).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert get_state(model).step == 3


def test_replay_inputs_follow_model_dtype():
    model = build_calibrated(
        make_seeded_builder(build_unet), MODEL_CASES["diffusion"][1], [MODEL_CASES["diffusion"][2](0)]
    ).bfloat16()
    model(sample=IMAGES.bfloat16(), timestep=1).sample.sum().backward()
    torch.optim.SGD(get_trainable_parameters(model), 1e-6).step()
    assert drift(model) < 1e-3


def test_drift_without_calibration_raises():
    with pytest.raises(ValueError, match="calibration="):
        drift(build_gola())


def test_concurrent_calibration_preserves_global_state():
    models, compiled_graphs = [build_gola(), build_gola()], []
    barrier = threading.Barrier(2, timeout=60)

    def generate_batches():
        barrier.wait()
        yield {"input_ids": OLD_TOKENS}

    rng_state_before = torch.get_rng_state()
    threads = [threading.Thread(target=repartition, args=(model, generate_batches())) for model in models]
    for thread_method in (threading.Thread.start, threading.Thread.join):
        list(map(thread_method, threads))
    assert torch.equal(torch.get_rng_state(), rng_state_before) and torch.equal(
        *(flatten_ranks(model, "crucial") for model in models)
    )
    assert drift(models[0]) < 1e-6
    torch.compile(nn.Tanh(), backend=lambda graph, _: compiled_graphs.append(graph) or graph)(IMAGES)
    assert compiled_graphs
