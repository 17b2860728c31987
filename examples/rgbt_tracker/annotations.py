"""Where the benchmarks keep their sequences, boxes and attributes, and how those text files are read."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

DISTRACTOR_FILE = "distractors.txt"  # optional in a training sequence: frame index, x, y, w, h of other objects
MAX_FILE_BYTES = 32 * 2**20
_SEPARATORS = str.maketrans(',;"', "   ")


@dataclass(frozen=True)
class Dataset:
    """The layout of one benchmark."""

    title: str
    # Per split: the subdirectories of the root that may hold the sequences, and the files that may list them.
    containers: dict[str, tuple[str, ...]]
    lists: dict[str, tuple[str, ...]]
    frame_directories: tuple[str, str] = ("visible", "infrared")
    parts: tuple[str, ...] = ()  # patterns of directories that partition the sequences; the first match is used
    starting_file: str = "init.txt"
    stride: int = 1  # frames from one true box to the next, starting at the first
    scored_files: tuple[str, ...] = ("init.txt",)
    scored_as_corners: bool = False
    attribute_directory: str | None = None
    attributes: tuple[str, ...] = ()


_RGBT_ATTRIBUTES = ("BC", "CM", "DEF", "FM", "HO", "LI", "LR", "MB", "NO", "PO", "SC", "TC")
_LASHER_ATTRIBUTES = (
    *("NO", "PO", "TO", "HO", "MB", "LI", "HI", "AIV", "LR", "DEF"),
    *("BC", "SA", "CM", "TC", "FL", "OV", "FM", "SV", "ARC"),
)

DATASETS = {
    "lasher": Dataset(
        "LasHeR",
        containers={"test": ("testingset", "lasher_gt"), "train": ("trainingset", "lasher_gt")},
        lists={"test": ("testingsetList.txt", "lashertest.txt"), "train": ("trainingsetList.txt",)},
        attribute_directory="AttriSeqsTxt",
        attributes=_LASHER_ATTRIBUTES,
    ),
    "rgbt234": Dataset(
        "RGBT234",
        containers={"test": ("rgbt234_gt",)},
        lists={"test": ("list.txt",)},
        scored_files=("visible.txt", "infrared.txt"),
        attribute_directory="attr_txt",
        attributes=_RGBT_ATTRIBUTES,
    ),
    "rgbt210": Dataset(
        "RGBT210",
        containers={"test": ("groundtruth",)},
        lists={"test": ("list_210.txt", "SequencesName.txt")},
        attribute_directory="attr_txt",
        attributes=_RGBT_ATTRIBUTES,
    ),
    "gtot": Dataset(
        "GTOT",
        containers={"test": ("groundtruth",)},
        lists={"test": ("gtot.txt", "SequencesName.txt")},
        frame_directories=("v", "i"),
        scored_files=("groundTruth_v.txt", "groundTruth_i.txt"),
        scored_as_corners=True,
    ),
    "vtuav": Dataset(
        "VTUAV",
        containers={"test": ("test_ST", "test_LT")},
        lists={"test": ()},
        frame_directories=("rgb", "ir"),
        parts=("test_ST_*", "test_LT_*"),
        starting_file="rgb.txt",
        stride=10,
        scored_files=("rgb.txt", "ir.txt"),
    ),
}


def get_layout(dataset: str) -> Dataset:
    if dataset not in DATASETS:
        raise ValueError(f"unknown dataset {dataset!r}; choose from {', '.join(DATASETS)}")
    return DATASETS[dataset]


def read_boxes(
    path: str | Path, *, corners: bool = False, rounded: bool = False, inclusive: bool = False
) -> np.ndarray:
    """Read one box a line as an n×4 float64 array of x, y, w, h.

    A line holds x, y, w, h (x1, y1, x2, y2 if `corners`) or a rectangle's four corners, clockwise from the top left.
    `rounded` rounds the numbers, ties to even, before sizes are derived from corners; `inclusive` adds 1 to such sizes.
    """

    def parse_lines(lines: list[str]) -> np.ndarray:
        table = np.loadtxt(lines, ndmin=2, comments=None)
        if table.shape[1] not in (4, 8) or not np.isfinite(table).all():
            raise ValueError
        polygon = table.shape[1] == 8
        if polygon:
            # Four numbers written with decimal commas also split into eight, and fail here.
            if np.abs(table[:, [0, 1, 2, 5]] - table[:, [6, 3, 4, 7]]).max() > 1:
                raise ValueError
            table = table[:, [0, 1, 2, 5]]
        if rounded:
            table = table.round()
        if polygon or corners:
            table[:, 2:] += inclusive - table[:, :2]
        return table

    text = _read_text(Path(path))
    lines = text.translate(_SEPARATORS).splitlines()
    if not any(map(str.strip, lines)):
        raise ValueError(f"{path} holds no boxes; it needs one line per frame")
    try:
        return parse_lines(lines)
    except ValueError:
        boxes = []  # Either a line is bad, or lines of four and of eight numbers are mixed.
    for index, line in enumerate(lines):
        try:
            if line.strip():
                boxes.append(parse_lines([line]))
        except ValueError:
            raise ValueError(
                f"{path}, line {index + 1}: {text.splitlines()[index][:80]!r} is not a box; write four finite numbers "
                "(or eight for an upright rectangle's corners) with decimal points and no header, as UTF-8 text"
            ) from None
    return np.concatenate(boxes)


def list_sequence_directories(dataset: str, root: str | Path, split: str = "test") -> list[Path]:
    """The directories of a split: those its list file names, present or not, or without a list every sequence found."""
    layout, root = get_layout(dataset), Path(root)
    if split not in layout.containers:
        raise ValueError(f"{layout.title} has no {split!r} split; choose from {', '.join(layout.containers)}")
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a directory; give the directory that holds {layout.title}")
    container = next((root / name for name in layout.containers[split] if (root / name).is_dir()), root)
    if listing := _find_path(layout, root, layout.lists[split]):
        directories = [container / name for name in _read_names(listing)]
    else:
        directories = _find_sequences(layout, container)
    if not directories:
        listed = "".join(f", or their names in {name}" for name in layout.lists[split][:1])
        raise ValueError(
            f"no {layout.title} {split} sequences in {listing or container}; expected one directory per sequence, "
            f"with {' and '.join(layout.scored_files)} in it{listed}"
        )
    return directories


def read_truth(dataset: str, directory: str | Path) -> np.ndarray:
    """A sequence's x, y, w, h per annotated frame, for initialising and training.

    Without the dataset's starting file, these are the visible annotations.
    """
    layout = get_layout(dataset)
    path = _resolve_annotation_file(Path(directory), layout.starting_file)
    if not path.exists() and (visible_path := Path(directory, layout.scored_files[0])).exists():
        return read_boxes(visible_path, corners=layout.scored_as_corners)
    return read_boxes(path)


def read_distractors(directory: Path) -> np.ndarray:
    """Return a training sequence's distractors as rows of frame index, x, y, w, h. The file is optional."""
    path = directory / DISTRACTOR_FILE
    lines = _read_text(path).translate(_SEPARATORS).split() if path.exists() else []
    try:
        rows = np.array(lines, dtype=float).reshape(-1, 5)
    except ValueError:
        rows = np.full((1, 5), np.nan)
    if not np.isfinite(rows).all() or (rows[:, 3:] <= 0).any():
        raise ValueError(f"{path} must have five numbers a line: frame index, x, y, and a positive w and h")
    return rows


def read_scored_truths(dataset: str, directory: Path, *, rounded: bool = False, inclusive: bool = False) -> np.ndarray:
    """The boxes that results are scored against: truths × frames × 4, with two truths where modalities differ."""
    layout = get_layout(dataset)
    paths = [_resolve_annotation_file(directory, name) for name in layout.scored_files]
    truths = [read_boxes(p, corners=layout.scored_as_corners, rounded=rounded, inclusive=inclusive) for p in paths]
    if len(truths[0]) != len(truths[-1]):
        raise ValueError(
            f"{paths[0]} has {len(truths[0])} boxes but {paths[-1]} has {len(truths[-1])}; annotate the same frames"
        )
    return np.stack(truths)


def read_attributes(dataset: str, root: Path, names: list[str], directory: Path | None = None) -> dict[str, np.ndarray]:
    """For each attribute, one flag per named sequence. Empty if no `directory` is given and `root` has none."""
    layout = get_layout(dataset)
    if layout.attribute_directory is None:
        if directory:
            raise ValueError(f"{layout.title} has no attribute files in text form; leave out --attributes")
        return {}
    directory = _find_path(layout, directory or root, (layout.attribute_directory,)) or directory
    if directory is None:
        return {}
    if dataset == "lasher":  # a file per sequence; the others have a file per attribute
        flags = np.array([_read_flags(directory / f"{name}.txt", len(layout.attributes)) for name in names]).T
    else:
        listing = directory / "SequencesName.txt"
        order = _read_names(listing)
        if absent := [name for name in names if name not in order]:
            raise ValueError(f"{listing} does not list {absent[0]!r}; give {layout.title}'s own attribute files")
        flags = np.array([_read_flags(directory / f"{name}.txt", len(order)) for name in layout.attributes])
        flags = flags[:, [order.index(name) for name in names]]
    return dict(zip(layout.attributes, flags, strict=True))


def _find_path(layout: Dataset, root: Path, names: tuple[str, ...]) -> Path | None:
    """Look in `root`, and beside it if it is itself the directory of sequences (such as `LasHeR/testingset`)."""
    inside = any(root.name in containers for containers in layout.containers.values())
    parents = (root, root.parent) if inside else (root,)
    return next((parent / name for parent in parents for name in names if (parent / name).exists()), None)


def _find_sequences(layout: Dataset, container: Path) -> list[Path]:
    """Every directory that looks like a sequence, in `container` or in its parts."""
    markers = (layout.starting_file, *layout.scored_files, *layout.frame_directories)
    parts = next(filter(None, (sorted(container.glob(f"{pattern}/")) for pattern in layout.parts)), [])
    found: dict[str, Path] = {}
    for path in (path for parent in (container, *parts) for path in parent.iterdir()):
        if any((path / marker).exists() for marker in markers) and found.setdefault(path.name, path) != path:
            raise ValueError(f"{found[path.name]} and {path} would share one result file; remove or rename one")
    return [found[name] for name in sorted(found)]


def _resolve_annotation_file(directory: Path, name: str) -> Path:
    if name != "init.txt" or (directory / name).exists():
        return directory / name
    # LasHeR's toolkit has a file in place of each sequence's directory.
    alternative = directory / "visible.txt" if directory.exists() else directory.parent / f"{directory.name}.txt"
    return alternative if alternative.exists() else directory / name


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; check the path, or restore the file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB; check that it is the right file")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _read_names(path: Path) -> list[str]:
    names = [line.strip() for line in _read_text(path).splitlines() if line.strip()]
    observed = set()
    for name in names:
        if not name.isprintable():
            raise ValueError(f"{path}: {name[:80]!r} is not a sequence name; write one a line, as UTF-8 text")
        if name in observed:
            raise ValueError(f"{path} lists {name!r} twice; remove one")
        observed.add(name)
    return names


def _read_flags(path: Path, count: int) -> list[bool]:
    flags = _read_text(path).translate(_SEPARATORS).split()
    if len(flags) != count or not set(flags) <= {"0", "1"}:
        raise ValueError(f"{path} must hold {count} flags, each 0 or 1; restore it from the attribute download")
    return [flag == "1" for flag in flags]
