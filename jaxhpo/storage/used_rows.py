"""Hashes of the rows that a study used, by which a later study recognizes them in its table."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxhpo.io.duplicates import hash_rows
from jaxhpo.storage.database import Study


class RowUse(IntEnum):
    """How much a row has influenced a study's result."""

    UNUSED = 0
    # Only the fit of `--refit-all`, which chooses no hyperparameter.
    REFIT = 1
    TUNING = 2


class UsedRows(NamedTuple):
    """Rows with one `use`.

    Attributes:
        kinds: The kind of each column that was hashed, in that order.
        hashes: One for each row. Equal rows repeat theirs.
    """

    kinds: Mapping[str, str]
    use: RowUse
    hashes: np.ndarray

    def find_rows(self, hashes: np.ndarray) -> np.ndarray:
        """Return a mask of the `hashes` that are these rows.

        A hash matches only as often as it was used, or else new rows with a frequent combination
        of values would all count as used.
        """
        return np.isin(_number_repeats(hashes), _number_repeats(self.hashes))


def hash_features(X: pd.DataFrame, names: Iterable[str]) -> np.ndarray:
    """Return a hash of each row's columns `names` that does not depend on the other rows."""
    return hash_rows(pd.DataFrame({name: _normalize_column(X[name]) for name in names}, X.index))


def create_records(
    X: pd.DataFrame,
    kinds: Mapping[str, str],
    tuning_rows: np.ndarray | slice = slice(None),
    refit_rows: np.ndarray | slice | None = None,
) -> list[UsedRows]:
    """Return the records of those rows of `X`, by its columns in `kinds`; none if that is empty."""
    hashes, uses = hash_features(X, kinds), {RowUse.TUNING: tuning_rows, RowUse.REFIT: refit_rows}
    return [
        UsedRows(kinds, use, hashes[rows])
        for use, rows in uses.items()
        if kinds and rows is not None
    ]


def read_used_rows(study: Study) -> list[UsedRows]:
    """Return the records of `study`: its own first, then those of the studies it started from."""
    arrays = study.read_arrays("used_rows")
    return [
        UsedRows(kinds, RowUse(use), arrays[str(index)])
        for index, (kinds, use) in enumerate(study.get_metadata("used_rows") or ())
    ]


def write_used_rows(study: Study, records: Iterable[UsedRows]) -> None:
    """Store `records`, merging those with the same columns and use."""
    merged: dict[tuple, UsedRows] = {}
    for record in records:
        key = *record.kinds.items(), record.use
        hashes = record.hashes
        if key in merged:
            hashes = np.append(merged[key].hashes, hashes[~merged[key].find_rows(hashes)])
        merged[key] = record._replace(hashes=np.sort(hashes))
    arrays = {str(index): record.hashes for index, record in enumerate(merged.values())}
    study.write_arrays("used_rows", arrays)
    study.set_metadata(used_rows=[(record.kinds, record.use) for record in merged.values()])


def _number_repeats(hashes: np.ndarray) -> np.ndarray:
    """Return each of `hashes` plus the number of times that it has occurred before."""
    return hashes + pd.Series(hashes).groupby(hashes, sort=False).cumcount().to_numpy(np.uint64)


def _normalize_column(column: pd.Series) -> pd.Series | pd.Categorical | np.ndarray:
    """Return `column` without what can vary between exports: dtype, last digits and case."""
    if column.dtype.kind in "biuf":
        numbers = column.to_numpy(np.float32, na_value=np.nan)
        return np.where(np.isnan(numbers), np.float32(np.inf), numbers)
    if column.dtype.kind == "M":
        return column.dt.as_unit("ms")
    codes, values = pd.factorize(column)
    key_codes, keys = pd.factorize(values.astype(str).str.casefold())
    return pd.Categorical.from_codes(np.append(key_codes, -1)[codes], keys)
