"""Fits each family's prior to the meta-data."""

import functools
import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy.linalg import block_diag

from jaxhpo.policies.pretrained.gaussian_process import warp_rewards
from jaxhpo.policies.pretrained.prior import (
    N_PATTERNS,
    PRIOR_WIDTH,
    MetaFeatures,
    Prior,
    create_prior_inputs,
)
from jaxhpo.pretraining.meta_data import MAX_CONFIGURATIONS
from jaxhpo_envs.families import get_family
from jaxhpo_envs.spaces import load_space

logger = logging.getLogger(__name__)

_N_STEPS, _BATCH_SIZE, _LEARNING_RATE = 2000, 8, 5e-3
_MEAN_ERROR_WEIGHT, _ROW_COUNT_EXPONENT = 0.5, 0.3
# The variance of quality that the patterns leave unexplained.
_RESIDUAL_VARIANCE = 0.25


class Examples(NamedTuple):
    """For each of `G` pairs of table and metric, `R` configurations; `mask` is 0 for padding.

    Attributes:
        inputs: `[G, R, D]`. The other arrays are `[G, R]`.
    """

    inputs: np.ndarray
    quality: np.ndarray
    log_seconds: np.ndarray
    mask: np.ndarray


def fit_priors(key: jax.Array, meta_data: pd.DataFrame) -> dict[str, tuple[list[str], Prior]]:
    """Return the input names and the fitted prior of each family in `meta_data`."""
    priors = {}
    for family, rows in meta_data.groupby("family"):
        names, examples = _create_examples(rows, family)
        with jax.default_matmul_precision("highest"):
            priors[family] = names, _fit_prior(key, names, examples)
        logger.info("Fitted the prior of %s to %d tables.", family, rows["table"].nunique())
    return priors


def _create_examples(meta_data: pd.DataFrame, family: str) -> tuple[list[str], Examples]:
    """Return the hyperparameter names, which are the first inputs, and the training examples."""
    path = get_family(family).get_space_file()
    spaces = {task: load_space(path, task) for task in ("classification", "regression")}
    names = sorted({axis.name for space in spaces.values() for axis in space.axes})
    groups = []
    for (_, metric), rows in meta_data.groupby(["table", "metric"]):
        rows = rows.head(MAX_CONFIGURATIONS).assign(score=lambda rows: rows["scores"].map(np.mean))
        rows = rows.sort_values("score", ascending=False)
        row, mask = rows.iloc[0], np.ones(len(rows), bool)
        meta_features = MetaFeatures(row["n_rows"], row["n_features"], row["n_classes"], metric)
        axes = spaces["classification" if meta_features.n_classes else "regression"].axes
        points = (
            {a.name: a.dimension.encode(params[a.name]) for a in axes if a.name in params}
            for params in map(json.loads, rows["params"])
        )
        inputs = [create_prior_inputs(point, names, meta_features) for point in points]
        columns = inputs, _warp_scores(rows["score"].to_numpy()), np.log(rows["seconds"]), mask
        padding = [(0, MAX_CONFIGURATIONS - len(rows)), (0, 0)]
        groups.append([np.pad(column, padding[: np.ndim(column)]) for column in columns])
    return names, Examples(*(np.array(column, np.float32) for column in zip(*groups, strict=True)))


def _warp_scores(scores: np.ndarray) -> np.ndarray:
    """Return `scores` warped as in the policy. Padding avoids a compilation for each length."""
    padded = np.pad(scores - scores[0], (0, MAX_CONFIGURATIONS - len(scores))).astype(np.float32)
    mask = np.arange(MAX_CONFIGURATIONS) < len(scores)
    return np.asarray(jax.jit(warp_rewards)(padded, mask)[0])[mask]


def _fit_prior(key: jax.Array, names: list[str], examples: Examples) -> Prior:
    """Fit quality and cost separately: the regularisation that quality needs underfits cost."""
    noise_mask = (np.arange(examples.inputs.shape[-1]) >= len(names)).astype(np.float32)
    # The last three meta-features encode the task and the metric, and get no noise.
    noise_mask[-3:] = 0
    configs = _QUALITY_CONFIG, _COST_CONFIG
    quality, cost = jax.device_get([_fit_network(key, c, examples, noise_mask) for c in configs])
    is_cost = np.arange(2 + N_PATTERNS) == 1
    return Prior(
        np.hstack([quality.first, cost.first]),
        np.hstack([quality.first_bias, cost.first_bias]),
        block_diag(quality.second, cost.second),
        np.hstack([quality.second_bias, cost.second_bias]),
        np.vstack([quality.last * ~is_cost, cost.last * is_cost]),
        np.where(is_cost, cost.last_bias, quality.last_bias),
    )


def _compute_quality_loss(outputs: jax.Array, table: Examples) -> jax.Array:
    """Return the negative log likelihood of `table`, marginalised over its pattern weights."""
    residuals, patterns = table.quality - outputs[:, 0], outputs[:, 2:]
    precision = jnp.eye(N_PATTERNS) + patterns.T @ patterns / _RESIDUAL_VARIANCE
    projection = patterns.T @ residuals / _RESIDUAL_VARIANCE
    explained = projection @ jnp.linalg.solve(precision, projection)
    mahalanobis = residuals @ residuals / _RESIDUAL_VARIANCE - explained
    return (mahalanobis + jnp.linalg.slogdet(precision)[1]) / 2


def _compute_cost_loss(outputs: jax.Array, table: Examples) -> jax.Array:
    """Return the squared error in log seconds, with a lower weight on the mean of `table`."""
    errors = outputs[:, 1] - table.log_seconds
    mean_error = errors.sum() / table.mask.sum()
    return jnp.square(errors - (1 - _MEAN_ERROR_WEIGHT) * mean_error) @ table.mask


class _NetworkConfig(NamedTuple):
    """A network's size and regularisation.

    Attributes:
        noise_std: Of the noise added to the meta-features. Without it the network could identify
            each of a few dozen tables by its meta-features, and memorise its results.
    """

    loss: Callable[[jax.Array, Examples], jax.Array]
    width: int
    weight_decay: float
    noise_std: float


_QUALITY_CONFIG = _NetworkConfig(_compute_quality_loss, 32, 0.3, 0.22)
_COST_CONFIG = _NetworkConfig(_compute_cost_loss, PRIOR_WIDTH - 32, 0.05, 0.08)


@functools.partial(jax.jit, static_argnames="config")
def _fit_network(
    key: jax.Array, config: _NetworkConfig, examples: Examples, noise_mask: jax.Array
) -> Prior:
    init_key, rows_key, noise_key = jax.random.split(key, 3)
    shapes = Prior.create_flat(len(noise_mask), config.width)
    prior = Prior(
        *(
            jax.random.normal(key, zeros.shape) / len(zeros) ** 0.5 * (zeros.ndim == 2)
            for key, zeros in zip(jax.random.split(init_key, len(shapes)), shapes, strict=True)
        )
    )
    schedule = optax.cosine_decay_schedule(_LEARNING_RATE, _N_STEPS)
    optimizer = optax.adamw(schedule, weight_decay=config.weight_decay)

    def compute_table_loss(prior: Prior, table: Examples, shift: jax.Array) -> jax.Array:
        outputs = prior.compute_outputs(table.inputs + shift) * table.mask[:, None]
        # Cheap tables have many more rows, so a table's weight is sublinear in its rows.
        return config.loss(outputs, table) / table.mask.sum() ** _ROW_COUNT_EXPONENT

    def compute_loss(prior: Prior, groups: jax.Array, noise: jax.Array) -> jax.Array:
        tables = jax.tree.map(lambda column: column[groups], examples)
        shifts = config.noise_std * noise_mask * noise
        return jax.vmap(compute_table_loss, (None, 0, 0))(prior, tables, shifts).mean()

    def step(carry: tuple[Any, Any], batch: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        prior, state = carry
        updates, state = optimizer.update(jax.grad(compute_loss)(prior, *batch), state, prior)
        return (optax.apply_updates(prior, updates), state), None

    # Regression has few tables and one metric, so it is oversampled to a third of the batches.
    is_regression = examples.inputs[:, 0, -3] > 0.75
    logits = jnp.log(jnp.where(is_regression, 1 / is_regression.sum(), 2 / (~is_regression).sum()))
    groups = jax.random.categorical(rows_key, logits, shape=(_N_STEPS, _BATCH_SIZE))
    batches = groups, jax.random.normal(noise_key, (_N_STEPS, _BATCH_SIZE, len(noise_mask)))
    return jax.lax.scan(step, (prior, optimizer.init(prior)), batches)[0][0]
