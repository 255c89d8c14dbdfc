"""Searches are invariant to the offset and scale of their objective."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhpo import Float, SearchCV, Tuner, minimize
from jaxhpo.policies.protocol import StopConfig, StopStatus
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.proposer import Proposer
from jaxhpo_envs.spaces import as_space
from toys import ROWS, Toy

pytestmark = pytest.mark.slow

SPACE = {"x": Float(-5, 5), "y": Float(-5, 5)}
AFFINE_TRANSFORMS = [(1e-12, 0), (1e30, 0), (1e200, 0), (1e-200, 0), (1, 1e9), (2**-22, -40)]


def run_tuner(objective, counts=(40,), **options):
    for count in counts:
        tuner = Tuner(SPACE, **options)
        for _ in range(count // 2):
            for trial in tuner.ask(2):
                tuner.tell(trial, objective(**trial.params))
        tuner.close()
    return [trial.params for trial in tuner.trials]


@pytest.mark.parametrize("agent", ["pretrained", "paper"])
@pytest.mark.parametrize("seed", range(3))
def test_tuner_makes_the_same_trials_also_after_resuming(agent, seed, tmp_path):
    x_center, y_center = np.random.default_rng(seed).uniform(-3, 3, 2)

    def objective(x, y):
        value = np.nan if x > 4.5 else abs(x - x_center) + (y - y_center) ** 2 + np.sin(3 * x)
        # Rounded so that float64 represents the sum with each offset exactly.
        return np.round(value * 2**20) / 2**20

    expected = run_tuner(objective, seed=seed, agent=agent)
    for scale, offset in AFFINE_TRANSFORMS:

        def transformed_objective(x, y, scale=scale, offset=offset):
            return offset + scale * objective(x, y)

        assert run_tuner(transformed_objective, seed=seed, agent=agent) == expected
    assert (
        run_tuner(transformed_objective, (16, 24), seed=seed, agent=agent, storage=tmp_path)
        == expected
    )


def test_huge_first_value_does_not_reduce_later_precision():
    tuner = Tuner(SPACE, seed=0)
    tuner.add({"x": 5, "y": 5}, 1.7e308)
    for _ in range(60):
        (trial,) = tuner.ask()
        tuner.tell(trial, 1e-9 * (trial.params["x"] ** 2 + trial.params["y"] ** 2))
    assert tuner.best_value < 1e-11


@pytest.mark.parametrize("agent", ["pretrained", "paper"])
def test_minimize_makes_the_same_trials(agent):
    def run_minimize(scale, offset):
        def objective(params):
            # Integers, so that float32 represents their sum with the offset exactly.
            return offset + scale * jnp.round(9 * (params["x"] - 1) ** 2 + 9 * params["y"] ** 2)

        return minimize(objective, SPACE, jax.random.key(0), 8, 8, agent=agent).params["x"].tolist()

    assert (
        run_minimize(1, 0)
        == run_minimize(2.0**-100, 0)
        == run_minimize(2.0**115, 0)
        == run_minimize(1, 1e7)
    )


def test_search_makes_the_same_trials_and_stops_at_the_same_one():
    def run_search(scale, offset):
        def scorer(model, X, y):
            return offset + scale * (0.9 + model.score(X, y))

        search = SearchCV(Toy(), {"x": Float(0, 1)}, scorer, cv="holdout", random_state=0)
        assert search.set_params(refit=False).fit(*ROWS).stop_reason_ == "converged"
        return search.cv_results_["params"]

    assert run_search(1, 0) == run_search(1e-12, 0) == run_search(1e200, 0) == run_search(1, 1e4)


def get_stop_statuses(stop, rewards):
    spec, stop_statuses = PolicySpec.load("random"), []
    proposer = Proposer(spec, as_space(SPACE), 1, 0, stop, lambda rng: iter(()), True)
    for reward in rewards:
        proposer.tell(0, reward)
        stop_statuses.append(proposer.step())
    return stop_statuses


def test_accuracy_gain_is_relative_to_the_remaining_error():
    stop = StopConfig(n_trials_no_change=1, tolerance=0.1)
    assert get_stop_statuses(stop, [0.98, 0.985, 0.986]) == [0, 0, StopStatus.CONVERGED]


def test_target_is_compared_at_the_precision_of_the_reward():
    rewards = [np.nan, 1e9, 1e9 + 1, 1e9 + 2]
    assert get_stop_statuses(StopConfig(target=1e9 + 2), rewards) == [0, 0, 0, StopStatus.TARGET]
    assert get_stop_statuses(StopConfig(target=0.8), [0.7 + 0.1]) == [StopStatus.TARGET]
