"""One trial's checkpoints, summarized for a decision.

A checkpoint's resource is the training before it: its step plus 1. Trials are compared at rungs, 9%
of the resource apart, so that a curve of any length needs few decisions and a fixed-size history.
"""

import bisect
import itertools
import math
from enum import IntEnum
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

# A NumPy or JAX array or scalar.
type Array = Any

_RUNG_LIST = [
    *itertools.accumulate(range(255), lambda value, _: math.ceil(1.09 * value), initial=1)
]
RUNG_RESOURCES = np.array(_RUNG_LIST, float)


class ResultRule(IntEnum):
    """Which value of a trial is its result. Only with `ANY_CHECKPOINT` does a pruned one count."""

    ANY_CHECKPOINT = 0
    BEST_IF_COMPLETE = 1
    LAST_IF_COMPLETE = 2
    # Each value replaces the one before, as the mean over more folds or a fit on more rows does.
    LAST_ESTIMATE = 3
    # As `BEST_IF_COMPLETE`, for a fit that is only the first of a trial's several.
    BEST_OF_FIRST_FIT = 4


class Checkpoint(NamedTuple):
    """A trial as of one checkpoint. The fields have one shape, and a value is never NaN.

    Attributes:
        rung, half_rung: The rungs of `resource` and of half of it.
        count: The number of checkpoints so far.
        best: The lowest value so far; under `LAST_ESTIMATE`, the latest.
        best_at_half, best_at_quarter: `best` at those fractions of `resource`.
        best_resource: The resource at which `best` was first reached.
    """

    rung: Array
    half_rung: Array
    count: Array
    resource: Array
    previous_resource: Array
    value: Array
    previous_value: Array
    first_value: Array
    best: Array
    best_at_half: Array
    best_at_quarter: Array
    best_resource: Array

    def is_at_new_rung(self, xp: ModuleType) -> Array:
        """Return whether this is the trial's first checkpoint at its rung, and so is judged."""
        return self.rung > get_rung(self.previous_resource, xp)


def get_rung(resource: Array, xp: ModuleType) -> Array:
    """Return the index of the last rung at or below `resource`; -1 below 1."""
    return xp.asarray(RUNG_RESOURCES).searchsorted(resource, side="right") - 1


def count_rungs(max_resource: float) -> int:
    """Return the number of rungs that a trial of `max_resource` reaches."""
    return bisect.bisect(_RUNG_LIST, max_resource)


def summarize_curve(
    resources: Array, values: Array, indices: Array, rule: ResultRule, xp: ModuleType
) -> Checkpoint:
    """Return the checkpoints at `indices`. Each depends only on the curve up to its index.

    Args:
        resources: `[C]`, ascending from at least 1.
        values: `[C, ...]`, of one trial or of several. One that is not finite counts as infinite.
        indices: `[Q]`, or for one trial also an integer.
    """
    values = xp.where(xp.isfinite(values), values, xp.inf)
    best = values if rule is ResultRule.LAST_ESTIMATE else xp.minimum.accumulate(values)
    resource, previous = resources[indices], indices - (indices > 0) * 1
    # The first checkpoint stands for any smaller resource.
    half = resources[1:].searchsorted(resource / 2, side="right")
    quarter = resources[1:].searchsorted(resource / 4, side="right")
    trial_axes = (..., *[None] * (values.ndim - 1))
    has_changed = best != xp.concatenate([best[:1], best[:-1]])
    best_resources = xp.where(has_changed, resources[trial_axes], resources[0])
    checkpoint = Checkpoint(
        rung=get_rung(resource, xp),
        half_rung=get_rung(resources[half], xp),
        count=indices + 1,
        resource=resource,
        previous_resource=resources[previous] * (indices > 0),
        value=values[indices],
        previous_value=values[previous],
        first_value=values[indices * 0],
        best=best[indices],
        best_at_half=best[half],
        best_at_quarter=best[quarter],
        best_resource=xp.maximum.accumulate(best_resources)[indices],
    )
    if values.ndim == 1:
        return checkpoint
    return Checkpoint(*(x if x.ndim == values.ndim else x[trial_axes] for x in checkpoint))


def resample_to_rungs(
    checkpoints: Checkpoint, is_reached: Array, rung_count: int, xp: ModuleType
) -> Array:
    """Return `[rung_count]`, the `best` of `checkpoints` `[Q]` as each rung was reached.

    A skipped rung has the value of the one before. Rungs before the first checkpoint, and after the
    last that `is_reached`, are NaN. Those must be the first of `checkpoints`.
    """
    rungs = xp.where(is_reached, checkpoints.rung, rung_count)
    indices = xp.searchsorted(rungs, xp.arange(rung_count), side="right") - 1
    is_within = (indices >= 0) & (xp.arange(rung_count) <= xp.where(is_reached, rungs, -1).max())
    return xp.where(is_within, checkpoints.best[xp.searchsorted(rungs, rungs[indices])], xp.nan)
