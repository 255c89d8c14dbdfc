"""`CurveEnv`, its tasks and their file."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from curves import draw_curves, run_search
from jaxhpo import JaxhpoError
from jaxhpo.policies.curve_pruner import compute_prune_logit
from jaxhpo.policies.pretrained.weights import load_shipped_weights
from jaxhpo.pretraining.curve_variants import draw_variant
from jaxhpo.pretraining.pruner import get_actor_layers, init_pruner
from jaxhpo_envs import CurveEnv, CurveTask, ResultRule, load_curves, save_curves
from jaxhpo_envs.curves.tasks import DecisionTable

pytestmark = pytest.mark.slow
LAYERS = load_shipped_weights().pruner


def start_in_order(env):
    """Return the first observation and state of a search that replays the trials in order."""
    resets = (env.reset(jax.random.key(seed)) for seed in range(100))
    return next(reset for reset in resets if reset[1].search.stride == 1)


def test_rewards_match_hand_computed_values():
    # The results are 1, 3 and 5, so a regret of 1 is 3 above the lowest: the median of the others.
    losses = np.array([[7, 4, 3], [7, 2.5, 1], [6, 5, 5]])
    env = CurveEnv([CurveTask(losses, is_ordered=True)])
    state, rows = start_in_order(env)[1], []
    for action in [0, 0, 0, 1]:
        _, state, reward, terminated, _, info = env.step(jax.random.key(0), state, action)
        rows.append((reward, terminated, info["regret"], info["work"]))
    regrets = np.array([6, 3, 2, 1.5]) / 3
    gains = -np.diff(np.log(regrets + 0.02))
    expected_rewards = [*(gains - 1.4 / 3 / np.array([0.5, 0.5, 1.5 * (1 + 1 / 55)])), 0]
    expected = expected_rewards, [0, 1, 0, 1], [1, 2 / 3, 0.5, 0.5], np.array([2, 3, 5, 5]) / 3
    np.testing.assert_allclose(np.array(rows).T, expected, atol=1e-5)


def test_the_environment_and_the_host_pruner_agree():
    curves = draw_curves(1, trial_count=40)
    env = CurveEnv([CurveTask(curves, rule=ResultRule.BEST_IF_COMPLETE, is_ordered=True)])

    def run_step(carry, key):
        obs, state = carry
        action = compute_prune_logit(LAYERS, obs["features"], jnp) > 0
        obs, state, _, terminated, _, info = env.step(key, state, action)
        return (obs, state), (terminated, info["work"])

    keys = jax.random.split(jax.random.key(0), 600)
    terminated, work = jax.lax.scan(run_step, start_in_order(env), keys)[1]
    lengths = np.diff(work[terminated][:40] * 30, prepend=0).round()
    np.testing.assert_array_equal(lengths, run_search(LAYERS, curves))


def test_only_the_hindsight_depends_on_the_rest_of_the_curve():
    curves = draw_curves(0)
    changed = curves - (np.arange(30) > 0) * np.random.default_rng(0).random(curves.shape)
    first, second = (
        start_in_order(CurveEnv([CurveTask(c, is_ordered=True)]))[0] for c in (curves, changed)
    )
    np.testing.assert_allclose(first["features"], second["features"], atol=1e-5)
    assert not np.allclose(first["hindsight"], second["hindsight"])


def test_all_variants_give_finite_observations_under_jit_and_vmap():
    rng, tasks = np.random.default_rng(0), [CurveTask(draw_curves(0, trial_count=12))]
    env = CurveEnv([draw_variant(tasks, rng) for _ in range(60)])
    params = env.default_params.replace(max_workers=16, min_search_fraction=0.1)

    def run_episodes(key):
        def run_step(state, key):
            obs, state, reward, *_ = env.step(key, state, jax.random.bernoulli(key, 0.2), params)
            return state, (obs, reward)

        return jax.lax.scan(run_step, env.reset(key, params)[1], jax.random.split(key, 300))[1]

    obs, rewards = jax.jit(jax.vmap(run_episodes))(jax.random.split(jax.random.key(0), 64))
    assert all(np.isfinite(array).all() for array in (*obs.values(), rewards))
    assert np.abs(obs["features"]).max() <= 2


def test_the_flax_actor_matches_the_host_actor():
    env = CurveEnv([CurveTask(draw_curves(0))])
    state = init_pruner(jax.random.key(0), env, LAYERS)
    features = np.random.default_rng(0).normal(size=(5, len(LAYERS[0][0]))).astype(np.float32)
    logits = state.network.apply(state.variables, {"features": features}, method="logits")
    expected = compute_prune_logit(LAYERS, features, np)
    np.testing.assert_allclose(logits[:, 1] - logits[:, 0], expected, atol=1e-4)
    np.testing.assert_equal(get_actor_layers(state), LAYERS)


@pytest.mark.parametrize(
    "fields",
    [
        {"losses": np.ones(4)},
        {"losses": np.full((2, 2), np.nan)},
        {"steps": [0, 0, 1]},
        {"lengths": [1, 4]},
        {"costs": [1, 0]},
    ],
)
def test_an_invalid_task_names_its_field(fields):
    with pytest.raises(JaxhpoError, match=next(iter(fields))):
        DecisionTable.from_tasks([CurveTask(**{"losses": np.ones((2, 3))} | fields)])


def test_curves_survive_their_file(tmp_path):
    tasks = {
        "a/b": CurveTask(draw_curves(0), costs=np.arange(1, 61), rule=ResultRule.LAST_IF_COMPLETE),
        "c": CurveTask(np.eye(3), steps=np.array([1, 5, 9]), is_length_known=False),
    }
    save_curves(tmp_path / "curves.npz", tasks)
    actual = load_curves(tmp_path / "curves.npz")
    np.testing.assert_equal(
        *({k: dataclasses.asdict(t) for k, t in d.items()} for d in (actual, tasks))
    )
    np.savez(tmp_path / "other.npz", losses=np.eye(3))
    with pytest.raises(JaxhpoError, match="not from `jaxhpo collect`"):
        load_curves(tmp_path / "other.npz")
