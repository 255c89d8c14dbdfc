"""A small Gaussian process of fixed shape, on the residuals of the prior."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhpo.policies.pretrained.geometry import Geometry
from jaxhpo.policies.pretrained.linear_algebra import compute_inverse_cholesky
from jaxhpo.policies.pretrained.prior import Prior
from jaxhpo.policies.protocol import Scalar
from jaxhpo_envs.spaces import Space

CAPACITY = 64
# The scalar fields of a `GaussianProcess`: for any objective, for validation scores, and for
# validation scores with a prior.
WITHOUT_PRIOR = np.array([1.0, 0.5, 0.015, 0.3, -1.5, 0.01, 1.0], np.float32)
_FOR_SCORES = np.array([1.0, 0.0, 0.005, 0.4, 0.0, 1.0, 0.0], np.float32)
_WITH_PRIOR = np.array([0.4, 0.0, 0.08, 0.4, 0.0, 1.0, 0.0], np.float32)

_MAX_SETTING_STEP = 0.25
# The standard deviation of the weight on the prior's quality, whose mean is 1.
_PRIOR_WEIGHT_STD = 0.3
_JITTER = 1e-5
# `CAPACITY` results cannot determine how more dimensions than these interact.
_MAX_SHEARED_DIMS = 24
_SHEAR_STD = 0.3
# The indices of the scalar settings, after the length scales and the shear.
_WARP, _ADDITIVE, _SIGNAL, _NOISE = range(-4, 0)


class GaussianProcess(NamedTuple):
    """The model of the objective before any result.

    Attributes:
        signal_variance, additive_variance, noise_variance: The expected variances of the prior's
            residual: a smooth function, a sum of functions of one dimension each, and noise.
        length_scale: The typical length scale, divided by the square root of the dimension.
        mean, mean_variance: The expected score far from all results, and its uncertainty.
        learns_transforms: 1 to learn the warp and the shear, and the noise over a wider range. 0
            for validation scores, which are too noisy for that.
    """

    geometry: Geometry
    prior: Prior
    signal_variance: Scalar
    additive_variance: Scalar | None
    noise_variance: Scalar
    length_scale: Scalar
    mean: Scalar
    mean_variance: Scalar
    learns_transforms: Scalar | None

    @classmethod
    def from_space(cls, space: Space, prior: Prior | None, is_fit: bool = False) -> GaussianProcess:
        """Return the process over `space`. With `is_fit`, the rewards are validation scores."""
        scalars = _WITH_PRIOR if prior is not None else _FOR_SCORES if is_fit else WITHOUT_PRIOR
        return cls(
            Geometry.from_space(space), prior or Prior.create_flat(space.n_dims, width=1), *scalars
        )

    def drop_zero_terms(self) -> GaussianProcess:
        """Return an equivalent process with None for optional terms of 0, which are not traced."""
        return self._replace(
            additive_variance=self.additive_variance or None,
            learns_transforms=self.learns_transforms or None,
        )


class Observations(NamedTuple):
    """The best `CAPACITY` results, and the kernel's settings.

    Attributes:
        points: `[M, D]`.
        rewards: `[M]`; NaN for a failure.
        filled: `[M]`, the rows in use.
        settings: Each has a standard normal prior: `D` log length scales, a square matrix that
            shears the space, and the logs of the warp's knee and of the three variances.
        log_work: `[M]`, as in `Feedback`.
    """

    points: Array
    rewards: Array
    filled: Array
    settings: Array
    log_work: Array

    @classmethod
    def create_empty(cls, n_dims: int) -> Observations:
        zeros = jnp.zeros((CAPACITY, n_dims), jnp.float32)
        settings = jnp.zeros(n_dims + min(n_dims, _MAX_SHEARED_DIMS) ** 2 + 4, zeros.dtype)
        return cls(zeros, zeros[:, 0], jnp.zeros(CAPACITY, bool), settings, zeros[:, 0])

    def add_results(
        self, points: Array, rewards: Array, done: Array, log_work: Scalar = 0.0
    ) -> Observations:
        """Insert the rows that are `done`, and drop the worst results beyond `CAPACITY`."""
        rewards = jnp.where(jnp.isfinite(rewards), rewards.clip(-1e36, 1e36), jnp.nan)
        all_log_work = jnp.concatenate([self.log_work, jnp.broadcast_to(log_work, rewards.shape)])
        points, rewards, filled = map(
            jnp.concatenate, zip(self, (points, rewards, done), strict=False)
        )
        priority = jnp.where(filled, jnp.where(jnp.isnan(rewards), -1e37, rewards), -1e38)
        rows = jax.lax.top_k(priority, CAPACITY)[1]
        return Observations(
            points[rows], rewards[rows], filled[rows], self.settings, all_log_work[rows]
        )


class Kernel(NamedTuple):
    """The covariance function at given `Observations.settings`.

    Attributes:
        inverse_lengths: `[D]`; 0 for a dimension of one level.
        shear: `[D, D]`, which lets a valley run diagonally; None if it is not learned.
        origin: `[D]`, the best point. Distances from it are precise where results are dense.
    """

    inverse_lengths: Array
    shear: Array | None
    origin: Array
    signal_variance: Array
    additive_variance: Array | None
    noise_variance: Array


class Embedding(NamedTuple):
    """What the kernel and the prior compute from each of `B` points alone.

    Attributes:
        scaled_points: `[B, D]`, the numeric coordinates in length scales.
        quality, log_cost: `[B]`, the prior's predictions.
        loadings: `[B, K]`, the prior's outputs, each scaled by the uncertainty of its weight.
    """

    points: Array
    scaled_points: Array
    quality: Array
    log_cost: Array
    loadings: Array


class Posterior(NamedTuple):
    """The process, given the observations. Scores are warped rewards, in standard deviations.

    Attributes:
        embedding: That of the observed points.
        inverse_cholesky: `[M, M]`, the inverse of the Cholesky factor of their covariance.
        coefficients: `[M]`, the weights of the kernel functions in the posterior mean.
        fitted: `[M]`, the mean at each result; -inf for unused rows and failures.
        reward_unit: The difference in reward that corresponds to a score of 1.
        work_coefficients: `[M]`, as `coefficients`, for the correction of the prior's log cost.
    """

    observed: Observations
    kernel: Kernel
    embedding: Embedding
    inverse_cholesky: Array
    coefficients: Array
    fitted: Array
    reward_unit: Array
    work_coefficients: Array

    @classmethod
    def create_empty(cls, process: GaussianProcess) -> Posterior:
        """Return a posterior of no results, at which the likelihood's gradient is 0."""
        observed = Observations.create_empty(len(process.geometry.levels))
        kernel = jax.eval_shape(create_kernel, process, observed)
        points, zeros = observed.points, observed.rewards
        loadings = jnp.zeros((CAPACITY, len(process.prior.last_bias)), zeros.dtype)
        return cls(
            observed,
            jax.tree.map(jnp.zeros_like, kernel),
            Embedding(points, points, zeros, zeros, loadings),
            jnp.zeros((CAPACITY, CAPACITY), zeros.dtype),
            zeros,
            zeros - jnp.inf,
            zeros[0],
            zeros,
        )


def warp_rewards(rewards: Array, filled: Array, knee: Scalar = 1.0) -> tuple[Array, Array, Array]:
    """Standardize `rewards`, which are sorted from the best, on a log scale of regret.

    The scale keeps a few outliers from hiding the differences among the good results. It is nearly
    linear up to `knee` median regrets. Returns the scores, the reward that corresponds to a score
    of 1 near the best, and the log Jacobian determinant up to a constant.
    """
    is_scored = filled & ~jnp.isnan(rewards)
    regrets = jnp.where(is_scored, rewards[0] - rewards, 0.0)
    median = regrets[jnp.sum(is_scored) // 2]
    median = jnp.where(median > 0, median, jnp.maximum(regrets.max(), 1e-30))
    logs = jnp.log1p(jnp.minimum(regrets, 100 * median) / median / knee)
    scores = jnp.where(is_scored, -knee * logs, -knee * logs.max() - 0.5)
    weights = filled / jnp.maximum(jnp.sum(filled), 1)
    scores = jnp.where(filled, scores - jnp.sum(weights * scores), 0.0)
    std = jnp.sqrt(jnp.sum(weights * scores**2) + 1e-6)
    log_jacobian = -logs.sum() - (regrets > 0).sum() * jnp.log(std)
    return scores / std, median * std, log_jacobian


def create_kernel(process: GaussianProcess, observed: Observations) -> Kernel:
    """Return the kernel of `process` at `observed.settings`."""
    geometry, settings = process.geometry, observed.settings
    length_scale = process.length_scale * geometry.n_searched**0.5
    n_dims = len(geometry.levels)
    inverse_lengths = (geometry.levels != 1) * jnp.exp(-settings[:n_dims]) / length_scale
    signal = total = process.signal_variance * jnp.exp(settings[_SIGNAL])
    additive = shear = None
    learns_transforms: Scalar = 0.0
    if process.additive_variance is not None:
        additive = process.additive_variance * jnp.exp(settings[_ADDITIVE])
        total += additive
    if process.learns_transforms is not None:
        learns_transforms, shear = process.learns_transforms, _compute_shear(process, settings)
    noise = process.noise_variance * jnp.exp((2 + learns_transforms) * settings[_NOISE])
    noise += _JITTER * total
    return Kernel(inverse_lengths, shear, observed.points[0], signal, additive, noise)


def embed_points(process: GaussianProcess, kernel: Kernel, points: Array) -> Embedding:
    """Return the `Embedding` of `points` `[B, D]`."""
    outputs = process.prior.compute_outputs(points)
    weight_stds = np.array([[_PRIOR_WEIGHT_STD, 0] + [1] * (outputs.shape[1] - 2)], np.float32)
    scaled_points = _scale_points(process, kernel, points)
    return Embedding(points, scaled_points, outputs[:, 0], outputs[:, 1], outputs * weight_stds)


def compute_covariance(
    process: GaussianProcess, kernel: Kernel, left: Embedding, right: Embedding
) -> Array:
    """Return `[A, B]`: Matérn 5/2, additive, and the uncertainty of the mean and prior weights."""
    a, b, inverse_lengths = left.scaled_points, right.scaled_points, kernel.inverse_lengths
    squares = jnp.maximum((a**2).sum(1)[:, None] + (b**2).sum(1)[None] - 2 * a @ b.T, 0)
    differences = process.geometry.compute_squared_differences(left.points, right.points)
    squares += jnp.tensordot(inverse_lengths**2 * process.geometry.is_categorical, differences, 1)
    distances = jnp.sqrt(5 * squares + 1e-12)
    covariance = kernel.signal_variance * (1 + distances + distances**2 / 3) * jnp.exp(-distances)
    if kernel.additive_variance is not None:
        variances = kernel.additive_variance * inverse_lengths / (inverse_lengths.sum() + 1e-9)
        covariance += jnp.tensordot(variances, 1 / (1 + 16 * differences) ** 2, 1)
    return covariance + process.mean_variance + left.loadings @ right.loadings.T


def compute_variance(process: GaussianProcess, kernel: Kernel, embedding: Embedding) -> Array:
    """Return the diagonal of `compute_covariance`, `[B]`."""
    variance = kernel.signal_variance + process.mean_variance + (embedding.loadings**2).sum(1)
    return variance if kernel.additive_variance is None else variance + kernel.additive_variance


def compute_preconditioner(process: GaussianProcess, posterior: Posterior) -> Array:
    """Return `[D, D]`, which lengthens steps where the function varies slowly, at equal norm."""
    is_numeric = process.geometry.is_numeric
    lengths = is_numeric / (posterior.kernel.inverse_lengths + 1e-9)
    if posterior.kernel.shear is None:
        matrix = jnp.diag(lengths)
    else:
        matrix = _compute_shear(process, -posterior.observed.settings) * lengths[None]
    return matrix * jnp.sqrt(is_numeric.sum() / ((matrix**2).sum() + 1e-9))


def compute_posterior(process: GaussianProcess, observed: Observations) -> Posterior:
    """Condition `process` on the `observed` results, at their settings."""
    points, rewards, filled, *_ = observed
    kernel = create_kernel(process, observed)
    embedding = embed_points(process, kernel, points)
    scores, reward_unit, _ = _compute_scores(process, observed)
    residuals = jnp.where(filled, scores - embedding.quality, 0.0)
    gram_matrix = compute_gram_matrix(process, kernel, embedding, filled)
    inverse = compute_inverse_cholesky(gram_matrix)
    coefficients = (inverse @ residuals) @ inverse
    fitted = embedding.quality + residuals - kernel.noise_variance * coefficients
    fitted = jnp.where(filled & ~jnp.isnan(rewards), fitted, -jnp.inf)
    mean_log_work = jnp.sum(observed.log_work, where=filled) / jnp.maximum(
        filled.sum(dtype=jnp.float32), 1
    )
    work_coefficients = (
        inverse @ jnp.where(filled, observed.log_work - mean_log_work, 0.0)
    ) @ inverse
    return Posterior(
        observed, kernel, embedding, inverse, coefficients, fitted, reward_unit, work_coefficients
    )


def adapt_settings(process: GaussianProcess, posterior: Posterior) -> Observations:
    """Move the settings one bounded step up the marginal likelihood, under a normal prior."""
    observed = posterior.observed
    gradient = jnp.nan_to_num(compute_likelihood_gradient(process, posterior)) - observed.settings
    settings = observed.settings + _MAX_SETTING_STEP * gradient / jnp.sqrt(4 + gradient**2)
    return observed._replace(settings=settings.clip(-3, 3))


def compute_likelihood_gradient(process: GaussianProcess, posterior: Posterior) -> Array:
    """Return the gradient of the log marginal likelihood with respect to the settings.

    No solver is differentiated, as `posterior` holds the inverse of the Gram matrix.
    """
    observed, inverse = posterior.observed, posterior.inverse_cholesky
    coefficients = posterior.coefficients
    gram_gradient = (jnp.outer(coefficients, coefficients) - inverse.T @ inverse) / 2

    def compute_linearized_likelihood(settings: Array) -> Array:
        changed = observed._replace(settings=settings)
        kernel = create_kernel(process, changed)
        scaled_points = _scale_points(process, kernel, observed.points)
        embedding = posterior.embedding._replace(scaled_points=scaled_points)
        gram_matrix = compute_gram_matrix(process, kernel, embedding, observed.filled)
        likelihood = (gram_gradient * gram_matrix).sum()
        if process.learns_transforms is None:
            return likelihood
        scores, _, log_jacobian = _compute_scores(process, changed)
        return likelihood - coefficients @ scores + log_jacobian

    return jax.grad(compute_linearized_likelihood)(observed.settings)


def compute_gram_matrix(
    process: GaussianProcess, kernel: Kernel, embedding: Embedding, filled: Array
) -> Array:
    """Return the covariance of noisy results. Rows that are not `filled` are independent."""
    covariance = compute_covariance(process, kernel, embedding, embedding)
    covariance = jnp.where(filled[:, None] & filled[None], covariance, 0.0)
    return covariance + jnp.diag(jnp.where(filled, kernel.noise_variance, 1.0))


def _compute_scores(process: GaussianProcess, observed: Observations) -> tuple[Array, Array, Array]:
    """Return the outputs of `warp` at the learned knee, with `process.mean` subtracted."""
    knee: Scalar = 1.0
    if process.learns_transforms is not None:
        knee = jnp.exp(process.learns_transforms * (0.5 + observed.settings[_WARP]))
    scores, reward_unit, log_jacobian = warp_rewards(observed.rewards, observed.filled, knee)
    return scores - process.mean, reward_unit, log_jacobian


def _scale_points(process: GaussianProcess, kernel: Kernel, points: Array) -> Array:
    factors = kernel.inverse_lengths * process.geometry.is_numeric
    scaled_points = (points - kernel.origin[None]) * factors[None]
    return scaled_points if kernel.shear is None else scaled_points @ kernel.shear


def _compute_shear(process: GaussianProcess, settings: Array) -> Array:
    """Return `[D, D]`, approximately the exponential of a symmetric matrix in `settings`."""
    is_numeric = process.geometry.is_numeric
    n_dims, n_sheared = len(is_numeric), min(len(is_numeric), _MAX_SHEARED_DIMS)
    half = jnp.pad(settings[n_dims:_WARP].reshape(n_sheared, n_sheared), (0, n_dims - n_sheared))
    std = _SHEAR_STD / process.geometry.n_searched**0.5 * jnp.asarray(process.learns_transforms)
    exponent = std * (half + half.T) * (is_numeric[:, None] & is_numeric[None])
    return jnp.linalg.matrix_power(jnp.eye(n_dims, dtype=exponent.dtype) + exponent / 4, 4)
