"""Score a tracker on real sequences beside OpenCV's NanoTrack, and time it from video files to boxes.

A sequence is a directory in the layout of LasHeR, GTOT, OTB or VOT. `--nanotrack` is a directory with the two ONNX
files of `NanoTrack/models/nanotrackv2` in github.com/HonglinChu/SiamTrackers.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from sklearn.metrics import roc_auc_score

from examples.rgbt_tracker.annotations import read_boxes
from examples.rgbt_tracker.commands.recordings import track_recording
from examples.rgbt_tracker.config import DEFAULT_FRAME_RATE, SHIPPED
from examples.rgbt_tracker.data.boxes import to_xywh
from examples.rgbt_tracker.data.video_writer import write_video
from examples.rgbt_tracker.export import load_network
from examples.rgbt_tracker.frames import Recording
from examples.rgbt_tracker.network.devices import configure_allocator
from examples.rgbt_tracker.scoring.metrics import compute_iou
from examples.rgbt_tracker.tracker import Tracker

from .timing import print_table
from .tracking import LASHER_SIZE

FIRST_DARK_FRAME = 20
LOST_IOU = 0.1
START_OFFSETS = np.array([[0, 0, 0, 0], [1, 1, 0, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [1, -1, 0, 0]])  # pixels
CONDITIONS: dict[str, Callable[[list[np.ndarray]], list[np.ndarray]]] = {
    "One camera": lambda frames: [frame[:1] for frame in frames],
    "Both cameras": lambda frames: frames,
    "Dark": lambda frames: [
        frame if index < FIRST_DARK_FRAME else np.stack([0 * frame[0], frame[1]])
        for index, frame in enumerate(frames, 1)
    ],
}


def read_sequence(directory: Path) -> tuple[list[np.ndarray], np.ndarray]:
    """Return a sequence's frames and its visible xywh ground truth."""
    if (directory / "infrared").is_dir():
        return list(Recording(directory / "visible", directory / "infrared")), read_boxes(directory / "init.txt")
    if (directory / "v").is_dir():
        truth = read_boxes(directory / "groundTruth_v.txt", corners=True)
        return list(Recording(directory / "v", directory / "i")), truth
    if (directory / "img").is_dir():
        return list(Recording(directory / "img")), read_boxes(directory / "groundtruth_rect.txt")
    polygons = np.loadtxt(directory / "groundtruth.txt", delimiter=",").reshape(-1, 4, 2)
    truth = to_xywh(np.hstack([polygons.min(axis=1), polygons.max(axis=1)]))
    return list(Recording(directory / "imgs" if (directory / "imgs").is_dir() else directory)), truth


def track_frames(tracker: Tracker, frames: list[np.ndarray], first_boxes: np.ndarray) -> np.ndarray:
    """Return x, y, w, h and confidence after the first frame: shape (first boxes, frames - 1, 5)."""
    targets = [tracker.start_frame(frames[0], box) for box in first_boxes]
    rows = []
    for frame in frames[1:]:
        boxes = tracker.update_frames(targets, [frame] * len(targets))
        rows.append(np.column_stack([boxes, [target.confidence for target in targets]]))
    return np.stack(rows, axis=1)


def track_with_nanotrack(directory: Path, frames: list[np.ndarray], first_boxes: np.ndarray) -> np.ndarray:
    """`track_frames` for NanoTrack, at OpenCV's defaults, on the first camera."""
    parameters = cv2.TrackerNano.Params()
    parameters.backbone = str(directory / "nanotrack_backbone_sim.onnx")
    parameters.neckhead = str(directory / "nanotrack_head_sim.onnx")
    images = [cv2.cvtColor(frame[0], cv2.COLOR_RGB2BGR) for frame in frames]
    tracks = []
    for box in first_boxes:
        nanotrack = cv2.TrackerNano.create(parameters)
        nanotrack.init(images[0], box.round().astype(int))
        tracks.append([[*nanotrack.update(image)[1], nanotrack.getTrackingScore()] for image in images[1:]])
    return np.array(tracks)


def score_sequence(
    tracker: Tracker, nanotrack_directory: Path | None, start_count: int, directory: Path
) -> dict[str, np.ndarray]:
    """Return each column's IoUs and confidences: shape (2, start_count, frames - 1)."""
    frames, truth = read_sequence(directory)
    first_boxes = truth[0] + START_OFFSETS[:start_count]
    tracks = {}
    if nanotrack_directory:
        tracks["NanoTrack"] = track_with_nanotrack(nanotrack_directory, frames, first_boxes)
    for name, apply_condition in CONDITIONS.items():
        if name == "One camera" or len(frames[0]) == 2:
            tracks[name] = track_frames(tracker, apply_condition(frames), first_boxes)
    return {name: np.stack([compute_iou(rows[..., :4], truth[1:]), rows[..., 4]]) for name, rows in tracks.items()}


def format_accuracy(scores: dict[str, dict[str, np.ndarray]], columns: list[str]) -> Iterator[list[str]]:
    """Yield a row for each sequence, their mean, and the AUROC of confidence as a detector of lost frames."""
    for name, results in scores.items():
        yield [name, *(f"{results[column][0].mean():.3f}" if column in results else "" for column in columns)]
    means, aurocs = [], []
    for column in columns:
        runs = [results[column] for results in scores.values() if column in results]
        means.append(f"{np.mean([run[0].mean() for run in runs]):.3f}")
        ious, confidences = np.hstack([run.reshape(2, -1) for run in runs])
        is_lost = ious < LOST_IOU
        is_defined = 0 < is_lost.sum() < len(is_lost)
        aurocs.append(f"{roc_auc_score(is_lost, -confidences):.3f} ({is_lost.sum()} lost)" if is_defined else "")
    yield ["Mean", *means]
    yield ["AUROC", *aurocs]


def measure_speed(tracker: Tracker, checkpoint: Path, directory: Path, frame_count: int) -> Iterator[list[str]]:
    """Play the sequence forward and back as H.264 videos of LasHeR's size. Every thread's CPU time counts."""
    frames, truth = read_sequence(directory)
    box = truth[0] * np.tile(np.divide(LASHER_SIZE, frames[0].shape[2:0:-1]), 2)
    with TemporaryDirectory() as work:

        def write_videos(count: int) -> list[Path]:
            paths = [Path(work, f"{camera}.mp4") for camera in range(len(frames[0]))]
            for camera, path in enumerate(paths):
                selected = islice(cycle(frames + frames[::-1]), count)
                write_video(path, (cv2.resize(frame[camera], LASHER_SIZE) for frame in selected), DEFAULT_FRAME_RATE)
            return paths

        videos, output = write_videos(frame_count), Path(work, "boxes.txt")
        for name, paths, video in (
            ("One camera", videos[:1], None),
            ("All cameras", videos, None),
            ("All cameras, with `--video`", videos, Path(work, "boxes.mp4")),
        ):
            start_time = time.process_time()
            track_recording(tracker, Recording(*paths), box, output, video)
            yield [name, f"{frame_count / (time.process_time() - start_time):.1f} frames a second"]

        command = [sys.executable, "-m", "examples.rgbt_tracker", "track", f"--checkpoint={checkpoint}"]
        command += [f"--{name}={path}" for name, path in zip(("visible", "thermal"), write_videos(2), strict=False)]
        start_time = time.perf_counter()
        subprocess.run(
            [*command, f"--box={','.join(map(str, box))}", f"--output={output}"], check=True, capture_output=True
        )
        yield ["A new process that tracks two frames", f"{time.perf_counter() - start_time:.1f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=Path, nargs="+", help="sequence directories")
    parser.add_argument("--checkpoint", type=Path, default=SHIPPED)
    parser.add_argument("--nanotrack", type=Path, help="the directory of NanoTrack's ONNX files")
    parser.add_argument("--starts", type=int, default=3, choices=range(1, 6), help="first boxes for each sequence")
    parser.add_argument("--speed", type=int, metavar="FRAMES", help="time the first sequence instead of scoring")
    args = parser.parse_args()
    tracker = Tracker(load_network(args.checkpoint))
    configure_allocator(tracker.device)  # as `track` does
    if args.speed:
        print_table(["Case", "Speed"], measure_speed(tracker, args.checkpoint, args.sequences[0], args.speed))
        return
    score = partial(score_sequence, tracker, args.nanotrack, args.starts)
    scores = {directory.name: score(directory) for directory in args.sequences}
    columns = list(dict.fromkeys(column for results in scores.values() for column in results))
    print_table(["Mean IoU", *columns], format_accuracy(scores, columns))


if __name__ == "__main__":
    main()
