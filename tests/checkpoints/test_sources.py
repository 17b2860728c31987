"""Nonstandard and corrupt adapter files either convert correctly or raise an error that names the cause."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects
from peft import PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from gola_peft import GOLAConfig, from_lora, last_penalty, to_lora
from gola_peft_cli import main

from ..helpers import (
    build_gola,
    build_gpt2,
    build_llama,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    train_model,
)

build_classifier = partial(build_llama, "SequenceClassification", num_labels=3)
CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def lora_directory(tmp_path):
    build_trained_lora(build_classifier(), modules_to_save=["score"]).save_pretrained(tmp_path / "lora")
    return tmp_path / "lora"


def make_config_edit(*removed_keys, **overrides):
    def apply_edit(directory):
        config = {
            key: value
            for key, value in json.loads((directory / CONFIG_NAME).read_text()).items()
            if key not in removed_keys
        }
        (directory / CONFIG_NAME).write_text(json.dumps(config | overrides))

    return apply_edit


def make_state_dict_edit(transform):
    def apply_edit(directory):
        edited_tensors = transform({key: tensor.clone() for key, tensor in load_file(directory / WEIGHTS_NAME).items()})
        save_file({key: tensor.clone() for key, tensor in edited_tensors.items()}, directory / WEIGHTS_NAME)

    return apply_edit


def make_key_edit(pattern, replacement):
    return make_state_dict_edit(
        lambda tensors: {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}
    )


def make_tensor_edit(pattern, transform):
    return make_state_dict_edit(
        lambda tensors: {
            key: transform(tensor) if re.search(pattern, key) else tensor for key, tensor in tensors.items()
        }
    )


def make_file_edit(file_name, transform):
    return lambda directory: (directory / file_name).write_bytes(transform((directory / file_name).read_bytes()))


def make_bin_conversion(extra_entries=None, byte_count=None):
    def apply_edit(directory):
        torch.save(load_file(directory / WEIGHTS_NAME) | (extra_entries or {}), directory / "adapter_model.bin")
        (directory / WEIGHTS_NAME).unlink()
        make_file_edit("adapter_model.bin", lambda data: data[:byte_count])(directory)

    return apply_edit


def make_extra_files_edit(payloads):
    return lambda directory: [torch.save(payload, directory / file_name) for file_name, payload in payloads.items()]


VALID_EDITS = {
    "bin": make_bin_conversion(),
    "head not declared": make_config_edit(modules_to_save=None),
    "unset unknown keys": make_config_edit(enable_lora=None, merge_weights=True, future_option=False, more=[]),
    "tool metadata": make_config_edit(
        unsloth_training_method="qlora",
        use_gradient_checkpointing="unsloth",
        lorap_lr_ratio=16,
        dataset="x",
        run={"a": 1},
    ),
    "tool metadata with newer version": make_config_edit(peft_version="0.99.0", unsloth_fixed=True),
    "non-numeric version": make_config_edit(peft_version="nightly"),
    "integers as floats": make_config_edit(r=8.0, lora_alpha=16.0),
    "trainer state files": make_extra_files_edit(
        {"optimizer.pt": {"state": {0: {"exp_avg": torch.ones(2)}}}, "training_args.bin": Path()}
    ),
    "duplicate adapter file": make_extra_files_edit({"pytorch_model.bin": {"q.lora_A.default.weight": torch.ones(2)}}),
    "missing keys": make_config_edit("peft_version", "rank_pattern", "alpha_pattern", "use_dora", "lora_bias"),
    "null patterns": make_config_edit(rank_pattern=None, alpha_pattern=None),
    "lowercase peft_type": make_config_edit(peft_type="lora"),
    "eva initialization": make_config_edit(init_lora_weights="eva", eva_config={"rho": 1.0}),
    "bom and crlf": make_file_edit(
        CONFIG_NAME, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n\r\n"
    ),
    "compiled": make_key_edit("^", "_orig_mod."),
    "compiled base": make_key_edit(r"^base_model\.model\.", r"\g<0>_orig_mod."),
    "parallel": make_key_edit("^", "module."),
    "parallel and compiled": make_key_edit("^", "module._orig_mod."),
    "parallel base": make_key_edit(r"^base_model\.model\.", r"\g<0>module."),
    "no prefix": make_key_edit(r"^base_model\.model\.", ""),
    "adapter name": make_key_edit(r"(lora_[AB])\.", r"\1.my_adapter."),
    "adapter name in the head": make_key_edit(r"score\.", "score.modules_to_save.default."),
    "original_module tensor": make_state_dict_edit(
        lambda tensors: tensors | {"base_model.model.score.original_module.weight": torch.zeros(3, 32)}
    ),
}


@pytest.mark.parametrize("case", VALID_EDITS)
def test_nonstandard_adapter_converts_to_same_outputs(case, lora_directory, tmp_path):
    expected = compute_outputs(get_peft_model(build_classifier(), from_lora(lora_directory)))
    VALID_EDITS[case](lora_directory)
    model = get_peft_model(build_classifier(), from_lora(lora_directory))
    assert torch.equal(compute_outputs(model), expected)
    expected = compute_outputs(train_model(model))
    model.save_pretrained(tmp_path / "gola")
    to_lora(tmp_path / "gola", tmp_path / "export")
    for subdirectory in ("gola", "export"):
        assert (
            compute_relative_error(
                compute_outputs(PeftModel.from_pretrained(build_classifier(), tmp_path / subdirectory)), expected
            )
            < 1e-5
        )


@pytest.mark.parametrize(
    "apply_edit",
    [
        make_tensor_edit("", torch.Tensor.half),
        make_tensor_edit("", torch.Tensor.bfloat16),
        make_tensor_edit(r"0.*q_proj\.lora_B", torch.zeros_like),
    ],
)
def test_half_precision_or_partly_untrained_adapter_converts(apply_edit, lora_directory):
    apply_edit(lora_directory)
    expected = compute_outputs(PeftModel.from_pretrained(build_classifier(), lora_directory))
    assert (
        compute_relative_error(compute_outputs(get_peft_model(build_classifier(), from_lora(lora_directory))), expected)
        < 1e-5
    )


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
INVALID_EDITS = {
    "no config": (lambda directory: (directory / CONFIG_NAME).unlink(), "has no adapter_config.json"),
    "no weights": (lambda directory: (directory / WEIGHTS_NAME).unlink(), "has neither adapter_model.safetensors"),
    "truncated config": (make_file_edit(CONFIG_NAME, lambda data: data[:40]), "not valid JSON"),
    "list config": (make_file_edit(CONFIG_NAME, lambda _: b"[]"), "JSON object"),
    "oversized config": (make_file_edit(CONFIG_NAME, lambda data: data + b" " * 2**24), "limit"),
    "lfs pointer": (make_file_edit(WEIGHTS_NAME, lambda _: LFS_POINTER), "git lfs pull"),
    "truncated": (make_file_edit(WEIGHTS_NAME, lambda data: data[:-100]), "adapter_model.safetensors.*truncated"),
    "empty file": (make_file_edit(WEIGHTS_NAME, lambda _: b""), "truncated"),
    "truncated bin": (make_bin_conversion(byte_count=3000), "adapter_model.bin.*truncated"),
    "empty bin": (make_bin_conversion(byte_count=0), "adapter_model.bin.*truncated"),
    "objects in bin": (make_bin_conversion({"path": Path("x")}), "other objects"),
    "numbers in bin": (make_bin_conversion({"step": 3}), "more than named tensors"),
    "no tensors": (make_state_dict_edit(lambda _: {}), "no tensors at all"),
    "zero3": (make_tensor_edit("lora_", lambda tensor: tensor.new_empty(0)), "lora_[AB].*ZeRO-3"),
    "nan": (make_tensor_edit(r"1.*v_proj\.lora_B", lambda tensor: tensor * torch.nan), r"v_proj\.lora_B.*NaN"),
    "inf in the head": (make_tensor_edit("score", lambda tensor: tensor / 0), "score.*infinity"),
    "untrained": (make_tensor_edit("lora_B", torch.zeros_like), "never trained"),
    "no B": (
        make_state_dict_edit(
            lambda tensors: {key: tensor for key, tensor in tensors.items() if "v_proj.lora_B" not in key}
        ),
        "v_proj.*incomplete",
    ),
    "two adapters": (
        make_state_dict_edit(
            lambda tensors: (
                tensors
                | {key.replace("lora_A", "lora_A.other"): tensor + 1 for key, tensor in tensors.items() if "_A" in key}
            )
        ),
        "several adapters",
    ),
    "rank mismatch": (make_config_edit(r=16), "r=16"),
    "string rank": (make_config_edit(r="8"), "as a number"),
    "null alpha": (make_config_edit(lora_alpha=None), "lora_alpha"),
    "string alpha": (make_config_edit(alpha_pattern={"q_proj": "16"}), "alpha_pattern"),
    "list pattern": (make_config_edit(rank_pattern=["q_proj"]), "rank_pattern"),
    "string flag": (make_config_edit(use_rslora="false"), "without quotes"),
    "invalid bias": (make_config_edit(bias="None"), "'lora_only'"),
    "invalid regex": (make_config_edit(rank_pattern={"(": 4}), "cannot be used"),
    "adalora": (make_config_edit(peft_type="ADALORA"), "ADALORA"),
    "mlx": (make_config_edit("peft_type", lora_parameters={"rank": 8}), "MLX"),
    "newer option": (make_config_edit(use_future=True), "use_future"),
    "unknown variant": (make_config_edit(use_mora=True), "use_mora"),
    "unknown setting with newer version": (make_config_edit(peft_version="0.99.0", rotate=True), "rotate"),
    "extra projector weights": (
        make_extra_files_edit({"non_lora_trainables.bin": {"base_model.model.projector.weight": torch.ones(2)}}),
        r"non_lora_trainables.bin .*projector.weight",
    ),
    "extra value head": (
        make_extra_files_edit({"pytorch_model.bin": {"v_head.summary.weight": torch.ones(2)}}),
        "pytorch_model.bin",
    ),
    "nested weights": (
        make_extra_files_edit({"extra.pt": {"head": {"weight": torch.ones(2)}}}),
        r"extra.pt .*head.weight",
    ),
    "pickled module": (make_extra_files_edit({"head.pth": torch.nn.Linear(2, 2)}), "head.pth .*may hold weights"),
    "alora": (make_config_edit(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
    "pissa": (make_config_edit(init_lora_weights="pissa_niter_4"), "path_initial_model_for_weight_conversion"),
    "olora": (make_config_edit(init_lora_weights="olora"), "rewrites the base"),
    "loftq": (make_config_edit(init_lora_weights="loftq", loftq_config={"loftq_bits": 4}), "rewrites the base"),
}


@pytest.mark.parametrize("case", INVALID_EDITS)
def test_invalid_adapter_raises_and_is_not_modified(case, lora_directory):
    apply_edit, message = INVALID_EDITS[case]
    apply_edit(lora_directory)
    files_before = {path: path.read_bytes() for path in lora_directory.iterdir()}
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        from_lora(lora_directory)
    assert {path: path.read_bytes() for path in lora_directory.iterdir()} == files_before


def test_pissa_converts_onto_its_residual_base(tmp_path):
    lora = build_trained_lora(build_llama(), init_lora_weights="pissa")
    expected = compute_outputs(lora)
    lora.save_pretrained(tmp_path)
    make_config_edit(init_lora_weights=True)(tmp_path)
    assert compute_relative_error(compute_outputs(get_peft_model(lora.unload(), from_lora(tmp_path))), expected) < 1e-5


def test_from_lora_accepts_directory_file_and_subfolder(lora_directory, tmp_path):
    expected = compute_outputs(get_peft_model(build_classifier(), from_lora(lora_directory)))
    for config in (
        from_lora(str(lora_directory)),
        from_lora(lora_directory / WEIGHTS_NAME),
        from_lora(tmp_path, subfolder="lora"),
    ):
        assert torch.equal(compute_outputs(get_peft_model(build_classifier(), config)), expected)
    with pytest.raises(FileNotFoundError, match=r"subfolders \['lora'\]"):
        from_lora(tmp_path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        from_lora(str(tmp_path / "missing"))


def test_from_lora_reads_specified_weights_file(lora_directory):
    best_lora = build_trained_lora(build_classifier(), seed=2, modules_to_save=["score"])
    torch.save(get_peft_model_state_dict(best_lora), lora_directory / "best.bin")
    assert (
        compute_relative_error(
            compute_outputs(get_peft_model(build_classifier(), from_lora(lora_directory / "best.bin"))),
            compute_outputs(best_lora),
        )
        < 1e-5
    )


def test_undeclared_multilayer_head_is_loaded_and_saved(tmp_path):
    def build_roberta():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.RobertaForSequenceClassification(transformers.RobertaConfig(vocab_size=64, **sizes))

    lora = build_trained_lora(build_roberta(), task_type="SEQ_CLS")
    lora.save_pretrained(tmp_path / "lora")
    make_config_edit(modules_to_save=None)(tmp_path / "lora")
    model = get_peft_model(build_roberta(), from_lora(tmp_path / "lora"))
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5
    train_model(model).save_pretrained(tmp_path / "gola")
    assert torch.equal(
        compute_outputs(PeftModel.from_pretrained(build_roberta(), tmp_path / "gola")), compute_outputs(model)
    )

    make_state_dict_edit(lambda tensors: {key: tensor for key, tensor in tensors.items() if "lora_" in key})(
        tmp_path / "lora"
    )
    with pytest.raises(ValueError, match=r"lacks tensors .*classifier.*keep_heads=False"):
        get_peft_model(build_roberta(), from_lora(tmp_path / "lora"))


def test_keep_heads_false_preserves_other_saved_modules():
    lora = build_trained_lora(build_classifier(), task_type="SEQ_CLS", modules_to_save=["norm"])
    model = get_peft_model(build_classifier(num_labels=5), from_lora(lora, keep_heads=False))
    assert torch.equal(model.get_base_model().model.norm.weight, lora.get_base_model().model.norm.weight)


def test_modified_scale_raises():
    lora = build_trained_lora(build_llama())
    config = from_lora(lora)
    config.lora_alpha = 32
    with pytest.raises(ValueError, match="no longer gives the LoRA's outputs"):
        get_peft_model(build_llama(), config)
    lora.get_base_model().model.layers[1].self_attn.v_proj.set_scale("default", 0.5)
    with pytest.raises(ValueError, match="v_proj has been rescaled"):
        from_lora(lora)


def test_from_lora_resolves_hub_id_from_cache(lora_directory, tmp_path, monkeypatch):
    """The Hub client runs offline, and reads the adapter from a prepared cache directory."""
    expected = compute_outputs(PeftModel.from_pretrained(build_classifier(), lora_directory))
    repository_cache = tmp_path / "cache" / "models--example--adapter"
    for subdirectory in ("refs", "snapshots"):
        (repository_cache / subdirectory).mkdir(parents=True)
    (repository_cache / "refs" / "main").write_text("a" * 40)
    lora_directory.rename(repository_cache / "snapshots" / ("a" * 40))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (
        compute_relative_error(
            compute_outputs(get_peft_model(build_classifier(), from_lora("example/adapter"))), expected
        )
        < 1e-5
    )
    with pytest.raises(FileNotFoundError, match="not a local directory, and the Hub"):
        from_lora("example/missing")


def test_hub_download_finds_subfolders_modules_and_extra_weights(lora_directory, tmp_path, monkeypatch):
    """The mocked download applies `allow_patterns` and `ignore_patterns` as the Hub client does."""
    remote_directory, snapshot_directory = tmp_path / "remote", tmp_path / "snapshot"
    shutil.copytree(lora_directory, remote_directory / "runs" / "best")

    def download_snapshot(repository, revision, allow_patterns, ignore_patterns):
        file_names = [
            path.relative_to(remote_directory).as_posix() for path in remote_directory.rglob("*") if path.is_file()
        ]
        for file_name in filter_repo_objects(
            file_names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (snapshot_directory / file_name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote_directory / file_name, snapshot_directory / file_name)
        return snapshot_directory

    monkeypatch.setattr("gola_peft.checkpoints.files.snapshot_download", download_snapshot)
    with pytest.raises(FileNotFoundError, match=r"subfolders \['runs/best'\] .*--subfolder"):
        from_lora("example/adapters")
    make_extra_files_edit({"projector.bin": {"weight": torch.ones(2)}, "optimizer.pt": {}})(
        remote_directory / "runs" / "best"
    )
    with pytest.raises(ValueError, match=r"projector\.bin"):
        from_lora("example/adapters", subfolder="runs/best")
    assert not list(snapshot_directory.rglob("optimizer.pt"))

    for root_directory in (remote_directory, snapshot_directory):
        (root_directory / "runs" / "best" / "projector.bin").unlink()
    (remote_directory / "runs" / "best" / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    (remote_directory / "runs" / "best" / "2_Dense").mkdir()
    (remote_directory / "runs" / "best" / "2_Dense" / "model.safetensors").write_text("dense")
    assert main(["convert", "example/adapters", str(tmp_path / "gola"), "--subfolder", "runs/best"]) == 0
    assert (tmp_path / "gola" / "2_Dense" / "model.safetensors").read_text() == "dense"
    assert "`example/adapters/runs/best`" in (tmp_path / "gola" / "README.md").read_text()


def test_unfrozen_base_parameters_are_converted_and_exported(tmp_path):
    lora = build_trained_lora(build_llama())
    lora.get_base_model().model.norm.requires_grad_().weight.data.mul_(2)
    assert (
        compute_relative_error(compute_outputs(get_peft_model(build_llama(), from_lora(lora))), compute_outputs(lora))
        < 1e-5
    )
    model = build_gola()
    model.get_base_model().model.norm.requires_grad_()
    to_lora(train_model(model), tmp_path)
    assert (
        compute_relative_error(
            compute_outputs(PeftModel.from_pretrained(build_llama(), tmp_path)), compute_outputs(model)
        )
        < 1e-5
    )


def test_nested_adapter_raises_with_submodule_hint():
    with pytest.raises(ValueError, match=r"get_submodule\('net'\)"):
        from_lora(torch.nn.ModuleDict({"net": build_trained_lora(build_llama())}))


def test_saved_embeddings_remain_frozen_and_are_saved_again(tmp_path):
    lora = build_trained_lora(build_gpt2())
    lora.get_input_embeddings().weight.data.mul_(1.5)
    lora.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    model = get_peft_model(build_gpt2(), from_lora(tmp_path / "lora"))
    assert compute_relative_error(compute_outputs(model), compute_outputs(lora)) < 1e-5
    train_model(model).save_pretrained(tmp_path / "gola")
    assert torch.equal(model.get_input_embeddings().weight, lora.get_input_embeddings().weight)
    assert torch.equal(
        compute_outputs(PeftModel.from_pretrained(build_gpt2(), tmp_path / "gola")), compute_outputs(model)
    )
    with pytest.raises(ValueError, match=r"resize_token_embeddings\(64\)"):
        get_peft_model(build_gpt2(vocab_size=60), from_lora(tmp_path / "lora"))


def test_different_label_count_requires_new_head(lora_directory):
    with pytest.raises(ValueError, match="keep_heads=False"):
        get_peft_model(build_classifier(num_labels=2), from_lora(lora_directory))
    model = get_peft_model(build_classifier(num_labels=5), from_lora(lora_directory, keep_heads=False))
    head_before = model.get_base_model().score.weight.clone()
    assert compute_outputs(train_model(model)).shape == (8, 5)
    assert not torch.equal(model.get_base_model().score.weight, head_before)


def test_in_memory_lora_converts_without_modification():
    lora = build_trained_lora(build_llama())
    expected = compute_outputs(lora)
    config = from_lora(torch.compile(lora))
    assert last_penalty(train_model(get_peft_model(build_llama(), config))) > 0
    assert torch.equal(compute_outputs(lora), expected)
    lora.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        from_lora(lora)
    lora.unmerge_adapter()
    assert compute_relative_error(compute_outputs(get_peft_model(lora.unload(), config)), expected) < 1e-5
    with pytest.raises(ValueError, match="no adapter"):
        from_lora(build_llama())


def test_conversion_rejects_wrong_adapter_type_and_existing_output(lora_directory, tmp_path):
    with pytest.raises(ValueError, match="plain LoRA already"):
        to_lora(lora_directory, tmp_path / "export")
    get_peft_model(build_llama(), GOLAConfig()).save_pretrained(tmp_path / "gola")
    with pytest.raises(ValueError, match="never trained"):
        from_lora(tmp_path / "gola")
    for existing_path in (tmp_path / "gola", lora_directory, lora_directory / CONFIG_NAME):
        with pytest.raises(FileExistsError, match="nothing is overwritten"):
            to_lora(tmp_path / "gola", existing_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gola", "lora"]
