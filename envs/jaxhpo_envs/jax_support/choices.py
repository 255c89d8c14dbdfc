"""Choices that are not numbers, such as functions, in a traced program.

JAX carries each as its index in the list of choices, and a function has a branch for each.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxhpo_envs.spaces import Categorical, Params, Space
from jaxhpo_envs.spaces.dimensions import get_value_key

Choices = Mapping[str, Sequence[Any]]


def get_object_choices(space: Space) -> Choices:
    return {
        axis.name: axis.dimension.choices
        for axis in space.axes
        if isinstance(axis.dimension, Categorical) and not axis.dimension.is_numeric
    }


def call_with_choices(fn: Callable[[Params], Any], choices: Choices, params: Params) -> Any:
    """Call `fn` with the chosen objects, where `params` has their indices."""
    combinations = itertools.product(*choices.values())
    branches = [
        lambda chosen=chosen: fn(params | dict(zip(choices, chosen, strict=True)))
        for chosen in combinations
    ]
    if len(branches) == 1:
        return branches[0]()
    branch_index = 0
    for name, options in choices.items():
        branch_index = branch_index * len(options) + params[name]
    return jax.lax.switch(branch_index, branches)


@dataclass(frozen=True)
class _Layout:
    """Compares the choices by their identity, as they need not be hashable."""

    names: tuple[str, ...]
    identities: Hashable
    choices: Choices = field(compare=False)


@jax.tree_util.register_pytree_node_class
class ChosenParams(Mapping[str, Any]):
    """Values by name, in a pytree whose leaves for the `choices` are indices.

    Reading one gives the object, or a NumPy array of them. While it is traced it gives the index.
    """

    def __init__(self, arrays: Params, choices: Choices) -> None:
        self._arrays, self._choices = arrays, choices

    def __getitem__(self, name: str) -> Any:
        array = self._arrays[name]
        is_array = isinstance(array, jax.Array | np.ndarray | np.integer)
        if name not in self._choices or not is_array or isinstance(array, jax.core.Tracer):
            return array
        return np.fromiter(self._choices[name], object)[jax.device_get(array)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(dict(self))

    def tree_flatten(self) -> tuple[list[Any], _Layout]:
        identities = get_value_key(list(self._choices.items()))
        return list(self._arrays.values()), _Layout(tuple(self), identities, self._choices)

    @classmethod
    def tree_unflatten(cls, layout: _Layout, leaves: Sequence[Any]) -> ChosenParams:
        return cls(dict(zip(layout.names, leaves, strict=True)), layout.choices)
