"""Write a directory atomically, also when the disk fills or the process is killed."""

import errno
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from .files import CONFIG_NAME, StrPath

_TEMPORARY_PREFIX = ".partial-"


@contextmanager
def create_output_directory(destination: StrPath) -> Iterator[Path]:
    """Yield a staging directory that becomes `destination` only if the block succeeds."""
    path = Path(destination).expanduser().resolve()
    existing_ancestor = next(directory for directory in (path, *path.parents) if directory.exists())
    if not existing_ancestor.is_dir():
        raise FileExistsError(f"{existing_ancestor} is a file, and nothing is overwritten. Choose a new directory.")
    temporary_directory = existing_ancestor / f"{_TEMPORARY_PREFIX}{zlib.crc32(os.fsencode(path)):08x}"
    for stale_directory in {*path.glob(f"{_TEMPORARY_PREFIX}*"), *existing_ancestor.glob(temporary_directory.name)}:
        _remove_stale_directory(stale_directory, destination)
    if path.exists() and any(path.iterdir()):
        raise FileExistsError(f"{destination} already exists, and nothing is overwritten. Choose a new directory.")

    with _translate_write_errors(destination):
        temporary_directory.mkdir()
        try:
            with FileLock(temporary_directory / "lock", timeout=0):
                (staging_directory := temporary_directory / "staged").mkdir()
                yield staging_directory
                # An existing directory may be a mount point or a shell's working directory, so it is not replaced.
                if existing_ancestor == path:
                    _move_staged_files(path, temporary_directory)
                else:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    staging_directory.rename(path)
        finally:
            _remove_temporary_directory(temporary_directory)


def _move_staged_files(path: Path, temporary_directory: Path) -> None:
    """Move the staged files into `path`. The config moves last, so that a partial result cannot be loaded."""
    names = [entry.name for entry in (temporary_directory / "staged").iterdir()]
    names.sort(key=lambda name: name in (CONFIG_NAME, "config.json"))
    (temporary_directory / "moving").write_text(json.dumps(names))
    for name in names:
        (temporary_directory / "staged" / name).rename(path / name)
    (temporary_directory / "moving").unlink()


def _remove_temporary_directory(temporary_directory: Path) -> None:
    """Roll back an interrupted `_move_staged_files`, then remove the temporary directory."""
    staging_directory = temporary_directory / "staged"
    with suppress(FileNotFoundError, json.JSONDecodeError):
        planned_names = set(json.loads((temporary_directory / "moving").read_text()))
        moved_names = planned_names - {entry.name for entry in staging_directory.iterdir()}
        for entry in list(temporary_directory.parent.iterdir()):
            if entry.name in moved_names:
                shutil.move(entry, staging_directory)
    shutil.rmtree(temporary_directory)


def _remove_stale_directory(temporary_directory: Path, destination: StrPath) -> None:
    """Remove a killed writer's temporary directory. A lock is released when its process exits, which identifies one."""
    if not temporary_directory.is_dir() or not {entry.name for entry in temporary_directory.iterdir()} <= {
        "lock",
        "staged",
        "moving",
    }:
        return
    try:
        with FileLock(temporary_directory / "lock", timeout=0):
            pass
    except Timeout:
        raise FileExistsError(f"Another process is writing {destination}. Wait, or choose a new directory.") from None
    _remove_temporary_directory(temporary_directory)


@contextmanager
def _translate_write_errors(destination: StrPath) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        reason = error.strerror if isinstance(error, OSError) else error
        raise OSError(
            f"{destination} could not be written ({reason}). Free some space, or choose another disk."
        ) from error
