import functools

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

from jaxhpo import Categorical, Int, agent
from jaxhpo.agent.networks import _matmul
from jaxhpo.policies import stopping
from jaxhpo_envs import FunctionEnv, MoveWrapper

KEY = jax.random.key(0)


def compute_advantages(
    terminated=(False, False, False), truncated=(False, False, False), valid=(True, True, True)
):
    rows = (1.0, 2.0, 3.0), (0.5, 1.0, 2.0), (1.0, 2.0, 4.0), terminated, truncated, valid
    columns = [jnp.array(row)[:, None] for row in rows]
    with jax.numpy_dtype_promotion("strict"):
        return agent.generalized_advantages(*columns, 0.5, 0.5)[:, 0].tolist()


@pytest.mark.slow
def test_advantages_match_hand_computed_values():
    # The errors r + V'/2 - V are 1, 2 and 3, and each step passes a quarter of its advantage back.
    assert compute_advantages() == [1 + 2.75 / 4, 2 + 3 / 4, 3]
    # Terminating drops the second step's V'/2 = 1; truncating keeps it. Both cut the chain.
    assert compute_advantages(terminated=(False, True, False)) == [1 + 1 / 4, 1, 3]
    assert compute_advantages(truncated=(False, True, False)) == [1 + 2 / 4, 2, 3]
    assert compute_advantages(valid=(True, False, True)) == [1 + 3 / 4, 0, 3]


@pytest.fixture(scope="module")
def move_problem():
    """From 5, going up earns 6, 7, 8, 9 and then 10 forever, and choice 2 earns 5 more."""
    space = {"x": Int(0, 10), "bonus": Categorical([0, 0.5, 5, 1])}
    env = MoveWrapper(FunctionEnv(lambda p: (p["x"] + p["bonus"]) / 15, space))
    envs = agent.reset_envs(KEY, env, env.default_params, 16)
    state = agent.init(
        KEY, agent.ActorCritic(env.moves.heads), envs.obs, agent.A2CConfig(gamma=0.8)
    )
    return env, envs, state


def collect_steps(move_problem, state, n_steps):
    env, envs, _ = move_problem
    return agent.collect_rollout(KEY, state, env, env.default_params, envs, n_steps)[1]


@pytest.mark.slow
def test_the_agent_beats_a_random_policy_and_nears_the_known_optimum(move_problem):
    env, envs, untrained = move_problem
    trained = agent.train(KEY, untrained, env, env.default_params, envs, 400)[0]
    optimum = (6 + 7 + 8 + 9 + 16 * 10 + 20 * 5) / 15 / 20
    assert collect_steps(move_problem, untrained, 20).reward.mean() < 0.6 * optimum
    assert 0.95 * optimum < collect_steps(move_problem, trained, 20).reward.mean() <= optimum + 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("n_steps", [5, 25])
def test_update_agrees_across_eager_jit_vmap_and_masking(move_problem, n_steps):
    state, steps = move_problem[2], collect_steps(move_problem, move_problem[2], n_steps)
    expected, metrics = agent.update(state, steps)
    assert jax.tree.map(jax.typeof, expected) == jax.tree.map(jax.typeof, state)
    masked = agent.update(state, steps._replace(valid=jnp.ones_like(steps.truncated)))[1]
    mapped = jax.vmap(agent.update, (None, 0))(state, jax.tree.map(lambda x: x[None], steps))[1]
    with jax.disable_jit():
        eager = agent.update(state, steps)[1]
    for other in (masked, mapped, eager):
        np.testing.assert_allclose(np.ravel(other), np.ravel(metrics), rtol=1e-4)


def test_actions_follow_the_policy_and_stay_within_each_head(move_problem):
    actions = agent.act(KEY, move_problem[2], jnp.zeros((6000, 2)))
    for head, size in enumerate((3, 4)):
        assert np.bincount(actions[:, head]) / 6000 == pytest.approx([1 / size] * size, abs=0.03)


@pytest.mark.parametrize(
    ("name", "heads", "message"),
    [
        ("Pendulum-v1", 1, "needs discrete actions"),
        ("points", 2, "needs discrete actions"),
        ("CartPole-v1", 3, "heads=2, but this one has heads=3"),
        ("CartPole-v1", (2,), "heads=2, but"),
        ("moves", (4, 3), r"heads=\(3, 4\), but"),
        ("moves", 12, r"heads=\(3, 4\), but"),
    ],
)
def test_actions_that_the_network_cannot_take_are_refused(move_problem, name, heads, message):
    env = {"moves": move_problem[0], "points": move_problem[0].env}.get(name) or gymnax.make(name)[
        0
    ]
    params = env.default_params
    envs = jax.eval_shape(lambda: agent.reset_envs(KEY, env, params, 2))
    state = jax.eval_shape(lambda obs: agent.init(KEY, agent.ActorCritic(heads), obs), envs.obs)
    for run in (agent.train, agent.collect_rollout):
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(lambda s, e, run=run: run(KEY, s, env, params, e, 1), state, envs)


class CountingEnv:
    """An episode's rewards are 1, 2 and so on. One of 3 steps terminates; others are truncated."""

    def reset(self, key, params):
        return jnp.zeros(1), (jnp.int32(0), jnp.int32(3))

    def step(self, key, state, action, params):
        time, length, obs = state[0] + 1, state[1], jnp.zeros(1)
        ends = (time == length) & (length == 3), (time == length) & (length != 3)
        return obs, (time % length, length), jnp.float32(time), *ends, {"final_observation": obs}


@pytest.mark.slow
def test_episode_returns_span_updates_and_calls():
    env = CountingEnv()
    envs = agent.reset_envs(KEY, env, None, 2)
    envs = envs._replace(state=(envs.state[0], jnp.int32([3, 4])))
    state = agent.init(KEY, agent.ActorCritic(2, ()), envs.obs)
    _, envs, first = agent.train(KEY, state, env, None, envs, 2, 2)
    assert (first.mean_return.tolist(), first.episode_count.tolist()) == ([0, 8], [0, 2])
    assert agent.TrainMetrics._fields[:4] == agent.A2CMetrics._fields
    assert envs.returns.tolist() == [1, 0]
    second = agent.train(KEY, state, env, None, envs, 2, 2)[2]
    assert (second.mean_return.tolist(), second.episode_count.tolist()) == ([6, 10], [1, 1])
    assert agent.collect_rollout(KEY, state, env, None, envs, 7)[0].returns.tolist() == [3, 6]

    untracked = agent.EnvBatch(envs.obs, envs.state)
    outputs = jax.eval_shape(lambda envs: agent.train(KEY, state, env, None, envs, 2), untracked)
    assert jax.tree.structure(outputs[1]) == jax.tree.structure(untracked)


class NnxActorCritic(nnx.Module):
    def __init__(self, rngs):
        self.actor, self.critic = nnx.Linear(1, 2, rngs=rngs), nnx.Linear(1, 1, rngs=rngs)
        self.offset = nnx.Variable(jnp.ones(()))

    def logits(self, obs):
        return self.actor(obs + self.offset)

    def value(self, obs):
        return self.critic(obs + self.offset)[:, 0]


@pytest.mark.slow
def test_an_nnx_modules_params_are_trained_in_a_copy():
    class ActionRewardEnv(CountingEnv):
        def step(self, key, state, action, params):
            obs, state, _, *rest = super().step(key, state, action, params)
            return obs, state, jnp.float32(action), *rest

    env, module = ActionRewardEnv(), NnxActorCritic(nnx.Rngs(0))
    envs = agent.reset_envs(KEY, env, None, 8)
    initial_logits = module.logits(envs.obs)
    state = agent.init(KEY, module, envs.obs, agent.A2CConfig(learning_rate=0.1))
    np.testing.assert_array_equal(state.to_module().logits(envs.obs), initial_logits)
    trained, _, metrics = agent.train(KEY, state, env, None, envs, 100)
    assert metrics.mean_return[-1] > 2.7
    assert agent.act(KEY, trained, envs.obs).mean() > 0.8
    restored = serialization.from_bytes(state, serialization.to_bytes(trained)).to_module()
    assert isinstance(restored, NnxActorCritic)
    assert jax.nn.softmax(restored.logits(envs.obs))[0, 1] > 0.95
    assert restored.offset[...] == 1
    np.testing.assert_array_equal(module.logits(envs.obs), initial_logits)
    other = agent.init(KEY, NnxActorCritic(nnx.Rngs(1)), envs.obs)
    assert jax.tree.structure(other) == jax.tree.structure(trained)


def test_a_network_that_the_agent_cannot_carry_is_refused():
    module = NnxActorCritic(nnx.Rngs(0))
    module.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"variable dropout\.rngs"):
        agent.init(KEY, module, None)
    with pytest.raises(TypeError, match="Linen or NNX module"):
        agent.init(KEY, NnxActorCritic, None)


def test_matmul_gradient_matches_jnp_matmul():
    x, kernel = jax.random.normal(KEY, (2, 3, 4)), jax.random.normal(KEY, (4, 5))
    actual, expected = (
        jax.grad(lambda x, k, product=product: jnp.sin(product(x, k)).sum(), (0, 1))(x, kernel)
        for product in (_matmul, jnp.matmul)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


def get_statuses(config, *batches):
    state, actual = stopping.init(np.float32), []
    for batch in batches:
        done = jnp.array([reward is not None for reward in batch])
        rewards = jnp.array([99.0 if reward is None else reward for reward in batch])
        state, status = jax.jit(stopping.check)(config, state, rewards, done)
        actual.append(stopping.StopStatus(int(status)).name.lower() if status else None)
    return actual


def test_target_stops_only_on_a_finished_reward():
    config = stopping.StopConfig(target=0.95)
    assert get_statuses(config, [0.9, None], [np.nan, 0.5], [0.95, np.nan]) == [
        None,
        None,
        "target",
    ]


def test_convergence_counts_trials_since_a_real_gain():
    batches = [-1.0, -2.0], [-0.9999, np.nan], [-0.5, -3.0], [-0.5, None], [-0.6, -0.4999]
    assert get_statuses(stopping.StopConfig(n_trials_no_change=3), *batches) == [None] * 4 + [
        "converged"
    ]


@pytest.mark.parametrize("name", ["Catch-bsuite", "Breakout-MinAtar"])
def test_training_accepts_image_observations(name):
    env, params = gymnax.make(name)

    def train_agent(key):
        envs = agent.reset_envs(key, env, params, 4)
        state = agent.init(key, agent.ActorCritic(env.num_actions), envs.obs)
        return agent.train(key, state, env, params, envs, 7)[2].entropy

    assert jax.eval_shape(train_agent, KEY).shape == (7,)


@pytest.mark.parametrize(
    "obs",
    [
        np.arange(12).reshape(2, 3, 2) % 5 == 0,
        np.int32([1, 2]),
        {"image": np.uint8([[[1, 2]], [[3, 4]]]), "speed": np.float32([0.5, -1])},
    ],
    ids=["boolean image", "scalar", "dict"],
)
def test_observation_is_equivalent_to_its_flattened_values(obs):
    vectors = np.hstack([np.float32(leaf).reshape(2, -1) for leaf in jax.tree.leaves(obs)])
    network = agent.ActorCritic(3, hidden=())
    state = agent.init(KEY, network, obs)
    assert state.to_module().logits(obs).shape == (2, 3)
    for method in ("logits", "value"):
        apply = jax.jit(functools.partial(network.apply, state.variables, method=method))
        np.testing.assert_allclose(apply(obs), apply(vectors), rtol=1e-5)
