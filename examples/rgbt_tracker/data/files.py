"""Write files so that a killed process leaves either the old one or the new one."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def translate_disk_errors(path: Path) -> Iterator[None]:
    """Name `path` and the remedy if the block runs out of disk space, which the system's own error does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"Cannot write {path}: {error.strerror}. Check that the disk has free space, and repeat the command."
        ) from None


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` if the block succeeds."""
    with translate_disk_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".partial-{path.name}")
        try:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def validate_output_path(output: Path, *sources: Path | None) -> None:
    """Refuse, before any work is done, an `output` that is not writable or is one of `sources`."""
    if output.is_dir():
        raise IsADirectoryError(f"{output} is a directory. Name a file to write.")
    if output.exists() and not output.is_file():  # `write_atomically` would replace the device or pipe itself
        raise OSError(f"{output} is not a regular file. Name a file to write.")
    directory = next(parent for parent in output.absolute().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise OSError(f"Cannot write {output}: {directory} is not a writable directory. Choose another path.")
    if any(source and output.resolve() == source.resolve() for source in sources):
        raise ValueError(f"Writing {output} would overwrite a file that this command needs. Choose another name.")
