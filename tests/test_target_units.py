"""A regression model does not depend on the unit of its target."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.base import clone
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import KFold
from sklearn.svm import SVR
from xgboost import XGBRegressor

from jaxhpo import SearchCV
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.fitter import Fitter
from jaxhpo_envs.evaluation.models import Rescaled
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Task
from jaxhpo_envs.evaluation.setup import needs_rescaling
from jaxhpo_envs.families import FAMILY_NAMES, get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.pools import Control
from jaxhpo_envs.preprocessing.targets import TargetUnit
from jaxhpo_envs.scoring.scorers import Scoring

REGRESSORS = [name for name in FAMILY_NAMES if get_family(name).classes[1]]


def create_problem(model, X, y):
    splits = list(KFold(3).split(X))
    return Problem(model, X, y, splits, Scoring.parse("rmse"), scales_target=True)


@pytest.mark.parametrize("name", REGRESSORS)
def test_scores_predictions_and_models_are_the_same_in_any_unit(name, regression):
    family, X, y = get_family(name), pd.DataFrame(regression[0]), regression[1]
    pipeline = build_pipeline(family, "regression", seed=0)
    params = {f"model__{family.size_param}": 8} if family.size_param else {}
    task = Task(params, Step(0), (8,) if params else (), min_score_to_cache=-math.inf)
    results = []
    for offset, scale in [(0, 1), (0, 1e-9), (0, 1e20), (1e9, 1), (-1e9, 1)]:
        problem = create_problem(pipeline, X, offset + scale * y)
        (train, valid), fitter = problem.splits[0], Fitter(problem, True, True, 1 << 30)
        fit = fitter.run(Control(), task)
        (n_iterations, measurement), *_ = fit.measurements.items()
        stored = fit.predictions[n_iterations]
        refit = replace(problem, X=X.iloc[train], y=problem.y[train]).refit(params, 1)
        for model in (fit.model.open().assemble(n_iterations), refit):
            difference = model.predict(X.iloc[valid]) - stored
            assert np.abs(difference).max() < 1e-5 * scale
        error = root_mean_squared_error(problem.y[valid], stored)
        assert measurement.value == pytest.approx(-error)
        results.append((stored - offset) / scale)
    np.testing.assert_allclose(results[1:3], [results[0]] * 2, atol=1e-6)
    errors = [root_mean_squared_error(y[valid], predictions) for predictions in results]
    assert errors == pytest.approx([errors[0]] * 5, rel=0.15)


@pytest.mark.parametrize("objective", ["count:poisson", "reg:gamma", "reg:tweedie"])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_positive_target_stays_positive(objective, offset, regression):
    X, y = regression[0], offset + np.exp(regression[1] / 2)
    model = create_problem(XGBRegressor(n_estimators=30, objective=objective), X, y).refit({}, 1)
    assert model.score(X, y) > 0.9


def test_target_unit_is_robust_to_one_outlier(regression):
    assert TargetUnit.from_target(np.append(1e6, regression[1])) == pytest.approx((0, 1), abs=0.2)


def test_skops_saves_the_wrapper_and_it_can_be_fitted_again(regression):
    X, y = regression
    model = Rescaled(SVR()).fit(X, y * 1e-9)
    loaded = skops.io.loads(skops.io.dumps(model), trusted=[Rescaled])
    assert loaded.n_features_in_ == 5
    np.testing.assert_array_equal(loaded.predict(X), clone(model).fit(X, y * 1e-9).predict(X))


@pytest.mark.parametrize(
    ("model", "scale", "is_wrapped"),
    [(XGBRegressor(), 1e5, False), (XGBRegressor(), 1e-6, True), (SVR(), 1e5, True)],
)
def test_built_in_space_rescales_only_an_out_of_range_target(model, scale, is_wrapped, regression):
    X, y = regression[0], scale * regression[1]
    search = SearchCV(model, max_trials=2, cv=2, random_state=0).fit(X, y)
    assert isinstance(search.best_estimator_, Rescaled) == is_wrapped
    assert min(search.best_score_, search.score(X, y)) > 0.6


def test_user_values_in_the_target_unit_disable_rescaling(regression):
    y = 1e5 * regression[1]
    assert not needs_rescaling(SVR(), {"C": [1e5]}, y)
    assert not needs_rescaling(SVR(epsilon=1e3), None, y)
