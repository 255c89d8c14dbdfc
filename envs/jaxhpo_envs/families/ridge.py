"""Linear regression with an L2 penalty."""

from typing import Any, ClassVar

import numpy as np

from jaxhpo_envs.families.base import Family
from jaxhpo_envs.spaces import Params


class Ridge(Family):
    name = "ridge"
    library = "sklearn.linear_model"
    classes = ("", "Ridge")
    encoding = "scaled"
    ngram_settings: ClassVar[Params] = {}
    time_exponent = 1.0
    prior_mean_score, cell_seconds = -1.2, 3e-8
    additional_start_params = ({"alpha": 300.0},)

    def compute_output(self, model: Any, method: str, X: Any) -> Any:
        return np.asarray(X @ model.coef_) + model.intercept_


FAMILY = Ridge()
