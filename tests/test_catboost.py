"""CatBoost as a family, with the library's own estimators and with those that infer categories."""

import json
import threading
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from jaxhpo import SearchCV, load_model
from jaxhpo_envs.families import get_family
from jaxhpo_envs.pools import Cancelled, Control
from test_family_checkpoints import build_model, get_stages, make_fold, predict

catboost = pytest.importorskip("catboost")
pytestmark = pytest.mark.filterwarnings("ignore:.*(numba|optimze):UserWarning")

PARAMS = {"learning_rate": 0.3, "leaf_estimation_iterations": 2, "max_ctr_complexity": 2}
SEARCH_OPTIONS = {"agent": "random", "cv": 2, "n_jobs": 1, "random_state": 0, "max_trials": 2}


def create_model(n_classes, **params):
    task = "classification" if n_classes else "regression"
    return get_family("catboost").create_estimator(task, 1).set_params(**PARAMS | params)


def create_fold(seed, n_classes):
    fold = make_fold(seed, n_classes, seed & 1, seed & 2, seed & 4)
    for X in (fold.X, *fold.inputs) if seed & 1 else ():
        X["category"] = X["category"].fillna("t")
    return fold


@pytest.mark.parametrize("seed", [0, 3, 7])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_stages_and_truncated_models_equal_plain_fits(n_classes, seed):
    model, fold = create_model(n_classes, rsm=0.7, depth=3), create_fold(seed, n_classes)
    stages = get_stages(model, fold, sizes=(1, 4, 300))
    early_stages = next(stages), next(stages)
    for stage in early_stages:
        expected = clone(model).set_params(iterations=stage.size)
        expected.fit(fold.X, fold.y, sample_weight=fold.weights)
        built = build_model(early_stages[-1], stage.size)
        assert built.get_params() == expected.get_params()
        for stage_model, X in zip(stage.models, fold.inputs, strict=True):
            np.testing.assert_allclose(predict(stage_model, X), predict(expected, X), atol=1e-6)
            np.testing.assert_allclose(predict(built, X), predict(expected, X), atol=1e-6)
            assert built.predict(X).shape == (len(X),)


def test_a_cancelled_fit_raises_and_ends_its_thread():
    thread_count, control = threading.active_count(), Control()
    stages = get_stages(create_model(2), create_fold(0, 2), (1, 100_000), control)
    next(stages)
    control.cancel()
    with pytest.raises(Cancelled):
        next(stages)
    assert threading.active_count() == thread_count


@pytest.mark.parametrize("name", PARAMS)
def test_a_value_that_depends_on_the_round_count_disables_stages(name):
    params = {key: value for key, value in PARAMS.items() if key != name}
    assert get_stages(catboost.CatBoostRegressor(**params), create_fold(0, 0)) is None


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, PARAMS])
def test_search_scores_as_the_library_does_and_writes_no_files(params, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fold = create_fold(1, 2)
    model = catboost.CatBoostClassifier(iterations=10, cat_features=("category",), **params)
    search = SearchCV(model, {"depth": [2, 3]}, scoring="neg_log_loss", **SEARCH_OPTIONS)
    search.fit(fold.X, fold.y)
    assert list(tmp_path.iterdir()) == []
    assert search.best_estimator_.get_params() == model.get_params() | search.best_params_
    expected = clone(search.best_estimator_).set_params(verbose=False, allow_writing_files=False)
    scores = cross_val_score(expected, fold.X, fold.y, scoring="neg_log_loss", cv=2)
    assert search.best_score_ == pytest.approx(scores.mean())


@pytest.mark.slow
def test_search_encodes_undeclared_strings_and_chooses_the_rounds(table):
    frame = pd.read_csv(table)
    search = SearchCV(catboost.CatBoostRegressor(max_depth=3), **SEARCH_OPTIONS)
    search.fit(frame[["x", "city"]], frame["price"])
    fitted = search.best_estimator_[-1]
    assert fitted.get_cat_feature_indices() == [1]
    assert fitted.tree_count_ == search.best_params_["iterations"] < 1000
    assert "depth" not in search.best_params_


@pytest.mark.extended
@pytest.mark.parametrize("models", [["catboost"], ["catboost", "logistic_regression"]])
def test_a_run_saves_a_model_in_the_librarys_format(jaxhpo, table, models):
    frame = pd.read_csv(table).drop(columns="label")
    frame.assign(price=pd.qcut(frame["price"], 3, labels=list("abc"))).to_csv(table, index=False)
    options = "--max-trials", 2, "--cv", 2, "--json", "--out", (study := table.parent / "study")
    result = json.loads(jaxhpo("run", table, *(f"--model={m}" for m in models), *options).stdout)
    assert result["n_failed"] == 0
    model, frame = load_model(study), pd.read_csv(table)
    assert model.score(frame, frame["price"]) > 0.7
    assert jaxhpo("report", study).exit_code == 0
    if len(models) == 1:
        with zipfile.ZipFile(study / "model.skops") as archive:
            assert archive.read("member0.bin").startswith(b"CBM1")
            assert "catboost" in json.loads(archive.read("jaxhpo.json"))["versions"]
        assert model.core().n_features_in_ == model.encode(frame).shape[1]
        assert model.core().feature_names_ == list(model.encode(frame).columns)
        assert model.core().predict(model.encode(frame)).shape == (len(frame),)
