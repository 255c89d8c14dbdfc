"""The public `init` and `step` pair, and the sampler's linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhpo import Float, JaxhpoError, make_policy, minimize
from jaxhpo.policies.pretrained import gaussian_process
from jaxhpo.policies.pretrained.linear_algebra import compute_inverse_cholesky
from jaxhpo_envs.spaces import as_space

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
SPACE = {"x": Float(-5, 5), "y": Float(-5, 5)}


def compute_loss(params):
    return (params["x"] - 1) ** 2 + (params["y"] + 2) ** 2


@pytest.mark.extended
def test_while_loop_under_vmap_stops_each_search_at_the_target():
    policy = make_policy(SPACE, 8, target=1000 - 0.01, n_trials_no_change=80)

    def run_step(carry):
        state, points, _, step_count = carry
        return *policy.step(state, 1000 - compute_loss(policy.decode(points))), step_count + 1

    def run_search(key):
        carry = *policy.init(key), jnp.int32(0), 0
        return jax.lax.while_loop(lambda carry: carry[2] == 0, run_step, carry)[2:]

    statuses, step_counts = jax.jit(jax.vmap(run_search))(jax.random.split(KEY, 3))
    assert statuses.tolist() == [1, 1, 1]
    assert step_counts.max() <= 8


def test_python_loop_evaluates_the_same_points_as_minimize():
    policy = make_policy(SPACE, 8, agent="random")
    state, points = policy.init(KEY)
    for expected in minimize(compute_loss, SPACE, KEY, 8, 3, agent="random").params["x"]:
        np.testing.assert_allclose(policy.decode(points)["x"], expected, atol=1e-6)
        state, points, _ = policy.step(state, -compute_loss(policy.decode(points)))


def test_unfinished_trials_keep_their_points_and_do_not_count():
    policy = make_policy(SPACE, 8, agent="random", target=5, n_trials_no_change=4, tolerance=0.5)
    done = np.arange(8) < 2
    (state, points), statuses = policy.init(KEY), []
    for reward in (1.0, 1.2, np.inf):
        state, next_points, status = policy.step(state, np.where(done, reward, 9), done)
        assert (next_points != points).any(axis=1).tolist() == done.tolist()
        statuses.append(int(status))
    assert statuses == [0, 0, 2]


def test_first_point_decodes_to_the_start_values():
    policy = make_policy({"x": Float(0, 4, start=1), "f": [abs, round]}, 2, agent="paper")
    assert policy.decode([0.25, 0.9]) == {"x": 1, "f": round}
    policy = make_policy({"x": Float(0, 4, start=1)}, 2, agent="paper")
    assert policy.decode(policy.init(KEY)[1])["x"][0] == 1


@pytest.mark.parametrize(
    "options",
    [{"agent": "grid"}, {"target": np.nan}, {"n_trials_no_change": 0}, {"tolerance": -1}],
    ids=str,
)
def test_invalid_argument_is_named(options):
    with pytest.raises(JaxhpoError, match=next(iter(options))):
        make_policy(SPACE, **options)


def test_wrong_shapes_are_refused():
    policy = make_policy(SPACE, 8, agent="random")
    with pytest.raises(JaxhpoError, match=r"expected \(\(8,\)"):
        policy.step(policy.init(KEY)[0], np.zeros(7))
    with pytest.raises(JaxhpoError, match=r"expected \(..., 2\)"):
        policy.decode(np.zeros((8, 3)))


def test_inverse_cholesky_matches_numpy():
    factor = np.random.default_rng(0).normal(size=(64, 80))
    matrix = factor @ factor.T / 80
    actual = jax.jit(compute_inverse_cholesky)(np.float32(matrix))
    np.testing.assert_allclose(actual, np.linalg.inv(np.linalg.cholesky(matrix)), atol=1e-3)


def test_dropping_zero_terms_does_not_change_the_process():
    rng = np.random.default_rng(0)
    points = rng.random((64, 2), np.float32)
    rewards, settings = -np.sort(points[:, 0]), np.float32(rng.normal(0, 0.3, 10))
    observed = gaussian_process.Observations(
        points, rewards, np.arange(64) < 20, settings, 0 * rewards
    )

    @jax.jit
    def compute_outputs(process, observed):
        posterior = gaussian_process.compute_posterior(process, observed)
        return posterior.fitted, gaussian_process.adapt_settings(process, posterior).settings

    process = gaussian_process.GaussianProcess.from_space(as_space(SPACE), None, is_fit=True)
    expected = np.concatenate(compute_outputs(process, observed))
    actual = np.concatenate(compute_outputs(process.drop_zero_terms(), observed))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
