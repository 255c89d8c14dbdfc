"""Network weights as one vector, so that an optimiser step is one fused loop and not dozens."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Layout:
    """Like `ravel_pytree`'s inverse, but equal for equal shapes, so `jit` does not trace again."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def from_tree(cls, tree: Any) -> Layout:
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    def pack(self, tree: Any) -> jax.Array:
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])

    def unpack(self, vector: jax.Array) -> Any:
        parts = jax.lax.split(vector, [math.prod(shape) for shape in self.shapes])
        leaves = [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)
