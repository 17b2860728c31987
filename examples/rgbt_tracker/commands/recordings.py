"""Track whole recordings, one or a dataset's, and write their results."""

import logging
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from pathlib import Path
from threading import Event

import cv2
import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from ..annotations import DATASETS, list_sequence_directories, read_truth
from ..data.files import validate_output_path
from ..data.video_writer import VideoError, get_encoding, write_video
from ..frames import Recording
from ..tracker import Target, Tracker
from .results import RESULT_SUFFIXES, format_results, write_results
from .signals import stop_on_signals

log = logging.getLogger(__name__)

TARGET_COLOURS = ((0, 255, 0), (0, 200, 255), (255, 255, 0), (255, 0, 255), (255, 255, 255))
LOST_COLOUR = (255, 0, 0)


def prefetch_frames(recording: Iterable[np.ndarray], pool: Executor) -> Iterator[np.ndarray]:
    """Yield the frames, decoding one frame ahead in `pool`."""
    frames = iter(recording)
    next_frame = pool.submit(next, frames, None)
    while (frame := next_frame.result()) is not None:
        next_frame = pool.submit(next, frames, None)
        yield frame


def draw_box(frame: np.ndarray, box: ArrayLike, colour: tuple[int, int, int] = (0, 255, 0)) -> np.ndarray:
    """A copy of the frame with an xywh box drawn in each modality."""
    rectangle = np.rint(np.asarray(box)).astype(int).tolist()
    return np.stack([cv2.rectangle(image.copy(), rectangle, colour, 1 + len(image) // 400) for image in frame])


def track_recording(
    tracker: Tracker,
    recording: Recording,
    first_boxes: ArrayLike,
    output: Path,
    video: Path | None = None,
    max_frames: int | None = None,
) -> np.ndarray:
    """Track one xywh box or several, and write and return the results in the shape that `results.py` describes.

    If tracking is interrupted, the results so far go to `output`.partial. A live recording has no other end than an
    interruption, so there they go to `output`. An error in writing `video` is raised after the results are saved.
    """
    sources = [camera.path for camera in recording.cameras]
    validate_output_path(output, *sources)
    if max_frames is not None and max_frames < 1:
        raise ValueError(f"--max-frames must be at least 1, not {max_frames}.")
    if output.suffix.lower() not in RESULT_SUFFIXES:
        log.warning("%s will be plain text. Use the suffix .csv or .json for those formats.", output)
    if video:
        validate_output_path(video, output, *sources)
        get_encoding(video)
    results: list = []
    with (
        ThreadPoolExecutor(1) as pool,
        stop_on_signals() if recording.is_live else nullcontext(Event()) as stop_event,
    ):
        decoded = prefetch_frames(islice(recording, max_frames), pool)
        decoded = takewhile(lambda _: not (stop_event.is_set() and results), decoded)
        progress = tqdm(decoded, desc="Tracking", total=max_frames or recording.length, unit="frame", disable=None)
        with closing(_track_frames(tracker, progress, np.atleast_2d(first_boxes), results)) as frames:
            try:
                failure = _write_video(video, recording, frames, results) if video else None
                for _ in frames:  # those that the video did not consume
                    pass
                write_results(output, results, output.suffix)
            except BaseException:
                _save_partial_results(output, results)
                raise
    if failure:
        raise OSError(f"{failure} All the boxes are in {output}.")
    if lost_count := sum(rows[:, 5].any() for rows in results):
        log.info("A target was lost in %d of %d frames.", lost_count, len(results))
    return np.array(results)


def _track_frames(
    tracker: Tracker, frames: Iterable[np.ndarray], boxes: np.ndarray, results: list
) -> Generator[np.ndarray, None, None]:
    """Yield each frame after appending its rows to `results`."""
    targets: list[Target] = []
    for frame in frames:
        if targets:
            boxes = tracker.update_frames(targets, [frame] * len(targets))
        else:
            targets = [tracker.start_frame(frame, box) for box in boxes]
        results.append(np.column_stack([boxes, [(target.confidence, target.is_lost) for target in targets]]))
        yield frame


def _draw_results(frame: np.ndarray, rows: np.ndarray) -> np.ndarray:
    for row, colour in zip(rows, cycle(TARGET_COLOURS)):
        frame = draw_box(frame, row[:4], LOST_COLOUR if row[5] else colour)
    return np.hstack(list(frame))


def _write_video(path: Path, recording: Recording, frames: Iterator[np.ndarray], results: list) -> VideoError | None:
    """Write the views side by side with their latest boxes. Returns the error that prevented it, if any."""
    try:
        write_video(path, (_draw_results(frame, results[-1]) for frame in frames), recording.visible.rate)
    except VideoError as error:
        if len(results) != recording.length:
            log.warning("Tracking continues without the video. %s", error)
        return error
    return None


def _save_partial_results(output: Path, results: list) -> None:
    if not results:
        return
    try:
        write_results(path := output.with_name(f"{output.name}.partial"), results, output.suffix)
        log.warning("The results of the first %d frames are in %s", len(results), path)
    except OSError:
        log.warning("The results of the first %d frames cannot be saved, so they go to standard output.", len(results))
        sys.stdout.write(format_results(results, output.suffix))


@dataclass
class _SequenceJob:
    name: str
    frames: Iterator[np.ndarray]
    target: Target
    boxes: list


def track_dataset(tracker: Tracker, dataset: str, root: Path, output: Path, batch_size: int = 1) -> None:
    """Write `output`/<sequence>.txt for each test sequence that has none yet, `batch_size` sequences at a time.

    A broken sequence does not stop the others. It is reported at once, and raises an error at the end.
    """
    if batch_size < 1:
        raise ValueError(f"--batch-size must be at least 1, not {batch_size}.")
    directories = list_sequence_directories(dataset, root)
    pending = deque(directory for directory in directories if not (output / f"{directory.name}.txt").exists())
    if finished := len(directories) - len(pending):
        log.warning("Keeping the %d results already in %s. Remove them to track again.", finished, output)
    output.mkdir(parents=True, exist_ok=True)
    failures: list[str] = []

    @contextmanager
    def report_failure(name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            failures.append(f"{name}: {error}")
            log.warning("Skipping %s", failures[-1])

    progress = tqdm(desc="Tracking", total=len(directories), initial=finished, unit="sequence", disable=None)
    with ThreadPoolExecutor() as pool, progress:
        jobs: deque[_SequenceJob] = deque()
        while jobs or pending:
            batch: list[tuple[_SequenceJob, np.ndarray]] = []
            while (jobs or pending) and len(batch) < batch_size:
                ended = None
                with report_failure(jobs[0].name if jobs else pending[0].name):
                    job = jobs.popleft() if jobs else _open(tracker, dataset, pending.popleft(), pool)
                    if (frame := next(job.frames, None)) is not None:
                        batch.append((job, frame))
                    else:
                        ended = job
                if ended:  # outside `report_failure`, because a full disk would fail every other sequence too
                    write_results(output / f"{ended.name}.txt", np.array(ended.boxes)[:, None])
                    progress.update()
            if batch:
                boxes = tracker.update_frames([job.target for job, _ in batch], [frame for _, frame in batch])
                for (job, _), box in zip(batch, boxes, strict=True):
                    job.boxes.append(box)
                    jobs.append(job)
    if failures:
        raise ValueError(
            f"{len(failures)} of {len(directories)} sequences failed. The other results are in {output}, and the same "
            f"command will track only what is missing. The first failure was {failures[0]}"
        )


def _open(tracker: Tracker, dataset: str, directory: Path, pool: Executor) -> _SequenceJob:
    layout, truth = DATASETS[dataset], read_truth(dataset, directory)
    recording = Recording(*(directory / name for name in layout.frame_directories))
    if len(truth) not in (1, len(range(0, len(recording), layout.stride))):  # `evaluate` will refuse the result
        log.warning("%s has %d frames but %d true boxes. Check its copy.", directory, len(recording), len(truth))
    frames, box = prefetch_frames(recording, pool), truth[0].copy()
    return _SequenceJob(directory.name, frames, tracker.start_frame(next(frames), box), [box])
