"""The records that pass from the engine to a worker, back, and on to a study."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from jaxhpo_envs.evaluation.fidelity import Fidelity, IterationRule, Step
from jaxhpo_envs.pools.results import SerializedResult
from jaxhpo_envs.scoring.values import Scores
from jaxhpo_envs.spaces import Params


class Checkpoint(NamedTuple):
    """A fit after `iteration` trees, rounds or epochs.

    Attributes:
        loss: The validation log-loss or squared error, which shows when the fit has stalled.
        score: The search's own metric. It is measured only on the first split.
    """

    iteration: int
    loss: float
    score: float | None = None


@dataclass(frozen=True)
class Task:
    """One fit for a worker.

    Attributes:
        iterations, rule: As in `Fidelity`. Under a fixed rule all but the last are optional.
        preprocessing_key, reuse_key: As in `FitSpec`.
        seconds: A fit that chooses its own iterations stops at about this time.
        min_score_to_cache: The worker returns the model if its score is at least this.
    """

    params: Params
    step: Step
    iterations: Sequence[int] = ()
    rule: IterationRule = IterationRule.FIXED
    preprocessing_key: Hashable = None
    reuse_key: Hashable = None
    seconds: float = math.inf
    min_score_to_cache: float = math.inf

    @property
    def fixed_iterations(self) -> int | None:
        return Fidelity((self.step,), tuple(self.iterations), self.rule).fixed_iterations


@dataclass(frozen=True, slots=True)
class Measurement:
    """One model's scores on one split.

    Attributes:
        value: The score that steers the search.
        model_bytes, row_seconds: The model's size and its time to predict a row, where they can
            be large and are known.
        decision_summary, log_loss: Under a `DecisionTuner`, what chooses the decision, and what
            chooses among iterations and near ties.
        decision: The tuned decision that `value` is at, once the trial has chosen one.
        cpu_fit_seconds: For a batched fit on a GPU, an estimate of its time on one CPU core.
    """

    value: float
    valid: Scores
    train: Scores
    fit_seconds: float
    score_seconds: float
    threads: int = 1
    model_bytes: int = 0
    row_seconds: float = 0.0
    decision_summary: np.ndarray | None = None
    log_loss: float | None = None
    decision: float | None = None
    cpu_fit_seconds: float | None = None

    @property
    def smooth_score(self) -> float:
        """What chooses among iterations, as a metric of labels can stay flat for many."""
        return self.value if self.log_loss is None else -self.log_loss

    def rescore(self, value: float, decision: float | None) -> Measurement:
        """Returns a copy whose only score is `value`, at `decision`."""
        scored = replace(self, value=value, valid=dict.fromkeys(self.valid, value))
        return replace(scored, decision=decision, decision_summary=None)


@dataclass(eq=False, slots=True)
class Fit:
    """A task's result, or the cause of its failure.

    Attributes:
        measurements: By number of iterations, which is None for a family without any.
        predictions: For the validation rows, by that key. Dropped once no open trial needs them.
        model: A `SerializedResult` with its `FoldModel`, for as long as the `ModelCache` keeps it.
        cpu_seconds: Those of all its threads, which other load on the machine hardly changes.
    """

    measurements: Mapping[int | None, Measurement]
    seconds: float
    error: str | None = None
    timed_out: bool = False
    exception: Exception | None = None
    predictions: dict[int | None, np.ndarray] = field(default_factory=dict)
    model: SerializedResult | None = None
    cpu_seconds: float = 0.0
    checkpoints: Sequence[Checkpoint] = ()


@dataclass(eq=False)
class Job:
    """A task that a worker took at the time `started`.

    While it runs, `fit` is None and `checkpoints` has those that it has reported.
    """

    task: Task
    fit: Fit | None = None
    worker: str = ""
    started: float = math.nan
    checkpoints: Sequence[Checkpoint] = ()


class TrialKind(StrEnum):
    """Where a trial's configuration came from."""

    SEARCH = "search"
    REFINEMENT = "refinement"
    # The estimator as it is.
    DEFAULTS = "defaults"
    # A small model on a part of the rows, in case time runs out before any other trial ends.
    SAMPLE = "sample"

    @property
    def is_counted(self) -> bool:
        """Whether its trials have numbers, and count towards a trial limit."""
        return self in (TrialKind.SEARCH, TrialKind.REFINEMENT)


class TrialState(StrEnum):
    RUNNING = "running"
    COMPLETE = "complete"
    PRUNED = "pruned"
    FAILED = "failed"
    TIMED_OUT = "timed_out"


@dataclass(frozen=True, eq=False, slots=True)
class Trial:
    """One configuration, and how it scored.

    Attributes:
        number: Its index in the order of proposal; 0 if its kind is not counted.
        reward: Its mean score if complete, an estimate of that if pruned, and otherwise NaN.
        splits: A measurement for each split that it ran on, from the first.
        sample: Its last measurement before the end of the first split, if it got no further.
        point: Its coordinates in the unit cube, if it has any.
        path: Its score after each step, up to where it ended.
        curve: The iteration and score of each checkpoint of its first split, up to where it ended.
        parent: The number of the trial that it refines.
        history: What the front end needs in order to retrace its search from a study.
    """

    number: int
    params: Params
    state: TrialState = TrialState.RUNNING
    reward: float = math.nan
    splits: Sequence[Measurement] = ()
    sample: Measurement | None = None
    error: str | None = None
    exception: Exception | None = None
    point: np.ndarray | None = None
    path: Sequence[float] = ()
    curve: Sequence[tuple[int, float]] = ()
    parent: int | None = None
    kind: TrialKind = TrialKind.SEARCH
    history: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        return self.state is TrialState.COMPLETE

    @property
    def has_failed(self) -> bool:
        return self.state in (TrialState.FAILED, TrialState.TIMED_OUT)

    @property
    def decision(self) -> float | None:
        """The threshold or prior exponent that its score is at, if one was tuned."""
        measurement = self.splits[0] if self.splits else self.sample
        return measurement.decision if measurement else None

    @property
    def seconds_per_fit(self) -> float:
        return fmean(split.fit_seconds + split.score_seconds for split in self.splits)


class Store:
    """Where trials and fits are kept between runs. This one keeps nothing; a study's does.

    An engine makes one call at a time, from any of its threads.
    """

    keeps_predictions = False

    def trials(self) -> list[Trial]:
        """Returns all the trials, running ones too, by their numbers."""
        return []

    def jobs(self) -> list[tuple[TrialKind, int, Job]]:
        """Returns each fit, after the kind and number of the trial that started it."""
        return []

    def predictions(self, number: int | None) -> dict[int, np.ndarray]:
        """Returns what is kept of a trial's predictions, by split. None is the defaults."""
        return {}

    def put_trials(self, trials: Sequence[Trial]) -> None:
        """Adds trials, in place of any that have their numbers."""

    def put_job(self, kind: TrialKind, number: int, job: Job) -> None:
        """Adds a fit that has ended."""

    def put_predictions(self, trial: Trial, by_split: Mapping[int, np.ndarray]) -> None:
        """Adds a trial's predictions for its validation rows."""
