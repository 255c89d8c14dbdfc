"""The cache directory, which holds the policy's programs and the entries of JAX's own cache."""

import contextlib
import os
import secrets
from pathlib import Path

import platformdirs

PROGRAM_SUFFIX = ".jaxhpo-program"
_JAX_ENTRY_SUFFIX = "-cache"
_MAX_BYTES, _MAX_FILE_COUNT = 256 << 20, 2000


def get_cache_directory() -> Path:
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", "")
    return Path(directory) if directory and "://" not in directory else _get_default_directory()


def write_program(path: Path, content: bytes) -> None:
    """Write `path` atomically, as other processes may be reading or writing it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary_path = path.with_stem(secrets.token_hex(8))
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def prune_cache() -> None:
    """Delete the least recently used files beyond `_MAX_BYTES` or `_MAX_FILE_COUNT`.

    In a directory that the user chose, JAX's entries may be other programs', so they are kept.
    """
    directory, suffixes = get_cache_directory(), [PROGRAM_SUFFIX]
    if directory == _get_default_directory():
        suffixes.append(_JAX_ENTRY_SUFFIX)
    files = []
    for path in (path for suffix in suffixes for path in directory.glob(f"*{suffix}")):
        # Another process may be pruning too.
        with contextlib.suppress(OSError):
            status = path.stat()
            files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total_bytes = 0
    for index, (_, byte_count, path) in enumerate(sorted(files, reverse=True)):
        total_bytes += byte_count
        if total_bytes > _MAX_BYTES or index >= _MAX_FILE_COUNT:
            with contextlib.suppress(OSError):
                path.unlink()


def _get_default_directory() -> Path:
    return Path(platformdirs.user_cache_dir("jaxhpo"))
