"""Finds the point of a space that is nearest to a stored configuration of another space."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxhpo.storage.identity import to_json_value
from jaxhpo_envs.evaluation.problem import MODEL
from jaxhpo_envs.spaces import Categorical, Dimension, Float, Int, Params, Space
from jaxhpo_envs.spaces.dimensions import Distribution

# Points are float32, so a decoded number differs from the encoded one by about this fraction.
_RELATIVE_TOLERANCE = 1e-4


class StoredConfiguration(NamedTuple):
    """A configuration as a study stores it.

    Attributes:
        model: The name of its model, or None if the study did not record one.
        params: Its values as JSON scalars, without the model's name as a prefix.
    """

    model: str | None
    params: Params


class Match(NamedTuple):
    """A `point` for a configuration.

    Attributes:
        matched_count: The hyperparameters at `point` that took their value from the configuration.
        equal_count: Those of them whose value is unchanged, and not only the nearest in the space.
    """

    equal_count: int
    matched_count: int
    point: np.ndarray


class ParamMatcher:
    """Matches stored configurations to `space`.

    Args:
        model_name: The name of the only model, or None if `space` is from `join_spaces`.
    """

    def __init__(self, space: Space, model_name: str | None) -> None:
        self._space, self._is_joined = space, model_name is None
        self.model_names: Sequence[str] = (
            [model_name] if model_name is not None else _list_model_names(space)
        )
        # An axis without a hyperparameter selects one dict from a list of them.
        selectors = [axis for axis in space.axes if axis.name not in space.names]
        self._branch_count = max((axis.dimension.levels or 1 for axis in selectors), default=1)

    def find_match(self, configuration: StoredConfiguration) -> Match | None:
        """Return the nearest point, or None if the model or all the names are not in the space.

        A hyperparameter that `configuration` lacks gets its start value, or else its midpoint.
        """
        matches = [match for match in self._generate_matches(configuration) if match.matched_count]
        return max(matches, key=lambda match: match[:2], default=None)

    def is_same_point(self, configuration: StoredConfiguration, point: Sequence[float]) -> bool:
        """Return whether the stored `point` decodes to `configuration` in this space too."""
        if len(point) != self._space.n_dims:
            return False
        decoded = self._space.decode(np.array(point, np.float32))
        model = decoded.pop(MODEL) if self._is_joined else self.model_names[0]
        values = self._rename_params(configuration.params, model)
        return configuration.model in (None, model) and all(
            name in values and _is_close(value, values[name]) for name, value in decoded.items()
        )

    def _generate_matches(self, configuration: StoredConfiguration) -> Iterator[Match]:
        for model in self.model_names:
            if configuration.model in (None, model):
                values = self._rename_params(configuration.params, model)
                for branch in range(self._branch_count):
                    yield self._encode_values(values, model, branch)

    def _rename_params(self, params: Params, model: str) -> Params:
        """Return `params` under the space's names: the same, or the only one with that suffix."""
        prefix = f"{model}__" if self._is_joined else ""
        names = [name for name in self._space.names if name.startswith(prefix)]
        new_names, stored_names = _index_by_suffix(names), _index_by_suffix(list(params))
        return {
            new_names[suffix]: params[stored_names[suffix]]
            for suffix in new_names.keys() & stored_names.keys()
        } | {prefix + name: value for name, value in params.items() if prefix + name in names}

    def _encode_values(self, values: Params, model: str, branch: int) -> Match:
        point = np.full(self._space.n_dims, 0.5, np.float32)
        decoded: Params = {}
        equal_count = matched_count = 0
        for index, axis in enumerate(self._space.axes):
            if not axis.is_active(decoded):
                continue
            name, dimension = axis.name, axis.dimension
            unit = _encode_nearest(dimension, values[name]) if name in values else None
            if unit is not None:
                matched_count += 1
                equal_count += _is_close(dimension.decode(unit), values[name])
            elif self._is_joined and name == MODEL:
                unit = dimension.encode(model)
            elif name not in self._space.names:
                unit = _encode_nearest(dimension, branch)
            elif dimension.has_start:
                unit = dimension.encode(dimension.start)
            point[index] = 0.5 if unit is None else unit
            decoded[name] = dimension.decode(float(point[index]))
        return Match(equal_count, matched_count, point)


def _list_model_names(space: Space) -> Sequence[str]:
    dimension = space.axes[0].dimension
    assert isinstance(dimension, Categorical)
    return dimension.choices


def _index_by_suffix(names: Sequence[str]) -> Mapping[str, str]:
    """Map the part of a name after its last "__" to that name, if no other has the same part."""
    suffixes = [name.rpartition("__")[2] for name in names]
    pairs = zip(suffixes, names, strict=True)
    return {suffix: name for suffix, name in pairs if suffixes.count(suffix) == 1}


def _encode_nearest(dimension: Dimension, value: Any) -> float | None:
    """Return the position in `dimension` nearest to the stored `value`, or None if it has none."""
    if isinstance(dimension, Categorical):
        choices = list(map(to_json_value, dimension.choices))
        # The type decides between equal choices, such as 1 and 1.0.
        distances = [
            (
                abs(choice - value) if _is_number(value) else 0,
                type(choice) is not type(value),
                index,
            )
            for index, choice in enumerate(choices)
            if repr(choice) == repr(value) or (_is_number(choice) and _is_number(value))
        ]
        return (min(distances)[2] + 0.5) / len(choices) if distances else None
    if _is_number(value) and isinstance(dimension, Float | Int):
        return dimension.encode(min(max(value, dimension.low), dimension.high))
    if _is_number(value) and isinstance(dimension, Distribution):
        # An object with only `rvs` has no inverse.
        with contextlib.suppress(AttributeError):
            return dimension.encode(value)
    return None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_close(value: Any, stored: Any) -> bool:
    value = to_json_value(value)
    if _is_number(value) and _is_number(stored):
        return math.isclose(value, stored, rel_tol=_RELATIVE_TOLERANCE)
    return repr(value) == repr(stored)
