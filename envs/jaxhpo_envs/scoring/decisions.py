"""Tuning the rule that turns probabilities into labels, for a metric of labels.

The rule is one number, the decision: a threshold for two classes, and otherwise the exponent of the
class priors by which probabilities are divided. Each fit summarises its validation rows for a fixed
grid of decisions, so a trial's decision is chosen on all its splits without their predictions.
"""

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxhpo_envs.families.predictions import PredictedClasses
from jaxhpo_envs.scoring.confusion import has_closed_form, score_counts
from jaxhpo_envs.scoring.scorers import Scoring
from jaxhpo_envs.scoring.thresholds import (
    DEFAULT_THRESHOLD,
    predict_class_indices,
    predict_with_prior_exponent,
)
from jaxhpo_envs.scoring.values import get_distance_to_optimum

# Dense near 0.5, where the margins of an SVC fall, and down to 0.0001 for a rare class.
_THRESHOLDS = np.unique((1 / (1 + np.exp(np.sinh(np.arange(-72, 73) * 0.04)))).round(4))
_DEFAULT_INDEX = int(np.searchsorted(_THRESHOLDS, DEFAULT_THRESHOLD))
_PRIOR_EXPONENTS = 0.0, 0.25, 0.5, 0.75, 1.0
_MAX_CANDIDATES = 32
# A decision other than the default must improve the score by this many standard errors.
_MIN_THRESHOLD_GAIN, _MIN_EXPONENT_GAIN = 1.5, 0.5


class DecisionTuner:
    """Chooses the decision for `scoring`. `priors` has the fraction of each of the `classes`."""

    def __init__(self, scoring: Scoring, classes: np.ndarray, priors: np.ndarray) -> None:
        self._scoring, self._classes, self._priors = scoring, classes, priors
        self._metric = str(scoring.objective_name)
        self._is_binary = len(classes) == 2
        self._positive = scoring.get_positive_index(classes) if self._is_binary else 1
        self._takes_weights = all(scorer.takes_weights(None) for scorer in scoring.scorers.values())

    @property
    def is_tunable(self) -> bool:
        """Whether every misclassification lowers the metric, which is false for recall."""
        # Even class-averaged precision rewards predicting only the most confident row as positive.
        if self._metric.startswith("precision") or len(self._classes) < 2:
            return False
        actual = np.arange(len(self._classes)).repeat(4)
        errors = np.r_[1, actual[1:]], np.r_[actual[:-1], 0]
        # A scorer that needs the real rows cannot score a confusion matrix.
        with contextlib.suppress(Exception):
            perfect = self._score_labels(actual, actual, None)
            return all(self._score_labels(actual, labels, None) < perfect for labels in errors)
        return False

    def summarize(self, probabilities: np.ndarray, y: Any, weights: Any) -> np.ndarray:
        """Return what `choose` needs of one split's validation rows.

        For two classes it is `[2, thresholds + 1]`: each class's weight between the thresholds, in
        units of the mean row's. Otherwise it is the row count, then the score at each exponent.
        """
        actual = np.searchsorted(self._classes, y)
        weights = (
            weights / np.mean(weights) if weights is not None and self._takes_weights else None
        )
        if not self._is_binary:
            scores = []
            for exponent in _PRIOR_EXPONENTS:
                indices = predict_with_prior_exponent(probabilities, self._priors, exponent)
                scores.append(self._score_labels(actual, indices, weights))
            return np.array([len(actual), *scores])
        bins = np.searchsorted(
            _THRESHOLDS.astype(probabilities.dtype), probabilities[:, self._positive], "right"
        )
        is_positive = (
            predict_class_indices(probabilities, self._positive, DEFAULT_THRESHOLD)
            == self._positive
        )
        bins = np.where(
            is_positive, np.maximum(bins, _DEFAULT_INDEX + 1), np.minimum(bins, _DEFAULT_INDEX)
        )
        bin_count = len(_THRESHOLDS) + 1
        counts = np.bincount(actual * bin_count + bins, weights, 2 * bin_count).reshape(2, -1)
        return counts.astype(np.int32) if weights is None else counts

    def choose(self, summaries: Sequence[Any]) -> tuple[float, list[float]]:
        """Return the decision for the splits of these `summaries`, and each split's score."""
        stacked = np.array(summaries, float)
        if not self._is_binary:
            row_count, stacked = stacked[:, 0].sum(), stacked[:, 1:]
            means = stacked.mean(axis=0)
            noise = get_distance_to_optimum(means[0]) / math.sqrt(row_count)
            index = means.argmax() if means.max() > means[0] + _MIN_EXPONENT_GAIN * noise else 0
            return _PRIOR_EXPONENTS[index], stacked[:, index].tolist()
        index = self._choose_threshold_index(stacked.sum(axis=0))
        scores = self._score_matrices(self._count_confusions(stacked)[:, index])
        return float(_THRESHOLDS[index]), scores.tolist()

    def _choose_threshold_index(self, histogram: np.ndarray) -> int:
        if not histogram.sum(axis=1).all():
            return _DEFAULT_INDEX
        matrices = self._count_confusions(histogram)
        candidates = np.r_[_DEFAULT_INDEX, _find_hull_corners(histogram, self._positive)]
        scores = self._score_matrices(matrices[candidates])
        best = candidates[scores.argmax()]
        changes = self._compute_influences(matrices, best)
        changes -= self._compute_influences(matrices, _DEFAULT_INDEX)
        changes -= np.average(changes, weights=histogram)
        standard_error = math.sqrt((histogram * changes**2).sum())
        is_gain = scores.max() - scores[0] > _MIN_THRESHOLD_GAIN * standard_error
        return best if is_gain else _DEFAULT_INDEX

    def _count_confusions(self, histograms: np.ndarray) -> np.ndarray:
        """Return `[..., thresholds, actual, predicted]`."""
        below = histograms.cumsum(axis=-1)
        columns = below[..., :-1], below[..., -1:] - below[..., :-1]
        return np.stack(columns if self._positive else columns[::-1], -1).swapaxes(-2, -3)

    def _compute_influences(self, matrices: np.ndarray, index: int) -> np.ndarray:
        """Return `[2, bins]`: the change in the score at threshold `index` from one more row."""
        scores = self._score_matrices(matrices[index] + np.eye(5, 4).reshape(5, 2, 2))
        is_positive = np.arange(len(_THRESHOLDS) + 1) > index
        return (scores[:4] - scores[4]).reshape(2, 2)[:, (is_positive == self._positive) * 1]

    def _score_matrices(self, matrices: np.ndarray) -> np.ndarray:
        if has_closed_form(self._metric):
            counts = matrices.diagonal(0, 1, 2), matrices.sum(axis=1), matrices.sum(axis=2)
            return score_counts(self._metric, *counts, positive=self._positive)
        scores = []
        for counts in matrices.reshape(-1, 4):
            weights = counts if self._takes_weights else None
            cells = np.arange(4).repeat(np.rint(counts).astype(int) if weights is None else 1)
            scores.append(self._score_labels(cells // 2, cells % 2, weights))
        return np.array(scores)

    def _score_labels(self, actual: np.ndarray, predicted: np.ndarray, weights: Any) -> float:
        """`actual` and `predicted` are class indices."""
        classes = self._classes
        if has_closed_form(self._metric):
            weights = np.ones(len(actual)) if weights is None else weights
            pairs = (
                (actual, weights * (actual == predicted)),
                (predicted, weights),
                (actual, weights),
            )
            counts = (np.bincount(*pair, len(classes)) for pair in pairs)
            return float(score_counts(self._metric, *counts, positive=self._positive))
        uniform = np.broadcast_to(1 / len(classes), (len(actual), len(classes)))
        model = PredictedClasses(uniform, classes, classes[predicted])
        with warnings.catch_warnings(action="ignore"):
            return self._scoring.get_objective_score(
                self._scoring(model, actual, classes[actual], weights)
            )


def _find_hull_corners(histogram: np.ndarray, positive: int) -> np.ndarray:
    """Return the threshold indices on the convex hull of the ROC curve, where metrics peak."""
    from scipy.optimize import isotonic_regression

    totals = histogram.sum(axis=0)
    bins = np.flatnonzero(totals)
    rates = histogram[positive, bins] / totals[bins]
    starts = isotonic_regression(rates, weights=totals[bins]).blocks[1:-1]
    starts = starts[:: 1 + len(starts) // _MAX_CANDIDATES]
    # Midway between two occupied bins, and at each end, where all rows get one label.
    return np.r_[(bins[starts - 1] + bins[starts] - 1) // 2, 0, len(_THRESHOLDS) - 1]
