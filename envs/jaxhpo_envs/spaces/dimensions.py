"""The range of one hyperparameter, as a map from the unit interval.

A dimension with `n` levels gives each an equal fraction of the interval, or on a log scale a
fraction that shrinks with the value. `decode` returns exact Python values on the host; `trace`
applies the same formula to a JAX scalar.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from jaxhpo_envs.errors import JaxhpoError

CONTINUOUS_GRID_POINTS = 5
_UNSET: Any = ...


def get_value_key(value: Any) -> Any:
    """Return a hashable key for `value` that distinguishes 1, 1.0 and True, as estimators do."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return type(value), value
    if type(value) in (tuple, list):
        return type(value), tuple(map(get_value_key, value))
    return id(value)


@dataclass(frozen=True)
class Dimension:
    """The base class of all ranges.

    Attributes:
        when: Maps earlier hyperparameters to the values for which this one applies.
        start: The value to try first.
    """

    when: Mapping[str, Any] = field(default_factory=dict, kw_only=True, repr=False, hash=False)
    start: Any = field(default=_UNSET, kw_only=True, repr=False, hash=False)

    @property
    def levels(self) -> int | None:
        """The number of distinct values, or None for a continuous range."""
        return None

    @property
    def has_start(self) -> bool:
        return self.start is not _UNSET

    def decode(self, unit: float) -> Any:
        """Return the value at position `unit`, from 0 to 1."""
        raise NotImplementedError

    def encode(self, value: Any) -> float:
        """Return the position of the level nearest to `value`; raise if it is out of range."""
        raise NotImplementedError

    def trace(self, unit: Any, xp: Any) -> Any:
        """Decode the array scalar `unit` with the array module `xp`."""
        raise JaxhpoError(f"{self} cannot be traced by JAX: use Float, Int or a list of choices.")

    def grid(self) -> Iterable[float]:
        """Return the position of every level, or of `CONTINUOUS_GRID_POINTS` values."""
        count = self.levels or CONTINUOUS_GRID_POINTS
        return ((level + 0.5) / count for level in range(count))

    def _get_level(self, unit: Any, xp: Any) -> Any:
        assert self.levels is not None
        return xp.minimum(xp.floor(unit * float(self.levels)), float(self.levels - 1))


@dataclass(frozen=True)
class _Range(Dimension):
    low: Any
    high: Any
    log: bool = False
    step: Any = None

    def _validate_bounds(self, number_type: type, type_description: str) -> None:
        for number in (self.low, self.high, 1 if self.step is None else self.step):
            if isinstance(number, bool) or not isinstance(number, number_type):
                raise JaxhpoError(f"{self}: low, high and step must be {type_description}.")
            if not math.isfinite(number):  # type: ignore[arg-type]
                raise JaxhpoError(f"{self}: low, high and step must be finite.")
        if self.low > self.high:
            raise JaxhpoError(f"{self}: the range is empty, because low is above high.")
        if not isinstance(self.log, bool):
            raise JaxhpoError(f"{self}: log must be true or false.")
        if self.log and self.low <= 0:
            raise JaxhpoError(f"{self}: a log scale needs low above 0.")
        if self.step is not None and self.step <= 0:
            raise JaxhpoError(f"{self}: step must be above 0.")
        if self.log and self.step != type(self).step:
            raise JaxhpoError(f"{self}: give either log or step, not both.")
        if self.has_start:
            self.encode(self.start)

    def encode(self, value: Any) -> float:
        if isinstance(value, np.generic):
            value = value.item()
        if not isinstance(value, Real) or not self.low <= value <= self.high:
            raise JaxhpoError(f"{value!r} is outside {self}.")
        if self.levels == 1:
            return 0.5
        if self._has_uniform_steps:
            assert self.levels is not None
            level = min(round((value - self.low) / self.step), self.levels - 1)
            return (level + 0.5) / self.levels
        return self._encode_continuous(value)

    @property
    def _has_uniform_steps(self) -> bool:
        return self.step is not None and not self.log

    def _encode_continuous(self, value: Any) -> float:
        """Return the position of `value` in a range that has no evenly spaced levels."""
        raise NotImplementedError


@dataclass(frozen=True)
class Float(_Range):
    """Real numbers from `low` to `high`, both included: on a log scale, in steps, or neither.

    Attributes:
        log: Sample on a log scale, which needs `low` above 0.
        step: The distance between values, or None for a continuous range.
        when: Maps earlier hyperparameters to the values for which this one applies.
        start: The value to try first.
    """

    def __post_init__(self) -> None:
        self._validate_bounds(Real, "numbers")

    @cached_property
    def levels(self) -> int | None:
        if self.low == self.high:
            return 1
        if self.step is None:
            return None
        return int((_to_decimal(self.high) - _to_decimal(self.low)) / _to_decimal(self.step)) + 1

    @cached_property
    def _ends(self) -> tuple[float, float]:
        """`low` and `high`, as logarithms if `log` is true."""
        return (math.log(self.low), math.log(self.high)) if self.log else (self.low, self.high)

    def _interpolate(self, unit: Any, xp: Any) -> Any:
        position = self._ends[0] + unit * (self._ends[1] - self._ends[0])
        return xp.exp(position) if self.log else position

    def _encode_continuous(self, value: Any) -> float:
        position = math.log(value) if self.log else float(value)
        return (position - self._ends[0]) / (self._ends[1] - self._ends[0])

    def decode(self, unit: float) -> float:
        if self.levels == 1:
            return float(self.low)
        if self._has_uniform_steps:
            return float(
                _to_decimal(self.low) + int(self._get_level(unit, np)) * _to_decimal(self.step)
            )
        value = float(self._interpolate(unit, np))
        # Points are float32, so digits past a millionth of the range are rounding noise.
        span = (self._ends[1] - self._ends[0]) * (value if self.log else 1.0)
        value = round(value, 5 - math.floor(math.log10(span)))
        return float(min(max(value, self.low), self.high))

    def trace(self, unit: Any, xp: Any) -> Any:
        if self._has_uniform_steps:
            return xp.minimum(self.low + self._get_level(unit, xp) * self.step, self.high)
        return xp.clip(self._interpolate(unit, xp), self.low, self.high)

    def grid(self) -> Iterable[float]:
        return super().grid() if self.levels else np.linspace(0, 1, CONTINUOUS_GRID_POINTS)


@dataclass(frozen=True)
class Int(_Range):
    """Integers from `low` to `high`, both included: on a log scale or in steps.

    Attributes:
        log: Sample on a log scale, which needs `low` above 0.
        step: The distance between values.
        auto_size: A number of trees that is not searched: each fit grows within the range.
        when: Maps earlier hyperparameters to the values for which this one applies.
        start: The value to try first.
    """

    step: Any = 1
    auto_size: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        # Arithmetic on NumPy integers overflows.
        for name in ("low", "high", "step"):
            if isinstance(number := getattr(self, name), np.integer):
                object.__setattr__(self, name, int(number))
        self._validate_bounds(Integral, "integers")

    def __repr__(self) -> str:
        bounds = f"low={self.low!r}, high={self.high!r}, log={self.log!r}, step={self.step!r}"
        return f"Int({bounds}{', auto_size=True' if self.auto_size else ''})"

    @cached_property
    def levels(self) -> int:
        return (self.high - self.low) // self.step + 1

    @cached_property
    def _log_span(self) -> float:
        """The length of the log scale, which runs from `low - 0.5` to `high + 0.5`."""
        return math.log1p(self.levels / (self.low - 0.5))

    def _encode_continuous(self, value: Any) -> float:
        return math.log1p((value - self.low + 0.5) / (self.low - 0.5)) / self._log_span

    def _estimate_level(self, unit: Any, xp: Any) -> Any:
        """Return the steps from `low` as a float, which rounding can take past the last level.

        The bounds stay out of floating-point sums, where large ones would lose their last digits.
        """
        if self.log:
            return xp.floor((self.low - 0.5) * xp.expm1(unit * self._log_span))
        return xp.floor(unit * float(self.levels))

    def decode(self, unit: float) -> int:
        return self.low + min(int(self._estimate_level(unit, np)), self.levels - 1) * self.step

    def trace(self, unit: Any, xp: Any) -> Any:
        """Return a signed integer, or an unsigned one if only that type can hold `high`."""
        signed, unsigned = xp.iinfo(xp.result_type(int)), xp.iinfo(xp.result_type(xp.uint))
        limits = signed if self.high <= signed.max else unsigned
        if self.low < limits.min or self.high > limits.max:
            advice = "set jax_enable_x64 or narrow" if limits.bits < 64 else "narrow"
            raise JaxhpoError(
                f"{self} does not fit JAX's {limits.bits}-bit integers: {advice} the range."
            )
        # `high - low` can overflow the signed type, so the sum is unsigned and modular.
        low, step, max_level = (
            unsigned.dtype.type(number % 2**unsigned.bits)
            for number in (self.low, self.step, self.levels - 1)
        )
        level = xp.minimum(self._estimate_level(unit, xp).astype(unsigned.dtype), max_level)
        return (low + level * step).view(limits.dtype)

    def grid(self) -> Iterable[float]:
        return map(self.encode, range(self.low, self.high + 1, self.step))


@dataclass(frozen=True)
class Categorical(Dimension):
    """One of `choices`, which have no order and can be any objects.

    Attributes:
        when: Maps earlier hyperparameters to the values for which this one applies.
        start: The value to try first.
    """

    choices: Sequence[Any]

    def __post_init__(self) -> None:
        if isinstance(self.choices, str | set) or not isinstance(self.choices, Iterable):
            raise JaxhpoError(f"Choices must be a list, got {self.choices!r}.")
        unique_choices = {get_value_key(choice): choice for choice in list(self.choices)}
        object.__setattr__(self, "choices", tuple(unique_choices.values()))
        if not self.choices:
            raise JaxhpoError("The list of choices is empty.")
        if self.has_start:
            self.encode(self.start)

    @property
    def levels(self) -> int:
        return len(self.choices)

    def decode(self, unit: float) -> Any:
        return self.choices[int(self._get_level(unit, np))]

    def encode(self, value: Any) -> float:
        identical_indices = [
            index
            for index, choice in enumerate(self.choices)
            if get_value_key(choice) == get_value_key(value)
        ]
        equal_indices = identical_indices or [
            index for index, choice in enumerate(self.choices) if np.all(choice == value)
        ]
        if not equal_indices:
            raise JaxhpoError(f"{value!r} is not one of {list(self.choices)}.")
        return (equal_indices[0] + 0.5) / self.levels

    @property
    def is_numeric(self) -> bool:
        return all(isinstance(choice, Real) for choice in self.choices)

    def trace(self, unit: Any, xp: Any) -> Any:
        """Return the choice at `unit`, or its index unless all `choices` are numbers."""
        index = self._get_level(unit, xp).astype(int)
        return xp.asarray(self.choices)[index] if self.is_numeric else index


@dataclass(frozen=True)
class Distribution(Dimension):
    """A frozen scipy distribution, or any object with its `rvs` method."""

    source: Any

    @cached_property
    def _is_discrete(self) -> bool:
        return hasattr(self.source, "pmf")

    def decode(self, unit: float) -> Any:
        if not hasattr(self.source, "ppf"):
            return self.source.rvs(random_state=np.random.RandomState(int(unit * 2**31)))
        # The quantiles at exactly 0 and 1 can be infinite, or outside the support.
        value = self.source.ppf(min(max(unit, 1e-6), 1 - 1e-6))
        return int(value) if self._is_discrete else float(value)

    def encode(self, value: Any) -> float:
        half_step = self.source.pmf(value) / 2 if self._is_discrete else 0.0
        return float(self.source.cdf(value) - half_step)


def as_dimension(spec: Any) -> Dimension:
    """Convert `spec`, a dimension, scipy distribution or list of choices, to a `Dimension`."""
    if isinstance(spec, Dimension):
        return spec
    if getattr(getattr(spec, "dist", None), "name", None) == "randint":
        low, high = map(int, spec.support())
        return Int(low, high)
    if hasattr(spec, "rvs"):
        return Distribution(spec)
    return Categorical(spec)


def _to_decimal(number: float) -> Decimal:
    """Return the shortest decimal form of `number`, so that 0.8 + 2 * 0.1 is 1.0."""
    return Decimal(str(number))
