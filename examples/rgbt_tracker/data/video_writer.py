"""Encode images as a video, which is written atomically."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.codec.codec import UnknownCodecError
from av.container import OutputContainer
from av.video.reformatter import VideoReformatter

from .files import translate_disk_errors, write_atomically


class VideoError(OSError):
    """The video could not be written. The source of its images is not at fault."""


class Encoding(NamedTuple):
    codec: str
    pixels: str
    longest_side: int
    options: dict[str, str]


ENCODINGS = {
    ".mp4": Encoding("libx264", "yuv420p", 16384, {"preset": "superfast", "crf": "22"}),
    ".avi": Encoding("mjpeg", "yuvj420p", 65500, {"qmin": "3", "qmax": "3"}),
}


def get_encoding(path: Path) -> Encoding:
    if path.suffix.lower() not in ENCODINGS:
        raise ValueError(f"Cannot write the video {path}. End its name with {' or '.join(ENCODINGS)}.")
    return ENCODINGS[path.suffix.lower()]


def write_video(path: Path, images: Iterable[np.ndarray], rate: Fraction) -> None:
    """Write RGB images of one size, at least one. An error from `images` itself passes through as it is."""
    encoding, reformatter, images = get_encoding(path), VideoReformatter(), iter(images)
    first = next(images)
    height, width = first.shape[:2]
    if max(height, width) > encoding.longest_side:
        limits = " and ".join(f"{each.longest_side} in {suffix}" for suffix, each in ENCODINGS.items())
        raise VideoError(
            f"Cannot write {path}: it would be {width}×{height} pixels, and a side can have at most {limits}. "
            "Choose a format that fits, or smaller frames."
        )
    with ExitStack() as stack:
        with _translate_video_errors(path):
            container = stack.enter_context(_open_container(stack.enter_context(write_atomically(path))))
            stream = container.add_stream(encoding.codec, rate.limit_denominator(1001), encoding.options)
        assert isinstance(stream, av.VideoStream)
        codec = stream.cctx
        codec.width, codec.height, codec.pix_fmt = width + width % 2, height + height % 2, encoding.pixels
        for image in chain([first], images):
            if height % 2 or width % 2:  # 4:2:0 chroma subsampling needs even sides
                image = np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            with _translate_video_errors(path):
                container.mux(stream.encode(reformatter.reformat(frame, format=encoding.pixels, threads=1)))
        with _translate_video_errors(path):
            container.mux(stream.encode(None))
            stack.close()


@contextmanager
def _open_container(path: Path) -> Iterator[OutputContainer]:
    container = av.open(f"file:{path}", "w", format=path.suffix.lower()[1:])
    try:
        yield container
    except BaseException:
        with suppress(av.FFmpegError):  # the first error is the cause
            container.close()
        raise
    container.close()


@contextmanager
def _translate_video_errors(path: Path) -> Iterator[None]:
    """Turn whatever FFmpeg or the file system raises into a `VideoError` with its cause."""
    try:
        with translate_disk_errors(path):
            yield
    except av.FFmpegError as error:
        raise VideoError(f"Cannot write {path}: {error.strerror}. Choose another path or format.") from None
    except UnknownCodecError as error:
        raise VideoError(f"Cannot write {path}: this PyAV lacks the encoder {error}. Choose another format.") from None
    except OSError as error:
        raise VideoError(str(error)) from None
