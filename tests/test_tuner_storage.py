"""Reopening a `Tuner`'s study takes a bounded number of policy steps."""

import contextlib
import sqlite3

import pytest

from jaxhpo import Float, Int, Tuner

pytestmark = pytest.mark.slow

SPACE = {"x": Float(-5, 5), "shape": [(1,), (2, 3)], "seed": Int(0, 2**63 - 1)}


def run_batches(tuner, n_batches, batch_size=3):
    for _ in range(n_batches):
        for trial in reversed(tuner.ask(batch_size)):
            tuner.tell(trial, None if trial.number % 7 == 4 else -((trial.params["x"] - 1) ** 2))
    return [(trial.params, trial.state, trial.value) for trial in tuner.trials]


@pytest.mark.parametrize("agent", ["pretrained", "random", "grid"])
def test_reopened_study_continues_like_an_uninterrupted_one(tmp_path, policy_steps, agent):
    def create_tuner(storage):
        return Tuner(SPACE, "maximize", 0, agent=agent, n_envs=2, storage=storage)

    with contextlib.closing(create_tuner(tmp_path)) as tuner:
        stored_trials, best_params = run_batches(tuner, 14), tuner.best_params
        tuner.ask(3)
    policy_steps.clear()
    tuner = create_tuner(tmp_path)
    assert (run_batches(tuner, 0)[:42], tuner.best_params) == (stored_trials, best_params)
    assert not policy_steps
    run_batches(tuner, 1)
    assert len(policy_steps) < 25
    assert run_batches(tuner, 2) == run_batches(create_tuner(None), 17)


@pytest.mark.parametrize("cause", ["no checkpoint", "another agent"])
def test_study_without_a_usable_checkpoint_is_not_replayed(tmp_path, policy_steps, cause):
    with contextlib.closing(Tuner(SPACE, "maximize", 0, agent="random", storage=tmp_path)) as tuner:
        stored_trials = run_batches(tuner, 100)
        (running_trial,) = tuner.ask()
    if cause == "no checkpoint":
        with contextlib.closing(sqlite3.connect(tmp_path / "study.sqlite")) as database, database:
            assert database.execute("DELETE FROM arrays").rowcount == 1
    policy_steps.clear()
    trials = run_batches(Tuner(SPACE, "maximize", 0, storage=tmp_path), 2)
    assert len(policy_steps) < 30
    assert trials[:300] == stored_trials
    assert trials[300][0] == running_trial.params
    assert len({repr(params) for params, *_ in trials}) == 306
    assert min(abs(params["x"] - 1) for params, *_ in trials[301:]) < 0.1
