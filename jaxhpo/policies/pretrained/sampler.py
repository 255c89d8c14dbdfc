"""Ask and tell with the meta-trained actor."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxhpo import agent
from jaxhpo.agent.a2c import sample_actions
from jaxhpo.agent.networks import Perceptron
from jaxhpo.agent.sharding import cast_to_varying, get_varying_axes
from jaxhpo.policies.learning import NO_METRICS, update_if_due
from jaxhpo.policies.pretrained import candidates
from jaxhpo.policies.pretrained.candidates import N_CANDIDATES, N_FEATURES
from jaxhpo.policies.pretrained.gaussian_process import (
    GaussianProcess,
    Posterior,
    adapt_settings,
    compute_posterior,
)
from jaxhpo.policies.protocol import Array, Feedback
from jaxhpo_envs.errors import JaxhpoError

# The learning rate is far below that of meta-training, as one search has few samples.
_ONLINE_CONFIG = agent.A2CConfig(learning_rate=1e-4, entropy_coef=0.0)
_ADAPTATIONS_PER_STEP = 2
# The weight of the actor's output in a logit.
_ACTOR_GAIN = 8.0


class CandidateScorer(nn.Module):
    """The actor adds a learned term, which starts at zero, to each candidate's first feature."""

    def setup(self) -> None:
        self.actor = Perceptron((16, 16), 1, gain=0.0)
        self.critic = Perceptron((32, 32), 1)

    def logits(self, obs: jax.Array) -> jax.Array:
        """Map `obs` `[B, C, F]` to `[B, C]`."""
        return obs[..., 0] + _ACTOR_GAIN * self.actor(obs[..., 1:-1])[..., 0]

    def value(self, obs: jax.Array) -> jax.Array:
        """Map `obs` `[B, C, F]` to `[B]`."""
        features = obs[..., 1:]
        return self.critic(jnp.concatenate([features.mean(1), features.max(1)], axis=-1))[:, 0]


class PretrainedInputs(NamedTuple):
    """One search's Gaussian process, and the actor-critic's weights.

    Attributes:
        n_active_envs: The number of environments that get proposals. Any others are padding.
    """

    process: GaussianProcess
    network_weights: Array
    n_active_envs: Array


class PretrainedState(NamedTuple):
    """The state of one search.

    Attributes:
        obs, action: `[N, C, F]` and `[N]`, the choices whose trials are running.
        expected_gain: The remaining gain in relative reward, as estimated at the last `ask`.
        metrics: Those of the update in the last step; NaN if there was none.
    """

    process: GaussianProcess
    posterior: Posterior
    learner: agent.A2CState
    obs: jax.Array
    action: jax.Array
    expected_gain: jax.Array
    metrics: agent.A2CMetrics
    n_active_envs: Array


def compute_improvements(rewards: jax.Array, previous_best: jax.Array) -> jax.Array:
    """Return the A2C reward of each trial: the scaled decrease that it makes in the best loss.

    Both arguments are relative rewards, whose unit is a typical regret. The result is at most 1, so
    that no outlier dominates an update, and 0 if the trial failed or `previous_best` is NaN.
    """
    return jnp.nan_to_num(rewards - previous_best).clip(0, 1)


@dataclass(frozen=True)
class PretrainedSampler:
    def init(self, key: jax.Array, n_envs: int, inputs: PretrainedInputs) -> PretrainedState:
        process, weights, n_active_envs = inputs
        obs = jnp.zeros((n_envs, N_CANDIDATES, N_FEATURES), jnp.float32)
        learner = agent.init(key, CandidateScorer(), obs, _ONLINE_CONFIG)
        if learner.weights.shape != weights.shape:
            raise JaxhpoError(
                f"The agent's network weights have shape {weights.shape}, expected"
                f" {learner.weights.shape}: the file is damaged."
            )
        return PretrainedState(
            process,
            Posterior.create_empty(process),
            learner.replace(weights=weights),
            obs,
            jnp.zeros(n_envs, jnp.int32),
            jnp.float32(jnp.inf),
            NO_METRICS,
            n_active_envs,
        )

    def tell(self, state: PretrainedState, feedback: Feedback) -> PretrainedState:
        points, rewards, done, is_policy_proposal, _, rescaling, log_work = jax.tree.map(
            jnp.asarray, feedback
        )
        process, observed = state.process, state.posterior.observed
        observed = observed._replace(rewards=rescaling(observed.rewards))
        previous_best = jnp.where(observed.filled[0], observed.rewards[0], jnp.nan)
        observed = observed.add_results(
            process.geometry.snap_points(points), rewards, done, log_work
        )

        def refine_posterior(_: int, posterior: Posterior) -> Posterior:
            return compute_posterior(
                process, observed._replace(settings=adapt_settings(process, posterior).settings)
            )

        posterior = jax.lax.fori_loop(0, _ADAPTATIONS_PER_STEP, refine_posterior, state.posterior)

        # `state.obs` was stored by `ask`, so the critic sees nothing from after the choice. Each
        # choice is a terminal step, whose next observation is ignored.
        improvements = compute_improvements(rewards, previous_best)
        is_valid = done & is_policy_proposal
        row = state.obs, state.action, improvements, state.obs, done, done, is_valid
        rollout = agent.Rollout(*(leaf[None] for leaf in row))
        learner, metrics = update_if_due(is_valid.any(), state.learner, rollout)
        return state._replace(posterior=posterior, learner=learner, metrics=metrics)

    def ask(
        self, key: jax.Array, state: PretrainedState, feedback: Feedback
    ) -> tuple[PretrainedState, jax.Array]:
        """Choose for the free environments in order, treating the earlier choices as pending."""
        process, posterior, busy = state.process, state.posterior, jnp.asarray(feedback.busy)
        draw_key, choice_key = jax.random.split(key)
        pool = candidates.draw_candidates(
            draw_key, process, posterior, jnp.asarray(feedback.points)
        )
        variables = state.learner.variables
        busy_first = jnp.argsort(~busy, stable=True)
        uniform = jax.random.uniform(choice_key, busy.shape, jnp.float32)

        def choose_candidate(position: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            (pool, all_obs, actions), slot = carry, busy_first[position]
            draw = uniform[position]

            def run_actor() -> tuple[jax.Array, jax.Array]:
                obs = candidates.compute_candidate_features(process, posterior, pool)
                logits: Any = state.learner.network.apply(variables, obs[None], method="logits")
                return obs, sample_actions(logits[0], draw)

            previous_choice = all_obs[slot], actions[slot]
            obs, action = jax.lax.cond(busy[slot], lambda: previous_choice, run_actor)
            index = jnp.where(busy[slot], N_CANDIDATES + slot, action)
            pool = candidates.mark_pending(process, posterior, pool, index)
            # Unlike `.at[slot].set`, this has no bounds check, and is faster.
            all_obs = jax.lax.dynamic_update_index_in_dim(all_obs, obs, slot, 0)
            return pool, all_obs, actions.at[slot].set(action)

        carry = pool, state.obs, state.action
        carry = cast_to_varying(carry, get_varying_axes(carry))
        _, obs, action = jax.lax.fori_loop(0, state.n_active_envs, choose_candidate, carry)
        expected_gain = candidates.estimate_remaining_gain(posterior, pool)
        state = state._replace(obs=obs, action=action, expected_gain=expected_gain)
        return state, pool.points[action]

    def get_expected_gain(self, state: PretrainedState) -> jax.Array:
        return state.expected_gain
