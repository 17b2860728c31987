from pathlib import Path

import pytest
import torch

from ..helpers import flatten_ranks, list_factors
from .job import (
    STEP_COUNT,
    assert_resumed_run,
    assert_trained_adapter,
    load_saved_adapter,
    read_doc_examples,
    write_config,
)

pytest.importorskip("axolotl")

SETTINGS = {
    "datasets": [{"path": "new.jsonl", "type": "chat_template"}],
    "output_dir": "run",
    "sequence_len": 32,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": True,
    "learning_rate": 1e-3,
    "optimizer": "adamw_torch",
    "max_steps": STEP_COUNT,
    "save_steps": STEP_COUNT // 2,
    "bf16": False,
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
}


@pytest.fixture
def isolated_accelerate_state():
    """Override the autouse reset, because Axolotl keeps references to Accelerate's state between tests."""


def run_axolotl(**settings):
    from axolotl.cli.train import do_cli

    write_config(read_doc_examples("Axolotl")[0], **SETTINGS | settings)
    do_cli("config.yaml")


def test_axolotl_trains_resumes_and_rejects_its_own_merge(replay_records):
    from axolotl.cli.merge_lora import do_cli as merge

    run_axolotl()
    assert_trained_adapter("run", replay_records)
    run_axolotl(output_dir="again", resume_from_checkpoint=f"run/checkpoint-{STEP_COUNT // 2}")
    assert_resumed_run("again", replay_records)
    with pytest.raises(ValueError, match="gola-peft merge"):
        merge("config.yaml", lora_model_dir="run")
    assert not Path("again/merged").exists()


def test_entry_point_plugin_trains_4_bit_base(replay_records, monkeypatch):
    from axolotl.integrations.base import PluginManager

    module_types, plugin_manager = [], PluginManager.get_instance()
    monkeypatch.setattr(
        plugin_manager, "post_model_load", lambda cfg, model: module_types.extend(map(type, model.modules()))
    )
    run_axolotl(plugins=None, adapter="qlora", load_in_4bit=True)
    assert "Linear4bit" in {module_type.__name__ for module_type in module_types} and len(replay_records) == STEP_COUNT
    assert list_factors(model := load_saved_adapter("run")) and torch.equal(
        flatten_ranks(model, "crucial"), replay_records[0].crucial
    )


@pytest.mark.parametrize("invalid_settings", [{"lora_model_dir": None}, {"adapter": None}, {"rl": "dpo"}], ids=str)
def test_config_without_gola_raises(invalid_settings, replay_records):
    with pytest.raises(ValueError, match=next(iter(invalid_settings))):
        run_axolotl(**invalid_settings)
