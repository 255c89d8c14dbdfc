"""Matching a DataFrame's columns to those seen in `fit`, for labels of any type."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.spellings import match_spellings, normalize_name


def is_positional(labels: Sequence[Any], training_labels: Sequence[Any]) -> bool:
    """Return whether only positions can match `labels` to `training_labels`.

    That holds if one side has the default labels 0, 1, 2, ... and some training label is absent.
    """
    has_defaults = any(list(side) == list(range(len(side))) for side in (labels, training_labels))
    return has_defaults and -1 in _find_indices(labels, training_labels)


def select_columns(frame: pd.DataFrame, labels: Sequence[Any]) -> pd.DataFrame:
    """Return the columns of `frame` that match `labels`, in that order and under those labels.

    A label matches by its text, so 2021 matches "2021", and in any case that is unambiguous.
    """
    indices = _find_indices(list(frame.columns), labels)
    # A column that matches one label exactly cannot also match another in a different case.
    exact_labels = set(map(normalize_name, labels))
    absent_labels = [
        label
        for label, index in zip(labels, indices, strict=True)
        if index < 0
        or normalize_name(frame.columns[index]) in exact_labels - {normalize_name(label)}
    ]
    if absent_labels:
        raise JaxhpoError(f"The table lacks columns that it had in fit: {absent_labels[:10]}.")
    return frame.iloc[:, indices].set_axis(pd.Index(labels, tupleize_cols=False), axis=1)


def _find_indices(labels: Sequence[Any], expected_labels: Sequence[Any]) -> list[int]:
    names, expected_names = (list(map(normalize_name, side)) for side in (labels, expected_labels))
    return match_spellings(expected_names, names, as_values=False).tolist()
