"""Unsloth's GPU kernels, which bypass the layers. On a CPU, set UNSLOTH_ALLOW_CPU=1 and TRITON_INTERPRET=1.

Its loader needs a GPU, so the test patches a small model as `patch_peft_model` does.
"""

from types import MethodType

import pytest
import torch
from torch.nn import functional as F

from gola_peft import drift, last_penalty, repartition

from ..helpers import (
    TOKENS,
    build_gola,
    compute_outputs,
    compute_relative_error,
    flatten_ranks,
    list_factors,
    train_model,
)

pytest.importorskip("unsloth")

from unsloth.kernels import apply_lora_mlp_swiglu, apply_lora_o, apply_lora_qkv
from unsloth.models.llama import original_apply_o, original_apply_qkv
from unsloth_zoo.training_utils import prepare_model_for_training


def run_attention(self, hidden_states, **_):
    return self.apply_o(self, F.scaled_dot_product_attention(*self.apply_qkv(self, hidden_states))), None


def build_model(use_kernels):
    model = build_gola(lora={"target_modules": "all-linear", "task_type": "CAUSAL_LM"})
    model.config.dtype = torch.float32
    prepare_model_for_training(model, use_gradient_checkpointing=False)
    for block in model.get_base_model().model.layers:
        attention = block.self_attn
        attention.forward = MethodType(run_attention, attention)
        attention.apply_qkv = apply_lora_qkv if use_kernels else original_apply_qkv
        attention.apply_o = apply_lora_o if use_kernels else original_apply_o
        if use_kernels:
            block.mlp.forward = MethodType(apply_lora_mlp_swiglu, block.mlp)
    return model


def test_unsloth_kernels_match_layer_training():
    fused_model, reference_model, layer_calls = build_model(True), build_model(False), []
    for layer in (module for module in fused_model.modules() if hasattr(module, "lora_A")):
        layer.register_forward_pre_hook(lambda *_: layer_calls.append(True))
    assert (
        compute_relative_error(compute_outputs(fused_model), compute_outputs(reference_model)) < 1e-5
        and not layer_calls
    )

    for model in (fused_model, reference_model):
        repartition(model, [{"input_ids": TOKENS.flip(1)}], directions=4)
    assert all(lora_a.get_projector() is not None for lora_a in list_factors(fused_model)[::2])
    crucial_before, redundant_before = flatten_ranks(fused_model, "crucial"), flatten_ranks(fused_model, "redundant")
    for model in (fused_model, reference_model):
        train_model(model, 4, torch.optim.SGD(model.parameters(), 10.0))
    assert all(factor.crucial.requires_grad for factor in list_factors(fused_model))  # Unsloth has unfrozen them
    assert torch.equal(flatten_ranks(fused_model, "crucial"), crucial_before)
    assert (
        compute_relative_error(
            flatten_ranks(fused_model, "redundant") - redundant_before,
            flatten_ranks(reference_model, "redundant") - redundant_before,
        )
        < 1e-3
    )
    assert last_penalty(fused_model) > 0 and drift(fused_model) == pytest.approx(drift(reference_model), rel=1e-3)
