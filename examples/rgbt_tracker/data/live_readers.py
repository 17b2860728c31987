"""Read images from sources that have no known length and can be read only once: network streams and cameras."""

import errno
import logging
from collections.abc import Iterator
from fractions import Fraction
from urllib.parse import urlsplit

import av
import cv2
import numpy as np

from ..config import DEFAULT_FRAME_RATE
from .video_reader import convert_frames, decode_frames, get_frame_rate, select_stream

log = logging.getLogger(__name__)

STREAM_TIMEOUT_SECONDS = 10.0


class StreamReader:
    """The images of a stream that FFmpeg can open by its URL."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"  # without credentials
        try:
            self.container = av.open(url, timeout=STREAM_TIMEOUT_SECONDS)
            self.rate = get_frame_rate(self.container)
        except av.FFmpegError as error:
            raise OSError(
                f"Cannot open the stream {self.name} ({error.strerror}). Check the URL, and that it serves video."
            ) from None

    def __iter__(self) -> Iterator[np.ndarray]:
        with self.container:
            yield from convert_frames(self._decode_frames())

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        previous = None
        try:
            for frame in decode_frames(self.container):
                # The previous frame replaces a damaged one, which keeps two streams in step.
                if previous := frame or previous:
                    yield previous
        except av.FFmpegError as error:
            if error.errno != errno.EIO:
                raise OSError(f"The stream {self.name} failed ({error.strerror}). Check its server.") from None
            # FFmpeg reports EIO when the server closes a response that declared no length.
            log.warning("The server closed the stream %s.", self.name)
            for previous in select_stream(self.container).decode(None):  # the frames still in the decoder
                yield previous
        if previous is None:
            raise OSError(f"The stream {self.name} ended before its first frame. Check that it serves video.")


class CameraReader:
    """The images of a local camera, given its index or its device path."""

    def __init__(self, device: str) -> None:
        self.name = f"camera {device}"
        self.capture = cv2.VideoCapture(int(device) if device.isdecimal() else device)
        if not self.capture.isOpened():
            raise OSError(f"Cannot open {self.name}. Check that it is connected, and that no other program uses it.")
        rate = self.capture.get(cv2.CAP_PROP_FPS)
        self.rate = Fraction(rate).limit_denominator(1001) if rate > 0 else DEFAULT_FRAME_RATE

    def __iter__(self) -> Iterator[np.ndarray]:
        try:
            while (image := self.capture.read()[1]) is not None:
                yield cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
            raise OSError(f"Cannot read a frame from {self.name}. Check that it is still connected.")
        finally:
            self.capture.release()
