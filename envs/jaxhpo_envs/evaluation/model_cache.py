"""The models that fits return. They replace a refit that does not finish in time."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.memory import get_memory_limit
from jaxhpo_envs.evaluation.models import wrap_target_decoder
from jaxhpo_envs.evaluation.records import Fit, Trial, TrialKind
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.preprocessing.target_transform import RegressionPipeline, TargetTransform
from jaxhpo_envs.preprocessing.targets import TargetUnit

_MAX_BYTES, _MEMORY_FRACTION = 2 << 30, 1 / 8


@dataclass(frozen=True)
class FoldModel:
    """A fitted model as a worker sends it. Only one that is used is assembled.

    Attributes:
        preprocessing_steps: The pipeline's fitted steps before the last, which is called `name`.
        detached: The part of `final_estimator` for its family's `attach`; None for a plain fit.
        classes: The labels of the training rows, if it classifies.
        unit: That of the target which it was fitted on, if it was rescaled.
        target_transform: What the target went through before that, if anything.
    """

    preprocessing_steps: list[tuple[str, Any]]
    name: str
    final_estimator: Any
    detached: bytes | None
    classes: np.ndarray | None
    unit: TargetUnit | None
    target_transform: TargetTransform | None

    def assemble(self, iterations: int | None) -> Any:
        """Return the whole fitted estimator, truncated to `iterations` unless that is None."""
        model, family = self.final_estimator, get_estimator_family(self.final_estimator)
        if self.detached is not None:
            family.attach(model, self.detached)
            if iterations is not None:
                family.truncate(model, iterations)
            model = wrap_target_decoder(model, self.classes, self.unit)
        if self.preprocessing_steps:
            model = Pipeline([*self.preprocessing_steps, (self.name, model)])
        transform = self.target_transform
        return RegressionPipeline.from_fitted(model, transform) if transform else model


@dataclass(frozen=True)
class TrialArtifacts:
    """A trial with its fits, from that with the most training rows down.

    Attributes:
        closing_seconds: The time to fetch, test and save one of its models.
        steps: That of each fit.
        model: The name of the trial's model in the problem.
        predictions: For the validation rows, by split.
    """

    trial: Trial
    fits: Sequence[Fit]
    iterations: int | None
    closing_seconds: float = 0.0
    steps: Sequence[Step] = ()
    model: str = ""
    predictions: Mapping[int, np.ndarray] = field(default_factory=dict)

    @property
    def missing_fit_seconds(self) -> float:
        """The time that one core needs to repeat the fits whose models are not cached."""
        seconds = sum(measurement.fit_seconds for measurement in self.trial.splits)
        return seconds * (1 - sum(bool(fit.model) for fit in self.fits) / len(self.steps))

    @property
    def has_model(self) -> bool:
        return any(fit.model for fit in self.fits)

    def load_models(self, max_count: int | None = None) -> dict[int | None, Any]:
        """Return the first `max_count` cached models, by split."""
        pairs = zip(self.steps, self.fits, strict=False)
        cached = [(step.split, fit.model) for step, fit in pairs if fit.model][:max_count]
        return {split: model.open().assemble(self.iterations) for split, model in cached}


class ModelCache:
    """Holds the models of each model's best `trial_count` trials, then those of unfinished ones.

    Attributes:
        top_trials: Complete trials: any refinement, each model's best, then its second best, ...
    """

    def __init__(self, trial_count: int) -> None:
        self.trial_count = trial_count
        self.capacity = min(_MAX_BYTES, int(_MEMORY_FRACTION * get_memory_limit()))
        self.top_trials: list[TrialArtifacts] = []
        self._cached_fits: set[Fit] = set()

    def get_min_score_to_cache(self, step: Step, cache_all: bool = False) -> float:
        """Return the validation score that a fit of `step` needs for its model to be cached.

        A trial whose mean beats a top trial's beats it on some split, so it has at least one model.
        The result is -inf if `cache_all` or the cache has a free entry, and inf if caching is off.
        """
        if not self.trial_count or (self.top_trials and step.n_rows is not None):
            return math.inf
        if cache_all or len(self.top_trials) < self.trial_count:
            return -math.inf
        return min(top.trial.splits[step.split].value for top in self.top_trials)

    def add_fit(self, fit: Fit, is_usable: bool = True) -> None:
        """Cache the model of `fit`. Unless it `is_usable` in the time left, only as the first."""
        if not is_usable and self._cached_fits:
            fit.model = None
        if fit.model:
            self._cached_fits.add(fit)

    def add_trial(self, artifacts: TrialArtifacts) -> None:
        counts: Counter[str] = Counter()
        ranked = []
        for top in sorted([*self.top_trials, artifacts], key=_get_priority, reverse=True):
            counts[top.model] += 1
            ranked.append((counts[top.model], top))
        ranked.sort(key=lambda pair: pair[0])
        self.top_trials = [top for rank, top in ranked if rank <= self.trial_count]

    def evict_models(self, unfinished_fits: Iterable[Fit]) -> None:
        """Drop all models but those of `top_trials` and `unfinished_fits` that fit the capacity."""
        if not self._cached_fits:
            return
        retained, free_bytes = set(), self.capacity
        for fit in (*(fit for top in self.top_trials for fit in top.fits), *unfinished_fits):
            if fit not in retained and fit.model and fit.model.n_bytes <= free_bytes:
                retained.add(fit)
                free_bytes -= fit.model.n_bytes
        for fit in self._cached_fits - retained:
            fit.model = None
        self._cached_fits = retained


def _get_priority(artifacts: TrialArtifacts) -> tuple[bool, float, int]:
    trial = artifacts.trial
    return trial.kind is TrialKind.REFINEMENT, trial.reward, -trial.number
