"""Precomputed predictions with an estimator's interface, for scikit-learn's scorers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import xlogy
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin


class PredictedClasses(ClassifierMixin, BaseEstimator):
    """A classifier that returns the precomputed `probabilities` for any input."""

    def __init__(self, probabilities: np.ndarray, classes: np.ndarray, labels: Any = None) -> None:
        self.probabilities, self.labels = probabilities, labels
        self.classes = self.classes_ = classes

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.probabilities

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return np.log(self.probabilities)

    def predict(self, X: Any) -> np.ndarray:
        return self.classes[self.probabilities.argmax(1)] if self.labels is None else self.labels

    def compute_losses(self, y: np.ndarray) -> np.ndarray:
        """Return the log-loss for each label in `y`; 0 for a label that is not in `classes`."""
        class_indices = np.minimum(np.searchsorted(self.classes, y), len(self.classes) - 1)
        eps = np.finfo(self.probabilities.dtype).eps
        probability = np.clip(self.probabilities[np.arange(len(y)), class_indices], eps, 1 - eps)
        return -xlogy((self.classes[class_indices] == y).astype(probability.dtype), probability)


class PredictedMargins(ClassifierMixin, BaseEstimator):
    """A classifier that returns the precomputed `margins` and `labels` for any input."""

    def __init__(self, margins: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> None:
        self.margins, self.labels = margins, labels
        self.classes = self.classes_ = classes

    def decision_function(self, X: Any) -> np.ndarray:
        return self.margins

    def predict(self, X: Any) -> np.ndarray:
        return self.labels


class PredictedValues(RegressorMixin, BaseEstimator):
    """A regressor that returns the precomputed `values` for any input."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def predict(self, X: Any) -> np.ndarray:
        return self.values

    def compute_losses(self, y: np.ndarray) -> np.ndarray:
        return np.square(self.values - y.astype(np.float64))


def wrap_predictions(output: np.ndarray, classes: np.ndarray | None) -> Any:
    """Wrap `output` as a model. With `classes`, a vector is the second class's probability."""
    if classes is None:
        return PredictedValues(output)
    return PredictedClasses(expand_binary_probabilities(output), classes)


def expand_binary_probabilities(output: np.ndarray) -> np.ndarray:
    """Return `output` with a column for each class. A vector is the second class's probability."""
    return np.column_stack([1 - output, output]) if output.ndim == 1 else output


def _predict_labels(model: Any, margins: np.ndarray) -> np.ndarray:
    """Return the result of `model.predict` from `margins`, without evaluating an SVC again."""
    if hasattr(model, "convert_margins_to_labels"):
        return model.convert_margins_to_labels(margins)
    # With several classes, an SVC's margin is its count of votes, off by less than a half.
    return model.classes_[margins.round().argmax(1) if margins.ndim > 1 else (margins > 0) * 1]


def _call_method(model: Any, method: str, X: Any) -> Any:
    return getattr(model, method)(X)


def compute_model_outputs(
    model: Any, X: Any, compute_output: Callable[[Any, str, Any], Any] = _call_method
) -> dict[str, np.ndarray]:
    """Return every output of the built-in `model` on `X` that a scorer can request, by name.

    `compute_output` takes `model`, the name of one of its methods and `X`, and calls that method.
    """
    if hasattr(model, "predict_proba"):
        probabilities = compute_output(model, "predict_proba", X)
        labels = (
            {"labels": model.convert_probabilities_to_labels(probabilities)}
            if hasattr(model, "convert_probabilities_to_labels")
            else {}
        )
        return {"classes": model.classes_, "chances": probabilities, **labels}
    if hasattr(model, "decision_function"):
        margins = compute_output(model, "decision_function", X)
        return {
            "classes": model.classes_,
            "margins": margins,
            "labels": _predict_labels(model, margins),
        }
    return {"values": compute_output(model, "predict", X)}
