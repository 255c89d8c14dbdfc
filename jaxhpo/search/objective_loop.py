"""The loop of `Tuner.optimize`: runs an objective on one or more threads, until a limit."""

import itertools
import logging
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from numbers import Real
from typing import Any, SupportsFloat

from jaxhpo.search.tuner_trial import Trial, to_trial_value
from jaxhpo_envs.errors import JaxhpoError, require_count
from jaxhpo_envs.spaces import Params

type Objective = Callable[[Params], SupportsFloat | Generator[SupportsFloat] | None]
type ExceptionTypes = type[Exception] | Iterable[type[Exception]]

N_TRIALS_NO_CHANGE = 40
_logger = logging.getLogger(__name__)
# Ctrl-C does not interrupt a wait without a timeout on every platform.
_WAIT_SECONDS = 0.5
_END = object()


@dataclass(frozen=True)
class TrialCallbacks:
    """The thread-safe operations of a tuner that the loop needs.

    Attributes:
        finish: Ends a trial with a value, or else as failed with the text of an error.
        requeue: Makes `ask` return a trial again.
        get_training_fraction: An ended trial's training, as a fraction of a complete trial's.
        has_converged: Whether the stop rule holds, counting a pruned trial like any other.
    """

    ask: Callable[[], list[Trial]]
    report: Callable[[Trial, int, SupportsFloat], bool]
    finish: Callable[[Trial, float | None, str | None], None]
    requeue: Callable[[Trial], None]
    get_training_fraction: Callable[[Trial], float]
    has_converged: Callable[[], bool]


class _CaughtError(Exception):
    """Wraps, as its cause, an exception from the objective that `catch` names."""


class _CancelledError(Exception):
    """Ends a generator's trial after another thread was interrupted."""


class ObjectiveLoop:
    """One call of `Tuner.optimize`, whose arguments it validates."""

    def __init__(
        self,
        callbacks: TrialCallbacks,
        fn: Objective,
        n_trials: int | None,
        timeout: float | None,
        early_stop: bool,
        n_jobs: int,
        catch: ExceptionTypes,
    ) -> None:
        if n_trials is not None:
            require_count("n_trials", n_trials)
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise JaxhpoError(f"timeout must be a number of seconds above 0, got {timeout!r}.")
        if not callable(fn):
            raise JaxhpoError(f"fn must be a function of a dict of values, got {fn!r}.")
        self._thread_count = (os.process_cpu_count() or 1) if n_jobs == -1 else n_jobs
        require_count("n_jobs, unless it is -1,", self._thread_count)
        self._catch = tuple(catch) if isinstance(catch, Iterable) else (catch,)
        if not all(isinstance(item, type) and issubclass(item, Exception) for item in self._catch):
            raise JaxhpoError(f"catch must be a tuple of subclasses of Exception, got {catch!r}.")
        self._callbacks, self._fn, self._max_trials = callbacks, fn, n_trials
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._lock = threading.Lock()
        self._started_count = 0
        self._early_stop = early_stop
        # Of this call's trials since the last gain, and of at least the last `N_TRIALS_NO_CHANGE`.
        self._training_fractions: list[float] = []
        self._stop_reason: str | None = None
        # After an error no trial starts. After an interrupt, generators are also closed.
        self._has_error = self._is_interrupted = False

    def run_trials(self) -> str | None:
        """Return the stop reason, or raise an uncaught error, once no trial is running."""
        if self._thread_count == 1:
            self._run_worker()
            return self._stop_reason
        with ThreadPoolExecutor(self._thread_count, "jaxhpo-trial") as pool:
            try:
                # The pool does not join a thread if Ctrl-C interrupts its start.
                with self._lock:
                    futures = [pool.submit(self._run_worker) for _ in range(self._thread_count)]
                while wait(futures, _WAIT_SECONDS).not_done:
                    pass
            except BaseException:
                self._is_interrupted = True
                raise
        for future in futures:
            future.result()
        return self._stop_reason

    def _run_worker(self) -> None:
        trial = None
        try:
            while trial := self._start_trial():
                self._evaluate_trial(trial)
                with self._lock:
                    self._training_fractions.append(self._callbacks.get_training_fraction(trial))
        except Exception:
            self._has_error = True
            raise
        except BaseException:
            self._is_interrupted = True
            raise
        finally:
            # Ctrl-C says nothing about the configuration, so it is proposed again.
            if trial and trial.state == "running":
                self._callbacks.requeue(trial)

    def _start_trial(self) -> Trial | None:
        with self._lock:
            if self._has_error or self._is_interrupted or self._stop_reason:
                return None
            if self._started_count == self._max_trials:
                self._stop_reason = "max_trials"
            elif self._started_count and time.monotonic() >= self._deadline:
                self._stop_reason = "time_budget"
            elif self._early_stop and self._has_converged():
                self._stop_reason = "converged"
            elif trials := self._callbacks.ask():
                self._started_count += 1
                return trials[0]
            else:
                self._stop_reason = "exhausted"
            return None

    def _has_converged(self) -> bool:
        """Return whether the stop rule holds over the training of `N_TRIALS_NO_CHANGE` trials."""
        if len(self._training_fractions) < N_TRIALS_NO_CHANGE:
            return False
        if not self._callbacks.has_converged():
            del self._training_fractions[:-N_TRIALS_NO_CHANGE]
            return False
        return sum(self._training_fractions) >= N_TRIALS_NO_CHANGE

    def _evaluate_trial(self, trial: Trial) -> None:
        try:
            result = self._call_objective(self._fn, dict(trial.params))
            if isinstance(result, Generator):
                result = self._run_generator(trial, result)
            value = to_trial_value(result)
        except _CancelledError:
            self._callbacks.requeue(trial)
        except _CaughtError as wrapper:
            message = self._fail_trial(trial, wrapper.__cause__)
            _logger.warning("Trial %d raised %s", trial.number, message)
        except Exception as error:
            self._fail_trial(trial, error)
            raise
        else:
            if trial.state == "running":
                self._callbacks.finish(trial, value, None)

    def _run_generator(
        self, trial: Trial, generator: Generator[SupportsFloat]
    ) -> SupportsFloat | None:
        """Report each value of `generator` until it ends or is pruned, and return the last."""
        last_value = None
        try:
            for step in itertools.count():
                if (value := self._call_objective(next, generator, _END)) is _END:
                    break
                last_value = value
                if self._callbacks.report(trial, step, value):
                    break
                if self._is_interrupted:
                    raise _CancelledError
        finally:
            self._call_objective(generator.close)
        return last_value

    def _call_objective(self, function: Callable[..., Any], *args: object) -> Any:
        """Return `function(*args)`. The tuner's own errors are `ValueError`s, and never caught."""
        try:
            return function(*args)
        except self._catch as error:
            raise _CaughtError from error

    def _fail_trial(self, trial: Trial, error: BaseException | None) -> str:
        """Return the text of `error`, after failing `trial` unless it was already pruned."""
        message = "".join(traceback.format_exception_only(error)).strip()
        if trial.state == "running":
            self._callbacks.finish(trial, None, message)
        return message
