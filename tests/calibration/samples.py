"""Tokenizers, processors and messages for the calibration tests, and a readable form of the resulting samples."""

import re
from importlib.resources import files

import tokenizers
import torch
import transformers

from gola_peft.calibration.examples import read_examples
from gola_peft.calibration.tokenization import CalibrationTokenizer

from ..helpers import build_llama

TEMPLATE_DIRECTORY = files("trl") / "chat_templates"
_CONTROL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|<\|\w+>|<\w+\|>|</?\w+>|\[/?[A-Z_]+\]")


def read_template(name):
    return (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text("utf-8")


def build_byte_tokenizer(template=None):
    """Build a byte-level tokenizer that adds BOS, and has each control token of `template` as a single token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", "<eos>", "<image>"])
    backend.add_tokens(sorted(set(_CONTROL_TOKEN.findall(template or ""))))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 256)])
    special_tokens = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special_tokens)


def build_byte_llama(**settings):
    return build_llama(**{"vocab_size": 384, "num_hidden_layers": 1, "eos_token_id": 257} | settings)


def build_byte_llava():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**sizes, vocab_size=384),
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        image_token_index=258,
    )
    return transformers.LlavaForConditionalGeneration(config)


def build_byte_processor(template):
    """Build a processor that expands each image to four tokens."""
    image_processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    settings = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    tokenizer = build_byte_tokenizer(template)
    return transformers.LlavaProcessor(image_processor, tokenizer, chat_template=template, **settings)


def build_messages(*turns):
    """Build messages from alternating roles and contents."""
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


@torch.no_grad()
def read_batches(model, examples, tokenizer=None, source=None):
    calibration_tokenizer = CalibrationTokenizer(model.eval(), tokenizer, source)
    replayed, held_out = read_examples(model, examples, calibration_tokenizer, False, torch.Generator().manual_seed(0))
    return replayed + held_out


def list_samples(batches):
    """Return the token ids of each sample, with whether each token is a target. The first token never is."""
    samples = []
    for batch in batches:
        token_ids = batch.inputs["input_ids"]
        token_mask = batch.inputs.get("attention_mask", torch.ones_like(token_ids)).bool()
        loss_mask = token_mask if batch.loss_mask is None else batch.loss_mask
        for row, row_mask, row_loss_mask in zip(token_ids, token_mask, loss_mask, strict=True):
            samples.append((row[row_mask].tolist(), [False, *row_loss_mask[row_mask].tolist()[:-1]]))
    return samples


def format_sample(tokenizer, token_ids, loss_mask):
    """Decode a sample, with each run of targets between « and »."""
    pieces = [tokenizer.decode([token]) for token in token_ids]
    marked = (f"«{piece}»" if is_target else piece for piece, is_target in zip(pieces, loss_mask, strict=True))
    return "".join(marked).replace("»«", "")


def read_texts(examples, processor, model=None):
    """Return the formatted samples that calibration makes of `examples`, sorted."""
    samples = list_samples(read_batches(build_byte_llama() if model is None else model, examples, processor))
    return sorted(format_sample(getattr(processor, "tokenizer", processor), *sample) for sample in samples)
