"""What a pruner remembers of a search's other trials, in arrays of a fixed size."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxhpo_envs.curves.checkpoints import Array, Checkpoint

PEER_COUNT = 32


class Peers(NamedTuple):
    """The latest trials to reach each of `G` rungs.

    Attributes:
        values: `[G, PEER_COUNT]`, their best values there, as ring buffers padded with NaN.
        counts: `[G]`, the number of trials that have reached each rung.
        resource, work: The totals of all trials. Work is resource times a trial's cost.
    """

    values: Array
    counts: Array
    resource: Array
    work: Array

    @classmethod
    def create_empty(cls, rung_count: int, dtype: np.typing.DTypeLike) -> Peers:
        values = np.full((rung_count, PEER_COUNT), np.nan, dtype)
        return cls(values, np.zeros(rung_count, np.int32), np.zeros((), dtype), np.zeros((), dtype))

    def add_curve(self, curve: Array, resource: Array, cost: Array, xp: ModuleType) -> Peers:
        """Add one trial's `curve` `[G]`, except where it is NaN, and its `resource`."""
        is_reached = ~xp.isnan(curve)
        columns = xp.where(is_reached, self.counts % PEER_COUNT, -1)
        return Peers(
            xp.where(columns[:, None] == xp.arange(PEER_COUNT), curve[:, None], self.values),
            self.counts + is_reached,
            self.resource + resource,
            self.work + resource * cost,
        )


class Incumbent(NamedTuple):
    """The trial with the lowest result, among those that have ended.

    Attributes:
        curve: `[G]`, its best value by each rung; NaN before its first checkpoint.
        result: Infinite while no trial has a result.
        best, best_resource, resource: Those of its last checkpoint.
    """

    curve: Array
    result: Array
    best: Array
    best_resource: Array
    resource: Array

    @classmethod
    def create_empty(cls, rung_count: int, dtype: np.typing.DTypeLike) -> Incumbent:
        scalars = (np.array(value, dtype) for value in (np.inf, np.inf, np.nan, np.nan))
        return cls(np.full(rung_count, np.nan, dtype), *scalars)

    def add_result(
        self, curve: Array, last: Checkpoint, result: Array, xp: ModuleType
    ) -> Incumbent:
        """Return the trial of `curve` `[G]`, which ended at `last`, if its `result` is lower."""
        curve = xp.where(xp.arange(len(curve)) > last.rung, last.best, curve)
        fields = zip(
            (curve, result, last.best, last.best_resource, last.resource), self, strict=True
        )
        return Incumbent(*(xp.where(result < self.result, new, old)[()] for new, old in fields))
