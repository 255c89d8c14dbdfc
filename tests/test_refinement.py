"""Refinement of the best trial, iteration limits, and the ensemble of the best trials."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score
from xgboost import XGBClassifier

from engines import create_factory
from jaxhpo import SearchCV
from jaxhpo.ensemble.refinement import Refiner
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.iterations import stop_in_time
from jaxhpo_envs.evaluation.records import Measurement, Trial, TrialState
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.stages import Stage
from jaxhpo_envs.pools import LocalPool
from jaxhpo_envs.spaces import load_space


@pytest.mark.slow
def test_ensemble_averages_the_best_configurations(binary):
    X, labels = binary[0], np.array(["a", "b"])[binary[1]]
    search = SearchCV(XGBClassifier(), scoring="neg_log_loss", cv=2, max_trials=5, ensemble=3)
    members = search.fit(X, labels).best_estimator_.estimators
    assert len({member.estimator.subsample for member in members}) == 3
    assert {member.estimator_.n_jobs for member in members} == {None}
    mean = np.mean([member.predict_proba(X) for member in members], axis=0)
    np.testing.assert_allclose(search.predict_proba(X), mean, rtol=1e-5)
    assert list(search.predict(X)) == list(search.classes_[mean.argmax(1)])


def test_xgboost_eta_alias_determines_the_maximum_iterations():
    space = load_space(get_family("xgboost").get_space_file()).fix_params({"learning_rate": 0.01})
    models = XGBClassifier(eta=0.01), XGBClassifier(learning_rate=0.01)
    assert [
        create_factory(model, space).create_spec({}).fidelity.iterations[-1] for model in models
    ] == [4000, 4000]


@pytest.mark.slow
def test_refined_best_score_matches_cross_val_score(binary):
    forest = RandomForestClassifier(random_state=0, max_features=2, min_samples_leaf=3)
    search = SearchCV(forest.set_params(bootstrap=False), scoring="neg_log_loss", cv=2)
    search.set_params(random_state=0, time_budget=1000).fit(*binary)
    assert search.stop_reason_ == "exhausted"
    assert search.best_params_["n_estimators"] == 1000
    best_estimator = clone(forest).set_params(**search.best_params_)
    scores = cross_val_score(best_estimator, *binary, scoring="neg_log_loss", cv=2)
    assert scores.mean() == pytest.approx(search.best_score_)


@pytest.mark.parametrize(("rounds", "is_better"), [(500, True), (350, False)])
def test_truncated_refinement_gets_no_score_tolerance(binary, rounds, is_better):
    def create_trial(number, rate, n_iterations, score, parent=None):
        params = {"learning_rate": rate, "n_estimators": n_iterations}
        split = Measurement(score, {}, {}, 1, 0)
        return Trial(number, params, TrialState.COMPLETE, score, [split], parent=parent)

    problem = make_problem(XGBClassifier(), *binary, cv="holdout")
    refiner = Refiner(create_factory(XGBClassifier()), CostModel(problem, LocalPool(1)), 10.0)
    refined, parent = create_trial(1, 0.02, rounds, -0.501, 0), create_trial(0, 0.1, 100, -0.5)
    assert refiner.is_better(refined, parent) == is_better


def test_stop_in_time_omits_checkpoints_beyond_the_time_limit():
    checkpoints = [10, 20, 40, 80]
    stages = (Stage(count, [], [], count / 10, list) for count in checkpoints)
    assert [stage.size for stage in stop_in_time(stages, checkpoints, 5.0)] == [10, 20, 40]
