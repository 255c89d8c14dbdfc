"""A simulated search as a pure JAX environment, in which each step selects one candidate."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxhpo.policies.pretrained import candidates
from jaxhpo.policies.pretrained.gaussian_process import (
    GaussianProcess,
    Observations,
    adapt_settings,
    compute_posterior,
)
from jaxhpo.pretraining.functions import MAX_DIMS, Objective, sample_objective

_DESIGN_SIZE = 8
# Added to the regret before the logarithm, as a fraction of the median point's regret.
_REGRET_FLOOR = 0.02
_FIT_PENALTY = 0.005
_BEST_SCORE_WEIGHT = 0.7


class SurrogateState(NamedTuple):
    """One simulated search.

    Attributes:
        queue: `[P, D]`, the latest selected points, newest first, of which `delay` are pending.
        incumbent_score: The negative logarithm of the recommended point's true regret.
        best_score: The same for the selected point with the highest true quality.
    """

    objective: Objective
    observed: Observations
    queue: jax.Array
    delay: jax.Array
    time: jax.Array
    candidate_points: jax.Array
    log_costs: jax.Array
    incumbent_score: jax.Array
    best_score: jax.Array


@dataclass(frozen=True)
class SurrogateEnv:
    """The reward is the increase in `incumbent_score` and `best_score`, minus the fit's cost.

    It has gymnax's `reset` and `step`, but all episodes end together and the caller resets them:
    gymnax would draw a new objective on every step. Its parameters are Gaussian processes.
    """

    max_pending: int = 15
    n_steps: int = 48

    def reset(self, key: jax.Array, processes: GaussianProcess) -> tuple[jax.Array, SurrogateState]:
        keys = jax.random.split(key, 5)
        objective = sample_objective(keys[0], processes)
        geometry, prior, *_ = objective.process
        samples = geometry.snap_points(jax.random.uniform(keys[1], (5 * _DESIGN_SIZE, MAX_DIMS)))
        points = samples[jax.lax.top_k(prior.predict(samples)[0], _DESIGN_SIZE)[1]]
        rewards = jax.vmap(objective.measure)(jax.random.split(keys[2], _DESIGN_SIZE), points)
        observed = Observations.create_empty(MAX_DIMS).add_results(
            points, rewards, jnp.ones(_DESIGN_SIZE, bool)
        )
        best_score = _compute_scores(objective, points).max()
        delay = ((self.max_pending + 1) * jax.random.uniform(keys[3]) ** 2).astype(jnp.int32)
        queue, zero = jnp.zeros((self.max_pending + 1, MAX_DIMS)), jnp.float32(0)
        state = SurrogateState(
            objective, observed, queue, delay, jnp.int32(0), zero, zero, zero, best_score
        )
        return _observe_candidates(keys[4], state)

    def step(
        self, key: jax.Array, state: SurrogateState, action: jax.Array, processes: GaussianProcess
    ) -> tuple[Any, ...]:
        noise_key, observe_key = jax.random.split(key)
        queue = jnp.concatenate([state.candidate_points[action][None], state.queue[:-1]])
        best_score = jnp.maximum(state.best_score, _compute_scores(state.objective, queue[:1])[0])
        finished_point = queue[state.delay]
        result = state.objective.measure(noise_key, finished_point)
        has_result = state.time >= state.delay
        observed = state.observed.add_results(finished_point[None], result[None], has_result[None])
        next_state = state._replace(observed=observed, queue=queue, best_score=best_score)
        obs, next_state = _observe_candidates(observe_key, next_state._replace(time=state.time + 1))
        penalty = _FIT_PENALTY * jnp.exp(state.log_costs[action].clip(-3, 3))
        # An action changes the incumbent only after `delay` steps, but `best_score` immediately.
        gains = next_state.incumbent_score - state.incumbent_score, best_score - state.best_score
        reward = (1 - _BEST_SCORE_WEIGHT) * gains[0] + _BEST_SCORE_WEIGHT * gains[1] - penalty
        is_done = next_state.time >= self.n_steps
        return obs, next_state, reward, is_done, jnp.bool_(False), {"final_observation": obs}


def _observe_candidates(key: jax.Array, state: SurrogateState) -> tuple[jax.Array, SurrogateState]:
    objective, process = state.objective, state.objective.process
    posterior = compute_posterior(process, state.observed)
    pool = candidates.draw_candidates(key, process, posterior, state.queue)
    pool = jax.lax.fori_loop(
        0,
        jnp.minimum(state.delay, state.time),
        lambda i, pool: candidates.mark_pending(
            process, posterior, pool, candidates.N_CANDIDATES + i
        ),
        pool,
    )
    incumbent = state.observed.points[posterior.fitted.argmax()]
    obs = candidates.compute_candidate_features(process, posterior, pool, state.best_score / 2 - 1)
    return obs, state._replace(
        observed=adapt_settings(process, posterior),
        candidate_points=pool.points,
        log_costs=pool.log_cost,
        incumbent_score=_compute_scores(objective, incumbent[None])[0],
    )


def _compute_scores(objective: Objective, points: jax.Array) -> jax.Array:
    regrets = (objective.max_quality - objective.compute_quality(points)) / objective.scale
    return -jnp.log(jnp.maximum(regrets, 0) + _REGRET_FLOOR)
