"""Bases whose labels or vocabulary differ from the adapter's."""

from functools import partial

import pytest
import torch
from peft import PeftModel, get_peft_model

from gola_peft import from_lora, to_lora
from gola_peft_cli import main

from ..architectures import build_bert, build_roberta
from ..helpers import (
    TOKENS,
    ConvNet,
    build_llama,
    build_trained_lora,
    compute_outputs,
    compute_relative_error,
    get_state,
    train_model,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


HEAD_CASES = {
    "no bias": (partial(build_llama, "SequenceClassification"), {"task_type": "SEQ_CLS"}),
    "two layers": (build_roberta, {"task_type": "SEQ_CLS", "bias": "all"}),
    "token classification": (partial(build_bert, "ForTokenClassification"), {"task_type": "TOKEN_CLS"}),
}


@pytest.mark.parametrize("case", HEAD_CASES)
def test_expanded_head_preserves_logits_and_exports(case):
    build_base, settings = HEAD_CASES[case]
    build_base(num_labels=3).save_pretrained("base")
    load_base = partial(type(build_base()).from_pretrained, "base", ignore_mismatched_sizes=True)
    lora = build_trained_lora(load_base(), **settings)
    lora.save_pretrained("lora")
    model = get_peft_model(load_base(num_labels=5), from_lora("lora"))
    old_logits, new_logits = compute_outputs(lora), compute_outputs(model)
    assert compute_relative_error(new_logits[..., :3], old_logits) < 1e-5
    assert (
        compute_relative_error(new_logits[..., 3:], old_logits.mean(-1, keepdim=True).expand_as(new_logits[..., 3:]))
        < 1e-5
    )
    assert torch.equal(new_logits.argmax(-1), old_logits.argmax(-1))

    expected = compute_outputs(train_model(model))
    model.save_pretrained("gola")
    to_lora("gola", "export")
    assert main(["merge", "gola", "merged"]) == 0
    for directory in ("gola", "export"):
        assert (
            compute_relative_error(
                compute_outputs(PeftModel.from_pretrained(load_base(num_labels=5), directory)), expected
            )
            < 1e-5
        )
    assert compute_relative_error(compute_outputs(type(build_base()).from_pretrained("merged")), expected) < 1e-5


def test_custom_module_head_expands():
    lora, base = build_trained_lora(ConvNet(), target_modules=["fc"], modules_to_save=["head"]), ConvNet()
    base.head = torch.nn.Linear(20, 7)
    assert (
        compute_relative_error(compute_outputs(get_peft_model(base, from_lora(lora)))[:, :5], compute_outputs(lora))
        < 1e-5
    )


def test_non_classifier_size_mismatch_raises():
    regression_lora = build_trained_lora(build_llama("SequenceClassification", num_labels=1), task_type="SEQ_CLS")
    with pytest.raises(ValueError, match="as many labels"):
        get_peft_model(build_llama("SequenceClassification"), from_lora(regression_lora))
    with pytest.raises(ValueError, match=r"up_proj.weight has shape \(80, 32\)"):
        get_peft_model(
            build_llama(intermediate_size=96), from_lora(build_trained_lora(build_llama(), modules_to_save=["up_proj"]))
        )
    for saved_module in ("lm_head", "embed_tokens"):
        with pytest.raises(ValueError, match=r"resize_token_embeddings\(64\)"):
            get_peft_model(
                build_llama(vocab_size=70, num_labels=70),
                from_lora(build_trained_lora(build_llama(), modules_to_save=[saved_module])),
            )


@pytest.mark.parametrize(("keep_heads", "label_count"), [(True, 2), (True, 4), (False, 2)])
def test_untrained_head_flag_follows_keep_heads(keep_heads, label_count):
    config = from_lora(
        build_trained_lora(build_llama("SequenceClassification"), task_type="SEQ_CLS"), keep_heads=keep_heads
    )
    model = get_peft_model(build_llama("SequenceClassification", num_labels=label_count), config)
    assert get_state(model).has_untrained_head is not keep_heads


ADDED_TOKEN_SETTINGS = {
    "saved modules": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "targets": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "trainable tokens": {"trainable_token_indices": [64, 65]},
    "only resized": {},
}
TIED_TARGETS = pytest.param(
    "targets", True, marks=pytest.mark.requires_version("transformers", "5.6", "resizing a tied output layer")
)


def build_lora_with_added_tokens(is_tied, settings):
    build_llama(tie_word_embeddings=is_tied).save_pretrained("base")
    base = type(build_llama()).from_pretrained("base")
    base.resize_token_embeddings(66)
    return build_trained_lora(base, task_type="CAUSAL_LM", **settings)


@torch.no_grad()
def compute_added_token_logits(model):
    return model.eval()(input_ids=TOKENS.index_fill(1, torch.tensor([2]), 65)).logits


@pytest.mark.parametrize(
    ("case", "is_tied"),
    [
        *((case, False) for case in ADDED_TOKEN_SETTINGS),
        *((case, True) for case in ADDED_TOKEN_SETTINGS if case != "targets"),
        TIED_TARGETS,
    ],
)
def test_added_tokens_merge_and_require_resized_base(case, is_tied):
    lora = build_lora_with_added_tokens(is_tied, ADDED_TOKEN_SETTINGS[case])
    lora.save_pretrained("lora")
    for command_line in ("convert lora gola", "merge lora merged", "merge gola merged-gola"):
        assert main(command_line.split()) == 0
    for directory in ("merged", "merged-gola"):
        assert (
            compute_relative_error(
                compute_added_token_logits(type(build_llama()).from_pretrained(directory)),
                compute_added_token_logits(lora),
            )
            < 1e-5
        )
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        get_peft_model(build_llama(tie_word_embeddings=is_tied), from_lora("lora"))
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        PeftModel.from_pretrained(build_llama(tie_word_embeddings=is_tied), "gola")


@pytest.mark.parametrize(("case", "is_tied"), [("trainable tokens", True), ("trainable tokens", False), TIED_TARGETS])
def test_merge_without_saved_embeddings_requires_all_added_rows(case, is_tied, capsys):
    lora = build_lora_with_added_tokens(is_tied, ADDED_TOKEN_SETTINGS[case])
    lora.save_pretrained("lora", save_embedding_layers=False)
    exit_code = main(["merge", "lora", "merged"])
    if (case, is_tied) == ("trainable tokens", True):
        assert (
            compute_relative_error(
                compute_added_token_logits(type(build_llama()).from_pretrained("merged")),
                compute_added_token_logits(lora),
            )
            < 1e-5
        )
    else:
        assert exit_code == 1 and "2 added tokens" in capsys.readouterr().err
