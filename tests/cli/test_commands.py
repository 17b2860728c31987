import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from gola_peft import from_lora
from gola_peft_cli import main

from ..helpers import (
    build_llama,
    build_tokenizer,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    flatten_ranks,
    list_factors,
    train_model,
)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_llama().save_pretrained("base")
    build_tokenizer().save_pretrained("base")
    build_trained_lora(load_base(), r=16, use_rslora=True, task_type="CAUSAL_LM").save_pretrained("lora")
    return tmp_path


def load_base(auto_class=transformers.AutoModelForCausalLM, **settings):
    return auto_class.from_pretrained("base", **settings)


def run_cli(command_line):
    assert main(command_line.split()) == 0


def test_convert_export_and_merge_preserve_outputs(working_directory):
    expected = compute_outputs(PeftModel.from_pretrained(load_base(), "lora"))
    (working_directory / "base").rename("elsewhere")
    run_cli("convert lora gola --num-groups 4 --seed 3 --orth-weight 0.5")
    (working_directory / "elsewhere").rename("base")
    model = PeftModel.from_pretrained(load_base(), "gola", is_trainable=True)
    api_model = get_peft_model(load_base(), from_lora("lora", num_groups=4, seed=3, orth_weight=0.5))
    assert compute_relative_error(compute_outputs(model), expected) < 1e-5
    assert torch.equal(
        flatten_ranks(train_model(model), "redundant"), flatten_ranks(train_model(api_model), "redundant")
    )

    model.save_pretrained("trained")
    (working_directory / "trained" / "chat_template.jinja").write_text("new")
    (working_directory / "empty").mkdir()
    run_cli("export trained empty")
    run_cli("merge trained deep/merged")
    assert (
        compute_relative_error(compute_outputs(PeftModel.from_pretrained(load_base(), "empty")), compute_outputs(model))
        < 1e-5
    )
    merged_model = transformers.AutoModelForCausalLM.from_pretrained("deep/merged")
    assert compute_relative_error(compute_outputs(merged_model), compute_outputs(model)) < 1e-5
    assert not hasattr(merged_model, "peft_config")
    assert transformers.AutoTokenizer.from_pretrained("deep/merged").chat_template == "new"
    assert (working_directory / "empty" / "chat_template.jinja").exists()


def load_resized_base():
    model = load_base()
    model.resize_token_embeddings(70)
    return model


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(
    ("build_base", "settings"),
    [
        (partial(load_base, transformers.AutoModelForSequenceClassification, num_labels=5), {"task_type": "SEQ_CLS"}),
        (load_resized_base, {}),
    ],
)
def test_merge_infers_model_class_and_sizes(build_base, settings, convert_first, working_directory):
    lora = build_trained_lora(build_base(), **settings)
    lora.save_pretrained("source")
    if convert_first:
        run_cli("convert source converted")
    run_cli(f"merge {'converted' if convert_first else 'source'} merged --dtype float32")
    assert (
        compute_relative_error(
            compute_outputs(type(lora.get_base_model()).from_pretrained("merged")), compute_outputs(lora)
        )
        < 1e-5
    )


def test_inspect_metrics_match_formulas(working_directory, capsys):
    model = get_peft_model(load_base(), from_lora("lora"))
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    delta_before = layer.get_delta_weight("default").detach()
    train_model(model).save_pretrained("trained")
    run_cli("inspect trained --against lora --json")
    report = json.loads(capsys.readouterr().out)

    lora_a, lora_b = list_factors(model)[:2]
    delta = layer.get_delta_weight("default").detach()
    normalized_spectrum = torch.linalg.svdvals(delta)[:16] / torch.linalg.svdvals(delta)[:16].sum()
    crucial_energy, redundant_energy = (
        (lora_b.crucial @ lora_a.crucial).square().sum(),
        (lora_b.redundant @ lora_a.redundant).square().sum(),
    )

    def compute_overlap(vectors):
        index_pairs = [(i, j) for i in range(12) for j in range(12) if i // 2 != j // 2]
        return sum(abs(torch.cosine_similarity(vectors[i], vectors[j], 0).item()) for i, j in index_pairs) / len(
            index_pairs
        )

    assert report["layers"]["model.layers.0.self_attn.q_proj"] == pytest.approx(
        {
            "rank": 16,
            "crucial_ranks": 4,
            "num_groups": 6,
            "effective_rank": (-normalized_spectrum * normalized_spectrum.log()).sum().exp().item(),
            "crucial_share": (crucial_energy / (crucial_energy + redundant_energy)).item(),
            "overlap_a": compute_overlap(lora_a.redundant),
            "overlap_b": compute_overlap(lora_b.redundant.T),
            "change": compute_relative_error(delta, delta_before),
        },
        rel=1e-4,
    )
    run_cli("inspect lora --json")
    assert json.loads(capsys.readouterr().out)["mean"] == report["mean_before"]


def test_inspect_prints_table_and_writes_plots(working_directory, capsys):
    run_cli("inspect lora --plot pictures/ranks.png")
    header, *rows, mean_row = capsys.readouterr().out.splitlines()
    assert "effective rank" in header and len(rows) == 4 and mean_row.startswith("mean")
    assert (working_directory / "pictures" / "ranks.png").read_bytes().startswith(b"\x89PNG")
    run_cli("inspect lora --plot ranks.SVG --layer model.layers.0.self_attn.v_proj")
    assert "model.layers.0.self_attn.v_proj" in (working_directory / "ranks.SVG").read_text()


def test_inspect_handles_low_rank_and_untrained_layers(working_directory, capsys):
    build_trained_lora(load_base(), r=3, rank_pattern={"v_proj": 1}).save_pretrained("tiny")
    tensors = {key: tensor.clone() for key, tensor in load_file("tiny/adapter_model.safetensors").items()}
    tensors["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"].zero_()
    save_file(tensors, "tiny/adapter_model.safetensors")
    run_cli("inspect tiny --json --against tiny --plot tiny.png")
    layers = list(json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["layers"].values())
    assert [layer["effective_rank"] for layer in layers[:2]] == [0, 1]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("convert ./missing out", "does not exist"),
        ("convert base out", "has no adapter_config.json"),
        ("convert lora lora", "nothing is overwritten"),
        ("convert lora base/config.json/out", "config.json"),
        ("convert lora deep/out --crucial-ranks 4 --num-groups 5", "can be one of"),
        ("export lora out", "plain LoRA already"),
        ("merge lora base", "nothing is overwritten"),
        ("merge lora out --base ./missing", "--base"),
        ("merge lora out --base small", "does not fit"),
        ("merge lora out --base base/config.json", "cannot be loaded"),
        ("merge lora out --base headless", "uninitialised. Pass the base that"),
        ("convert lora out --component unet", "no components"),
        ("inspect lora --layer q", "--plot"),
        ("inspect lora --plot out.txt", ".png"),
        ("inspect lora --plot taken.png", "nothing is overwritten"),
        ("inspect lora --plot out.png --layer q", "Choose one of"),
    ],
)
def test_invalid_command_prints_one_error_line_and_writes_nothing(command_line, message, working_directory, capsys):
    build_llama(num_hidden_layers=1).save_pretrained("small")
    build_llama().model.save_pretrained("headless")
    (working_directory / "taken.png").touch()

    def snapshot_files():
        return {path: path.is_file() and path.read_bytes() for path in working_directory.rglob("*")}

    files_before = snapshot_files()
    capsys.readouterr()
    assert main(command_line.split()) == 1
    (error_line,) = capsys.readouterr().err.splitlines()
    assert error_line.startswith("gola-peft: error:") and message in error_line
    assert snapshot_files() == files_before


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "gola_peft_cli", "convert", "--help"]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "--crucial-ranks" in result.stdout
    assert "argparse" in result.stderr and "torch" not in result.stderr
