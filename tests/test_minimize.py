"""Keys, auxiliary outputs and choices that are not numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhpo import Float, JaxhpoError, minimize
from jaxhpo_envs import FunctionEnv

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
SPACE = {"x": Float(-2, 2), "wave": [jnp.sin, jnp.abs], "shape": [(1,), (2, 3), None]}
OPTIONS = {"agent": "random", "pass_key": True, "has_aux": True}


def compute_noisy_loss(params, key):
    size = jnp.ones(params["shape"] or ()).sum()
    noise = jax.random.uniform(key)
    aux = {"noise": noise, "key": key, "twice": jnp.full(3, 2 * params["x"])}
    return size * params["wave"](params["x"]) + 0.01 * noise, aux


def run_search(key):
    return minimize(compute_noisy_loss, SPACE, key, 8, 10, **OPTIONS)


@pytest.fixture(scope="module")
def eager_result():
    return run_search(KEY)


def test_the_best_choices_and_aux_are_those_of_the_best_evaluation(eager_result):
    best = eager_result.best_params
    assert (best["wave"], best["shape"]) == (jnp.sin, (2, 3))
    value, aux = compute_noisy_loss(best, eager_result.best_aux["key"])
    assert eager_result.best_value == eager_result.values.min() == pytest.approx(value)
    assert eager_result.best_aux["noise"] == aux["noise"]
    np.testing.assert_array_equal(eager_result.best_aux["twice"], aux["twice"])
    assert eager_result.params["shape"].shape == (10, 8)
    assert set(eager_result.params["shape"].ravel()) == set(SPACE["shape"])


def test_jit_and_vmap_give_the_same_search_and_real_objects(eager_result):
    both = jax.jit(jax.vmap(run_search))(jnp.stack([KEY, jax.random.key(1)]))
    assert list(both.best_params["wave"]) == [jnp.sin, jnp.sin]
    first = jax.tree.map(lambda array: array[0], both)
    assert first.best_params["shape"] == (2, 3)
    assert first.best_aux["noise"] == eager_result.best_aux["noise"] != both.best_aux["noise"][1]
    np.testing.assert_allclose(first.values, eager_result.values, atol=1e-5)


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_each_evaluation_has_its_own_key_and_the_points_stay_the_same(key):
    def run_minimize(fn, **options):
        return minimize(fn, {"x": Float(0, 1)}, key, 8, 10, agent="random", **options)

    drawn = run_minimize(lambda p, key: jax.random.uniform(key), pass_key=True)
    assert len(np.unique(drawn.values)) == 80
    assert drawn.best_aux is None
    np.testing.assert_array_equal(drawn.params["x"], run_minimize(lambda p: p["x"]).params["x"])


@pytest.mark.parametrize("worst", [np.nan, np.inf, 1.0])
def test_aux_belongs_to_the_best_evaluation_among_ties_and_failures(worst):
    def fn(p):
        return jnp.where(p["x"] < 0.9, np.nan, worst), p["x"]

    result = minimize(fn, {"x": Float(0, 1)}, KEY, 8, 10, agent="random", has_aux=True)
    assert result.best_aux == result.best_params["x"]
    np.testing.assert_equal(float(result.best_value), worst)


@pytest.mark.parametrize(("output", "has_aux"), [((1.0, {}), False), (1.0, True)])
def test_a_missing_or_unexpected_aux_is_named(output, has_aux):
    with pytest.raises(JaxhpoError, match="has_aux=True"):
        minimize(lambda p: output, {"x": Float(0, 1)}, KEY, 8, agent="random", has_aux=has_aux)


def test_a_function_environment_accepts_object_choices():
    env = FunctionEnv(lambda p: len(p["word"]) * p["sign"], {"word": ["a", "abc"], "sign": [-1, 1]})
    points = jnp.array([[0.2, 0.2], [0.8, 0.2], [0.8, 0.8]])
    assert jax.vmap(env.evaluate, (0, None))(points, None)[0].tolist() == [-1, -3, 3]
