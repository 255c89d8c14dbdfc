"""The space of a define-by-run objective, inferred from the ranges that its trials asked for."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.spaces import Dimension, Float, as_space

# A range that lasted fewer trials than this, twice, was not edited but depends on other values.
_MIN_TRIALS_PER_EDIT = 4
_MAX_PARENT_LEVELS = 31


class TrialSuggestions(NamedTuple):
    """The ranges and values of one trial. Unless it `is_complete`, some may be missing."""

    ranges: dict[str, Dimension]
    values: dict[str, Any]
    is_complete: bool


class InferredSpace:
    """Every parameter that any trial had, in its latest range.

    One that only some trials had is conditional, if the values of another tell which. One whose
    range varies from trial to trial is searched by its position within that range.
    """

    def __init__(self, trials: Sequence[TrialSuggestions]) -> None:
        trials_with: dict[str, list[TrialSuggestions]] = defaultdict(list)
        for trial in trials:
            for name in trial.ranges:
                trials_with[name].append(trial)
        self._ranges = {name: trials_with[name][-1].ranges[name] for name in trials_with}
        self._varying = {
            name for name in trials_with if _has_varying_range(name, trials_with[name])
        }
        # Absent from some trials, for no reason that a condition can state.
        self._optional: set[str] = set()
        dimensions: dict[str, Dimension] = {}
        # A parent is in every trial that its child is in, so it comes first.
        for name in sorted(trials_with, key=lambda name: (-len(trials_with[name]), name)):
            trials_without = [
                trial for trial in trials if trial.is_complete and name not in trial.ranges
            ]
            when = (
                _infer_condition(dimensions, trials_with[name], trials_without)
                if trials_without
                else {}
            )
            if trials_without and not when:
                self._optional.add(name)
            dimension = Float(0, 1) if name in self._varying else self._ranges[name]
            dimensions[name] = replace(dimension, when=when)
        self.space = as_space(dimensions)

    def is_consistent_with(self, trial: TrialSuggestions) -> bool:
        """Return whether `trial` has exactly the ranges that this space expects of it."""
        expected = {axis.name for axis in self.space.axes if axis.is_active(trial.values)}
        missing = (expected & self._ranges.keys()) - trial.ranges.keys() - self._optional
        return not (trial.is_complete and missing) and all(
            name in expected and (name in self._varying or dimension == self._ranges[name])
            for name, dimension in trial.ranges.items()
        )

    def encode(self, trial: TrialSuggestions, default_point: np.ndarray) -> np.ndarray | None:
        """Return the point of `trial`, completed from `default_point`; None if out of range."""
        point = default_point.copy()
        for index, axis in enumerate(self.space.axes):
            if axis.name in trial.values:
                ranges = trial.ranges if axis.name in self._varying else self._ranges
                try:
                    point[index] = ranges[axis.name].encode(trial.values[axis.name])
                except JaxhpoError:
                    return None
        return point

    def get_coordinates(self, point: np.ndarray) -> dict[str, float]:
        """Return the coordinate, from 0 to 1, of each parameter that is active at `point`."""
        active_params = self.space.decode(point)
        axes_and_coordinates = zip(self.space.axes, point.tolist(), strict=True)
        return {
            axis.name: coordinate
            for axis, coordinate in axes_and_coordinates
            if axis.name in active_params
        }


def _has_varying_range(name: str, trials: Sequence[TrialSuggestions]) -> bool:
    lengths = [len(list(run)) for _, run in itertools.groupby(t.ranges[name] for t in trials)]
    return sum(length < _MIN_TRIALS_PER_EDIT for length in lengths[:-1]) >= 2


def _infer_condition(
    parents: Mapping[str, Dimension],
    trials_with: Sequence[TrialSuggestions],
    trials_without: Sequence[TrialSuggestions],
) -> dict[str, list[Any]]:
    """Return the parent of fewest levels, and its values, that separate the two sets of trials."""
    candidates = [name for name in parents if 1 < (parents[name].levels or 0) <= _MAX_PARENT_LEVELS]
    for name in sorted(candidates, key=lambda name: parents[name].levels or 0):
        allowed = {trial.values.get(name) for trial in trials_with}
        levels = [parents[name].decode(coordinate) for coordinate in parents[name].grid()]
        if allowed <= set(levels) and not any(
            t.values.get(name) in allowed for t in trials_without
        ):
            return {name: [level for level in levels if level in allowed]}
    return {}
