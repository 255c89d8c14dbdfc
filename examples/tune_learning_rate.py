"""Tunes an Optax learning rate and momentum for eight seeds in one compiled program."""

import jax
import jax.numpy as jnp
import optax

from jaxhpo import Float, minimize

SPACE = {"learning_rate": Float(1e-4, 10.0, log=True), "momentum": Float(0.0, 0.99)}


def tune(key):
    data_key, search_key = jax.random.split(key)
    X = jax.random.normal(data_key, (200, 5)) * jnp.array([3.0, 1.0, 1.0, 0.5, 0.3])
    y = X @ jnp.arange(5.0)

    def compute_loss(weights, rows):
        return jnp.mean((X[rows] @ weights - y[rows]) ** 2)

    def compute_validation_loss(params):
        optimizer = optax.sgd(**params)

        def step(_, carry):
            weights, state = carry
            updates, state = optimizer.update(jax.grad(compute_loss)(weights, slice(150)), state)
            return optax.apply_updates(weights, updates), state

        weights = jnp.zeros(5)
        weights, _ = jax.lax.fori_loop(0, 50, step, (weights, optimizer.init(weights)))
        return compute_loss(weights, slice(150, None))

    return minimize(compute_validation_loss, SPACE, search_key, n_envs=16, n_steps=10)


result = jax.jit(jax.vmap(tune))(jax.random.split(jax.random.key(0), 8))
print("learning rates:", result.best_params["learning_rate"])
print("validation losses:", result.best_value)
