import numpy as np
import pytest

from examples.rgbt_tracker import annotations
from examples.rgbt_tracker.annotations import (
    list_sequence_directories,
    read_attributes,
    read_boxes,
    read_scored_truths,
    read_truth,
)

from .helpers import write

BOXES = [[10, 20, 30.5, 40], [-1, 2, 3, 4]]


@pytest.mark.parametrize(
    "text",
    [
        "10,20,30.5,40\n-1,2,3,4",
        "10\t20\t30.500\t40\r\n-1\t2\t3\t4\r\n\r\n\r\n",
        "  10   20 30.5 40 \r-1 2 3 4\r",
        "\ufeff10, 20, 30.5, 40,\n\n-1, 2, 3, 4,\n,,,\n",
        '"10";"20";"3.05e1";"40"\n-1;2;3;4\n',
        "10 20 40.5 20 40.5 60 10 60\n-1 2 2 2 2 6 -1 6\n",
        "10,20,30.5,40\n\n-1,2,2,2,2,6,-1,6\n",
    ],
)
def test_every_text_format_gives_the_same_boxes(tmp_path, text):
    boxes = read_boxes(write(tmp_path / "a.txt", text))
    assert boxes.dtype == np.float64
    assert boxes.tolist() == BOXES


@pytest.mark.parametrize(
    "line",
    ["1,2,3", "1,2,3,4,5", "x,y,w,h", "nan,2,3,4", "1,2,inf,4", "1,,3,4", "#1,2,3,4", "10,5 20,5 30,5 40,5"],
)
def test_a_bad_line_is_reported(tmp_path, line):
    with pytest.raises(ValueError, match=rf"a\.txt, line 3: '{line}'"):
        read_boxes(write(tmp_path / "a.txt", f"1,2,3,4\n\n{line}\n1,2,3,4\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "holds no boxes"), ("\r\n \n", "holds no boxes"), ("1,2,3,4".encode("utf-16"), "line 1.*UTF-8")],
)
def test_a_file_without_boxes_is_reported(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"a\.txt.*{message}"):
        read_boxes(write(tmp_path / "a.txt", content))


def test_an_oversized_file_is_rejected(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(annotations.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 32 MiB"):
        read_boxes(tmp_path / "a.txt")


def test_rounding_is_to_even_and_precedes_the_conversion(tmp_path):
    path = write(tmp_path / "a.txt", "0.5 1.4 3.5 1.4 3.5 4.6 0.5 4.6")
    assert read_boxes(path, rounded=True).tolist() == [[0, 1, 4, 4]]
    assert read_boxes(path, rounded=True, inclusive=True).tolist() == [[0, 1, 5, 5]]


def test_only_sizes_derived_from_corners_can_be_inclusive(tmp_path):
    path = write(tmp_path / "a.txt", "1 2 5 9")
    assert read_boxes(path, inclusive=True).tolist() == [[1, 2, 5, 9]]
    assert read_boxes(path, corners=True).tolist() == [[1, 2, 4, 7]]
    assert read_boxes(path, corners=True, inclusive=True).tolist() == [[1, 2, 5, 8]]


@pytest.mark.parametrize(
    ("dataset", "split", "listing", "container"),
    [
        ("lasher", "test", "testingsetList.txt", "testingset"),
        ("lasher", "train", "trainingsetList.txt", "trainingset"),
        ("rgbt234", "test", "list.txt", ""),
        ("rgbt234", "test", "list.txt", "rgbt234_gt"),
        ("rgbt210", "test", "list_210.txt", ""),
        ("gtot", "test", "gtot.txt", ""),
        ("gtot", "test", "SequencesName.txt", "groundtruth"),
    ],
)
def test_sequences_come_from_the_list_or_else_the_directories(tmp_path, dataset, split, listing, container):
    directory = tmp_path / container
    for name in ("a", "b", "c"):
        write(directory / name / "init.txt")
    write(directory / "notes" / "readme.txt")
    assert list_sequence_directories(dataset, tmp_path, split) == [directory / name for name in ("a", "b", "c")]
    write(tmp_path / listing, "\ufeffc \r\nabsent\r\na\r\n\r\n")
    for root in (tmp_path, directory):
        assert list_sequence_directories(dataset, root, split) == [directory / name for name in ("c", "absent", "a")]
    assert read_truth(dataset, directory / "a").tolist() == [[1, 2, 3, 4]]


def test_lasher_truth_may_be_a_file_per_sequence(tmp_path):
    write(tmp_path / "lasher_gt" / "v1.2.txt")
    write(tmp_path / "lashertest.txt", "v1.2")
    (directory,) = list_sequence_directories("lasher", tmp_path)
    assert read_truth("lasher", directory).tolist() == [[1, 2, 3, 4]]


def test_a_sequence_without_annotations_is_named_not_dropped(tmp_path):
    (tmp_path / "a" / "visible").mkdir(parents=True)
    (directory,) = list_sequence_directories("lasher", tmp_path)
    with pytest.raises(FileNotFoundError, match=r"a.init\.txt is missing"):
        read_truth("lasher", directory)


def test_wrong_dataset_split_root_or_list(tmp_path):
    with pytest.raises(ValueError, match="choose from lasher"):
        list_sequence_directories("vot", tmp_path)
    with pytest.raises(ValueError, match="no 'train' split"):
        list_sequence_directories("gtot", tmp_path, "train")
    with pytest.raises(FileNotFoundError, match="not a directory"):
        list_sequence_directories("gtot", tmp_path / "absent")
    with pytest.raises(ValueError, match=r"no GTOT test sequences.*groundTruth_v\.txt"):
        list_sequence_directories("gtot", tmp_path)
    for content, message in [("a\nb\na", "'a' twice"), ("a\nb".encode("utf-16"), "UTF-8")]:
        write(tmp_path / "gtot.txt", content)
        with pytest.raises(ValueError, match=message):
            list_sequence_directories("gtot", tmp_path)


def test_both_truths_must_be_equally_long(tmp_path):
    write(tmp_path / "visible.txt", "1,2,3,4\n" * 2)
    write(tmp_path / "infrared.txt")
    with pytest.raises(ValueError, match=r"visible\.txt has 2 boxes but .*infrared\.txt has 1"):
        read_scored_truths("rgbt234", tmp_path)


def test_attribute_flags_follow_their_own_list(tmp_path):
    assert read_attributes("rgbt210", tmp_path, ["a"]) == {}
    write(tmp_path / "attr_txt" / "SequencesName.txt", "c\r\nb\r\na\r\n")
    for name in annotations.DATASETS["rgbt210"].attributes:
        write(tmp_path / "attr_txt" / f"{name}.txt", "1\r\n1\r\n0\r\n" if name == "FM" else "0\n0\n0")
    flags = read_attributes("rgbt210", tmp_path, ["a", "c"])
    assert {name: chosen.tolist() for name, chosen in flags.items() if chosen.any()} == {"FM": [False, True]}
    with pytest.raises(ValueError, match="does not list 'd'"):
        read_attributes("rgbt210", tmp_path, ["d"])
    for content in ("1\n0\n", "1\n0\n2\n"):
        write(tmp_path / "attr_txt" / "TC.txt", content)
        with pytest.raises(ValueError, match=r"TC\.txt must hold 3 flags"):
            read_attributes("rgbt210", tmp_path, ["a"])
    with pytest.raises(ValueError, match="GTOT has no attribute files"):
        read_attributes("gtot", tmp_path, ["a"], tmp_path)


@pytest.mark.parametrize("container", ["", "test_ST", "test_LT", "test_LT_00{}", "test_ST/test_ST_00{}"])
def test_vtuav_is_found_however_its_archives_were_unpacked(tmp_path, container):
    directories = [write(tmp_path / container.format(n) / f"car_{n}" / "rgb.txt").parent for n in (1, 2)]
    write(tmp_path / "train_ST_001" / "car_3" / "rgb.txt")
    write(tmp_path / "test_ST_001.zip")
    assert list_sequence_directories("vtuav", tmp_path) == directories


def test_vtuavs_two_test_sets_are_not_mixed_and_no_name_is_used_twice(tmp_path):
    short, _ = (write(tmp_path / f"test_{term}_001" / f"car_{term}" / "rgb.txt").parent for term in ("ST", "LT"))
    assert list_sequence_directories("vtuav", tmp_path) == [short]
    write(tmp_path / "test_ST_002" / "car_ST" / "rgb.txt")
    with pytest.raises(ValueError, match="share one result file"):
        list_sequence_directories("vtuav", tmp_path)
