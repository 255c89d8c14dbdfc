"""One reward for each trial of a study with several objectives or with constraints."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

# The weight of the sum beside the largest term, which favours points that nothing dominates.
_AUGMENTATION = 0.05
# The penalty for a constraint's median violation, in median absolute deviations of the score.
_PENALTY_IN_DEVIATIONS = 3.0


class Outcome(NamedTuple):
    """A finished trial.

    Attributes:
        rewards: One for each objective, where greater is better; NaN for a failure.
        violations: The positive excess of each constraint that the trial violates.
    """

    rewards: np.ndarray
    violations: Mapping[str, float]


class Scalarizer:
    """Maps an `Outcome` to one reward, on scales that are estimated from `outcomes`.

    An infeasible trial gets the median reward of the feasible ones, less a penalty in proportion to
    its violations. The reward thus rises towards the feasible region, whatever the objective does.
    """

    def __init__(self, outcomes: Sequence[Outcome], rng: np.random.Generator) -> None:
        rewards = np.array([outcome.rewards for outcome in outcomes])
        is_feasible = np.array([not outcome.violations for outcome in outcomes])
        self._combine_objectives = _create_chebyshev_score(rewards[is_feasible], rng)
        scores = self._combine_objectives(rewards)
        is_finite = np.isfinite(scores)
        feasible_scores = scores[is_feasible & is_finite]
        self._infeasible_limit = np.median(feasible_scores) if len(feasible_scores) else 0.0
        self._penalty_scale = _PENALTY_IN_DEVIATIONS * _estimate_deviation(scores[is_finite])
        excesses = defaultdict(list)
        for outcome in outcomes:
            for name, excess in outcome.violations.items():
                if math.isfinite(excess):
                    excesses[name].append(excess)
        self._typical_excess = {name: np.median(values) for name, values in excesses.items()}

    def compute_rewards(self, outcomes: Sequence[Outcome]) -> list[float]:
        """Return a reward for each of the `outcomes`, which is NaN for a failure."""
        if not outcomes:
            return []
        rewards = self._combine_objectives(np.array([outcome.rewards for outcome in outcomes]))
        for index, outcome in enumerate(outcomes):
            if outcome.violations:
                penalty = sum(
                    excess / self._typical_excess.get(name, excess)
                    for name, excess in outcome.violations.items()
                )
                rewards[index] = self._infeasible_limit - self._penalty_scale * penalty
        return np.where(np.isfinite(rewards), rewards, np.nan).tolist()


def _estimate_deviation(scores: np.ndarray) -> float:
    """Return the median absolute deviation of the distinct `scores`, or 1 if there is none."""
    scores = np.unique(scores)
    return float(np.median(np.abs(scores - np.median(scores)))) if len(scores) > 1 else 1.0


def _create_chebyshev_score(
    rewards: np.ndarray, rng: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """Return ParEGO's map from `[T, K]` to `[T]`, with random weights scaled by `rewards`."""
    if rewards.shape[1] == 1:
        return lambda rows: rows[:, 0]
    rewards = rewards[np.isfinite(rewards).all(1)]
    if not len(rewards):
        rewards = np.zeros((1, rewards.shape[1]))
    ideal = rewards.max(0)
    # The front's extent, as far as each objective's best trial shows it.
    extents = ideal - rewards[rewards.argmax(0)].min(0)
    extents = np.where(extents > 0, extents, np.ptp(rewards, axis=0))
    # Uneven weights are favoured, as only they reach the ends of the front.
    weights = rng.dirichlet(np.full(len(ideal), 0.5)) / np.where(extents > 0, extents, 1)

    def compute_scores(rows: np.ndarray) -> np.ndarray:
        regrets = weights * (ideal - np.where(np.isfinite(rows), rows, np.nan))
        return -(regrets.max(1) + _AUGMENTATION * regrets.sum(1))

    return compute_scores
