import csv
import json

import numpy as np
import pytest

from examples.rgbt_tracker.__main__ import main

from ..helpers import BOX

SECOND_BOX = np.array([20.0, 30, 40, 25])


@pytest.fixture
def track_two_boxes(merged_file, sequence, tmp_path):
    def run(name):
        sources = f"--visible={sequence / 'visible'}", f"--thermal={sequence / 'infrared'}"
        boxes = "--box=100,70,30,50", "--box=20,30,40,25"
        main(
            [
                "track",
                f"--checkpoint={merged_file}",
                "--precision=float32",
                *sources,
                *boxes,
                f"--output={tmp_path / name}",
            ]
        )
        return (tmp_path / name).read_text()

    return run


def test_repeated_box_option_tracks_each_target_as_if_alone(track_two_boxes, track):
    rows = np.loadtxt(track_two_boxes("both.txt").splitlines(), delimiter=",")
    np.testing.assert_allclose(rows, np.hstack([track(), track(box="20,30,40,25")]), atol=2e-3)


def test_csv_and_json_have_the_trackers_boxes_and_confidences(track_two_boxes, tracker, frames):
    records = json.loads(track_two_boxes("boxes.json"))
    rows = csv.DictReader(track_two_boxes("boxes.CSV").splitlines())
    assert [{name: json.loads(value) for name, value in row.items()} for row in rows] == records
    assert [(record["frame"], record["target"]) for record in records] == list(np.ndindex(6, 2))
    for target_index, box in enumerate((BOX, SECOND_BOX)):
        target = tracker.start(*frames[0], box)
        expected = [*tracker.update(target, *frames[1]), target.confidence]
        record = records[2 + target_index]
        assert [record[name] for name in (*"xywh", "confidence")] == pytest.approx(expected, abs=2e-3)
        assert record["lost"] is target.is_lost


def test_unknown_suffix_gives_plain_text_and_a_warning(track, tmp_path, caplog):
    assert track(output=tmp_path / "boxes.xml").shape == (6, 4)
    assert "will be plain text" in caplog.text
