"""A space's shape as arrays, so that one compiled policy serves all spaces of a dimension."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhpo_envs.spaces import Categorical, Space

_MAX_PARENT_LEVELS = 31
# A float32 coordinate resolves no more levels than this.
_MAX_LEVELS = 2**24


class Geometry(NamedTuple):
    """Every array is `[D]`.

    Attributes:
        levels: The number of evenly spaced values; 0 for any other range.
        parent, allowed: A dimension is active where bit `level of parent` is set in `allowed`.
    """

    levels: np.ndarray | Array
    is_categorical: np.ndarray | Array
    parent: np.ndarray | Array
    allowed: np.ndarray | Array

    @classmethod
    def from_space(cls, space: Space) -> Geometry:
        dimensions = [axis.dimension for axis in space.axes]
        levels = [
            0 if getattr(dimension, "log", False) else dimension.levels or 0
            for dimension in dimensions
        ]
        levels = [level_count if level_count <= _MAX_LEVELS else 0 for level_count in levels]
        parent, allowed = np.zeros(space.n_dims, np.int32), np.full(space.n_dims, -1, np.int32)
        for index, axis in enumerate(space.axes):
            # One condition is modelled. Ignoring more only costs the policy some efficiency.
            for parent_index, other in enumerate(space.axes[:index]):
                if (
                    other.name in axis.dimension.when
                    and 0 < levels[parent_index] <= _MAX_PARENT_LEVELS
                ):
                    values = map(other.dimension.decode, other.dimension.grid())
                    bits = [axis.allows(other.name, value) << n for n, value in enumerate(values)]
                    parent[index], allowed[index] = parent_index, sum(bits)
        is_categorical = np.array([isinstance(dimension, Categorical) for dimension in dimensions])
        return cls(np.array(levels, np.float32), is_categorical, parent, allowed)

    def pad(self, n_dims: int) -> Geometry:
        """Append unconditional dimensions of one level, which have no effect, up to `n_dims`."""
        fill_values = Geometry(levels=1, is_categorical=False, parent=0, allowed=-1)
        return Geometry._make(
            np.pad(array, (0, n_dims - len(array)), constant_values=fill_value)
            for array, fill_value in zip(self, fill_values, strict=True)
        )

    @property
    def n_searched(self) -> np.ndarray | Array:
        return (self.levels != 1).sum(dtype=np.float32).clip(min=1.0)

    @property
    def is_numeric(self) -> np.ndarray | Array:
        """The searched dimensions whose values have an order."""
        return (self.levels != 1) & ~self.is_categorical

    def get_active_mask(self, points: Array) -> Array:
        """Return `[B, D]`, where the conditions of a dimension and two ancestors all hold."""
        parent_level = jnp.minimum(
            self._get_level_indices(points)[:, self.parent], _MAX_PARENT_LEVELS
        )
        is_allowed = (self.allowed[None] >> parent_level.astype(jnp.int32)) & 1 == 1
        return is_allowed & (is_allowed & is_allowed[:, self.parent])[:, self.parent]

    def snap_points(self, points: Array) -> Array:
        """Map `points` `[B, D]` so that equal configurations have equal coordinates."""
        levels = self.levels[None]
        centers = (self._get_level_indices(points) + 0.5) / jnp.maximum(levels, 1)
        return jnp.where(self.get_active_mask(points), jnp.where(levels > 0, centers, points), 0.5)

    def compute_squared_differences(self, left: Array, right: Array) -> Array:
        """Map `[A, D]` and `[B, D]` to `[D, A, B]`. Different choices are all equidistant."""
        differences = jnp.square(left.T[:, :, None] - right.T[:, None, :])
        return jnp.where(
            self.is_categorical[:, None, None] & (differences > 1e-9), 0.25, differences
        )

    def compute_squared_distances(self, left: Array, right: Array) -> Array:
        """Map `[A, D]` and `[B, D]` to `[A, B]`."""
        # As a product, which XLA runs several times faster than a sum over the first axis.
        return jnp.tensordot(
            jnp.ones_like(self.levels), self.compute_squared_differences(left, right), 1
        )

    def _get_level_indices(self, points: Array) -> Array:
        levels = self.levels[None]
        return jnp.clip(jnp.floor(points * levels), 0, jnp.maximum(levels - 1, 0))
