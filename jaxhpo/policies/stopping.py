"""The stop rule, as a pure function of each batch of rewards. Greater rewards are better.

It takes NumPy or JAX arrays, so a search on the host checks it without importing JAX.
"""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxhpo.policies.protocol import Array, Scalar, StopConfig, StopStatus

# The fraction of `n_trials_no_change` that applies when the expected gain is below the tolerance.
_LOW_GAIN_FRACTION = 2 / 3
# The largest fraction of `n_trials_no_change` that an earlier search's trials can account for.
_MAX_EARLIER_FRACTION = 2 / 3


class Incumbent(NamedTuple):
    """The best of the configurations that were carried over from an earlier search.

    Attributes:
        reward: Its reward in this search.
        trial_count: The trials that did not beat it in the earlier search.
    """

    reward: float = -math.inf
    trial_count: int = 0


class StopState(NamedTuple):
    """The state of the stop rule, in the units of the rewards.

    Attributes:
        best_reward: The highest reward so far.
        reference_reward: The best reward at the last gain above the tolerance.
        n_trials_no_change: The number of trials that have finished since that gain.
    """

    best_reward: Array
    reference_reward: Array
    n_trials_no_change: Array


def init(dtype: np.typing.DTypeLike = np.float64) -> StopState:
    """Return the state before any trial, for rewards of this `dtype`."""
    return StopState(np.array(-np.inf, dtype), np.array(-np.inf, dtype), np.array(0, np.int32))


def get_trial_limit(config: StopConfig, earlier_count: Scalar, xp: ModuleType = np) -> Array:
    """Return the new trials without a gain that end a search, after `earlier_count` such trials."""
    limit = config.n_trials_no_change
    return xp.maximum(limit - earlier_count, xp.round(limit * (1 - _MAX_EARLIER_FRACTION)))


def check(
    config: StopConfig,
    state: StopState,
    rewards: Array,
    done: Array,
    expected_gain: Scalar = math.inf,
    incumbent: Incumbent = Incumbent(),  # noqa: B008
) -> tuple[StopState, Array]:
    """Count the `rewards` `[N]` that are `done`, and return the new state and a `StopStatus` value.

    A failure's reward is NaN. `expected_gain` is the sampler's estimate of the remaining gain.
    Until a trial gains on `incumbent`, its earlier trials count as trials without a gain.
    """
    xp: ModuleType = rewards.__array_namespace__()
    best_reward = xp.max(rewards, where=done & ~xp.isnan(rewards), initial=-xp.inf)
    best_reward = xp.maximum(best_reward, state.best_reward)
    has_gained = best_reward > state.reference_reward + config.tolerance
    n_trials = xp.where(has_gained, 0, state.n_trials_no_change + done.sum(dtype=np.int32))
    fraction = xp.where(expected_gain < config.tolerance, _LOW_GAIN_FRACTION, 1.0)
    is_unbeaten = best_reward <= incumbent.reward + config.tolerance
    earlier_count = xp.where(is_unbeaten, incumbent.trial_count, 0)
    has_converged = n_trials >= get_trial_limit(config, earlier_count, xp) * fraction
    status = xp.where(has_converged, StopStatus.CONVERGED.value, StopStatus.RUNNING.value)
    status = xp.where(best_reward >= config.target, StopStatus.TARGET.value, status)
    reference_reward = xp.where(has_gained, best_reward, state.reference_reward)
    return StopState(best_reward, reference_reward, n_trials), status
