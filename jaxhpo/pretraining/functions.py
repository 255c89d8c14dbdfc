"""Random objectives for meta-training, each with a true quality and a noisy measurement."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxhpo.policies.pretrained.gaussian_process import WITHOUT_PRIOR, GaussianProcess
from jaxhpo.policies.pretrained.geometry import Geometry
from jaxhpo.policies.pretrained.prior import N_PATTERNS, Prior

MAX_DIMS = 20

_N_COSINES = 12
_N_PROBES = 256


class FourierFunction(NamedTuple):
    """A sum of cosines with unit variance: `frequencies` are `[W, D]` and `phases` `[W]`."""

    frequencies: jax.Array
    phases: jax.Array

    @classmethod
    def sample(cls, key: jax.Array, frequency_scales: jax.Array) -> FourierFunction:
        normals = jax.random.normal(key, (_N_COSINES, MAX_DIMS + 1))
        return cls(normals[:, 1:] * frequency_scales, 10 * normals[:, 0])

    def evaluate(self, points: jax.Array) -> jax.Array:
        return jnp.cos(points @ self.frequencies.T + self.phases).sum(-1) * (2 / _N_COSINES) ** 0.5


class Objective(NamedTuple):
    """The prior's quality, minus a skewed quadratic to a `power`, plus a smooth `residual`.

    Unused dimensions have one level.

    Attributes:
        mixture: The weights of the prior's outputs in the quality.
        bias: The validation error that nearby points have in common, from using the same rows.
        noise_std: The standard deviation of the independent validation error.
        max_quality, scale: The estimated maximum, and its distance from the median quality.
    """

    process: GaussianProcess
    mixture: jax.Array
    centre: jax.Array
    transform: jax.Array
    power: jax.Array
    residual: FourierFunction
    residual_scale: jax.Array
    bias: FourierFunction
    bias_scale: jax.Array
    noise_std: jax.Array
    max_quality: jax.Array
    scale: jax.Array

    def compute_quality(self, points: jax.Array) -> jax.Array:
        offsets = (points - self.centre) @ self.transform
        quadratic = (jnp.square(offsets).sum(-1) + 1e-9) ** self.power
        prior = self.process.prior.compute_outputs(points) @ self.mixture
        return prior - quadratic + self.residual_scale * self.residual.evaluate(points)

    def measure(self, key: jax.Array, point: jax.Array) -> jax.Array:
        noise = self.noise_std * jax.random.normal(key)
        error = self.bias_scale * self.bias.evaluate(point) + noise
        return self.compute_quality(point[None])[0] + self.scale * error


def sample_objective(key: jax.Array, processes: GaussianProcess) -> Objective:
    """Return one of the stacked `processes` plus a residual or, equally often, a synthetic one."""
    keys = jax.random.split(key, 7)
    uniforms = jax.random.uniform(keys[0], (10,))
    dim_uniforms = jax.random.uniform(keys[1], (5, MAX_DIMS))
    dim_indices = jnp.arange(MAX_DIMS)

    is_table = uniforms[0] < 0.5
    table_process = jax.tree.map(lambda x: x[(uniforms[1] * len(x)).astype(int)], processes)
    levels = jnp.where(dim_uniforms[0] < 0.3, jnp.floor(2 + 8 * dim_uniforms[1] ** 2), 0.0)
    levels = jnp.where(dim_indices < jnp.floor(MAX_DIMS ** (1.02 * uniforms[2])), levels, 1.0)
    # A quarter of the later dimensions apply only where the first has an even level.
    allowed = jnp.where((dim_uniforms[2] < 0.25) & (dim_indices > 0) & (levels[0] > 1), 0x5555, -1)
    geometry = Geometry(levels, dim_uniforms[0] < 0.12, jnp.zeros_like(dim_indices), allowed)
    synthetic = GaussianProcess(geometry, Prior.create_flat(MAX_DIMS), *WITHOUT_PRIOR)
    process = jax.tree.map(lambda a, b: jnp.where(is_table, a, b), table_process, synthetic)

    geometry = process.geometry
    relevance = jnp.where(geometry.levels == 1, 0.0, 10 ** (-1.2 * dim_uniforms[3]))
    relevance /= jnp.linalg.norm(relevance)
    skew = jnp.eye(MAX_DIMS) + 0.3 * uniforms[3] * jax.random.normal(keys[2], (MAX_DIMS, MAX_DIMS))
    is_noisy = is_table | (uniforms[4] < 0.3)
    objective = Objective(
        process,
        jnp.append(jnp.array([1.0, 0.0]), jax.random.normal(keys[6], (N_PATTERNS,))),
        geometry.snap_points(0.05 + 0.9 * dim_uniforms[4][None])[0],
        jnp.where(is_table, 0.9, 3.0) * relevance[:, None] * skew,
        0.5 + 0.7 * uniforms[5],
        FourierFunction.sample(keys[3], relevance * 3 * 8 ** uniforms[6]),
        0.6 * uniforms[7] ** 2,
        FourierFunction.sample(keys[4], relevance * 6),
        is_table * 0.25 * uniforms[8],
        is_noisy * 0.25 * uniforms[9],
        jnp.float32(0),
        jnp.float32(1),
    )
    probes = jax.random.uniform(keys[5], (2, _N_PROBES, MAX_DIMS))
    probe_qualities = objective.compute_quality(geometry.snap_points(probes[0]))
    anchors = jnp.stack([probes[0][probe_qualities.argmax()], objective.centre])
    neighbours = anchors[:, None] + (probes[1] - 0.5) * jnp.linspace(0, 0.7, _N_PROBES)[:, None]
    neighbours = geometry.snap_points(neighbours.reshape(-1, MAX_DIMS).clip(0, 1))
    max_quality = objective.compute_quality(neighbours).max()
    scale = jnp.maximum(max_quality - jnp.median(probe_qualities), 0.1)
    return objective._replace(max_quality=max_quality, scale=scale)
