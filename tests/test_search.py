"""The engine and the loop, driven through SearchCV with estimators whose behaviour is known."""

import signal

import joblib
import numpy as np
import psutil
import pytest
from sklearn.datasets import load_iris, make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import KFold
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from engines import create_engine
from jaxhpo import Float, JaxhpoError, NoResultError, SearchCV, stop_workers
from jaxhpo.search.progress import Progress
from jaxhpo_envs.evaluation import cost_model, engine
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.fitter import Fitter
from jaxhpo_envs.evaluation.records import Task
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.pools import Control, LocalPool
from jaxhpo_envs.spaces import as_space
from processes import wait_until
from toys import ROWS, Toy, logged

SPACE = {"x": Float(0, 1)}


def get_states(search, name):
    results = search.cv_results_
    return dict(zip(results[f"param_{name}"], results["state"], strict=True))


@pytest.mark.slow
def test_six_points_are_six_fits_then_exhausted(tmp_path):
    space = {"x": [0.0, 0.1, 0.2, 0.3, 0.4, 0.5]}
    toy = Toy(log=tmp_path / "log")
    # Those that have fitted a network do hold JAX.
    stop_workers()
    search = SearchCV(toy, space, cv="holdout", max_trials=50, refit=False).fit(*ROWS)
    assert (search.stop_reason_, search.best_params_) == ("exhausted", {"x": 0.3})
    assert sorted(x for x, *_ in logged(toy.log)) == space["x"]
    assert not any(has_jax for *_, has_jax in logged(toy.log))


def test_target_and_convergence_stop_before_the_trial_limit():
    search = SearchCV(Toy(), SPACE, cv=2, max_trials=900, random_state=0, target_score=-0.01)
    assert search.fit(*ROWS).stop_reason_ == "target"
    assert search.best_score_ >= -0.01
    search = SearchCV(Toy(), {"seconds": Float(0, 1e-9)}, cv=2, max_trials=900)
    assert search.fit(*ROWS).stop_reason_ == "converged"
    assert len(search.cv_results_["params"]) < 100


def test_search_with_no_end_is_refused():
    with pytest.raises(JaxhpoError, match="give a trial limit"):
        SearchCV(Toy(), SPACE, early_stop=False).fit(*ROWS)


def test_invalid_value_fails_its_trial_and_never_wins(binary):
    search = SearchCV(DecisionTreeClassifier(), {"max_depth": [-10, 3, 10]}, error_score=99)
    with pytest.warns(FitFailedWarning, match="max_depth"):
        search.fit(*binary)
    assert get_states(search, "max_depth")[-10] == "failed"
    assert search.best_params_["max_depth"] > 0
    assert sorted(search.cv_results_["mean_test_score"])[-1] == 99
    with pytest.raises(NoResultError, match=r"All 2 .*'max_depth' parameter"):
        search.set_params(param_distributions={"max_depth": [-1, -2]}).fit(*binary)
    with pytest.raises(ValueError, match=r"^The 'max_depth' parameter"):
        search.set_params(param_distributions={"max_depth": [-1, 2]}, error_score="raise").fit(
            *binary
        )


@pytest.mark.slow
def test_crash_a_hang_or_a_nan_costs_only_its_trial():
    space = {"fault": ["exit", "hang", "nan", "raise", "memory", "quit", "none"]}
    with pytest.warns(FitFailedWarning, match="6 of 7"):
        search = SearchCV(Toy(), space, cv="holdout", trial_timeout=5).fit(*ROWS)
    failed = dict.fromkeys(["exit", "nan", "raise", "memory", "quit"], "failed")
    assert get_states(search, "fault") == failed | {"hang": "timed_out", "none": "complete"}


@pytest.mark.slow
def test_default_timeout_ends_a_solver_that_never_would(monkeypatch):
    monkeypatch.setattr(cost_model, "_TIMEOUT_SECONDS", 4.0)
    X, y = load_iris(return_X_y=True)
    # On most other splits libsvm overflows at once, which is a plain failure.
    cv = list(KFold(5, shuffle=True, random_state=0).split(X))[4:]
    space = [{"kernel": ["poly"], "degree": [7], "gamma": [4000]}, {"gamma": [0.1]}]
    with pytest.warns(FitFailedWarning, match="timed out"), pytest.warns(match="trial_timeout"):
        search = SearchCV(SVC(), space, cv=cv).fit(X, y)
    assert get_states(search, "gamma") == {4000: "timed_out", 0.1: "complete"}


def test_slow_fit_does_not_hold_up_the_other_worker(tmp_path):
    problem = make_problem(Toy(log=tmp_path / "log"), *ROWS, cv="holdout")
    space = as_space(SPACE | {"fault": ["hang", None]})
    with create_engine(problem, space, LocalPool(2)).run_workers() as running:
        for slot in range(16):
            running.submit_point(np.array([slot / 16, slot > 0]), slot)
        wait_until(lambda: len(logged(tmp_path / "log")) == 16)


@pytest.mark.slow
def test_same_seed_gives_the_same_trials_on_any_number_of_workers():
    space = {"x": Float(0, 1), "seconds": Float(0, 0.01)}
    runs = [
        SearchCV(Toy(ripple=0.01), space, cv=4, max_trials=60, n_jobs=n_jobs, random_state=seed)
        .fit(*ROWS)
        .cv_results_
        for n_jobs, seed in [(1, 0), (2, 0), (2, 1)]
    ]
    assert "pruned" in runs[0]["state"]
    for key in ("params", "state", "mean_test_score", "rank_test_score"):
        assert list(runs[0][key]) == list(runs[1][key])
    assert runs[0]["params"] != runs[2]["params"]


@pytest.mark.slow
def test_real_fits_with_spare_threads_are_as_reproducible():
    X, y = make_classification(2600, 20, random_state=0)
    runs = [
        SearchCV(XGBClassifier(), scoring="neg_log_loss", cv=2, n_envs=1, n_jobs=n_jobs)
        .set_params(max_trials=3, random_state=0, refit=False)
        .fit(X, y)
        .cv_results_
        for n_jobs in (1, 2)
    ]
    assert runs[0]["params"] == runs[1]["params"]
    assert list(runs[0]["mean_test_score"]) == list(runs[1]["mean_test_score"])


@pytest.mark.slow
@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
def test_spare_cores_become_threads_only_for_the_last_fits(monkeypatch):
    threads, make_task = [], engine.Engine._create_task
    monkeypatch.setattr(
        engine.Engine, "_create_task", lambda *args: threads.append(args[-1]) or make_task(*args)
    )
    X, y = make_classification(2600, 20, random_state=0)
    search = SearchCV(RandomForestClassifier(2), {"max_depth": [1]}, cv="holdout", n_jobs=2)
    assert search.fit(X, y).best_estimator_.n_jobs is None
    assert threads == [2]
    search.set_params(param_distributions={"max_depth": list(range(1, 30))}).fit(X, y)
    assert threads[1:10] == [1] * 9


@pytest.mark.slow
@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
def test_xgboost_really_starts_the_threads_that_it_is_granted():
    def count_new_threads(fitter, control):
        before = psutil.Process().num_threads()
        assert fitter.run(control, Task({}, Step(0), iterations=[3])).error is None
        return psutil.Process().num_threads() - before

    stop_workers()
    problem, workers = make_problem(XGBClassifier(), *make_classification(2600, 20)), []
    with LocalPool(1).acquire_workers(Fitter(problem), workers.append, print):
        counts = [
            workers[0].call(count_new_threads, timeout=None, control=Control(n)) for n in (1, 2)
        ]
    assert counts == [0, 1]


@pytest.mark.slow
def test_racing_saves_fits_and_keeps_the_winner():
    def run(racing):
        search = SearchCV(Toy(ripple=0.002), SPACE, agent="random", max_trials=40, racing=racing)
        return search.set_params(random_state=0, n_jobs=1).fit(*ROWS)

    raced, full = run(True), run(False)
    assert raced.best_params_ == full.best_params_
    # Workers run ahead while the agent thinks, so only the fits that count are the same each time.
    counted = np.isfinite(
        [raced.cv_results_[f"split{index}_test_score"] for index in range(5)]
    ).sum()
    assert counted < 0.5 * full.n_fits_ == 100
    assert raced.n_fits_ < full.n_fits_
    results = raced.cv_results_
    assert np.isnan(results["split4_test_score"][results["state"] == "pruned"]).all()
    assert results["mean_test_score"].argmax() == raced.best_index_


def test_poor_configuration_never_sees_all_rows_of_a_large_table(tmp_path):
    toy, X = Toy(log=tmp_path / "log"), np.zeros((40_000, 1))
    space = {"x": [0.3, 0.8, 0.9]}
    search = SearchCV(toy, space, cv="auto", agent="grid", racing=True, n_jobs=1, refit=False)
    search.set_params(random_state=0).fit(X, X[:, 0])
    assert search.n_splits_ == 1
    fits = [(x, n_rows) for x, n_rows, *_ in logged(toy.log)]
    assert {n_rows for x, n_rows in fits if x == 0.3} == {1875, 7500, 30_000}
    assert {n_rows for x, n_rows in fits if x == 0.9} < {1875, 7500}


@pytest.mark.slow
def test_repeated_searches_reuse_workers_and_compile_nothing(compilations, tmp_path):
    def run(log, seed):
        SearchCV(
            Toy(log=log, seconds=0.005), SPACE, cv=2, max_trials=80, random_state=seed
        ).set_params(refit=False, early_stop=False).fit(*ROWS)
        return {pid for _, _, pid, _ in logged(log)}

    run(tmp_path / "warm", 0)
    compilations.clear()
    children = {child.pid for child in psutil.Process().children(recursive=True)}
    assert run(tmp_path / "again", 1) <= children
    assert compilations == []


@pytest.mark.extended
@pytest.mark.slow
def test_memory_is_flat_over_2000_trials():
    def measure_megabytes(n_trials):
        search = SearchCV(Toy(), SPACE, cv="holdout", max_trials=n_trials, early_stop=False)
        assert len(search.fit(*ROWS).cv_results_["params"]) == n_trials
        parent = psutil.Process()
        return {
            p.pid: p.memory_info().rss / 1e6 for p in (parent, *parent.children(recursive=True))
        }

    before, after = measure_megabytes(200), measure_megabytes(2000)
    assert max(after[pid] - before[pid] for pid in before.keys() & after.keys()) < 25


def test_ctrl_c_keeps_the_results_so_far(monkeypatch):
    def interrupt_once(progress, running):
        if len(running.trials) >= 5 and not running.is_halted:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Progress, "__call__", interrupt_once)
    search = SearchCV(Toy(seconds=0.05), SPACE, cv=2, max_trials=500, early_stop=False, verbose=1)
    with pytest.raises(KeyboardInterrupt):
        search.fit(*ROWS)
    assert search.stop_reason_ == "interrupted"
    assert 5 <= len(search.cv_results_["params"]) < 500
    assert search.best_score_ == search.cv_results_["mean_test_score"].max()
