"""Trains the pruner's actor-critic in `CurveEnv`, with `jaxhpo.agent`'s A2C update."""

import math
from collections.abc import Sequence
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxhpo import agent
from jaxhpo.agent.networks import Perceptron
from jaxhpo.policies.pretrained.weights import Layers
from jaxhpo.pretraining.curve_variants import draw_variant
from jaxhpo.pretraining.rounds import run_rounds
from jaxhpo_envs.curve_env import CurveEnv, CurveParams
from jaxhpo_envs.curves.tasks import CurveTask, DecisionTable

# The learning rate and the entropy bonus fall from these values to 0.
_A2C_CONFIG = agent.A2CConfig(learning_rate=2e-3, gamma=1.0, gae_lambda=0.9, entropy_coef=8e-4)
_VARIANTS_PER_ROUND, _UPDATES_PER_ROUND, _STEPS_PER_UPDATE = 160, 1024, 8
_MAX_WORKERS, _MIN_SEARCH_FRACTION = 16, 0.25


class PrunerNetwork(nn.Module):
    """The actor gives the logit of pruning. The critic also sees the rest of the curve."""

    hidden: tuple[int, ...] = (48, 48)

    def setup(self) -> None:
        self.actor = Perceptron(self.hidden, 1, gain=0.0)
        self.critic = Perceptron((32, 32), 1, gain=0.0)

    def logits(self, obs: dict[str, jax.Array]) -> jax.Array:
        """Map a batch of `CurveEnv`'s observations to `[B, 2]`."""
        return jnp.pad(self.actor(obs["features"]), ((0, 0), (1, 0)))

    def value(self, obs: dict[str, jax.Array]) -> jax.Array:
        """Map a batch of `CurveEnv`'s observations to `[B]`."""
        return self.critic(jnp.hstack([obs["features"], obs["hindsight"]]))[:, 0]


def init_pruner(key: jax.Array, env: CurveEnv, layers: Layers | None) -> agent.A2CState:
    """Return an actor-critic with a new critic, and `layers` as its actor unless they are None."""
    obs = agent.reset_envs(key, env, env.default_params, 1).obs
    if layers is None:
        return agent.init(key, PrunerNetwork(), obs, _A2C_CONFIG)
    network = PrunerNetwork(tuple(len(bias) for _, bias in layers[:-1]))
    state = agent.init(key, network, obs, _A2C_CONFIG)
    actor = {
        f"Dense_{i}": {"kernel": kernel, "bias": bias} for i, (kernel, bias) in enumerate(layers)
    }
    variables = {"params": state.variables["params"] | {"actor": actor}}
    return state.replace(weights=state.layout.pack(variables))


def get_actor_layers(state: agent.A2CState) -> Layers:
    actor = jax.device_get(state.variables["params"]["actor"])
    return [(actor[f"Dense_{i}"]["kernel"], actor[f"Dense_{i}"]["bias"]) for i in range(len(actor))]


def train_pruner(
    tasks: Sequence[CurveTask],
    layers: Layers | None,
    n_rounds: int,
    n_envs: int,
    seed: int,
    checkpoint_path: Path,
    fingerprint: str,
) -> Layers:
    """Return the actor `layers` after `n_rounds`, each on new variants of `tasks`."""
    env, key = CurveEnv(tasks[:1]), jax.random.key(seed)

    def run_round(number: int, state: agent.A2CState) -> tuple[agent.A2CState, jax.Array]:
        params = _draw_params(tasks, np.random.default_rng([seed, number]))
        reset_key, train_key = jax.random.split(jax.random.fold_in(key, number))
        config = _A2C_CONFIG._replace(
            learning_rate=_A2C_CONFIG.learning_rate
            * math.cos(math.pi / 2 * (number - 1) / n_rounds) ** 2,
            entropy_coef=_A2C_CONFIG.entropy_coef * (1 - number / n_rounds),
        )
        state = state.replace(rates=jnp.array(config, jnp.float32))
        envs = agent.reset_envs(reset_key, env, params, n_envs)
        state, _, metrics = agent.train(
            train_key, state, env, params, envs, _UPDATES_PER_ROUND, _STEPS_PER_UPDATE
        )
        return state, metrics.mean_reward.mean()

    state = init_pruner(key, env, layers)
    return get_actor_layers(run_rounds(run_round, state, n_rounds, checkpoint_path, fingerprint))


def _draw_params(tasks: Sequence[CurveTask], rng: np.random.Generator) -> CurveParams:
    """Return variants of `tasks`, in arrays padded so that rounds share a compiled program."""
    params = CurveEnv([draw_variant(tasks, rng) for _ in range(_VARIANTS_PER_ROUND)]).default_params

    def pad_to_power_of_2(array: jax.Array) -> np.ndarray:
        padding = 2 ** len(array).bit_length() - len(array)
        return np.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))

    rows, first_rows, task_rows = params.table
    table = DecisionTable(pad_to_power_of_2(rows), pad_to_power_of_2(first_rows), task_rows)
    return params.replace(
        table=jax.device_put(table),
        rung_count=16 * math.ceil(params.rung_count / 16),
        max_workers=_MAX_WORKERS,
        min_search_fraction=_MIN_SEARCH_FRACTION,
    )
