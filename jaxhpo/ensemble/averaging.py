"""Averaging several fitted models."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from jaxhpo.ensemble.inference import TablePredictor, compute_output
from jaxhpo_envs.evaluation.models import DefaultScoreMixin, find_final_estimator
from jaxhpo_envs.spaces import Params


class Averaged(TablePredictor, DefaultScoreMixin, BaseEstimator):
    """The mean of fitted models: of their values, probabilities or margins, or else their vote."""

    def __init__(self, estimators: Sequence[Any]) -> None:
        self.estimators = estimators

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Averaged:
        for estimator in self.estimators:
            estimator.fit(X, y, **fit_params)
        return self

    def predict(self, X: Any) -> np.ndarray:
        if not is_classifier(self):
            return self._compute_mean("predict", X)
        if hasattr(self, "predict_proba"):
            return self.classes_[self.predict_proba(X).argmax(axis=1)]
        if hasattr(self, "decision_function"):
            return self.convert_margins_to_labels(self.decision_function(X))
        votes = sum(
            compute_output(model, "predict", X)[:, None] == self.classes_
            for model in self.estimators
        )
        return self.classes_[np.argmax(votes, axis=1)]

    @available_if(lambda self: all(hasattr(model, "predict_proba") for model in self.estimators))
    def predict_proba(self, X: Any) -> np.ndarray:
        return self._compute_mean("predict_proba", X)

    @available_if(
        lambda self: all(hasattr(model, "decision_function") for model in self.estimators)
    )
    def decision_function(self, X: Any) -> np.ndarray:
        return self._compute_mean("decision_function", X)

    def convert_margins_to_labels(self, margins: np.ndarray) -> np.ndarray:
        return self.classes_[margins.argmax(1) if margins.ndim > 1 else (margins > 0) * 1]

    def _compute_mean(self, method: str, X: Any) -> Any:
        return sum(compute_output(model, method, X) for model in self.estimators) / len(
            self.estimators
        )

    def __getattr__(self, name: str) -> Any:
        if name not in ("classes_", "n_features_in_", "feature_names_in_"):
            raise AttributeError(name)
        return getattr(self.estimators[0], name)

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimators[0])


def assign_member_seeds(estimator: Any, members: Sequence[Params]) -> list[Params]:
    """Return `members` with distinct seeds, so that their errors are less correlated."""
    prefix, final_estimator = find_final_estimator(estimator)
    if len(members) == 1 or not isinstance(
        seed := final_estimator.get_params().get("random_state"), Integral
    ):
        return list(members)
    name = f"{prefix}random_state"
    return [{name: (int(seed) + index) % 2**31} | params for index, params in enumerate(members)]
