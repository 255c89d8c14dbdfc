"""Advantage actor-critic (Mnih et al., 2016) for discrete actions."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from jaxhpo.agent.advantages import generalized_advantages
from jaxhpo.agent.compiling import allow_transfers, jit_for_small_networks
from jaxhpo.agent.packing import Layout
from jaxhpo.agent.sharding import cast_to_varying, get_varying_axes, sort_axes

if TYPE_CHECKING:
    from flax import nnx

    from jaxhpo.agent.nnx_network import NnxNetwork

_MAX_UNROLLED_CHOICES = 8
_ROWS_IN_CACHE = 640


class A2CConfig(NamedTuple):
    """The hyperparameters of the update. They are traced, so they can be mapped over or tuned."""

    learning_rate: ArrayLike = 3e-3
    gamma: ArrayLike = 0.99
    gae_lambda: ArrayLike = 0.95
    entropy_coef: ArrayLike = 0.01
    value_coef: ArrayLike = 0.5
    max_grad_norm: ArrayLike = 0.5


class A2CState(struct.PyTreeNode):
    """All that the agent carries from one update to the next.

    Attributes:
        weights: The network's weights as one vector; `variables` has them by layer.
        rates: The fields of an `A2CConfig` as one vector.
    """

    weights: jax.Array
    opt_state: optax.OptState
    rates: jax.Array
    network: nn.Module | NnxNetwork = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)

    @property
    def variables(self) -> Any:
        return self.layout.unpack(self.weights)

    def to_module(self) -> Any:
        """Return the network with these weights: a new NNX module, or a bound Linen module."""
        return self.network.bind(self.variables)


class Rollout(NamedTuple):
    """`T` steps of `N` environments. Every array begins `[T, N]`; observations may be pytrees.

    Attributes:
        next_obs: The observation after each step and before any reset.
        valid: False where an environment made no step; None if all did.
    """

    obs: Any
    action: jax.Array
    reward: jax.Array
    next_obs: Any
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array | None = None


class A2CMetrics(NamedTuple):
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    mean_reward: jax.Array


@allow_transfers
def init(
    key: jax.Array, network: nn.Module | nnx.Module, obs: Any, config: A2CConfig | None = None
) -> A2CState:
    """Return the state of a new agent.

    Args:
        key: The random key of the initial weights. An NNX module starts from its own.
        network: An `ActorCritic`, or any Flax Linen or NNX module with its `logits` and `value`
            methods. It is not changed.
        obs: A batch of observations, `[N, ...]`; only its shape matters.
        config: The hyperparameters; by default `A2CConfig()`.
    """
    if isinstance(network, nn.Module):
        return _init_linen(key, network, obs, config)
    # NNX is slow to import, and a search does not need it.
    from jaxhpo.agent.nnx_network import NnxNetwork

    return _create_state(*NnxNetwork.split_module(network), config)


@functools.partial(jax.jit, static_argnames="network")
def _init_linen(key: jax.Array, network: nn.Module, obs: Any, config: A2CConfig | None) -> A2CState:
    variables = network.init(key, obs, method=lambda net, x: (net.logits(x), net.value(x)))
    return _create_state(network, variables, config)


def _create_state(
    network: nn.Module | NnxNetwork, variables: Any, config: A2CConfig | None
) -> A2CState:
    config = config or A2CConfig()
    layout = Layout.from_tree(variables)
    weights = layout.pack(variables)
    rates = jnp.array(config, jnp.float32)
    return A2CState(weights, _create_optimizer(config).init(weights), rates, network, layout)


@jax.jit
def act(key: jax.Array, state: A2CState, obs: Any) -> jax.Array:
    """Sample an action for each observation: `[N]`, or `[N, H]` with several heads."""
    logits: Any = state.network.apply(state.variables, obs, method="logits")
    return sample_actions(logits, jax.random.uniform(key, logits.shape[:-1], logits.dtype))


def sample_actions(logits: jax.Array, uniform: jax.Array) -> jax.Array:
    """Sample from `logits` by inverse transform, with one `uniform` number for all choices."""
    weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    if weights.shape[-1] <= _MAX_UNROLLED_CHOICES:
        # Written out, it fuses into one loop, and `cumsum` does not.
        *edges, total = itertools.accumulate(jnp.unstack(weights, axis=-1))
        is_past_edge = (jnp.int32(edge <= uniform * total) for edge in edges)
        return sum(is_past_edge, jnp.zeros(uniform.shape, jnp.int32))
    totals = jnp.cumsum(weights, axis=-1)
    return (totals[..., :-1] <= uniform[..., None] * totals[..., -1:]).sum(-1, dtype=jnp.int32)


@jit_for_small_networks
def update(state: A2CState, rollout: Rollout) -> tuple[A2CState, A2CMetrics]:
    """Take one gradient step on a `rollout` of the current policy.

    Under `shard_map`, devices that share one `state` average the gradients of their rollouts.
    """
    state_axes, all_axes = get_varying_axes(state), get_varying_axes((state, rollout))
    shared_axes = sort_axes(all_axes - state_axes)
    state = cast_to_varying(state, state_axes)
    n_valid = jnp.float32(rollout.reward.size if rollout.valid is None else rollout.valid.sum())
    local_state, rollout, n_valid = cast_to_varying((state, rollout, n_valid), all_axes)
    n_valid = jnp.maximum(jax.lax.psum(n_valid, shared_axes), 1.0)
    gradient = functools.partial(_compute_gradient, local_state, n_valid)
    gradients, metrics = jax.lax.psum(_sum_over_environments(gradient, rollout), shared_axes)
    # Adam raises a float to the power of its integer count of steps.
    with jax.numpy_dtype_promotion("standard"):
        steps, opt_state = _create_optimizer(A2CConfig(*state.rates)).update(
            gradients, state.opt_state
        )
    weights = optax.apply_updates(state.weights, steps)
    return state.replace(weights=weights, opt_state=opt_state), metrics


def _sum_over_environments(function: Callable[[Rollout], Any], rollout: Rollout) -> Any:
    """Sum `function` over `rollout`; on a CPU in chunks whose activations fit in the cache."""
    n_steps, n_envs = rollout.reward.shape
    max_chunk_size = max(1, _ROWS_IN_CACHE // n_steps)
    chunk_size = next(size for size in range(max_chunk_size, 0, -1) if n_envs % size == 0)
    if n_envs <= 2 * max_chunk_size or 4 * chunk_size < max_chunk_size:
        return function(rollout)

    def sum_over_chunks() -> Any:
        chunks = jax.tree.map(
            lambda leaf: leaf.reshape(n_steps, -1, chunk_size, *leaf.shape[2:]).swapaxes(0, 1),
            rollout,
        )
        return jax.tree.map(lambda leaf: leaf.sum(0), jax.lax.map(function, chunks))

    return jax.lax.platform_dependent(cpu=sum_over_chunks, default=lambda: function(rollout))


def _compute_gradient(
    state: A2CState, n_valid: jax.Array, rollout: Rollout
) -> tuple[Any, A2CMetrics]:
    """Return the contribution of `rollout` to the gradient and metrics of `n_valid` steps."""
    config = A2CConfig(*state.rates)
    shape = rollout.reward.shape
    valid = jnp.ones(shape, bool) if rollout.valid is None else rollout.valid
    obs, action = _merge_leading_axes((rollout.obs, rollout.action))

    def apply_network(variables: Any, method: str, obs: Any) -> Any:
        return state.network.apply(variables, obs, method=method)

    def compute_mean(per_step: jax.Array) -> jax.Array:
        return jnp.where(valid, per_step.reshape(shape), 0.0).sum() / n_valid

    def compute_next_values(values: jax.Array) -> jax.Array:
        def evaluate_next_obs() -> jax.Array:
            return apply_network(
                state.variables, "value", _merge_leading_axes(rollout.next_obs)
            ).reshape(shape)

        def shift_values() -> jax.Array:
            last = jax.tree.map(lambda leaf: leaf[-1], rollout.next_obs)
            return jnp.concatenate(
                [values[1:], apply_network(state.variables, "value", last)[None]]
            )

        # Within an episode each step begins where the last ended, and that value is known.
        if rollout.valid is not None:
            return evaluate_next_obs()
        return jax.lax.cond(rollout.truncated[:-1].any(), evaluate_next_obs, shift_values)

    def compute_loss(variables: Any) -> tuple[jax.Array, A2CMetrics]:
        values = apply_network(variables, "value", obs).reshape(shape)
        fixed_values = jax.lax.stop_gradient(values)
        discounts = config.gamma, config.gae_lambda
        ends = rollout.terminated, rollout.truncated, valid
        advantages = generalized_advantages(
            rollout.reward, fixed_values, compute_next_values(fixed_values), *ends, *discounts
        )
        # The batch goes last, as XLA's CPU code is vectorised only along the last axis.
        log_probs = jax.nn.log_softmax(
            jnp.moveaxis(apply_network(variables, "logits", obs), 0, -1), axis=-2
        )
        taken = jax.nn.one_hot(
            jnp.moveaxis(action, 0, -1), log_probs.shape[-2], dtype=log_probs.dtype, axis=-2
        )
        choice_axes = tuple(range(log_probs.ndim - 1))
        metrics = A2CMetrics(
            policy_loss=-compute_mean(advantages.ravel() * (taken * log_probs).sum(choice_axes)),
            value_loss=compute_mean(jnp.square(advantages + fixed_values - values)),
            entropy=-compute_mean((jnp.exp(log_probs) * log_probs).sum(choice_axes)),
            mean_reward=compute_mean(rollout.reward),
        )
        regularizers = (
            config.value_coef * metrics.value_loss - config.entropy_coef * metrics.entropy
        )
        return metrics.policy_loss + regularizers, metrics

    gradients, metrics = jax.grad(compute_loss, has_aux=True)(state.variables)
    return state.layout.pack(gradients), metrics


def _merge_leading_axes(tree: Any) -> Any:
    """Reshape each leaf of `tree` from `[T, N, ...]` to `[T * N, ...]`."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def _create_optimizer(config: A2CConfig) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(config.max_grad_norm), optax.adam(config.learning_rate)
    )
