"""Turn pairs of videos into a dataset in LasHeR's layout, with one sequence for each tracked object."""

import json
import logging
import shutil
from collections.abc import Callable, Collection
from functools import cache
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from ..annotations import DATASETS, DISTRACTOR_FILE
from ..data.boxes import clip, get_sides, to_xywh
from ..data.files import translate_disk_errors, write_atomically
from ..frames import Recording, read_image, stack_images
from ..network.devices import choose_device
from .detection import Detector, blend_cameras
from .linking import Track, compute_iou_matrix, link_detections
from .outlines import CATEGORIES, outline_objects

log = logging.getLogger(__name__)

CAMERA_DIRECTORIES = DATASETS["lasher"].frame_directories
DETECTION_FILE = "detections.json"
SPLIT_DIRECTORIES = ("trainingset", "validationset", "testingset")
FRAME_STRIDE = 2  # video frames from one extracted frame to the next
KEY_FRAME_STRIDE = 10  # extracted frames from one detection to the next
TRAINING_STRIDE = 2  # extracted frames from one frame of a training sequence to the next
MIN_TRACK_SCORE = 0.85


def label_videos(
    visible_directory: Path,
    thermal_directory: Path,
    output_directory: Path,
    validation_names: Collection[str] = (),
    test_names: Collection[str] = (),
    device: str = "auto",
) -> None:
    """Label each video in `visible_directory` with the video of the same name in `thermal_directory`.

    Frames and detections are cached under `output_directory`/videos, so an interrupted run resumes.
    """
    paths = sorted(path for path in visible_directory.iterdir() if path.is_file() and not path.name.startswith("."))
    names = [path.stem for path in paths]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{visible_directory} must contain videos, whose names differ before the suffix.")
    if unknown := sorted({*validation_names, *test_names} - set(names)):
        raise ValueError(f"{visible_directory} has no video named {unknown[0]!r}. Give names without their suffix.")
    if repeated := sorted(set(validation_names) & set(test_names)):
        raise ValueError(f"{repeated[0]!r} is in both --validation and --test. Remove it from one.")
    if any((output_directory / name).exists() for name in SPLIT_DIRECTORIES):
        raise FileExistsError(f"{output_directory} already contains sequences. Choose another --output.")

    load_detector = cache(lambda: Detector(choose_device(device)))
    staging_directory = output_directory / ".partial-sequences"
    shutil.rmtree(staging_directory, ignore_errors=True)
    categories = [{"id": index, "name": name} for index, name in enumerate(CATEGORIES)]
    coco: dict[str, list] = {"images": [], "annotations": [], "categories": categories}
    with translate_disk_errors(output_directory):
        for path in tqdm(paths, desc="Labelling", unit="video", disable=None):
            directory = output_directory / "videos" / path.stem
            if not (directory / DETECTION_FILE).exists():
                _extract_and_detect(Recording(path, thermal_directory / path.name), directory, load_detector)
            stored = json.loads((directory / DETECTION_FILE).read_bytes())
            detections = {int(index): np.reshape(rows, (-1, 6)) for index, rows in stored.items()}
            is_training = path.stem not in (*validation_names, *test_names)
            split = SPLIT_DIRECTORIES[0 if is_training else 1 if path.stem in validation_names else 2]
            _write_sequences(directory, detections, staging_directory / split, is_training)
            if is_training:
                _add_outlines(coco, directory, detections)
        with write_atomically(output_directory / "outlines.json") as partial:
            partial.write_text(json.dumps(coco))
        for split_directory in sorted(staging_directory.iterdir()):
            log.info("%s has %d sequences", split_directory.name, len(list(split_directory.iterdir())))
            split_directory.rename(output_directory / split_directory.name)
        staging_directory.rmdir()


def _get_image_paths(directory: Path, index: int) -> list[Path]:
    return [directory / camera / f"{index:06d}.jpg" for camera in CAMERA_DIRECTORIES]


def _read_frame(directory: Path, index: int) -> np.ndarray:
    return stack_images([read_image(path) for path in _get_image_paths(directory, index)])


def _extract_and_detect(recording: Recording, directory: Path, load_detector: Callable[[], Detector]) -> None:
    detections = {}
    for index, frame in enumerate(islice(recording, 0, None, FRAME_STRIDE)):
        for path, image in zip(_get_image_paths(directory, index), frame, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes())
        if index % KEY_FRAME_STRIDE == 0:
            detections[index] = load_detector().detect_objects(frame).astype(float).round(3).tolist()
    with write_atomically(directory / DETECTION_FILE) as partial:
        partial.write_text(json.dumps(detections))


def select_tracks(tracks: list[Track], is_training: bool) -> list[Track]:
    """Return a video's longest confident tracks. Evaluation uses only long tracks of objects that move."""

    def is_moving(track: Track) -> bool:
        return compute_iou_matrix(track.boxes[0][None], np.array(track.boxes)).min() < 0.2

    tracks = [track for track in tracks if np.mean(track.scores) >= MIN_TRACK_SCORE]
    tracks = [track for track in tracks if np.median(get_sides(np.array(track.boxes)), axis=0).min() >= 8]
    tracks.sort(key=lambda track: -len(track.boxes))
    if not is_training:
        return [track for track in tracks if len(track.scores) >= 6 and is_moving(track)][:4]
    tracks = [track for track in tracks if len(track.scores) >= 3]
    moving, static = list(filter(is_moving, tracks)), list(filterfalse(is_moving, tracks))
    return moving[:60] + static[:8]


def _write_sequences(
    directory: Path, detections: dict[int, np.ndarray], split_directory: Path, is_training: bool
) -> None:
    frames = (_read_frame(directory, index) for index in range(max(detections) + 1))
    images = [cv2.cvtColor(blend_cameras(frame), cv2.COLOR_RGB2GRAY) for frame in frames]
    stride = TRAINING_STRIDE if is_training else 1
    split_directory.mkdir(parents=True, exist_ok=True)
    for track_index, track in enumerate(select_tracks(link_detections(images, detections), is_training)):
        sequence = split_directory / f"{directory.name}_{track_index:02d}"
        for index in range(track.start, track.start + len(track.boxes), stride):
            for source, link in zip(_get_image_paths(directory, index), _get_image_paths(sequence, index), strict=True):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.hardlink_to(source)
        boxes = clip(np.array(track.boxes[::stride]), *images[0].shape[::-1])
        np.savetxt(sequence / "init.txt", to_xywh(boxes), fmt="%.1f", delimiter=",")
        distractors = np.reshape(track.distractors, (-1, 5))
        distractors[:, 0] = (distractors[:, 0] - track.start) // stride
        np.savetxt(sequence / DISTRACTOR_FILE, distractors, fmt=["%d", *["%.1f"] * 4], delimiter=",")


def _add_outlines(coco: dict[str, list[Any]], directory: Path, detections: dict[int, np.ndarray]) -> None:
    for index, rows in detections.items():
        frame, image_id = _read_frame(directory, index), len(coco["images"])
        name = _get_image_paths(Path(directory.name), index)[0].as_posix()
        coco["images"].append({"id": image_id, "file_name": name, "width": frame.shape[2], "height": frame.shape[1]})
        annotations = outline_objects(np.random.default_rng(image_id), frame, rows)
        coco["annotations"].extend(annotation | {"image_id": image_id} for annotation in annotations)
