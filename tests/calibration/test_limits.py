"""The length limit of a sample, and the memory that long samples take."""

import pytest
import torch
from peft import get_peft_model

from gola_peft import drift, from_lora

from ..helpers import build_llama, build_trained_lora
from .samples import build_byte_llama, build_byte_tokenizer, build_messages, list_samples, read_batches, read_template

LONG_IDS = torch.randint(3, 64, (2, 3000), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("examples", [[{"input_ids": LONG_IDS}], [{"input_ids": row} for row in LONG_IDS.tolist()]])
def test_long_token_ids_keep_their_first_2048_tokens(examples):
    with pytest.warns(UserWarning, match="limit of 2048 tokens"):
        samples = list_samples(read_batches(build_llama(), examples))
    assert sorted(token_ids for token_ids, _ in samples) == sorted(LONG_IDS[:, :2048].tolist())


def test_padding_does_not_count_towards_the_limit():
    batch = {"input_ids": LONG_IDS, "attention_mask": (torch.arange(3000) >= 2990).expand(2, -1)}
    samples = list_samples(read_batches(build_llama(), [batch]))
    assert sorted(token_ids for token_ids, _ in samples) == sorted(LONG_IDS[:, 2990:].tolist())


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [5] * 3000, "labels": [-100] * 2990 + [5] * 10},
        {"prompt": "Q" * 3000, "completion": "A"},
        {"prompt": "Q" * 3000},
        build_messages("system", "S" * 3000, "user", "Q", "assistant", "A"),
        build_messages("system", "S" * 3000, "user", "Q"),
    ],
)
def test_answer_beyond_the_limit_raises(record):
    with pytest.raises(ValueError, match=r"calibration\[0\] has .*30\d\d tokens.*limit of 2048"):
        read_batches(build_byte_llama(), [record], build_byte_tokenizer(read_template("qwen2_5")))


def test_long_token_ids_of_a_classifier_raise():
    with pytest.raises(ValueError, match="3000 tokens, above the limit of 2048"):
        read_batches(build_llama("SequenceClassification"), [{"input_ids": LONG_IDS}])


def test_long_text_is_split_without_losing_tokens():
    samples = list_samples(read_batches(build_byte_llama(), ["a" * 3000], build_byte_tokenizer()))
    assert sorted(len(token_ids) for token_ids, _ in samples) == [3002 - 2048, 2048]


@pytest.mark.filterwarnings("ignore:The calibration examples hold")
def test_long_samples_run_alone_with_logits_at_256_positions():
    base, token_shapes, logit_counts = build_llama(num_hidden_layers=1), [], []
    base.lm_head.register_forward_hook(lambda _, args, logits: logit_counts.append(logits.shape[:-1].numel()))
    base.model.embed_tokens.register_forward_pre_hook(lambda _, args: token_shapes.append(args[0].shape))
    lora = build_trained_lora(build_llama(num_hidden_layers=1))
    examples = [{"input_ids": LONG_IDS[:, :2048].repeat(8, 1)}]
    model = get_peft_model(base, from_lora(lora, calibration=examples))
    assert drift(model) < 1e-6
    assert {logits for tokens, logits in zip(token_shapes, logit_counts, strict=True) if tokens[1] == 2048} == {256}
    assert max(logit_counts) <= 2048
    assert token_shapes.count((1, 2048)) == 16 + 2  # the targets and the drift
    assert max(shape.numel() for shape in token_shapes) <= 8192  # in generation
