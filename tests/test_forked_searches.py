"""Searches in a forked `multiprocessing.Pool` worker, whose parent has used JAX and OpenMP."""

import multiprocessing

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

from jaxhpo import AutoClassifier, Float, SearchCV, Tuner

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"),
    pytest.mark.filterwarnings("ignore"),
]


def run_searches():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 2)), columns=["a", "b"])
    y, trials = X["a"] > X["b"], []
    options = {"cv": 2, "max_trials": 4, "agent": "random", "n_jobs": 1, "random_state": 0}
    # Its predictions use OpenMP in the calling process.
    model = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=5)
    search = SearchCV(model, {"learning_rate": Float(0.1, 1)}, callbacks=[trials.append], **options)
    blend = AutoClassifier(["logistic_regression"], **options)
    tuner = Tuner({"x": Float(0, 1)}, agent="random", seed=0)
    return (
        search.fit(X, y).predict_proba(X).tolist(),
        [trial.params for trial in trials],
        blend.fit(X, y).best_params_,
        [trial.params for _ in range(3) for trial in run_trial_batch(tuner)],
    )


def run_trial_batch(tuner):
    trials = tuner.ask(8)
    for trial in trials:
        tuner.tell(trial, trial.params["x"])
    return trials


def test_forked_pool_worker_gives_the_parents_results():
    expected = run_searches()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(run_searches).get(timeout=300) == expected
