"""Time calibration for each input type at 1× and 10× size, and its overhead outside the model's forward passes."""

import json
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import tokenizers
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from gola_peft import drift, from_lora
from gola_peft.tools.loading import continue_adapter

from .timing import print_table, time_interleaved

VOCABULARY = [f"w{index}" for index in range(1000)]
CHAT_TEMPLATE = "{% for m in messages %}w2 {{ m.content }} w1 {% endfor %}{{ 'w3 ' if add_generation_prompt }}"
EXPERT_TARGETS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CPU = torch.device("cpu")


def get_model_sizes(hidden_size: int, block_count: int) -> dict[str, Any]:
    shape = {
        "hidden_size": hidden_size,
        "intermediate_size": 8 * hidden_size // 3,
        "num_attention_heads": hidden_size // 64,
    }
    return shape | {"num_hidden_layers": block_count, "vocab_size": len(VOCABULARY)}


def save_base_and_lora(
    directory: Path, model: Any, has_chat_template: bool = False, **target_options: Any
) -> tuple[Callable[[], Any], Path]:
    """Save `model` and a random LoRA with a tokenizer. Return a loader of the base model, and the LoRA's directory."""
    directory = Path(tempfile.mkdtemp(dir=directory))
    model.save_pretrained(directory / "base")
    load_base = partial(type(model).from_pretrained, directory / "base")
    config = LoraConfig(r=16, init_lora_weights=False, **target_options or {"target_modules": "all-linear"})
    get_peft_model(load_base(), config).save_pretrained(str(directory / "lora"))
    backend_tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({token: index for index, token in enumerate(VOCABULARY)}, "w0")
    )
    backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend_tokenizer, pad_token="w0", eos_token="w1")
    tokenizer.chat_template = CHAT_TEMPLATE if has_chat_template else None
    tokenizer.save_pretrained(directory / "lora")
    return load_base, directory / "lora"


def build_llama(hidden_size: int, block_count: int) -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**get_model_sizes(hidden_size, block_count)))


def time_calibration(base_model: Any, calibrate: Callable[[Any], Any]) -> tuple[Any, float, float]:
    """Return the result of `calibrate(base_model)`, its CPU seconds, and the seconds spent outside forward passes."""
    timestamps: list[float] = []

    def record_timestamp(*_: Any) -> None:
        timestamps.append(time.process_time())

    with base_model.register_forward_pre_hook(record_timestamp), base_model.register_forward_hook(record_timestamp):
        start_time = time.process_time()
        model = calibrate(base_model)
        seconds = time.process_time() - start_time
    forward_seconds = sum(timestamps[1::2]) - sum(timestamps[::2])
    return model, seconds, seconds - forward_seconds


def build_calibrated_model(base_model: Any, lora_directory: Path, examples: Any) -> Any:
    return get_peft_model(base_model, from_lora(lora_directory, calibration=examples))


def build_labelled_batch(sample_count: int, sequence_length: int) -> list[dict[str, torch.Tensor]]:
    """Return one batch whose samples have a prompt and an answer, so that calibration generates no continuations."""
    input_ids = torch.randint(4, len(VOCABULARY), (sample_count, sequence_length))
    return [{"input_ids": input_ids, "labels": input_ids.index_fill(1, torch.arange(sequence_length // 2), -100)}]


def compare_with_loading(directory: Path) -> Iterator[list[object]]:
    for block_count in (3, 30):
        (load_base, lora_directory) = save_base_and_lora(directory, build_llama(576, block_count))
        examples = build_labelled_batch(4, 32)
        load_lora = partial(_load_lora, load_base, lora_directory)
        convert_lora = partial(from_lora, lora_directory, calibration=examples)
        seconds = time_interleaved({"load": load_lora, "convert": convert_lora}, 3, device=CPU)
        calibrate = partial(build_calibrated_model, lora_directory=lora_directory, examples=examples)
        overhead_seconds = median(time_calibration(load_base(), calibrate)[2] for _ in range(3))
        ratios = (f"{duration / seconds['load']:.1f}" for duration in (seconds["convert"], overhead_seconds))
        yield [block_count, f"{seconds['load']:.2f}", *ratios]


def _load_lora(load_base: Callable[[], Any], lora_directory: Path) -> Any:
    return PeftModel.from_pretrained(load_base(), lora_directory)


def time_each_input_type(directory: Path, scale: int) -> Iterator[tuple[str, float, float]]:
    """Yield (input type, total seconds, overhead seconds). `scale` multiplies the sample, block or expert count."""
    sample_count = 64 * scale
    texts = [
        " ".join(VOCABULARY[token_id] for token_id in token_ids)
        for token_ids in torch.randint(4, len(VOCABULARY), (sample_count, 32)).tolist()
    ]
    questions = [[{"role": "user", "content": text}] for text in texts]
    conversations = [[*question, {"role": "assistant", "content": question[0]["content"]}] for question in questions]
    plain_checkpoint, chat_checkpoint = (
        save_base_and_lora(directory, build_llama(64, 2), is_chat) for is_chat in (False, True)
    )
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(**get_model_sizes(64, 2), image_size=96))
    moe_config = transformers.Qwen3MoeConfig(
        **get_model_sizes(128, 2), num_key_value_heads=2, moe_intermediate_size=64, num_experts=16 * scale
    )
    cases = {
        "Strings": (plain_checkpoint, texts),
        "Conversations with answers": (chat_checkpoint, conversations),
        "Conversations without": (chat_checkpoint, questions),
        "Batches of tokens": (plain_checkpoint, build_labelled_batch(sample_count, 32)),
        "Batches of images": (
            save_base_and_lora(directory, vit),
            [{"pixel_values": torch.randn(sample_count, 3, 96, 96)}],
        ),
        '`"self"`, by blocks': (save_base_and_lora(directory, build_llama(64, 2 * scale)), "self"),
        "Fused experts, by experts": (
            save_base_and_lora(directory, transformers.Qwen3MoeForCausalLM(moe_config), **EXPERT_TARGETS),
            build_labelled_batch(64, 32),
        ),
    }
    if find_spec("datasets"):
        from datasets import Dataset

        cases["A dataset of conversations"] = chat_checkpoint, Dataset.from_dict({"messages": conversations})
    for name, ((load_base, lora_directory), examples) in cases.items():
        model, seconds, overhead_seconds = time_calibration(
            load_base(), partial(build_calibrated_model, lora_directory=lora_directory, examples=examples)
        )
        yield name, seconds, overhead_seconds
        if name == "Strings":
            yield "`drift` after that", *time_calibration(model.get_base_model(), drift)[1:]
    if find_spec("datasets"):
        dataset_path = directory / f"{sample_count}.jsonl"
        dataset_path.write_text("\n".join(json.dumps({"messages": conversation}) for conversation in conversations))
        run_plugin = partial(continue_adapter, adapter=chat_checkpoint[1], calibration=dataset_path)
        yield "The tools' plugins, on a file of conversations", *time_calibration(chat_checkpoint[0](), run_plugin)[1:]


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    table_rows: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as directory:
        header = ["Blocks", "Seconds to load the LoRA", "`from_lora`", "With `get_peft_model`, outside the passes"]
        print_table(header, compare_with_loading(Path(directory)))
        for scale in (1, 10):
            for name, *seconds in time_each_input_type(Path(directory), scale):
                table_rows.setdefault(name, [name]).extend(f"{duration:.2f}" for duration in seconds)
    print_table(
        ["Calibration on", "Seconds", "Outside the passes", "Ten times", "Outside the passes"], table_rows.values()
    )


if __name__ == "__main__":
    main()
