"""The loop over checkpoints, with a fake clock and a pool that runs fits in this process."""

import threading
import time

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import cross_val_score
from xgboost import XGBClassifier

from engines import FakeClock, InProcessPool, create_engine
from jaxhpo import Float
from jaxhpo.ensemble.refit_finalizer import RefitFinalizer
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.proposer import Proposer
from jaxhpo.search.run import run_search
from jaxhpo_envs.evaluation.host import TrialHost
from jaxhpo_envs.evaluation.records import Checkpoint
from jaxhpo_envs.evaluation.scheduler import Scheduler
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.evaluation.transitions import Action, ActionKind
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.fit_step import decode_float64, encode_float64
from jaxhpo_envs.spaces import as_space
from processes import wait_until
from toys import ROWS, Toy

SPACE = {"x": Float(0, 1)}


def search_toy(pool, toy=None, **settings):
    problem = make_problem(toy or Toy(ripple=0.01), *ROWS, cv=4)
    config = SearchConfig(pool, 0.0, **{"seed": 0, "clock": FakeClock()} | settings)
    return run_search(problem, as_space(SPACE), config, RefitFinalizer(problem, config))


def describe_trials(result):
    return [(t.params, t.state, t.reward, len(t.splits)) for t in result.trials]


def create_start_action(*values):
    action = Action.create(len(values), 1)
    action.kind[:], action.point[:, 0] = ActionKind.START, values
    return action


@pytest.mark.parametrize("seed", range(3))
def test_seeded_trials_do_not_depend_on_worker_count_or_fit_duration(seed):
    rng = np.random.default_rng(seed)
    settings = {"agent": "random", "max_trials": 40, "seed": seed}
    expected = describe_trials(search_toy(InProcessPool(1), **settings))
    pool = InProcessPool(5, lambda task, control: time.sleep(rng.exponential(0.002)))
    assert describe_trials(search_toy(pool, **settings)) == expected
    assert {state for _, state, *_ in expected} == {"complete", "pruned"}


@pytest.mark.slow
def test_the_sampler_depends_on_the_rewards_of_the_environments(monkeypatch):
    def get_median_error():
        result = search_toy(InProcessPool(), Toy(), max_trials=40, n_envs=4, early_stop=False)
        return np.median([abs(trial.params["x"] - 0.3) for trial in result.trials[20:]])

    def step_without_rewards(host, action, step=TrialHost.step):
        return step(host, action)._replace(reward=np.zeros(4))

    assert get_median_error() < 0.05
    monkeypatch.setattr(TrialHost, "step", step_without_rewards)
    assert get_median_error() > 0.1


def test_the_pruner_depends_on_the_observations_of_the_environments(monkeypatch):
    def step_without_scores(host, action, step=TrialHost.step):
        transition = step(host, action)
        scores = transition.observation.scores * 0
        return transition._replace(observation=transition.observation._replace(scores=scores))

    assert "pruned" in {
        t.state for t in search_toy(InProcessPool(), agent="grid", racing=True).trials
    }
    monkeypatch.setattr(TrialHost, "step", step_without_scores)
    result = search_toy(InProcessPool(), agent="grid", racing=True)
    assert {trial.state for trial in result.trials} == {"complete"}


def test_the_search_ends_when_the_clock_reaches_the_deadline():
    clock = FakeClock()

    def advance_clock(task, control):
        clock.now += 1
        wait_until(lambda: clock.now < 15 or control.is_cancelled)
        control.raise_if_cancelled()

    pool = InProcessPool(1, advance_clock)
    result = search_toy(pool, agent="grid", time_budget=15, clock=clock, early_stop=False)
    assert (result.stop_reason, len(pool.tasks)) == ("time_budget", 15)
    assert [trial.state for trial in result.trials] == ["complete"] * (14 // 4)


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [True, False])
def test_only_a_cache_miss_postpones_the_refinement_reserve(monkeypatch, is_cached):
    clock, trials, design_count = FakeClock(), [], 8

    def load_slowly(proposer, on_compile, load=Proposer.load):
        if not is_cached:
            on_compile()
        load(proposer)
        wait_until(lambda: len(trials) == design_count)
        clock.now = 60

    monkeypatch.setattr(Proposer, "load", load_slowly)
    monkeypatch.setattr(
        RefitFinalizer, "estimate_seconds", lambda self, best, may_refine: 50 * may_refine
    )
    settings = {"agent": "random", "n_envs": design_count, "early_stop": False, "clock": clock}
    result = search_toy(InProcessPool(), time_budget=100, callbacks=[trials.append], **settings)
    assert result.stop_reason == "time_budget"
    sampler_count = len(result.trials) - design_count
    assert sampler_count == 0 if is_cached else 2 <= sampler_count <= 4


def test_a_verdict_prunes_a_running_fit_at_its_reported_checkpoint(binary):
    is_cancelled = threading.Event()

    def report_and_wait(task, control):
        control.report([Checkpoint(8, 0.7, -0.7), Checkpoint(16, 0.9, -0.9)])
        wait_until(lambda: control.is_cancelled)
        is_cancelled.set()
        control.raise_if_cancelled()

    problem = make_problem(XGBClassifier(), *binary, cv="holdout")
    scheduler, pool = Scheduler(needs_verdicts=True), InProcessPool(1, report_and_wait)
    with create_engine(problem, {"gamma": Float(0, 1)}, pool, scheduler).run_workers() as engine:
        host = TrialHost(engine, 1)
        observation, _, done, _ = host.step(action := create_start_action(0.5))
        np.testing.assert_allclose(observation.curve[0, :3], [-0.7, -0.9, np.nan])
        assert (observation.iterations[0, :2].tolist(), done.tolist()) == ([8, 16], [False])
        action.kind[:], action.estimate[:] = ActionKind.PRUNE, -3.0
        action.checkpoint_count[:] = 1
        _, reward, done, _ = host.step(action)
        assert is_cancelled.wait(60)
    assert (reward.tolist(), done.tolist(), engine.trials[0].state) == ([-3.0], [True], "pruned")
    assert engine.trials[0].curve == [(8, -0.7)]


@pytest.mark.parametrize(
    "estimator",
    [
        XGBClassifier(n_estimators=40),
        RandomForestClassifier(40, min_samples_leaf=5),
        HistGradientBoostingClassifier(max_iter=40),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.parametrize("scoring", ["neg_log_loss", "roc_auc"])
def test_observations_have_the_metric_at_each_checkpoint(estimator, scoring, binary):
    problem = make_problem(estimator := clone(estimator), *binary, scoring=scoring, cv=2)
    with create_engine(problem, {"random_state": [0]}, InProcessPool()).run_workers() as engine:
        observation, reward, done, _ = TrialHost(engine, 1).step(create_start_action(0.5))
    assert (observation.iterations[0, :3].tolist(), observation.max_iterations) == ([8, 16, 32], 40)
    assert (done[0], reward[0]) == (True, observation.scores[0, 1])
    estimator.set_params(random_state=0, **{get_estimator_family(estimator).size_param: 32})
    (expected,) = cross_val_score(estimator, *binary, scoring=scoring, cv=problem.splits[:1])
    assert observation.curve[0, 2] == pytest.approx(expected, rel=1e-5)


def test_a_prune_ahead_of_its_turn_only_suspends_the_trial():
    may_finish = threading.Event()
    pool = InProcessPool(2, lambda task, control: task.params["x"] > 0.5 or may_finish.wait(60))
    problem = make_problem(Toy(), *ROWS, cv=[(np.arange(20), np.arange(20, 40))])
    with create_engine(
        problem, SPACE, pool, Scheduler(needs_verdicts=True)
    ).run_workers() as engine:
        host = TrialHost(engine, 2)
        action = create_start_action(0.25, 0.75)
        assert not host.step(action).done.any()
        action.kind[:] = ActionKind.CONTINUE, ActionKind.PRUNE
        may_finish.set()
        while not host.step(action).done.any():
            pass
        action.kind[:] = ActionKind.CONTINUE
        assert host.step(action).done.tolist() == [False, True]
    assert [trial.state for trial in engine.trials] == ["complete", "complete"]


def test_the_cost_model_scales_its_static_estimate_to_the_measured_fits():
    problem = make_problem(Toy(), *ROWS, cv=2)
    with create_engine(problem, SPACE, InProcessPool()).run_workers() as engine:
        spec, costs = engine.submit_point(np.array([0.5]), slot=0).spec, engine.costs
        ((_, trial),) = engine.wait_for_trials()
    assert costs.estimate_fit_seconds(spec) == pytest.approx(trial.seconds_per_fit)
    assert costs.count_work(spec) == pytest.approx(0.005 + 20e-6)


def test_float64_passes_through_uint32_unchanged():
    values = np.array([[1e300, 1 + 1e-15, np.nan]])
    encoded = encode_float64(values)
    assert (encoded.dtype, encoded.shape) == (np.uint32, (1, 3, 2))
    np.testing.assert_array_equal(decode_float64(encoded), values)
