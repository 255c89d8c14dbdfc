"""A set of dimensions with conditions, as a map from the unit cube."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error
from jaxhpo_envs.spaces.dimensions import Categorical, Dimension, Int, as_dimension, get_value_key

Params = dict[str, Any]

# The axis that picks one dict from a list of them. It is not a hyperparameter.
_BRANCH = "<branch>"
# In a model's space, a name with this prefix is an argument of the `TableEncoder` before the model.
ENCODER_PREFIX = "encode__"


@dataclass(frozen=True)
class Axis:
    """One coordinate of the cube. Axes can share a name if their conditions exclude each other."""

    name: str
    dimension: Dimension

    def is_active(self, values: Params) -> bool:
        """Return whether `values` satisfy all of the dimension's `when` conditions."""
        parents = self.dimension.when
        return all(parent in values and self.allows(parent, values[parent]) for parent in parents)

    def allows(self, parent: str, value: Any) -> bool:
        """Return whether `value` satisfies the condition on the hyperparameter `parent`."""
        return value in _as_list(self.dimension.when[parent])


@dataclass(frozen=True, eq=False)
class Space:
    """Named dimensions. A point is a float32 array `[n_dims]` in the unit cube.

    Attributes:
        axes: The searched dimensions; a condition names only earlier ones.
        auto_sizes: Ranges of trees or rounds that are not searched. Each fit grows within them
            until its validation loss stalls or its time limit is reached.
    """

    axes: tuple[Axis, ...]
    auto_sizes: tuple[tuple[str, Int], ...] = ()

    def __post_init__(self) -> None:
        previous_dimensions: dict[str, Dimension] = {}
        for axis in self.axes:
            for parent, allowed in axis.dimension.when.items():
                if parent not in previous_dimensions:
                    raise JaxhpoError(
                        f"{axis.name!r} depends on {parent!r}, which must be defined before it."
                    )
                if previous_dimensions[parent].levels is None:
                    raise JaxhpoError(f"{axis.name!r} depends on {parent!r}, which has no steps.")
                for value in _as_list(allowed):
                    previous_dimensions[parent].encode(value)
            previous_dimensions[axis.name] = axis.dimension

    @property
    def n_dims(self) -> int:
        return len(self.axes)

    @property
    def ranges(self) -> list[tuple[str, Dimension]]:
        """Each range with its hyperparameter, searched or not."""
        searched = [(axis.name, axis.dimension) for axis in self.axes if axis.name != _BRANCH]
        return [*searched, *self.auto_sizes]

    @cached_property
    def names(self) -> list[str]:
        """The hyperparameters that this space sets."""
        return list(dict(self.ranges))

    @property
    def is_finite(self) -> bool:
        return all(axis.dimension.levels for axis in self.axes)

    def decode(self, point: np.ndarray) -> Params:
        """Return the values at `point` of the hyperparameters whose conditions hold there."""
        values: Params = {}
        for axis, unit in zip(self.axes, point.tolist(), strict=True):
            if axis.is_active(values):
                values[axis.name] = axis.dimension.decode(min(max(unit, 0.0), 1.0))
        values.pop(_BRANCH, None)
        return values

    def trace(self, point: Any, xp: Any) -> Params:
        """Decode `point` with the array module `xp`, ignoring conditions as shapes are fixed."""
        if any(axis.name == _BRANCH for axis in self.axes):
            raise JaxhpoError("A list of spaces cannot be traced by JAX: give one dict.")
        point = xp.clip(point, 0.0, 1.0)
        return {
            axis.name: axis.dimension.trace(point[index], xp)
            for index, axis in enumerate(self.axes)
        }

    def encode(self, params: Mapping[str, Any]) -> np.ndarray:
        """Return the point nearest to `params`, which must set exactly the active axes."""
        for name in params.keys() - set(self.names):
            raise create_unknown_name_error("hyperparameter", name, self.names)
        first_axis = self.axes[0]
        errors = []
        for branch in (
            range(first_axis.dimension.levels or 1) if first_axis.name == _BRANCH else [None]
        ):
            try:
                return self._encode_branch(
                    dict(params) if branch is None else {**params, _BRANCH: branch}
                )
            except JaxhpoError as error:
                errors.append(error)
        raise errors[0]

    def _encode_branch(self, params: Params) -> np.ndarray:
        point = np.full(self.n_dims, 0.5, np.float32)
        values: Params = {}
        for index, axis in enumerate(self.axes):
            if axis.is_active(values):
                if axis.name not in params:
                    raise JaxhpoError(f"{axis.name!r} is missing from {params}.")
                values[axis.name] = params[axis.name]
                point[index] = axis.dimension.encode(params[axis.name])
        for name in params.keys() - values.keys():
            raise JaxhpoError(f"{name!r} does not apply to {params}.")
        return point

    def start(self) -> np.ndarray | None:
        """Return the point of the start values, with 0.5 for other axes; None without any."""
        dimensions = [axis.dimension for axis in self.axes]
        if not any(dimension.has_start for dimension in dimensions):
            return None
        units = [
            dimension.encode(dimension.start) if dimension.has_start else 0.5
            for dimension in dimensions
        ]
        return np.array(units, np.float32)

    def grid(self, slowest: str | None = None, fastest: str | None = None) -> Iterator[np.ndarray]:
        """Yield every grid point lazily.

        Args:
            slowest: A hyperparameter to vary last, from its highest value down.
            fastest: A hyperparameter to vary first.
        """
        parents = {parent for axis in self.axes for parent in axis.dimension.when}

        def get_priority(index: int) -> int:
            axis = self.axes[index]
            if axis.name in parents:
                return 1
            if axis.name == slowest and not axis.dimension.when:
                return 0
            return 2 if axis.name == fastest else 1

        order = sorted(range(self.n_dims), key=get_priority)
        point = np.full(self.n_dims, 0.5, np.float32)

        def generate_points(depth: int, values: Params) -> Iterator[np.ndarray]:
            if depth == self.n_dims:
                yield point.copy()
                return
            axis = self.axes[order[depth]]
            if not axis.is_active(values):
                yield from generate_points(depth + 1, values)
                return
            units: Iterable[float] = axis.dimension.grid()
            if axis.name == slowest:
                units = sorted(units, key=lambda unit: -_to_sort_key(axis.dimension.decode(unit)))
            for unit in units:
                point[order[depth]] = unit
                parent_values = (
                    {axis.name: axis.dimension.decode(unit)} if axis.name in parents else {}
                )
                yield from generate_points(depth + 1, values | parent_values)

        return generate_points(0, {})

    def add_prefix(self, prefix: str) -> Space:
        """Return this space with the model's `prefix` before each name but the encoder's."""
        return self.rename_params(lambda name: add_model_prefix(name, prefix))

    def rename_params(self, rename: Callable[[str], str]) -> Space:
        """Return this space with `rename(name)` in place of each name."""

        def get_new_name(name: str) -> str:
            return name if name == _BRANCH else rename(name)

        def rename_axis(axis: Axis) -> Axis:
            when = {
                get_new_name(parent): allowed for parent, allowed in axis.dimension.when.items()
            }
            return Axis(get_new_name(axis.name), replace(axis.dimension, when=when))

        auto_sizes = tuple((rename(name), size_range) for name, size_range in self.auto_sizes)
        return Space(tuple(map(rename_axis, self.axes)), auto_sizes)

    def remove_encoder_params(self) -> Space:
        """Return the space that remains for a model with no encoder before it."""
        names = [name for name in self.names if name.startswith(ENCODER_PREFIX)]
        return self.fix_params(dict.fromkeys(names)) if names else self

    def fix_params(self, fixed: Mapping[str, Any]) -> Space:
        """Return the space that remains when the hyperparameters in `fixed` have those values."""
        axes: list[Axis] = []
        for axis in self.axes:
            when = axis.dimension.when
            is_reachable = all(
                axis.allows(parent, fixed[parent])
                if parent in fixed
                else any(retained_axis.name == parent for retained_axis in axes)
                for parent in when
            )
            if is_reachable and axis.name not in fixed:
                remaining_conditions = {
                    parent: allowed for parent, allowed in when.items() if parent not in fixed
                }
                axes.append(Axis(axis.name, replace(axis.dimension, when=remaining_conditions)))
        auto_sizes = tuple(
            size_range for size_range in self.auto_sizes if size_range[0] not in fixed
        )
        return Space(tuple(axes) or _create_branch_axes(1), auto_sizes)


def as_space(spec: Any) -> Space:
    """Convert `spec` to a `Space`.

    `spec` is a `Space`, a dict of dimensions, lists or scipy distributions, or a list of such
    dicts.
    """
    if isinstance(spec, Space):
        return spec
    if isinstance(spec, Mapping):
        searched, sizes = _split_auto_sizes(spec)
        return Space(searched or _create_branch_axes(1), sizes)
    if not isinstance(spec, Sequence) or not spec or not all(isinstance(b, Mapping) for b in spec):
        raise JaxhpoError(f"A space is a dict of ranges or a list of such dicts, got {spec!r}.")
    branches, all_sizes = zip(*map(_split_auto_sizes, spec), strict=True)
    if any(sizes != all_sizes[0] for sizes in all_sizes):
        raise JaxhpoError("A range with auto_size must be the same in every dict of the list.")
    axes = [
        Axis(
            axis.name,
            replace(axis.dimension, when={**axis.dimension.when, _BRANCH: [branch_index]}),
        )
        for branch_index, branch in enumerate(branches)
        for axis in branch
    ]
    return Space((*_create_branch_axes(len(spec)), *axes), all_sizes[0])


def add_model_prefix(name: str, prefix: str) -> str:
    """Return the name in a pipeline of `name` from the space of the step with `prefix`."""
    return name if name.startswith(ENCODER_PREFIX) else prefix + name


def remove_param_prefix(params: Params, prefix: str) -> Params:
    """Return `params` with `prefix` removed from each name."""
    return {name.removeprefix(prefix): value for name, value in params.items()}


def get_params_key(params: Mapping[str, Any]) -> Hashable:
    """Return a hashable key that is equal for equal `params`, even with unhashable values."""
    return frozenset((name, get_value_key(value)) for name, value in params.items())


def _split_auto_sizes(
    spec: Mapping[str, Any],
) -> tuple[tuple[Axis, ...], tuple[tuple[str, Int], ...]]:
    """Return the searched axes of `spec`, and its ranges with `auto_size`."""
    axes, sizes = [], []
    for name, entry in spec.items():
        try:
            dimension = as_dimension(entry)
        except JaxhpoError as error:
            raise JaxhpoError(f"{name}: {error}") from None
        if isinstance(dimension, Int) and dimension.auto_size:
            sizes.append((name, dimension))
        else:
            axes.append(Axis(name, dimension))
    return tuple(axes), tuple(sizes)


def _create_branch_axes(count: int) -> tuple[Axis]:
    return (Axis(_BRANCH, Categorical(range(count))),)


def _as_list(allowed: Any) -> Sequence[Any]:
    return allowed if isinstance(allowed, list | tuple) else [allowed]


def _to_sort_key(value: Any) -> float:
    return float(value) if isinstance(value, int | float | np.number) else -math.inf
