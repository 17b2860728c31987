import copy
import json
from functools import partial

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gola_peft import (
    GOLAConfig,
    RepartitionCallback,
    from_lora,
    last_penalty,
    orthogonal_loss,
    repartition,
    save_replay_buffer,
    to_lora,
)
from gola_peft.ops.sketch import Sketch

from ..cases import CASES, REQUIRES_PADDED_CONV_MERGE
from ..helpers import (
    IMAGES,
    TOKENS,
    ConvNet,
    build_gola,
    build_llama,
    build_t5,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    flatten_ranks,
    list_factors,
    snapshot_state,
    train_model,
)
from ..trainers import TOKEN_DATASET, build_training_arguments

CALIBRATION_BATCHES = [{"input_ids": input_ids} for input_ids in TOKENS.flip(1).chunk(2)]


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        "linear",
        "conv1d",
        pytest.param("conv2d", marks=REQUIRES_PADDED_CONV_MERGE),
        "rslora",
        "r3",
        "dora",
        "embedding",
        "head",
    ],
)
def test_repartition_preserves_outputs_and_saved_formats_match(case, is_calibrated, tmp_path):
    build_base, settings = CASES[case]
    model = train_model(build_gola(build_base, settings))
    outputs_before = compute_outputs(model)
    batches = [{"images": IMAGES.flip(2)}] if build_base is ConvNet else CALIBRATION_BATCHES
    for _ in range(2):
        repartition(model, iter(batches) if is_calibrated else None)
        assert compute_relative_error(compute_outputs(model), outputs_before) < 1e-5
    crucial_before = flatten_ranks(model, "crucial")
    expected = compute_outputs(train_model(model))
    assert (
        torch.equal(flatten_ranks(model, "crucial"), crucial_before)
        and compute_relative_error(expected, outputs_before) > 1e-3
    )

    model.save_pretrained(tmp_path / "gola")
    assert torch.equal(compute_outputs(PeftModel.from_pretrained(build_base(), tmp_path / "gola")), expected)
    to_lora(tmp_path / "gola", tmp_path / "lora")
    build_trained_lora(build_base(), **settings).save_pretrained(tmp_path / "stock")
    exported_tensors, lora_tensors = (
        load_file(tmp_path / subdirectory / "adapter_model.safetensors") for subdirectory in ("lora", "stock")
    )
    assert exported_tensors.keys() == lora_tensors.keys()
    assert (
        compute_relative_error(compute_outputs(PeftModel.from_pretrained(build_base(), tmp_path / "lora")), expected)
        < 1e-5
    )
    merged_model = model.merge_and_unload()
    assert (
        compute_relative_error(compute_outputs(merged_model), expected) < 1e-5
        and merged_model.state_dict().keys() == build_base().state_dict().keys()
    )


def test_repartition_of_new_adapter_matches_converted_export(tmp_path):
    config = GOLAConfig(r=16)
    model = get_peft_model(build_llama(), config)
    with pytest.raises(ValueError, match="is untrained"):
        repartition(model)
    to_lora(train_model(model), tmp_path)
    repartition(model)
    converted_model = get_peft_model(build_llama(), from_lora(tmp_path))
    assert all(
        torch.equal(flatten_ranks(model, part), flatten_ranks(converted_model, part))
        for part in ("crucial", "redundant")
    )
    assert config.layout is None


class SingleLayerModel(nn.Module):
    def __init__(self, in_features=64, out_features=24):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(in_features, out_features)

    def forward(self, x):
        return self.layer(x)


def sample_task_inputs(task_index, sample_count=256, in_features=64):
    """Sample inputs from a two-dimensional subspace specific to `task_index`, plus small noise."""
    generator = torch.Generator().manual_seed(task_index)
    basis = torch.linalg.qr(torch.randn(in_features, 6, generator=torch.Generator().manual_seed(9)))[0].T
    signal = torch.randn(sample_count, 2, generator=generator) @ basis[2 * task_index : 2 * task_index + 2]
    return signal + 1e-3 * torch.randn(sample_count, in_features, generator=generator)


def build_single_layer_gola(**sizes):
    """Without replay, so that a calibration protects by gradient projection alone."""
    return build_gola(partial(SingleLayerModel, **sizes), {"target_modules": ["layer"], "r": 16}, rehearsal_weight=0)


def train_on_random_target(model, x, optimizer, step_count=30):
    """Train towards a random linear target, and return the norm of the change in the outputs on `x`."""
    initial_outputs = model(x).detach()
    target = initial_outputs + x @ torch.randn(64, 24, generator=torch.Generator().manual_seed(1))
    for _ in range(step_count):
        model.zero_grad()
        ((model(x) - target).square().mean() + orthogonal_loss(model)).backward()
        optimizer.step()
    return float((model(x).detach() - initial_outputs).norm())


class ManualSignSGD:
    def __init__(self, parameters):
        self.parameters = parameters

    def step(self):
        for parameter in self.parameters:
            parameter.data -= 0.01 * parameter.grad.sign()


@pytest.mark.parametrize(
    "build_optimizer",
    [
        partial(torch.optim.SGD, lr=0.5, momentum=0.9),
        partial(torch.optim.AdamW, lr=1e-2, weight_decay=0.1),
        partial(torch.optim.Adafactor, lr=0.1),
        partial(torch.optim.Muon, lr=0.05),
        ManualSignSGD,
    ],
)
def test_projection_preserves_old_outputs_with_any_optimizer(build_optimizer):
    def measure_relative_drift(calibration):
        model = build_single_layer_gola()
        repartition(model, calibration)
        outputs_before = model(sample_task_inputs(0)).detach()
        new_task_change = train_on_random_target(
            model, sample_task_inputs(1), build_optimizer([factor.redundant for factor in list_factors(model)])
        )
        return float((model(sample_task_inputs(0)).detach() - outputs_before).norm()) / new_task_change

    assert measure_relative_drift([{"x": sample_task_inputs(0)}]) < min(0.01, measure_relative_drift(None) / 10)


def test_third_task_preserves_two_earlier_tasks_after_reload(tmp_path):
    model = build_single_layer_gola()
    repartition(model, [{"x": sample_task_inputs(0)}], directions=2)
    train_on_random_target(model, sample_task_inputs(1), torch.optim.AdamW(model.parameters(), 1e-2))
    model.save_pretrained(tmp_path)
    save_replay_buffer(model, replay_buffer := tmp_path / "replay.safetensors")
    model = PeftModel.from_pretrained(SingleLayerModel(), tmp_path, is_trainable=True)
    repartition(model, [{"x": sample_task_inputs(1)}], replay_buffer=replay_buffer, directions=4)
    outputs_before = [model(sample_task_inputs(task_index)).detach() for task_index in (0, 1)]
    new_task_change = train_on_random_target(model, sample_task_inputs(2), torch.optim.AdamW(model.parameters(), 1e-2))
    assert all(
        (model(sample_task_inputs(task_index)) - outputs_before[task_index]).norm() < 0.01 * new_task_change
        for task_index in (0, 1)
    )


def test_repartition_without_calibration_keeps_projector():
    model = build_single_layer_gola()
    with torch.inference_mode():
        repartition(model, [{"x": sample_task_inputs(0)}])
    repartition(model)
    outputs_before = model(sample_task_inputs(0)).detach()
    new_task_change = train_on_random_target(model, sample_task_inputs(1), torch.optim.AdamW(model.parameters(), 1e-2))
    assert (model(sample_task_inputs(0)) - outputs_before).norm() < 0.01 * new_task_change


def test_casting_only_trainable_weights_keeps_export_accurate(tmp_path):
    model = build_gola()
    repartition(model, CALIBRATION_BATCHES)
    for factor in list_factors(model):
        factor.redundant.data = factor.redundant.data.bfloat16()
    to_lora(train_model(model), tmp_path)
    exported_model = PeftModel.from_pretrained(build_llama(), tmp_path)
    assert compute_relative_error(compute_outputs(exported_model), compute_outputs(model)) < 1e-5
    with torch.no_grad():
        assert compute_relative_error(exported_model(TOKENS[:1, :1]).logits, model(TOKENS[:1, :1]).logits) < 1e-5


def test_repartition_with_same_sizes_keeps_optimizer_and_clears_state():
    model = build_gola()
    optimizer = torch.optim.AdamW(model.parameters())
    repartition(train_model(model, 1, optimizer), CALIBRATION_BATCHES)
    redundant_before = flatten_ranks(model, "redundant")
    assert not optimizer.state and not torch.equal(
        flatten_ranks(train_model(model, 1, optimizer), "redundant"), redundant_before
    )


def test_crucial_ranks_are_best_low_rank_approximation():
    model = build_single_layer_gola()
    repartition(model, [{"x": sample_task_inputs(0)}])
    lora_a, lora_b = list_factors(model)
    update = (lora_b.concatenate_ranks() @ lora_a.concatenate_ranks()).detach()
    residual = update - lora_b.crucial @ lora_a.crucial
    assert compute_relative_error(residual.norm(), torch.linalg.svdvals(update)[4:].norm()) < 1e-4


def test_repartition_handles_fewer_outputs_than_ranks():
    model = build_single_layer_gola(out_features=2)
    outputs_before = model(sample_task_inputs(1))
    repartition(model, [{"x": sample_task_inputs(0)}])
    assert compute_relative_error(model(sample_task_inputs(1)), outputs_before) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_streaming_sketch_finds_leading_directions(seed):
    torch.manual_seed(seed)
    samples = torch.nn.functional.normalize(torch.randn(5000, 60) * 0.85 ** torch.arange(60))
    sketch = Sketch(10, torch.Generator().manual_seed(seed))
    for block in samples.split([7, 300, 700, 5000][seed]):
        sketch.add_rows(block)
    energies, eigenvectors = torch.linalg.eigh(samples.T @ samples * 60 / 5000)
    assert (
        compute_relative_error(
            sketch.compute_directions().T @ sketch.compute_directions(),
            eigenvectors[:, -10:] * energies[-10:] @ eigenvectors[:, -10:].T,
        )
        < 0.01
    )


def test_calibration_memory_is_bounded_and_subquadratic():
    class TensorSizeRecorder(TorchDispatchMode):
        max_numel = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.max_numel = max(
                [self.max_numel, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))]
            )
            return result

    max_sizes = []
    for batch_count in (16, 48):
        model = build_single_layer_gola(in_features=2048)
        with TensorSizeRecorder() as recorder:
            repartition(model, ({"x": torch.randn(64, 2048)} for _ in range(batch_count)), directions=8)
        max_sizes.append(recorder.max_numel)
    assert max_sizes[0] == max_sizes[1] < 2048**2 / 3


def build_opt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "ffn_dim": 16, "word_embed_proj_dim": 16, "num_hidden_layers": 1}
    return transformers.OPTForCausalLM(transformers.OPTConfig(**sizes, num_attention_heads=2))


@pytest.mark.parametrize("build_base", [build_llama, build_opt, build_t5])
def test_calibration_ignores_padding(build_base):
    def compute_projection_matrices(batch):
        model = build_gola(build_base, {"target_modules": "all-linear"})
        repartition(model, batch, directions=64)
        return torch.cat([(lora_a.directions.T @ lora_a.directions).flatten() for lora_a in list_factors(model)[::2]])

    mask, labels = (torch.arange(10) < 6).long().expand(8, -1), TOKENS.flip(0).index_fill(1, torch.arange(3, 10), -100)
    padded_matrices = compute_projection_matrices({"input_ids": TOKENS, "attention_mask": mask, "labels": labels})
    unpadded_matrices = compute_projection_matrices({"input_ids": TOKENS[:, :6], "labels": labels[:, :3].contiguous()})
    if build_base is build_llama:
        causal_mask = (torch.ones(10, 10).tril() * mask[:, None, None]).bool()
        for mask_variant in (causal_mask, torch.zeros(causal_mask.shape).masked_fill(~causal_mask, torch.finfo().min)):
            assert (
                compute_relative_error(
                    compute_projection_matrices({"input_ids": TOKENS, "attention_mask": mask_variant}),
                    unpadded_matrices,
                )
                < 0.02
            )
    assert (
        compute_relative_error(padded_matrices, unpadded_matrices)
        < 0.02
        < 0.2
        < compute_relative_error(
            compute_projection_matrices({"input_ids": TOKENS, "labels": TOKENS}), unpadded_matrices
        )
    )


def test_repartition_is_deterministic_and_preserves_mode_and_rng_state():
    first_model, second_model = (
        build_gola(lora={"lora_dropout": 0.5}).train(),
        build_gola(lora={"lora_dropout": 0.5}).train(),
    )
    for seed, model in enumerate((first_model, second_model)):
        torch.manual_seed(seed)
        rng_state = torch.get_rng_state()
        repartition(model, CALIBRATION_BATCHES)
        assert torch.equal(rng_state, torch.get_rng_state()) and all(module.training for module in model.modules())
    assert snapshot_state(first_model)[1] == snapshot_state(second_model)[1]


@pytest.mark.parametrize(
    ("batches", "error_type", "message"),
    [
        ([], ValueError, "at least one batch"),
        ([{"input_ids": TOKENS, "attention_mask": 0 * TOKENS}], ValueError, "not all padding"),
        ([{"input_ids": TOKENS[:1, :1]}], ValueError, "one token"),
        (["some text"], ValueError, "tokenizer="),
        ("some text", ValueError, "Put texts in a list"),
        (TOKENS, TypeError, "Name a tensor"),
        ([3.5], TypeError, "keyword inputs, not float"),
        ([{"title": "a", "body": "b"}], ValueError, "input is ambiguous"),
        ([*CALIBRATION_BATCHES, {"input_ids": TOKENS + 64}], IndexError, "out of range"),
        ([{"inputs_embeds": torch.full((1, 2, 32), torch.nan)}], ValueError, "NaN"),
    ],
)
def test_invalid_batches_raise_and_leave_model_unchanged(batches, error_type, message):
    model = build_gola()
    state_before = snapshot_state(model)
    with pytest.raises(error_type, match=message):
        repartition(model, batches)
    assert snapshot_state(model) == state_before
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_stale_optimizer_raises_unless_passed_to_repartition():
    model = train_model(get_peft_model(build_llama(), GOLAConfig()))
    stale_optimizer, updated_optimizer = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(model.parameters())
    repartition(train_model(model, 1, updated_optimizer), optimizer=updated_optimizer)
    with pytest.raises(RuntimeError, match="Make a new optimizer"):
        train_model(model, 1, stale_optimizer)
    redundant_before = flatten_ranks(model, "redundant")
    assert not torch.equal(flatten_ranks(train_model(model, 1, updated_optimizer), "redundant"), redundant_before)
    assert len(updated_optimizer.state) == len(list_factors(model))


@pytest.mark.parametrize("calibration", [None, CALIBRATION_BATCHES])
@pytest.mark.parametrize("checkpoint_step", [1, 2, 3])
def test_resume_before_or_after_callback_reproduces_outputs(calibration, checkpoint_step, tmp_path):
    def run_training(checkpoint):
        model = get_peft_model(build_llama(), GOLAConfig(task_type="CAUSAL_LM"))
        args = build_training_arguments(tmp_path, optim="adamw_torch", max_steps=5, save_strategy="steps", save_steps=1)
        callbacks = [RepartitionCallback(2, calibration)]
        transformers.Trainer(model, args, train_dataset=TOKEN_DATASET, callbacks=callbacks).train(checkpoint)
        return model

    uninterrupted_model = run_training(None)
    repartitioned_model = PeftModel.from_pretrained(build_llama(), tmp_path / "checkpoint-2")
    assert torch.equal(flatten_ranks(uninterrupted_model, "crucial"), flatten_ranks(repartitioned_model, "crucial"))
    assert (
        compute_relative_error(compute_outputs(uninterrupted_model), compute_outputs(repartitioned_model)) > 1e-3
        and last_penalty(uninterrupted_model) > 0
    )
    resumed_model = run_training(str(tmp_path / f"checkpoint-{checkpoint_step}"))
    assert torch.equal(compute_outputs(resumed_model), compute_outputs(uninterrupted_model))
    assert torch.equal(
        compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path / "checkpoint-5")),
        compute_outputs(uninterrupted_model),
    )


def test_callback_after_last_step_raises(tmp_path):
    trainer = transformers.Trainer(
        build_gola(),
        build_training_arguments(tmp_path),
        train_dataset=TOKEN_DATASET,
        callbacks=[RepartitionCallback(9)],
    )
    with pytest.raises(ValueError, match="before step 9"):
        trainer.train()


@pytest.mark.excludes_version("peft", "0.19", "not verified with transformers' load_adapter")
def test_calibrated_outputs_match_after_load_adapter_copy_and_compile(tmp_path):
    model = build_gola()
    repartition(model, CALIBRATION_BATCHES)
    train_model(model).save_pretrained(tmp_path)
    loaded_model = build_llama()
    loaded_model.load_adapter(str(tmp_path), is_trainable=True)
    for other_model in (loaded_model, copy.deepcopy(model), torch.compile(model, backend="aot_eager", fullgraph=True)):
        assert compute_relative_error(compute_outputs(other_model), compute_outputs(model)) < 1e-6
    assert sum(parameter.requires_grad for parameter in loaded_model.parameters()) == len(list_factors(loaded_model))
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 3


@pytest.mark.parametrize("case", ["linear", "conv2d", "rslora", "patterns", "dora", "embedding", "lora_bias"])
@pytest.mark.parametrize(("source_rank", "target_rank"), [(1, 16), (2, 3), (8, 32)])
def test_added_ranks_preserve_outputs_and_train(case, source_rank, target_rank, tmp_path):
    build_base, settings = CASES[case]
    lora = build_trained_lora(build_base(), **settings | {"r": source_rank})
    model = get_peft_model(build_base(), from_lora(lora, r=target_rank))
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5
    assert all(
        lora_b.concatenate_ranks().shape[1] >= target_rank and lora_b.crucial.flatten(1).any(0).all()
        for lora_b in list_factors(model)[1::2]
    )
    assert all(lora_b.redundant.flatten(1).any(0).all() for lora_b in list_factors(train_model(model))[1::2])
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_outputs(PeftModel.from_pretrained(build_base(), tmp_path)), compute_outputs(model))


def test_rank_reduction_small_rank_and_missing_adapter_raise():
    with pytest.raises(ValueError, match="only add ranks"):
        from_lora(build_trained_lora(build_llama()), r=4)
    with pytest.raises(ValueError, match=r"from_lora\(..., r=8\)"):
        from_lora(build_trained_lora(build_llama(), r=2))
    with pytest.raises(ValueError, match="no active GOLA adapter"):
        repartition(get_peft_model(build_llama(), LoraConfig()))


@pytest.mark.parametrize("use_manual_update", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_calibrated_state_dict_loads_into_uncalibrated_model(strict, use_manual_update):
    model, uncalibrated_model = build_single_layer_gola(), build_single_layer_gola()
    repartition(model, [{"x": sample_task_inputs(0)}])
    parameters = [factor.redundant for factor in list_factors(model)]
    train_on_random_target(
        model,
        sample_task_inputs(1),
        ManualSignSGD(parameters) if use_manual_update else torch.optim.Adam(parameters, 1e-2),
    )
    uncalibrated_model.load_state_dict(model.state_dict(), strict=strict)
    assert all(
        torch.equal(uncalibrated_model(sample_task_inputs(task_index)), model(sample_task_inputs(task_index)))
        for task_index in (0, 1)
    )


def test_partial_state_dict_requires_matching_crucial_ranks(tmp_path):
    model, matching_model, mismatched_model = (
        build_gola(calibration=calibration) for calibration in (CALIBRATION_BATCHES, CALIBRATION_BATCHES, None)
    )
    partial_state = {key: tensor for key, tensor in train_model(model).state_dict().items() if "crucial" not in key}
    matching_model.load_state_dict(partial_state, strict=False)
    assert torch.equal(compute_outputs(matching_model), compute_outputs(model))
    with pytest.raises(ValueError, match="not trained with"):
        mismatched_model.load_state_dict(partial_state, strict=False)
    with pytest.raises(ValueError, match="crucial ranks"):
        model.save_pretrained(tmp_path, state_dict=partial_state)


def test_repartition_does_not_use_default_generators(monkeypatch):
    """MPS has no `default_generators`. `repartition` samples from its own CPU generator."""
    monkeypatch.delattr(torch, "default_generator")
    monkeypatch.delattr(torch.cuda, "default_generators")
    model = build_gola()
    repartition(model, CALIBRATION_BATCHES)
    assert compute_relative_error(compute_outputs(model), compute_outputs(build_gola())) < 1e-5


def test_linear_combination_of_calibrated_adapter_raises():
    model = build_gola(calibration=CALIBRATION_BATCHES)
    model.add_adapter("other", from_lora(build_trained_lora(build_llama(), seed=2)))
    with pytest.raises(ValueError, match="Use 'cat'"):
        model.add_weighted_adapter(["default", "other"], [0.5, 0.5], "both", "linear")
    model.add_weighted_adapter(["default", "other"], [1.0, 0.0], "both", "cat")
    model.set_adapter("both")
    assert compute_relative_error(compute_outputs(model), compute_outputs(build_gola())) < 1e-5
