from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest
from sklearn.datasets import load_sample_image

BOX = np.array([100.0, 70, 30, 50])


def write(path, text="1,2,3,4\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def track_sequence(tracker, frames, box=BOX):
    target = tracker.start(*frames[0], box)
    return np.array([box, *(tracker.update(target, *frame) for frame in frames[1:])])


def write_video(path, images):
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"FFV1"), 12, images[0].shape[1::-1])  # lossless
    for image in images:
        writer.write(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    writer.release()
    return path


def encode(path, images, layout="rgb24", stored="bgr0", codec="ffv1", rotation=0, hflip=False, pixel_aspect=None):
    """Write arrays in PyAV's `layout` as a video, lossless by default."""
    av = pytest.importorskip("av")
    with av.open(f"file:{path}", "w") as container:
        frames = [av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format=layout) for image in images]
        stream = container.add_stream(codec, 12)
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = frames[0].width, frames[0].height, stored
        if rotation or hflip:
            stream.set_display_rotation(rotation, hflip=hflip)
        if pixel_aspect:
            stream.cctx.sample_aspect_ratio = pixel_aspect
        for frame in (*frames, None):
            container.mux(stream.encode(frame))
    return path


def simulate_full_disk(path):
    """Make writing to `path` fail as on a full disk."""
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to("/dev/full")


@contextmanager
def limit_file_size(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def render_flower_sequence(size, first, last, count=24):
    """Two photographs that training never saw. The flower turns, and goes from one xywh box to another."""
    temple, flower = cv2.resize(load_sample_image("china.jpg"), size), load_sample_image("flower.jpg")[85:385, 160:460]
    boxes, frames = np.linspace(first, last, count).astype(int), []
    for index, (x, y, w, h) in enumerate(boxes):
        turned = cv2.warpAffine(flower, cv2.getRotationMatrix2D((150, 150), 3 * index, 1), (300, 300))
        inside = cv2.ellipse(np.zeros((h, w), np.uint8), ((w / 2, h / 2), (int(w), int(h)), 0), 1, -1) > 0
        visible, thermal = temple.copy(), temple // 3
        visible[y : y + h, x : x + w][inside] = cv2.resize(turned, (w, h), interpolation=cv2.INTER_AREA)[inside]
        thermal[y : y + h, x : x + w][inside] = 200
        frames.append(np.stack([visible, cv2.cvtColor(thermal[..., 1], cv2.COLOR_GRAY2RGB)]))
    return frames, boxes.astype(float)
