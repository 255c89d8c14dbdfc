"""The inverse Cholesky factor of a small matrix, without LAPACK on the CPU.

JAX takes LAPACK from SciPy, whose OpenBLAS threads spin after each call. That costs a search more
CPU time than the rest of the sampler's step.
"""

import jax
import jax.numpy as jnp


def compute_inverse_cholesky(matrix: jax.Array) -> jax.Array:
    """Return the inverse of the lower Cholesky factor of the positive definite `matrix`."""
    return jax.lax.platform_dependent(matrix, cpu=_invert_by_elimination, default=_invert_by_solver)


def _invert_by_solver(matrix: jax.Array) -> jax.Array:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True)


def _invert_by_elimination(matrix: jax.Array) -> jax.Array:
    """Factor `matrix` as `L D L.T` in place: `D` on the diagonal, and the inverse of `L` below."""
    indices = jnp.arange(len(matrix))

    def eliminate_column(index: jax.Array, matrix: jax.Array) -> jax.Array:
        row = matrix[index]
        multipliers = jnp.where(indices > index, row / row[index], 0.0)
        # The added 1 leaves minus the multipliers in the eliminated column.
        return matrix - multipliers[:, None] * jnp.where(indices == index, row + 1, row)[None]

    # Rounding can make `matrix` asymmetric, and the elimination reads both triangles.
    factors = jax.lax.fori_loop(0, len(matrix), eliminate_column, (matrix + matrix.T) / 2)
    inverse = jnp.tril(factors, -1) + jnp.eye(len(matrix), dtype=matrix.dtype)
    return inverse / jnp.sqrt(jnp.diag(factors))[:, None]
