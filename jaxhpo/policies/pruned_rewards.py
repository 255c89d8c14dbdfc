"""The result that a sampler is told for a pruned trial.

A trial that is pruned early is far from its final value. Given that value, a sampler avoids every
region where training starts slowly, and does no better than random search.
"""

import math
from collections.abc import Mapping
from types import ModuleType

import numpy as np

from jaxhpo_envs.curves.checkpoints import Array

# A trial that led the incumbent when it was pruned keeps this much of its gap, and so does not tie.
_MIN_GAP_FRACTION = 0.25


def estimate_excess_loss(
    best: Array, incumbent_best_at_step: Array, incumbent_best: Array, xp: ModuleType
) -> Array:
    """Return by how much a pruned trial would have trailed the incumbent, had it completed.

    That is its gap at the step where it was pruned, but at least 0, and at least
    `_MIN_GAP_FRACTION` of its gap to the incumbent's whole curve.

    Args:
        best: The trial's lowest loss.
        incumbent_best_at_step: The incumbent's lowest loss by that step; not finite if unknown.
        incumbent_best: The incumbent's lowest loss at any step.
    """
    gap = best - incumbent_best
    gap_at_step = xp.where(xp.isfinite(incumbent_best_at_step), best - incumbent_best_at_step, gap)
    return xp.maximum(xp.maximum(gap_at_step, _MIN_GAP_FRACTION * gap), 0)


def estimate_pruned_reward(
    values: Mapping[int, float],
    incumbent_values: Mapping[int, float],
    incumbent_reward: float,
    sign: float,
) -> float:
    """Return the reward of a pruned trial, or NaN if none of its `values` is finite.

    Args:
        values, incumbent_values: The reported values by step, which times `sign` are rewards.
        incumbent_reward: That of the best complete trial, or -inf if there is none. It need not
            be among `incumbent_values`, nor have their offset.
    """

    def get_best_loss(curve: Mapping[int, float], last_step: float = math.inf) -> float:
        losses = (-sign * value for step, value in curve.items() if step <= last_step)
        return min(filter(math.isfinite, losses), default=math.nan)

    best, incumbent_best = get_best_loss(values), get_best_loss(incumbent_values)
    if math.isnan(best) or incumbent_reward == -math.inf:
        return -best
    if math.isnan(incumbent_best):
        return min(-best, incumbent_reward)
    best_at_step = get_best_loss(incumbent_values, max(values))
    return incumbent_reward - float(estimate_excess_loss(best, best_at_step, incumbent_best, np))
