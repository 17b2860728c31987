"""The commands work offline on whatever `from_pretrained` has cached, and name the files that the cache lacks."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from gola_peft import from_lora
from gola_peft_cli import main

from ..helpers import build_llama, build_tokenizer, build_trained_lora, compute_outputs, compute_relative_error

COMMIT = "0123456789" * 4
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]

requires_cached_listing = pytest.mark.skipif(
    not hasattr(errors, "IncompleteSnapshotError"), reason="this huggingface_hub does not cache a repository's listing"
)


class HubRequestHandler(BaseHTTPRequestHandler):
    """Serves the directory `remote/<name>` as the repository `team/<name>`."""

    def do_GET(self):
        route = urlsplit(self.path).path
        _, name, *segments = route.removeprefix("/api/models").strip("/").split("/")
        directory = Path("remote", name)
        if segments[:1] == ["resolve"]:
            path = directory.joinpath(*segments[2:])
            self.send_content(path.read_bytes() if path.is_file() else None)
            return
        entries = [
            {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": compute_etag(path.read_bytes())}
            for path in directory.iterdir()
        ]
        model_info = {"id": f"team/{name}", "sha": COMMIT, "siblings": [{"rfilename": row["path"]} for row in entries]}
        is_listing = segments[:1] == ["tree"]
        if is_listing and len(segments) > 2:  # the repositories have no subdirectories
            self.send_content(None)
        else:
            self.send_content(json.dumps(entries if is_listing else model_info).encode())

    do_HEAD = do_GET

    def send_content(self, content):
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
            content = b""
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", compute_etag(content))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *args):
        pass


def compute_etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(autouse=True)
def local_hub(tmp_path, monkeypatch):
    """Point the Hub's client at a local server and an empty cache."""
    monkeypatch.chdir(tmp_path)
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    # Libraries keep clients that were created with the default endpoint.
    monkeypatch.setattr(HfApi, "endpoint", property(lambda _: endpoint, lambda *_: None), raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield
    server.shutdown()
    server.server_close()


def enable_offline_mode():
    constants.HF_HUB_OFFLINE = True  # `local_hub` restores it


def cache_base_and_save_lora(max_shard_size="30KB", revision=None):
    """Cache a base with `from_pretrained`, which skips its model card and code, and return its LoRA's outputs."""
    build_llama().save_pretrained("remote/base", max_shard_size=max_shard_size)
    build_tokenizer().save_pretrained("remote/base")
    for name in ("README.md", "train.py"):
        Path("remote/base", name).write_text("# Not needed to load the model")
    base = AutoModelForCausalLM.from_pretrained("team/base", revision=revision)
    lora = build_trained_lora(base, task_type="CAUSAL_LM", revision=revision)
    lora.save_pretrained("lora", save_embedding_layers=False)
    return compute_outputs(lora)


def compute_merged_outputs():
    return compute_outputs(AutoModelForCausalLM.from_pretrained("merged"))


@pytest.mark.filterwarnings("error:Some tokenizer")
@pytest.mark.parametrize(("max_shard_size", "revision"), [("30KB", None), ("30KB", COMMIT), ("1GB", None)])
def test_merge_uses_a_cached_base_and_its_tokenizer(max_shard_size, revision):
    expected = cache_base_and_save_lora(max_shard_size, revision)
    tokenizer = AutoTokenizer.from_pretrained("team/base", revision=revision)
    enable_offline_mode()
    assert main(["merge", "lora", "merged"]) == 0
    assert compute_relative_error(compute_merged_outputs(), expected) < 1e-5
    assert AutoTokenizer.from_pretrained("merged").get_vocab() == tokenizer.get_vocab()


@requires_cached_listing
def test_merge_warns_about_a_tokenizer_that_is_not_cached():
    expected = cache_base_and_save_lora()
    enable_offline_mode()
    with pytest.warns(UserWarning, match=r"'team/base' are not cached.*tokenizer\.json"):
        assert main(["merge", "lora", "merged"]) == 0
    assert compute_relative_error(compute_merged_outputs(), expected) < 1e-5


@pytest.mark.parametrize("revision", ["main", COMMIT])
@pytest.mark.parametrize("command", ["convert", "merge"])
def test_commands_use_an_adapter_that_is_cached_without_its_optional_files(command, revision):
    expected = cache_base_and_save_lora()
    AutoTokenizer.from_pretrained("team/base")
    shutil.move("lora", "remote/lora")
    Path("remote/lora/adapter_model.bin").write_text("The same weights in another format")
    snapshot_download("team/lora", allow_patterns=ADAPTER_FILES)
    enable_offline_mode()
    assert main([command, "team/lora", "merged" if command == "merge" else "gola", "--revision", revision]) == 0
    if command == "convert":
        assert main(["merge", "gola", "merged"]) == 0
    assert compute_relative_error(compute_merged_outputs(), expected) < 1e-5


@requires_cached_listing
@pytest.mark.parametrize("missing_name", [*ADAPTER_FILES, "non_lora_trainables.bin"])
def test_error_names_a_required_file_that_is_not_cached(missing_name):
    build_trained_lora(build_llama()).save_pretrained("remote/lora")
    Path("remote/lora", missing_name).touch()
    snapshot_download("team/lora", ignore_patterns=missing_name)
    enable_offline_mode()
    with pytest.raises(FileNotFoundError, match=f"cache lacks.*{missing_name}"):
        from_lora("team/lora")


def test_inspect_uses_an_adapter_that_was_cached_file_by_file(capsys):
    build_trained_lora(build_llama()).save_pretrained("remote/lora")
    for name in ADAPTER_FILES:
        hf_hub_download("team/lora", name)
    enable_offline_mode()
    assert main(["inspect", "team/lora", "--against", "team/lora", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"]["rank"] == 8
