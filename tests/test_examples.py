"""The examples run to completion on small models."""

import re

import torch
import transformers
from peft import PeftModel

from examples import demo, language_model

from .helpers import TOKENS, build_llama, build_tokenizer


def test_demo_prints_distinct_lora_and_gola_results(tmp_path, capsys):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    demo.main(["--backbone", str(tmp_path), "--steps", "40"])
    rows = re.findall(r"(LoRA|GOLA) +([\d.]+) +([\d.]+)", capsys.readouterr().out)
    assert [row[0] for row in rows] == ["LoRA", "LoRA", "GOLA"]
    assert len({row[1:] for row in rows}) == 3


def test_language_model_example_lowers_loss_and_exports_lora(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_llama().save_pretrained("base")
    build_tokenizer().save_pretrained("base")
    for file_name, token_ids in zip(("old", "new"), TOKENS.tolist(), strict=False):
        (tmp_path / file_name).write_text(" ".join(f"w{token}" for token in token_ids * 100))
    language_model.main(["old", "new", "out", "--model", "base", "--steps", "10"])
    (_, loss_before), (_, loss_after) = re.findall(
        r"Held-out loss: old ([\d.]+), new ([\d.]+)", capsys.readouterr().out
    )
    assert float(loss_after) < float(loss_before)
    assert PeftModel.from_pretrained(build_llama(), "out").peft_type == "LORA"
