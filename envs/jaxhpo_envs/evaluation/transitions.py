"""What passes between a policy and `N` environments that each hold one trial.

A trial has `F` fits: growing samples of rows, then splits. The arrays are NumPy's.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

# An observation has this many checkpoints of a trial's first split.
MAX_CHECKPOINTS = 48


class ActionKind(IntEnum):
    CONTINUE = 0
    PRUNE = 1
    START = 2


class Action(NamedTuple):
    """One action for each environment. One that does not apply to its state is ignored.

    Attributes:
        kind: `[N]`, an `ActionKind`.
        point: `[N, D]`, the configuration to start.
        fit_count, checkpoint_count, estimate: `[N]`, for a pruned trial: the finished fits that it
            keeps, the checkpoints if it ends within its first split, and its reward.
    """

    kind: np.ndarray
    point: np.ndarray
    fit_count: np.ndarray
    checkpoint_count: np.ndarray
    estimate: np.ndarray

    @classmethod
    def create(cls, env_count: int, dimension_count: int) -> Action:
        """Return the action that continues in every environment."""
        point = np.zeros((env_count, dimension_count), np.float32)
        kind, fit_count, checkpoint_count = np.zeros((3, env_count), np.int32)
        return cls(kind, point, fit_count, checkpoint_count, np.zeros(env_count))


class Observation(NamedTuple):
    """The checkpoints of each environment's latest trial. Those not reached are NaN.

    Attributes:
        model_index: `[N]`, the index of its model in the problem.
        scores: `[N, F]`, its score after each fit: on that sample, or its mean over the splits.
        iterations, curve: `[N, MAX_CHECKPOINTS]`, the trees, rounds or epochs of each checkpoint of
            its first split, and its score there.
        max_iterations: `[N]`, those at which that fit ends; NaN if they are not known in advance.
        work: `[N]`, the estimated work of one fit.
        relative_work: `[N]`, the counted work of a trial that has ended, as a multiple of its
            estimate. It differs from 1 if the trial chose its own iterations.
        needs_verdict: `[N]`, where an action replaces the running trial's last verdict.
        min_fit_count, min_checkpoint_count: `[N]`, the earliest points worth pruning it at.
    """

    model_index: np.ndarray
    scores: np.ndarray
    iterations: np.ndarray
    curve: np.ndarray
    max_iterations: np.ndarray
    work: np.ndarray
    relative_work: np.ndarray
    needs_verdict: np.ndarray
    min_fit_count: np.ndarray
    min_checkpoint_count: np.ndarray


class Transition(NamedTuple):
    """The result of one step.

    Attributes:
        reward: `[N]`, the score of a trial that ended, its estimate if it was pruned, and NaN if it
            failed; otherwise 0. It is float64, as a score can have a large offset.
        done: `[N]`, where a trial ended.
        halted: `[N]`, all true once the time is up or the host has an error to raise.
    """

    observation: Observation
    reward: np.ndarray
    done: np.ndarray
    halted: np.ndarray

    @classmethod
    def create(cls, env_count: int, fit_count: int) -> Transition:
        """Return that of environments without any trial."""
        observation = Observation(
            np.zeros(env_count, np.int32),
            np.full((env_count, fit_count), np.nan),
            np.full((env_count, MAX_CHECKPOINTS), np.nan, np.float32),
            np.full((env_count, MAX_CHECKPOINTS), np.nan),
            np.full(env_count, np.nan, np.float32),
            np.ones(env_count, np.float32),
            np.ones(env_count, np.float32),
            np.zeros(env_count, bool),
            np.zeros(env_count, np.int32),
            np.zeros(env_count, np.int32),
        )
        flags = np.zeros((2, env_count), bool)
        return cls(observation, np.zeros(env_count), *flags)
