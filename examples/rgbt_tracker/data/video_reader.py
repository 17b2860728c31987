"""Decode a video file as a player shows it, without losing the depth of radiometric footage."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from ..config import DEFAULT_FRAME_RATE


class VideoReader:
    """The images of a video: RGB or grey, rotated and mirrored by its display matrix."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with self._open() as container:
                first = next(decode_frames(container), None)
                if first is None:
                    raise ValueError(f"{path} is not a video, or its first frame is damaged. Replace the file.")
                self.rate = get_frame_rate(container)
                is_transposed = _get_orientation(first)[0]
                self.pixel_aspect = float(select_stream(container).sample_aspect_ratio or 1) ** (
                    -1 if is_transposed else 1
                )
            with self._open() as container:
                self.length = _count_packets(container)  # equals the frame count in nearly every file
        except av.FFmpegError as error:
            raise ValueError(
                f"{path} is not a video that FFmpeg can read ({error.strerror}). Convert it, or give its frames."
            ) from None

    def __iter__(self) -> Iterator[np.ndarray]:
        return convert_frames(self._decode_frames())

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        frame_count = 0
        with self._open() as container, suppress(av.FFmpegError):
            for frame in decode_frames(container):
                if frame is None:
                    break
                frame_count += 1
                yield frame
            else:
                return
        raise ValueError(f"Frame {frame_count + 1} of {self.path} cannot be decoded. Replace the file.")

    def _open(self) -> InputContainer:
        # Without the prefix, FFmpeg takes what precedes a colon in the name for a protocol.
        return av.open(f"file:{self.path}")


def select_stream(container: InputContainer) -> av.VideoStream:
    stream = container.streams.best("video")
    # FFmpeg's tty demuxer would render a text file as video.
    if not isinstance(stream, av.VideoStream) or container.format.name == "tty":
        raise av.InvalidDataError(0, "no video stream")
    return stream


def get_frame_rate(container: InputContainer) -> Fraction:
    stream = select_stream(container)
    rate = stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE
    return Fraction(rate.numerator, rate.denominator)


def _count_packets(container: InputContainer) -> int:
    packet_count = 0
    with suppress(av.FFmpegError):  # decoding reports the damage, with its frame number
        for packet in container.demux(select_stream(container)):
            if packet.size and not packet.is_discard:
                packet_count += 1
    return packet_count


def convert_frames(frames: Iterable[av.VideoFrame]) -> Iterator[np.ndarray]:
    """Yield each frame's pixels, rotated and mirrored by the first frame's display matrix."""
    reformatter, orientation = VideoReformatter(), None
    for frame in frames:
        is_transposed, steps = orientation = orientation or _get_orientation(frame)
        image = _convert_to_array(frame, reformatter)
        image = image.swapaxes(0, 1) if is_transposed else image
        yield np.ascontiguousarray(image[:: steps[0], :: steps[1]])


def decode_frames(container: InputContainer) -> Iterator[av.VideoFrame | None]:
    """Every frame, with None for a damaged one, since skipping it would put the two cameras out of step."""
    stream, started = select_stream(container), False
    for packet in container.demux(stream):
        try:
            for frame in stream.decode(packet):
                started = True
                yield frame
        except av.InvalidDataError:
            if started or packet.is_keyframe:  # a capture may begin before its first key frame
                yield None


def _get_orientation(frame: av.VideoFrame) -> tuple[bool, tuple[int, int]]:
    """Whether the display matrix swaps rows and columns, and then the direction of each."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return transposed, (-1 if down < 0 else 1, -1 if across < 0 else 1)


def _convert_to_array(frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
    def convert_to(layout: str) -> np.ndarray:
        return reformatter.reformat(frame, format=layout, threads=1).to_ndarray()

    components = frame.format.components
    if components[0].bits <= 8:
        return convert_to("rgb24")
    if len(components) == 1:
        return frame.to_ndarray()
    if frame.format.is_rgb:
        return convert_to("rgb48le" if components[0].bits <= 16 else "gbrpf32le")
    # Many codecs can hold a sensor's counts only as the luma of a colourless picture. Colour is made for display.
    luma, *chroma = np.moveaxis(convert_to("yuv444p16le"), -1, 0)
    return convert_to("rgb24") if any(map(np.ptp, chroma)) else luma
