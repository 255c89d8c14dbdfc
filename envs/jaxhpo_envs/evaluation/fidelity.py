"""How much effort a configuration gets: its rows, its folds and its iterations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    """One fit of a trial: on a split, or on a sample of `n_rows` of its training rows."""

    split: int
    n_rows: int | None = None


class IterationRule(Enum):
    """How a trial's number of trees or rounds is chosen from `Fidelity.iterations`."""

    # The last value.
    FIXED = auto()
    # The first split trains until its validation loss stalls. The others score the same values.
    UNTIL_STALL = auto()
    # Every split scores every value, as far as time allows.
    BEST = auto()


@dataclass(frozen=True)
class Fidelity:
    """The effort of one trial.

    Attributes:
        steps: Its fits in order: growing samples of rows, then splits.
        iterations: The numbers of trees or rounds that each fit can score, in ascending order.
            Empty if the model's family has no such hyperparameter.
    """

    steps: tuple[Step, ...]
    iterations: tuple[int, ...] = ()
    rule: IterationRule = IterationRule.FIXED

    @property
    def fixed_iterations(self) -> int | None:
        """The number of iterations that must be scored, or None if there is no such number."""
        return self.iterations[-1] if self.iterations and self.rule is IterationRule.FIXED else None

    @property
    def sample_count(self) -> int:
        """The number of `steps` that are on a sample of the rows."""
        return sum(step.n_rows is not None for step in self.steps)


def get_step_resources(steps: Sequence[Step], row_count: int) -> np.ndarray:
    """Return the rows trained on up to the end of each step, in units of the first step's.

    `row_count` is the number of a split's training rows.
    """
    rows = np.cumsum([step.n_rows or row_count for step in steps])
    return np.floor(rows / rows[0]).astype(np.float32)


def create_geometric_iterations(low: float, high: float, ratio: float) -> tuple[int, ...]:
    """Return ascending integers from `low` to `high`, each at most `ratio` times the previous."""
    count = 2 + int(math.log(high / low, ratio))
    return tuple(
        sorted({max(1, round(value)) for value in np.geomspace(low, high, count).tolist()})
    )
