"""The records that pass between a sampler and its caller, and the interface of a sampler."""

from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    import jax

type Array = np.ndarray | jax.Array
type Scalar = float | np.floating | Array

# Its square is still a float32.
MAX_RELATIVE_REWARD = 1e18


class StopConfig(NamedTuple):
    """The parameters of the stop rule.

    Attributes:
        target: Stop once a reward reaches this value; the paper's rule.
        n_trials_no_change: Stop after this many consecutive trials without a gain, or after two
            thirds as many if the expected gain is below `tolerance`.
        tolerance: The smallest gain that counts.
    """

    target: float = float("inf")
    n_trials_no_change: float = float("inf")
    tolerance: float = 1e-3


class StopStatus(IntEnum):
    RUNNING = 0
    TARGET = 1
    CONVERGED = 2


class Rescaling(NamedTuple):
    """The affine map from the relative rewards of earlier steps to those of the current step."""

    factor: Scalar = np.float32(1)
    shift: Scalar = np.float32(0)

    def __call__(self, rewards: jax.Array) -> jax.Array:
        return (rewards * self.factor + self.shift).clip(min=-MAX_RELATIVE_REWARD)


class Feedback(NamedTuple):
    """What `N` environments reported since the last step.

    Attributes:
        points: `[N, D]`, each environment's latest trial, ended or not.
        rewards: `[N]`, relative to the best so far, and NaN for a failure.
        done: `[N]`, where a trial ended.
        is_policy_proposal: `[N]`, where that trial was the sampler's last proposal for that
            environment, or the nearest untried point. The initial design and user points are not.
        busy: `[N]`, where a trial is still running.
        rescaling: Applies to the rewards of earlier steps.
        log_work: `[N]`, the log of how much more work a trial took than was estimated.
    """

    points: Array
    rewards: Array
    done: Array
    is_policy_proposal: Array
    busy: Array
    rescaling: Rescaling = Rescaling()
    log_work: Scalar = 0.0


class Sampler[State = Any, Inputs = Any](Protocol):
    """Proposes points. Two samplers are equal, and hash alike, if they compile to one program."""

    def init(self, key: jax.Array, n_envs: int, inputs: Inputs) -> State:
        """Return the state. `inputs` has the arrays that differ between searches of one program."""

    def tell(self, state: State, feedback: Feedback) -> State:
        """Return `state` updated with the results in `feedback`."""

    def ask(self, key: jax.Array, state: State, feedback: Feedback) -> tuple[State, jax.Array]:
        """Return the new state, and points `[N, D]`. Those of busy environments are ignored."""

    def get_expected_gain(self, state: State) -> Scalar:
        """Return the remaining gain in relative reward at the last `ask`; infinite if unknown."""
