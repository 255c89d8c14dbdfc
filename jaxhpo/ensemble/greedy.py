"""The weights of a blend, by Caruana's greedy selection with replacement."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxhpo.ensemble.validation import ValidationSet

_ROUND_COUNT = 20
# The suffixes of the metrics that `SmoothLoss` is, up to an increasing function.
_SMOOTH_METRICS = "log_loss", "squared_error", "r2", "mean_absolute_error", "squared_log_error"


def select_weights(
    outputs: np.ndarray,
    score_blends: Callable[[np.ndarray], np.ndarray],
    max_members: int,
    costs: Any = 0.0,
    max_cost: Any = math.inf,
    round_count: int = _ROUND_COUNT,
) -> np.ndarray:
    """Return the weight of each of `outputs` after the best round.

    Args:
        score_blends: Takes a stack of weighted means of `outputs`, and returns a score for each.
        costs: `[outputs, resources]`. Those of the members sum to at most `max_cost`, which has
            a limit for each resource.
    """
    counts, total = np.zeros(len(outputs)), np.zeros_like(outputs[0])
    costs = np.zeros((len(outputs), 1)) + costs
    max_cost = np.maximum(max_cost, costs.min(axis=0))
    best_score, best_counts = -math.inf, np.eye(len(outputs))[0]
    for round_number in range(1, round_count + 1):
        is_member = counts > 0
        can_join = (costs + costs[is_member].sum(axis=0) <= max_cost).all(axis=1)
        allowed = np.flatnonzero(is_member | (can_join & (is_member.sum() < max_members)))
        scores = np.nan_to_num(
            score_blends((total + outputs[allowed]) / round_number), nan=-math.inf
        )
        index = allowed[scores.argmax()]
        counts[index] += 1
        total = total + outputs[index]
        if scores.max() > best_score:
            best_score, best_counts = scores.max(), counts.copy()
    return best_counts / best_counts.sum()


class SmoothLoss:
    """The log-loss, or the squared, absolute or logarithmic error, on a sample of the rows.

    Attributes:
        is_metric: Whether it ranks outputs as the user's metric does.
    """

    def __init__(self, validation: ValidationSet) -> None:
        self._validation = validation
        self._rows = validation.estimate_rows
        self._y = validation.y[self._rows]
        weights = validation.weights
        weights = np.ones(len(self._y)) if weights is None else weights[self._rows]
        self._row_weights = weights / weights.sum()
        metric = str(validation.problem.scoring.objective_name)
        self._is_classification = validation.problem.classes is not None
        self._is_absolute, self._is_log = "absolute" in metric, "log_error" in metric
        self.is_squared = not (self._is_classification or self._is_absolute)
        self.is_metric = metric.endswith(_SMOOTH_METRICS)

    def reduce(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return `[outputs, rows]`: the true class's probability, or the predicted value."""
        if not self._is_classification:
            return np.stack([output[self._rows] for output in outputs])
        cells = np.arange(len(self._y)), self._validation.class_indices[self._rows]
        return np.stack([output[self._rows][cells] for output in outputs])

    def score(self, reduced: np.ndarray) -> np.ndarray:
        """Return the negated loss of each weighted mean of what `reduce` returned."""
        if self._is_classification:
            return np.log(reduced + np.float32(1e-9)) @ self._row_weights
        errors = reduced - self._y
        if self._is_log:
            errors = np.log1p(np.maximum(reduced, 0)) - np.log1p(self._y)
        return -(np.abs(errors) if self._is_absolute else np.square(errors)) @ self._row_weights

    def compute_log_likelihood_gain(self, outputs: np.ndarray, baseline: np.ndarray) -> float:
        """Return the log-likelihood gain of `outputs` over `baseline`, summed over the rows."""
        return self.compare_losses(*-self.score(self.reduce([outputs, baseline])))[0]

    def compare_losses(self, loss: float, baseline_loss: float) -> tuple[float, float]:
        """Return the log-likelihood gain of `loss` over `baseline_loss`, and their log ratio.

        The ratio of squared errors is that of their roots.
        """
        log_ratio = math.log(baseline_loss / loss) if loss > 0 < baseline_loss else math.inf
        log_ratio /= 2 if self.is_squared else 1
        row_gain = float(baseline_loss - loss) if self._is_classification else log_ratio
        return row_gain * len(self._y), log_ratio
