from pathlib import Path

import pytest
from transformers import LlamaForCausalLM

from ..helpers import compute_outputs, compute_relative_error
from .job import STEP_COUNT, assert_resumed_run, assert_trained_adapter, load_saved_adapter, read_doc_examples

swift = pytest.importorskip("swift")

SFT_OPTIONS = (
    "--model my-base --dataset new.jsonl --external_plugins gola_plugin.py --tuner_type gola --use_hf true "
    "--model_type llama --template default --torch_dtype float32 --bf16 false --fp16 false --learning_rate 1e-3 "
    f"--max_steps {STEP_COUNT} --save_steps {STEP_COUNT // 2} "
    "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 "
    "--add_version false --check_model false --report_to none --dataloader_num_workers 0"
)


def run_swift_sft(extra_options):
    Path("gola_plugin.py").write_text(read_doc_examples("ms-swift")[0])
    swift.sft_main(f"{SFT_OPTIONS} {extra_options}".split())


def test_swift_trains_resumes_and_merges(replay_records):
    run_swift_sft("--output_dir run")
    assert_trained_adapter(last_checkpoint := f"run/checkpoint-{STEP_COUNT}", replay_records)
    run_swift_sft(f"--output_dir again --resume_from_checkpoint run/checkpoint-{STEP_COUNT // 2}")
    assert_resumed_run(f"again/checkpoint-{STEP_COUNT}", replay_records)
    swift.export_main(f"--adapters {last_checkpoint} --merge_lora true --use_hf true --output_dir its-merge".split())
    assert (
        compute_relative_error(
            compute_outputs(LlamaForCausalLM.from_pretrained("its-merge")),
            compute_outputs(load_saved_adapter(last_checkpoint)),
        )
        < 1e-5
    )


def test_lora_in_adapters_option_raises(replay_records):
    with pytest.raises(ValueError, match="plain LoRA weights"):
        run_swift_sft("--output_dir run --adapters my-lora")
