"""The penalty is applied once per optimizer step, with the same weight, in any training loop."""

import copy
import gc
import weakref

import pytest
import torch
from peft import PeftModel, get_peft_model
from peft.optimizers import create_lorafa_optimizer

from gola_peft import GOLAConfig, last_penalty, orthogonal_loss

from ..helpers import (
    TOKENS,
    build_gola,
    build_llama,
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

ORTH_WEIGHT = 0.007  # large enough that some entries of the automatic penalty's gradient are clamped


def build_exact_penalty_model(**overrides):
    """With two groups there is one pair, so the reference formula needs no sampling."""
    return build_gola(**{"num_groups": 2, "orth_channels": None, "orth_weight": ORTH_WEIGHT} | overrides)


def compute_task_loss(model):
    return run_forward(model).sin().mean()


def build_sgd(model, **settings):
    return torch.optim.SGD(get_trainable_parameters(model), 0.1, **settings)


def step_default(model):
    compute_task_loss(model).backward()
    build_sgd(model).step()


def step_with_accumulation(model):
    for input_ids in TOKENS.chunk(4):
        (model(input_ids=input_ids).logits.sin().mean() / 4).backward()
    build_sgd(model).step()


def step_with_grad_scaler(model, fused=False, unscale_first=False, is_explicit=False):
    optimizer, scaler = build_sgd(model, fused=fused), torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(compute_task_loss(model) + (orthogonal_loss(model) if is_explicit else 0)).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)


def step_with_closure(model, as_keyword=False, is_explicit=False):
    def compute_loss():
        (compute_task_loss(model) + (orthogonal_loss(model) if is_explicit else 0)).backward()

    build_sgd(model).step(closure=compute_loss) if as_keyword else build_sgd(model).step(compute_loss)


class SGDSubclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def step_with_optimizer_subclass(model):
    build_sgd(model)  # torch hooks a class's step when it is first instantiated, so now both run the hook
    compute_task_loss(model).backward()
    SGDSubclass(get_trainable_parameters(model), 0.1).step()


class OptimizerWrapper(torch.optim.Optimizer):
    def __init__(self, inner_optimizer):
        super().__init__(inner_optimizer.param_groups, {})
        self.inner_optimizer = inner_optimizer

    def step(self, closure=None):
        return self.inner_optimizer.step(closure)


def step_with_optimizer_wrapper(model):
    OptimizerWrapper(build_sgd(model)).step(lambda: compute_task_loss(model).backward())


def step_with_two_optimizers(model):
    compute_task_loss(model).backward()
    for parameters in (get_trainable_parameters(model)[:3], get_trainable_parameters(model)[3:]):
        torch.optim.SGD(parameters, 0.1).step()


def step_after_failed_step(model):
    optimizer = build_sgd(model)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    compute_task_loss(model).backward()
    optimizer.step()


def step_with_explicit_penalty(model):
    (compute_task_loss(model) + orthogonal_loss(model)).backward()
    build_sgd(model).step()


def step_with_separate_penalty_backward(model):
    orthogonal_loss(model).backward()
    step_default(model)


def step_with_logged_penalty(model):
    assert orthogonal_loss(model).item() > 0
    step_default(model)


def step_with_discarded_penalty(model):
    orthogonal_loss(model).backward()
    model.zero_grad()
    step_default(model)


def step_with_inspected_penalty(model):
    torch.autograd.grad(orthogonal_loss(model), get_trainable_parameters(model))
    step_default(model)


def step_with_checkpointing(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    step_default(model.train())


STEP_FUNCTIONS = {
    loop.__name__: loop
    for loop in (
        *(
            step_default,
            step_with_accumulation,
            step_with_grad_scaler,
            step_with_closure,
            step_with_optimizer_subclass,
            step_with_optimizer_wrapper,
            step_with_two_optimizers,
            step_after_failed_step,
            step_with_checkpointing,
        ),
        *(
            step_with_explicit_penalty,
            step_with_separate_penalty_backward,
            step_with_logged_penalty,
            step_with_discarded_penalty,
            step_with_inspected_penalty,
        ),
    )
} | {
    "scaled fused": lambda model: step_with_grad_scaler(model, fused=True),
    "scaled fused unscaled": lambda model: step_with_grad_scaler(model, fused=True, unscale_first=True),
    "scaled fused explicit": lambda model: step_with_grad_scaler(model, fused=True, is_explicit=True),
    "closure keyword": lambda model: step_with_closure(model, as_keyword=True),
    "closure explicit": lambda model: step_with_closure(model, is_explicit=True),
}
EXPLICIT_PENALTY_CASES = (
    "step_with_explicit_penalty",
    "step_with_separate_penalty_backward",
    "scaled fused explicit",
    "closure explicit",
)


@pytest.mark.parametrize("case", STEP_FUNCTIONS)
def test_step_gradient_matches_formula(case):
    model = build_exact_penalty_model()
    for run_step in (STEP_FUNCTIONS[case], STEP_FUNCTIONS[case], step_default):
        reference_model = copy.deepcopy(model)
        penalty = compute_literal_penalty(reference_model, ORTH_WEIGHT)
        reference_model.zero_grad()
        compute_task_loss(reference_model).backward()
        task_gradients, penalty_gradients = (
            [item.grad for item in get_trainable_parameters(reference_model)],
            torch.autograd.grad(penalty, get_trainable_parameters(reference_model)),
        )
        if run_step is step_default or case not in EXPLICIT_PENALTY_CASES:
            penalty_gradients = [
                compute_bounded_gradient(*item, ORTH_WEIGHT)
                for item in zip(task_gradients, penalty_gradients, list_factors(reference_model), strict=True)
            ]
        expected = torch.cat(
            [
                (task_gradient + penalty_gradient).flatten()
                for task_gradient, penalty_gradient in zip(task_gradients, penalty_gradients, strict=True)
            ]
        )
        redundant_before = flatten_ranks(model, "redundant")
        model.zero_grad()
        run_step(model)
        assert compute_relative_error((redundant_before - flatten_ranks(model, "redundant")) / 0.1, expected) < 1e-4
        assert last_penalty(model) == pytest.approx(penalty.item(), rel=1e-5)


def test_explicit_and_automatic_penalties_sample_identically():
    automatic_model, explicit_model = (build_gola(lora={"r": 16}, orth_weight=1.0, orth_channels=8) for _ in range(2))
    zero_lr_optimizer, optimizer = (
        torch.optim.SGD(get_trainable_parameters(model), 0.0) for model in (automatic_model, explicit_model)
    )
    for _ in range(4):
        optimizer.zero_grad()
        (compute_task_loss(explicit_model) + orthogonal_loss(explicit_model)).backward()
        optimizer.step()
        assert last_penalty(explicit_model) == pytest.approx(
            last_penalty(train_model(automatic_model, 1, zero_lr_optimizer)), rel=1e-6
        )


def test_penalty_sampling_depends_only_on_seed_and_step():
    def collect_penalties(seed, extra_call_count):
        model = build_gola()
        model.peft_config["default"].seed = seed
        optimizer, penalties = torch.optim.SGD(get_trainable_parameters(model), 0.0), []
        torch.manual_seed(extra_call_count)
        for _ in range(3):
            rng_state = torch.get_rng_state()
            penalties.append(last_penalty(train_model(model, 1, optimizer)))
            assert torch.equal(rng_state, torch.get_rng_state())
            for _ in range(extra_call_count):
                compute_outputs(model)
                orthogonal_loss(model)
        return penalties

    assert collect_penalties(0, 0) == collect_penalties(0, 2) != collect_penalties(1, 0)
    assert len(set(collect_penalties(0, 0))) == 3


@pytest.mark.parametrize(("is_explicit", "use_transformers_loader"), [(False, False), (True, False), (False, True)])
def test_resume_reproduces_uninterrupted_weights(is_explicit, use_transformers_loader, tmp_path):
    def run_steps(model, optimizer, step_count):
        for _ in range(step_count):
            optimizer.zero_grad()
            (compute_task_loss(model) + (orthogonal_loss(model) if is_explicit else 0)).backward()
            optimizer.step()

    model = build_gola(orth_weight=1.0, orth_channels=8)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    run_steps(model, optimizer, 2)
    model.save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    run_steps(model, optimizer, 2)

    if use_transformers_loader:  # it does not restore gola_progress, so the optimizer's step count is used
        (resumed_model := build_llama()).load_adapter(str(tmp_path), is_trainable=True)
    else:
        resumed_model = PeftModel.from_pretrained(build_llama(), tmp_path, is_trainable=True)
    optimizer = torch.optim.AdamW(resumed_model.parameters(), 1e-2)
    optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt", weights_only=True))
    run_steps(resumed_model, optimizer, 2)
    for part in ("crucial", "redundant"):
        assert torch.equal(flatten_ranks(resumed_model, part), flatten_ranks(model, part))


def test_lbfgs_lowers_task_loss_plus_explicit_penalty():
    model = build_exact_penalty_model()
    expected = (compute_task_loss(model) + compute_literal_penalty(model, ORTH_WEIGHT)).item()

    def compute_loss():
        model.zero_grad()
        loss = compute_task_loss(model) + orthogonal_loss(model)
        loss.backward()
        return loss.detach()

    optimizer = torch.optim.LBFGS(get_trainable_parameters(model), max_iter=3, line_search_fn="strong_wolfe")
    assert optimizer.step(compute_loss).item() == pytest.approx(expected)
    assert compute_task_loss(model) + compute_literal_penalty(model, ORTH_WEIGHT) < expected


def train_with_master_weights(model, is_explicit=False):
    master_weights = [parameter.detach().clone().requires_grad_() for parameter in get_trainable_parameters(model)]
    optimizer = torch.optim.SGD(master_weights, 0.1)
    for _ in range(3):
        model.zero_grad()
        (compute_task_loss(model) + (orthogonal_loss(model) if is_explicit else 0)).backward()
        for master_weight, parameter in zip(master_weights, get_trainable_parameters(model), strict=True):
            master_weight.grad = parameter.grad.clone()
        optimizer.step()
        for master_weight, parameter in zip(master_weights, get_trainable_parameters(model), strict=True):
            parameter.data.copy_(master_weight)


def build_reloaded_model(directory):
    build_gola().save_pretrained(directory)
    model = PeftModel.from_pretrained(build_llama().bfloat16(), directory)
    model.set_adapter("default")
    return model


@pytest.mark.parametrize(
    "build_model",
    [
        lambda _: build_gola(),
        lambda _: copy.deepcopy(build_gola()),
        lambda _: get_peft_model(build_llama().bfloat16(), GOLAConfig()),
        lambda _: torch.compile(build_gola(), backend="aot_eager"),
        build_reloaded_model,
    ],
)
def test_master_weights_without_explicit_penalty_raise(build_model, tmp_path):
    with pytest.raises(RuntimeError, match="orthogonal_loss"):
        train_with_master_weights(build_model(tmp_path))


@pytest.mark.parametrize(("orth_weight", "is_explicit"), [(ORTH_WEIGHT, True), (0, False)])
def test_master_weights_train_with_explicit_or_zero_penalty(orth_weight, is_explicit):
    model, reference_model = (
        build_exact_penalty_model(orth_weight=orth_weight),
        build_exact_penalty_model(orth_weight=orth_weight),
    )
    train_with_master_weights(model, is_explicit)
    for _ in range(3):
        reference_model.zero_grad()
        step_with_explicit_penalty(reference_model)
    assert compute_relative_error(flatten_ranks(model, "redundant"), flatten_ranks(reference_model, "redundant")) < 1e-6


def test_loading_weights_between_backward_passes_does_not_raise():
    model, trained_model = build_gola(), train_model(build_gola())
    compute_task_loss(model).backward()
    model.load_state_dict(trained_model.state_dict())
    assert last_penalty(model) is None
    assert last_penalty(train_model(model)) > 0


def test_lora_step_ignores_gola_model_in_same_process():
    gola_model, lora = build_gola(orth_weight=100.0), build_trained_lora(build_llama())
    compute_task_loss(gola_model).backward()
    grads = [parameter.grad.clone() for parameter in get_trainable_parameters(gola_model)]
    compute_task_loss(lora).backward()
    expected = [parameter.detach().add(parameter.grad, alpha=-0.1) for parameter in get_trainable_parameters(lora)]
    optimizer = build_sgd(lora)
    param_groups = optimizer.state_dict()["param_groups"]
    optimizer.step()
    assert all(map(torch.equal, get_trainable_parameters(lora), expected))
    assert all(map(torch.equal, (parameter.grad for parameter in get_trainable_parameters(gola_model)), grads))
    assert optimizer.state_dict()["param_groups"] == param_groups
    with pytest.raises(ValueError, match="no active GOLA adapter"):
        orthogonal_loss(lora)


def test_unused_layer_is_not_updated():
    model = build_gola(orth_weight=1.0)
    redundant_before = [factor.redundant.clone() for factor in list_factors(model)]
    model.get_base_model().model.layers[0].self_attn.q_proj(torch.ones(32)).sum().backward()
    torch.optim.Adam(get_trainable_parameters(model)).step()
    is_updated = [
        not torch.equal(factor.redundant, weight_before)
        for factor, weight_before in zip(list_factors(model), redundant_before, strict=True)
    ]
    assert is_updated == [True] * 2 + [False] * 6


def test_deleted_model_is_garbage_collected():
    model = train_model(build_gola())
    orthogonal_loss(model).backward()
    weight_reference = weakref.ref(list_factors(model)[0])
    del model
    gc.collect()
    assert weight_reference() is None


def test_explicit_penalty_is_resampled_and_resumes_without_optimizer(tmp_path):
    def collect_penalties(model, step_count):
        penalties = []
        for _ in range(step_count):
            (penalty := orthogonal_loss(model)).backward()
            penalties.append(penalty.item())
        return penalties

    model = build_gola(lora={"r": 16})
    first_penalties = collect_penalties(model, 3)
    model.save_pretrained(tmp_path)
    state_loaded_model = build_gola(lora={"r": 16})
    state_loaded_model.load_state_dict(model.state_dict())
    later_penalties = collect_penalties(model, 3)
    assert len({*first_penalties, *later_penalties}) == 6
    assert (
        collect_penalties(PeftModel.from_pretrained(build_llama(), tmp_path, is_trainable=True), 3) == later_penalties
    )
    assert collect_penalties(state_loaded_model, 3) == later_penalties


def test_gola_optimizer_state_in_lora_run_raises():
    model, lora = build_gola(), build_trained_lora(build_llama())
    gola_optimizer, optimizer = (
        torch.optim.AdamW(get_trainable_parameters(peft_model), fused=True) for peft_model in (model, lora)
    )
    train_model(model, 1, gola_optimizer)
    optimizer.load_state_dict(gola_optimizer.state_dict())
    with pytest.raises(RuntimeError, match="state is from a GOLA run"):
        train_model(lora, 1, optimizer)


def test_training_adapter_loaded_for_inference_raises(tmp_path):
    build_gola().save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(build_llama(), tmp_path).train()
    with pytest.raises(RuntimeError, match="is_trainable=True"):
        torch.optim.AdamW([{"params": get_trainable_parameters(model)}]).step()  # as a Trainer builds it


@pytest.mark.requires_version("peft", "0.22", "LoRA-FA's current signature")
def test_lora_fa_optimizer_raises():
    model = build_gola()
    with pytest.raises(RuntimeError, match="LoRA-FA"):
        train_model(model, 1, create_lorafa_optimizer(model, lr=1e-3))


def test_torch_optimizer_ignores_stale_deepspeed_master_weights():
    model, reference_model = (build_gola(calibration=[{"input_ids": TOKENS}]) for _ in range(2))
    for parameter in get_trainable_parameters(model):  # as a destroyed engine leaves them
        parameter._hp_mapping, parameter.set_full_hp_param = None, lambda _: None
        parameter.get_full_hp_param = torch.zeros_like(parameter).clone
    assert torch.equal(
        flatten_ranks(train_model(model), "redundant"), flatten_ranks(train_model(reference_model), "redundant")
    )
