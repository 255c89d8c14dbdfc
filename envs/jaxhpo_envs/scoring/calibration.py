"""Calibration of a classifier's outputs, with a few coefficients fitted on validation rows.

The logits are a weighted sum of features of the outputs and the log class priors. An uninformative
model gets a weight of 0, and so predicts the priors.
"""

from typing import Any

import numpy as np

MIN_PROBABILITY = 1e-6
# A sample suffices to fit so few coefficients.
_MAX_SAMPLE_CELLS = 40_000


def compute_logit_features(
    output: np.ndarray, is_margin: bool, columns: np.ndarray, n_classes: int
) -> list[np.ndarray]:
    """Return `[rows, n_classes]` features of `output`, which has the class indices `columns`."""
    output = np.asarray(output, np.float32)
    if not is_margin:
        parts = [np.log(np.maximum(output, np.float32(MIN_PROBABILITY)))]
    elif output.ndim == 1:
        parts = [np.column_stack([-output, output]), np.zeros((len(output), 2), np.float32)]
    else:
        # An SVC's margin is its count of votes, plus its summed confidence squashed below a third.
        votes = output.round()
        squashed = (3 * (output - votes)).clip(-0.999, 0.999)
        parts = [squashed / (1 - np.abs(squashed)) / output.shape[1], votes - votes.max(1)[:, None]]
    if len(columns) < n_classes:
        for index, part in enumerate(parts):
            parts[index] = np.repeat(part.min(axis=1, keepdims=True) - 5, n_classes, axis=1)
            parts[index][:, columns] = part
    return parts


def pad_columns(probabilities: np.ndarray, labels: Any, classes: np.ndarray) -> np.ndarray:
    """Return `probabilities`, from a model fitted on `labels`, with a column for each class."""
    if len(classes) == probabilities.shape[1] > 2:
        return probabilities
    columns = np.searchsorted(classes, np.unique(labels))
    padded = np.zeros((len(probabilities), len(classes)), probabilities.dtype)
    padded[:, columns] = probabilities[:, : len(columns)]
    return padded


def apply_calibration(parts: list[np.ndarray], class_priors: Any, coefficients: Any) -> np.ndarray:
    """Return the probabilities for the logit features `parts` under `coefficients`."""
    *weights, prior_weight = np.asarray(coefficients, np.float32)
    logits = prior_weight * np.log(np.asarray(class_priors, np.float32))
    for weight, part in zip(weights, parts, strict=True):
        logits = logits + weight * part
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def fit_calibration(
    parts: list[np.ndarray], class_priors: Any, y: np.ndarray, weights: Any
) -> list:
    """Return the coefficients of `parts` that minimize the log-loss of the class indices `y`."""
    from scipy.optimize import minimize

    rows = slice(None, None, 1 + parts[0].size // max(_MAX_SAMPLE_CELLS, 2000 * len(class_priors)))
    y, log_priors = y[rows], np.log(class_priors)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)[rows]
    weights = weights / (weights.sum() or 1.0)
    # With the class axis first, sums over classes are fast.
    features = np.stack([part[rows].T for part in parts]).astype(float)
    features = np.concatenate([features, np.broadcast_to(log_priors[:, None], features[:1].shape)])
    # As in Platt scaling, one row of label smoothing keeps the fit finite on separable data.
    smoothing = 1 / (len(y) + 1)
    target_moments = (1 - smoothing) * features[:, y, np.arange(len(y))] @ weights
    target_moments += smoothing * (np.asarray(class_priors) @ features) @ weights

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.tensordot(coefficients, features, 1)
        max_logits = logits.max(axis=0)
        probabilities = np.exp(logits - max_logits)
        total = probabilities.sum(axis=0)
        gradient = np.tensordot(features, probabilities * (weights / total), 2) - target_moments
        return (max_logits + np.log(total)) @ weights - coefficients @ target_moments, gradient

    start, bounds = [1.0] + [0.0] * len(parts), [(0, 50)] * len(parts) + [(-5, 5)]
    options = {"maxiter": 20, "ftol": 1e-6}
    return minimize(compute_loss, start, jac=True, bounds=bounds, options=options).x.tolist()


def estimate_class_priors(y: np.ndarray, n_classes: int, weights: Any) -> np.ndarray:
    """Return the smoothed, weighted frequency of each class index in `y`."""
    weights = None if weights is None else weights / np.mean(weights)
    counts = np.bincount(y, weights, n_classes) + 0.5
    return counts / counts.sum()
