"""The Parquet file of configurations' scores and fit times; docs/pretraining.md has its columns."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from jaxhpo_envs.errors import JaxhpoError, require_format
from jaxhpo_envs.files import write_atomically

FORMAT_VERSION = 1
# For each table and family, a sweep fits and a prior reads at most this many configurations.
MAX_CONFIGURATIONS = 128

type MetaDataRow = dict[str, object]


def read_meta_data(path: Path) -> pd.DataFrame:
    """Return the rows in `path`. Raise `JaxhpoError` if it is not meta-data of a known format."""
    try:
        meta_data = pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise JaxhpoError(f"Cannot read meta-data from {path}: {error}") from None
    version = meta_data.attrs.get("format_version")
    if version is None:
        raise JaxhpoError(f"{path} is not meta-data from `jaxhpo collect`.")
    require_format(path, version, FORMAT_VERSION)
    return meta_data


def append_meta_data(path: Path, table: str, family: str, rows: Iterable[MetaDataRow]) -> int:
    """Append `rows` to `path` atomically, and return their number of distinct configurations."""
    frame = pd.DataFrame(rows).assign(family=family, table=table)
    if frame.empty:
        return 0
    frames = [read_meta_data(path), frame] if path.exists() else [frame]
    meta_data = pd.concat(frames, ignore_index=True)
    meta_data.attrs["format_version"] = FORMAT_VERSION
    with write_atomically(path) as temporary_path:
        meta_data.to_parquet(temporary_path, compression="zstd")
    return frame["params"].nunique()
