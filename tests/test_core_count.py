"""A seeded result must not depend on the number of cores."""

import math

import numpy as np
import pytest
from sklearn.datasets import make_regression
from sklearn.linear_model import Ridge
from xgboost import XGBRegressor

from jaxhpo_envs.evaluation.refitting import refit_configurations
from jaxhpo_envs.evaluation.setup import make_problem


@pytest.mark.parametrize(
    "model", [Ridge(), XGBRegressor(n_estimators=2, subsample=0.7, max_bin=16)]
)
def test_refit_predictions_are_identical_on_one_and_two_cores(model):
    X, y = make_regression(400, 200, noise=10.0, random_state=0)
    problem = make_problem(model, X, y)
    (expected,), (actual,) = (
        refit_configurations(problem, [{}], core_count, math.inf, X) for core_count in (1, 2)
    )
    np.testing.assert_equal(actual.outputs, expected.outputs)
