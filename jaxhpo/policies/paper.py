"""The paper's method: an actor-critic that learns, from this search alone, which way to move."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxhpo import agent
from jaxhpo.policies.learning import NO_METRICS, update_if_due
from jaxhpo.policies.protocol import MAX_RELATIVE_REWARD, Feedback
from jaxhpo_envs.moves import Moves

# The paper specifies none of these values.
_CONFIG = agent.A2CConfig(learning_rate=0.01, gamma=0.5, gae_lambda=0.9)
_STEPS_PER_UPDATE = 5
_MOVES_PER_EPISODE = 4
_REWARD_LIMIT = 3.0
_STATISTICS_DECAY = 0.9


class Moments(NamedTuple):
    """Exponentially weighted moments of the rewards, with which they are standardized."""

    weight: jax.Array
    mean: jax.Array
    variance: jax.Array


class PaperState(NamedTuple):
    """The positions of `N` environments, and the agent that they share.

    Attributes:
        position: `[N, D]`, where each environment makes its next move from.
        obs, action: `[N, D]`, each environment's move in progress.
        episode_length: `[N]`, the moves in this episode. The next starts at the best point so far.
        rollout: The steps since the last update, of which `n_steps` are filled.
    """

    learner: agent.A2CState
    position: jax.Array
    obs: jax.Array
    action: jax.Array
    episode_length: jax.Array
    rollout: agent.Rollout
    n_steps: jax.Array
    moments: Moments
    best_point: jax.Array
    best_reward: jax.Array
    metrics: agent.A2CMetrics


@dataclass(frozen=True)
class PaperSampler:
    moves: Moves

    def init(self, key: jax.Array, n_envs: int, inputs: None) -> PaperState:
        network_key, position_key = jax.random.split(key)
        shape = n_envs, len(self.moves.heads)
        position = jax.random.uniform(position_key, shape, jnp.float32)
        action, episode_length = jnp.zeros(shape, jnp.int32), jnp.zeros(n_envs, jnp.int32)
        no_envs, zero = jnp.zeros(n_envs, bool), jnp.float32(0)
        row = agent.Rollout(position, action, position[:, 0], position, no_envs, no_envs, no_envs)
        return PaperState(
            agent.init(network_key, agent.ActorCritic(self.moves.heads), position, _CONFIG),
            position,
            position,
            action,
            episode_length,
            jax.tree.map(lambda leaf: jnp.repeat(leaf[None], _STEPS_PER_UPDATE, axis=0), row),
            jnp.int32(0),
            Moments(zero, zero, zero),
            position[0],
            jnp.float32(-jnp.inf),
            NO_METRICS,
        )

    def tell(self, state: PaperState, feedback: Feedback) -> PaperState:
        points, rewards, done, is_policy_proposal, _, rescaling, _ = jax.tree.map(
            jnp.asarray, feedback
        )
        weight, mean, variance = state.moments
        variance = jnp.minimum(variance * rescaling.factor**2, MAX_RELATIVE_REWARD**2)
        best_reward = jnp.where(
            state.best_reward > -jnp.inf, rescaling(state.best_reward), -jnp.inf
        )
        is_scored, has_moved = done & jnp.isfinite(rewards), done & is_policy_proposal
        moments = _update_moments(Moments(weight, rescaling(mean), variance), rewards, is_scored)
        z_scores = (rewards - moments.mean) / jnp.sqrt(moments.variance + 1e-20)
        z_scores = jnp.where(is_scored, z_scores, -_REWARD_LIMIT).clip(
            -_REWARD_LIMIT, _REWARD_LIMIT
        )

        ranked = jnp.where(is_scored, rewards, -jnp.inf)
        best_point = jnp.where(
            ranked.max() > best_reward, points[ranked.argmax()], state.best_point
        )
        episode_length = state.episode_length + has_moved.astype(jnp.int32)
        is_restarting = episode_length >= _MOVES_PER_EPISODE
        position = jnp.where(done[:, None], points, state.position)

        no_envs = jnp.zeros_like(done)
        row = agent.Rollout(
            state.obs,
            state.action,
            z_scores,
            _to_observations(points),
            no_envs,
            is_restarting,
            has_moved,
        )
        rollout = jax.tree.map(
            lambda rows, new: rows.at[state.n_steps].set(new), state.rollout, row
        )
        n_steps = state.n_steps + has_moved.any().astype(jnp.int32)
        learner, metrics = update_if_due(n_steps == _STEPS_PER_UPDATE, state.learner, rollout)
        return state._replace(
            learner=learner,
            metrics=metrics,
            position=jnp.where(is_restarting[:, None], best_point[None], position),
            episode_length=jnp.where(is_restarting, 0, episode_length),
            rollout=rollout,
            n_steps=n_steps % _STEPS_PER_UPDATE,
            moments=moments,
            best_point=best_point,
            best_reward=jnp.maximum(best_reward, ranked.max()),
        )

    def ask(
        self, key: jax.Array, state: PaperState, feedback: Feedback
    ) -> tuple[PaperState, jax.Array]:
        obs = _to_observations(state.position)
        action = agent.act(key, state.learner, obs)
        busy = feedback.busy[:, None]
        state = state._replace(
            obs=jnp.where(busy, state.obs, obs), action=jnp.where(busy, state.action, action)
        )
        return state, self.moves.apply(state.position, action)

    def get_expected_gain(self, state: PaperState) -> float:
        return jnp.inf


def _to_observations(points: jax.Array) -> jax.Array:
    return 2 * points - 1


def _update_moments(moments: Moments, rewards: jax.Array, is_scored: jax.Array) -> Moments:
    decayed_weight = _STATISTICS_DECAY * moments.weight
    weight = jnp.maximum(decayed_weight + is_scored.sum(dtype=jnp.float32), 1e-6)
    mean = (decayed_weight * moments.mean + rewards.sum(where=is_scored)) / weight
    old_variance_term = (
        decayed_weight / weight * (moments.variance + jnp.square(moments.mean - mean))
    )
    return Moments(
        weight, mean, old_variance_term + (jnp.square(rewards - mean) / weight).sum(where=is_scored)
    )
