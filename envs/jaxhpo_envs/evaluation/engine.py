"""One search's trials: opens them, runs their fits, and records them as they end."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from jaxhpo_envs.evaluation.budget import TimeBudget
from jaxhpo_envs.evaluation.dispatcher import Dispatcher
from jaxhpo_envs.evaluation.fidelity import IterationRule, Step
from jaxhpo_envs.evaluation.fitter import Fitter
from jaxhpo_envs.evaluation.interrupts import defer_interrupts
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.open_trial import Candidate, OpenTrial
from jaxhpo_envs.evaluation.records import Job, Task, Trial, TrialKind, TrialState
from jaxhpo_envs.evaluation.retention import Retention
from jaxhpo_envs.evaluation.scheduler import Scheduler
from jaxhpo_envs.pools.jobs import create_private_directory

_POLL_SECONDS = 0.1
# The fraction of the time left that a fit on a sample may take, once a smaller one has a model.
_SAMPLE_TIME_FRACTION = 0.7
# The states of a trial that may get further in a later run, unless it ended in seeded order.
_UNFINISHED = TrialState.RUNNING, TrialState.PRUNED


class Engine:
    """Runs candidates as trials, on the pool of `retention.costs`.

    Args:
        retention: Its `store` has the earlier runs of this search, and gets all that this one does.
        timeout: The seconds that one fit may take; None adapts to the table and the other fits.
        max_time_fractions: By model name, a limit on the fraction of the time left for one fit.
        estimate_finalization_seconds: Returns the time to reserve, given the best complete trial.
        on_progress: Called periodically, by the thread that waits for trials.

    Attributes:
        condition: Guards the scheduler and the open trials.
        trials: The counted trials that have ended, in that order.
        best: The complete one with the highest score.
        defaults: The trial of the estimator's own values, once it is complete.
        is_out_of_time, error: Why the engine has halted. The error is to be raised again.
    """

    def __init__(
        self,
        models: ModelSet,
        retention: Retention,
        scheduler: Scheduler | None = None,
        budget: TimeBudget | None = None,
        *,
        timeout: float | None = None,
        max_time_fractions: Mapping[str, float] | None = None,
        estimate_finalization_seconds: Callable[[Trial], float] | None = None,
        on_progress: Callable[[Engine], None] | None = None,
    ) -> None:
        self.models, self.problem, self.space = models, models.problem, models.space
        self.retention, self.costs, self._store = retention, retention.costs, retention.store
        self.scheduler, self.budget = scheduler or Scheduler(), budget or TimeBudget()
        self._timeout, self._on_progress = timeout, on_progress
        self._max_time_fractions = max_time_fractions or {}
        self._estimate_finalization_seconds = estimate_finalization_seconds
        self.dispatcher = Dispatcher(
            self.scheduler,
            models,
            self.costs.pool,
            self.budget.clock,
            self._create_task,
            self._add_fit,
        )
        self.condition = self.dispatcher.condition
        self.trials: list[Trial] = []
        self.best: Trial | None = None
        self.is_out_of_time = False
        self.error: BaseException | None = None
        self._needs_samples = self.budget.is_limited and retention.cache.trial_count > 0

        stored = self._store.trials()
        self.defaults = next((trial for trial in stored if trial.kind is TrialKind.DEFAULTS), None)
        self._stored_trials = {trial.number: trial for trial in stored if trial.kind.is_counted}
        self._stored_jobs: dict[tuple[TrialKind, int], list[Job]] = defaultdict(list)
        for kind, number, job in self._store.jobs():
            self._stored_jobs[_get_job_key(kind, number)].append(job)
        refined = {trial.number for trial in stored if trial.kind is TrialKind.REFINEMENT}
        self._numbers = (number for number in itertools.count() if number not in refined)

    @contextlib.contextmanager
    def run_workers(self) -> Iterator[Engine]:
        """Run the submitted trials until the block ends. The first Ctrl-C only sets `error`."""
        retention, is_local = self.retention, self.costs.pool.shared_cores > 0
        with create_private_directory() as directory:
            fitter = Fitter(
                self.problem,
                expects_reuse=any(f.expects_reuse for f in self.models.factories.values()),
                returns_predictions=retention.needs_predictions,
                max_model_bytes=retention.cache.capacity // 2,
                model_directory=directory if is_local else None,
                calibrates_margins=retention.calibrates_margins,
            )
            with (
                self.dispatcher.run_workers(fitter),
                defer_interrupts(lambda: setattr(self, "error", KeyboardInterrupt())),
            ):
                yield self

    @property
    def is_halted(self) -> bool:
        return self.is_out_of_time or self.error is not None

    @property
    def stored_points(self) -> list[np.ndarray]:
        """What earlier runs proposed, in order."""
        return [trial.point for trial in self._stored_trials.values() if trial.point is not None]

    @property
    def spare_seconds(self) -> float:
        """The time until the deadline, less that for refitting the defaults."""
        return self.budget.seconds_left - self.costs.estimate_refit_seconds(self.defaults)

    def submit_point(self, point: np.ndarray, slot: int) -> OpenTrial:
        """Open a trial of `point` for the environment with the index `slot`."""
        spec = self.models.create_spec(self.space.decode(point))
        return self.submit(Candidate(spec, point=point.copy()), slot)

    def submit(self, candidate: Candidate, slot: int | None = None) -> OpenTrial:
        """Open a trial of `candidate`. Without a `slot`, it ends as soon as it has finished."""
        with self.condition:
            work = self.costs.count_work(candidate.spec)
            trial = OpenTrial(candidate, self.problem, self.scheduler.jobs, 0, slot, work)
            if candidate.kind is TrialKind.SEARCH:
                trial.number = next(self._numbers)
                if (stored := self._stored_trials.get(trial.number)) is None:
                    self._store.put_trials(
                        [Trial(trial.number, trial.spec.params, point=candidate.point)]
                    )
                elif _is_final(stored):
                    trial.stored = stored
            elif candidate.kind.is_counted:
                trial.number = next(n for n in self._numbers if n not in self._stored_trials)
            elif candidate.kind is TrialKind.DEFAULTS and self.defaults:
                return trial
            self._restore_jobs(trial)
            self.scheduler.add_trial(trial)
            if self._needs_samples and slot is not None:
                self._submit_samples(trial)
            self._end_unattended_trial(trial)
            self.condition.notify_all()
            return trial

    def wait_until(self, predicate: Callable[[], object]) -> bool:
        """Return True once `predicate` holds, or False once the engine has halted."""
        with self.condition:
            while not self._check_halted():
                self._report_progress()
                if predicate():
                    return True
                self._wait()
        return False

    def notify(self) -> None:
        """Make `wait_until` test its predicate now."""
        with self.condition:
            self.condition.notify_all()

    def end_trials(self) -> list[tuple[OpenTrial, Trial]]:
        """End the environments' trials that can end now, and return each with its outcome."""
        with self.condition:
            is_final = not (self.is_halted and self.scheduler.is_seeded)
            trials = self.scheduler.get_ending_trials(self.is_halted)
            return [(trial, self._end_trial(trial, is_final)) for trial in trials]

    def cancel_unused_fits(self, trial: OpenTrial) -> None:
        """Cancel the running fits of `trial`, unless another open trial shares them."""
        is_shared = any(other is not trial for other in self.scheduler.get_sharing_trials(trial))
        # A fit without checkpoints could be cancelled only by killing its worker.
        if (trial.spec.fidelity.iterations or trial.curve) and not is_shared:
            self.dispatcher.cancel_fits(lambda other: other.spec.model_key == trial.spec.model_key)

    def wait_for_trials(self) -> list[tuple[OpenTrial, Trial]]:
        """Return `end_trials()` once there are any. It raises `error`, and gives no verdicts."""
        self.wait_until(self.scheduler.get_ending_trials)
        if self.error:
            raise self.error
        return self.end_trials()

    def wait_for_unattended_trials(self) -> None:
        """Wait until all open trials have ended. No environment may hold one."""
        self.wait_until(lambda: not self.scheduler.open_trials)

    def end_search(self, keeps_provisional: bool) -> None:
        """Abandon the search's open trials, and add those of earlier runs that did not recur.

        Under a scheduler that defers splits, those with a finished one are recorded as pruned.

        Args:
            keeps_provisional: Also those that ended out of seeded order. Without them, a search
                that has stopped by itself is as if it had never been interrupted.
        """
        with self.condition:
            if self.is_halted:
                self.end_trials()
            self.retention.end_search(self.scheduler.open_trials, self.is_halted)
            for artifacts in self.retention.abandoned if self.scheduler.prioritize else ():
                if artifacts.trial.kind.is_counted:
                    self._store.put_trials([artifacts.trial])
                    self._add_result(artifacts.trial)
            self._abandon_trials(lambda trial: trial.kind is not TrialKind.DEFAULTS)
            self._estimate_finalization_seconds, self.is_out_of_time = None, False
            numbers = {trial.number for trial in self.trials}
            for trial in self._stored_trials.values():
                if trial.state is TrialState.RUNNING or trial.number in numbers:
                    continue
                if keeps_provisional or _is_final(trial):
                    self._add_result(trial)
                else:
                    self._store.put_trials([Trial(trial.number, trial.params, point=trial.point)])

    def _get_search_seconds(self) -> float:
        """Return the time until fits must stop, for the finalization to end by the deadline."""
        if not self.budget.is_limited:
            return math.inf
        trials = [t for t in self.scheduler.open_trials if t.kind is not TrialKind.DEFAULTS]
        seconds = self.budget.seconds_left - self.retention.estimate_closing_seconds(trials)
        # A trial that has finished behind a slow one can still win, and then needs its refit.
        outcomes = [self.best, *(trial.create_outcome() for trial in trials if trial.has_all_fits)]
        if not (complete := [trial for trial in outcomes if trial and trial.is_complete]):
            return seconds
        estimate = self._estimate_finalization_seconds
        # Only a refit may take the time that the first two trials need.
        if estimate is None or any(trial.number < 2 for trial in self.scheduler.env_trials):
            estimate = self.costs.estimate_refit_seconds
        return min(seconds, self.spare_seconds - estimate(max(complete, key=lambda t: t.reward)))

    def _check_halted(self) -> bool:
        self.error = self.error or self.dispatcher.error
        self.is_out_of_time = self.is_out_of_time or self._get_search_seconds() <= 0
        return self.is_halted

    def _wait(self) -> None:
        self.condition.wait(max(0.0, min(_POLL_SECONDS, self._get_search_seconds())))

    def _report_progress(self) -> None:
        if self._on_progress:
            self._on_progress(self)

    def _submit_samples(self, first: OpenTrial) -> None:
        """Run `first` on growing samples too, in case time ends before any trial does."""
        self._needs_samples = False
        steps, factory = self.problem.get_fallback_steps(), self.models.factories[first.spec.model]
        # A fit that chooses its iterations ends in time once its rows are encoded.
        count = None if first.spec.fidelity.rule is IterationRule.FIXED else 1
        for index, step in enumerate(steps[:count]):
            spec = factory.create_sample_spec(first.spec, step, len(steps) - index)
            if step not in first.steps or spec.params != first.spec.params:
                fraction = _SAMPLE_TIME_FRACTION if index else math.inf
                self.submit(Candidate(spec, TrialKind.SAMPLE, timeout_fraction=fraction))

    def _restore_jobs(self, trial: OpenTrial) -> None:
        """Give `trial` the fits that an earlier run made for it."""
        stored, spec = self._stored_trials.get(trial.number), trial.spec
        has_ended = stored is not None and (_is_final(stored) or stored.state not in _UNFINISHED)
        if trial.kind is TrialKind.SAMPLE:
            return
        if not (has_ended or self.retention.can_resume_unfinished_trials()):
            return
        for job in self._stored_jobs[_get_job_key(trial.kind, trial.number)]:
            is_same = job.task.params == spec.params
            is_same = is_same and set(job.task.iterations) <= set(spec.fidelity.iterations)
            if job.fit and (is_same or trial.kind is not TrialKind.REFINEMENT):
                self.scheduler.add_job(trial, job)
                self.costs.add_fit(spec, job.task, job.fit)

    def _create_task(self, trial: OpenTrial, step: Step, thread_count: int) -> tuple[Task, float]:
        """Return the task of `step` with its part of the time left, and its timeout."""
        task, spec = trial.create_task(step), trial.spec
        # The cores of the defaults and the samples will soon be this fit's too.
        trial_count = sum(other.kind.is_counted for other in self.scheduler.open_trials)
        thread_count = max(thread_count, self.costs.pool.shared_cores // max(trial_count, 1))
        fraction = self.costs.get_time_fraction(spec, task, thread_count)
        fraction = min(fraction, self._max_time_fractions.get(spec.model, math.inf))
        min_score = self.retention.get_min_score_to_cache(trial, step)
        task = replace(task, seconds=fraction * self.spare_seconds, min_score_to_cache=min_score)
        timeout = self._timeout or self.costs.get_default_timeout(spec)
        if step.split == 0 and trial.candidate.timeout_fraction < math.inf:
            timeout = min(timeout, trial.candidate.timeout_fraction * self.budget.seconds_left)
        return task, max(timeout, math.ulp(1.0))

    def _add_fit(self, trial: OpenTrial, job: Job) -> None:
        assert job.fit
        self.costs.add_fit(trial.spec, job.task, job.fit)
        # The defaults may only have lacked time, which the next run may have.
        if not (trial.kind is TrialKind.DEFAULTS and job.fit.error):
            self._store.put_job(trial.kind, trial.number, job)
        self.retention.add_fit(trial, job.fit, self.budget.seconds_left)
        for other in self.scheduler.get_sharing_trials(trial):
            other.update()
            self._end_unattended_trial(other)
        if trial.kind is TrialKind.SAMPLE and job.fit.timed_out:
            self._abandon_trials(lambda other: other.kind is TrialKind.SAMPLE and not other.path)
        self.retention.update(self.scheduler.open_trials)
        self.retention.release(trial, self.scheduler.open_trials)

    def _end_unattended_trial(self, trial: OpenTrial) -> None:
        """A sample stays open, as a fallback, until a complete trial has a model."""
        if trial.slot is None and trial.has_all_fits and trial.kind is not TrialKind.SAMPLE:
            self._end_trial(trial, is_final=True)

    def _end_trial(self, trial: OpenTrial, is_final: bool) -> Trial:
        outcome = trial.create_outcome()
        assert outcome is not None
        self.scheduler.remove_trial(trial, outcome.is_complete)
        self.cancel_unused_fits(trial)
        self.condition.notify_all()
        if not trial.stored and (trial.kind.is_counted or outcome.is_complete):
            outcome = replace(
                self.retention.rescore(trial, outcome), history={"is_settled": is_final}
            )
            self._store.put_trials([outcome])
            self.retention.add_trial(trial, outcome)
        if trial.kind.is_counted:
            self._add_result(outcome)
        elif outcome.is_complete:
            self.defaults = outcome
        if self.retention.cache.top_trials:
            self._abandon_trials(lambda other: other.kind is TrialKind.SAMPLE)
        self.retention.release(trial, self.scheduler.open_trials)
        return outcome

    def _abandon_trials(self, predicate: Callable[[OpenTrial], bool]) -> None:
        for trial in list(filter(predicate, self.scheduler.open_trials)):
            self.scheduler.remove_trial(trial)
        self.dispatcher.cancel_fits(predicate)

    def _add_result(self, trial: Trial) -> None:
        self.trials.append(trial)
        if trial.is_complete:
            self.retention.add_stored_trial(trial)
            # Among equal scores the first proposed wins, as in scikit-learn.
            best = self.best
            if best is None or (trial.reward, -trial.number) > (best.reward, -best.number):
                self.best = trial


def _get_job_key(kind: TrialKind, number: int) -> tuple[TrialKind, int]:
    """A refinement can get another number in a later run, so only its configuration names it."""
    return kind, number if kind is TrialKind.SEARCH else 0


def _is_final(trial: Trial) -> bool:
    """Return whether `trial` ended in seeded order. Any other is judged again from its fits."""
    return trial.state is not TrialState.RUNNING and bool(trial.history.get("is_settled"))
