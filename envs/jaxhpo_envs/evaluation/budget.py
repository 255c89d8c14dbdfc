"""A search's deadline."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

Clock = Callable[[], float]


@dataclass(frozen=True)
class TimeBudget:
    """The time by `clock`, in seconds, at which a search and its finalization must be finished."""

    deadline: float = math.inf
    clock: Clock = time.monotonic

    @property
    def is_limited(self) -> bool:
        return self.deadline < math.inf

    @property
    def seconds_left(self) -> float:
        return self.deadline - self.clock()
