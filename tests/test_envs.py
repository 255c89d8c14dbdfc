import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments.environment import Environment
from sklearn.svm import SVC

from jaxhpo import Categorical, Float, Int, SearchCV
from jaxhpo.search.proposer import Proposer
from jaxhpo.storage.database import Study
from jaxhpo_envs import FunctionEnv, MoveWrapper, fit_step, open_fit_env
from jaxhpo_envs.evaluation.budget import TimeBudget
from jaxhpo_envs.evaluation.engine import Engine
from toys import ROWS, Toy, logged

KEYS = jax.random.split(jax.random.key(0), 8)
SPACE = {"x": Float(0, 1)}


@pytest.fixture
def callbacks(monkeypatch):
    """The batch size of each call that XLA makes to the host, which finds its engine by handle."""
    sizes = []

    class Counted(dict):
        def get(self, handle):
            step = super().get(handle)
            return lambda action: sizes.append(len(jax.tree.leaves(action)[0])) or step(action)

    monkeypatch.setattr(fit_step, "_host_steps", Counted())
    return sizes


def test_one_callback_for_each_batch_and_one_fit_for_each_configuration(callbacks, tmp_path):
    points = jnp.linspace(0, 0.7, 8)[:, None]
    with open_fit_env(Toy(log=tmp_path / "log"), *ROWS, SPACE, cv="holdout") as (env, trials):
        assert isinstance(env, Environment)
        state = jax.vmap(env.reset)(KEYS)[1]
        assert callbacks == []

        # The action never changes, which would let JAX hoist a pure callback out of the loop.
        def step(state, _):
            _, state, reward, *_ = jax.vmap(env.step)(KEYS, state, points)
            return state, reward

        rewards = jax.jit(lambda state: jax.lax.scan(step, state, length=3)[1])(state)
    assert callbacks == [8, 8, 8]
    np.testing.assert_allclose(rewards, np.tile(-((points.T - 0.3) ** 2), (3, 1)), atol=1e-6)
    assert (len(trials), len(logged(tmp_path / "log"))) == (24, 8)


def test_nested_maps_share_one_callback_and_failures_get_the_lowest_reward(callbacks):
    space = {"x": Float(0, 1), "fault": [None, "raise"]}
    points = jnp.array([[[0.3, 0], [0.8, 0]], [[0.3, 1], [0.4, 0]]])
    with open_fit_env(Toy(), *ROWS, space, cv=2) as (env, _):
        state = env.reset(KEYS[0])[1]
        step = jax.vmap(jax.vmap(lambda point: env.step(KEYS[0], state, point)))
        _, _, rewards, _, _, info = step(points)
    assert callbacks == [4]
    np.testing.assert_allclose(rewards, [[0, -0.25], [-0.25, -0.01]], atol=1e-6)
    assert info["failed"].tolist() == [[False, False], [True, False]]


def test_a_host_error_ends_the_episode_and_is_raised_as_itself(monkeypatch):
    monkeypatch.setattr(Engine, "submit", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), open_fit_env(Toy(), *ROWS, SPACE) as (env, _):
        terminated = env.step(KEYS[0], env.reset(KEYS[0])[1], jnp.zeros(1))[3]
    assert terminated


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["pretrained", "paper", "random"])
def test_every_agent_reaches_its_fits_through_whole_batches(callbacks, agent):
    space = {"x": Float(0, 1, step=0.01)}
    search = SearchCV(Toy(), space, cv=2, agent=agent, max_trials=32, random_state=0).fit(*ROWS)
    assert set(callbacks) == {16}
    assert len(callbacks) >= 16
    assert len(search.cv_results_["params"]) == 32


@pytest.mark.slow
@pytest.mark.parametrize(
    "limit", [{"time_budget": 9}, {"max_trials": 2}, {"max_trials": 6, "time_budget": 5}], ids=str
)
def test_the_default_agent_calls_back_and_updates_under_any_limit(
    callbacks, binary, limit, monkeypatch, tmp_path
):
    # The clock stands still, so that the budget is short on any machine and never runs out.
    monkeypatch.setattr(TimeBudget, "seconds_left", limit.get("time_budget", math.inf))
    states, step = [], Proposer.step
    monkeypatch.setattr(Proposer, "step", lambda self: (step(self), states.append(self.state))[0])
    search = SearchCV(SVC(), cv=2, refit=False, storage=tmp_path, **limit).fit(*binary)
    with Study.open(tmp_path) as study:
        n_updates = len(study.get_metadata("updates"))
    learner = states[-1].sampler_state.learner
    assert set(callbacks) == {16}
    assert len(callbacks) >= len(states) - 1
    # Adam counts its own steps, inside the compiled program.
    assert optax.tree.get(learner.opt_state, "count") == n_updates >= 1
    assert isinstance(learner.weights, jax.Array)
    assert states[-1].sampler_state.posterior.observed.filled.sum() == min(
        len(search.cv_results_["params"]), 64
    )


def test_function_env_follows_the_gymnax_contract():
    env = FunctionEnv(lambda p: p["x"] * p["n"], {"x": Float(0, 2), "n": Int(1, 3)})
    params = env.default_params.replace(max_steps_in_episode=2)
    obs, state = env.reset(KEYS[0], params)
    action = jnp.array([0.75, 1.0])
    assert env.observation_space(params).contains(obs)
    assert env.action_space(params).contains(action)
    obs, state, reward, terminated, truncated, _ = env.step(KEYS[0], state, action, params)
    assert (reward, terminated, truncated, obs.tolist()) == (4.5, False, False, [0.75, 1.0])
    obs, state, _, terminated, truncated, info = env.step(KEYS[0], state, action, params)
    assert (terminated, truncated, obs.tolist(), state.time) == (False, True, [0.5, 0.5], 0)
    assert info["final_observation"].tolist() == [0.75, 1.0]


@pytest.mark.parametrize("flat", [False, True])
def test_moves_go_one_step_and_stop_at_the_edge(flat):
    space = {"n": Int(100, 300, step=100, start=100), "c": Categorical([1, 2], start=1)}
    env = MoveWrapper(FunctionEnv(lambda p: p["n"] + p["c"], space), flat)
    state, rewards = env.reset(KEYS[0])[1], []
    for move, choice in [(0, 0), (2, 1), (1, 0), (2, 0), (2, 1), (0, 1)]:
        action = 2 * move + choice if flat else jnp.array([move, choice])
        _, state, reward, *_ = env.step(KEYS[0], state, action)
        rewards.append(int(reward))
    assert rewards == [101, 202, 201, 301, 302, 202]
