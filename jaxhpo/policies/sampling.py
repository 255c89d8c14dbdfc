"""The sampler's `init` and `step`, which every front end runs. They take relative rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhpo.policies import padding
from jaxhpo.policies.paper import PaperSampler, PaperState
from jaxhpo.policies.pretrained.gaussian_process import GaussianProcess
from jaxhpo.policies.pretrained.sampler import PretrainedInputs, PretrainedSampler, PretrainedState
from jaxhpo.policies.protocol import Array, Feedback, Sampler
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.policies.uniform import UniformSampler
from jaxhpo_envs.jax_support.settings import override_jax_config
from jaxhpo_envs.moves import Moves
from jaxhpo_envs.spaces import Space


class SamplerState(NamedTuple):
    """The state between two steps.

    Attributes:
        key_data: The raw data of a random key, which a stored program can take and return.
        policy: The state of the particular sampler; None for random search.
    """

    key_data: jax.Array
    sampler_state: PretrainedState | PaperState | None


def create_sampler(
    spec: PolicySpec, space: Space, n_envs: int, is_padded: bool = True
) -> tuple[Sampler, PretrainedInputs | None, tuple[int, int]]:
    """Return the sampler for `spec`, the `inputs` of its `init`, and the shape of its points.

    With `is_padded` that shape can exceed `(n_envs, space.n_dims)`: see `padding.pad_feedback`.
    """
    shape = n_envs, space.n_dims
    if spec.weights is None:
        # A grid is entirely initial design, so its sampler's points are never used.
        sampler = (
            PaperSampler(Moves.from_space(space)) if spec.name == "paper" else UniformSampler()
        )
        return sampler, None, shape
    process = GaussianProcess.from_space(space, spec.prior, spec.is_fit).drop_zero_terms()
    if is_padded:
        shape = padding.get_padded_shape(*shape)
        process = padding.pad_process(process, shape[1])
    inputs = PretrainedInputs(process, spec.weights.network, np.array(n_envs, np.int32))
    return PretrainedSampler(), inputs, shape


def init(
    sampler: Sampler, n_envs: int, key_data: Array, inputs: PretrainedInputs | None
) -> SamplerState:
    """Return the state before any result. `key_data` is the raw data of any kind of key."""
    with override_jax_config():
        key_data, key = _split_key(key_data[-2:])
        return SamplerState(key_data, sampler.init(key, n_envs, inputs))


def step(
    sampler: Sampler, state: SamplerState, feedback: Feedback
) -> tuple[SamplerState, jax.Array, jax.Array]:
    """Learn from `feedback`, and return the new state, points `[N, D]` and the expected gain."""
    with override_jax_config():
        key_data, key = _split_key(state.key_data)
        sampler_state, points = sampler.ask(
            key, sampler.tell(state.sampler_state, feedback), feedback
        )
        expected_gain = jnp.float32(sampler.get_expected_gain(sampler_state))
    return SamplerState(key_data, sampler_state), points.astype(jnp.float32), expected_gain


def draw_initial_points(shape: tuple[int, int], key_data: Array) -> jax.Array:
    """Return uniform points of this `shape`, independent of those that `init` leads to."""
    with override_jax_config():
        # Indices 0 and 1 give the keys of `_split_key`.
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data[-2:]), 2)
        return jax.random.uniform(key, shape, jnp.float32)


def _split_key(key_data: Array) -> tuple[jax.Array, jax.Array]:
    """Return the raw data of the next key, and a key to use now."""
    next_key, key = jax.random.split(jax.random.wrap_key_data(key_data))
    return jax.random.key_data(next_key), key
