"""Continue a language model's LoRA on a new text file, while limiting forgetting of the old one."""

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gola_peft

SEQUENCE_LENGTH = 64


def load_samples(tokenizer: Any, path: Path) -> list[dict[str, torch.Tensor]]:
    token_ids = torch.tensor(tokenizer(path.read_text("utf-8-sig"), verbose=False)["input_ids"])
    if len(token_ids) < 10 * SEQUENCE_LENGTH:
        raise SystemExit(
            f"{path} has {len(token_ids)} tokens, and this example needs {10 * SEQUENCE_LENGTH}. Give a longer text."
        )
    return [
        {"input_ids": sequence, "labels": sequence}
        for sequence in token_ids.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="text of the domain to keep")
    parser.add_argument("new", type=Path, help="text of the domain to learn")
    parser.add_argument("output", type=Path, help="a new directory for the result as a plain LoRA")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--lora", help="a LoRA trained on the old text (default: train one first)")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(arguments)
    if args.output.exists():
        parser.error(f"{args.output} already exists. Choose a new directory.")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    old_samples = load_samples(tokenizer, args.old)
    new_samples = load_samples(tokenizer, args.new)
    eval_datasets = {"old": old_samples[::10][:32], "new": new_samples[::10][:32]}
    del old_samples[::10], new_samples[::10]

    def train_and_evaluate(model: Any, train_dataset: Any) -> None:
        training_arguments = TrainingArguments(
            str(args.output),
            max_steps=args.steps,
            learning_rate=2e-3,
            per_device_train_batch_size=4,
            logging_steps=10,  # the logs include `drift`
            save_strategy="no",
        )
        trainer = Trainer(model, training_arguments, train_dataset=train_dataset, eval_dataset=eval_datasets)  # type: ignore[arg-type]
        trainer.train()
        metrics = trainer.evaluate()
        print(f"Held-out loss: old {metrics['eval_old_loss']:.3f}, new {metrics['eval_new_loss']:.3f}")

    lora = args.lora
    if lora is None:
        config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=16, target_modules="all-linear")
        lora = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), config)
        train_and_evaluate(lora, old_samples)

    gola_config = gola_peft.from_lora(lora, calibration=old_samples[:: max(1, len(old_samples) // 64)])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), gola_config)
    train_and_evaluate(model, new_samples)
    gola_peft.to_lora(model, args.output)


if __name__ == "__main__":
    main()
