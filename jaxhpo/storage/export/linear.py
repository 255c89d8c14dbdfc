"""The predictions of linear models and support vector machines as nodes."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from jaxhpo.storage.export.encoders import Features
from jaxhpo.storage.export.graph import Tensor, concatenate
from jaxhpo.storage.export.links import compute_probabilities
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families.svc import build_pair_weights


def add_linear_model(features: Features, model: Any) -> Tensor:
    """Return the probabilities of a logistic regression `model`, or the values of a ridge."""
    coefficients = np.atleast_2d(model.coef_)
    scores = features.multiply(coefficients.T) + model.intercept_
    if not is_classifier(model):
        return scores
    # A model of n-grams is in float32, whose rounding near 1 a calibration can magnify.
    logits = scores.astype(coefficients.dtype)
    return compute_probabilities(logits, len(coefficients)).astype(np.float64)


def add_svm(features: Features, model: Any) -> Tensor:
    """Return the `decision_function` of the SVC `model`, or the values of an SVR."""
    if hasattr(model, "predict_proba"):
        raise JaxhpoError("probability=True is not supported")
    weights, pairs = build_pair_weights(model)
    if not len(weights):
        return features.columns.repeat_row(model.intercept_)
    margins = _add_kernel(features.matrix, model) @ weights + model.intercept_
    if len(model.intercept_) == 1:
        return margins
    first, second = np.eye(len(model.classes_))[pairs]
    sums = margins @ (first - second)
    votes = (margins >= 0).astype(np.float64) @ (first - second) + second.sum(axis=0)
    return votes + sums / ((sums.apply("Abs") + 1) * 3)


def _add_kernel(rows: Tensor, model: Any) -> Tensor:
    """Return the kernel matrix of `rows` and the support vectors of `model`."""
    # scikit-learn has no public attribute for the value that "scale" resolves to.
    vectors, gamma = model.support_vectors_, model._gamma
    if model.kernel == "rbf":
        norms = rows.reduce("SumSquare")
        extended = concatenate([rows, norms, norms * 0 + 1])
        factors = np.vstack([2 * vectors.T, -np.ones(len(vectors)), -(vectors**2).sum(axis=1)])
        return (extended @ (gamma * factors)).apply("Exp")
    if model.kernel == "linear":
        return rows @ vectors.T
    if model.kernel not in ("poly", "sigmoid"):
        raise JaxhpoError(f"kernel={model.kernel!r} is not supported")
    products = rows @ (gamma * vectors.T) + model.coef0
    return (
        products.apply("Pow", float(model.degree))
        if model.kernel == "poly"
        else products.apply("Tanh")
    )
