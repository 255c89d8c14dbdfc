"""Detection of uninformative features and of target leakage."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from jaxhpo_envs.errors import JaxhpoError

_MIN_DISTINCT_FRACTION, _MIN_IDENTIFIER_COUNT = 0.95, 30
_KEY_NAME = re.compile(
    r"(?i:(?:.*[_ .])?(?:id|key)|idx|index|no\.?|nr\.?|row|#|unnamed: 0)|.*[a-z](?:Id|ID)"
)
# These also end the names of measures, as in "price_index".
_COUNTER_NAME = re.compile(r"(?i:(?:.*[_ .])?(?:idx|index|no\.?|nr\.?|num|number)|column_1)")
_SAMPLE_ROWS, _MIN_LABEL_CHANGES = 1000, 15
_MAX_LABEL_CHANGE_RATIO, _MIN_CORRELATION = 0.02, 0.999


def find_uninformative_columns(
    features: pd.DataFrame, kinds: Mapping[str, str], protected_columns: Collection
) -> dict[str, str]:
    """Map each column of `features` to drop to its reason, "constant" or "identifier".

    A column in `protected_columns` is never classed as an identifier.
    """
    constants, identifiers = {}, {}
    for name, column in features.items():
        # The first rows suffice to rule out both reasons for most columns.
        sample = column.iloc[:_SAMPLE_ROWS]
        distinct_count = sample.nunique(dropna=False)
        if distinct_count == 1 and column.nunique(dropna=False) == 1:
            constants[name] = "constant"
        elif name not in protected_columns and distinct_count >= _MIN_DISTINCT_FRACTION * len(
            sample
        ):
            min_distinct_count = max(_MIN_DISTINCT_FRACTION * len(column), _MIN_IDENTIFIER_COUNT)
            if _is_key(column, kinds[name]) and column.nunique() >= min_distinct_count:
                identifiers[name] = "identifier"
    if len(constants) == features.shape[1]:
        raise JaxhpoError("No column but the target varies, so there is nothing to learn from.")
    has_other_columns = len(constants) + len(identifiers) < features.shape[1]
    return constants | identifiers if has_other_columns else constants


def _is_key(column: pd.Series, kind: str) -> bool:
    """Return whether `column`, whose values are nearly all distinct, is an identifier."""
    if kind != "number" or (column % 1).any():
        return kind == "category"
    is_dense = column.max() - column.min() < 2 * len(column)
    name = str(column.name)
    return bool(_KEY_NAME.fullmatch(name) or (is_dense and _COUNTER_NAME.fullmatch(name)))


def find_target_leakage(
    X: pd.DataFrame, y: np.ndarray, order: np.ndarray, is_classification: bool
) -> list[str]:
    """Return the columns of `X` that each nearly determine `y`. `order` is a row permutation."""
    X, y = X.iloc[order[:_SAMPLE_ROWS]], y[order[:_SAMPLE_ROWS]]
    ranks = y if is_classification else pd.Series(y).rank().to_numpy()
    n_classes = len(np.unique(y))
    baseline_changes = np.count_nonzero(np.diff(y))
    leaking_columns = []
    for name, column in X.items() if baseline_changes >= _MIN_LABEL_CHANGES else ():
        if column.dtype.kind in "iuf":
            values = column.to_numpy()
        else:
            # Categories are replaced by their mean target, and then treated as numbers.
            codes = pd.factorize(column, use_na_sentinel=False)[0]
            if codes.max() > len(y) // 10:
                continue
            values = (np.bincount(codes, ranks) / np.bincount(codes))[codes]
        if is_classification:
            changes = np.count_nonzero(np.diff(y[np.argsort(values, kind="stable")]))
            is_leak = changes - (n_classes - 1) <= _MAX_LABEL_CHANGE_RATIO * baseline_changes
        else:
            column_ranks = pd.Series(values).rank(na_option="bottom")
            is_leak = (
                column_ranks.std() > 0
                and abs(np.corrcoef(column_ranks, ranks)[0, 1]) >= _MIN_CORRELATION
            )
        leaking_columns += [str(name)] * bool(is_leak)
    return leaking_columns
