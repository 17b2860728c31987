"""Apply random operations to random adapters. Every saved format must reproduce the in-memory model's outputs.

Only supported adapters are sampled, so any error is a failure. GOLA_SEQUENCES sets the number of sequences.
Each is determined by its seed, so `test_random_operations_preserve_outputs[17]` reproduces one.
"""

import itertools
import os
import random
from functools import partial

import pytest
import torch
from peft import PeftModel, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from gola_peft import from_lora, repartition, save_replay_buffer, to_lora
from gola_peft_cli import main

from .architectures import (
    build_bert,
    build_gpt_oss,
    build_llava,
    build_mixtral,
    build_qwen3_moe,
    build_roberta,
    build_vit,
    build_whisper,
)
from .helpers import (
    IMAGES,
    TOKENS,
    build_bart,
    build_gpt2,
    build_llama,
    build_t5,
    build_trained_lora,
    compute_relative_error,
    get_state,
    get_trainable_parameters,
)

TEXT_INPUTS = {"input_ids": TOKENS}
SEQ2SEQ_INPUTS = TEXT_INPUTS | {"decoder_input_ids": TOKENS.flip(1)}
MODELS = {  # (builder, task type, inputs, head name)
    "llama": (build_llama, "CAUSAL_LM", TEXT_INPUTS, "lm_head"),
    "tied llama": (
        partial(build_llama, tie_word_embeddings=True, attention_bias=True),
        "CAUSAL_LM",
        TEXT_INPUTS,
        "lm_head",
    ),
    "gpt2": (build_gpt2, "CAUSAL_LM", TEXT_INPUTS, "lm_head"),
    "t5": (build_t5, "SEQ_2_SEQ_LM", SEQ2SEQ_INPUTS, "lm_head"),
    "bart": (build_bart, "SEQ_2_SEQ_LM", SEQ2SEQ_INPUTS, "lm_head"),
    "llama classifier": (partial(build_llama, "SequenceClassification", num_labels=3), "SEQ_CLS", TEXT_INPUTS, "score"),
    "roberta classifier": (partial(build_roberta, num_labels=3), "SEQ_CLS", TEXT_INPUTS, "classifier"),
    "bert tagger": (
        partial(build_bert, "ForTokenClassification", num_labels=4),
        "TOKEN_CLS",
        TEXT_INPUTS,
        "classifier",
    ),
    "bert": (build_bert, "FEATURE_EXTRACTION", TEXT_INPUTS, None),
    "vit": (partial(build_vit, num_labels=3), None, {"pixel_values": IMAGES}, "classifier"),
    "llava": (
        build_llava,
        "CAUSAL_LM",
        {"input_ids": TOKENS[:4].index_fill(1, torch.arange(4), 63), "pixel_values": IMAGES},
        "lm_head",
    ),
    "whisper": (build_whisper, None, {"input_features": IMAGES[:, 0], "decoder_input_ids": TOKENS[:4]}, "proj_out"),
}
MOE_MODELS = {
    build_base.__name__: (build_base, "CAUSAL_LM", TEXT_INPUTS, "lm_head")
    for build_base in (build_mixtral, build_qwen3_moe, build_gpt_oss)
}
# The float32 tolerance covers summation order. The others cover rounding of weights and activations.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 8 * 2**-10, torch.bfloat16: 8 * 2**-7}
OPERATIONS = ("train", "train", "calibrate", "reload", "export", "merge by command", "merge and unmerge")
SEQUENCE_COUNT = int(os.environ.get("GOLA_SEQUENCES", 24))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def sample_lora_settings(rng, model, task_type, head_name):
    layer_types = {
        name.rpartition(".")[2]: type(module)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D | nn.Conv2d)
        or (isinstance(module, nn.Embedding) and module is model.get_input_embeddings())
        if not name.startswith("classifier") and name != "score"
    }
    linear_names = sorted(
        name for name, layer_type in layer_types.items() if layer_type in (nn.Linear, Conv1D) and name != head_name
    )
    target_modules = {rng.choice(linear_names), *rng.sample(sorted(layer_types), rng.randint(0, 3))}
    norm_names = sorted(
        {name.rpartition(".")[2] for name, module in model.named_modules() if "Norm" in type(module).__name__}
    )
    modules_to_save = [
        name
        for name in (head_name, rng.choice(norm_names))
        if name and name not in target_modules and rng.random() < 0.35
    ]
    settings = {
        "task_type": rng.choice([task_type, task_type, None]),
        "target_modules": sorted(target_modules),
        "modules_to_save": modules_to_save or None,
        "r": rng.choice([4, 6, 8]),
        "lora_alpha": rng.choice([8, 13, 16]),
        "bias": rng.choice(["none", "none", "all", "lora_only"]),
        "use_rslora": rng.random() < 0.2,
        "use_dora": rng.random() < 0.15,
    }
    if rng.random() < 0.25:
        settings |= {"rank_pattern": {rng.choice(sorted(target_modules)): 5}, "alpha_pattern": {min(target_modules): 3}}
    embedding = model.get_input_embeddings()
    if (
        rng.random() < 0.15
        and type(embedding) is nn.Embedding
        and not (target_modules | set(modules_to_save)) - set(linear_names + norm_names)
    ):
        settings["trainable_token_indices"] = [5, 9]
    return settings


def add_expert_targets(rng, settings):
    """Add fused expert weights to the targets. PEFT does not support DoRA on them."""
    target_parameters = rng.sample(["experts.gate_up_proj", "experts.down_proj"], rng.randint(1, 2))
    settings = settings | {"target_parameters": target_parameters, "use_dora": False}
    if rng.random() < 0.4:
        for pattern, value in (("rank_pattern", 3), ("alpha_pattern", 5)):
            settings[pattern] = settings.get(pattern, {}) | {rng.choice(target_parameters): value}
    return settings


class AdapterLifecycle:
    """An in-memory model, with one method for each operation."""

    def __init__(self, rng, models):
        self.rng, self.directory_names = rng, map(str, itertools.count())
        model_name = rng.choice(sorted(models))
        build_base, task_type, inputs, head_name = models[model_name]
        self.dtype = rng.choice([torch.float32] * 4 + [torch.bfloat16, torch.float16])
        if model_name in MOE_MODELS:  # in half precision, rounding can route a token to a different expert
            self.dtype = torch.float32
        self.inputs = {
            key: value.to(self.dtype) if value.is_floating_point() else value for key, value in inputs.items()
        }
        base_model = build_base().to(self.dtype)
        base_model.save_pretrained("base")
        self.load_model = type(base_model).from_pretrained
        settings = sample_lora_settings(rng, base_model, task_type, head_name)
        if model_name in MOE_MODELS:
            settings = add_expert_targets(rng, settings)
        print(model_name, self.dtype, settings)
        self.model = build_trained_lora(self.load_model("base"), rng.randrange(1000), **settings)
        self.convert(self.save())

    @torch.no_grad()
    def compute_outputs(self, model):
        return model.eval()(**self.inputs)[0]

    def assert_outputs_match(self, other_model, expected=None):
        expected = self.compute_outputs(self.model) if expected is None else expected
        assert compute_relative_error(self.compute_outputs(other_model), expected) < TOLERANCES[self.dtype]

    def save(self):
        self.model.save_pretrained(directory := next(self.directory_names))
        return directory

    def replace_model(self, model):
        self.assert_outputs_match(model)
        self.model = model

    def convert(self, lora_directory):
        rank = self.rng.choice([None, None, 12])
        if self.rng.random() < 0.3:
            directory = next(self.directory_names)
            assert main(["convert", lora_directory, directory, *(["--rank", str(rank)] if rank else [])]) == 0
            self.replace_model(PeftModel.from_pretrained(self.load_model("base"), directory, is_trainable=True))
        else:
            self.replace_model(get_peft_model(self.load_model("base"), from_lora(lora_directory, r=rank)))

    def train(self):
        outputs_before, parameters = self.compute_outputs(self.model), get_trainable_parameters(self.model)
        optimizer = torch.optim.Adam(parameters, 1e-2, eps=1e-4)  # the default underflows in a float16 head
        for _ in range(2):
            (100 * self.model.train()(**self.inputs)[0].float().sin().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert not torch.equal(self.compute_outputs(self.model), outputs_before)

    def calibrate(self):
        outputs_before = self.compute_outputs(self.model)
        repartition(self.model, [self.inputs])
        self.assert_outputs_match(self.model, outputs_before)

    def reload(self):
        directory, replay_buffer = self.save(), None
        if get_state(self.model).calibration_ids:
            save_replay_buffer(self.model, replay_buffer := f"{directory}.safetensors")
        if self.rng.random() < 0.5:
            self.replace_model(
                get_peft_model(self.load_model("base"), from_lora(directory, replay_buffer=replay_buffer))
            )
            return
        model = PeftModel.from_pretrained(self.load_model("base"), directory, is_trainable=True)
        if replay_buffer is not None:
            repartition(model, replay_buffer=replay_buffer)
        self.replace_model(model)

    def export(self):
        to_lora(self.model if self.rng.random() < 0.5 else self.save(), directory := next(self.directory_names))
        self.assert_outputs_match(PeftModel.from_pretrained(self.load_model("base"), directory))
        if self.rng.random() < 0.5:
            self.convert(directory)

    def merge_by_command(self):
        directory = next(self.directory_names)
        assert main(["merge", self.save(), directory]) == 0
        self.assert_outputs_match(self.load_model(directory))

    def merge_and_unmerge(self):
        outputs_before = self.compute_outputs(self.model)
        self.model.merge_adapter()
        self.assert_outputs_match(self.model, outputs_before)
        self.model.unmerge_adapter()
        self.assert_outputs_match(self.model, outputs_before)

    def merge_and_unload(self):
        outputs_before = self.compute_outputs(self.model)
        self.model.merge_and_unload().save_pretrained(directory := next(self.directory_names))
        self.assert_outputs_match(self.load_model(directory), outputs_before)


def run_random_operations(models, seed):
    rng = random.Random(seed)
    lifecycle = AdapterLifecycle(rng, models)
    for operation in [*rng.choices(OPERATIONS, k=rng.randint(3, 6)), "merge and unload"]:
        print(operation)
        getattr(lifecycle, operation.replace(" ", "_"))()


@pytest.mark.parametrize("seed", range(SEQUENCE_COUNT))
def test_random_operations_preserve_outputs(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_random_operations(MODELS, seed)


@pytest.mark.excludes_version("peft", "0.19", "cannot load a LoRA into fused experts")
@pytest.mark.parametrize("seed", range(SEQUENCE_COUNT // 4))
def test_random_operations_preserve_outputs_with_fused_experts(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_random_operations(MOE_MODELS, seed)
