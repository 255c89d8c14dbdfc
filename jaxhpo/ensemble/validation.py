"""Scoring predictions as a trial is scored: in the user's metric, as a mean over the splits."""

import contextlib
import itertools
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.families.predictions import wrap_predictions
from jaxhpo_envs.scoring.calibration import estimate_class_priors
from jaxhpo_envs.scoring.values import get_distance_to_optimum

_MIN_GAIN_STD_ERRORS, _MAX_ESTIMATE_ROWS = 0.5, 30_000
# The metrics whose best constant prediction is the mean.
_MEAN_METRICS = re.compile("squared_error|r2|deviance|variance")
_QUANTILES = 0.02, 0.1, 0.25, 0.5, 0.75, 0.9


class ValidationSet:
    """The validation rows of some `steps`, concatenated. By default those are all the splits.

    Its `outputs` are `[rows]` values, or `[rows, classes]` probabilities.

    Attributes:
        splits: The training rows and the validation rows of each step.
        slices: Where each step's rows are in `y`, `weights` and any outputs.
    """

    def __init__(self, problem: Problem, steps: Sequence[Step] | None = None) -> None:
        self.problem, self.steps = problem, steps or problem.get_steps(with_samples=False)
        self.splits = list(map(problem.get_rows, self.steps))
        self._rows = np.concatenate([valid for _, valid in self.splits])
        self.y = np.asarray(problem.y)[self._rows]
        self.weights = None if problem.weights is None else problem.weights[self._rows]
        ends = np.cumsum([0, *(len(valid) for _, valid in self.splits)])
        self.slices = list(itertools.starmap(slice, itertools.pairwise(ends)))

    def concatenate(self, predictions: Mapping[int, np.ndarray]) -> np.ndarray:
        """Return the outputs of a trial, whose `predictions` are by split."""
        return np.concatenate([predictions[step.split] for step in self.steps])

    @cached_property
    def class_indices(self) -> np.ndarray:
        return np.searchsorted(self.problem.classes, self.y)

    @cached_property
    def constant_outputs(self) -> np.ndarray:
        """The outputs of a model that ignores the features, fitted on each step's training rows."""
        constants = [fit_constant(self.problem, train) for train, _ in self.splits]
        return np.repeat(constants, [len(valid) for _, valid in self.splits], axis=0)

    @cached_property
    def constant_score(self) -> float:
        """The score of `constant_outputs`, or -inf if a constant is perfect, as for recall."""
        score = self.score(self.constant_outputs)
        return -math.inf if self.problem.n_classes == 2 and score == 1 else score

    def score(self, outputs: np.ndarray) -> float:
        """Return NaN where the metric is undefined, or its scorer needs a real model."""
        return fmean(self.score_splits(outputs)[1])

    def estimate_score(self, outputs: np.ndarray) -> float:
        """Approximate `score` by one call of the scorer, on the rows of all steps."""
        if self.problem.decision_tuner:
            return self.score(outputs)
        return self._score_rows(outputs, self.estimate_rows)

    @property
    def estimate_rows(self) -> slice:
        """At most `_MAX_ESTIMATE_ROWS` evenly spaced rows, for a fast estimate of a score."""
        return slice(None, None, 1 + len(self.y) // _MAX_ESTIMATE_ROWS)

    def score_splits(self, outputs: np.ndarray) -> tuple[float | None, list[float]]:
        """Return the decision that is tuned on `outputs`, if any, and each step's score at it."""
        if (tuner := self.problem.decision_tuner) is None:
            return None, [self._score_rows(outputs, rows) for rows in self.slices]
        summaries = [
            tuner.summarize(outputs[rows], self.y[rows], self._get_weights(rows))
            for rows in self.slices
        ]
        return tuner.choose(summaries)

    def _score_rows(self, outputs: np.ndarray, rows: slice) -> float:
        """Return one score for those `rows` of `outputs`, with no decision tuned."""
        problem, y = self.problem, self.y[rows]
        model, scoring = wrap_predictions(outputs[rows], problem.classes), problem.scoring
        X = y if problem.scores_predictions else _safe_indexing(problem.X, self._rows[rows])
        has_all_classes = problem.classes is None or len(np.unique(y)) == problem.n_classes
        classes = None if has_all_classes else problem.classes
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return scoring.get_objective_score(
                scoring(model, X, y, self._get_weights(rows), classes)
            )
        return math.nan

    def is_gain(
        self, score: float, baseline: float, std_errors: float = _MIN_GAIN_STD_ERRORS
    ) -> bool:
        """Return whether `score` exceeds `baseline` by more than the noise of these rows."""
        row_count = min(len(self.y), self.problem.n_rows)
        return bool(
            score > baseline + std_errors * get_distance_to_optimum(baseline) / math.sqrt(row_count)
        )

    def _get_weights(self, rows: slice) -> np.ndarray | None:
        return None if self.weights is None else self.weights[rows]


def fit_constant(problem: Problem, rows: np.ndarray) -> Any:
    """Return the class priors of `rows`, or the one value that scores best on them."""
    y = np.asarray(problem.y)[rows]
    weights = None if problem.weights is None else problem.weights[rows]
    weights = weights if weights is not None and weights.any() else None
    if problem.classes is not None:
        return estimate_class_priors(
            np.searchsorted(problem.classes, y), problem.n_classes, weights
        ).tolist()
    scoring, mean = problem.scoring, float(np.average(y, weights=weights))
    if _MEAN_METRICS.search(str(scoring.objective_name)) or not problem.scores_predictions:
        return mean
    values = [mean, *np.quantile(y, _QUANTILES, weights=weights, method="inverted_cdf")]
    if y.min() >= 0:
        values.append(np.expm1(np.average(np.log1p(y), weights=weights)))

    def score_value(value: float) -> float:
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            return scoring.get_objective_score(
                scoring(wrap_predictions(np.full(len(y), value), None), y, y, weights)
            )
        return -math.inf

    return float(max(values, key=score_value))
