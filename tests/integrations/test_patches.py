"""Patches are installed when first needed, can be uninstalled, and leave code without GOLA unchanged."""

import re
import subprocess
import sys
from pathlib import Path

import peft.peft_model
import torch
from peft import PeftModel, get_peft_model_state_dict

from gola_peft.integrations import PATCHES

from ..helpers import build_gola, build_llama, build_trained_lora, compute_outputs

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
LIFECYCLE_SCRIPT = """
import huggingface_hub, peft, torch, transformers
from torch.nn.modules import module
from torch.optim import optimizer


def snapshot_targets():
    return {
        "peft types": (list(peft.PeftType), dict(peft.PEFT_TYPE_TO_CONFIG_MAPPING)),
        "step pre-hooks": len(optimizer._global_optimizer_pre_hooks),
        "step post-hooks": len(optimizer._global_optimizer_post_hooks),
        "module hooks": len(module._global_module_registration_hooks),
        "state dict loading": peft.peft_model.set_peft_model_state_dict,
        "card saving": huggingface_hub.RepoCard.save,
        "trainer logging": transformers.Trainer.log,
    }


def list_changes():
    return [name for name, value in snapshot_targets().items() if value != originals[name]]


originals = snapshot_targets()
from gola_peft.integrations import install_patches, uninstall_patches
from gola_peft.utils.triggers import Trigger
from tests.helpers import build_gola, train_model

assert list_changes() == ["peft types", "step pre-hooks"], list_changes()
for _ in range(2):
    model = build_gola()
    assert list_changes() == list(originals)[:-1], list_changes()
    train_model(model, 1)
    assert list_changes() == list(originals), list_changes()
    uninstall_patches()
    assert list_changes() == [], list_changes()
    install_patches(Trigger.IMPORT)
"""


def test_patches_install_at_their_triggers_and_uninstall():
    subprocess.run([sys.executable, "-c", LIFECYCLE_SCRIPT], check=True, cwd=REPOSITORY_ROOT)


def test_contributing_page_lists_every_patch():
    page = (REPOSITORY_ROOT / "docs" / "contributing.md").read_text("utf-8")
    section = page.partition("## What the library changes in the process")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| ([\w ]+) \| `(.+?)` \|", section, re.M)
    assert rows == [(patch.trigger.value, patch.target) for patch in PATCHES]


def test_unrelated_optimizer_without_parameters_steps(tmp_path):
    build_gola().save_pretrained(tmp_path)
    inference_model = PeftModel.from_pretrained(build_llama(), tmp_path)
    assert torch.optim.AdamW([{"params": []}]).step(lambda: 1.5) == 1.5
    assert inference_model.peft_config["default"].inference_mode


def test_plain_lora_loads_state_dict_by_keyword():
    build_gola()
    source_lora, lora = build_trained_lora(build_llama(), seed=2), build_trained_lora(build_llama())
    peft.peft_model.set_peft_model_state_dict(lora, peft_model_state_dict=get_peft_model_state_dict(source_lora))
    assert torch.equal(compute_outputs(lora), compute_outputs(source_lora))
