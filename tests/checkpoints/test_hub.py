"""Every upload method includes the adapter's model card. A local directory mocks the Hub."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
import trl
from huggingface_hub import HfApi, ModelCard
from huggingface_hub.errors import EntryNotFoundError
from peft import PeftModel, get_peft_model

from gola_peft import from_lora, to_lora

from ..helpers import build_llama, build_tokenizer, build_trained_lora, compute_outputs, compute_relative_error
from ..trainers import TOKEN_DATASET, build_training_arguments

REPO_ID = "me/adapter"


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    """Mock the Hub client, and return the directory that holds the uploaded repository."""
    repo_directory = tmp_path / "hub"
    repo_directory.mkdir()

    def create_commit(_, repo_id, operations, **options):
        for operation in operations:
            shutil.copy(operation.path_or_fileobj, repo_directory / operation.path_in_repo)

    def upload_folder(_, repo_id, folder_path, **options):
        shutil.copytree(folder_path, repo_directory, dirs_exist_ok=True)

    def download_file(repo_id, filename, **options):
        if not (repo_directory / filename).exists():
            raise EntryNotFoundError(filename)
        return str(repo_directory / filename)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(HfApi, "create_repo", lambda _, repo_id, **options: SimpleNamespace(repo_id=repo_id))
    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(huggingface_hub.repocard, "hf_hub_download", download_file)
    build_llama().save_pretrained("my-base")
    build_trained_lora(load_base(), task_type="CAUSAL_LM").save_pretrained("my-lora")
    return repo_directory


def load_base():
    return transformers.LlamaForCausalLM.from_pretrained("my-base")


@pytest.mark.parametrize("upload_method", ["peft", "transformers", "trainer", "trl", "export"])
def test_upload_includes_model_card(upload_method, hub_directory):
    if upload_method == "transformers":
        (model := load_base()).add_adapter(from_lora("my-lora"))
    else:
        model = get_peft_model(load_base(), from_lora("my-lora"))
    if upload_method == "trainer":
        transformers.Trainer(model, build_training_arguments("run", hub_model_id=REPO_ID)).push_to_hub()
    elif upload_method == "trl":
        training_arguments = build_training_arguments("run", trl.SFTConfig, hub_model_id=REPO_ID)
        trl.SFTTrainer(
            model, training_arguments, train_dataset=TOKEN_DATASET, processing_class=build_tokenizer()
        ).push_to_hub()
    elif upload_method == "export":
        to_lora(model, "exported")
        HfApi().upload_folder(repo_id=REPO_ID, folder_path="exported")
    else:
        model.push_to_hub(REPO_ID)
    card = ModelCard.load(hub_directory / "README.md")
    assert "gola" in card.data.tags
    assert card.text.count("`my-base`") == card.text.count("`my-lora`") == 1
    assert "PeftModel.from_pretrained" in card.text and ("import gola_peft" in card.text) == (upload_method != "export")
    assert (
        compute_relative_error(
            compute_outputs(PeftModel.from_pretrained(load_base(), hub_directory)), compute_outputs(model)
        )
        < 1e-5
    )


def test_second_upload_preserves_remote_card_edits(hub_directory):
    model = get_peft_model(load_base(), from_lora("my-lora"))
    model.push_to_hub(REPO_ID)
    with (hub_directory / "README.md").open("a") as card_file:
        card_file.write("\nTrained on tea leaves.\n")
    model.push_to_hub(REPO_ID)
    card_text = (hub_directory / "README.md").read_text()
    assert "Trained on tea leaves." in card_text and card_text.count("import gola_peft") == 1


def test_lora_upload_does_not_modify_model_card(hub_directory):
    PeftModel.from_pretrained(load_base(), "my-lora").push_to_hub(REPO_ID)
    assert "gola" not in (hub_directory / "README.md").read_text() + Path("my-lora/README.md").read_text()
