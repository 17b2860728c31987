"""Tasks in which DINOv2 is continued on the same classes in a new image domain."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import nn
from transformers import AutoModelForImageClassification

from examples.digits import IMAGE_SIZE, load_digit_dataset

from ..samples import Samples, drop_labels, select_samples
from .corpora import shuffle_with_fixed_seed
from .task import HEAD_FILE, LOAD_OPTIONS, Task, TaskOutputs, build_classifier_outputs

_PIXEL_MEAN, _PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # DINOv2's RGB normalisation


class ImageTask(Task):
    checkpoint = "facebook/dinov2-small"

    def load_classifier(self, label_count: int, image_size: int) -> Any:
        model = AutoModelForImageClassification.from_pretrained(self.checkpoint, num_labels=label_count, **LOAD_OPTIONS)
        # Resize the position embeddings once, instead of in every forward pass.
        embeddings = model.dinov2.embeddings
        tokens = torch.empty(1, 1 + (image_size // model.config.patch_size) ** 2, model.config.hidden_size)
        embeddings.position_embeddings.data = embeddings.interpolate_pos_encoding(
            tokens, image_size, image_size
        ).detach()
        return model

    def compute_outputs(
        self, model: Any, heads: nn.ModuleDict, domain: str, samples: Samples, output_hidden_states: bool = False
    ) -> TaskOutputs:
        output = model(**drop_labels(samples), output_hidden_states=output_hidden_states)
        return build_classifier_outputs(output.logits, output, samples)


class VisionTask(ImageTask):
    """From ink digits to thermal-looking ones, under the old head, which is frozen. Scores are accuracies."""

    title = "Vision"
    forgetting_resolution = 100 / 400
    head_learning_rate = 1e-3
    batch_size = 16
    source_step_count = 200
    step_count = 300
    calibration_sample_count = 128
    learning_rate = 1e-3
    gola_learning_rate = 2e-3

    def load_splits(self, data_directory: Path) -> dict[str, dict[str, Samples]]:
        split_slices = {"train": slice(800, None), "validation": slice(400), "test": slice(400, 800)}
        return {
            domain: {split: select_samples(samples, split_slice) for split, split_slice in split_slices.items()}
            for domain, samples in (
                ("old", load_digit_dataset(thermal=False)),
                ("new", load_digit_dataset(thermal=True)),
            )
        }

    def load_base_model(self) -> Any:
        model = self.load_classifier(10, IMAGE_SIZE)
        self.build_heads(model).load_state_dict(torch.load(self.source_lora_directory / HEAD_FILE, weights_only=True))
        return model

    def build_untrained_lora(self) -> Any:
        return self.add_new_lora(self.load_classifier(10, IMAGE_SIZE))

    def add_new_lora(self, base_model: Any) -> Any:
        head, base_model.classifier = base_model.classifier, nn.Identity()  # "all-linear" would adapt the head too
        model = super().add_new_lora(base_model)
        base_model.classifier = head.requires_grad_(False)
        return model

    def build_heads(self, model: Any) -> nn.ModuleDict:
        return nn.ModuleDict({"old": model.classifier})


class PacsTask(ImageTask):
    """From PACS's photographs to its sketches, under a saved head that trains too. Scores are accuracies."""

    title, forgetting_resolution = "PACS", 100 / 400
    batch_size = 16
    source_step_count = 100
    step_count = 100
    calibration_sample_count = 128
    learning_rate = 5e-4
    gola_learning_rate = 1e-3
    adapter_options: ClassVar = {"modules_to_save": ["classifier"]}
    classes = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
    image_size = 84  # 6 × 6 patches

    def load_splits(self, data_directory: Path) -> dict[str, dict[str, Samples]]:
        split_slices = {"train": slice(700, 2300), "validation": slice(300), "test": slice(300, 700)}
        splits = {}
        for domain, image_style in (("old", "photo"), ("new", "sketch")):
            files = shuffle_with_fixed_seed(
                file
                for name in self.classes
                for file in sorted((data_directory / "pacs" / image_style / name).iterdir())
            )
            splits[domain] = {
                split: self._load_images(files[split_slice]) for split, split_slice in split_slices.items()
            }
        return splits

    def _load_images(self, files: list[Path]) -> Samples:
        images = np.stack(
            [Image.open(file).convert("RGB").resize((self.image_size, self.image_size)) for file in files]
        )
        pixels = (torch.from_numpy(images) / 255 - torch.tensor(_PIXEL_MEAN)) / torch.tensor(_PIXEL_STD)
        labels = torch.tensor([self.classes.index(file.parent.name) for file in files])
        return {"pixel_values": pixels.permute(0, 3, 1, 2).contiguous(), "labels": labels}

    def load_base_model(self) -> Any:
        return self.load_classifier(len(self.classes), self.image_size)
