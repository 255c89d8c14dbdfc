"""A trial in progress: the fits that it has so far, and the outcome that they give."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from jaxhpo_envs.evaluation.fidelity import IterationRule, Step
from jaxhpo_envs.evaluation.fit_specs import FitSpec
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import (
    Fit,
    Job,
    Measurement,
    Task,
    Trial,
    TrialKind,
    TrialState,
)

# The most iterations within this fraction of the best score are chosen, as a refit has more rows.
_ITERATION_TOLERANCE = 1e-3

# Every job of a search, by its spec's `model_key` and its step.
type JobIndex = dict[tuple[Hashable, Step], list[Job]]


@dataclass(frozen=True)
class Candidate:
    """A configuration to evaluate, from whatever source.

    Attributes:
        point: Its coordinates in the unit cube, if it has any.
        parent: The number of the trial that it refines.
        timeout_fraction: Its first fit times out after this fraction of the time left, and its
            other fits wait for that one.
    """

    spec: FitSpec
    kind: TrialKind = TrialKind.SEARCH
    point: np.ndarray | None = None
    parent: int | None = None
    timeout_fraction: float = math.inf


class Progress(NamedTuple):
    """The number of a trial's finished fits, and of the checkpoints of its first split."""

    fit_count: int = 0
    checkpoint_count: int = 0


class Pruning(NamedTuple):
    """A verdict that a trial ends after `fit_count` fits, with `reward` as its estimated score.

    Attributes:
        checkpoint_count: The checkpoints of its first split, if it ends within that fit.
    """

    fit_count: int
    reward: float
    checkpoint_count: int = 0


@dataclass(eq=False)
class OpenTrial:
    """A trial that has not ended.

    Attributes:
        slot: The index of the environment that holds it, if any.
        work: The counted work of one of its fits.
        due: Its position in the order of trials.
        stored: Its outcome in an earlier run, which stands.
        fits: Its finished fits, from the first step on and without gaps.
        path: Its score after each of those that succeeded.
        curve: The iteration and score of each checkpoint of its first split so far.
        judged: The progress that the latest verdict was given on.
        pruning: That verdict, unless it was to continue.
    """

    candidate: Candidate
    problem: Problem
    jobs: JobIndex
    number: int = 0
    slot: int | None = None
    work: float = 0.0
    due: float = 0.0
    stored: Trial | None = None
    fits: list[Fit] = field(default_factory=list)
    path: list[float] = field(default_factory=list)
    curve: list[tuple[int, float]] = field(default_factory=list)
    judged: Progress = field(default_factory=Progress)
    pruning: Pruning | None = None
    _measurements: dict[int, tuple[int | None, list[Measurement]]] = field(default_factory=dict)

    @property
    def spec(self) -> FitSpec:
        return self.candidate.spec

    @property
    def kind(self) -> TrialKind:
        return self.candidate.kind

    @property
    def steps(self) -> Sequence[Step]:
        return self.spec.fidelity.steps

    @property
    def has_all_fits(self) -> bool:
        """Whether its last step has finished, or an earlier one has failed."""
        return len(self.fits) > len(self.path) or len(self.path) == len(self.steps)

    @property
    def needs_fits(self) -> bool:
        return not (self.stored or self.pruning or self.has_all_fits)

    @property
    def progress(self) -> Progress:
        return Progress(len(self.fits), len(self.curve))

    def update(self) -> None:
        """Add the fits that have finished to `fits` and `path`, and the checkpoints to `curve`."""
        self._update_curve()
        while not self.has_all_fits:
            job = self.find_job(self.steps[len(self.fits)])
            if job is None or job.fit is None:
                return
            self.fits.append(job.fit)
            if job.fit.error is None:
                measurements = self.get_measurements(len(self.fits))[1]
                self.path.append(fmean(measurement.value for measurement in measurements))

    def find_job(self, step: Step) -> Job | None:
        """Return the job, finished or not, that gives this trial its score at `step`."""
        count = self.spec.fidelity.fixed_iterations
        for job in self.jobs.get((self.spec.model_key, step), ()):
            scored = job.task.iterations if job.fit is None else job.fit.measurements
            if count is None or count == job.task.fixed_iterations or count in scored:
                return job
        return None

    def get_finished_fits(self) -> Iterator[Fit]:
        """Yield every fit that it could use, also those that finished before an earlier step."""
        for step in self.steps:
            jobs = self.jobs.get((self.spec.model_key, step), ())
            yield from (job.fit for job in jobs if job.fit)

    def can_start(self, step: Step) -> bool:
        """Return False if `step` must wait for the first split's iterations or its duration."""
        waits = self.spec.fidelity.rule is IterationRule.UNTIL_STALL
        waits |= self.candidate.timeout_fraction < math.inf
        return not waits or step.split == 0 or len(self.path) > self.spec.fidelity.sample_count

    def create_task(self, step: Step) -> Task:
        spec = self.spec
        iterations, rule = spec.fidelity.iterations, spec.fidelity.rule
        first_split = self.fits[spec.fidelity.sample_count :][:1]
        if rule is not IterationRule.FIXED and step.split > 0 and first_split:
            iterations, rule = tuple(filter(None, first_split[0].measurements)), IterationRule.FIXED
        return Task(spec.params, step, iterations, rule, spec.preprocessing_key, spec.reuse_key)

    def create_outcome(self) -> Trial | None:
        """Return how it would end now, or None if it needs more fits."""
        if self.stored or self.needs_fits:
            return self.stored
        return self.create_partial_outcome(*self.pruning or (len(self.fits),))

    def create_partial_outcome(
        self, fit_count: int, reward: float | None = None, checkpoint_count: int = 0
    ) -> Trial:
        """Return it as the fields of a `Pruning` leave it: pruned, if it has more steps."""
        candidate, params, path = self.candidate, self.spec.params, self.path[:fit_count]
        create_trial = functools.partial(
            Trial, self.number, point=candidate.point, parent=candidate.parent, kind=self.kind
        )
        if fit_count > len(path):
            fit = self.fits[fit_count - 1]
            state = TrialState.TIMED_OUT if fit.timed_out else TrialState.FAILED
            return create_trial(params, state, error=fit.error, exception=fit.exception)
        reward = path[-1] if reward is None else reward
        has_split = fit_count > self.spec.fidelity.sample_count
        curve = self.curve[: None if has_split else checkpoint_count]
        create_trial = functools.partial(create_trial, path=path, curve=curve)
        if curve and not has_split:
            scoring, score = self.problem.scoring, curve[-1][1]
            scores = {scoring.objective or next(iter(scoring.scorers)): score}
            sample = Measurement(score, scores, {}, 0.0, 0.0)
            return create_trial(params, TrialState.PRUNED, reward, sample=sample)
        if not fit_count:
            return create_trial(params, TrialState.PRUNED, reward)
        iterations, measurements = self.get_measurements(fit_count)
        if self.spec.fidelity.rule is not IterationRule.FIXED and iterations is not None:
            params = params | {str(self.spec.iterations_name): iterations}
        if self.steps[fit_count - 1].n_rows is not None:
            return create_trial(params, TrialState.PRUNED, reward, sample=measurements[0])
        if fit_count < len(self.steps):
            return create_trial(params, TrialState.PRUNED, reward, measurements)
        return create_trial(params, TrialState.COMPLETE, path[-1], measurements)

    def get_scored_fits(self, fit_count: int) -> list[Fit]:
        """Return the fits behind its score after `fit_count` fits: one sample, or the splits."""
        return self.fits[min(self.spec.fidelity.sample_count, fit_count - 1) : fit_count]

    def get_measurements(self, fit_count: int) -> tuple[int | None, list[Measurement]]:
        """Return its iterations after `fit_count` fits, and the scored fits' measurements there."""
        if fit_count not in self._measurements:
            fits = self.get_scored_fits(fit_count)
            iterations = self._choose_iterations(fits)
            measurements = [fit.measurements[iterations] for fit in fits]
            self._measurements[fit_count] = iterations, self._tune_decision(measurements)
        return self._measurements[fit_count]

    def _update_curve(self) -> None:
        """It stays if the fit is cancelled, and is the same in a fit shared with a larger trial."""
        if job := self.find_job(Step(0)):
            limit = self.spec.fidelity.fixed_iterations or math.inf
            checkpoints = job.fit.checkpoints if job.fit else job.checkpoints
            curve = [(i, score) for i, _, score in checkpoints if i < limit and score is not None]
            self.curve = max(self.curve, curve, key=len)

    def _choose_iterations(self, fits: Sequence[Fit]) -> int | None:
        fidelity = self.spec.fidelity
        if fidelity.rule is IterationRule.FIXED:
            return fidelity.fixed_iterations
        totals = {
            count: sum(fit.measurements[count].smooth_score for fit in fits)
            for count in fits[0].measurements
            if all(count in fit.measurements for fit in fits)
        }
        best = max(totals, key=totals.__getitem__)
        if fidelity.rule is IterationRule.UNTIL_STALL:
            return best
        can_overfit = self.problem.models[self.spec.model].problem.family.supports_early_stopping
        min_total = totals[best] - _ITERATION_TOLERANCE * abs(totals[best])
        return [count for count in totals if totals[count] >= min_total or not can_overfit][-1]

    def _tune_decision(self, measurements: list[Measurement]) -> list[Measurement]:
        tuner = self.problem.decision_tuner
        summaries = [measurement.decision_summary for measurement in measurements]
        if tuner is None or any(summary is None for summary in summaries):
            return measurements
        decision, scores = tuner.choose(summaries)
        pairs = zip(measurements, scores, strict=True)
        return [measurement.rescore(score, decision) for measurement, score in pairs]
