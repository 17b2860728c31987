"""sentence-transformers' pooling, dense and normalising modules are saved with the adapter."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from gola_peft import drift, from_lora, repartition, to_lora
from gola_peft_cli import main

from ..architectures import build_bert
from ..helpers import build_tokenizer, compute_relative_error, get_trainable_parameters, list_factors

TEXTS = ["w3 w4 w5", "w9 w8", "w20 w30 w40 w50"]


def compute_embeddings(model):
    return model.encode(TEXTS, convert_to_tensor=True)


def load_embedder(directory):
    return SentenceTransformer(directory, device="cpu", local_files_only=True)


@pytest.fixture(params=["Model", "ForMaskedLM"])
def embedder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_bert(request.param).save_pretrained("base")
    build_tokenizer().save_pretrained("base")
    modules = [Transformer("base"), Pooling(16, "cls"), Dense(16, 6), Normalize()]
    embedder = SentenceTransformer(modules=modules, device="cpu", prompts={"query": "w7 "}, default_prompt_name="query")
    embedder.add_adapter(LoraConfig(target_modules=["query", "value"], init_lora_weights=False, lora_alpha=64))
    embedder.save("lora", create_model_card=False)
    return embedder


@pytest.mark.requires_version("transformers", "5.27", "load_adapter on a base without a head")
def test_cli_commands_preserve_auxiliary_modules(embedder):
    for command_line in ("convert lora gola", "export gola export", "merge gola merged"):
        assert main(command_line.split()) == 0
    for directory in ("gola", "export", "merged"):
        assert compute_relative_error(compute_embeddings(load_embedder(directory)), compute_embeddings(embedder)) < 1e-5
    assert "SentenceTransformer(" in Path("gola/README.md").read_text()


@pytest.mark.requires_version("transformers", "5.27", "load_adapter on a base without a head")
def test_loaded_embedder_converts_trains_and_exports(embedder):
    embeddings_before = compute_embeddings(embedder)
    with pytest.warns(UserWarning, match="Dense.*delete_adapter"):
        config = from_lora(embedder)
    embedder.delete_adapter("default")
    embedder.add_adapter(config)
    assert list_factors(embedder) and compute_relative_error(compute_embeddings(embedder), embeddings_before) < 1e-5
    embedder(embedder.preprocess(TEXTS))["sentence_embedding"].sin().sum().backward()
    torch.optim.AdamW(get_trainable_parameters(embedder), 1e-2).step()
    assert compute_relative_error(compute_embeddings(embedder), embeddings_before) > 1e-3
    to_lora(embedder, "export")
    embedder.save("gola", create_model_card=False)
    for directory in ("export", "gola"):
        assert compute_relative_error(compute_embeddings(load_embedder(directory)), compute_embeddings(embedder)) < 1e-5
    assert not list_factors(load_embedder("export"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_calibrated_embedder_preserves_outputs_and_model_card(embedder):
    embeddings_before, config = compute_embeddings(embedder), from_lora("lora")
    embedder.delete_adapter("default")
    embedder.add_adapter(config)
    repartition(embedder, TEXTS * 2)
    assert compute_relative_error(compute_embeddings(embedder), embeddings_before) < 1e-5 and drift(embedder) < 1e-6
    embedder(embedder.preprocess(TEXTS))["sentence_embedding"].sin().sum().backward()
    torch.optim.AdamW(get_trainable_parameters(embedder), 1e-2).step()
    assert drift(embedder) > 1e-5
    embedder.model_card_data.local_files_only = True
    embedder.save("gola")
    card = ModelCard.load(Path("gola/README.md"))
    assert {"gola", "sentence-transformers"} <= set(card.data.tags)
    assert "import gola_peft" in card.text and "`lora`" in card.text


def test_config_warns_of_auxiliary_modules_and_requires_add_adapter(embedder):
    with pytest.warns(UserWarning, match="1_Pooling, 2_Dense"):
        config = from_lora("lora")
    with pytest.raises(ValueError, match="own add_adapter"):
        get_peft_model(load_embedder("base"), config)


def test_convert_rejects_submodule_and_external_module_paths(embedder, capsys):
    Path("outer").mkdir()
    Path("lora").rename("outer/0_Transformer")
    Path("outer/modules.json").write_text('[{"path": "0_Transformer"}, {"path": "1_Pooling"}]')
    assert main(["convert", "outer/0_Transformer", "gola"]) == 1
    assert "the others would be omitted" in capsys.readouterr().err
    Path("outer/modules.json").unlink()
    Path("outer/0_Transformer/modules.json").write_text('[{"path": "../../base"}]')
    assert main(["convert", "outer/0_Transformer", "gola"]) == 1
    assert "outside its directory" in capsys.readouterr().err
