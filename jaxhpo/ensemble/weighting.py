"""The weights of trials that have finished different numbers of splits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxhpo.ensemble.greedy import SmoothLoss, select_weights

# The gain in log-likelihood that selection and calibration find in pure noise.
CHANCE_GAIN = 3.0
# Removing members may raise a blend's loss by this fraction, if chance could explain that.
_MAX_REMOVAL_LOSS = 0.0005


def weigh_outputs(
    loss: SmoothLoss,
    outputs: Sequence[np.ndarray],
    max_members: int,
    costs: Any = 0.0,
    max_cost: Any = math.inf,
    removes_weak_members: bool = False,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the weight of each of `outputs`, and those padded to all the rows of `loss`.

    Each has the first validation rows. From the longest to the shortest, they are padded with the
    blend of the longer ones, so that only the rows which they have count for or against them. They
    change that blend only for a gain above chance.

    With `removes_weak_members`, those that give no clear gain get no weight. The other arguments
    are `select_weights`'s.
    """
    row_counts = np.array(list(map(len, outputs)))
    padded, costs = list(outputs), np.zeros((len(outputs), 1)) + costs
    weights, blend = np.zeros(len(outputs)), outputs[0][:0]
    for row_count in np.unique(row_counts)[::-1]:
        for index in np.flatnonzero(row_counts == row_count):
            padded[index] = np.concatenate([outputs[index], blend[row_count:]])
        indices = np.flatnonzero(row_counts >= row_count)
        reduced = loss.reduce([padded[index] for index in indices])
        new_weights = np.zeros(len(outputs))
        new_weights[indices] = select_weights(
            reduced, loss.score, max_members, costs[indices], max_cost
        )
        if removes_weak_members:
            # A longer output is in the padding of the others, which hides its gain.
            is_removable = row_counts[indices] == row_count
            new_weights[indices] = _remove_weak_members(
                loss, reduced, new_weights[indices], is_removable
            )
        new_blend = sum(new_weights[i] * padded[i] for i in np.flatnonzero(new_weights))
        if not weights.any() or loss.compute_log_likelihood_gain(new_blend, blend) > CHANCE_GAIN:
            weights, blend = new_weights, new_blend
    return weights, padded


def _remove_weak_members(
    loss: SmoothLoss, reduced: np.ndarray, weights: np.ndarray, is_removable: np.ndarray
) -> np.ndarray:
    """Return `weights` selected again without the lightest members, while the loss barely rises."""
    full_loss = -loss.score(weights @ reduced)
    for index in sorted(np.flatnonzero(is_removable & (weights > 0)), key=weights.__getitem__):
        others = np.setdiff1d(np.flatnonzero(weights), index)
        if not (weights[index] and len(others)):
            continue
        new_weights = np.zeros(len(weights))
        new_weights[others] = select_weights(reduced[others], loss.score, len(others))
        gain, log_ratio = loss.compare_losses(full_loss, -loss.score(new_weights @ reduced))
        if gain < CHANCE_GAIN and log_ratio < _MAX_REMOVAL_LOSS:
            weights = new_weights
    return weights
