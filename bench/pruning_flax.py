"""Searches over real Flax trainings. As a script, runs one contestant's job from `pruning.py`."""

import functools
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from pruning_curves import MAX_STEPS, Trials, create_pruner, find_improvements, run_study

_MAX_WIDTH, _BATCH_SIZE = 32, 64
# The bounds of each hyperparameter, and whether its scale is logarithmic.
SPACE = {
    "learning_rate": (1e-4, 1e-1, True),
    "weight_decay": (1e-4, 1.0, True),
    "dropout": (0.0, 0.5, False),
    "width": (8.0, _MAX_WIDTH, True),
    "cosine_decay": (0.0, 1.0, False),
    "one_minus_momentum": (0.02, 0.5, True),
}


class Table(NamedTuple):
    """A table, padded so that all tables share one compiled program.

    Attributes:
        X, y: The training rows. `y` is one-hot, or has the standardized target in column 0.
        holdout_X, holdout_y: `[2, rows, ...]`, the validation and the test rows.
        output_mask: The columns of `y` in use; one column means regression.
    """

    X: Any
    y: Any
    holdout_X: Any
    holdout_y: Any
    output_mask: Any


class Network(nn.Module):
    output_count: int

    @nn.compact
    def __call__(self, x: jax.Array, unit_scales: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(_MAX_WIDTH)(x)) * unit_scales
        return nn.Dense(self.output_count)(x)


def compute_loss(table: Table, weights: Any, X: Any, y: Any, unit_scales: jax.Array) -> jax.Array:
    outputs: Any = Network(y.shape[-1]).apply(weights, X, unit_scales)
    log_loss = optax.softmax_cross_entropy(jnp.where(table.output_mask, outputs, -1e9), y)
    squared_error = (outputs[..., 0] - y[..., 0]) ** 2
    return jnp.where(table.output_mask.sum() == 1, squared_error, log_loss).mean(-1)


def create_optimizer(params: Any, batch_count: int) -> optax.GradientTransformation:
    def get_learning_rate(count: Any) -> jax.Array:
        decay = (1 - jnp.cos(jnp.pi * count / (MAX_STEPS * batch_count))) / 2
        return params["learning_rate"] * (1 - params["cosine_decay"] * decay)

    momentum = 1 - params["one_minus_momentum"]
    return optax.adamw(get_learning_rate, momentum, weight_decay=params["weight_decay"])


@jax.jit
def init_training(table: Table, params: Any, key: jax.Array) -> Any:
    weights = Network(table.y.shape[1]).init(key, table.X[0], jnp.ones(_MAX_WIDTH))
    return weights, create_optimizer(params, 1).init(weights), jax.random.fold_in(key, 1)


@functools.partial(jax.jit, static_argnums=0)
def train_epoch(batch_count: int, table: Table, params: Any, state: Any) -> tuple[Any, jax.Array]:
    """Return the state after `batch_count` batches, and its validation and test loss."""
    optimizer = create_optimizer(params, batch_count)
    is_used = jnp.arange(_MAX_WIDTH) < params["width"]
    # Random bits are costly on a CPU, so there is one draw, and one dropout mask for each batch.
    key, draw_key = jax.random.split(state[2])
    draws = jax.random.uniform(draw_key, (batch_count, _BATCH_SIZE + _MAX_WIDTH))
    rows = jnp.int32(draws[:, :_BATCH_SIZE] * len(table.X))
    masks = draws[:, _BATCH_SIZE:] >= params["dropout"]

    def train_batch(carry: Any, batch: Any) -> tuple[Any, None]:
        gradient = jax.grad(compute_loss, 1)(table, carry[0], *batch)
        updates, optimizer_state = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), optimizer_state), None

    batches = table.X[rows], table.y[rows], is_used * masks / (1 - params["dropout"])
    carry, _ = jax.lax.scan(train_batch, state[:2], batches)
    losses = compute_loss(table, carry[0], table.holdout_X, table.holdout_y, 1.0 * is_used)
    return (*carry, key), jnp.where(jnp.isnan(losses), jnp.inf, losses)


class Search:
    """One contestant's searches, with a log of each evaluation's losses and times.

    Args:
        contestant: "minimize", "minimize_training", or a sampler and a pruner joined by " + ".
    """

    def __init__(self, contestant: str, step_count: int, batch_count: int, n_envs: int) -> None:
        self._contestant, self._step_count, self._n_envs = contestant, step_count, n_envs
        self._train_epoch = functools.partial(train_epoch, batch_count)
        self._log: list[tuple[float, ...]] = []
        self._minimize = jax.jit(self._trace_minimize)

    def run(self, table: Table, seed: int) -> dict[str, list[list[float]]]:
        """Return, by definition, the steps, losses, wall and CPU time of each improvement."""
        self._log.clear()
        start_times = time.time(), time.process_time()
        if " + " in self._contestant:
            trials, definitions = self._run_study(table, seed), ["best", "any"]
            step_counts = np.arange(len(self._log)) + 1
        else:
            jax.block_until_ready(self._minimize(table, jax.random.key(seed)))
            jax.effects_barrier()
            trials, definitions = Trials(np.zeros(0, int), np.zeros(0, bool)), ["any"]
            batch_steps = self._n_envs * (MAX_STEPS if self._contestant == "minimize" else 1)
            step_counts = (np.arange(len(self._log)) // self._n_envs + 1) * batch_steps
        losses, times = np.hsplit(np.array(self._log), 2)
        results = {}
        for definition in definitions:
            steps, sources = find_improvements(losses[:, 0], trials, definition)
            columns = step_counts[steps], losses[sources], times[steps] - start_times
            results[definition] = np.column_stack(columns).tolist()
        return results

    def _log_losses(self, losses: Any) -> None:
        self._log.append((*np.asarray(losses).tolist(), time.time(), time.process_time()))

    def _run_study(self, table: Table, seed: int) -> Trials:
        sampler_name, pruner_name = self._contestant.split(" + ")
        create_sampler: Callable[..., Any]
        if sampler_name == "OptunaSampler":
            from jaxhpo import OptunaSampler as create_sampler
        else:
            from optuna import samplers

            create_sampler = getattr(samplers, sampler_name)

        def train(trial: Any) -> Iterator[float]:
            params = {
                name: np.float32(trial.suggest_float(name, low, high, log=is_log))
                for name, (low, high, is_log) in SPACE.items()
            }
            state = init_training(table, params, jax.random.key(seed * 10_000 + trial.number))
            for _ in range(MAX_STEPS):
                state, losses = self._train_epoch(table, params, state)
                self._log_losses(losses)
                yield self._log[-1][0]

        sampler, pruner = create_sampler(seed=seed), create_pruner(pruner_name)
        return run_study(sampler, pruner, str(seed), train, self._step_count)

    def _trace_minimize(self, table: Table, key: jax.Array) -> jax.Array:
        import jaxhpo

        def run_step(params: Any, state: Any, _: jax.Array) -> tuple[Any, jax.Array]:
            state, losses = self._train_epoch(table, params, state)
            jax.debug.callback(self._log_losses, losses)
            return state, losses[0]

        def train_fully(params: Any, key: jax.Array) -> jax.Array:
            _, losses = jax.lax.scan(
                lambda state, _: self._train_epoch(table, params, state),
                init_training(table, params, key),
                length=MAX_STEPS,
            )
            jax.debug.callback(self._log_losses, losses[losses[:, 0].argmin()])
            return losses[:, 0].min()

        space = {name: jaxhpo.Float(*bounds) for name, bounds in SPACE.items()}
        n_envs, n_steps = self._n_envs, math.ceil(self._step_count / self._n_envs)
        if self._contestant == "minimize":
            n_steps = math.ceil(n_steps / MAX_STEPS)
            result = jaxhpo.minimize(train_fully, space, key, n_envs, n_steps, pass_key=True)
            return result.best_value
        init_fn = functools.partial(init_training, table)
        return jaxhpo.minimize_training(
            init_fn, run_step, space, key, n_envs=n_envs, n_steps=n_steps, max_steps=MAX_STEPS
        ).best_value


def run_job(job: dict[str, Any]) -> None:
    """Run the searches of `job`, and append a record of each to its output file.

    The first search runs twice. Start-up is the time to the end of the first run, less the second.
    """

    def get_times() -> np.ndarray:
        return np.array([time.time() - job["start_time"], time.process_time()])

    settings, startup = job["keys"][0], None
    search = Search(*map(settings.get, ("contestant", "step_count", "batch_count", "n_envs")))
    for key in job["keys"]:
        with np.load(f"{key['table']}.npz") as arrays:
            table = jax.device_put(Table(**arrays))
        # Tables get different seeds, so that their initial designs are independent.
        seed = int(np.random.default_rng([key["seed"], *key["table"].encode()]).integers(100_000))
        if startup is None:
            search.run(table, seed)
        start_times, results = get_times(), search.run(table, seed)
        duration = get_times() - start_times
        startup = startup or (start_times - duration).tolist()
        record = key | {"results": results, "startup": startup, "duration": duration.tolist()}
        with Path(job["output_path"]).open("a") as file:
            print(json.dumps(record), file=file)


if __name__ == "__main__":
    run_job(json.loads(Path(sys.argv[1]).read_text()))
