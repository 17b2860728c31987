from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard
from peft import PeftModel, get_peft_model

from gola_peft import from_lora, to_lora
from gola_peft_cli import main

from ..helpers import build_gola, build_llama, build_trained_lora


@pytest.fixture
def base_loader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_llama().save_pretrained("my-base")

    def load_base():
        return type(build_llama()).from_pretrained(tmp_path / "my-base")

    build_trained_lora(load_base()).save_pretrained("my-lora")
    return load_base


def test_every_output_format_has_card_without_local_paths(base_loader, tmp_path):
    get_peft_model(base_loader(), from_lora(tmp_path / "my-lora")).save_pretrained("saved")
    PeftModel.from_pretrained(base_loader(), "saved").save_pretrained("saved-again")
    model = base_loader()
    model.add_adapter(from_lora(tmp_path / "my-lora"))
    model.save_pretrained("by-transformers")
    assert main(["convert", str(tmp_path / "my-lora"), "converted"]) == 0
    to_lora("saved", "exported")
    to_lora(model, "exported-live")
    for directory in ("saved", "saved-again", "by-transformers", "converted", "exported", "exported-live"):
        card = ModelCard.load(Path(directory, "README.md"))
        assert "gola" in card.data.tags and str(tmp_path) not in card.content
        assert card.text.count("`my-base`") == card.text.count("`my-lora`") == 1
        assert ("import gola_peft" in card.text) == (not directory.startswith("exported"))


@pytest.mark.parametrize("front_matter", ["", "---\nlicense: mit\ntags: mine\n---\n", "---\n: [\n---\n"])
def test_conversion_preserves_user_card_content(front_matter, base_loader):
    Path("my-lora/README.md").write_text(f"{front_matter}# Mine\n\nTrained on tea leaves.\n")
    assert main(["convert", "my-lora", "gola"]) == 0
    to_lora("gola", "export")
    card = ModelCard.load(Path("export/README.md"))
    assert "# Mine\n\nTrained on tea leaves." in card.text
    assert (card.data.license, card.data.tags) == (
        ("mit", ["mine", "gola"]) if "mit" in front_matter else (None, ["gola"])
    )


def test_hub_base_is_recorded_in_card_metadata(tmp_path):
    config = from_lora(build_trained_lora(build_llama()), base_model_name_or_path="example/base")
    config.save_pretrained(tmp_path)
    assert ModelCard.load(tmp_path / "README.md").data.base_model == "example/base"


def test_trainer_card_includes_loading_instructions(tmp_path):
    trainer = transformers.Trainer(build_gola(), transformers.TrainingArguments(tmp_path, use_cpu=True))
    trainer.save_model()
    trainer.create_model_card()
    card_text = (tmp_path / "README.md").read_text()
    assert "Training hyperparameters" in card_text and card_text.count("import gola_peft") == 1
