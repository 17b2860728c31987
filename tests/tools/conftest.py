import json
import os
from types import SimpleNamespace

import pytest
import torch

# The tools send telemetry by default, and some read these variables at import time.
os.environ.update(AXOLOTL_DO_NOT_TRACK="1", UNSLOTH_DISABLE_STATISTICS="1")


@pytest.fixture
def replay_records(tmp_path, monkeypatch):
    """Create the files that docs/tools.md uses. Return a list that records the model's state at each replay pass."""
    from gola_peft.training import replay
    from gola_peft.utils.modules import eval_mode

    from ..helpers import TOKENS, build_chat_tokenizer, build_llama, build_trained_lora, flatten_ranks, run_forward

    monkeypatch.chdir(tmp_path)
    build_llama(eos_token_id=1, max_position_embeddings=64).save_pretrained("my-base")
    build_chat_tokenizer().save_pretrained("my-base")
    base = type(build_llama()).from_pretrained(tmp_path / "my-base")
    build_trained_lora(base, task_type="CAUSAL_LM", target_modules="all-linear").save_pretrained("my-lora")
    for file_name, token_ids in (("old.jsonl", TOKENS), ("new.jsonl", TOKENS.flip(1))):
        turns = [
            [" ".join(f"w{token}" for token in turn_ids) for turn_ids in sample_ids.chunk(2)]
            for sample_ids in token_ids
        ]
        chats = [
            [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            for prompt, response in turns
        ]
        (tmp_path / file_name).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))

    step_records, compute_gradient = [], replay.compute_replay_gradient

    def compute_and_record(replay_state, *args):
        result, model = compute_gradient(replay_state, *args), replay_state.model
        with torch.no_grad(), eval_mode(model):
            snapshot = {part: flatten_ranks(model, part) for part in ("crucial", "redundant")} | {
                "outputs": run_forward(model)
            }
        step_records.append(SimpleNamespace(replay_strength=float(result.loss * result.gradient_norm), **snapshot))
        return result

    monkeypatch.setattr(replay, "compute_replay_gradient", compute_and_record)
    return step_records
