"""The learned pruner on real fits: between folds, within a fit, and as a compiled step."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from xgboost import XGBClassifier

from curves import draw_curves
from engines import FakeClock, InProcessPool
from jaxhpo import Float, SearchCV
from jaxhpo.ensemble.refit_finalizer import RefitFinalizer
from jaxhpo.policies.pretrained.weights import load_shipped_weights, load_weights
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.pruner import Pruner
from jaxhpo.search.run import run_search
from jaxhpo_envs.evaluation import host, iterations
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.evaluation.transitions import Action, ActionKind, Transition
from jaxhpo_envs.spaces import as_space

SPACE = {"learning_rate": Float(1e-3, 1, log=True), "min_child_weight": Float(0.1, 30, log=True)}


def create_pruner(layers, env_count, fit_count, is_capped=False):
    problem = SimpleNamespace(splits=[(range(10), ())])
    models = SimpleNamespace(steps=[*map(Step, range(fit_count))], problem=problem, factories="ab")
    return Pruner(layers, models, env_count, is_capped)


def decide(pruner, scores, done, model_index=0, curves=None):
    transition, action = Transition.create(*np.shape(scores)), Action.create(len(scores), 1)
    observation = transition.observation
    observation.scores[:], observation.model_index[:] = scores, model_index
    transition.done[:], observation.needs_verdict[:] = done, ~np.array(done)
    if curves is not None:
        width = np.shape(curves)[1]
        observation.curve[:, :width], observation.iterations[:, :width] = (
            curves,
            8 * np.arange(1, width + 1),
        )
    pruner.decide(transition, action)
    return action


def test_verdicts_and_estimates_match_hand_computed_values(eager_agent):
    pruner, nan = create_pruner(load_weights(eager_agent).pruner, 5, 3), np.nan
    rows = [[0.9, 0.8, 0.7], [0.85, nan, nan], [0.9, 0.6, nan], [0.95, 0.8, 0.1], [0.1, nan, nan]]
    assert not decide(pruner, rows, [False] * 5).kind.any()
    action = decide(pruner, rows, [True, False, False, False, False], model_index=[0, 0, 0, 0, 1])
    assert (action.kind == ActionKind.PRUNE).tolist() == [False, True, True, False, False]
    assert action.fit_count[1:3].tolist() == [1, 2]
    np.testing.assert_allclose(action.estimate[1:3], [0.65, 0.5], rtol=1e-6)


def test_a_capped_pruner_continues_a_mean_above_the_best_score(eager_agent):
    pruner = create_pruner(load_weights(eager_agent).pruner, 3, 3, is_capped=True)
    rows = [[0.9, 0.8, 0.7], [0.85, np.nan, np.nan], [0.85, 0.65, np.nan]]
    action = decide(pruner, rows, [True, False, False])
    assert (action.kind.tolist(), action.fit_count[2]) == ([0, 0, ActionKind.PRUNE], 2)


@pytest.mark.slow
def test_the_compiled_step_gives_the_verdicts_of_numpy_at_any_offset():
    def run_trials(is_compiled, offset):
        pruner, verdicts = create_pruner(load_shipped_weights().pruner, 2, 5), []
        if is_compiled:
            pruner.load(lambda: None)
            pruner.use_program()
        curves, rng = offset - draw_curves(0, 40, 12), np.random.default_rng(0)
        folds = curves[:, -1:] + rng.normal(0, 0.2, (40, 5))
        scores = folds.cumsum(axis=1) / np.arange(1, 6)
        for index in range(39):
            rows = slice(index, index + 2)
            action = decide(pruner, scores[rows], [True, False], curves=curves[rows])
            verdicts.append(action.kind[1] and (action.fit_count[1], action.checkpoint_count[1]))
        return verdicts

    expected = run_trials(False, 0)
    assert run_trials(True, 0) == run_trials(True, 1e6) == expected
    assert 0 in expected and any(verdict and verdict[1] for verdict in expected)


@pytest.fixture
def prunes_short_fits(monkeypatch):
    monkeypatch.setattr(host, "REPORT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(iterations, "REPORT_INTERVAL_SECONDS", 0)


@pytest.mark.slow
def test_seeded_pruning_within_a_fit_does_not_depend_on_the_workers(binary, prunes_short_fits):
    def describe_search(pool):
        problem = make_problem(XGBClassifier(n_estimators=70), *binary, scoring="roc_auc", cv=3)
        settings = {"agent": "random", "max_trials": 24, "seed": 0, "clock": FakeClock()}
        config = SearchConfig(pool, 0.0, **settings)
        result = run_search(problem, as_space(SPACE), config, RefitFinalizer(problem, config))
        return [(t.params, t.state, t.reward, t.path, t.curve) for t in result.trials]

    expected, rng = describe_search(InProcessPool(1)), np.random.default_rng(0)
    pool = InProcessPool(4, lambda task, control: time.sleep(rng.exponential(0.01)))
    assert describe_search(pool) == expected
    assert any(state == "pruned" and curve and not path for _, state, _, path, curve in expected)


@pytest.mark.slow
def test_a_resumed_search_prunes_as_an_uninterrupted_one(binary, prunes_short_fits, tmp_path):
    def run_search_cv(**settings):
        estimator, settings = XGBClassifier(n_estimators=70), {"agent": "random"} | settings
        search = SearchCV(estimator, SPACE, cv=3, max_trials=24, random_state=0, **settings)
        return search.set_params(scoring="neg_log_loss").fit(*binary)

    search = run_search_cv()
    run_search_cv(storage=tmp_path / "study", callbacks=[lambda trial: trial.number == 14])
    results, resumed = search.cv_results_, run_search_cv(storage=tmp_path / "study").cv_results_
    for key in ("state", "mean_test_score", "split0_test_score"):
        np.testing.assert_array_equal(resumed[key], results[key])
    assert np.isnan(results["split0_test_score"]).any()
    assert results["mean_test_score"].argmax() == search.best_index_
