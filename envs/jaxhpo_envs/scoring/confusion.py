"""The common metrics of labels for many confusion matrices at once.

scikit-learn takes milliseconds for each, and choosing a trial's threshold needs hundreds.
"""

import re

import numpy as np

_METRIC = re.compile(
    "accuracy|balanced_accuracy|matthews_corrcoef|(f1|jaccard|recall)(?:_(macro|weighted))?"
)


def has_closed_form(metric: str | None) -> bool:
    return _METRIC.fullmatch(str(metric)) is not None


def score_counts(
    metric: str,
    correct: np.ndarray,
    predicted: np.ndarray,
    actual: np.ndarray,
    *,
    positive: int = 1,
) -> np.ndarray:
    """Return scikit-learn's value of `metric`, for which `has_closed_form` holds.

    Args:
        correct, predicted, actual: `[..., classes]`, the diagonal of a confusion matrix, its column
            sums and its row sums.
        positive: The index of the class that a metric of two classes is about.
    """
    total = actual.sum(-1)
    if metric == "accuracy":
        return correct.sum(-1) / total
    if metric == "balanced_accuracy":
        return _divide(correct, actual).sum(-1) / (actual > 0).sum(-1)
    if metric == "matthews_corrcoef":
        covariance = correct.sum(-1) * total - (predicted * actual).sum(-1)
        variances = (total**2 - (predicted**2).sum(-1)) * (total**2 - (actual**2).sum(-1))
        return _divide(covariance, np.sqrt(np.maximum(variances, 0)))
    name, _, average = metric.partition("_")
    both = predicted + actual
    by_class = _divide(correct, {"f1": both / 2, "jaccard": both - correct, "recall": actual}[name])
    if not average:
        return by_class[..., positive]
    weights = both > 0 if average == "macro" else actual
    return (by_class * weights).sum(-1) / weights.sum(-1)


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return 0 where `denominator` is, as scikit-learn does by default."""
    return numerator / np.where(denominator > 0, denominator, np.inf)
