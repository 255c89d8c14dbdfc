"""Stratified splits that keep groups of rows together."""

from typing import Any

import numpy as np
import pandas as pd

from jaxhpo_envs.errors import JaxhpoError, require_count

Split = tuple[np.ndarray, np.ndarray]

HOLDOUT_FRACTION = 0.25
# Pairs of a row limit and a fold count. `cv="auto"` uses the first pair above the table's size.
_AUTO_FOLDS = ((300, 10), (3_000, 5), (10_000, 3))
_MIN_HOLDOUT_ROWS, _MAX_CV_CELLS = 4_000, 1_000_000
_REGRESSION_STRATA = 10


def compute_strata(y: Any, n_rows: int, is_classification: bool) -> np.ndarray:
    """Return each row's stratum: its class index, or the decile of `y` for regression."""
    if y is None or np.ndim(y) != 1:
        return np.zeros(n_rows, int)
    codes = np.unique(y, return_inverse=True)[1]
    if is_classification:
        return codes
    n_strata = min(_REGRESSION_STRATA, max(1, n_rows // 20))
    return np.argsort(np.argsort(codes, kind="stable")) * n_strata // n_rows


def make_holdout_split(
    strata: np.ndarray,
    groups: np.ndarray,
    fraction: float,
    seed: int,
    ranks: np.ndarray | None = None,
) -> Split:
    """Return training and holdout row indices, holding out about `fraction` of each stratum.

    With `ranks`, the groups whose rows' highest rank is lowest are held out first.
    """
    holdout_mask = _assign_positions(strata, groups, seed, ranks) < fraction
    return _split_by_mask(holdout_mask)


def compute_row_width(n_features: int, n_classes: int) -> int:
    """Return the relative cost of one row: `n_features`, times `n_classes` if that exceeds 2."""
    return n_features * (n_classes if n_classes > 2 else 1)


def choose_fold_count(n_rows: int, width: int) -> int | None:
    """Return the fold count for `n_rows` rows of cost `width`, or None for a holdout split."""
    if n_rows >= _MIN_HOLDOUT_ROWS and n_rows * width >= _MAX_CV_CELLS:
        return None
    return next((folds for limit, folds in _AUTO_FOLDS if n_rows < limit), None)


def make_splits(
    cv: str | float, strata: np.ndarray, groups: np.ndarray, seed: int, width: int = 1
) -> list[Split]:
    """Return shuffled splits for `cv`: "auto", "holdout", a fold count or a holdout fraction.

    `width` is the result of `compute_row_width`.
    """
    if cv == "auto":
        folds = choose_fold_count(len(strata), width)
        cv = "holdout" if folds is None else limit_fold_count(folds, strata, groups)
    if cv == "holdout" or isinstance(cv, float):
        return [
            make_holdout_split(
                strata, groups, cv if isinstance(cv, float) else HOLDOUT_FRACTION, seed
            )
        ]
    cv = _validate_fold_count(cv)
    if cv > (n_groups := len(pd.unique(groups))):
        raise JaxhpoError(f"{cv} folds need at least {cv} distinct rows, but there are {n_groups}.")
    fold_of_row = np.floor(_assign_positions(strata, groups, seed) * cv)
    return [_split_by_mask(fold_of_row == fold) for fold in range(cv)]


def limit_fold_count(max_folds: int, strata: np.ndarray, groups: np.ndarray) -> int:
    """Return at most `max_folds`, so that every fold has every class, as ROC AUC requires."""
    counts = np.bincount(strata[np.unique(groups, return_index=True)[1]])
    return int(np.clip(counts[counts > 1].min(initial=max_folds), 2, max_folds))


def make_time_holdout_split(times: np.ndarray, fraction: float) -> Split:
    """Hold out the latest `fraction` of the rows. Rows with equal `times` stay together."""
    return _split_by_mask(compute_time_quantiles(times) >= 1 - fraction)


def make_time_splits(cv: str | float, times: np.ndarray, width: int) -> list[Split]:
    """Return expanding-window splits over the later half of `times`, latest period first."""
    cv = (choose_fold_count(len(times), width) or "holdout") if cv == "auto" else cv
    if cv == "holdout" or isinstance(cv, float):
        return [make_time_holdout_split(times, cv if isinstance(cv, float) else HOLDOUT_FRACTION)]
    fold_count = _validate_fold_count(cv)
    periods = np.floor((1 - compute_time_quantiles(times)) * 2 * fold_count)
    splits = [
        (np.flatnonzero(periods > fold_index), np.flatnonzero(periods == fold_index))
        for fold_index in range(fold_count)
    ]
    splits = [split for split in splits if all(map(len, split))]
    return splits or [make_time_holdout_split(times, HOLDOUT_FRACTION)]


def compute_time_quantiles(times: np.ndarray) -> np.ndarray:
    """Return each row's midrank among `times`, as a fraction of the row count."""
    _, codes, counts = np.unique(times, return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - counts / 2) / len(times))[codes]


def _validate_fold_count(cv: str | int) -> int:
    if isinstance(cv, str):
        raise JaxhpoError(f"cv must be 'auto', 'holdout' or a number of folds, got {cv!r}.")
    require_count("cv", cv, 2)
    return cv


def make_stratified_order(labels: np.ndarray) -> np.ndarray:
    """Return a fixed permutation whose prefixes are samples stratified by `labels`."""
    codes = np.unique(labels, return_inverse=True)[1]
    order = np.random.default_rng(0).permutation(len(codes))
    order = order[np.argsort(codes[order], kind="stable")]
    counts = np.bincount(codes)
    rank = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
    return order[np.argsort(rank / np.repeat(counts, counts), kind="stable")]


def _assign_positions(
    strata: np.ndarray, groups: np.ndarray, seed: int, ranks: np.ndarray | None = None
) -> np.ndarray:
    """Return a position in [0, 1] for each row, equal within a group and uniform in a stratum.

    A group belongs to its rarest stratum. The only group of a stratum gets position 1, which is
    never held out, because a model cannot predict a class that is absent from its training rows.
    """
    rng = np.random.default_rng(seed)
    group_of_row = np.unique(groups, return_inverse=True)[1]
    group_sizes = np.bincount(group_of_row)
    rarest_first = np.argsort(np.bincount(strata)[strata], kind="stable")
    first_row = np.unique(group_of_row[rarest_first], return_index=True)[1]
    stratum_of_group = strata[rarest_first[first_row]]
    group_counts = np.bincount(
        pd.unique(strata * len(group_sizes) + group_of_row) // len(group_sizes)
    )

    positions, group_ranks = np.ones(len(group_sizes)), np.zeros(len(group_sizes), int)
    if ranks is not None:
        np.maximum.at(group_ranks, group_of_row, ranks)
    for stratum in np.flatnonzero(np.bincount(stratum_of_group)):
        if group_counts[stratum] > 1:
            members = rng.permutation(np.flatnonzero(stratum_of_group == stratum))
            members = members[np.argsort(group_ranks[members], kind="stable")]
            preceding_rows = np.cumsum(group_sizes[members]) - group_sizes[members]
            # The random offset keeps small strata from all favouring the same fold.
            positions[members] = (
                preceding_rows + rng.random() * group_sizes[members]
            ) / group_sizes[members].sum()
    return positions[group_of_row]


def _split_by_mask(holdout_mask: np.ndarray) -> Split:
    if holdout_mask.all() or not holdout_mask.any():
        raise JaxhpoError(
            "There are too few distinct rows, groups or times to split: a part is empty."
        )
    return np.flatnonzero(~holdout_mask), np.flatnonzero(holdout_mask)
