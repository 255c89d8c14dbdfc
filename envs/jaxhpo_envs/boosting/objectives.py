"""The gradients of XGBoost 3.5's objectives.

All functions handle one fit: `margins` is [K, N] for K outputs, `targets` and `weights` are [N].
They return the unweighted gradients and Hessians, both [K, N].
"""

import jax
import jax.numpy as jnp
from jax import Array


def _differentiate_logistic(margins: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    probabilities = jax.nn.sigmoid(margins)
    return probabilities - targets, probabilities * (1 - probabilities)


def _differentiate_softmax(margins: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """XGBoost takes the gradient's magnitude as the Hessian, which bounds a leaf's weight by 1."""
    one_hot = jax.nn.one_hot(targets.astype(jnp.int32), len(margins), dtype=jnp.float32, axis=0)
    gradients = jax.nn.softmax(margins, axis=0) - one_hot
    return gradients, jnp.abs(gradients)


def _differentiate_squared(margins: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    return margins - targets, jnp.ones_like(margins)


def _differentiate_absolute(margins: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """XGBoost majorizes a pseudo-Huber loss whose scale follows the training residuals."""
    residuals = margins - targets
    scale = jnp.average(jnp.sqrt(jnp.abs(residuals[0])), weights=weights) ** 2
    norms = jnp.hypot(scale, residuals)
    curvatures = jnp.where(norms > 0, scale / norms, 1)
    return residuals * curvatures, curvatures


def _differentiate_poisson(margins: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """XGBoost mixes the target into the Hessian, which bounds a leaf's weight by 3."""
    means = jnp.exp(margins)
    return means - targets, (2 * means + targets) / 3


OBJECTIVES = {
    "binary:logistic": _differentiate_logistic,
    "multi:softprob": _differentiate_softmax,
    "reg:squarederror": _differentiate_squared,
    "reg:absoluteerror": _differentiate_absolute,
    "count:poisson": _differentiate_poisson,
}
