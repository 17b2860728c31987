import json
import runpy
import sys
from pathlib import Path

import pytest

from .job import STEP_COUNT, assert_resumed_run, assert_trained_adapter, read_doc_examples, write_config

pytest.importorskip("llamafactory")

SETTINGS = {"output_dir": "run", "learning_rate": 1e-3, "max_steps": STEP_COUNT}


@pytest.fixture
def launcher(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["llamafactory", "config.yaml"])
    return lambda: runpy.run_module("gola_peft.tools.llamafactory", run_name="__main__")


def write_sft_config(**settings):
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    dataset_info = {
        "file_name": "new.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
        "tags": tags,
    }
    Path("dataset_info.json").write_text(json.dumps({"new": dataset_info}))
    job_settings = {"stage": "sft", "do_train": True, "dataset": "new", "dataset_dir": ".", "template": "empty"}
    step_settings = {"save_steps": STEP_COUNT // 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    write_config(
        read_doc_examples("LLaMA-Factory")[0],
        **SETTINGS | job_settings | step_settings | {"report_to": "none"} | settings,
    )


def test_llamafactory_trains_and_resumes(replay_records, launcher):
    write_sft_config()
    launcher()
    assert_trained_adapter("run", replay_records)
    write_sft_config(output_dir="again", resume_from_checkpoint=f"run/checkpoint-{STEP_COUNT // 2}")
    launcher()
    assert_resumed_run("again", replay_records)


@pytest.mark.parametrize("invalid_settings", [{"adapter_name_or_path": None}, {"create_new_adapter": True}], ids=str)
def test_config_without_gola_raises(invalid_settings, replay_records, launcher):
    write_sft_config(**invalid_settings)
    with pytest.raises(ValueError, match="would not use GOLA"):
        launcher()


def test_v1_engine_trains(replay_records, launcher, monkeypatch):
    monkeypatch.setenv("USE_V1", "1")
    samples = [json.loads(line) for line in Path("new.jsonl").read_text().splitlines()]
    for message in (message for sample in samples for message in sample["messages"]):
        message.update(content=[{"type": "text", "value": message["content"]}], loss_weight=1.0)
    Path("new.json").write_text(json.dumps(samples))
    job_settings = {"train_dataset": "new.json", "template": "chatml", "micro_batch_size": 2, "batching_workers": 0}
    write_config(read_doc_examples("LLaMA-Factory")[1], **SETTINGS | job_settings, bf16=False)
    launcher()
    assert_trained_adapter("run", replay_records)
