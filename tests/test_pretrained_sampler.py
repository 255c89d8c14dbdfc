"""The pretrained sampler: its geometry, Gaussian process and search quality."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhpo import Float, Int, Tuner, make_policy, minimize
from jaxhpo.policies import stopping
from jaxhpo.policies.pretrained import gaussian_process
from jaxhpo.policies.pretrained.gaussian_process import (
    CAPACITY,
    GaussianProcess,
    Observations,
    warp_rewards,
)
from jaxhpo.policies.pretrained.geometry import Geometry
from jaxhpo.policies.pretrained.sampler import compute_improvements
from jaxhpo.policies.pretrained.weights import load_shipped_weights
from jaxhpo_envs.spaces import as_space

SPACE_2D = {"x": Float(-5, 5), "y": Float(-5, 5)}


@pytest.mark.slow
@pytest.mark.extended
def test_median_best_value_on_a_quadratic_is_far_below_random_search():
    def compute_median_best_value(agent):
        def run_search(key):
            return minimize(
                lambda p: (p["x"] - 1) ** 2 + (p["y"] + 2) ** 2, SPACE_2D, key, 16, 4, agent=agent
            ).best_value

        return jnp.median(jax.lax.map(run_search, jax.random.split(jax.random.key(0), 20)))

    assert compute_median_best_value("pretrained") < compute_median_best_value("random") / 12


@pytest.mark.slow
def test_sampler_optimizes_a_mixed_conditional_space():
    space = {
        "kind": ["a", "b", "c"],
        "n": Int(1, 30, when={"kind": ["b"]}),
        "x": Float(1e-3, 10, log=True),
    }
    tuner = Tuner(space, seed=0)
    for _ in range(60):
        (trial,) = tuner.ask()
        params = trial.params
        penalty = abs(params["n"] - 20) / 10 if "n" in params else 2
        tuner.tell(trial, np.log10(params["x"]) ** 2 + penalty)
    assert tuner.best_value < 0.15


def test_snap_maps_equal_configurations_to_equal_points():
    geometry = Geometry.from_space(
        as_space({"kind": ["a", "b"], "x": Float(0, 1, when={"kind": "b"})})
    )
    points = jnp.array([[0.1, 0.2], [0.4, 0.9], [1.0, 0.125]])
    assert geometry.snap_points(points).tolist() == [[0.25, 0.5], [0.25, 0.5], [0.75, 0.125]]


def test_snap_deactivates_a_parameter_whose_parent_is_inactive():
    space = {"a": [0, 1], "b": Int(0, 1, when={"a": 1}), "x": Float(0, 1, when={"b": 1})}
    points = Geometry.from_space(as_space(space)).snap_points(
        jnp.array([[0.1, 0.9, 0.125], [0.9, 0.9, 0.125]])
    )
    assert points.tolist() == [[0.25, 0.5, 0.5], [0.75, 0.75, 0.125]]


@pytest.mark.slow
def test_observations_at_capacity_evict_the_lowest_rewards():
    rewards = jnp.arange(CAPACITY + 3.0).at[-1].set(jnp.nan)
    observed = Observations.create_empty(1).add_results(rewards[:, None], rewards, rewards != 10)
    assert observed.rewards.tolist() == [n for n in range(CAPACITY + 1, 0, -1) if n != 10]


@pytest.mark.slow
def test_warp_is_invariant_to_affine_changes_of_the_metric():
    rewards, mask = jnp.array([3.0, 2.0, 0.0, -1e30, np.nan, 0.0]), jnp.arange(6) < 5
    scores = warp_rewards(rewards, mask)[0]
    np.testing.assert_allclose(warp_rewards(1e4 * rewards - 7, mask)[0], scores, rtol=1e-5)
    assert (np.diff(scores[:5]) < -0.05).all()


@pytest.mark.slow
@pytest.mark.extended
def test_online_updates_change_the_network_weights_slightly():
    policy = make_policy(SPACE_2D)
    state, points = policy.init(jax.random.key(0))
    for _ in range(3):
        state, points, _ = policy.step(state, -points.sum(1))
    weights = state.sampler.sampler_state.learner.weights
    assert 0 < np.abs(weights - load_shipped_weights().network).max() < 1e-3


def test_improvements_match_hand_computed_values():
    rewards = np.float32([0, -0.75, -1.25, -3, np.nan])
    assert compute_improvements(rewards, np.float32(-1.25)).tolist() == [1, 0.5, 0, 0, 0]
    assert compute_improvements(rewards, np.float32(np.nan)).tolist() == [0] * 5


@pytest.mark.slow
def test_online_reward_is_the_scaled_decrease_in_the_best_loss():
    policy = make_policy(SPACE_2D, n_envs=4)
    state, _ = policy.init(jax.random.key(0))
    state, _, _ = policy.step(state, -np.array([10.0, 14, 16, 18]))
    state, _, _ = policy.step(state, -np.array([6.0, 9, 12, np.nan]))
    # The best loss is now 6 and the median is 12, so the unit is 6. The previous best was 10.
    expected = np.mean([4 / 6, 1 / 6, 0, 0])
    assert state.sampler.sampler_state.metrics.mean_reward == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_critic_value_of_a_choice_does_not_depend_on_its_result():
    policy = make_policy(SPACE_2D, n_envs=4)
    state, _ = policy.init(jax.random.key(0))
    state, _, _ = policy.step(state, -np.array([10.0, 14, 16, 18]))
    learner, obs = state.sampler.sampler_state.learner, state.sampler.sampler_state.obs
    # The last feature is the hint, which has the true regret in meta-training.
    assert not np.any(obs[..., -1])
    values = learner.network.apply(learner.variables, obs, method="value")
    for losses, rewards in [([6.0, 9, 12, np.nan], [4 / 6, 1 / 6, 0, 0]), ([20.0] * 4, [0] * 4)]:
        metrics = policy.step(state, -np.array(losses))[0].sampler.sampler_state.metrics
        expected = np.mean(np.square(np.array(rewards) - values))
        assert metrics.value_loss == pytest.approx(expected, rel=1e-3)


@pytest.mark.extended
@pytest.mark.slow
def test_second_process_loads_the_policy_from_the_compilation_cache(script, tmp_path):
    source = f"""
        import os
        os.environ["JAX_COMPILATION_CACHE_DIR"] = {str(tmp_path / "cache")!r}
        import jax
        from jaxhpo import Float, Tuner
        from jaxhpo.policies.paper import PaperSampler

        traced, ask, settings = [], PaperSampler.ask, dict(jax.config.values)
        PaperSampler.ask = lambda *args: traced.append(1) or ask(*args)
        tuner = Tuner({{"x": Float(-5, 5)}}, seed=0, n_envs=2, agent="paper")
        for _ in range(9):
            (trial,) = tuner.ask()
            tuner.tell(trial, trial.params["x"] ** 2)
        # JAX sets these for itself, once its own cache is in use.
        names = [name for name in settings if "persistent_cache" not in name]
        changed = [name for name in names if settings[name] != jax.config.values[name]]
        print(len(traced), trial.params["x"], *changed)
    """
    first, second = script(source).split(), script(source).split()
    assert (first, second) == (["1", first[1]], ["0", first[1]])
    for path in (tmp_path / "cache").glob("step-*.jaxhpo-program"):
        path.write_bytes(path.read_bytes()[:1000])
    assert script(source).split() == first


@pytest.mark.slow
def test_likelihood_gradient_matches_autodiff_of_the_normal_density():
    rng, process = np.random.default_rng(0), GaussianProcess.from_space(as_space(SPACE_2D), None)
    points, settings = rng.random((20, 2)), rng.normal(0, 0.3, 10)
    observed = Observations.create_empty(2).add_results(
        points, np.sin(5 * points).sum(1), np.ones(20, bool)
    )
    observed = observed._replace(settings=settings)
    posterior = jax.jit(gaussian_process.compute_posterior)(process, observed)

    def compute_likelihood(settings):
        kernel = gaussian_process.create_kernel(process, observed._replace(settings=settings))
        embedding = gaussian_process.embed_points(process, kernel, observed.points)
        matrix = gaussian_process.compute_gram_matrix(process, kernel, embedding, observed.filled)
        scores, _, log_slopes = warp_rewards(
            observed.rewards, observed.filled, jnp.exp(0.5 + settings[-4])
        )
        mean = process.mean * observed.filled
        return jax.scipy.stats.multivariate_normal.logpdf(scores, mean, matrix) + log_slopes

    gradient = jax.jit(gaussian_process.compute_likelihood_gradient)(process, posterior)
    expected = jax.jit(jax.grad(compute_likelihood))(settings)
    np.testing.assert_allclose(gradient, expected, rtol=0.02, atol=0.02)


def test_low_expected_gain_stops_the_search_earlier():
    def count_trials_until_stop(expected_gain):
        config, state = stopping.StopConfig(n_trials_no_change=30, tolerance=0.01), stopping.init()
        for count in range(100):
            state, status = stopping.check(
                config, state, -np.ones(1), np.ones(1, bool), expected_gain
            )
            if status:
                return count
        return None

    assert (count_trials_until_stop(0.02), count_trials_until_stop(0.005)) == (30, 20)
