"""One fit yields a stage for each checkpoint, and each equals the plain fit of its size."""

import pickle
import threading

import numpy as np
import pandas as pd
import pytest
import skops.io
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from xgboost import XGBRegressor

from jaxhpo_envs.families import get_estimator_family, get_family
from jaxhpo_envs.families.stages import Cache, Fold, Request
from jaxhpo_envs.network import NetworkClassifier, NetworkRegressor
from jaxhpo_envs.pools import Cancelled, Control

SIZES = (1, 4, 11)
BOOSTERS = ["lightgbm", "hist_gradient_boosting"]
CHOICES = {
    "lightgbm": {
        "subsample": [0.6, 1.0],
        "subsample_freq": [1, 3],
        "colsample_bytree": [0.5, 1.0],
        "num_leaves": [4, 31],
        "min_child_samples": [2, 20],
        "min_data_per_group": [5],
        "extra_trees": [False, True],
        "max_bin": [15, 255],
        "n_jobs": [1],
    },
    "hist_gradient_boosting": {
        "max_features": [0.5, 1.0],
        "max_leaf_nodes": [4, 12],
        "min_samples_leaf": [2, 20],
        "max_bins": [15, 255],
        "early_stopping": ["auto", False],
    },
}
REGRESSION_CHOICES = {
    "lightgbm": {"objective": [None, "l1", "poisson", "quantile", "tweedie"]},
    "hist_gradient_boosting": {"loss": ["squared_error", "absolute_error", "poisson"]},
}


def make_fold(seed, n_classes, has_categories=False, has_missing=False, has_weights=False):
    """Return 200 training rows, and 100 validation rows that have an unseen category."""
    rng = np.random.default_rng(seed)
    X, codes = rng.normal(size=(300, 5)), rng.integers(6, size=300)
    y = np.exp((X[:, 0] + X[:, 1] * X[:, 2] + codes % 3 + rng.normal(size=300)) / 3)
    if n_classes:
        edges = np.quantile(y, np.linspace(0, 1, n_classes + 1)[1:-1])
        y = np.array(list("dbca"))[np.digitize(y, edges)]
    if has_missing:
        X[:, :2][rng.random((300, 2)) < 0.15] = np.nan
        X[250:260, 2] = np.nan
    if has_categories:
        codes[290:], codes[:: 17 if has_missing else 300] = 6, -1
        category = pd.Categorical.from_codes(codes, list("tuvwxyz"))
        X = pd.DataFrame(X).add_prefix("x").assign(category=category)
    weights = rng.uniform(0.2, 2, 200) if has_weights else None
    return Fold(seed, X[:200], y[:200], weights, [X[200:], X[:200]], 0)


def get_stages(model, fold, sizes=SIZES, control=None):
    family = get_estimator_family(model)
    assert family.supports_params(model, model.get_params(deep=False))
    request = Request(fold, sizes, 0, False, Cache(1), control or Control(), 1 << 30)
    return family.stages(clone(model), request)


def predict(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def build_model(stage, size):
    model, saved = pickle.loads(pickle.dumps(stage.build()))
    get_estimator_family(model).attach(model, saved)
    get_estimator_family(model).truncate(model, size)
    return model


def assert_stages_equal_plain_fits(model, fold):
    stages = list(get_stages(model, fold))
    assert tuple(stage.size for stage in stages) == SIZES
    for stage in stages:
        expected = clone(model).set_params(**{get_estimator_family(model).size_param: stage.size})
        expected.fit(fold.X, fold.y, sample_weight=fold.weights)
        built = build_model(stages[-1], stage.size)
        assert built.get_params() == expected.get_params()
        for stage_model, X in zip(stage.models, fold.inputs, strict=True):
            np.testing.assert_array_equal(predict(stage_model, X), predict(expected, X))
            np.testing.assert_array_equal(stage_model.predict(X), expected.predict(X))
            np.testing.assert_array_equal(predict(built, X), predict(expected, X))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("name", BOOSTERS)
def test_stages_and_truncated_models_equal_plain_fits(name, n_classes, seed):
    rng = np.random.default_rng([seed, n_classes])
    task_choices = {"class_weight": [None, "balanced"]} if n_classes else REGRESSION_CHOICES[name]
    choices = CHOICES[name] | task_choices
    params = {param: values[rng.integers(len(values))] for param, values in choices.items()}
    model = get_family(name).create_estimator("classification" if n_classes else "regression", seed)
    fold = make_fold(seed, n_classes, seed & 1, seed & 2, seed & 4)
    assert_stages_equal_plain_fits(model.set_params(**params), fold)


@pytest.mark.parametrize(
    "params",
    [
        {"min_child_samples": 500},
        {"min_split_gain": 8, "colsample_bytree": 0.2},
        {"boosting_type": "goss", "learning_rate": 0.4},
    ],
    ids=["no splits", "some rounds without a split", "goss"],
)
def test_lightgbm_special_cases_equal_plain_fits(params):
    model = LGBMRegressor(random_state=0, n_jobs=1, verbose=-1, **params)
    assert_stages_equal_plain_fits(model, make_fold(0, 0))


def test_lightgbm_stages_on_sparse_rows_equal_plain_fits():
    fold = make_fold(0, 2)
    X_train, X_valid = (sparse.csr_matrix(X.clip(0)) for X in (fold.X, fold.inputs[0]))
    model = LGBMClassifier(random_state=0, n_jobs=1, verbose=-1)
    assert_stages_equal_plain_fits(model, Fold(0, X_train, fold.y, None, [X_valid], 0))


def test_xgboost_stage_applies_constraints_by_feature_name():
    fold = make_fold(0, 0, has_categories=True)
    model = XGBRegressor(n_estimators=4, enable_categorical=True, monotone_constraints={"x0": -1})
    (stage,) = get_stages(model, fold, [4])
    expected = model.fit(fold.X, fold.y).predict(fold.inputs[0])
    np.testing.assert_allclose(stage.models[0].predict(fold.inputs[0]), expected, rtol=1e-6)
    assert build_model(stage, 4).get_booster().feature_names == list(fold.X.columns)


@pytest.mark.parametrize(
    ("model", "n_rows"),
    [
        (LGBMClassifier(boosting_type="dart"), 200),
        (LGBMClassifier(boosting_type="rf"), 200),
        (LGBMRegressor(objective=lambda y, output: (output - y, np.ones(len(y)))), 200),
        (HistGradientBoostingClassifier(early_stopping=True), 200),
        (HistGradientBoostingRegressor(), 10_001),
    ],
)
def test_no_stages_where_they_could_differ_from_the_plain_fit(model, n_rows):
    X, y = np.zeros((n_rows, 1)), np.arange(n_rows) % 2
    assert get_stages(model, Fold(0, X, y, None, [X], 0)) is None


@pytest.mark.parametrize("name", BOOSTERS)
def test_cancellation_ends_the_fit_between_checkpoints(name):
    control, threads_before = Control(), set(threading.enumerate())
    model = get_family(name).create_estimator("regression", 0)
    stages = get_stages(model, make_fold(0, 0), (2, 10**9), control)
    assert next(stages).size == 2
    control.cancel()
    with pytest.raises(Cancelled):
        next(stages)
    assert set(threading.enumerate()) <= threads_before


@pytest.mark.slow
@pytest.mark.parametrize("name", BOOSTERS)
def test_unfinished_fit_builds_a_model_with_the_types_of_a_plain_fit(name):
    fold, family = make_fold(0, 3, has_categories=True), get_family(name)
    model = family.create_estimator("classification", 0).set_params(**{family.size_param: 2})
    threads_before = set(threading.enumerate())
    stages = get_stages(model, fold, (2, 10**9))
    stage = next(stages)
    stages.close()
    assert set(threading.enumerate()) <= threads_before
    built, expected = build_model(stage, 2), model.fit(fold.X, fold.y)
    assert vars(built).keys() == vars(expected).keys()
    expected_types = skops.io.get_untrusted_types(data=skops.io.dumps(expected))
    loaded = skops.io.loads(skops.io.dumps(built), trusted=expected_types)
    np.testing.assert_array_equal(predict(loaded, fold.X), predict(expected, fold.X))


@pytest.mark.parametrize("name", BOOSTERS)
def test_invalid_hyperparameter_raises_from_the_stages(name):
    model = get_family(name).create_estimator("regression", 0).set_params(learning_rate=-1)
    with pytest.raises(Exception, match="learning_rate"):
        list(get_stages(model, make_fold(0, 0)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator_class", "n_classes"), [(NetworkClassifier, 2), (NetworkRegressor, 0)]
)
def test_network_reports_epochs_and_ends_with_the_plain_fit(estimator_class, n_classes):
    model = estimator_class(width=16, depth=2, epochs=400, random_state=0)
    fold = make_fold(0, n_classes, has_weights=True)
    *checkpoints, final_stage = get_stages(model, fold, ())
    epochs = [stage.checkpoint_iteration for stage in checkpoints]
    assert len(epochs) == 6
    assert epochs == sorted(set(epochs))
    assert 0 < epochs[0] < epochs[-1] < 400
    assert all(len(stage.models) == len(stage.inputs) == 1 for stage in checkpoints)
    assert final_stage.checkpoint_iteration is None

    X = fold.inputs[0]
    expected = predict(model.fit(fold.X, fold.y, fold.weights), X)
    np.testing.assert_array_equal(predict(final_stage.models[0], X), expected)
    errors = [np.abs(predict(stage.models[0], X) - expected).mean() for stage in checkpoints]
    assert 0 < errors[-1] < errors[0] / 2
