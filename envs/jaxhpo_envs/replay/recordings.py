"""Recorded fits: a directory for each table, with a file of plain arrays for each family."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxhpo_envs.errors import JaxhpoError, require_format
from jaxhpo_envs.files import write_atomically

FORMAT_VERSION = 1


class Recording(NamedTuple):
    """`C` trials of one family on one table. `V` and `T` count validation and test rows.

    Attributes:
        ranks, efforts, params: `[C]`, each trial's `Choice` fields, and its parameters as JSON.
        seconds: `[C, folds]`, the CPU time of each fit.
        expected_seconds: `[C]`, the cost model's static estimate for one fit.
        valid, test: `[C, V, K]` and `[C, T, K]`, a blend's inputs: calibrated log
            probabilities, or for regression one value.
        valid_y, test_y: `[V]` and `[T]`, the target value or the class index.
        shape: The numbers of training rows, features and classes (0 for regression).
    """

    ranks: np.ndarray
    efforts: np.ndarray
    params: np.ndarray
    seconds: np.ndarray
    expected_seconds: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    valid_y: np.ndarray
    test_y: np.ndarray
    shape: np.ndarray

    def save(self, path: Path) -> None:
        """Write the recording to `path` atomically, creating its directory."""
        path.parent.mkdir(parents=True, exist_ok=True)
        arrays = self._asdict() | {"format_version": FORMAT_VERSION}
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Recording:
        """Return the recording in `path`, or raise `JaxhpoError` if it is unreadable."""
        try:
            with np.load(path, allow_pickle=False) as arrays:
                require_format(path, int(arrays["format_version"]), FORMAT_VERSION)
                return cls(*(arrays[field] for field in cls._fields))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise JaxhpoError(f"Cannot read a recording from {path}: {error}") from None


# By table, then by family.
Recordings = dict[str, dict[str, Recording]]


def find_recordings(directory: Path) -> dict[tuple[str, str], Path]:
    """Map `(table, family)` to the path of each recording in `directory`."""
    return {(path.parent.name, path.stem): path for path in sorted(directory.glob("*/*.npz"))}


def load_recordings(directory: Path) -> Recordings:
    """Return the recordings in `directory`, or raise `JaxhpoError` if there are none."""
    recordings: Recordings = {}
    for (table, family), path in find_recordings(directory).items():
        recordings.setdefault(table, {})[family] = Recording.load(path)
    if not recordings:
        raise JaxhpoError(f"{directory} has no recordings from `jaxhpo collect --model auto`.")
    return recordings
