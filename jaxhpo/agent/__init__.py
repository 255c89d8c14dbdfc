"""An advantage actor-critic as three pure, jitted functions: `init`, `act` and `update`.

This package imports only JAX, Flax and Optax.
"""

from jaxhpo.agent.a2c import A2CConfig, A2CMetrics, A2CState, Rollout, act, init, update
from jaxhpo.agent.advantages import generalized_advantages
from jaxhpo.agent.networks import ActorCritic
from jaxhpo.agent.training import EnvBatch, TrainMetrics, collect_rollout, reset_envs, train

__all__ = [
    "A2CConfig",
    "A2CMetrics",
    "A2CState",
    "ActorCritic",
    "EnvBatch",
    "Rollout",
    "TrainMetrics",
    "act",
    "collect_rollout",
    "generalized_advantages",
    "init",
    "reset_envs",
    "train",
    "update",
]
