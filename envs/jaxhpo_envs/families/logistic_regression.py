"""Logistic regression."""

import math
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from jaxhpo_envs.families.base import Family
from jaxhpo_envs.spaces import Params


class LogisticRegression(Family):
    """scikit-learn has `alpha`, which is 1 / `C`, and is to remove `C` in 1.14."""

    name = "logistic_regression"
    library = "sklearn.linear_model"
    classes = ("LogisticRegression", "")
    encoding = "scaled"
    # With tens of thousands of features, this reaches the loss of L-BFGS in a third of the time.
    ngram_settings: ClassVar[Params] = {"solver": "newton-cg", "tol": 1e-3}
    prior_mean_score, cell_seconds = -1.2, 1.5e-7
    additional_start_params = ({"C": 0.03},)
    keyword_params = frozenset({"C"})

    def get_pinned_params(self, user_params: Params) -> Params:
        return {"C": None} | user_params if "alpha" in user_params else user_params

    def migrate_params(self, params: Params, is_classifier: bool) -> Params:
        return params | {"C": 1.0} if params.get("C") == "deprecated" else params

    def resolve_renamed_param(self, model: Any, name: str, value: Any) -> tuple[str, Any]:
        if name != "C" or "C" in model.get_params():
            return name, value
        return "alpha", 1 / value if isinstance(value, Real) and float(value) > 0 else math.nan

    def compute_output(self, model: Any, method: str, X: Any) -> Any:
        from scipy.special import expit, softmax

        from jaxhpo_envs.families.predictions import expand_binary_probabilities

        if method != "predict_proba":
            return super().compute_output(model, method, X)
        logits = np.asarray(X @ model.coef_.T) + model.intercept_
        if logits.shape[1] > 1:
            return softmax(logits, axis=1)
        return expand_binary_probabilities(expit(logits[:, 0]))


FAMILY = LogisticRegression()
