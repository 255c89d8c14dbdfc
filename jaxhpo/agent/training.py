"""Training the agent on any environment with gymnax's `reset` and `step`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxhpo.agent.a2c import A2CState, Rollout, sample_actions, update
from jaxhpo.agent.compiling import allow_transfers, jit_for_small_networks
from jaxhpo.agent.networks import ActorCritic
from jaxhpo.agent.sharding import cast_to_varying, get_varying_axes, sort_axes


class EnvBatch(NamedTuple):
    """The observations and states of `N` environments.

    Attributes:
        returns: `[N]`, the sum of each running episode's rewards so far. With None, each call of
            `train` starts those sums at 0.
    """

    obs: Any
    state: Any
    returns: jax.Array | None = None


class TrainMetrics(NamedTuple):
    """The fields of `A2CMetrics`, then those of the episodes that ended in an update's rollout.

    Attributes:
        mean_return: The mean of their undiscounted returns; 0 where `episode_count` is 0.
    """

    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    mean_reward: jax.Array
    mean_return: jax.Array
    episode_count: jax.Array


@allow_transfers
def reset_envs(key: jax.Array, env: Any, env_params: Any, n_envs: int) -> EnvBatch:
    """Reset `n_envs` copies of the gymnax environment `env`, each with a key split from `key`."""
    obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(key, n_envs), env_params)
    return EnvBatch(obs, state, jnp.zeros(n_envs, jnp.float32))


@allow_transfers
def collect_rollout(
    key: jax.Array, state: A2CState, env: Any, env_params: Any, envs: EnvBatch, n_steps: int
) -> tuple[EnvBatch, Rollout]:
    """Run the policy of `state` for `n_steps` in `envs`; return the new `envs` and the rollout."""
    n_envs = len(jax.tree.leaves(envs.obs)[0])
    envs = cast_to_varying(envs, get_varying_axes((key, state, env_params, envs)))

    # Unpacking and random numbers cost more than a small network, so they stay out of the loop.
    logits: Any = functools.partial(state.network.apply, state.variables, method="logits")
    *shape, n_choices = jax.eval_shape(logits, envs.obs).shape
    _require_matching_actions(env, env_params, state.network, (*shape[1:], n_choices))
    uniform = jax.random.uniform(key, (n_steps, *shape), state.weights.dtype)
    keys = jax.random.split(jax.random.fold_in(key, 2**31), (n_steps, n_envs))

    def step(envs: EnvBatch, noise: tuple[jax.Array, jax.Array]) -> tuple[EnvBatch, Rollout]:
        action = sample_actions(logits(envs.obs), noise[0])
        obs, env_state, reward, terminated, truncated, info = jax.vmap(env.step, (0, 0, 0, None))(
            noise[1], envs.state, action, env_params
        )
        row = Rollout(envs.obs, action, reward, info["final_observation"], terminated, truncated)
        return EnvBatch(obs, env_state), row

    new_envs, rollout = jax.lax.scan(step, envs._replace(returns=None), (uniform, keys))
    if envs.returns is not None:
        new_envs = new_envs._replace(returns=_split_returns(envs.returns, rollout)[1])
    return new_envs, rollout


def _split_returns(returns: jax.Array, rollout: Rollout) -> tuple[jax.Array, jax.Array]:
    """Return `[N]` each: the total return of the episodes that ended, and that of the running one.

    `returns` are those of the episodes that were running before `rollout`.
    """
    rewards = jnp.vstack([returns, rollout.reward.astype(returns.dtype)])
    row_indices = jnp.arange(len(rewards))[:, None]
    last_ends = jnp.where(rollout.terminated | rollout.truncated, row_indices[1:], -1).max(axis=0)
    has_ended = row_indices <= last_ends[None]
    return jnp.where(has_ended, rewards, 0).sum(0), jnp.where(has_ended, 0, rewards).sum(0)


def _summarize_episodes(
    state: A2CState, returns: jax.Array, rollout: Rollout
) -> tuple[jax.Array, jax.Array]:
    """Return the mean return and the count of ended episodes, on all devices that share `state`."""
    count = (rollout.terminated | rollout.truncated).sum(dtype=jnp.int32)
    totals, axes = (_split_returns(returns, rollout)[0].sum(), count), get_varying_axes(rollout)
    shared_axes = sort_axes(axes - get_varying_axes(state))
    total, count = jax.lax.psum(cast_to_varying(totals, axes), shared_axes)
    return total / jnp.maximum(count, 1).astype(total.dtype), count


def _require_matching_actions(env: Any, env_params: Any, network: Any, shape: tuple) -> None:
    """`shape` is that of the network's logits for one observation."""
    try:
        space = env.action_space(env_params)
    except AttributeError, NotImplementedError:
        return
    parts: Any = getattr(space, "spaces", None)
    is_tuple = isinstance(parts, list | tuple)
    counts: list[Any] = [getattr(part, "n", None) for part in (parts if is_tuple else [space])]
    if any(count is None for count in counts):
        raise ValueError(
            f"The agent needs discrete actions, but those of {type(env).__name__} are a"
            f" {type(space).__name__}. Give it a Discrete action space or a Tuple of them, as"
            " MoveWrapper does for a FunctionEnv or a FitEnv."
        )
    # A number of actions that comes from traced parameters is not known yet.
    if any(isinstance(count, jax.core.Tracer) for count in counts):
        return
    sizes = tuple(map(int, counts))
    heads = network.heads if isinstance(network, ActorCritic) else None
    expected_heads = sizes if is_tuple else sizes[0]
    is_matching = shape == ((len(sizes), max(sizes)) if is_tuple else sizes)
    if not is_matching or heads not in (None, expected_heads):
        actual = f"logits of shape {shape}" if heads is None else f"heads={heads}"
        raise ValueError(
            f"The actions of {type(env).__name__} need a network with heads={expected_heads},"
            f" but this one has {actual}."
        )


@allow_transfers
@functools.partial(jit_for_small_networks, static_argnames=("env", "n_updates", "n_steps"))
def train(
    key: jax.Array,
    state: A2CState,
    env: Any,
    env_params: Any,
    envs: EnvBatch,
    n_updates: int,
    n_steps: int = 5,
) -> tuple[A2CState, EnvBatch, TrainMetrics]:
    """Make `n_updates` updates, each on a rollout of `n_steps`, in one compiled loop.

    Returns the new `state` and `envs`, and metrics of shape `[n_updates]`.
    """

    def run_update(carry: tuple[A2CState, Any], key: jax.Array) -> tuple[Any, TrainMetrics]:
        state, envs = carry
        new_envs, rollout = collect_rollout(key, state, env, env_params, envs, n_steps)
        episode_metrics = _summarize_episodes(state, envs.returns, rollout)
        state, metrics = update(state, rollout)
        return (state, new_envs), TrainMetrics._make((*metrics, *episode_metrics))

    has_returns = envs.returns is not None
    if not has_returns:
        envs = envs._replace(returns=jnp.zeros(len(jax.tree.leaves(envs.obs)[0]), jnp.float32))
    state = cast_to_varying(state, get_varying_axes(state))
    envs = cast_to_varying(envs, get_varying_axes((key, state, env_params, envs)))
    (state, envs), metrics = jax.lax.scan(
        run_update, (state, envs), jax.random.split(key, n_updates)
    )
    return state, envs if has_returns else envs._replace(returns=None), metrics
