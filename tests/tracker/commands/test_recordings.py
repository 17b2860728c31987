import json
import os
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest

from examples.rgbt_tracker.__main__ import main
from examples.rgbt_tracker.annotations import read_boxes
from examples.rgbt_tracker.commands.recordings import track_dataset
from examples.rgbt_tracker.data.synthetic import generate
from examples.rgbt_tracker.frames import FrameSource, Recording
from examples.rgbt_tracker.tracker import Tracker

from ..helpers import simulate_full_disk, track_sequence, write_video


def test_videos_and_oddly_named_directories_give_the_same_boxes(track, tracker, frames, tmp_path):
    expected = track_sequence(tracker, frames)
    videos = [write_video(tmp_path / f"{m}.mkv", [frame[m] for frame in frames]) for m in range(2)]
    np.testing.assert_allclose(
        track(visible=videos[0], thermal=videos[1], video=tmp_path / "o.mp4"), expected, atol=1e-3
    )
    annotated = FrameSource(tmp_path / "o.mp4")
    assert (annotated.length, annotated.rate, next(iter(annotated)).shape) == (6, 12, (192, 512, 3))

    (directory := tmp_path / "unpadded").mkdir()
    (directory / "Thumbs.db").touch()
    for number, frame in enumerate(frames, 8):
        cv2.imwrite(directory / f"i{number}.PNG", frame[1, ..., 0])
    np.testing.assert_allclose(track(visible=videos[0], thermal=directory), expected, atol=1e-3)


def test_a_visible_only_tracker_ignores_thermal_frames(track, visible_file, sequence):
    np.testing.assert_array_equal(
        track(checkpoint=visible_file), track(checkpoint=visible_file, thermal=sequence / "visible")
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"box": "300,70,30,50"}, "outside the 256×192 frame"),
        ({"box": "100,70,0,50"}, "empty"),
        ({"box": "nan,70,30,50"}, "finite"),
        ({"visible": "absent.mp4"}, "does not exist"),
        ({"visible": __file__}, "not a video"),
        ({"thermal": Path(__file__).parent}, "no images"),
        ({"checkpoint": __file__}, "not a whole safetensors file"),
        ({"video": "boxes.gif"}, ".mp4 or .avi"),
        ({"dataset": "gtot"}, "either"),
        ({"update-threshold": 84}, "from 0 to 1"),
    ],
)
def test_bad_input_gets_one_line_and_keeps_earlier_results(track, tmp_path, changes, message):
    (tmp_path / "boxes.txt").write_text("earlier")
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        track(**changes)
    assert (tmp_path / "boxes.txt").read_text() == "earlier"


def test_broken_footage_is_named_and_the_boxes_so_far_are_kept(track, sequence, merged_file, tmp_path):
    with pytest.raises(SystemExit, match="overwrite"):
        track(output=merged_file)
    (sequence / "infrared" / "00004.jpg").write_bytes(b"")
    with pytest.raises(SystemExit, match=r"00004\.jpg is corrupt"):
        track()
    assert len(read_boxes(tmp_path / "boxes.txt.partial")) == 4 and not (tmp_path / "boxes.txt").exists()
    (sequence / "infrared" / "00004.jpg").unlink()
    with pytest.raises(SystemExit, match=r"has 6 frames but .* has 5"):
        track()


def test_an_output_that_cannot_be_written_is_rejected_before_tracking(track, tmp_path, monkeypatch):
    monkeypatch.delattr(Tracker, "start_frame")
    (tmp_path / "results").touch()
    with pytest.raises(SystemExit, match="results is not a writable directory"):
        track(output=tmp_path / "results" / "new" / "boxes.txt")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SystemExit, match="not a regular file"):
        track(output=tmp_path / "pipe")


def test_batched_sequences_of_unequal_length_match_single_ones(tracker, root, tmp_path):
    directories = sorted((root / "testingset").iterdir())
    for directory, length in zip(directories, (3, 6, 1, 5), strict=True):
        for image in directory.glob(f"*/0000[{length}-9].jpg"):
            image.unlink()
    track_dataset(tracker, "lasher", root, tmp_path / "results", batch_size=2)
    for directory in directories:
        frames = list(Recording(directory / "visible", directory / "infrared"))
        alone = track_sequence(tracker, frames, read_boxes(directory / "init.txt")[0])
        np.testing.assert_allclose(read_boxes(tmp_path / "results" / f"{directory.name}.txt"), alone, atol=2e-3)


def test_failed_sequence_does_not_affect_other_results(merged_file, root, sequence, tmp_path, capsys):
    results, image = tmp_path / "results", sequence / "visible" / "00003.jpg"
    dataset = ["--dataset=lasher", f"--root={root}"]
    command = ["track", f"--checkpoint={merged_file}", *dataset, f"--output={results}", "--batch-size=3"]
    intact = image.read_bytes()
    image.write_bytes(intact[:900])
    with pytest.raises(SystemExit, match=r"1 of 4 sequences failed.*00003\.jpg"):
        main(command)
    kept = {path: path.stat().st_mtime_ns for path in results.iterdir()}
    assert len(kept) == 3

    image.write_bytes(intact)
    main(command)
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    capsys.readouterr()
    main(["evaluate", *dataset, f"--results={results}", "--json"])
    assert json.loads(capsys.readouterr().out)["frames"] == 24


def test_unequal_counts_of_frames_and_boxes_are_reported(tracker, root, tmp_path, caplog):
    gapped, short, unlabelled, full = sorted((root / "testingset").iterdir())
    for image in gapped.glob("*/00002.jpg"):
        image.unlink()
    for directory, lines in ((short, 5), (unlabelled, 1)):
        np.savetxt(directory / "init.txt", read_boxes(directory / "init.txt")[:lines])
    track_dataset(tracker, "lasher", root, tmp_path / "results")
    assert [record.args for record in caplog.records] == [(gapped, 5, 6), (short, 6, 5)]
    lengths = {path.stem: len(read_boxes(path)) for path in (tmp_path / "results").iterdir()}
    assert lengths == {gapped.name: 5, short.name: 6, unlabelled.name: 6, full.name: 6}


def test_int8_tracks_nearly_as_float32_does(track):
    assert 0 < np.abs(track("--int8") - track()).max() < 0.1


def test_one_camera_gives_boxes_and_a_video_of_one_view(track, tracker, sequence, tmp_path):
    boxes = track(thermal=None, video=tmp_path / "o.mp4")
    np.testing.assert_allclose(boxes, track_sequence(tracker, list(Recording(sequence / "visible"))), atol=1e-3)
    assert [image.shape for image in FrameSource(tmp_path / "o.mp4")] == [(192, 256, 3)] * 6


@pytest.mark.parametrize("name", ["o.mp4", "o.avi"])
def test_full_disk_fails_the_video_and_keeps_the_boxes(track, tmp_path, name):
    expected = track(output=tmp_path / "expected.txt")
    simulate_full_disk(tmp_path / f".partial-{name}")
    with pytest.raises(SystemExit, match=rf"^error: Cannot write .*{name}: No space left.*boxes are in .*boxes\.txt"):
        track(video=tmp_path / name)
    np.testing.assert_array_equal(read_boxes(tmp_path / "boxes.txt"), expected)
    assert not list(tmp_path.glob(f"*{name}"))


def test_frames_too_wide_for_the_video_are_all_tracked(track, tmp_path):
    (directory := tmp_path / "wide").mkdir()
    for number in range(3):
        cv2.imwrite(directory / f"{number}.png", np.zeros((128, 8200), np.uint8))
    with pytest.raises(SystemExit, match="16400×128 pixels"):
        track(visible=directory, thermal=directory, video=tmp_path / "o.mp4")
    assert len(read_boxes(tmp_path / "boxes.txt")) == 3


def test_corrupt_frame_is_not_reported_as_a_video_error(track, sequence, tmp_path):
    (sequence / "infrared" / "00004.jpg").write_bytes(b"")
    with pytest.raises(SystemExit, match=r"00004\.jpg is corrupt"):
        track(video=tmp_path / "o.mp4")
    assert len(read_boxes(tmp_path / "boxes.txt.partial")) == 4 and not list(tmp_path.glob("*o.mp4"))


def test_unwritable_boxes_go_to_stdout(track, tmp_path, capsys):
    for name in ("boxes.txt", "boxes.txt.partial"):
        simulate_full_disk(tmp_path / f".partial-{name}")
    with pytest.raises(SystemExit, match=r"boxes\.txt: No space left"):
        track()
    printed = np.loadtxt(capsys.readouterr().out.splitlines(), delimiter=",")
    np.testing.assert_array_equal(printed, track())


def test_a_full_disk_stops_a_dataset_at_once(tracker, root, tmp_path):
    simulate_full_disk(tmp_path / "results" / ".partial-test00001_TC.txt")
    with pytest.raises(OSError, match=r"test00001_TC\.txt: No space left"):
        track_dataset(tracker, "lasher", root, tmp_path / "results")
    assert [path.name for path in (tmp_path / "results").iterdir()] == ["test00000_LI.txt"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_keeps_the_boxes_so_far(track, tmp_path, monkeypatch, name):
    number, expected, update, calls = getattr(signal, name), track(output=tmp_path / "all"), Tracker.update_frames, []

    def interrupt_call(*arguments):
        calls.append(None)
        if len(calls) == 3:
            assert signal.getsignal(number) != signal.SIG_DFL  # which would end the test run
            signal.raise_signal(number)
        return update(*arguments)

    monkeypatch.setattr(Tracker, "update_frames", interrupt_call)
    usual = signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    inherited = signal.signal(number, usual)
    try:
        with pytest.raises(SystemExit) as stop:
            track(video=tmp_path / "o.mp4")
    finally:
        left = signal.signal(number, inherited)
    assert stop.value.code == 128 + number and left == usual
    np.testing.assert_array_equal(read_boxes(tmp_path / "boxes.txt.partial"), expected[:3])
    assert not list(tmp_path.glob("*o.mp4"))


def test_vtuav_is_tracked_in_every_frame_and_scored_in_every_tenth(merged_file, tmp_path, capsys, caplog):
    generate(tmp_path / "made", "test", sequences=1, frames=23)
    (made,) = (tmp_path / "made" / "testingset").iterdir()
    (directory := tmp_path / "VTUAV" / "test_ST_001" / "car_001").mkdir(parents=True)
    truth = read_boxes(made / "init.txt")
    for old, new in (("visible", "rgb"), ("infrared", "ir")):
        (made / old).rename(directory / new)
        np.savetxt(directory / f"{new}.txt", truth[::10] + (new == "ir"), fmt="%d")
    dataset, results = ["--dataset=VTUAV", f"--root={tmp_path / 'VTUAV'}"], tmp_path / "results"
    main(["track", f"--checkpoint={merged_file}", *dataset, f"--output={results}"])
    boxes = read_boxes(results / "car_001.txt")
    assert len(boxes) == 23 and (boxes[0] == truth[0]).all() and not caplog.records
    capsys.readouterr()
    main(["evaluate", *dataset, f"--results={results}", "--json"])
    assert json.loads(capsys.readouterr().out)["frames"] == 3


@pytest.mark.parametrize("dataset", ["lasher", "rgbt234"])
def test_sequence_without_init_file_starts_from_its_first_visible_annotation(tracker, root, tmp_path, dataset):
    for path in root.glob("testingset/*/init.txt"):
        path.rename(path.with_name("visible.txt"))
    track_dataset(tracker, dataset, root / "testingset", tmp_path / "results")
    for directory in (root / "testingset").iterdir():
        boxes = read_boxes(tmp_path / "results" / f"{directory.name}.txt")
        assert len(boxes) == 6 and (boxes[0] == read_boxes(directory / "visible.txt")[0]).all()
