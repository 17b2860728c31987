"""Every Python block and `gola-peft` line in the manual runs, a page at a time, on a tiny model."""

import re
import shutil
from pathlib import Path

import pytest

from gola_peft_cli import main

from .helpers import build_chat_tokenizer, build_llama, build_tokenizer, build_trained_lora
from .trainers import PREFERENCE_DATASET, TOKEN_DATASET

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/deployment.md"])
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_llama().save_pretrained("my-base")
    build_tokenizer().save_pretrained("my-base")
    build_trained_lora(type(build_llama()).from_pretrained("my-base"), task_type="CAUSAL_LM").save_pretrained("my-lora")
    shutil.copytree("my-lora", "my-chat-lora")
    build_chat_tokenizer().save_pretrained("my-chat-lora")
    page_text = (REPOSITORY_ROOT / page).read_text("utf-8")
    code_blocks = re.findall(r"```python\n(.*?)```", page_text, re.S)
    assert code_blocks
    namespace = {
        "__name__": __name__,
        "dataset": TOKEN_DATASET,
        "preferences": PREFERENCE_DATASET,
        "old_texts": ["w3 w4 w5", "w9 w8"],
    }
    for code_block in code_blocks:
        exec(code_block, namespace)
    for command_line in re.findall(r"^gola-peft (.*)", page_text, re.M):
        assert main(command_line.split()) == 0


def test_relative_links_resolve():
    for page in [REPOSITORY_ROOT / "README.md", *(REPOSITORY_ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
