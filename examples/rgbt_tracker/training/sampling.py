"""Draw training samples. Sample i depends on the seed and i alone, whichever process or worker loads it."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from ..annotations import DATASETS, list_sequence_directories, read_distractors, read_truth
from ..config import Architecture, Recipe
from ..data.boxes import Mapping, clip, compute_cell_mask, get_centre, get_sides, is_valid, to_corners
from ..data.crops import (
    compute_channel_means,
    compute_search_mapping,
    compute_template_mapping,
    get_crop_function,
    standardise,
)
from ..frames import add_placeholder_thermal, list_images, read_image, stack_images
from .augment import (
    degrade_crops,
    fail_camera,
    jitter_colour,
    jitter_thermal,
    mirror_crop,
    occlude_target,
    reduce_resolution,
)

log = logging.getLogger(__name__)

CALIBRATION_SAMPLES = 512
THERMAL_ONLY_PROBABILITY = 0.2  # that a one-camera sample shows the thermal image instead of the visible one


@dataclass(frozen=True)
class Sequence:
    directories: list[Path]  # one for each modality
    names: np.ndarray  # (frames, modalities); an array, because workers would each copy a million Python strings
    boxes: np.ndarray  # clipped to the image
    valid: np.ndarray  # the frames whose box is not empty
    first_is_corrupt: bool
    distractors: np.ndarray  # rows of frame index, x, y, w, h

    @classmethod
    def load(cls, directory: Path, modalities: int) -> "Sequence":
        boxes = to_corners(read_truth("lasher", directory))
        directories = [directory / name for name in DATASETS["lasher"].frame_directories[:modalities]]
        names = [list_images(images) for images in directories]
        if any(len(images) != len(boxes) for images in names):
            raise ValueError(f"it has {len(boxes)} boxes for {' and '.join(str(len(n)) for n in names)} images")
        first, (height, width) = _find_first_readable_image(directories[0], names[0])
        boxes = clip(boxes, width, height)
        if not is_valid(boxes).any():
            raise ValueError("none of its boxes lies in the image")
        valid, distractors = np.flatnonzero(is_valid(boxes)), read_distractors(directory)
        return cls(
            directories, np.array(names).T, boxes, valid, first > 0, distractors[np.isin(distractors[:, 0], valid)]
        )

    def frame(self, index: int) -> np.ndarray:
        images = [
            read_image(directory / name) for directory, name in zip(self.directories, self.names[index], strict=True)
        ]
        return stack_images(images, self.directories)


def _find_first_readable_image(directory: Path, names: list[str]) -> tuple[int, tuple[int, ...]]:
    """The index and the size of the first image that decodes. The others are reported when they are drawn."""
    for index, name in enumerate(names):
        with suppress(ValueError):
            return index, read_image(directory / name).shape[:2]
    raise ValueError(f"none of the images in {directory} can be decoded")


def load_sequences(root: Path, modalities: int) -> list[Sequence]:
    """The usable sequences of the training split of a dataset in LasHeR's layout. The others are reported."""
    sequences = []
    for directory in list_sequence_directories("lasher", root, "train"):
        try:
            sequences.append(Sequence.load(directory, modalities))
        except (ValueError, OSError) as error:
            log.warning("Skipping %s: %s", directory.name, error)
    if not sequences:
        raise ValueError(f"{root} has no usable training sequence. Each needs init.txt, visible/ and infrared/.")
    return sequences


def choose_frames(rng: Generator, valid: np.ndarray, max_gap: int) -> tuple[int, int, int]:
    """The search frame, the template's frame near it, and the online template's from anywhere."""
    template, online = rng.choice(valid, 2)
    distances = np.abs(valid - template)
    for gap in range(max_gap, max_gap + 51, 5):
        near = valid[(distances > 0) & (distances <= gap)]
        if near.size:
            return rng.choice(near), template, online
    return template, template, online


def jitter_search(rng: Generator, box: np.ndarray, architecture: Architecture, recipe: Recipe) -> Mapping | None:
    """A randomly zoomed and shifted search crop that still shows the target, if twelve tries find one."""
    size = architecture.search_size
    for _ in range(12):
        centred = compute_search_mapping(architecture, box, zoom=np.exp(-recipe.scale_jitter * rng.standard_normal(2)))
        extent = recipe.shift_jitter * get_sides(box) @ centred.scale
        mapping = Mapping(centred.scale, centred.shift + rng.uniform(-extent, extent, 2))
        if get_sides(clip(mapping.to_crop(box), size, size)).min() >= 10 * size / 224:
            return mapping
    return None


def sample_negative_box(rng: Generator, sequence: Sequence, frame_index: int) -> tuple[int, np.ndarray]:
    """Return a frame index and a box that is not the target's: a distractor's, or background near the target."""
    if len(sequence.distractors) and rng.random() < 0.6:
        row = rng.choice(sequence.distractors)
        return int(row[0]), to_corners(row[1:])
    box, direction = sequence.boxes[frame_index], rng.standard_normal(2)
    return frame_index, box + np.tile(get_sides(box) * rng.uniform(2, 3) * direction / np.abs(direction).max(), 2)


class Samples(Dataset):
    """An unbounded dataset of 8-bit crops in the network's input shapes, with the search region's labels."""

    def __init__(
        self,
        sequences: list[Sequence],
        architecture: Architecture,
        recipe: Recipe,
        extra_sequences: list[Sequence] | None = None,
    ) -> None:
        self.sequences, self.architecture, self.recipe = sequences, architecture, recipe
        self.extra_sequences = extra_sequences
        self.reported: set[str] = set()

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self.recipe.seed, index])
        recipe, sequences = self.recipe, self.sequences
        if self.extra_sequences and rng.random() < recipe.extra_fraction:
            sequences = self.extra_sequences
        is_negative = recipe.absent > 0 and rng.random() < recipe.absent
        for _ in range(200):
            sequence = sequences[rng.integers(len(sequences))]
            chosen = list(choose_frames(rng, sequence.valid, recipe.max_gap)[: 1 + self.architecture.templates])
            search_box = sequence.boxes[chosen[0]]
            if is_negative:
                chosen[0], search_box = sample_negative_box(rng, sequence, chosen[0])
            mapping = jitter_search(rng, search_box, self.architecture, recipe)
            if mapping is None:
                continue
            try:
                frames = [sequence.frame(number) for number in chosen]
            except ValueError as error:
                if str(error) not in self.reported:
                    self.reported.add(str(error))
                    log.warning("Skipping a frame: %s", error)
                continue
            if is_negative and not is_valid(clip(search_box, *frames[0].shape[2:0:-1])):
                continue
            return self._build_sample(rng, frames, sequence.boxes[chosen], mapping, is_negative)
        raise ValueError("200 samples in a row were unusable. Check that the images decode and the jitter is modest.")

    def _build_sample(
        self, rng: Generator, frames: list[np.ndarray], boxes: np.ndarray, search: Mapping, is_negative: bool
    ) -> dict[str, Tensor]:
        architecture, recipe = self.architecture, self.recipe
        size, template_size = architecture.search_size, architecture.template_size
        if recipe.online_jitter:  # in tracking, the online template is cut at a box that is only estimated
            boxes[2:] += np.tile(get_sides(boxes[2:]), 2) * rng.normal(0, recipe.online_jitter, 4).clip(-0.3, 0.3)
        views = [(search, size)] + [(compute_template_mapping(architecture, box), template_size) for box in boxes[1:]]
        augmented = recipe.augment == 1 or rng.random() < recipe.augment
        all_mirrored = not augmented and rng.random() < 0.5
        crops, labels = [], []
        for frame, box, (nominal, side) in zip(frames, boxes, views, strict=True):
            pixels, effective = get_crop_function(architecture)(frame, nominal, side, compute_channel_means(frame))
            image, box = pixels.permute(0, 2, 3, 1).numpy(), effective.to_crop(box)
            image = jitter_colour(rng, image) if augmented else image.round().astype(np.uint8)
            if all_mirrored or (augmented and rng.random() < 0.5):
                image, box = mirror_crop(image, box)
            crops.append(image)
            labels.append(box)
        is_absent = is_negative and np.abs(get_centre(labels[0]) - size / 2).max() > size / 2
        labels = [clip(box, side, side) for box, (_, side) in zip(labels, views, strict=True)]
        if recipe.occlusion and rng.random() < recipe.occlusion:
            occlude_target(rng, crops[0], labels[0])
        if architecture.compact and rng.random() < recipe.augment:
            reduce_resolution(rng, crops)
        if augmented:
            degrade_crops(rng, crops)
        if architecture.thermal and recipe.thermal_jitter:
            jitter_thermal(rng, crops, recipe.thermal_jitter * get_sides(labels[1]).mean())
        camera_count = architecture.modalities
        if architecture.thermal and rng.random() < recipe.one_camera:
            if architecture.camera_tokens:
                camera_count = 1  # `split_batch` drops the second image
                if rng.random() < THERMAL_ONLY_PROBABILITY:
                    crops = [image[::-1] for image in crops]
            else:
                crops = [add_placeholder_thermal(image, architecture.compact) for image in crops]
        elif architecture.thermal and recipe.camera_failure and rng.random() < recipe.camera_failure:
            fail_camera(rng, crops)
        return {
            "templates": torch.from_numpy(np.stack(crops[1:])).movedim(-1, -3),
            "masks": torch.from_numpy(np.stack([compute_cell_mask(box, template_size) for box in labels[1:]])),
            "search": torch.from_numpy(np.ascontiguousarray(crops[0])).movedim(-1, -3),
            "box": torch.from_numpy(labels[0] / size).float(),
            "positives": torch.from_numpy(compute_cell_mask(labels[0], size)).bool() & (not is_absent),
            "camera_count": torch.tensor(camera_count),
        }


def split_batch(batch: dict[str, Tensor], max_size: int, device: torch.device) -> list[dict[str, Tensor]]:
    """Split a batch into micro-batches on `device`, each with one camera count and at most `max_size` samples."""
    micro_batches = []
    for camera_count in batch["camera_count"].unique().tolist():
        for indices in (batch["camera_count"] == camera_count).nonzero()[:, 0].split(max_size):
            part = {name: values[indices].to(device, non_blocking=True) for name, values in batch.items()}
            part["templates"], part["search"] = part["templates"][:, :, :camera_count], part["search"][:, :camera_count]
            micro_batches.append(part)
    return micro_batches


def build_calibration_batches(samples: Samples) -> list[dict[str, Tensor]]:
    """The network's inputs for other samples than those of training, without thermal views or labels."""
    recipe = replace(samples.recipe, one_camera=1, seed=samples.recipe.seed + 2**32)
    others = Samples(samples.sequences, samples.architecture, recipe, samples.extra_sequences)
    count, batches = min(CALIBRATION_SAMPLES, recipe.steps * recipe.batch_size), []
    for start in range(0, count, 16):
        batch = default_collate([others[index] for index in range(start, start + 16)])
        [batch] = split_batch(batch, 16, torch.device("cpu"))
        batches.append({"masks": batch["masks"]} | {name: standardise(batch[name]) for name in ("templates", "search")})
    return batches
