"""The examples of docs/tools.md, and assertions on the adapters that each tool trains."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import LlamaForCausalLM

from gola_peft_cli import main

from ..helpers import compute_outputs, compute_relative_error, flatten_ranks, list_factors

STEP_COUNT = 4
TOOLS_PAGE = Path(__file__).resolve().parents[2] / "docs" / "tools.md"


def read_doc_examples(tool_name):
    section = TOOLS_PAGE.read_text("utf-8").partition(f"\n## {tool_name}\n")[2].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.S)


def write_config(example_yaml, **settings):
    Path("config.yaml").write_text(yaml.safe_dump(yaml.safe_load(example_yaml) | settings))


def load_base():
    return LlamaForCausalLM.from_pretrained("my-base")


def load_saved_adapter(directory):
    return PeftModel.from_pretrained(load_base(), str(directory))


def assert_trained_adapter(directory, replay_records):
    """Compare a trained adapter with its source LoRA, then export and merge it."""
    assert len(replay_records) == STEP_COUNT and replay_records[-1].replay_strength > 0
    first_step, model = replay_records[0], load_saved_adapter(directory)
    assert (
        compute_relative_error(first_step.outputs, compute_outputs(load_saved_adapter("my-lora")))
        < 1e-5
        < compute_relative_error(first_step.outputs, compute_outputs(model))
    )
    assert torch.equal(flatten_ranks(model, "crucial"), first_step.crucial)
    assert (flatten_ranks(model, "redundant") != first_step.redundant).float().mean() > 0.99
    assert len(model.peft_config["default"].calibration_ids) == 1

    assert main(["export", str(directory), "exported"]) == main(["merge", str(directory), "merged"]) == 0
    for deployed_model in (load_saved_adapter("exported"), LlamaForCausalLM.from_pretrained("merged")):
        assert (
            not list_factors(deployed_model)
            and compute_relative_error(compute_outputs(deployed_model), compute_outputs(model)) < 1e-5
        )


def assert_resumed_run(directory, replay_records):
    """Assert that a run resumed halfway starts from the original run's weights and continues replay."""
    original_steps, resumed_steps = replay_records[STEP_COUNT // 2 : STEP_COUNT], replay_records[STEP_COUNT:]
    assert len(resumed_steps) == len(original_steps) and torch.equal(
        resumed_steps[0].redundant, original_steps[0].redundant
    )
    assert resumed_steps[0].replay_strength == pytest.approx(original_steps[0].replay_strength, rel=1e-4)
    assert torch.equal(flatten_ranks(load_saved_adapter(directory), "crucial"), original_steps[0].crucial)
