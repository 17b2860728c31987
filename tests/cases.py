"""LoRA configurations that the lifecycle tests share, as (base model builder, LoRA settings)."""

from functools import partial

import pytest

from .helpers import ConvNet, build_bart, build_gpt2, build_llama, build_t5

build_classifier = partial(build_llama, "SequenceClassification", num_labels=3)
build_llama_with_biases = partial(build_llama, attention_bias=True, mlp_bias=True)
PATTERNS = {"rank_pattern": {"v_proj": 5, "layers.1.self_attn.q_proj": 16}, "alpha_pattern": {"q_proj": 3}}
CASES = {
    "linear": (build_llama, {"target_modules": "all-linear", "lora_dropout": 0.1}),
    "conv1d": (build_gpt2, {"target_modules": ["c_attn", "c_proj", "matches_nothing"], "fan_in_fan_out": False}),
    "conv2d": (ConvNet, {"target_modules": ["conv", "point", "fc"], "modules_to_save": ["head", "norm"]}),
    "head": (build_classifier, {"task_type": "SEQ_CLS"}),
    "patterns": (build_llama, PATTERNS),
    "rslora": (build_llama, {"use_rslora": True, **PATTERNS}),
    "r3": (build_llama, {"r": 3}),
    "some layers": (build_llama, {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
    "regex": (build_llama, {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["k_proj"]}),
    "all biases": (build_gpt2, {"bias": "all"}),
    "all biases and a head": (ConvNet, {"target_modules": ["fc"], "bias": "all", "modules_to_save": ["head", "norm"]}),
    "own biases": (build_llama_with_biases, {"bias": "lora_only"}),
    "lora_bias": (build_llama_with_biases, {"lora_bias": True, "use_rslora": True}),
    "dora": (build_llama, {"use_dora": True, **PATTERNS}),
    "dora conv2d": (ConvNet, {"target_modules": ["conv"], "use_dora": True, "modules_to_save": ["norm"]}),
    "embedding": (build_llama, {"target_modules": ["embed_tokens", "q_proj", "lm_head"], "use_rslora": True}),
    "dora embedding": (build_llama, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied embedding": (build_gpt2, {"target_modules": ["wte", "c_attn"]}),
    "tied output": (build_gpt2, {"target_modules": ["lm_head"]}),
    "tied both": (build_gpt2, {"target_modules": ["wte", "lm_head"]}),
    "tied bart": (build_bart, {"target_modules": ["lm_head", "q_proj"]}),
    "tied bart, saved head": (build_bart, {"modules_to_save": ["lm_head"]}),
    "tied t5": (build_t5, {"target_modules": ["shared", "lm_head", "q"]}),
    "tied heads": (
        partial(build_llama, tie_word_embeddings=True),
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "velora": (build_llama, {"velora_config": {"num_groups": 4}}),
    "trainable tokens": (build_llama, {"trainable_token_indices": [3, 5, 7]}),
}
REQUIRES_PADDED_CONV_MERGE = pytest.mark.requires_version(
    "peft", "0.22", "merging a convolution with reflection padding"
)
