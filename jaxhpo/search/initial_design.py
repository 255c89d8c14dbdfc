"""The first points of any search. They depend on no result, and need no JAX."""

from collections.abc import Iterator

import numpy as np

from jaxhpo.policies.spec import PolicySpec
from jaxhpo_envs.spaces import Space


def generate_initial_points(
    spec: PolicySpec, space: Space, count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the whole grid, or `count` points: the start values and random ones."""
    if spec.name == "grid":
        return space.grid()
    draws = rng.random((count, space.n_dims), np.float32)
    if spec.name != "random" and (start := space.start()) is not None:
        draws[0] = start
    return iter(draws)
