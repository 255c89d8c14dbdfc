"""Under a time budget a blend orders its fits by gain per second, and uses every finished one."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from jaxhpo import AutoClassifier
from jaxhpo.ensemble.fit_priorities import prioritize_fits
from jaxhpo.ensemble.greedy import SmoothLoss
from jaxhpo.ensemble.validation import ValidationSet
from jaxhpo.ensemble.weighting import weigh_outputs
from jaxhpo_envs.evaluation.budget import TimeBudget
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.records import TrialKind
from jaxhpo_envs.evaluation.scheduler import RunnableFit
from jaxhpo_envs.evaluation.setup import make_problem


@pytest.mark.parametrize("seed", range(5))
def test_a_trial_with_one_split_is_weighted_by_that_split(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=5000)
    validation = ValidationSet(make_problem(DummyRegressor(), y[:, None], y, cv=5))
    complete, partial = validation.y + rng.normal(size=(2, 5000)) * [[1], [0.5]]
    weights, padded = weigh_outputs(SmoothLoss(validation), [complete, partial[:1000]], 5)
    # Independent errors are weighted by their inverse variance.
    assert weights[1] == pytest.approx(0.8, abs=0.07)
    np.testing.assert_array_equal(padded[1], np.r_[partial[:1000], complete[1000:]])

    near_copy = complete + 0.05 * rng.normal(size=5000)
    assert weigh_outputs(SmoothLoss(validation), [complete, near_copy[:1000]], 5)[0][1] == 0


def get_fit_order(fits, weights, seconds_left=math.inf):
    """`fits` has a trial number, a split and the seconds of each fit."""
    problem = SimpleNamespace(splits=[(None, range(10_000))])
    costs = SimpleNamespace(problem=problem, pool=SimpleNamespace(size=2))
    costs.estimate_next_fit_seconds = lambda trial: trial.seconds
    runnable = [
        RunnableFit(
            SimpleNamespace(kind=TrialKind.SEARCH, number=n, seconds=t, path=[0] * (n in weights)),
            Step(split),
            True,
        )
        for n, split, t in fits
    ]
    retention, budget = SimpleNamespace(costs=costs, weights=weights), SimpleNamespace()
    budget.seconds_left = seconds_left
    return [(f.trial.number, f.step.split) for f in prioritize_fits(retention, budget, runnable)]


def test_other_families_precede_later_folds_and_members_precede_other_trials():
    fits = [(0, 2, 1.0), (1, 1, 1.0), (2, 1, 1.0), (3, 0, 1.0)]
    assert get_fit_order(fits, {0: 0.5, 1: 0.0, 2: 0.5}) == [(2, 1), (3, 0), (0, 2), (1, 1)]


def test_a_late_trial_starts_with_its_first_fold():
    assert get_fit_order([(99, split, 1.0) for split in range(3)], {})[0] == (99, 0)


def test_a_fit_that_cannot_end_in_time_is_last():
    fits, weights = [(0, 1, 2.0), (1, 4, 1.0)], {0: 1.0, 1: 0.0}
    assert get_fit_order(fits, weights) == [(0, 1), (1, 4)]
    assert get_fit_order(fits, weights, seconds_left=1.5) == [(1, 4), (0, 1)]


@pytest.mark.filterwarnings("error")
def test_unfinished_trials_are_reported_and_complete_on_a_resume(monkeypatch, tmp_path):
    X, y = make_classification(300, 5, class_sep=2.0, random_state=0)
    models = [(LogisticRegression(), {}), (DecisionTreeClassifier(random_state=0), {})]
    auto = AutoClassifier(models, time_budget=3600, agent="grid", n_jobs=1, storage=tmp_path)
    add_fit = Engine._add_fit

    def add_fit_and_expire(engine, trial, job):
        add_fit(engine, trial, job)
        if len(trial.path) == 2:
            engine.is_out_of_time = True
            patch.setattr(TimeBudget, "seconds_left", 0.0)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_add_fit", add_fit_and_expire)
        auto.fit(X, y)
    assert set(auto.cv_results_["state"]) == {"pruned"}
    assert auto.score(X, y) > 0.9
    assert list(clone(auto).fit(X, y).cv_results_["state"]) == ["complete"] * 2
