"""Read visible and thermal footage, from videos, directories of images, streams or cameras, as frames.

A frame is a uint8 RGB array (modalities, height, width, 3), visible first. One camera gives one modality.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike

from .config import DEFAULT_FRAME_RATE, NEUTRAL_THERMAL_VALUE
from .data.ordering import sort_by_frame_number

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
# A 16:9 picture and a 5:4 sensor differ by 1.42, and a 5:4 sensor on its side differs from itself by 1.56.
MAX_ASPECT_RATIO = 1.5
STREAM_URL = re.compile(r"(https?|rtsps?|rtmps?|rtp|srt|tcp|udp)://.*", re.IGNORECASE)
CAMERA_DEVICE = re.compile(r"\d{1,2}|/dev/(video\d+|v4l/.*)")


def list_images(directory: Path) -> list[str]:
    """The names of a directory's images in time order."""
    names = [path.name for path in directory.iterdir()]
    names = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")]
    if not names:
        raise ValueError(f"{directory} holds no images. Give the directory that holds the frames themselves.")
    return sort_by_frame_number(names)


def read_image(path: Path) -> np.ndarray:
    """Decode to RGB, or to grey for a grey TIFF, keeping the file's bit depth."""
    data, tiff = np.fromfile(path, dtype=np.uint8), path.suffix.lower() in (".tif", ".tiff")
    # OpenCV cannot change the channels of a TIFF that has 32 or 64 bits in each.
    flags = cv2.IMREAD_UNCHANGED if tiff else cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH
    image = cv2.imdecode(data, flags) if data.size else None
    if image is None:
        raise ValueError(f"{path} is corrupt or not an image that OpenCV can read. Replace or convert the file.")
    return np.ascontiguousarray(image[..., 2::-1]) if tiff and image.ndim == 3 else image


def stack_images(
    images: Sequence[ArrayLike],
    sources: Sequence[object] = ("The visible image", "the thermal image"),
    pixel_aspects: Sequence[float] = (1, 1),
) -> np.ndarray:
    """Stack a visible image and perhaps a thermal one, which may be grey, deeper than 8 bits, or of another size.

    `sources` name the images in errors. `pixel_aspects` are the widths over the heights of their pixels.
    """
    layers: list[np.ndarray] = []
    for image in map(np.asarray, images):
        if image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,)) or not image.size:
            raise ValueError(
                f"An image must have the shape (height, width) or (height, width, 3), not {image.shape}. "
                "Check that it was read. With one camera, leave the thermal argument out."
            )
        if image.dtype != np.uint8:
            image = _stretch_contrast(image)
        if layers and image.shape[:2] != layers[0].shape[:2]:
            _validate_aspect_ratios([layers[0].shape[1::-1], image.shape[1::-1]], sources, pixel_aspects)
            image = cv2.resize(image, layers[0].shape[1::-1])
        layers.append(image if image.shape[2:] == (3,) else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB))
    return np.stack(layers)


def add_placeholder_thermal(frame: np.ndarray, compact: bool = False) -> np.ndarray:
    """Give one camera's frame a thermal view.

    The paper's network reads that view's tokens, so it gets the picture in grey. A compact one gets no tint.
    """
    if compact:
        return np.stack([frame[0], np.broadcast_to(np.uint8(NEUTRAL_THERMAL_VALUE), frame[0].shape)])
    grey = cv2.cvtColor(frame[0], cv2.COLOR_RGB2GRAY)
    return np.stack([frame[0], cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)])


def _stretch_contrast(image: np.ndarray) -> np.ndarray:
    """Map the 0.1 to 99.9 percentiles to 8 bits, since a radiometric sensor uses a small part of its range."""
    sample = image[::2, ::2]
    sample = sample[np.isfinite(sample)]
    low, high = np.percentile(sample, [0.1, 99.9]) if sample.size else (0, 1)
    return np.nan_to_num(((image - low) * (255 / (high - low or 1))).clip(0, 255)).round().astype(np.uint8)


def _validate_aspect_ratios(
    sizes: list[tuple[int, ...]], sources: Sequence[object], pixel_aspects: Sequence[float]
) -> None:
    narrow, wide = sorted(pixel * width / height for (width, height), pixel in zip(sizes, pixel_aspects, strict=True))
    if wide / narrow > MAX_ASPECT_RATIO or (narrow < 0.95 and wide > 1.05):
        first, second = (f"{width}×{height}" for width, height in sizes)
        raise ValueError(
            f"{sources[0]} is {first} but {sources[1]} is {second}, and such different aspect ratios cannot show the "
            "same view. Rotate or crop one to match the other. A video may be rotated by its metadata."
        )


class FrameSource:
    """A video file, a directory of images, a stream's URL, or a camera's index or device path.

    `length` is None for a stream or a camera, and a video's packet count otherwise.
    """

    def __init__(self, source: str | Path) -> None:
        self.name, self.path = str(source), Path(source)
        self.rate, self.pixel_aspect = DEFAULT_FRAME_RATE, 1.0
        self.length: int | None = None
        self.reader: Iterable[np.ndarray] | None = None
        # The readers are imported on demand, because a directory of images needs no PyAV.
        if self.path.is_dir():
            self.image_names = list_images(self.path)
            self.length = len(self.image_names)
        elif STREAM_URL.fullmatch(self.name) or (CAMERA_DEVICE.fullmatch(self.name) and not self.path.is_file()):
            from .data.live_readers import CameraReader, StreamReader

            self.reader = live = StreamReader(self.name) if "://" in self.name else CameraReader(self.name)
            self.name, self.rate = live.name, live.rate
        elif self.path.exists():
            from .data.video_reader import VideoReader

            self.reader = video = VideoReader(self.path)
            self.length, self.rate, self.pixel_aspect = video.length, video.rate, video.pixel_aspect
        else:
            raise FileNotFoundError(
                f"{source} does not exist. Give a video, a directory of images, a stream's URL or a camera's index."
            )

    def count_frames(self) -> int:
        """Return the exact frame count of a file or a directory. A video is decoded to count them."""
        return sum(1 for _ in self.reader) if self.reader else len(self.image_names)

    def __iter__(self) -> Iterator[np.ndarray]:
        first = None
        for index, image in enumerate(self.reader or (read_image(self.path / name) for name in self.image_names)):
            first = first or image.shape[:2]
            if image.shape[:2] != first:
                raise ValueError(f"Frame {index + 1} of {self.name} differs in size from the first. Resize it.")
            yield image


class Recording:
    """The footage of one camera, or a visible and a thermal footage of one scene, paired by index.

    A recording with a stream or a camera is live: it has no length, and ends when either source does.
    """

    def __init__(self, visible: str | Path, thermal: str | Path | None = None) -> None:
        self.visible, self.thermal = FrameSource(visible), None if thermal is None else FrameSource(thermal)
        self.cameras = [camera for camera in (self.visible, self.thermal) if camera]
        self.is_live = any(camera.length is None for camera in self.cameras)
        self.length = None if self.is_live else self.visible.length
        if not self.is_live and self.thermal and self.visible.length != self.thermal.length:
            self.length = self._validate_frame_counts()

    def _validate_frame_counts(self) -> int:
        visible_count, thermal_count = (camera.count_frames() for camera in self.cameras)
        if visible_count != thermal_count:
            raise ValueError(
                f"{self.visible.name} has {visible_count} frames but {self.cameras[1].name} has {thermal_count}. "
                "Trim them so that each visible frame has its thermal one."
            )
        return visible_count

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("A recording from a stream or a camera has no length.")
        return self.length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[np.ndarray]:
        names, aspects = [camera.name for camera in self.cameras], [camera.pixel_aspect for camera in self.cameras]
        for images in zip_longest(*self.cameras):
            if any(image is None for image in images):
                if not self.is_live:  # the packet counts were equal, but the frame counts are not
                    self._validate_frame_counts()
                return
            yield stack_images(images, names, aspects)
