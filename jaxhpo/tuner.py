"""Ask, report and tell, for any objective."""

import functools
import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np

from jaxhpo.policies import DEFAULT_AGENT
from jaxhpo.policies.protocol import StopConfig, StopStatus
from jaxhpo.policies.pruned_rewards import estimate_pruned_reward
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.objective_loop import (
    N_TRIALS_NO_CHANGE,
    ExceptionTypes,
    Objective,
    ObjectiveLoop,
    TrialCallbacks,
)
from jaxhpo.search.trial_proposer import EVENTS_PER_CHECKPOINT, Event, TrialProposer
from jaxhpo.search.trial_pruner import TrialPruner
from jaxhpo.search.tuner_trial import Trial, to_reported_value, to_step, to_trial_value
from jaxhpo.storage.tuner_study import TunerStudy
from jaxhpo_envs.errors import JaxhpoError, NoResultError, create_unknown_name_error, require_count
from jaxhpo_envs.spaces import Categorical, Float, Int, Params, as_space

__all__ = ["Categorical", "Float", "Int", "JaxhpoError", "NoResultError", "Trial", "Tuner"]

_SIGNS = {"maximize": 1.0, "minimize": -1.0}
_STOP = StopConfig(n_trials_no_change=N_TRIALS_NO_CHANGE, tolerance=1e-4)


class Tuner:
    """Proposes configurations, prunes their trials, and learns from results in any order.

    Threads may share it.

    Args:
        space: A dict of `Float`, `Int`, `Categorical`, lists or scipy distributions, or a list of
            such dicts.
        direction: "minimize" or "maximize".
        seed: The same seed and the same calls give the same trials.
        max_steps: The last step of a complete trial, plus 1. None infers it from complete trials.
        agent: The search policy, or the path of weights, which also supply the pruner.
        n_envs: The number of trials that the policy follows at once. More can be asked for.
        start: Configurations to propose first.
        storage: A study's directory. The tuner resumes the study that it holds, and first returns
            again the trials that never ended.
    """

    def __init__(
        self,
        space: Any,
        direction: str = "minimize",
        seed: int | None = None,
        *,
        max_steps: int | None = None,
        agent: str | Path = DEFAULT_AGENT,
        n_envs: int = 8,
        start: Iterable[Mapping[str, Any]] = (),
        storage: str | Path | None = None,
    ) -> None:
        if direction not in _SIGNS:
            raise create_unknown_name_error("direction", direction, _SIGNS)
        if max_steps is not None:
            require_count("max_steps", max_steps)
        self.space = as_space(space)
        self.trials: list[Trial] = []
        self.stop_reason: str | None = None
        self._sign, self._max_steps, self._is_grid = _SIGNS[direction], max_steps, agent == "grid"
        self._pruner = TrialPruner(PolicySpec.load(agent).pruner, max_steps, self._sign)
        self._create_policy = functools.partial(
            TrialProposer, str(agent), self.space, n_envs, seed, _STOP
        )
        # Checks the arguments before a study is created.
        self._create_policy()
        self._lock = threading.RLock()
        self._enqueued: deque[tuple[Params, np.ndarray]] = deque()
        self._best_trial: Trial | None = None
        self._requeued_trials: deque[Trial] = deque()
        # The trials whose training may restart from an earlier step, until their next report.
        self._restartable_numbers: set[int] = set()
        self._study: TunerStudy | None = None
        self._stored_events: list[Event] = []
        self._stored_checkpoint: dict[str, np.ndarray] = {}
        if storage is not None:
            self._resume_study(TunerStudy(Path(storage), self.space, direction))
        for params in start:
            self.enqueue(params)

    def enqueue(self, params: Mapping[str, Any]) -> None:
        """Make `ask` return exactly `params` next, unless they were already proposed."""
        point = self.space.encode(params)
        with self._lock:
            if self._policy.proposer.history.add(dict(params)):
                self._enqueued.append((dict(params), point))

    def add(self, params: Mapping[str, Any], value: SupportsFloat | None) -> Trial:
        """Record the known `value` of `params`, and return the finished trial."""
        point, value = self.space.encode(params), to_trial_value(value)
        with self._lock:
            self._policy.proposer.history.add(dict(params))
            trial = self._create_trial(dict(params), point)
            self.tell(trial, value)
        return trial

    def ask(self, n: int = 1) -> list[Trial]:
        """Return `n` untried configurations, or fewer if the space is exhausted."""
        require_count("n", n, minimum=0)
        trials: list[Trial] = []
        with self._lock:
            while len(trials) < n:
                if self._requeued_trials:
                    requeued = self._requeued_trials.popleft()
                    trials += [requeued] if requeued.state == "running" else []
                elif self._enqueued:
                    trials.append(self._create_trial(*self._enqueued.popleft()))
                elif proposal := self._policy.propose_trial(len(self.trials)):
                    trials.append(self._create_trial(*proposal, is_proposed=True))
                else:
                    break
        return trials

    def report(self, trial: Trial, step: SupportsIndex, value: SupportsFloat) -> bool:
        """Record an intermediate value of a running trial, and decide whether it continues.

        Args:
            trial: A trial from `ask`.
            step: Counts from 0, and exceeds the trial's last step. The first report after a restart
                may go back, and replaces the values from `step` on.
            value: The objective so far. NaN or an infinity counts as the worst value.

        Returns:
            True if the trial is now pruned, and so takes no further report and no tell.
        """
        step, value = to_step(step, self._max_steps), to_reported_value(value)
        with self._lock:
            trial = self._get_running_trial(trial)
            is_restart = trial.last_step is not None and step <= trial.last_step
            if is_restart and trial.number not in self._restartable_numbers:
                raise JaxhpoError(
                    f"step must exceed {trial.last_step}, the last that trial {trial.number}"
                    f" reported, got {step}."
                )
            if self._study:
                self._study.write_report(trial.number, step, value)
            while trial.last_step is not None and step <= trial.last_step:
                trial.reported_values.popitem()
            trial.reported_values[step] = value
            self._restartable_numbers.discard(trial.number)
            if is_pruned := self._pruner.judge_report(trial, step):
                self._end_trial(trial, "pruned", self._estimate_pruned_reward(trial))
            return is_pruned

    def tell(self, trial: Trial, value: SupportsFloat | None) -> None:
        """Record the `value` of `trial`. None, NaN or an infinity marks it as failed."""
        self._finish_trial(trial, to_trial_value(value), None)

    def optimize(
        self,
        fn: Objective,
        n_trials: int | None = None,
        timeout: float | None = None,
        *,
        early_stop: bool = True,
        n_jobs: int = 1,
        catch: ExceptionTypes = (),
    ) -> Trial:
        """Ask, call `fn(params)` and tell until a limit, which `stop_reason` then names.

        Args:
            fn: Maps a dict of values to a number, or None for a failure. A generator yields each
                step's value, and its last is the result; it is closed if its trial is pruned.
            n_trials: The maximum number of trials in this call.
            timeout: The seconds after which no further trial starts.
            early_stop: Also stop once trials no longer improve the best value. A grid never does.
            n_jobs: The number of threads that run trials, or -1 for one on each core.
            catch: The exceptions from `fn` that only fail their trial. Others are also raised.

        Returns:
            The best complete trial.
        """
        callbacks = TrialCallbacks(
            self.ask,
            self.report,
            self._finish_trial,
            self._requeue_trial,
            self._get_training_fraction,
            self._has_converged,
        )
        loop = ObjectiveLoop(callbacks, fn, n_trials, timeout, early_stop, n_jobs, catch)
        if not (early_stop or n_trials or timeout or self.space.is_finite or self._is_grid):
            raise JaxhpoError("Without early stop, give n_trials or a timeout.")
        self.stop_reason = None
        self.stop_reason = loop.run_trials()
        return self.best_trial

    @property
    def best_trial(self) -> Trial:
        """The complete trial with the best value. Raises `NoResultError` if there is none."""
        if self._best_trial is None:
            errors = [trial.error for trial in self.trials if trial.error]
            details = f" The last error was {errors[-1]}" if errors else ""
            raise NoResultError(f"No trial has completed yet.{details}")
        return self._best_trial

    @property
    def best_params(self) -> Params:
        """The configuration of `best_trial`."""
        return dict(self.best_trial.params)

    @property
    def best_value(self) -> float:
        """The value of `best_trial`."""
        value = self.best_trial.value
        assert value is not None
        return value

    def close(self) -> None:
        """Release the study for another tuner, as garbage collection of this one also does."""
        with self._lock:
            if self._study:
                self._study.close()

    def _resume_study(self, study: TunerStudy) -> None:
        self._study = study
        weakref.finalize(self, study.close)
        self.trials, self._stored_events = study.load_trials(self._sign)
        self._stored_checkpoint = study.read_checkpoint()
        for event in self._stored_events:
            if event.reward is not None:
                self._record_ended_trial(self.trials[event.number])
        for trial in reversed(self.trials):
            if trial.state == "running":
                self._requeue_trial(trial)

    @functools.cached_property
    def _policy(self) -> TrialProposer:
        """Resumed on first use, so that reading a study's results does not load JAX."""
        policy = self._create_policy()
        policy.resume_events(self._stored_events, self._stored_checkpoint)
        return policy

    def _save_checkpoint_if_due(self) -> None:
        study = self._study
        if study and study.event_count - self._policy.checkpoint_index >= EVENTS_PER_CHECKPOINT:
            study.write_checkpoint(self._policy.create_checkpoint(study.event_count))

    def _create_trial(self, params: Params, point: np.ndarray, is_proposed: bool = False) -> Trial:
        trial = Trial(len(self.trials), params, point=point)
        if self._study:
            self._study.write_ask(trial, is_proposed)
        self.trials.append(trial)
        try:
            self._save_checkpoint_if_due()
        except BaseException:
            self._requeue_trial(trial)
            raise
        return trial

    def _requeue_trial(self, trial: Trial) -> None:
        with self._lock:
            self._requeued_trials.appendleft(trial)
            self._restartable_numbers.add(trial.number)
            self._pruner.discard_curve(trial)

    def _get_running_trial(self, trial: Trial) -> Trial:
        """Return this tuner's record of `trial`, which is a copy if it was in another process."""
        is_known = isinstance(trial, Trial) and 0 <= trial.number < len(self.trials)
        if not (is_known and np.array_equal(self.trials[trial.number].point, trial.point)):
            raise JaxhpoError(f"{trial!r} is not a trial of this tuner.")
        trial = self.trials[trial.number]
        if trial.state == "pruned":
            raise JaxhpoError(
                f"Trial {trial.number} was pruned at step {trial.last_step}, where report returned"
                " True. It takes no further report and no tell."
            )
        if trial.state != "running":
            raise JaxhpoError(f"Trial {trial.number} was already told.")
        return trial

    def _finish_trial(self, trial: Trial, value: float | None, error: str | None) -> None:
        with self._lock:
            trial = self._get_running_trial(trial)
            if value is None:
                self._end_trial(trial, "failed", math.nan, error)
            else:
                self._end_trial(trial, "complete", self._sign * value)

    def _end_trial(self, trial: Trial, state: str, reward: float, error: str | None = None) -> None:
        # Resuming can be slow or interrupted, so it precedes every change.
        policy, score = self._policy, self._sign * reward
        if self._study:
            self._study.write_tell(trial.number, state, score, error)
        trial.value = score if state == "complete" else None
        trial.state, trial.error = state, error
        self._record_ended_trial(trial)
        policy.tell_reward(trial.number, trial.point, reward)
        self._save_checkpoint_if_due()

    def _record_ended_trial(self, trial: Trial) -> None:
        self._pruner.add_trial(trial)
        if trial.value is not None and self._sign * trial.value > self._get_best_reward():
            self._best_trial = trial

    def _get_best_reward(self) -> float:
        return -math.inf if self._best_trial is None else self._sign * self.best_value

    def _estimate_pruned_reward(self, trial: Trial) -> float:
        """Return at most the best reward, as the stop rule would take a higher one for a gain."""
        incumbent_values = self._best_trial.reported_values if self._best_trial else {}
        return estimate_pruned_reward(
            trial.reported_values, incumbent_values, self._get_best_reward(), self._sign
        )

    def _get_training_fraction(self, trial: Trial) -> float:
        with self._lock:
            return self._pruner.get_training_fraction(trial)

    def _has_converged(self) -> bool:
        with self._lock:
            # A grid and the user's own configurations all run.
            may_stop = not (self._is_grid or self._enqueued)
            return may_stop and self._policy.proposer.check_stop() is StopStatus.CONVERGED
