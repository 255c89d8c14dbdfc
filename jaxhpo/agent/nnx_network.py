"""A Flax NNX module as a static, hashable network with the `apply` and `bind` of Linen."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx


@dataclass(frozen=True)
class NnxNetwork:
    """The structure of a module. Its variables are one `nnx.State`."""

    graph: nnx.GraphDef

    @classmethod
    def split_module(cls, module: object) -> tuple[NnxNetwork, nnx.State]:
        """Return the network of `module`, and its variables."""
        if not isinstance(module, nnx.Module):
            raise TypeError(f"network must be a Flax Linen or NNX module, got {module!r}.")
        graph, variables = nnx.split(module)
        for path, leaf in jax.tree.leaves_with_path(variables):
            if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.floating):
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                raise ValueError(
                    f"The network's variable {name} has dtype {dtype}, expected floating point."
                    " The agent carries no random keys or counters, so it cannot run dropout."
                )
        return cls(graph), variables

    def bind(self, variables: nnx.State) -> nnx.Module:
        """Return a new module with `variables`. Only those that are `nnx.Param` get gradients."""
        params, constants = nnx.split_state(variables, nnx.Param, ...)
        return nnx.merge(self.graph, params, jax.lax.stop_gradient(constants), copy=True)

    def apply(self, variables: nnx.State, obs: Any, method: str) -> jax.Array:
        return getattr(self.bind(variables), method)(obs)
