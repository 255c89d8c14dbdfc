"""Searches with `fit_device="gpu"`. Without a GPU, the GPU process uses JAX's CPU device."""

import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from xgboost import XGBClassifier, XGBRegressor

from jaxhpo import AutoClassifier, Float, JaxhpoError, SearchCV, load_model
from jaxhpo.storage.database import Study
from jaxhpo_envs.evaluation import gpu, gpu_pool
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.network import NetworkClassifier, NetworkRegressor
from jaxhpo_envs.pools import Control, LocalPool, child
from processes import is_gone, wait_until

pytestmark = pytest.mark.slow

MAX_DEPTH = 3
SPACE = {"max_depth": [2, 3], "n_estimators": [3, 11], "max_bin": [32, 256]}


@pytest.fixture(autouse=True)
def gpu_process(monkeypatch):
    """A dict with the GPU process's "pid". Its "max_depth" limits the trainer, to compile less."""
    if gpu.get_free_gpu_bytes(0) is None:
        monkeypatch.setattr(gpu_pool, "PLATFORM", "cpu")
    state, find_gpu_error = {"max_depth": MAX_DEPTH}, gpu_pool.GpuPool.find_gpu_error

    def limit_depth(job, control, max_depth):
        from jaxhpo_envs.boosting import params

        params.MAX_DEPTH = max_depth
        return os.getpid()

    def initialize_process(pool):
        error, slot = find_gpu_error(pool), pool.slots[0]
        state["pid"] = slot.call(limit_depth, state["max_depth"], timeout=None, control=Control())
        return error

    monkeypatch.setattr(gpu_pool.GpuPool, "find_gpu_error", initialize_process)
    return state


def search_grid(estimator, space, rows, fit_device="gpu", sample_weight=None, **settings):
    settings = {"cv": 2, "n_jobs": 1, "random_state": 0, "agent": "grid"} | settings
    search = SearchCV(estimator, space, fit_device=fit_device, **settings)
    return search.fit(*rows, sample_weight=sample_weight)


def assert_same_scores(actual, expected, key="mean_test_score"):
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    np.testing.assert_allclose(actual.cv_results_[key], expected.cv_results_[key], rtol=1e-4)


def read_workers(study_directory):
    with Study.open(study_directory) as study:
        return [worker.split()[0] for (worker,) in study.fetch_rows("SELECT worker FROM fits")]


def test_batched_fits_match_xgboost_which_also_fits_the_unsupported(binary, gpu_process, tmp_path):
    space = SPACE | {"max_depth": [2, 3, 4], "grow_policy": ["depthwise", "lossguide"]}
    arguments, weights = (XGBClassifier(max_depth=2), space, binary), 1 + binary[1]
    settings = {"scoring": "neg_log_loss", "return_train_score": True, "sample_weight": weights}
    with warnings.catch_warnings(action="error", category=UserWarning):
        search = search_grid(*arguments, storage=tmp_path, **settings)
    expected = search_grid(*arguments, "cpu", **settings)

    assert_same_scores(search, expected)
    assert_same_scores(search, expected, "mean_train_score")
    assert (search.fit_device_, expected.fit_device_) == ("gpu", "cpu")
    with Study.open(tmp_path) as study:
        for number, worker in study.fetch_rows("SELECT trial, worker FROM fits"):
            params = search.cv_results_["params"][number]
            is_supported = params["max_depth"] <= MAX_DEPTH and params["grow_policy"] == "depthwise"
            assert worker.startswith("gpu") == is_supported
        assert study.get_metadata("fit_device") == "gpu"
    wait_until(lambda: is_gone(gpu_process["pid"]))


@pytest.mark.extended
@pytest.mark.parametrize("objective", ["multi:softprob", "reg:squarederror", "count:poisson"])
def test_batched_scores_match_xgboost_for_other_objectives(objective):
    X = np.random.default_rng(0).normal(size=(2000, 4))
    X, y = X[:, 1:], X.sum(1) / 2
    if objective == "multi:softprob":
        # Hessians often sum to exactly 1, where rounding would decide whether a split is valid.
        estimator = XGBClassifier(max_depth=2, min_child_weight=0.9)
        y = np.digitize(y, [-0.5, 0.5]) * 4 + 1
    else:
        estimator, y = XGBRegressor(max_depth=2, objective=objective), np.round(np.exp(y))
    scoring = "neg_log_loss" if objective == "multi:softprob" else "neg_mean_squared_error"
    search, expected = (
        search_grid(estimator, SPACE, (X, y), device, scoring=scoring) for device in ("gpu", "cpu")
    )
    assert search.fit_device_ == "gpu"
    assert_same_scores(search, expected)


@pytest.mark.extended
def test_seed_fixes_a_search_with_sampling_on_any_number_of_slots(binary, monkeypatch):
    estimator = XGBClassifier(max_depth=2, subsample=0.7, colsample_bynode=0.5, random_state=1)
    expected = search_grid(estimator, SPACE, binary, scoring="neg_log_loss")
    monkeypatch.setattr(gpu_pool, "SLOT_COUNT", 1)
    actual = search_grid(estimator, SPACE, binary, scoring="neg_log_loss", n_jobs=2)
    scores = [list(search.cv_results_["mean_test_score"]) for search in (actual, expected)]
    assert scores[0] == scores[1]


def test_search_continues_on_the_cpu_after_the_gpu_process_crashes(binary, gpu_process):
    def exit_in_gpu_process(X, should_exit=False):
        if should_exit and child._job.is_batched:
            os._exit(1)
        return X

    pipeline = make_pipeline(FunctionTransformer(exit_in_gpu_process), XGBClassifier(max_depth=2))
    space = {"functiontransformer__kw_args": [{}, {"should_exit": True}]}
    space |= {f"xgbclassifier__{name}": values for name, values in SPACE.items()}
    with pytest.warns(UserWarning, match="crashed"):
        search = search_grid(pipeline, space, binary, return_train_score=True, refit=False)
    assert list(search.cv_results_["state"]) == ["complete"] * 16


@pytest.mark.extended
def test_out_of_memory_error_sends_only_that_fit_to_the_cpu(binary, tmp_path):
    def raise_in_gpu_process(X, should_raise=False):
        if should_raise and child._job.is_batched:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return X

    pipeline = make_pipeline(
        FunctionTransformer(raise_in_gpu_process), XGBClassifier(max_depth=2, n_estimators=3)
    )
    space = {"functiontransformer__kw_args": [{"should_raise": True}, {}]}
    with pytest.warns(UserWarning, match="Out of memory"):
        settings = {"return_train_score": True, "refit": False, "storage": tmp_path}
        search = search_grid(pipeline, space, binary, **settings)
    assert list(search.cv_results_["state"]) == ["complete"] * 2
    assert sorted(read_workers(tmp_path)) == ["gpu", "gpu", "worker", "worker"]


@pytest.mark.extended
def test_cpu_workers_fit_until_the_gpu_is_ready_outside_seeded_order(binary, tmp_path):
    def has_gpu_fits(trial):
        return read_workers(tmp_path).count("gpu") >= 6

    space = {"learning_rate": Float(0.01, 1, log=True), "n_estimators": [9]}
    settings = {"agent": "random", "time_budget": 600, "early_stop": False, "racing": True}
    settings |= {"storage": tmp_path, "callbacks": [has_gpu_fits], "return_train_score": True}
    with warnings.catch_warnings(action="error", category=UserWarning):
        search = search_grid(XGBClassifier(max_depth=2), space, binary, **settings)
    assert (search.stop_reason_, search.fit_device_) == ("callback", "gpu")
    assert read_workers(tmp_path)[0] == "worker"
    assert set(search.cv_results_["state"]) <= {"complete", "pruned"}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("convert", "params", "cause"),
    [
        (scipy.sparse.csr_array, {}, "X is a csr_array"),
        (np.asarray, {"multi_strategy": "multi_output_tree"}, "multi_strategy"),
    ],
)
def test_unsupported_model_is_fitted_on_the_cpu_with_a_warning(binary, convert, params, cause):
    with pytest.warns(UserWarning, match=cause):
        rows = convert(binary[0]), binary[1]
        search = search_grid(XGBClassifier(max_depth=2, **params), SPACE, rows)
    assert search.fit_device_ == "cpu"


@pytest.mark.extended
def test_blend_uses_the_batched_fold_models_beside_a_cpu_family(binary, tmp_path):
    models = [(XGBClassifier(max_depth=2), SPACE), (LogisticRegression(), {"C": [1e-6]})]
    settings = {"cv": 2, "max_trials": 6, "n_jobs": 1, "random_state": 0, "agent": "random"}
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = AutoClassifier(models, storage=tmp_path, fit_device="gpu", **settings).fit(*binary)
    assert model.fit_device_ == "gpu"
    assert set(read_workers(tmp_path)) == {"gpu", "worker"}
    assert model.members_[0]["model"] == "xgboost"
    assert log_loss(binary[1], model.predict_proba(binary[0])) < -model.valid_score_


def test_networks_of_any_shape_train_together_as_they_do_alone(binary, compilations):
    def fit_batched(params):
        model = NetworkClassifier(**settings | params)
        list(model.fit_in_chunks(*binary, is_batched=True))
        return model.predict_proba(binary[0])

    settings = {"epochs": 4, "dropout": 0.0, "learning_rate": 0.003, "random_state": 0}
    draws = [{"width": 8, "depth": 1}, {"width": 12, "depth": 3, "epochs": 2}]
    draws += [{"width": 8, "depth": 2, "dropout": 0.3}]
    expected = fit_batched(draws[-1])
    compilations.clear()
    with ThreadPoolExecutor(len(draws)) as executor:
        *results, with_dropout = executor.map(fit_batched, draws)
    assert compilations == []
    np.testing.assert_array_equal(with_dropout, expected)
    assert log_loss(binary[1], with_dropout) < np.log(2)
    for params, actual in zip(draws[:-1], results, strict=True):
        plain_model = NetworkClassifier(**settings | params).fit(*binary)
        np.testing.assert_allclose(actual, plain_model.predict_proba(binary[0]), atol=1e-3)


@pytest.mark.extended
def test_search_fits_networks_in_the_gpu_process(regression):
    estimator = NetworkRegressor(epochs=2, dropout=0.0, learning_rate=0.003, random_state=0)
    search, expected = (
        search_grid(estimator, {"width": [8], "depth": [1, 2]}, regression, device, refit=False)
        for device in ("gpu", "cpu")
    )
    assert search.fit_device_ == "gpu"
    assert_same_scores(search, expected)


@pytest.mark.extended
def test_command_reports_its_device_and_resumes_without_a_gpu(jaxhpo, table, gpu_process, tmp_path):
    gpu_process["max_depth"], study_directory = 6, tmp_path / "study"
    options = "--cv", "holdout", "--workers", 1, "--seed", 0, "--out", study_directory
    result = jaxhpo("run", table, "--fit-device", "gpu", "--max-trials", 3, *options)
    assert "The fits ran on the GPU." in result.stdout
    first_workers = read_workers(study_directory)

    report = json.loads(jaxhpo("resume", study_directory, "--max-trials", 5, "--json").stdout)
    assert (report["fit_device"], report["n_trials"], report["n_failed"]) == ("cpu", 5, 0)
    assert read_workers(study_directory)[len(first_workers) :] == ["worker"] * report["n_fits"]
    frame = pd.read_csv(table, keep_default_na=False)
    assert np.mean(load_model(study_directory).predict(frame) == frame["label"]) > 0.9


@pytest.mark.extended
def test_command_blends_batched_models_of_both_families(jaxhpo, binary, gpu_process, tmp_path):
    gpu_process["max_depth"], study_directory = 12, tmp_path / "study"
    frame = pd.DataFrame(binary[0]).add_prefix("x").assign(label=binary[1])
    frame.to_csv(table := tmp_path / "table.csv", index=False)
    options = "--model", "xgboost", "--model", "mlp", "--cv", "holdout", "--max-trials", 2, "--json"
    options += "--fit-device", "gpu", "--trial-timeout", 600, "--out", study_directory
    report = json.loads(jaxhpo("run", table, *options).stdout)
    assert report["best_by_model"].keys() == {"xgboost", "mlp"}
    assert set(read_workers(study_directory)) == {"gpu"}
    assert np.mean(load_model(study_directory).predict(frame) == frame["label"]) > 0.7


def test_estimator_fits_on_the_gpu_itself_if_jax_finds_none(binary, monkeypatch):
    monkeypatch.setattr(gpu_pool.GpuPool, "find_gpu_error", lambda pool: "JAX finds no GPU.")
    monkeypatch.setattr(gpu, "get_free_gpu_bytes", lambda ordinal: 1 << 34)
    monkeypatch.setattr(gpu, "find_xgboost_gpu_error", lambda: None)
    monkeypatch.setattr(xgboost, "build_info", lambda: {"USE_CUDA": True})
    pipeline, pool = make_pipeline(FunctionTransformer(), XGBClassifier()), LocalPool(2)
    problem, selected_pool = gpu.select_fit_device(make_problem(pipeline, *binary), pool, "gpu")
    assert (problem.estimator[-1].device, pipeline[-1].device) == ("cuda", None)
    assert selected_pool is pool
    assert gpu.get_used_device(problem, pool) == "gpu"


def test_unknown_device_is_rejected(binary):
    with pytest.raises(JaxhpoError, match="fit_device 'cuda'"):
        search_grid(XGBClassifier(), SPACE, binary, "cuda")
