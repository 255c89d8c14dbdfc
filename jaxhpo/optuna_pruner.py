"""The learned pruner behind Optuna's pruner interface. Its history is derived from the study."""

import copy
import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from jaxhpo.policies import DEFAULT_AGENT
from jaxhpo.policies.curve_pruner import CurvePruner, is_due
from jaxhpo.policies.spec import PolicySpec
from jaxhpo_envs.errors import JaxhpoError, require_count

if TYPE_CHECKING:
    from optuna import Study
    from optuna.trial import FrozenTrial

try:
    from optuna.pruners import BasePruner
    from optuna.trial import TrialState
except ModuleNotFoundError:
    # The error waits for a call, so that `from jaxhpo import *` works without the extra.
    BasePruner = object  # type: ignore[assignment, misc]

# Each takes about 70 kB.
_MAX_SNAPSHOTS = 32


class OptunaPruner(BasePruner):
    """Decides whether the trials of an Optuna study continue, from their reported values.

    Args:
        max_steps: The last step of a complete trial, plus 1. None assumes that of the best complete
            trial.
        agent: The path of weights from `jaxhpo train`, in place of the shipped ones.
    """

    def __init__(self, max_steps: int | None = None, *, agent: str | Path = DEFAULT_AGENT) -> None:
        if BasePruner is object:
            raise JaxhpoError("OptunaPruner needs optuna: install jaxhpo with its [optuna] extra.")
        if max_steps is not None:
            require_count("max_steps", max_steps)
        self.__setstate__((CurvePruner(PolicySpec.load(agent).pruner, max_steps), max_steps))

    def __getstate__(self) -> tuple[CurvePruner, int | None]:
        """Pickle only the weights and `max_steps`; a copy derives the rest from its study."""
        return self._empty_pruner, self._max_steps

    def __setstate__(self, state: tuple[CurvePruner, int | None]) -> None:
        self._empty_pruner, self._max_steps = state
        self._lock = threading.Lock()
        self._histories = weakref.WeakKeyDictionary["Study", _StudyHistory]()

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        """Return whether to prune `trial` at its highest step. `Trial.should_prune` calls this."""
        # Where steps count from 1, `max_steps` is the last one.
        if (step := trial.last_step) is None or step == self._max_steps:
            return False
        sign = -1.0 if study.direction.name == "MAXIMIZE" else 1.0
        with self._lock:
            if study not in self._histories:
                self._histories[study] = _StudyHistory(self._empty_pruner, sign)
            history = self._histories[study]
        if not is_due(step, history.continued_steps.get(trial.number, -1)):
            return False
        states = TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL
        finished_trials = study.get_trials(deepcopy=False, states=states)
        with self._lock:
            pruner = history.update_pruner(finished_trials)
        if pruner.should_prune(*_get_loss_curve(trial, sign)):
            return True
        history.continued_steps[trial.number] = step
        return False


class _StudyHistory:
    """Adds one study's trials to a pruner in the order of their stored completion times.

    A trial can become visible after one that completed later, as when two workers' clocks differ.
    The pruner is then rolled back to a snapshot, so that every process derives the same state.

    Attributes:
        continued_steps: By the number of a running trial, the last step at which it was continued.
    """

    def __init__(self, empty_pruner: CurvePruner, sign: float) -> None:
        self._empty_pruner, self._sign = empty_pruner, sign
        self._trials: list[FrozenTrial] = []
        self._numbers: set[int] = set()
        self.continued_steps: dict[int, int] = {}
        # The pruner after each of the last of `_trials`. None of them is modified again.
        self._snapshots: deque[CurvePruner] = deque(maxlen=_MAX_SNAPSHOTS)

    def update_pruner(self, finished_trials: Sequence[FrozenTrial]) -> CurvePruner:
        """Return a pruner that has seen all `finished_trials`."""
        if len(finished_trials) > len(self._trials):
            new_trials = [trial for trial in finished_trials if trial.number not in self._numbers]
            new_trials += self._roll_back(min(map(_get_completion_key, new_trials)))
            for trial in sorted(new_trials, key=_get_completion_key):
                self._add_trial(trial)
        return self._get_latest_pruner()

    def _get_latest_pruner(self) -> CurvePruner:
        return self._snapshots[-1] if self._snapshots else self._empty_pruner

    def _roll_back(self, key: tuple[datetime, int]) -> list[FrozenTrial]:
        """Remove and return the trials after `key`, or all if no snapshot is that old."""
        removed_trials = []
        while self._trials and (not self._snapshots or _get_completion_key(self._trials[-1]) > key):
            removed_trials.append(self._trials.pop())
            if self._snapshots:
                self._snapshots.pop()
        return removed_trials

    def _add_trial(self, trial: FrozenTrial) -> None:
        pruner = copy.copy(self._get_latest_pruner())
        pruner.add_trial(*_get_loss_curve(trial, self._sign), _get_result(trial, self._sign))
        self._snapshots.append(pruner)
        self._trials.append(trial)
        self._numbers.add(trial.number)
        self.continued_steps.pop(trial.number, None)


def _get_completion_key(trial: FrozenTrial) -> tuple[datetime, int]:
    assert trial.datetime_complete is not None
    return trial.datetime_complete, trial.number


def _get_loss_curve(trial: FrozenTrial, sign: float) -> tuple[list[int], list[float]]:
    steps = sorted(trial.intermediate_values)
    return steps, [sign * trial.intermediate_values[step] for step in steps]


def _get_result(trial: FrozenTrial, sign: float) -> float | None:
    """Return the final loss of `trial`; None unless it is complete, finite and feasible."""
    if trial.state is not TrialState.COMPLETE or not math.isfinite(trial.values[0]):
        return None
    is_feasible = all(violation <= 0 for violation in trial.constraints.values())
    return sign * trial.values[0] if is_feasible else None
