import json

import cv2
import numpy as np
import pytest

from examples.rgbt_tracker.__main__ import main
from examples.rgbt_tracker.annotations import list_sequence_directories, read_truth
from examples.rgbt_tracker.data.collage import render_scene
from examples.rgbt_tracker.data.photos import read_photo_dataset
from examples.rgbt_tracker.frames import Recording

LICENCES = [
    {"id": n, "url": f"http://creativecommons.org/licenses/{name}/2.0/"} for n, name in enumerate(("by", "by-nc"))
]
DIAMOND = [100, 60, 140, 100, 100, 140, 60, 100]


@pytest.fixture
def coco(tmp_path):
    """Forty black photographs with a white diamond each. Every fourth may not be used."""
    photo = cv2.fillPoly(np.zeros((200, 200, 3), np.uint8), [np.reshape(DIAMOND, (4, 2))], (255, 255, 255))
    images = [
        {"id": n, "file_name": f"{n}.png", "width": 200, "height": 200, "license": int(n % 4 == 3)} for n in range(40)
    ]
    for image in images:
        cv2.imwrite(tmp_path / image["file_name"], photo)
    objects = [
        {"image_id": n, "category_id": 1, "bbox": [60, 60, 80, 80], "segmentation": [DIAMOND]} for n in range(40)
    ]
    content = {
        "licenses": LICENCES,
        "images": images,
        "annotations": objects,
        "categories": [{"id": 1, "name": "kite"}],
    }
    (path := tmp_path / "outlines.json").write_text(json.dumps(content))
    return path


def test_the_splits_share_no_photograph_and_leave_out_restricted_ones(coco):
    train, test = (
        {int(p.path.stem) for p in read_photo_dataset(coco.parent, coco, split).photos} for split in ("train", "test")
    )
    assert test and not train & test and train | test == {n for n in range(40) if n % 4 != 3}


def test_the_box_is_tight_around_the_warped_object(coco):
    photo_dataset, shares = read_photo_dataset(coco.parent, coco, "train"), []
    for seed in range(40):
        for (visible, thermal), (x, y, w, h) in render_scene(
            photo_dataset, np.random.default_rng(seed), "TC", range(0, 32, 16)
        ):
            assert visible.shape == (*thermal.shape, 3) and min(w, h) > 0
            window = visible[y : y + h, x : x + w].mean(-1)
            shares.append((window > (visible.min() + window.max()) / 2).mean())
    assert 0.45 < np.median(shares) < 0.62  # a diamond fills half of its box, and more as it turns


def test_large_photographs_with_boxes_alone_in_strings_give_the_same_objects(coco):
    content = json.loads(coco.read_text())
    content["categories"][0]["name"], content["licenses"][1] = "dog", {"id": 1, "name": "CC BY-NC-SA 4.0", "url": ""}
    content["images"] = [image | {"width": 1280, "height": 1280} for image in content["images"][:8]]
    for image in content["images"]:
        cv2.imwrite(path := coco.parent / image["file_name"], cv2.resize(cv2.imread(path), (1280, 1280)))
    boxes = [384, 384, "512.0", "512.0"], [], [2000, 0, 90, 90]
    content["annotations"] = [{"image_id": n, "category_id": 1, "bbox": box} for n in (0, 1, 3) for box in boxes]
    coco.write_text(json.dumps(content), "utf-8-sig")
    photo_dataset = read_photo_dataset(coco.parent, coco, "train")
    assert [subject.box.tolist() for subject in photo_dataset.subjects] == [[192, 192, 256, 256]] * 2
    scenes = [next(render_scene(photo_dataset, np.random.default_rng(seed), "TC", range(1))) for seed in range(30)]
    assert np.median([visible[y + h // 2, x + w // 2].mean() for (visible, _), (x, y, w, h) in scenes]) > 150


def test_the_command_writes_the_same_sequences_for_one_seed(coco, tmp_path):
    for name in "ab":
        options = "--split=train", "--sequences=8", "--frames=3", f"--photos={tmp_path}", f"--outlines={coco}"
        main(["generate", f"--output={tmp_path / name}", *options])
    pairs = list(zip(*(list_sequence_directories("lasher", tmp_path / name, "train") for name in "ab"), strict=True))
    assert len(pairs) == 8
    for directories in pairs:
        np.testing.assert_array_equal(*(read_truth("lasher", directory) for directory in directories))
        np.testing.assert_array_equal(*(list(Recording(each / "visible", each / "infrared")) for each in directories))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("text", "not in COCO's format"),
        ("directory", "has no object"),
        ("alone", "together"),
        ("photo", "is corrupt"),
        ("size", "was annotated at"),
    ],
)
def test_bad_photographs_are_reported(coco, tmp_path, fault, message):
    options = {"photos": tmp_path / "elsewhere" if fault == "directory" else tmp_path, "outlines": coco}
    if fault == "text":
        coco.write_text("[1, 2]")
    if fault == "size":
        coco.write_text(coco.read_text().replace('"width": 200', '"width": 300'))
    if fault == "alone":
        del options["outlines"]
    for photo in tmp_path.glob("*.png") if fault == "photo" else ():
        photo.write_text("")
    given = [f"--{name}={value}" for name, value in options.items()]
    with pytest.raises(SystemExit, match=message):
        main(["generate", f"--output={tmp_path / 'out'}", "--split=train", "--sequences=1", "--frames=1", *given])
    assert not (tmp_path / "out" / "trainingset").exists()
