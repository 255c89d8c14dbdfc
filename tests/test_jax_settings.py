"""The library works under its host's JAX settings, and leaves them to the host's functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhpo import Float, Tuner, minimize

pytestmark = pytest.mark.slow

SPACE = {"x": Float(-5, 5), "y": Float(-5, 5)}


@pytest.mark.extended
def test_everything_runs_under_strict_settings(script):
    source = """
        import os
        import jax, numpy, sklearn.svm
        from sklearn.datasets import load_iris

        variables = dict(os.environ)
        for name, value in dict(
            debug_nans=True, debug_infs=True, numpy_dtype_promotion="strict", enable_x64=True,
            numpy_rank_promotion="raise", default_prng_impl="rbg", transfer_guard="disallow",
        ).items():
            jax.config.update(f"jax_{name}", value)
        with jax.transfer_guard("allow"):
            key = jax.random.key(0)
            keys, points = jax.random.split(key, 2), jax.numpy.full((2, 1), 0.5, "float32")
        from jaxhpo import Float, Int, SearchCV, agent, minimize
        from jaxhpo_envs import FunctionEnv, MoveWrapper, open_fit_env

        space, iris, f = {"C": Float(0.1, 2)}, load_iris(return_X_y=True), lambda p: p["C"] ** 2
        search = SearchCV(sklearn.svm.SVC(), space, n_envs=2, max_trials=5, cv=2, n_jobs=1)
        results = [search.fit(*iris).best_score_, minimize(f, space, key, 2, 3).best_value]
        mixed = space | {"n": Int(1, 9, log=True), "k": [1, 2.0]}
        results.append(jax.vmap(lambda k: minimize(f, mixed, k, 2, 2, agent="random"))(keys).values)
        env = MoveWrapper(FunctionEnv(f, mixed))
        envs = agent.reset_envs(key, env, env.default_params, 4)
        state = agent.init(key, agent.ActorCritic(env.moves.heads), envs.obs, agent.A2CConfig())
        results.append(agent.train(key, state, env, env.default_params, envs, 2)[2].entropy)
        with open_fit_env(sklearn.svm.SVC(), *iris, space, cv=2, n_jobs=1) as (env, _):
            results.append(jax.vmap(env.step)(keys, jax.vmap(env.reset)(keys)[1], points)[2])
        print(all(numpy.all(x > 0) for x in jax.device_get(results)), os.environ == variables)
    """
    assert script(source) == "True True"


def test_a_tuners_trials_do_not_depend_on_the_settings():
    def run_tuner():
        tuner = Tuner(SPACE, seed=0)
        for _ in range(12):
            (trial,) = tuner.ask()
            tuner.tell(trial, None if trial.number == 3 else trial.params["x"] ** 2)
        return [trial.params for trial in tuner.trials]

    with jax.disable_jit(), jax.debug_nans(True), jax.threefry_partitionable(False):
        actual = run_tuner()
    assert actual == run_tuner()


def test_the_users_function_runs_under_the_users_settings():
    def run_minimize(fn):
        return minimize(fn, SPACE, jax.random.key(0), 8, 2, agent="random")

    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        run_minimize(lambda p: jnp.sqrt(p["x"]))
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        run_minimize(lambda p: p["x"] * np.int32(2))
    seen = []
    with jax.disable_jit():
        run_minimize(lambda p: seen.append(jax.config.values["jax_disable_jit"]) or p["x"])
    assert seen == [True, True]
