"""Detection of columns whose distribution differs from that of the training rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo_envs.preprocessing.category_codes import encode_categories

# A wide table gets fewer rows, as the search waits for its profile.
_SAMPLE_ROWS, _SAMPLE_CELLS = (1000, 10_000), 500_000
_ROUNDING_TOLERANCE = 2e-7
# The minimum frequency of a value that gets a separate bin.
_MIN_BIN_FRACTION, _MIN_BIN_ROWS = 0.01, 10
# Drift needs this total variation distance, and significance after a Bonferroni correction.
_MIN_DISTANCE, _SIGNIFICANCE_LEVEL = 0.05, 0.01

# By column: the `categories`, or the `edges` between deciles, and the `counts` of rows in each bin.
Profile = dict[str, dict[str, Any]]


def compute_profile(X: pd.DataFrame, rows: np.ndarray) -> Profile:
    """Return a JSON-serializable histogram of each column of `X`, from a sample of `rows`."""
    profile = {}
    n_rows = np.clip(_SAMPLE_CELLS // X.shape[1], *_SAMPLE_ROWS)
    sample = X.iloc[np.random.default_rng(0).permutation(rows)[:n_rows]]
    min_count = max(_MIN_BIN_FRACTION * len(sample), _MIN_BIN_ROWS)
    for name, column in sample.items():
        bins: dict[str, Any]
        if column.dtype == "category":
            counts = column.value_counts()
            bins = {"categories": counts.index[counts >= min_count].tolist()}
        else:
            numbers = _sort_numbers(column)
            bins = {"edges": _compute_bin_edges(numbers, min_count), "median": _get_median(numbers)}
            bins["mean"] = numbers.mean() if len(numbers) else None
        profile[str(name)] = bins | {"counts": _count_bins(column, bins).tolist()}
    return profile


def find_drifted_columns(profile: Profile, X: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each `column` of `X` that has drifted from `profile`, by descending `distance`.

    `distance` is the total variation distance between the histograms, and `change` describes it.
    """
    from scipy.stats import chi2_contingency

    drifted = []
    for name in [name for name in X if name in profile]:
        counts = np.array([profile[name]["counts"], _count_bins(X[name], profile[name])])
        fractions = counts / counts.sum(axis=1, keepdims=True)
        if (distance := float(np.abs(fractions[1] - fractions[0]).sum() / 2)) < _MIN_DISTANCE:
            continue
        test = chi2_contingency(counts[:, counts.any(axis=0)], lambda_="log-likelihood")
        if test.pvalue < _SIGNIFICANCE_LEVEL / len(profile):
            change = _describe_change(X[name], profile[name], fractions)
            drifted.append({"column": name, "distance": round(distance, 3), "change": change})
    return sorted(drifted, key=lambda entry: -entry["distance"])


def _count_bins(column: pd.Series, bins: Mapping[str, Any]) -> np.ndarray:
    """Return the histogram of `column`. Its last bins count other categories and missing values."""
    if "categories" in bins:
        codes = encode_categories(column, bins["categories"])
        return np.bincount(codes, minlength=len(bins["categories"]) + 2)
    numbers = _sort_numbers(column)
    return np.diff([0, *numbers.searchsorted(bins["edges"]), len(numbers), len(column)])


def _sort_numbers(column: pd.Series) -> np.ndarray:
    """Return the non-missing values of `column` sorted, with dates in days and texts as lengths."""
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0)) / pd.Timedelta(days=1)
    elif column.dtype.kind == "O":
        column = column.str.len()
    numbers = column.to_numpy(float, na_value=np.nan)
    return np.sort(numbers[~np.isnan(numbers)])


def _compute_bin_edges(numbers: np.ndarray, min_count: float) -> list[float]:
    """Return edges at the deciles of `numbers`. A decile with `min_count` rows gets its own bin."""
    deciles = np.unique(numbers[len(numbers) * np.arange(1, 10) // 10]) if len(numbers) else numbers
    is_common = numbers.searchsorted(deciles, "right") - numbers.searchsorted(deciles) >= min_count
    # Another file may have rounded the same numbers differently.
    margins = _ROUNDING_TOLERANCE * np.abs(deciles)
    above = np.nextafter(deciles + margins, np.inf)[is_common]
    return np.unique([*(deciles - margins), *above]).tolist()


def _get_median(numbers: np.ndarray) -> float | None:
    return float(numbers[len(numbers) // 2]) if len(numbers) else None


def _describe_change(column: pd.Series, bins: Mapping[str, Any], fractions: np.ndarray) -> str:
    """Describe the bin whose `fractions` changed most, or the median of a numeric `column`."""
    changes = np.abs(fractions[1] - fractions[0]).round(9)
    bin_index = np.flatnonzero(changes == changes.max())[-1]
    if "categories" in bins:
        name = [*map(repr, bins["categories"]), "rare or new values", "missing"][bin_index]
        return f"{name} in {fractions[1, bin_index]:.0%} of rows, was {fractions[0, bin_index]:.0%}"
    training_value, current_value = bins["median"], _get_median(_sort_numbers(column))
    if bin_index == len(changes) - 1 or training_value is None or current_value is None:
        return f"missing in {fractions[1, -1]:.0%} of rows, was {fractions[0, -1]:.0%}"
    if column.dtype.kind == "M":
        return "median {}, was {}".format(
            *np.array([current_value, training_value]).astype("datetime64[D]")
        )
    name = "median"
    if f"{current_value:.4g}" == f"{training_value:.4g}":
        name, training_value, current_value = "mean", bins["mean"], _sort_numbers(column).mean()
    name += " length" * (column.dtype.kind == "O")
    return f"{name} {current_value:.4g}, was {training_value:.4g}"
