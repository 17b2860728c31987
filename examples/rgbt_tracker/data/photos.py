"""Read photographs and the outlines of their objects, from annotations in COCO's format."""

import json
import logging
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

log = logging.getLogger(__name__)

LONGEST_SIDE = 640  # larger photographs are shrunk to this
MIN_SIDE, MIN_AREA, MAX_ASPECT = 14, 600, 4.5  # of an object's box, in pixels
# Licences that forbid commerce or derived works, or that would bind the trained weights.
RESTRICTED = re.compile(r"\bby[- ](nc|nd|sa)\b|non-?commercial|noderiv|share-?alike|all rights reserved", re.I)
ANIMATE_CATEGORIES = {"person", "bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"}
MOVING_CATEGORIES = ANIMATE_CATEGORIES | {
    "head",
    "face",
    "bicycle",
    "car",
    "motorcycle",
    "airplane",
    "bus",
    "train",
    "truck",
    "boat",
}


@dataclass(frozen=True)
class Photo:
    path: Path
    size: tuple[int, int]  # the width and height that the annotations refer to

    @property
    def scale(self) -> float:
        return min(LONGEST_SIDE / max(self.size), 1)


@dataclass(frozen=True, eq=False)
class AnnotatedObject:
    """An object in a photograph, in the pixels of `read_photo`. One without polygons has only its box."""

    photo: Photo
    category: str
    box: np.ndarray  # xywh
    polygons: list[np.ndarray]


@dataclass(frozen=True)
class PhotoDataset:
    photos: list[Photo]
    subjects: list[AnnotatedObject]
    probabilities: np.ndarray  # of drawing each subject


def read_photo_dataset(directory: Path, annotations: Path, split: str) -> PhotoDataset:
    """The unrestricted photographs of the `train` or the `test` split. A tenth are for testing, by their names."""
    try:
        coco = json.loads(annotations.read_bytes())
        restricted = {each["id"] for each in coco.get("licenses", []) if RESTRICTED.search(str(each))}
        names = {each["id"]: each["name"] for each in coco["categories"]}
        photos = {
            image["id"]: Photo(directory / image["file_name"], (int(image["width"]), int(image["height"])))
            for image in coco["images"]
            if image.get("license") not in restricted
            and (zlib.crc32(image["file_name"].encode()) % 10 == 0) == (split == "test")
            and (directory / image["file_name"]).is_file()
        }
        subjects = [
            subject
            for each in coco["annotations"]
            if each["image_id"] in photos
            and (subject := _parse_annotation(each, photos[each["image_id"]], names[each["category_id"]]))
        ]
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(
            f"{annotations} is not in COCO's format ({error!r}). Give a file such as instances_val2017.json."
        ) from None
    if not subjects:
        raise ValueError(
            f"{directory} has no object of {annotations} for the {split} split. Give the directory of the images it "
            "names. Small objects are left out, and so are photographs under an NC, ND or SA licence."
        )
    log.info("Using %d objects, and %d of the %d photographs", len(subjects), len(photos), len(coco["images"]))
    return PhotoDataset(list(photos.values()), subjects, _compute_sampling_probabilities(subjects))


def _parse_annotation(annotation: dict, photo: Photo, category: str) -> AnnotatedObject | None:
    """The annotation's object, unless it is a crowd, or too small or thin within the photograph."""
    box, outline = np.array(annotation["bbox"], float), annotation.get("segmentation")
    if annotation.get("iscrowd") or box.shape != (4,):
        return None
    short, long = sorted(photo.scale * (np.minimum(box[:2] + box[2:], photo.size) - box[:2].clip(0)))
    if not (short >= MIN_SIDE and short * long >= MIN_AREA and long <= MAX_ASPECT * short):
        return None
    polygons = [np.array(points, float) for points in outline if len(points) >= 6] if isinstance(outline, list) else []
    return AnnotatedObject(
        photo, category, photo.scale * box, [photo.scale * points.reshape(-1, 2) for points in polygons]
    )


def _compute_sampling_probabilities(subjects: list[AnnotatedObject]) -> np.ndarray:
    """Weight objects by mobility, area and solidity, and by the inverse frequency of their category."""
    counts, weights = Counter(subject.category for subject in subjects), []
    for subject in subjects:
        area = subject.box[2:].prod()
        filled = sum(cv2.contourArea(each.astype(np.float32)) for each in subject.polygons) / area or 0.27
        weight = min(area / 70**2, 1) * min(filled / 0.5, 1) ** 2 / max(len(subject.polygons), 1)
        weights.append(weight * (4 if subject.category in MOVING_CATEGORIES else 1) / counts[subject.category] ** 0.3)
    return np.array(weights) / sum(weights)


@lru_cache(1024)
def read_photo(photo: Photo) -> np.ndarray:
    """BGR pixels as they are stored, as in COCO itself, or turned upright if that is the annotated size."""
    data = np.fromfile(photo.path, dtype=np.uint8)
    for orientation_flag in (cv2.IMREAD_IGNORE_ORIENTATION, 0):
        image = cv2.imdecode(data, cv2.IMREAD_COLOR | orientation_flag) if data.size else None
        if image is None:
            raise ValueError(f"{photo.path} is corrupt or not an image. Replace or remove it.")
        if (size := image.shape[1::-1]) == photo.size:
            return cv2.resize(image, None, fx=photo.scale, fy=photo.scale, interpolation=cv2.INTER_AREA)
    raise ValueError(f"{photo.path} has the size {size}, but was annotated at {photo.size}. Give the annotated file.")
