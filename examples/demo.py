"""Continue a DINOv2 LoRA from ink digits to thermal digits, as plain LoRA and as GOLA, and compare forgetting."""

import argparse
import tempfile
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import trange

import gola_peft

from .digits import load_digit_dataset

TRAIN_SLICE, TEST_SLICE = slice(800, None), slice(800)
LEARNING_RATE = 1.2e-3


class Classifier(nn.Module):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.backbone = transformers.AutoModel.from_pretrained(backbone)
        self.head = nn.Linear(self.backbone.config.hidden_size, 10)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.head(self.backbone(pixel_values).pooler_output)


def train_model(model: Any, dataset: dict[str, Tensor], step_count: int, description: str) -> None:
    images = dataset["pixel_values"][TRAIN_SLICE]
    labels = dataset["labels"][TRAIN_SLICE]
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, step_count, pct_start=0.1, cycle_momentum=False
    )
    batch_indices = torch.randint(len(labels), (step_count, 16), generator=torch.Generator().manual_seed(0))
    for step in trange(step_count, desc=description):
        F.cross_entropy(model(images[batch_indices[step]]), labels[batch_indices[step]]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # on a GOLA model, this also applies the orthogonality penalty and replay
        optimizer.zero_grad()
        scheduler.step()


@torch.no_grad()
def compute_accuracy(model: Any, dataset: dict[str, Tensor]) -> float:
    predictions = torch.cat([model(images).argmax(1) for images in dataset["pixel_values"][TEST_SLICE].split(100)])
    return 100 * float((predictions == dataset["labels"][TEST_SLICE]).float().mean())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="facebook/dinov2-small", help="a DINOv2 directory or Hub id")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps in each of the three runs")
    args = parser.parse_args(arguments)
    transformers.logging.disable_progress_bar()
    ink_dataset = load_digit_dataset(thermal=False)
    thermal_dataset = load_digit_dataset(thermal=True)
    accuracies = {}

    with tempfile.TemporaryDirectory() as lora_directory:
        config = LoraConfig(r=16, lora_alpha=16, target_modules=r".*(_proj|fc\d)", modules_to_save=["head"])
        model: Any = get_peft_model(Classifier(args.backbone), config)
        train_model(model, ink_dataset, args.steps, "LoRA on ink")
        model.save_pretrained(lora_directory)
        accuracies["The trained LoRA"] = compute_accuracy(model, ink_dataset), compute_accuracy(model, thermal_dataset)

        lora = PeftModel.from_pretrained(Classifier(args.backbone), lora_directory, is_trainable=True)
        unlabelled_batches = [{"pixel_values": ink_dataset["pixel_values"][TRAIN_SLICE][:128]}]
        gola = get_peft_model(
            Classifier(args.backbone), gola_peft.from_lora(lora_directory, calibration=unlabelled_batches)
        )

    for name, model in (("LoRA", lora), ("GOLA", gola)):
        train_model(model, thermal_dataset, args.steps, f"{name} on thermal")
        merged_model = model.merge_and_unload()
        accuracies[f"Continued as {name}"] = (
            compute_accuracy(merged_model, ink_dataset),
            compute_accuracy(merged_model, thermal_dataset),
        )

    print(f"\n{'Accuracy, %':20}{'ink (old)':>12}{'thermal (new)':>16}")
    for name, (old_accuracy, new_accuracy) in accuracies.items():
        print(f"{name:20}{old_accuracy:12.1f}{new_accuracy:16.1f}")


if __name__ == "__main__":
    main()
