"""Tunes an SVC with an agent that is not jaxhpo's: the cross-entropy method."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from jaxhpo import Float
from jaxhpo_envs import open_fit_env

N_ENVS, N_ELITES, N_GENERATIONS = 8, 3, 4
X, y = load_digits(n_class=4, return_X_y=True)
space = {"C": Float(1e-2, 1e3, log=True), "gamma": Float(1e-6, 1.0, log=True)}

with open_fit_env(SVC(), X, y, space, cv=3) as (env, trials):
    keys = jax.random.split(jax.random.key(0), N_ENVS)

    def run_generation(carry, key):
        mean, std, state = carry
        points = jnp.clip(mean + std * jax.random.normal(key, (N_ENVS, 2)), 0, 1)
        # One host callback fits all eight.
        _, state, rewards, *_ = jax.vmap(env.step)(keys, state, points)
        elites = points[jnp.argsort(-rewards)[:N_ELITES]]
        return (elites.mean(0), elites.std(0) + 0.02, state), rewards.mean()

    start = jnp.full(2, 0.5), jnp.full(2, 0.3), jax.vmap(env.reset)(keys)[1]
    _, mean_rewards = jax.lax.scan(run_generation, start, keys[:N_GENERATIONS])

best = max(trials, key=lambda trial: trial.reward)
print("mean accuracy of each generation:", mean_rewards)
print("best:", best.params, best.reward)
