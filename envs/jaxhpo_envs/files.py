"""Atomic file writes: an interruption or a full disk leaves the previous file intact."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path


class DiskFullError(OSError):
    """A write to `filename` exceeded the disk, a quota or the file size limit."""

    def __str__(self) -> str:
        return (
            f"Cannot write to {self.filename}: {self.strerror}. Free space there or choose another"
            " disk, and try again."
        )


@contextlib.contextmanager
def explain_full_disk(destination: Path | str) -> Iterator[None]:
    """Raise `DiskFullError` for a write that lacks space, as its `OSError` names no file."""
    try:
        yield
    except DiskFullError:
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        filename = str(error.filename or destination)
        raise DiskFullError(error.errno, os.strerror(error.errno), filename) from error


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which atomically replaces `path` on success."""
    temporary_path = path.with_name(f"{path.name}.partial")
    try:
        with explain_full_disk(path):
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
