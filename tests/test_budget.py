"""A search under a time budget always hands back a model.

No test here races the clock: a deadline is moved to now once the search has got far enough.
"""

import json
import math
import os
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import KFold, TimeSeriesSplit, cross_val_score
from sklearn.svm import SVC
from xgboost import XGBClassifier

from engines import create_factory
from jaxhpo import AutoClassifier, Float, NoResultError, SearchCV, load_model
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.driver import Driver
from jaxhpo_envs.evaluation.budget import TimeBudget
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.model_cache import ModelCache, TrialArtifacts
from jaxhpo_envs.evaluation.records import Fit, Measurement, Trial, TrialState
from jaxhpo_envs.evaluation.refitting import refit_configurations
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.families import FAMILY_NAMES, get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from processes import is_gone, wait_until
from toys import ROWS, Toy, logged

SPACE = {"x": Float(0, 1)}
LONG_SECONDS = 3600


def count_unfinished(engine):
    return sum(trial.needs_fits for trial in engine.scheduler.env_trials)


@pytest.fixture
def expired_refit_deadline(monkeypatch):
    monkeypatch.setattr(SearchConfig, "refit_deadline", property(lambda config: time.monotonic()))


@pytest.fixture
def expire_budget_when(monkeypatch):
    """Takes a test of the engine, and ends the search's time once it holds."""

    def install(condition):
        wait = Engine._wait

        def wait_or_expire(engine):
            if condition(engine):
                monkeypatch.setattr(TimeBudget, "seconds_left", 0.0)
            wait(engine)

        monkeypatch.setattr(Engine, "_wait", wait_or_expire)

    return install


def test_budget_cuts_off_a_fit_that_would_outlast_it(expire_budget_when):
    expire_budget_when(lambda engine: engine.best)
    search = SearchCV(
        Toy(), {"fault": ["hang", None]}, cv="holdout", time_budget=LONG_SECONDS, n_jobs=2
    )
    search.fit(*ROWS)
    assert (search.stop_reason_, search.best_params_) == ("time_budget", {"fault": None})


@pytest.mark.slow
def test_search_in_which_nothing_ends_says_so():
    with pytest.raises(NoResultError, match="No trial finished"):
        SearchCV(Toy(fault="hang"), SPACE, time_budget=0.5, n_jobs=1).fit(*ROWS)


def test_trial_that_finished_behind_a_hanging_one_wins(expire_budget_when):
    expire_budget_when(
        lambda engine: 0 < count_unfinished(engine) < len(engine.scheduler.env_trials)
    )
    search = SearchCV(Toy(), {"fault": ["hang", None]}, cv="holdout", agent="grid", n_jobs=2)
    search.set_params(random_state=0, max_trials=2, time_budget=LONG_SECONDS).fit(*ROWS)
    assert search.best_estimator_.fault is None


def test_winner_has_all_its_folds_when_the_budget_ends_between_them(expire_budget_when):
    expire_budget_when(lambda engine: engine.best and engine.dispatcher.fit_count > 22)
    toy = Toy(seconds=0.02, ripple=0.05)
    search = SearchCV(toy, SPACE, time_budget=LONG_SECONDS, early_stop=False).fit(*ROWS)
    scores = cross_val_score(clone(toy).set_params(**search.best_params_), *ROWS)
    assert search.stop_reason_ == "time_budget"
    assert search.best_score_ == pytest.approx(scores.mean())


def test_blend_uses_the_finished_folds_of_an_unfinished_trial(expire_budget_when):
    class HangsOnLastFold(LogisticRegression):
        def fit(self, X, y):
            time.sleep(LONG_SECONDS * (len(X) == 134))
            return super().fit(X, y)

    X, y = make_classification(200, 5, class_sep=2.0, random_state=0)
    expire_budget_when(
        lambda engine: any(t.number and len(t.path) == 2 for t in engine.scheduler.open_trials)
    )
    models = [(DummyClassifier(), {}), (HangsOnLastFold(), {})]
    auto = AutoClassifier(
        models, cv=KFold(3), time_budget=LONG_SECONDS, agent="grid", n_jobs=1
    ).fit(X, y)
    assert auto.cv_results_["state"][1] == "pruned"
    assert auto.score(X, y) > 0.9


@pytest.mark.slow
def test_budget_too_short_for_jax_fits_only_the_initial_design(script):
    source = """
        import sys
        from sklearn.datasets import load_iris
        from sklearn.svm import SVC
        from jaxhpo import SearchCV
        from jaxhpo.search import driver

        driver._JAX_LOAD_SECONDS = 7200
        search = SearchCV(SVC(), time_budget=3600, cv=2).fit(*load_iris(return_X_y=True))
        print(len(search.cv_results_["params"]), search.best_score_ > 0.9, "jax" in sys.modules)
    """
    assert script(source) == "16 True False"


def test_policy_that_never_loads_does_not_hold_up_the_result(expire_budget_when, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(Driver, "_load", lambda driver: over.wait(LONG_SECONDS))
    expire_budget_when(lambda engine: len(engine.trials) == 16)
    try:
        search = SearchCV(Toy(), SPACE, cv=2, time_budget=LONG_SECONDS).fit(*ROWS)
    finally:
        over.set()
    assert len(search.cv_results_["params"]) == 16


@pytest.mark.slow
def test_by_the_clock_one_more_trial_is_open_than_there_are_workers(expire_budget_when):
    counts = []
    expire_budget_when(
        lambda engine: counts.append(count_unfinished(engine)) or len(engine.trials) > 30
    )
    search = SearchCV(Toy(seconds=0.02), SPACE, cv="holdout", n_jobs=2, early_stop=False)
    search.set_params(time_budget=LONG_SECONDS, random_state=0).fit(*ROWS)
    assert max(counts) == 3


@pytest.mark.slow
def test_refit_runs_in_a_worker_and_is_stopped_at_its_deadline(tmp_path):
    problem = make_problem(Toy(log=tmp_path / "log"), *ROWS)
    assert refit_configurations(problem, [{"x": 0.5}], 1, math.inf)[0].model.x == 0.5
    deadline = time.monotonic() + 1

    def wait_until_fit_hangs():
        wait_until(lambda: len(logged(tmp_path / "log")) == 2)

    assert refit_configurations(
        problem, [{"fault": "hang"}], 1, deadline, on_wait=wait_until_fit_hangs
    ) == [None]
    pids = [pid for _, _, pid, _ in logged(tmp_path / "log")]
    assert os.getpid() not in pids
    wait_until(lambda: is_gone(pids[1]))


def test_refits_warnings_are_shown_and_a_model_with_a_lock_comes_back():
    with pytest.warns(UserWarning, match="on purpose"):
        SearchCV(Toy(fault="warn"), {"x": [0.1]}, cv=2).fit(*ROWS)
    search = SearchCV(Toy(fault="lock"), {"x": [0.1]}, cv=2, time_budget=LONG_SECONDS).fit(*ROWS)
    assert not search.best_estimator_.lock_.locked()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_largest_splits_model_is_the_fallback_and_equals_an_independent_fit(
    name, task, binary, regression, expired_refit_deadline
):
    family = get_family(name)
    if not family.classes[task == "regression"]:
        pytest.skip("a classifier only")
    X, y = binary if task == "classification" else regression
    X = pd.DataFrame(X).add_prefix("x").assign(kind=pd.Categorical(np.where(X[:, 0] > 0, "a", "b")))
    pipeline = build_pipeline(family, task, seed=0)
    search = SearchCV(pipeline, cv=TimeSeriesSplit(2), max_trials=1, time_budget=LONG_SECONDS)
    with pytest.warns(match="no time to refit"):
        search.set_params(random_state=0).fit(X, y)
    train = search.splits_[-1][0]
    expected_model = clone(pipeline).set_params(**search.best_params_).fit(X.iloc[train], y[train])
    assert search.fitted_on_ == "splits"
    assert type(search.best_estimator_[-1]) is type(expected_model[-1])
    method = "predict_proba" if hasattr(expected_model, "predict_proba") else "predict"
    # The network computes in float32, and a worker's rounding differs.
    ours, atol = getattr(search, method)(X), 1e-6 if name == "mlp" else 0
    np.testing.assert_allclose(ours, getattr(expected_model, method)(X), rtol=1e-6, atol=atol)


@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear", "sigmoid"])
def test_model_from_a_shared_kernel_predicts_from_plain_rows(kernel, expired_refit_deadline):
    X, y = make_classification(120, 100, n_informative=8, n_classes=3, random_state=0)
    X = pd.DataFrame(X).add_prefix("x")
    search = SearchCV(SVC(kernel=kernel), {"C": [2.0]}, cv="holdout", time_budget=LONG_SECONDS)
    with pytest.warns(match="no time to refit"):
        model = search.fit(X, y).best_estimator_
    train = search.splits_[0][0]
    expected_model = SVC(kernel=kernel, C=2.0).fit(X.iloc[train], y[train])
    assert model.get_params() == expected_model.get_params()
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(
            model.decision_function(X), expected_model.decision_function(X), 1e-6
        )


def test_fallback_model_returns_the_labels_and_has_the_winners_rounds(
    binary, expired_refit_deadline
):
    X, y = binary[0], np.array(["no", "yes"])[binary[1]]
    search = SearchCV(XGBClassifier(), scoring="neg_log_loss", cv="holdout", max_trials=1)
    with pytest.warns(match="no time to refit"):
        model = search.set_params(time_budget=LONG_SECONDS).fit(X, y).best_estimator_
    valid = search.splits_[0][1]
    assert set(model.predict(X)) == {"no", "yes"}
    assert model.get_booster().num_boosted_rounds() == search.best_params_["n_estimators"]
    score = get_scorer("neg_log_loss")(model, X[valid], y[valid])
    assert score == pytest.approx(search.best_score_, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["xgboost", "random_forest", "svc"])
def test_command_saves_the_fold_models_average(jaxhpo, table, expired_refit_deadline, model):
    options = (
        "--model",
        model,
        "--max-trials",
        1,
        "--cv",
        3,
        "--time-budget",
        LONG_SECONDS,
        "--json",
    )
    result = jaxhpo("run", table, "--target", "price", *options)
    report = json.loads(result.stdout)
    assert report["fitted_on"] == "splits"
    assert "no time to refit" in result.stderr
    assert -5e4 < report["test_score"] < -5e3
    assert len(load_model(report["study"]).estimator.estimators) == 3
    assert jaxhpo("report", report["study"]).exit_code == 0


def test_sample_gives_the_model_when_no_whole_fit_ends(expire_budget_when, tmp_path):
    toy = Toy(log=tmp_path / "log", most_rows=500)
    expire_budget_when(lambda engine: 1875 in [n_rows for _, n_rows, *_ in logged(toy.log)])
    X = np.zeros((10_000, 1))
    search = SearchCV(toy, {"x": [0.4]}, cv="holdout", time_budget=LONG_SECONDS, n_jobs=1)
    with pytest.warns(match="from a sample"):
        search.fit(X, X[:, 0])
    assert [n_rows for _, n_rows, *_ in logged(toy.log)] == [117, 468, 1875]
    assert (search.fitted_on_, search.best_estimator_.n_rows_) == ("sample", 468)
    assert search.cv_results_["params"][search.best_index_] == search.best_params_ == {"x": 0.4}


def test_sample_of_a_model_that_cannot_size_itself_has_fewer_rounds():
    factory = create_factory(HistGradientBoostingClassifier(), {"max_depth": [3]})
    spec = factory.create_sample_spec(factory.create_spec({"max_depth": 3}), Step(0, 10), 2)
    assert spec.params == {"max_depth": 3, "max_iter": 25}


def test_model_cache_evicts_the_worst_models_beyond_its_capacity():
    cache = ModelCache(trial_count=2)
    cache.capacity = 25

    def add(reward):
        cache.add_fit(fit := Fit({}, 0.0, model=SimpleNamespace(n_bytes=10)))
        split = Measurement(reward, {}, {}, 0.0, 0.0)
        cache.add_trial(
            TrialArtifacts(Trial(0, {}, TrialState.COMPLETE, reward, [split]), [fit], None)
        )
        cache.evict_models([])
        return fit

    assert cache.get_min_score_to_cache(Step(0)) == -math.inf
    fits = [add(reward) for reward in (0.5, 0.7, 0.6, 0.1)]
    assert [bool(fit.model) for fit in fits] == [False, True, True, False]
    assert (
        cache.get_min_score_to_cache(Step(0)),
        cache.get_min_score_to_cache(Step(0, n_rows=100)),
    ) == (0.6, math.inf)
    cache.add_fit(unfinished := Fit({}, 0.0, model=SimpleNamespace(n_bytes=10)))
    cache.evict_models([unfinished])
    assert (unfinished.model, len(cache.top_trials)) == (None, 2)


def test_ensemble_can_refine_the_defaults():
    defaults = dict.fromkeys(["learning_rate", "reg_lambda", "n_estimators"])
    assert get_family("xgboost").refine_params(defaults, 2) == {
        "learning_rate": 0.15,
        "n_estimators": 200,
    }


@pytest.mark.slow
def test_defaults_win_in_the_wide_space_alone(jaxhpo, tmp_path):
    X, y = make_classification(300, 5, class_sep=2.0, flip_y=0, random_state=0)
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "own.toml").write_text("C = [1e-4]")
    options = "run", tmp_path / "t.csv", "--model", "logistic_regression", "--json"
    user_report = json.loads(jaxhpo(*options, "--space", tmp_path / "own.toml").stdout)
    assert user_report["default_valid_score"] > user_report["valid_score"]
    assert (user_report["defaults_won"], user_report["best_params"]) == (False, {"C": 1e-4})
    reports = [
        json.loads(jaxhpo(*options, "--agent", "random", "--max-trials", 1, "--seed", seed).stdout)
        for seed in range(4)
    ]
    assert all(report["valid_score"] >= report["default_valid_score"] for report in reports)
    defaults_report = next(report for report in reports if report["defaults_won"])
    assert (defaults_report["n_trials"], defaults_report["test_score"]) == (
        1,
        defaults_report["default_test_score"],
    )
    assert (
        load_model(defaults_report["study"]).estimator[-1].C
        == defaults_report["best_params"]["C"]
        == 1.0
    )
    jaxhpo("report", defaults_report["study"])
    assert "defaults won" in Path(defaults_report["study"], "report.html").read_text()
