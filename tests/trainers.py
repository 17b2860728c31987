"""Datasets and training arguments for transformers and TRL trainers."""

from datasets import Dataset
from transformers import TrainingArguments

from .helpers import TOKENS

TOKEN_DATASET = Dataset.from_dict({"input_ids": TOKENS.tolist(), "labels": TOKENS.tolist()})
PREFERENCE_DATASET = Dataset.from_list(
    [{"prompt": f"w{index} w9", "chosen": f" w{index + 10} w4", "rejected": " w5 w6"} for index in range(3, 11)]
)
LEARNING_RATE = 0.1


def build_training_arguments(output_directory, arguments_class=TrainingArguments, accumulation=1, **settings):
    defaults = {
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "max_steps": 1,
        "max_grad_norm": 0,
        "save_strategy": "no",
    }
    runtime_settings = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    batch_settings = {"per_device_train_batch_size": 8 // accumulation, "gradient_accumulation_steps": accumulation}
    return arguments_class(str(output_directory), **defaults | runtime_settings | batch_settings | settings)
