"""Streams come from an HTTP server on loopback. A video file that OpenCV opens replaces the camera."""

import signal
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest

from examples.rgbt_tracker.annotations import read_boxes
from examples.rgbt_tracker.data import live_readers
from examples.rgbt_tracker.frames import Recording
from examples.rgbt_tracker.tracker import Tracker

from ..helpers import write_video


@pytest.fixture
def videos(frames, tmp_path):
    return [write_video(tmp_path / f"{camera}.mkv", [frame[camera] for frame in frames]) for camera in range(2)]


@pytest.fixture
def server_url(videos, frames):
    """Serves /0 and /1 as videos, /endless as Motion JPEG, and /stalled as Motion JPEG that stops without closing."""
    shutdown_event = threading.Event()
    jpeg = cv2.imencode(".jpg", frames[0][0])[1].tobytes()
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in ("/0", "/1", "/endless", "/stalled"):
                return self.send_error(404)
            self.send_response(200)
            if self.path in ("/0", "/1"):
                self.end_headers()
                return self.wfile.write(videos[int(self.path[1])].read_bytes())
            self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(part * 150)
                while self.path == "/endless" and not shutdown_event.is_set():
                    self.wfile.write(part)
            shutdown_event.wait()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        shutdown_event.set()
        server.shutdown()


def test_streams_give_the_boxes_of_their_files(track, server_url):
    np.testing.assert_array_equal(track(visible=f"{server_url}/0", thermal=f"{server_url}/1"), track())


def test_max_frames_ends_an_endless_stream(track, server_url):
    assert len(track("--max-frames=3", visible=f"{server_url}/endless", thermal=None)) == 3


def test_sigint_ends_a_stream_with_complete_outputs(track, server_url, tmp_path, monkeypatch):
    update_frames = Tracker.update_frames

    def interrupt_and_update(*arguments):
        signal.raise_signal(signal.SIGINT)
        return update_frames(*arguments)

    monkeypatch.setattr(Tracker, "update_frames", interrupt_and_update)
    boxes = track(visible=f"{server_url}/endless", thermal=None, video=tmp_path / "boxes.mp4")
    assert len(boxes) == len(Recording(tmp_path / "boxes.mp4")) == 2


def test_stalled_stream_raises_after_the_timeout(server_url, monkeypatch):
    monkeypatch.setattr(live_readers, "STREAM_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(OSError, match=r"stream http://127\.0\.0\.1:\d+/stalled"):
        for _ in Recording(f"{server_url}/stalled"):
            pass


def test_stream_error_omits_the_password(track, server_url):
    with pytest.raises(SystemExit, match=f"Cannot open the stream {server_url}/missing .*404"):
        track(visible=server_url.replace("//", "//user:secret@") + "/missing")


def test_camera_index_is_tracked_until_it_disconnects(track, videos, tmp_path, monkeypatch):
    video_capture = cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: video_capture(videos[index] if index < 2 else tmp_path))
    with pytest.raises(SystemExit, match="Cannot read a frame from camera 0"):
        track(visible=0, thermal=1)
    np.testing.assert_array_equal(read_boxes(tmp_path / "boxes.txt.partial"), track())
    with pytest.raises(SystemExit, match="Cannot open camera 7"):
        track(visible=7)
