"""Outlier and transform choices for a regression target, validated with a small forest."""

import itertools
import re
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo.ensemble.validation import ValidationSet
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.models import Rescaled
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.preprocessing.target_transform import TargetTransform

_TREE_COUNT, _MAX_SPLITS = 16, 5
_MAX_CELLS, _MIN_ROWS, _MAX_ROWS = 40_000, 200, 2000
# Ignoring k targets that no feature explains costs about sqrt(k) / 2 standard errors of the squared
# error, so up to this many the cost is within noise.
_MAX_OUTLIERS, _ROWS_PER_OUTLIER = 10, 50
# An outlier is this many times as far from the median as every target that is none.
_MIN_DISTANCE_RATIO = 4
# Extreme targets are predictable if training on them lowers the squared error to this fraction.
_MAX_ERROR_RATIO = 0.75
# The metrics whose best prediction is a median, or near one. A squared error needs the mean.
_MEDIAN_METRICS = re.compile("absolute|log_error")


def find_outlier_rows(X: pd.DataFrame, y: np.ndarray) -> list[int]:
    """Return the indices of the few rows whose target is extreme and not predictable from `X`.

    Under a squared error one such row, as from a typing error, outweighs all others in every fit
    and every comparison.
    """
    distances = np.abs(y - np.median(y))
    order = np.argsort(-distances, kind="stable")
    largest = distances[order[: min(_MAX_OUTLIERS, len(y) // _ROWS_PER_OUTLIER) + 1]]
    is_boundary = (largest[:-1] > _MIN_DISTANCE_RATIO * largest[1:]) & (largest[1:] > 0)
    outliers = order[: np.flatnonzero(is_boundary).max(initial=-1) + 1]
    if not len(outliers):
        return []
    rows = np.r_[outliers, _sample_rows(np.sort(order[len(outliers) :]), X.shape[1])]
    features, y = _encode_features(X.iloc[rows]), y[rows] / largest[0]
    errors = np.zeros(2)
    for parity in range(2):
        train, valid = np.arange(parity, len(y), 2), np.arange(1 - parity, len(y), 2)
        for index, fit_rows in enumerate([train, train[train >= len(outliers)]]):
            predictions = _fit_forest(features[fit_rows], y[fit_rows]).predict(features[valid])
            errors[index] += np.square(predictions - y[valid]).sum()
    with_outliers, exclude_outliers = errors
    is_predictable = with_outliers < _MAX_ERROR_RATIO * exclude_outliers
    return [] if is_predictable else sorted(outliers.tolist())


def choose_target_transform(problem: Problem, time_column: str | None = None) -> dict[str, Any]:
    """Return the arguments of the `TargetTransform` that validates best in the problem's metric.

    A logarithm or a trend over `time_column` is chosen only if it gains more than noise.
    """
    X, y, metric = problem.X, np.asarray(problem.y), str(problem.scoring.objective_name)
    log_scales: list[float | None] = [None]
    columns = [None, time_column] if time_column in X.columns else [None]
    # Over time, the logarithm also makes growth at a constant rate a straight line.
    if (_MEDIAN_METRICS.search(metric) or len(columns) > 1) and y.min() >= 0 and y.any():
        # Far below all targets the scale gives an ordinary logarithm. Zeros need a larger scale.
        scale = float(np.quantile(y[y > 0], 0.1) if y.min() == 0 else y.min() / 100)
        log_scales.append(1.0 if "log_error" in metric else scale)
    best, *others = itertools.starmap(TargetTransform, itertools.product(log_scales, columns))
    if not others:
        return {}
    steps = [Step(split) for split in range(min(len(problem.splits), _MAX_SPLITS))]
    validation, features = ValidationSet(problem, steps), _encode_features(X)

    def score_transform(transform: TargetTransform) -> float:
        predictions = []
        for train, valid in map(problem.get_rows, steps):
            train = _sample_rows(train, X.shape[1])
            target = transform.fit(X.iloc[train], y[train]).transform(X.iloc[train], y[train])
            outputs = _fit_forest(features[train], target).predict(features[valid])
            trend = transform.compute_trend(X.iloc[valid])
            predictions.append(transform.inverse_transform(outputs, trend))
        return validation.score(np.concatenate(predictions))

    best_score = score_transform(best)
    for transform in others:
        if validation.is_gain(score := score_transform(transform), best_score):
            best, best_score = transform, score
    return {name: value for name, value in best.get_params().items() if value is not None}


def _encode_features(X: pd.DataFrame) -> np.ndarray:
    return TableEncoder("codes", "regression").fit_transform(X)


def _sample_rows(rows: np.ndarray, column_count: int) -> np.ndarray:
    count = np.clip(_MAX_CELLS // column_count, _MIN_ROWS, _MAX_ROWS)
    return np.random.default_rng(0).permutation(rows)[:count]


def _fit_forest(features: np.ndarray, y: np.ndarray) -> Any:
    from sklearn.ensemble import ExtraTreesRegressor

    return Rescaled(ExtraTreesRegressor(_TREE_COUNT, random_state=0)).fit(features, y)
