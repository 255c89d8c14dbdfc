"""Which rows of a study's table an earlier study has used, so that they stay out of the test."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxhpo.io.dataset import Dataset
from jaxhpo.storage.database import Study
from jaxhpo.storage.used_rows import UsedRows, create_records, hash_features, read_used_rows
from jaxhpo.tables.study_table import compute_table_digest, read_columns, read_dataset
from jaxhpo_envs.errors import JaxhpoError


@dataclass(frozen=True)
class RowHistory:
    """What earlier studies did with the rows of a table.

    Attributes:
        uses: The highest `RowUse` of each row.
        records: The earlier studies' records, which include rows that the table lacks.
        is_known: False if the rows of the directly preceding study could not be identified.
    """

    uses: np.ndarray
    records: Sequence[UsedRows] = ()
    is_known: bool = True


def load_row_history(earlier: Study, study: Study, dataset: Dataset) -> RowHistory:
    """Return how `earlier`, and the studies that it started from, used the rows of `dataset`."""
    records, uses = read_used_rows(earlier), np.zeros(len(dataset.y), int)
    masks = [_find_rows(record, study, dataset) for record in records]
    if not masks or masks[0] is None:
        recovered = _recover_records(earlier, dataset)
        records = [*recovered, *records]
        masks = [*(_find_rows(record, study, dataset) for record in recovered), *masks]
    for record, mask in zip(records, masks, strict=True):
        if mask is not None:
            uses[mask] = np.maximum(uses[mask], record.use)
    return RowHistory(uses, records, bool(masks) and masks[0] is not None)


def _find_rows(record: UsedRows, study: Study, dataset: Dataset) -> np.ndarray | None:
    """Return a mask of the rows in `record`, or None if the table lacks one of its columns."""
    X: pd.DataFrame | None = dataset.X
    if not record.kinds.items() <= dataset.schema.kinds.items():
        X = read_columns(study, dataset, record.kinds)
    if X is None:
        return None
    # Which of several equal rows count as used must not depend on the file's order.
    order, mask = dataset.duplicates.order, np.zeros(len(X), bool)
    mask[order] = record.find_rows(hash_features(X, record.kinds)[order])
    return mask


def _recover_records(earlier: Study, dataset: Dataset) -> list[UsedRows]:
    """Hash the table of `earlier` by the columns that it shares with `dataset`, if it is at hand.

    It is either the first rows of `dataset`, or unchanged in its file.
    """
    if not (split := earlier.read_arrays("test_split")):
        return []
    digest = compute_table_digest(dataset, row_count=len(split["0"]) + len(split["1"]))
    source = dataset if earlier.get_metadata("inputs")["table"] == digest else None
    with contextlib.suppress(JaxhpoError, OSError):
        source = source or read_dataset(earlier)
    if source is None:
        return []
    new_kinds = dataset.schema.kinds
    kinds = {n: kind for n, kind in source.schema.kinds.items() if new_kinds.get(n) == kind}
    refit_rows = np.append(split["0"], split["1"])
    refits_all = earlier.get_metadata("settings")["refit_all"]
    return create_records(source.X, kinds, split["0"], refit_rows if refits_all else None)
