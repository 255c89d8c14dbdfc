"""Relative rewards: regrets in units of a typical regret, invariant to offset and scale.

They are computed at the objective's precision, with NumPy on the host or JAX in a trace, and only
then rounded to float32. `xp` is the array namespace.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxhpo.policies.protocol import MAX_RELATIVE_REWARD, Array, Rescaling, Scalar

_N_TOP_REWARDS = 16


class RewardScale(NamedTuple):
    """The highest distinct rewards so far, in descending order and padded with -inf."""

    top_rewards: Array

    @classmethod
    def create_empty(cls, dtype: np.typing.DTypeLike = np.float64) -> RewardScale:
        return cls(np.full(_N_TOP_REWARDS, -np.inf, dtype))

    def add_rewards(self, rewards: Array, xp: ModuleType) -> tuple[RewardScale, Rescaling]:
        """Return the scale after the finite `rewards` `[N]`, and the map from this scale to it."""
        rewards = xp.where(xp.isfinite(rewards), rewards, -xp.inf)
        ascending = xp.sort(xp.concatenate([self.top_rewards, rewards]))
        distinct = xp.where(ascending[:-1] < ascending[1:], ascending[:-1], -xp.inf)
        top_rewards = xp.concatenate([ascending[-1:], xp.sort(distinct)[:-_N_TOP_REWARDS:-1]])
        scale, (best, second_best) = RewardScale(top_rewards), self.top_rewards[:2]
        factor = self._get_half_unit(xp) / scale._get_half_unit(xp)
        factor = xp.clip(factor, 1 / MAX_RELATIVE_REWARD, MAX_RELATIVE_REWARD)
        # Until two rewards differ there is no unit, and all relative rewards are 0.
        factor = xp.where(second_best > -xp.inf, factor, 1.0)
        shift = xp.where(best > -xp.inf, scale.to_relative(best, xp), 0.0)
        return scale, Rescaling(factor.astype(np.float32), shift.astype(np.float32))

    def to_relative(self, rewards: Array, xp: ModuleType) -> Array:
        """Map `rewards` so that the best so far is 0, and the median of `top_rewards` is -1."""
        # Differences of halves cannot overflow.
        relative = (rewards / 2 - self.top_rewards[0] / 2) / self._get_half_unit(xp)
        return xp.clip(relative, -MAX_RELATIVE_REWARD, MAX_RELATIVE_REWARD).astype(np.float32)

    def to_reward_units(self, relative_difference: Scalar, xp: ModuleType) -> Array:
        """Convert a difference of relative rewards to the units of the raw rewards."""
        return 2 * (self._get_half_unit(xp) * relative_difference)

    def _get_half_unit(self, xp: ModuleType) -> Array:
        median = self.top_rewards[(self.top_rewards > -xp.inf).sum() // 2]
        half_unit = self.top_rewards[0] / 2 - median / 2
        return xp.where(half_unit > 0, half_unit, 0.5)
