"""A parsed table with its target, task and features resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from jaxhpo.io import labels
from jaxhpo.io.duplicates import Duplicates, find_duplicates, hash_rows, merge_groups
from jaxhpo.io.reading import read_table
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.column_table import Column
from jaxhpo_envs.preprocessing.feature_screening import (
    find_target_leakage,
    find_uninformative_columns,
)
from jaxhpo_envs.preprocessing.raw_table import CODE_PAGE, RawTable, ReadOptions
from jaxhpo_envs.preprocessing.schema import Schema
from jaxhpo_envs.preprocessing.spellings import compute_spelling_keys
from jaxhpo_envs.preprocessing.splits import compute_row_width, compute_strata

MIN_ROWS = 10
_MAX_FLOAT32 = np.finfo(np.float32).max


@dataclass(frozen=True)
class Roles:
    """The columns with a special role. Of these, only `time` is also a feature."""

    target: str | None = None
    task: str | None = None
    drop: Sequence[str] = ()
    weight: str | None = None
    group: str | None = None
    time: str | None = None


@dataclass(frozen=True)
class Dataset:
    """The labelled rows of a table.

    Attributes:
        X: The informative features.
        y: The target; for classification, each label's index in `classes`.
        classes: The sorted labels, or None for regression.
        label_texts: Each class as the file spells it.
        ignored: Maps each dropped feature to the reason.
        hashes: A hash of each row's values in all columns.
        weights, user_groups, times: One value for each row, or None.
    """

    X: pd.DataFrame
    y: np.ndarray
    schema: Schema
    classes: np.ndarray | None
    label_texts: Sequence[str]
    ignored: Mapping[str, str]
    hashes: np.ndarray
    unlabelled_count: int
    notes: Sequence[str]
    weights: np.ndarray | None
    user_groups: np.ndarray | None
    times: np.ndarray | None

    def normalize_weights(self) -> Dataset:
        """Return a copy whose mean weight is 1, as regularization is relative to the weights."""
        if self.weights is None:
            return self
        return replace(self, weights=self.weights / self.weights.mean())

    @property
    def task(self) -> str:
        return "regression" if self.classes is None else "classification"

    @property
    def n_features(self) -> int:
        return self.X.shape[1] + len(self.ignored)

    @property
    def n_classes(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    @property
    def width(self) -> int:
        return compute_row_width(self.X.shape[1], 0 if self.classes is None else len(self.classes))

    @cached_property
    def duplicates(self) -> Duplicates:
        return find_duplicates(self.X, self.y, self.weights)

    @cached_property
    def strata(self) -> np.ndarray:
        strata, order = np.empty(len(self.y), int), self.duplicates.order
        strata[order] = compute_strata(self.y[order], len(self.y), self.classes is not None)
        return strata

    @cached_property
    def groups(self) -> np.ndarray:
        """A group ID for each row. Rows of one group stay on the same side of every split."""
        if self.user_groups is None:
            return self.duplicates.groups
        return merge_groups(self.user_groups, self.duplicates)

    @cached_property
    def target_leakage_columns(self) -> list[str]:
        """The features that each nearly determine the target."""
        return find_target_leakage(self.X, self.y, self.duplicates.order, self.classes is not None)

    def shuffle_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices `rows` in an order that is independent of the file's."""
        is_selected = np.zeros(len(self.y), bool)
        is_selected[rows] = True
        return self.duplicates.order[is_selected[self.duplicates.order]]


def load_dataset(
    path: Path | None, roles: Roles | None = None, options: ReadOptions | None = None
) -> Dataset:
    """Read the file `path`, or scikit-learn's breast cancer table if `path` is None."""
    options = options or ReadOptions()
    if path is not None:
        return build_dataset(read_table(path, options), roles or Roles(), options)
    from sklearn.datasets import load_breast_cancer

    table = RawTable.from_frame(load_breast_cancer(as_frame=True).frame)
    return build_dataset(table, roles or Roles(), options)


def build_dataset(table: RawTable, roles: Roles, options: ReadOptions) -> Dataset:
    """Parse `table`, and resolve its target (by default the last column), task and features."""
    if len(table.columns) < 2:
        raise JaxhpoError(
            "The table needs a target and at least one other column. If it has them, give its"
            " --separator."
        )
    roles, options = _resolve_names(table, roles, options)
    target = str(roles.target)
    parsed = table.parse_columns(
        [name for name in table.columns if name not in roles.drop], options
    )
    frame, kinds = parsed.frame, parsed.kinds
    target_texts = frame[target]
    if labels.has_numeric_classes(target_texts, roles.task):
        target_texts = table.parse_columns(
            [target], replace(options, kinds={target: "category"})
        ).frame[target]
    if target_texts.dtype == "category" and target not in options.kinds:
        labels.require_unambiguous_missing(frame[target], target_texts)
    is_labelled = frame[target].notna().to_numpy()
    unlabelled_count = int((~is_labelled).sum())
    frame = frame[is_labelled].reset_index(drop=True) if unlabelled_count else frame
    if len(frame) < MIN_ROWS:
        raise JaxhpoError(f"{len(frame)} rows have a {target!r}; tuning needs {MIN_ROWS}.")
    y, classes = labels.encode_target(frame[target], kinds[target], roles.task)
    floats = frame.drop(columns=target).select_dtypes("floating")
    require_finite({name: column.to_numpy() for name, column in floats.items()})
    label_texts = []
    if classes is not None:
        classes = labels.restore_integers(classes, table.columns[target])
        first_rows = np.flatnonzero(is_labelled)[np.unique(y, return_index=True)[1]]
        label_texts = target_texts.iloc[first_rows].astype("str").tolist()

    features = [name for name in frame if name not in (target, roles.weight, roles.group)]
    ignored = find_uninformative_columns(frame[features], kinds, {*options.kinds, roles.time})
    feature_kinds = {name: kinds[name] for name in features if name not in ignored}
    numeric_roles = roles.weight, target if classes is None else None
    formats = {
        name: column_format
        for name, column_format in parsed.formats.items()
        if name in feature_kinds or name in numeric_roles
    }
    if target in formats:
        # Rows without a target are counted and left out, so they need no warning.
        formats[target] = replace(formats[target], has_missing=None)
    file_metadata = list(table.columns), target, table.separator, options.encoding or CODE_PAGE
    schema = Schema(
        feature_kinds, formats, list(options.missing), *file_metadata, options.missing_by_value
    )
    weights = extract_weights(frame, roles.weight) if roles.weight else None
    extras = weights, _encode_groups(frame, roles.group), _encode_times(frame, roles.time)
    notes = [*table.notes, *parsed.notes]
    metadata = schema, classes, label_texts, ignored, hash_rows(frame), unlabelled_count, notes
    return Dataset(frame[list(feature_kinds)], y, *metadata, *extras)


def require_finite(columns: Mapping[str, Column]) -> None:
    for name, column in columns.items():
        is_float = isinstance(column, np.ndarray) and column.dtype.kind == "f"
        if is_float and np.count_nonzero(np.abs(column) > _MAX_FLOAT32):
            raise JaxhpoError(f"The column {name!r} holds an infinite or too large number.")


def _resolve_names(
    table: RawTable, roles: Roles, options: ReadOptions
) -> tuple[Roles, ReadOptions]:
    resolve_name = table.resolve_name
    drop = list(map(resolve_name, roles.drop))
    weight, group, time = (
        name and resolve_name(name) for name in (roles.weight, roles.group, roles.time)
    )
    others = [name for name in table.columns if name not in (*drop, weight, group, time)]
    target = resolve_name(roles.target or (others or list(table.columns))[-1])
    assigned_names = [target, *set(drop), *filter(None, (weight, group, time))]
    if len(set(assigned_names)) < len(assigned_names):
        raise JaxhpoError(
            f"The column {max(assigned_names, key=assigned_names.count)!r} was given two roles."
        )
    if group and time:
        raise JaxhpoError("Split by --group or by --time, not both.")
    kinds = {resolve_name(name): kind for name, kind in options.kinds.items()}
    kinds = {group: "category"} | kinds if group else kinds
    return Roles(target, roles.task, drop, weight, group, time), replace(options, kinds=kinds)


def extract_weights(frame: pd.DataFrame, name: str) -> np.ndarray:
    """Return the column `name` of `frame` as sample weights, or raise `JaxhpoError` if invalid."""
    column = frame[name]
    if not pd.api.types.is_numeric_dtype(column) or not (column >= 0).all() or not column.any():
        raise JaxhpoError(
            f"The weights {name!r} must be numbers from 0 up, in every row, and not all zero."
        )
    return column.to_numpy(np.float64)


def _encode_groups(frame: pd.DataFrame, name: str | None) -> np.ndarray | None:
    if name is not None and frame[name].isna().any():
        raise JaxhpoError(f"{frame[name].isna().sum()} rows have no group in {name!r}.")
    if name is None:
        return None
    # Two spellings of one group would otherwise be on both sides of a split.
    codes, group_names = pd.factorize(frame[name])
    return pd.factorize(np.array(compute_spelling_keys(list(map(str, group_names))), object))[0][
        codes
    ]


def _encode_times(frame: pd.DataFrame, name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    if frame[name].dtype.kind not in "iufM" or frame[name].isna().any():
        raise JaxhpoError(f"The times {name!r} must be dates or numbers, in every row.")
    return pd.factorize(frame[name], sort=True)[0]
