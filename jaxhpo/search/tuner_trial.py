"""A `Tuner`'s trial, and the validation of the numbers that a user gives for it."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.spaces import Params

# The pruner holds a step as a float64.
_STEP_LIMIT = 2**53


@dataclass(eq=False)
class Trial:
    """A configuration from `Tuner.ask`.

    Attributes:
        state: "running", "complete", "pruned" or "failed".
        value: What was told, if it is complete.
        reported_values: What was reported, by ascending step.
        error: The exception that failed it in `Tuner.optimize`, as text.
    """

    number: int
    params: Params
    state: str = "running"
    value: float | None = None
    point: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False)
    reported_values: dict[int, float] = field(default_factory=dict, repr=False)
    error: str | None = field(default=None, repr=False)

    @property
    def last_step(self) -> int | None:
        """The last reported step, or None."""
        return next(reversed(self.reported_values), None)


def to_trial_value(value: Any) -> float | None:
    """Return `value` as a float, or None if it is None or not finite."""
    if value is None:
        return None
    number = _to_float(value, "A trial's value is a number or None")
    return number if math.isfinite(number) else None


def to_reported_value(value: Any) -> float:
    """Return `value` as a float, which can be NaN or infinite."""
    return _to_float(value, "A reported value must be a number")


def to_step(step: Any, max_steps: int | None) -> int:
    """Return `step` as an int from 0 to `max_steps - 1`."""
    try:
        index = operator.index(step)
    except TypeError:
        index = -1
    if isinstance(step, bool) or not 0 <= index < _STEP_LIMIT:
        raise JaxhpoError(f"step must be a whole number from 0 to 2**53 - 1, got {step!r}.")
    if max_steps is not None and index >= max_steps:
        raise JaxhpoError(
            f"Steps count from 0, so max_steps={max_steps} allows none above {max_steps - 1},"
            f" got step {index}."
        )
    return index


def _to_float(value: Any, requirement: str) -> float:
    try:
        # Unlike `float`, this rejects text.
        return math.ldexp(value, 0)
    except TypeError, ValueError, OverflowError:
        raise JaxhpoError(f"{requirement}, got {value!r}.") from None
