"""Unsloth's CPU backend, which uses PEFT's layers."""

import pytest
import torch

from gola_peft_cli import main

pytest.importorskip("unsloth")

from datasets import Dataset
from safetensors.torch import load_file
from trl import SFTConfig, SFTTrainer

from .job import STEP_COUNT, assert_trained_adapter, read_doc_examples


def test_unsloth_trains_and_merges(replay_records):
    assert main(["convert", "my-lora", "my-gola"]) == 0
    exec(read_doc_examples("Unsloth")[0], namespace := {})
    model, tokenizer = namespace["model"], namespace["tokenizer"]
    step_settings = {"max_steps": STEP_COUNT, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    sft_config = SFTConfig("run", learning_rate=1e-3, bf16=False, report_to="none", max_length=32, **step_settings)
    SFTTrainer(model, sft_config, train_dataset=Dataset.from_json("new.jsonl"), processing_class=tokenizer).train()
    model.save_pretrained("trained")
    assert_trained_adapter("trained", replay_records)
    model.save_pretrained_merged("its-merge", tokenizer)
    unsloth_tensors, gola_tensors = (
        load_file(f"{directory}/model.safetensors") for directory in ("its-merge", "merged")
    )
    torch.testing.assert_close(unsloth_tensors, {name: tensor.half() for name, tensor in gola_tensors.items()})
