"""The curves file: named `CurveTask`s as plain arrays in a versioned `.npz`."""

import dataclasses
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxhpo_envs.curves.tasks import CurveTask
from jaxhpo_envs.errors import JaxhpoError, require_format
from jaxhpo_envs.files import write_atomically

FORMAT_VERSION = 1
_VERSION_KEY = "curves_version"


def save_curves(path: str | Path, tasks: Mapping[str, CurveTask]) -> None:
    """Write `tasks`, by name, to the `.npz` file `path`, for `jaxhpo train`."""
    arrays = {_VERSION_KEY: np.array(FORMAT_VERSION)}
    for name, task in tasks.items():
        task.fill_defaults()
        fields = dataclasses.asdict(task).items()
        arrays |= {f"{name}/{key}": np.asarray(value) for key, value in fields if value is not None}
    with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def load_curves(path: str | Path) -> dict[str, CurveTask]:
    """Return the tasks in `path`, by name, as `save_curves` or `jaxhpo collect` wrote them."""
    fields_by_name: dict[str, dict[str, Any]] = defaultdict(dict)
    try:
        with np.load(path, allow_pickle=False) as arrays:
            if _VERSION_KEY not in arrays:
                raise ValueError("it is not from `jaxhpo collect` or `save_curves`.")
            require_format(path, int(arrays[_VERSION_KEY]), FORMAT_VERSION)
            for key in (key for key in arrays if key != _VERSION_KEY):
                name, _, field = key.rpartition("/")
                fields_by_name[name][field] = arrays[key][()]
        return {name: CurveTask(**fields) for name, fields in fields_by_name.items()}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise JaxhpoError(f"Cannot read curves from {path}: {error}") from None
