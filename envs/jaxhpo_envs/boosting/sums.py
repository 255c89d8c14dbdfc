"""Gradient sums in fixed point, and the leaf weights and gains that follow from them.

A gradient and its Hessian share one int64, so one atomic addition accumulates both. Integer sums
do not depend on their order, which makes a fit reproducible on a GPU and subtraction exact.
Except for `pack_derivatives`, these functions take NumPy arrays as well as JAX arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The magnitudes of a tree's gradients sum to less than 2**_SUM_BITS units, as do its Hessians.
_SUM_BITS = 30
_MIN_EXPONENT = -120


def pack_derivatives(gradients: jax.Array, hessians: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns one tree's packed rows [N], and the units [2] of their gradients and Hessians."""
    totals = jnp.stack([jnp.abs(gradients).sum(), hessians.sum()])
    exponents = jnp.maximum(jnp.frexp(totals)[1] - _SUM_BITS, _MIN_EXPONENT)
    units = jnp.ldexp(jnp.float32(1), exponents)
    high = jnp.rint(gradients / units[0]).astype(jnp.int64)
    low = jnp.rint(hessians / units[1]).astype(jnp.int64)
    return (high << 32) + low, units


def unpack_sums(sums: Any, units: Any) -> tuple[Any, Any]:
    """Returns the float32 gradient and Hessian of packed `sums`."""
    high, low = (sums >> 32).astype(np.int32), sums.astype(np.int32)
    return high.astype(np.float32) * units[0], low.astype(np.float32) * units[1]


def compute_weight(sums: Any, units: Any, params: Any) -> Any:
    """Returns the optimal leaf weight for packed `sums`, before the learning rate."""
    gradient, denominator = _regularize(sums, units, params)
    return -gradient / denominator


def compute_gain(sums: Any, units: Any, params: Any) -> Any:
    """Returns twice the loss reduction of a leaf with packed `sums` and its optimal weight."""
    gradient, denominator = _regularize(sums, units, params)
    return gradient * gradient / denominator


def _regularize(sums: Any, units: Any, params: Any) -> tuple[Any, Any]:
    gradient, hessian = unpack_sums(sums, units)
    shrunk = gradient - gradient.clip(-params.reg_alpha, params.reg_alpha)
    # XGBoost gives a node without Hessian the weight 0.
    return shrunk * (hessian > 0), hessian + params.reg_lambda + (hessian <= 0)
