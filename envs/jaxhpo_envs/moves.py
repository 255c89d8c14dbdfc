"""The paper's actions: each number goes down, stays or goes up; each choice takes any value."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxhpo_envs.spaces import Categorical, Dimension, Space

# A range with more levels than this, or with a log scale, is crossed in ten moves.
_MAX_SINGLE_STEPS = 128
_COARSE_STRIDE = 0.1


@dataclass(frozen=True)
class Moves:
    """One choice among `heads[d]` for each dimension `d`.

    Attributes:
        strides: The length of a move in the unit cube; 0 for a categorical dimension.
    """

    heads: tuple[int, ...]
    strides: tuple[float, ...]

    @classmethod
    def from_space(cls, space: Space) -> Moves:
        heads, strides = zip(
            *(_get_head_and_stride(axis.dimension) for axis in space.axes), strict=True
        )
        return cls(heads, strides)

    def apply(self, point: jax.Array, action: jax.Array) -> jax.Array:
        """Move `point` `[..., D]` by the integers in `action` `[..., D]`; 1 stays."""
        heads, strides = np.array([self.heads, self.strides], np.float32)
        action = action.astype(jnp.float32)
        moved = point + (action - 1) * strides
        moved = jnp.where((moved < 0) | (moved > 1), point, moved)
        return jnp.where(strides > 0, moved, (action + 0.5) / heads)


def _get_head_and_stride(dimension: Dimension) -> tuple[int, float]:
    if isinstance(dimension, Categorical):
        return dimension.levels, 0.0
    levels = dimension.levels
    if levels is None or levels > _MAX_SINGLE_STEPS or getattr(dimension, "log", False):
        return 3, _COARSE_STRIDE
    return 3, 1 / levels
