"""The candidate points among which the actor chooses, and their features."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhpo.agent.sharding import cast_to_varying, get_varying_axes
from jaxhpo.policies.pretrained.gaussian_process import (
    Embedding,
    GaussianProcess,
    Posterior,
    compute_covariance,
    compute_preconditioner,
    compute_variance,
    embed_points,
)
from jaxhpo.policies.pretrained.geometry import Geometry
from jaxhpo.policies.protocol import Scalar

N_CANDIDATES = 128
N_FEATURES = 13

# Of `_N_DRAWS` uniform draws, `_N_UNIFORM` are candidates, and as many again by the prior's rating.
_N_UNIFORM, _N_DRAWS = 12, 192
# The other candidates are perturbations of the best `_N_CENTERS` results.
_N_PERTURBED, _N_CENTERS = N_CANDIDATES - 2 * _N_UNIFORM, 4
_STEP_SIZES = np.geomspace(0.004, 0.4, _N_PERTURBED, dtype=np.float32)[:, None]
# These perturbations are refined by gradient ascent.
_ASCENT_ROWS, _N_ASCENT_STEPS = slice(5, None, 8), 4
# The weight of a candidate's log cost against its log expected improvement.
_COST_WEIGHT = 0.5
_INVERSE_TEMPERATURE = 8.0
# The fraction of each standard deviation that a process with `learns_transforms` ignores, as short
# searches gain from exploitation.
_STD_DISCOUNT = 0.3
# The remaining gain of a search, in expected improvements of its best candidate.
_GAIN_HORIZON = 4.0


class Candidates(NamedTuple):
    """`C` candidates followed by the `N` trials that may be pending; most arrays are `[C + N]`.

    Attributes:
        gain: The posterior mean, less that of the incumbent.
        variance: The posterior variance, given the results and the pending trials.
        explained: `[M + N, C + N]`. Its Gram matrix is the covariance that those account for.
        log_cost: The prior's log cost, less its mean.
        min_squared_distance: To any result or pending trial.
    """

    embedding: Embedding
    gain: Array
    variance: Array
    explained: Array
    log_cost: Array
    min_squared_distance: Array
    n_pending: Array

    @property
    def points(self) -> Array:
        return self.embedding.points


def draw_candidates(
    key: Array, process: GaussianProcess, posterior: Posterior, pending: Array
) -> Candidates:
    """Return uniform draws, those that the prior rates best, and perturbations of the best results.

    The points `[N, D]` of trials that may be `pending` are appended.
    """
    geometry, observed = process.geometry, posterior.observed
    # All random numbers are drawn in one call, as each call has a high fixed cost.
    uniform = _draw_uniform_rows(key, geometry, _N_DRAWS + 3 * _N_PERTURBED)
    draws, rated_draws = uniform[:_N_UNIFORM], uniform[_N_UNIFORM:_N_DRAWS]
    top_rated = rated_draws[jax.lax.top_k(process.prior.predict(rated_draws)[0], _N_UNIFORM)[1]]
    preconditioner = compute_preconditioner(process, posterior)
    perturbed = _perturb_best_points(geometry, posterior, preconditioner, uniform[_N_DRAWS:])
    starts = geometry.snap_points(perturbed[_ASCENT_ROWS])
    refined = _ascend_utility(process, posterior, starts, preconditioner)
    perturbed = perturbed.at[_ASCENT_ROWS].set(refined)
    points = geometry.snap_points(jnp.concatenate([draws, top_rated, perturbed, pending]))

    embedding = embed_points(process, posterior.kernel, points)
    gain, variance, explained, log_cost = _predict_scores(process, posterior, embedding)
    squared_distances = geometry.compute_squared_distances(observed.points, points)
    return Candidates(
        embedding,
        gain,
        variance,
        jnp.pad(explained, ((0, len(pending)), (0, 0))),
        log_cost - log_cost.mean(),
        squared_distances.min(0, where=observed.filled[:, None], initial=1.0),
        jnp.int32(0),
    )


def mark_pending(
    process: GaussianProcess, posterior: Posterior, candidates: Candidates, index: Array
) -> Candidates:
    """Mark the point at `index` as pending, which reduces the variance of the points near it."""
    embedding, kernel, explained = candidates.embedding, posterior.kernel, candidates.explained
    pending = jax.tree.map(lambda array: array[index][None], embedding)
    covariance = compute_covariance(process, kernel, pending, embedding)[0]
    covariance -= explained[:, index] @ explained
    row = covariance / jnp.sqrt(jnp.maximum(covariance[index], 0) + kernel.noise_variance)
    distances = process.geometry.compute_squared_distances(pending.points, embedding.points)[0]
    return candidates._replace(
        variance=candidates.variance - row**2,
        explained=explained.at[len(posterior.fitted) + candidates.n_pending].set(row),
        min_squared_distance=jnp.minimum(candidates.min_squared_distance, distances),
        n_pending=candidates.n_pending + 1,
    )


def compute_candidate_features(
    process: GaussianProcess, posterior: Posterior, candidates: Candidates, hint: Scalar = 0.0
) -> Array:
    """Return the features `[C, F]` of the candidates, which are the same in any dimension.

    The first is the logit before learning. The last is `hint`, for the critic alone: a simulation
    knows the remaining gain, and giving it to the critic makes advantages far less noisy.
    """
    gain, variance = candidates.gain[:N_CANDIDATES], candidates.variance[:N_CANDIDATES]
    quality = candidates.embedding.quality[:N_CANDIDATES]
    log_cost = candidates.log_cost[:N_CANDIDATES]
    min_squared_distance = candidates.min_squared_distance[:N_CANDIDATES]
    std, z_score = _standardize_gain(gain, variance)
    utility = _compute_utility(process, gain, variance, log_cost)
    utility = jnp.where(min_squared_distance < 1e-10, utility - 1000, utility)
    relative_utility = jnp.maximum(utility - utility.max(), -30)
    columns = (
        _INVERSE_TEMPERATURE * relative_utility,
        jnp.tanh(relative_utility),
        jnp.tanh(gain),
        jnp.log(std) / 3,
        jnp.tanh(z_score / 2),
        jnp.tanh(quality - quality.max()),
        log_cost.clip(-3, 3) / 2,
        jnp.log(min_squared_distance + 1e-5) / 6 + 1,
        posterior.observed.filled.mean(dtype=jnp.float32) * 2 - 1,
        jnp.log1p(candidates.n_pending.astype(jnp.float32)) / 2,
        jnp.log(process.geometry.n_searched) / 2,
        jnp.log(posterior.kernel.noise_variance) / 4 + 1,
        hint,
    )
    return jnp.nan_to_num(jnp.stack(jnp.broadcast_arrays(*columns), axis=-1))


def estimate_remaining_gain(posterior: Posterior, candidates: Candidates) -> Array:
    """Return the gain in reward that the rest of the search is expected to bring."""
    log_improvement = _compute_log_improvement(candidates.gain, candidates.variance)
    return _GAIN_HORIZON * posterior.reward_unit * jnp.exp(log_improvement[:N_CANDIDATES].max())


def _draw_uniform_rows(key: Array, geometry: Geometry, n_rows: int) -> Array:
    """Return `[n_rows, D]` uniform numbers, which padding of `geometry` does not change."""
    columns = np.arange(len(geometry.levels), dtype=np.int32)
    row_length = jnp.max(columns, where=geometry.levels != 1, initial=0) + 1
    numbers = jax.random.uniform(key, (n_rows * len(columns),), jnp.float32)
    return numbers[row_length * jnp.arange(n_rows)[:, None] + columns[None]]


def _perturb_best_points(
    geometry: Geometry, posterior: Posterior, preconditioner: Array, uniform: Array
) -> Array:
    """Return `[_N_PERTURBED, D]`, from three times as many rows of `uniform` numbers."""
    step_quantiles, mask_draws, random_points = jnp.split(uniform, 3)
    row = np.arange(_N_PERTURBED)
    # Half of the rows start from the best point.
    ranks = np.where(row % 2 == 0, 0, row // 2 % _N_CENTERS)
    top_scores, top_rows = jax.lax.top_k(posterior.fitted, _N_CENTERS)
    centers = posterior.observed.points[top_rows][ranks]
    centers = jnp.where(jnp.isfinite(top_scores)[ranks, None], centers, random_points)
    min_steps = jnp.where(geometry.levels > 1, 0.6 / jnp.maximum(geometry.levels, 1), 0.0)[None]
    normal = 2**0.5 * jax.lax.erf_inv(2 * step_quantiles.clip(1e-6, 0.999) - 1)
    # A third of the rows follow the function's valleys, and a third change only a few dimensions.
    normal = jnp.where((row % 3 == 1)[:, None], normal @ preconditioner, normal)
    moved = centers + jnp.maximum(_STEP_SIZES, min_steps) * normal
    moved = jnp.where(geometry.is_categorical[None], random_points, moved.clip(0, 1))
    probability = jnp.where(row % 3 == 0, jnp.minimum(2 / geometry.n_searched, 0.6), 1.0)[:, None]
    probability = jnp.where(min_steps > _STEP_SIZES, jnp.minimum(probability, 0.3), probability)
    return jnp.where(mask_draws < probability, moved, centers)


def _predict_scores(
    process: GaussianProcess, posterior: Posterior, embedding: Embedding
) -> tuple[Array, Array, Array, Array]:
    """Return the `gain`, `variance` and `explained` with no trial pending, and the log cost."""
    covariance = compute_covariance(process, posterior.kernel, posterior.embedding, embedding)
    covariance *= posterior.observed.filled[:, None]
    explained = posterior.inverse_cholesky @ covariance
    incumbent = posterior.fitted.max()
    incumbent = jnp.where(jnp.isfinite(incumbent), incumbent, 0.0)
    gain = embedding.quality + posterior.coefficients @ covariance - incumbent
    variance = compute_variance(process, posterior.kernel, embedding) - jnp.square(explained).sum(0)
    return gain, variance, explained, embedding.log_cost + posterior.work_coefficients @ covariance


def _ascend_utility(
    process: GaussianProcess, posterior: Posterior, points: Array, preconditioner: Array
) -> Array:
    """Return `points` after gradient ascent on the utility, whose peak random steps rarely find.

    A step that increases the utility is accepted and the next is longer; otherwise it is halved.
    """
    is_free = process.geometry.is_numeric[None] & process.geometry.get_active_mask(points)

    def compute_total_utility(points: Array) -> tuple[Array, Array]:
        embedding = embed_points(process, posterior.kernel, points)
        gain, variance, _, log_cost = _predict_scores(process, posterior, embedding)
        utilities = _compute_utility(process, gain, variance, log_cost)
        return utilities.sum(), utilities

    def take_step(_: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        points, utilities, momentum, step_sizes = carry
        new_points = (points + step_sizes * momentum).clip(0, 1)
        gradient, new_utilities = jax.grad(compute_total_utility, has_aux=True)(new_points)
        is_at_bound = jnp.where(gradient > 0, new_points >= 1, new_points <= 0)
        is_usable = is_free & ~is_at_bound & jnp.isfinite(gradient)
        gradient = jnp.where(is_usable, gradient, 0.0) @ preconditioner.T
        norms = jnp.linalg.norm(gradient, axis=1)[:, None] + 1e-15
        direction = is_free * (gradient / norms @ preconditioner)
        is_accepted = (new_utilities > utilities)[:, None]
        return (
            jnp.where(is_accepted, new_points, points),
            jnp.fmax(new_utilities, utilities),
            momentum / 2 + jnp.where(is_accepted, direction, direction / 4),
            step_sizes * jnp.where(is_accepted, 1.2, 0.5),
        )

    utilities, step_sizes = jnp.full_like(points[:, 0], -jnp.inf), _STEP_SIZES[_ASCENT_ROWS]
    carry = points, utilities, jnp.zeros_like(points), jnp.asarray(step_sizes)
    carry = cast_to_varying(carry, get_varying_axes(carry))
    points, _, momentum, final_step_sizes = jax.lax.fori_loop(0, _N_ASCENT_STEPS, take_step, carry)
    return (points + final_step_sizes * momentum / 2).clip(0, 1)


def _compute_utility(
    process: GaussianProcess, gain: Array, variance: Array, log_cost: Array
) -> Array:
    if process.learns_transforms is not None:
        variance *= (1 - _STD_DISCOUNT * process.learns_transforms) ** 2
    return _compute_log_improvement(gain, variance) - _COST_WEIGHT * log_cost


def _standardize_gain(gain: Array, variance: Array) -> tuple[Array, Array]:
    """Return each point's standard deviation, and its `gain` in standard deviations."""
    std = jnp.sqrt(jnp.maximum(variance, 1e-6))
    return std, jnp.maximum(gain / std, -30)


def _compute_log_improvement(gain: Array, variance: Array) -> Array:
    """Return each point's log expected improvement."""
    std, z = _standardize_gain(gain, variance)
    # Within 0.2 of log(pdf(z) + z * cdf(z)), which itself underflows for very negative z.
    negative_z = jnp.minimum(z, 0)
    return jnp.log(std) + (
        -0.92
        - negative_z**2 / 2
        - jnp.log1p(negative_z**2 - 1.25 * negative_z)
        + jnp.log1p(jnp.maximum(z, 0) * (1.25 + 1.25 * jnp.tanh(z / 2)))
    )
