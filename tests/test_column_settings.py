"""Settings that refer to columns by position or name, and the arguments of the Auto classes."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from lightgbm import LGBMRegressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import root_mean_squared_error
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

from jaxhpo import AutoClassifier, AutoRegressor, SearchCV

ROW_COUNT = 400
OPTIONS = {"cv": 2, "n_jobs": 1, "agent": "grid", "random_state": 0}
DIRECTIONS = [0, 0, 0, 1, -1]
NAMED_DIRECTIONS = {"size": 1, "age [y]": -1}


@pytest.fixture(scope="module")
def houses():
    """The encoder would drop `id`, expand `day` and move `city` to the end."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "city": rng.choice(["Oslo", "Rome", "Bern"], ROW_COUNT),
            "id": np.arange(ROW_COUNT),
            "day": pd.Timestamp(2024, 1, 1)
            + pd.to_timedelta(rng.integers(300, size=ROW_COUNT), "D"),
            "size": rng.uniform(size=ROW_COUNT),
            "age [y]": rng.uniform(size=ROW_COUNT),
        }
    )
    y = 6 * (X["size"] - X["age [y]"] + (X["city"] == "Rome") + (X["day"].dt.day_of_week > 4))
    return X, y + rng.normal(size=ROW_COUNT)


def make_xgboost(**settings):
    return XGBRegressor(n_estimators=20, max_depth=3, **settings)


def make_lightgbm(**settings):
    return LGBMRegressor(
        n_estimators=20, learning_rate=0.3, min_child_samples=5, verbose=-1, **settings
    )


def make_histogram_booster(**settings):
    return HistGradientBoostingRegressor(max_iter=15, learning_rate=0.3, max_depth=3, **settings)


def make_forest(**settings):
    return RandomForestRegressor(5, random_state=0, **settings)


def fit_auto(estimator, space, X, y):
    return AutoRegressor([(estimator, space)], ensemble=1, **OPTIONS).fit(X, y)


def fit_search(estimator, space, X, y):
    return SearchCV(estimator, space, **OPTIONS).fit(X, y)


def compute_effect(model, X, column):
    """Return the change in each prediction when `column` increases by 0.05."""
    return model.predict(X.assign(**{column: X[column] + 0.05})) - model.predict(X)


def assert_monotone(model, X):
    for column, direction in NAMED_DIRECTIONS.items():
        effect = direction * compute_effect(model, X, column)
        assert effect.min() >= -1e-6 and effect.mean() > 0.1


@pytest.mark.parametrize(
    ("fit", "estimator"),
    [
        (fit_auto, make_xgboost(monotone_constraints=tuple(DIRECTIONS))),
        (fit_auto, make_lightgbm(monotone_constraints=DIRECTIONS)),
        (
            fit_auto,
            make_histogram_booster(monotonic_cst=NAMED_DIRECTIONS, categorical_features=["city"]),
        ),
        (fit_auto, DecisionTreeRegressor(monotonic_cst=DIRECTIONS, random_state=0)),
        (fit_search, make_xgboost(monotone_constraints=NAMED_DIRECTIONS)),
        (
            fit_search,
            make_xgboost(monotone_constraints="(0,0,0,1,-1)", feature_types=list("cqqqq")),
        ),
    ],
)
def test_monotone_constraints_follow_their_columns(houses, fit, estimator):
    X, y = houses
    model = fit(estimator, {}, X, y)
    assert_monotone(model, X)
    # Without the day of the week, the error is at least 2.5.
    assert root_mean_squared_error(y, model.predict(X)) < 2.2


@pytest.mark.parametrize("fit", [fit_auto, fit_search])
def test_searched_constraints_follow_their_columns(houses, fit):
    choices = [[0, 0, 0, -1, 1], DIRECTIONS]
    model = fit(make_forest(), {"monotonic_cst": choices}, *houses)
    assert DIRECTIONS in model.best_params_.values()
    assert_monotone(model, houses[0])
    assert root_mean_squared_error(houses[1], model.predict(houses[0])) < 2.2


def test_a_constrained_date_is_monotone_in_time(houses):
    X, y = houses
    model = fit_search(make_xgboost(monotone_constraints={"day": 1}), {}, X, y + X["day"].dt.month)
    rows = X.iloc[[0] * 300].assign(day=pd.date_range("2024-01-01", periods=300))
    steps = np.diff(model.predict(rows))
    assert steps.min() >= 0 and steps.sum() > 5


@pytest.mark.parametrize(
    "estimator",
    [
        make_xgboost(interaction_constraints=[["city", "age [y]"], ["day", "size"]]),
        make_xgboost(interaction_constraints="[[0, 4], [2, 3]]"),
        make_histogram_booster(interaction_cst=[{0, 4}, {2, 3}]),
    ],
)
def test_interaction_constraints_follow_their_columns(houses, estimator):
    X, y = houses
    model = fit_search(estimator, {}, X, y + 40 * X["size"] * (X["day"].dt.day_of_week > 4))
    effect = compute_effect(model, X, "size")
    in_bern, next_days = X.assign(city="Bern"), X.assign(day=X["day"] + pd.Timedelta(days=2))
    np.testing.assert_allclose(compute_effect(model, in_bern, "size"), effect, atol=1e-4)
    assert np.abs(compute_effect(model, next_days, "size") - effect).mean() > 0.5


def test_a_keyword_of_fit_follows_its_columns(houses):
    search = SearchCV(make_lightgbm(), {}, **OPTIONS).fit(*houses, categorical_feature=["city"])
    features = search.best_estimator_[-1].booster_.dump_model()["feature_infos"]
    assert [name for name, feature in features.items() if feature["values"]] == ["city"]


def test_feature_weights_follow_their_columns(houses):
    estimator = make_xgboost(feature_weights=[1, 1, 1, 0, 1], colsample_bynode=0.5)
    model = fit_search(estimator, {}, *houses)
    assert not compute_effect(model, houses[0], "size").any()
    assert compute_effect(model, houses[0], "age [y]").mean() < -0.1


def test_an_integer_column_can_be_declared_categorical(houses):
    X = houses[0].assign(size=10**7 + np.arange(ROW_COUNT) % 9)
    mask = [False, False, False, True, False]
    model = fit_search(make_histogram_booster(categorical_features=mask), {}, X, X["size"] % 2)
    estimator = model.best_estimator_[-1]
    assert list(estimator.feature_names_in_[estimator.is_categorical_]) == ["size"]
    assert model.score(X, X["size"] % 2) > 0.95


@pytest.mark.parametrize("is_routed", [False, True])
def test_calibration_passes_weights_to_auto_classifier(is_routed):
    X, y = np.random.default_rng(0).normal(size=(120, 2)), np.arange(120) % 2
    auto = AutoClassifier([(LogisticRegression(), {})], **OPTIONS)
    with sklearn.config_context(enable_metadata_routing=is_routed):
        if is_routed:
            auto.set_fit_request(sample_weight=True)
        calibrated = CalibratedClassifierCV(auto, cv=2).fit(X, y, sample_weight=1.0 + 8 * y)
    for member in calibrated.calibrated_classifiers_:
        assert member.estimator.predict_proba(X)[:, 1].mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(
    "labels",
    [
        pd.array([False, True], "boolean"),
        pd.array([2**60 + 1, 2**60 + 2], "Int64"),
    ],
)
@pytest.mark.parametrize(
    "model",
    [
        AutoClassifier([(LogisticRegression(), {})], **OPTIONS),
        SearchCV(LogisticRegression(), {}, **OPTIONS),
    ],
)
def test_nullable_labels_are_returned_as_given(labels, model):
    X = np.random.default_rng(0).normal(size=(60, 2))
    class_indices = (X.sum(axis=1) > 0).astype(int)
    X += 0.3 * class_indices[:, None]
    y = pd.Series(labels[class_indices])
    model.fit(X, y)
    assert model.score(X, pd.Series(labels[1 - class_indices])) == 0
    predictions = model.predict(X)
    assert predictions.dtype.kind == y.dtype.kind
    assert predictions.tolist() == y.tolist()
