"""Random search."""

from dataclasses import dataclass

import jax

from jaxhpo.policies.protocol import Feedback


@dataclass(frozen=True)
class UniformSampler:
    def init(self, key: jax.Array, n_envs: int, inputs: None) -> None:
        return None

    def tell(self, state: None, feedback: Feedback) -> None:
        return None

    def ask(self, key: jax.Array, state: None, feedback: Feedback) -> tuple[None, jax.Array]:
        return None, jax.random.uniform(key, feedback.points.shape, feedback.points.dtype)

    def get_expected_gain(self, state: None) -> float:
        return float("inf")
