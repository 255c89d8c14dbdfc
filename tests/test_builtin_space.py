"""The wide space as a dict, and the pretrained prior of a modified copy of it."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import loguniform
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Lasso
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from xgboost import XGBClassifier

from jaxhpo import Categorical, Float, Int, JaxhpoError, SearchCV, builtin_space
from jaxhpo.policies.pretrained.conditioning import create_family_prior
from jaxhpo.policies.pretrained.prior import MetaFeatures
from jaxhpo.policies.pretrained.weights import load_shipped_weights
from jaxhpo_envs.evaluation.setup import resolve_space
from jaxhpo_envs.families import get_estimator_family

OPTIONS = {"cv": "holdout", "random_state": 0, "refit": False}


def create_space_and_prior(model, spec):
    space, meta_features = resolve_space(model, spec, None), MetaFeatures(2000, 20, 2, "accuracy")
    prior_model = create_family_prior(
        load_shipped_weights(),
        get_estimator_family(model),
        "",
        space,
        meta_features,
        model.get_params(),
    )
    return space, prior_model


def test_unmodified_space_gives_the_same_search_and_study(binary, tmp_path):
    model = make_pipeline(StandardScaler(), XGBClassifier(max_depth=3, n_jobs=1))
    space = builtin_space(model)
    assert "xgbclassifier__max_depth" not in space
    assert space["xgbclassifier__n_estimators"] == Int(3, 4000, auto_size=True)
    results = [
        SearchCV(model, spec, max_trials=3, storage=storage, **OPTIONS).fit(*binary).cv_results_
        for spec, storage in [(None, tmp_path), (space, None), (space, tmp_path)]
    ]
    assert results[0]["params"] == results[1]["params"] == results[2]["params"]


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"tol": Float(1e-4, 1e-2)}, 1e-4),
        ({"C": Float(1, 30, log=True), "gamma": loguniform(1e-3, 0.1)}, 1e-3),
        ({"C": [10]}, 1e-4),
        ({"gamma": Float(1e-7, 100, log=True)}, 0.1),
        ({"C": Float(0.1, 100)}, 0.1),
        ({"gamma": [0.1, 1e-4, 1.0, 0.01], "class_weight": ["balanced"]}, 0.1),
    ],
    ids=["added", "narrowed", "fixed", "widened", "linear", "listed"],
)
def test_prior_of_a_modified_space_matches_that_of_the_wide_space(changes, tolerance):
    (wide_space, wide_prior), (space, modified_prior) = (
        create_space_and_prior(SVC(), None),
        create_space_and_prior(SVC(), builtin_space(SVC()) | changes),
    )
    points = np.random.default_rng(0).random((200, space.n_dims), np.float32)
    nearest = [
        {
            "C": params["C"],
            "gamma": np.clip(params["gamma"], 1e-4, 3),
            "class_weight": params["class_weight"],
        }
        for params in map(space.decode, points)
    ]
    expected = wide_prior.compute_outputs(np.array(list(map(wide_space.encode, nearest))))
    centres = np.array([space.encode(space.decode(point)) for point in points])
    errors = modified_prior.compute_outputs(centres) - expected
    assert expected[:, 0].std() > 0.25
    assert np.sqrt(np.mean(errors**2, axis=0)).max() < tolerance


def test_value_set_on_the_estimator_gives_the_prior_of_a_fixed_value():
    fixed_value_prior = create_space_and_prior(SVC(), builtin_space(SVC()) | {"C": [500]})[1]
    points = np.random.default_rng(0).random((9, 3), np.float32)
    expected = create_space_and_prior(SVC(C=500), None)[1].compute_outputs(points[:, 1:])
    np.testing.assert_allclose(fixed_value_prior.compute_outputs(points), expected, atol=1e-4)


@pytest.mark.parametrize("model", [SVC(), XGBClassifier(), RandomForestClassifier()], ids=type)
def test_papers_spaces_get_no_prior(model):
    assert create_space_and_prior(model, "paper")[1] is None


@pytest.mark.parametrize(
    ("changes", "is_refined"),
    [
        ({"reg_lambda": [7.0], "scale_pos_weight": [1, 5]}, True),
        ({"learning_rate": Float(0.2, 0.3), "reg_lambda": [7.0]}, False),
        ({"n_estimators": Int(3, 9, auto_size=True), "reg_lambda": [7.0]}, False),
    ],
)
def test_refinement_stays_within_the_ranges_that_the_user_chose(binary, changes, is_refined):
    model = XGBClassifier(max_depth=2)
    search = SearchCV(model, builtin_space(model) | changes, max_trials=12, **OPTIONS)
    results = search.fit(*binary).cv_results_
    assert set(results["param_reg_lambda"]) == {7.0}
    assert (results["param_learning_rate"].min() < 0.1) == is_refined


def test_user_start_value_is_the_first_trial(binary):
    space = builtin_space(SVC())
    space["gamma"] = replace(space["gamma"], start=3.0)
    search = SearchCV(SVC(), space, max_trials=2, **OPTIONS).fit(*binary)
    assert search.cv_results_["params"][0] == {"C": 3.0, "gamma": 3.0, "class_weight": None}


def test_changed_space_still_rescales_the_target(regression):
    space = builtin_space(SVR()) | {"C": Float(1, 10)}
    search = SearchCV(SVR(), space, max_trials=4, agent="random", **OPTIONS)
    assert search.fit(regression[0], 1e6 * regression[1]).best_score_ > 0.7


@pytest.mark.parametrize(
    ("model", "changes", "dropped"),
    [
        (RandomForestClassifier(), {"bootstrap": [False]}, {"max_samples"}),
        (RandomForestClassifier(), {"oob_score": Categorical([True])}, {"bootstrap"}),
        (XGBClassifier(), {"tree_method": ["exact"]}, {"colsample_bynode", "max_bin"}),
        (SVC(), {"kernel": ["linear"], "C": [1.0]}, {"gamma"}),
    ],
)
def test_fixed_value_drops_the_ranges_that_it_excludes(model, changes, dropped):
    spec = builtin_space(model) | changes
    for space_spec in (spec, [spec, spec]):
        assert spec.keys() - resolve_space(model, space_spec, None).names == dropped


def test_invalid_argument_is_named_in_the_error():
    for estimator, message in [(SVC, "such as SVC"), ("svc", "such as"), (Lasso(), "no built-in")]:
        with pytest.raises(JaxhpoError, match=message):
            builtin_space(estimator)
    with pytest.raises(JaxhpoError, match="same in every dict"):
        resolve_space(XGBClassifier(), [builtin_space(XGBClassifier()), {"max_depth": [1]}], None)
