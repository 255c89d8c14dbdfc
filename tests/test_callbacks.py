"""Callbacks of SearchCV and the Auto classes."""

import pickle
import threading
import warnings

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.svm import SVC
from xgboost import XGBClassifier

from jaxhpo import AutoRegressor, Float, JaxhpoError, SearchCV
from jaxhpo.search.proposer import Proposer
from toys import ROWS, Toy

pytestmark = pytest.mark.slow


def create_toy_search(**options):
    options = {"cv": 2, "max_trials": 8, "n_envs": 2, "random_state": 0} | options
    return SearchCV(Toy(), {"x": Float(0, 1)}, agent="random", early_stop=False, **options)


def create_xgboost_search(**options):
    return SearchCV(XGBClassifier(), cv="holdout", max_trials=12, random_state=0, **options)


def test_every_trial_is_reported_once_including_the_refinement(binary):
    reported_trials = []
    results = create_xgboost_search(callbacks=[reported_trials.append]).fit(*binary).cv_results_
    reported_trials.sort(key=lambda trial: trial.number)
    assert [trial.params for trial in reported_trials] == results["params"]
    assert [trial.state for trial in reported_trials] == list(results["state"])
    assert reported_trials[-1].kind == "refinement"


def test_true_stops_the_search_without_a_further_trial(binary):
    search = create_xgboost_search(callbacks=[lambda trial: np.float64(trial.reward) > 0])
    assert search.fit(*binary).stop_reason_ == "callback"
    assert len(search.cv_results_["params"]) <= 2
    assert search.best_params_["learning_rate"] >= 0.1
    assert search.score(*binary) > 0.7


def test_callback_error_affects_neither_trials_nor_other_callbacks():
    def raise_on_odd_trials(trial):
        trial.params.clear()
        if trial.number % 2:
            raise OSError("the tracker is down")
        return "an id, which stops nothing"

    reported_trials, expected = [], create_toy_search().fit(*ROWS).cv_results_["params"]
    search = create_toy_search(callbacks=[raise_on_odd_trials, reported_trials.append])
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(UserWarning, match=r"(?s)callbacks\[0\] failed on 4 trials.*tracker is down"),
    ):
        search.fit(*ROWS)
    assert search.cv_results_["params"] == [trial.params for trial in reported_trials] == expected
    assert search.best_estimator_.n_rows_ == 40


def test_error_loses_no_trial_of_a_blend(regression):
    auto = AutoRegressor([(Ridge(), {"alpha": [1, 2, 3]})], cv=2, agent="grid")
    auto.set_params(callbacks=[lambda trial: 1 / 0])
    with pytest.warns(UserWarning, match="(?s)failed on 3 trials.*ZeroDivisionError"):
        assert auto.fit(*regression).score(*regression) > 0.9


def test_resumed_study_reports_only_its_new_trials(tmp_path):
    reported_trials = []
    search = create_toy_search(
        callbacks=[reported_trials.append], storage=tmp_path, max_trials=3
    ).fit(*ROWS)
    clone(search).set_params(max_trials=5).fit(*ROWS)
    assert [trial.number for trial in reported_trials] == list(range(5))


def test_pickling_omits_callbacks_and_invalid_callbacks_are_rejected():
    assert (
        pickle.loads(pickle.dumps(create_toy_search(callbacks=[lambda trial: None]))).callbacks
        is None
    )
    for callbacks in (print, [1]):
        with pytest.raises(JaxhpoError, match="list of functions"):
            create_toy_search(callbacks=callbacks).fit(*ROWS)


def block_policy_loading(monkeypatch):
    """Make the policy load only once the returned event is set, as with a cold compile cache."""
    may_load, load = threading.Event(), Proposer.load

    def load_when_allowed(proposer, on_compile):
        assert may_load.wait(timeout=120)
        load(proposer)

    monkeypatch.setattr(Proposer, "load", load_when_allowed)
    return may_load


@pytest.mark.parametrize(("random_state", "stop_count"), [(0, 1), (0, 5), (None, 5)])
def test_callback_stops_the_search_while_the_policy_loads(monkeypatch, random_state, stop_count):
    may_load, numbers = block_policy_loading(monkeypatch), []

    def stop_search(trial):
        numbers.append(trial.number)
        return len(numbers) == stop_count

    options = {"n_envs": 16, "max_trials": 40, "random_state": random_state}
    search = create_toy_search(callbacks=[stop_search], **options).fit(*ROWS)
    may_load.set()
    assert search.stop_reason_ == "callback"
    assert stop_count <= len(set(numbers)) == len(numbers) == len(search.cv_results_["params"])


def test_seeded_results_do_not_depend_on_the_loading_time(monkeypatch, binary):
    def run_search(callback):
        search = SearchCV(SVC(), cv=3, max_trials=20, n_envs=8, random_state=0, agent="random")
        results = search.set_params(callbacks=[callback]).fit(*binary).cv_results_
        return results["params"], list(results["state"]), list(results["mean_test_score"])

    expected = run_search(lambda trial: None)
    may_load, states = block_policy_loading(monkeypatch), {}

    def record_state(trial):
        states[trial.number] = trial.state
        if len(states) == 8:
            may_load.set()

    assert run_search(record_state) == expected
    assert [states[number] for number in range(20)] == expected[1]
    assert "pruned" in expected[1][:8]
