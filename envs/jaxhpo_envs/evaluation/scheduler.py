"""Which fit runs next and which trial ends next. It has no threads and no clock.

In seeded order, trials end by their counted work, as if each had a core of its own, and a verdict
is final only at its trial's turn. Workers run ahead of that order, so their number and speed change
how soon results come but never what they are.
"""

import bisect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.open_trial import JobIndex, OpenTrial
from jaxhpo_envs.evaluation.records import Job, TrialKind

# The first trial of the search is due at 0. Samples run before it, and the defaults right after it.
_DUE_BY_KIND = {TrialKind.SAMPLE: -1.0, TrialKind.DEFAULTS: math.ulp(0.0)}


class RunnableFit(NamedTuple):
    """A fit that can start. Unless it `is_needed`, its trial may be pruned before this step."""

    trial: OpenTrial
    step: Step
    is_needed: bool


type Prioritizer = Callable[[Sequence[RunnableFit]], list[RunnableFit]]


class Scheduler:
    """The open trials of one search, and every job made for it.

    Args:
        is_seeded: Trials end in seeded order, and not as they finish.
        needs_verdicts: A trial in an environment ends only once a verdict has seen all its fits.
        prioritize: Reorders the runnable fits. A trial's later splits can then be deferred for
            long, so that more trials are open, and many are unfinished when time runs out.

    Attributes:
        open_trials: In the order in which they are served.
    """

    def __init__(
        self,
        is_seeded: bool = True,
        needs_verdicts: bool = False,
        prioritize: Prioritizer | None = None,
    ) -> None:
        self.is_seeded, self.prioritize = is_seeded, prioritize
        # The step that asks for a verdict on a first fit is also the one that opens another trial.
        self.needs_verdicts = needs_verdicts or prioritize is not None
        self.open_trials: list[OpenTrial] = []
        self.jobs: JobIndex = {}
        # For each model key, the most iterations that were proposed and when they are due.
        self._largest: dict[Hashable, tuple[int, float]] = {}
        self._work_done = 0.0
        self._models_with_result: set[str] = set()

    @property
    def env_trials(self) -> list[OpenTrial]:
        """The open trials that environments hold."""
        return [trial for trial in self.open_trials if trial.slot is not None]

    @property
    def deferrable_count(self) -> int:
        """The number of `env_trials` whose remaining fits can wait for those of new trials."""
        return sum(bool(trial.path) for trial in self.env_trials) if self.prioritize else 0

    def add_trial(self, trial: OpenTrial) -> None:
        trial.due = _DUE_BY_KIND.get(trial.kind) or self._compute_due(trial)
        bisect.insort(self.open_trials, trial, key=lambda other: other.due)
        trial.update()

    def remove_trial(self, trial: OpenTrial, is_complete: bool = False) -> None:
        self.open_trials.remove(trial)
        if trial.slot is not None:
            self._work_done = max(self._work_done, trial.due)
            if is_complete:
                self._models_with_result.add(trial.spec.model)

    def add_job(self, trial: OpenTrial, job: Job) -> None:
        self.jobs.setdefault((trial.spec.model_key, job.task.step), []).append(job)

    def remove_job(self, trial: OpenTrial, job: Job) -> None:
        """Forget a `job` that was cancelled, so that it can start again."""
        self.jobs[trial.spec.model_key, job.task.step].remove(job)

    def get_sharing_trials(self, trial: OpenTrial) -> list[OpenTrial]:
        """Return the open trials that can use the fits of `trial`, including itself."""
        key = trial.spec.model_key
        return [other for other in self.open_trials if other.spec.model_key == key]

    def awaits_verdict(self, trial: OpenTrial) -> bool:
        """Return whether `trial` has checkpoints that no verdict has seen and that could matter."""
        is_judged = self.needs_verdicts and trial.slot is not None and not trial.stored
        return is_judged and not trial.pruning and trial.judged != trial.progress

    def get_ending_trials(self, is_halted: bool = False) -> list[OpenTrial]:
        """Return the trials in environments that end now. In seeded order that is at most one.

        Once the search `is_halted`, all that have finished end, in any order. In seeded order a
        pruned one does not, as its verdict depends on the trials that end before it.
        """
        trials = self.env_trials[: 1 if self.is_seeded and not is_halted else None]
        finished = [trial for trial in trials if not trial.needs_fits]
        if is_halted:
            return [trial for trial in finished if not (self.is_seeded and trial.pruning)]
        return [trial for trial in finished if not self.awaits_verdict(trial)]

    def get_runnable_fits(self) -> list[RunnableFit]:
        """Return the fits that can start, the most urgent first."""
        fits = list(self._generate_runnable_fits())
        return self.prioritize(fits) if self.prioritize else fits

    def _generate_runnable_fits(self) -> Iterator[RunnableFit]:
        trials = [trial for trial in self.open_trials if trial.needs_fits]
        # Growing samples run one at a time.
        waiting = [trial for trial in trials if trial.kind is TrialKind.SAMPLE][1:]
        speculative = []
        for trial in (trial for trial in trials if trial not in waiting):
            # A trial has nothing to lose against until one of its model is complete.
            can_be_pruned = self.needs_verdicts and trial.slot is not None
            can_be_pruned &= trial.spec.model in self._models_with_result
            for index in range(len(trial.fits), len(trial.steps)):
                step = trial.steps[index]
                if job := trial.find_job(step):
                    if job.fit and job.fit.error:
                        break
                elif not trial.can_start(step):
                    break
                elif not can_be_pruned or index == trial.judged.fit_count:
                    yield RunnableFit(trial, step, True)
                # A verdict on a finished fit comes at once, and a cancellation is not free.
                elif trial.judged.fit_count == len(trial.fits):
                    speculative.append(RunnableFit(trial, step, False))
        yield from speculative

    def _compute_due(self, trial: OpenTrial) -> float:
        key, iterations = trial.spec.model_key, trial.spec.fidelity.fixed_iterations or 0
        largest_iterations, due = self._largest.get(key, (-1, 0.0))
        if iterations <= largest_iterations:
            # An earlier trial's fits give its scores.
            return max(due, self._work_done)
        # The first trial is the best guess, and ends first so that the others can lose to it.
        is_by_work = self.is_seeded and self._largest
        due = self._work_done + trial.work if is_by_work else float(len(self._largest))
        self._largest[key] = iterations, due
        return due
