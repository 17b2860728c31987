"""An exported adapter, converted by llama.cpp's scripts, reproduces the PyTorch model's logits.

It needs `llama-debug` on the PATH, and llama.cpp's source in the directory that LLAMA_CPP names, since the converters
are not installed with the programs. They need `sentencepiece`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import get_peft_model

from gola_peft import from_lora, to_lora

from ..helpers import TOKENS, build_llama, build_trained_lora, compute_relative_error, train_model

LLAMA_CPP_DIRECTORY = Path(os.environ.get("LLAMA_CPP", "")).absolute()
PROMPT = "a cab faced a bad deed"
LORA_SETTINGS = {
    "uniform scale": {"target_modules": "all-linear"},
    "per-layer scales": {
        "target_modules": ["q_proj", "k_proj", "v_proj", "down_proj", "embed_tokens"],
        "use_rslora": True,
        "rank_pattern": {"k_proj": 4},
        "alpha_pattern": {"v_proj": 2.5},
    },
}

pytestmark = [
    pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp's llama-debug is not on the PATH"),
    pytest.mark.skipif(
        not (LLAMA_CPP_DIRECTORY / "convert_lora_to_gguf.py").exists(),
        reason="LLAMA_CPP does not name llama.cpp's source",
    ),
]


def build_base():
    return build_llama(vocab_size=288, num_key_value_heads=2)


def run_command(*command):
    process = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", timeout=600)
    assert process.returncode == 0, process.stderr[-2000:]


def convert_to_gguf(script, directory, *options):
    run_command(
        sys.executable,
        LLAMA_CPP_DIRECTORY / script,
        directory,
        "--outtype",
        "f32",
        "--outfile",
        directory.with_suffix(".gguf"),
        *options,
    )
    return directory.with_suffix(".gguf")


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    """The base model's directory. Its GGUF file has the same path with the suffix `.gguf`."""
    sentencepiece = pytest.importorskip("sentencepiece")
    directory = tmp_path_factory.mktemp("llama") / "base"
    build_base().save_pretrained(directory)
    with (directory / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([PROMPT]), model_writer=file, model_type="bpe", vocab_size=270, byte_fallback=True
        )
    convert_to_gguf("convert_hf_to_gguf.py", directory)
    return directory


@pytest.mark.parametrize("case", LORA_SETTINGS)
def test_export_matches_pytorch_logits_in_llama_cpp(case, base_directory, tmp_path):
    config = from_lora(build_trained_lora(build_base(), **LORA_SETTINGS[case]), calibration=[{"input_ids": TOKENS}])
    gola_model = train_model(get_peft_model(build_base(), config)).eval()
    to_lora(gola_model, tmp_path / "export")
    lora_path = convert_to_gguf("convert_lora_to_gguf.py", tmp_path / "export", "--base", base_directory)
    run_command(
        *(
            "llama-debug",
            "--model",
            base_directory.with_suffix(".gguf"),
            "--lora",
            lora_path,
            "--prompt",
            PROMPT,
            "--threads",
            1,
        ),
        *("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"),  # the default is float16
        *("--save-logits", "--logits-output-dir", tmp_path),
    )
    tokens = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-base-tokens.bin", np.int32))[None]
    logits = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-base.bin", np.float32))
    assert tokens.numel() > 8
    assert compute_relative_error(logits, gola_model(tokens).logits[0, -1]) < 1e-5
    assert compute_relative_error(logits, build_base()(tokens).logits[0, -1]) > 0.1
