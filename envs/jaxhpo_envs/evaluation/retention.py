"""What a search retains of its fits besides their scores: predictions, and the best models."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.model_cache import ModelCache, TrialArtifacts
from jaxhpo_envs.evaluation.open_trial import OpenTrial
from jaxhpo_envs.evaluation.records import Fit, Store, Trial, TrialKind


class Retention:
    """Sends a trial's predictions to `store` as it ends, and caches the models of the best trials.

    A finalizer that needs more than that overrides the methods.

    Args:
        trial_count: The number of each model's best trials whose fitted models are cached.
        excluded_kinds: Trials that cannot win.

    Attributes:
        needs_predictions: Workers return the validation predictions.
        calibrates_margins: Workers score margins as calibrated probabilities.
        abandoned: The trials with a model that the end of the search cut short, the furthest first.
    """

    calibrates_margins = False

    def __init__(
        self,
        costs: CostModel,
        store: Store,
        trial_count: int = 0,
        excluded_kinds: Collection[TrialKind] = (),
    ) -> None:
        self.costs, self.store, self._excluded_kinds = costs, store, excluded_kinds
        self.needs_predictions = store.keeps_predictions
        self.cache = ModelCache(trial_count)
        self.abandoned: list[TrialArtifacts] = []

    def get_best_artifacts(self, open_trials: Sequence[OpenTrial] = ()) -> list[TrialArtifacts]:
        """Return the complete trials in the cache, best first, or else the furthest other one."""
        if self.cache.top_trials:
            return sorted(self.cache.top_trials, key=lambda top: -top.trial.reward)
        return list(itertools.islice(self.abandoned or self.find_unfinished(open_trials), 1))

    def estimate_closing_seconds(self, open_trials: Sequence[OpenTrial]) -> float:
        """Return the time to fetch, test and save the model that the search has so far."""
        return sum(best.closing_seconds for best in self.get_best_artifacts(open_trials)[:1])

    def update(self, open_trials: Sequence[OpenTrial]) -> None:
        """Take in the latest fit, once `open_trials` have it."""

    def get_min_score_to_cache(self, trial: OpenTrial, step: Step) -> float:
        # A refinement can win with a score a little below the best, and a fit does not know its
        # score at the decision that its trial will choose.
        can_trail = trial.kind is TrialKind.REFINEMENT or bool(trial.problem.decision_tuner)
        return self.cache.get_min_score_to_cache(step, can_trail)

    def is_usable(self, artifacts: TrialArtifacts) -> bool:
        return artifacts.has_model

    def can_resume_unfinished_trials(self) -> bool:
        """Return whether a trial can go on from stored fits, which have only their scores."""
        return True

    def rescore(self, trial: OpenTrial, outcome: Trial) -> Trial:
        """Return `outcome` with the scores that it has in the final model."""
        return outcome

    def add_stored_trial(self, trial: Trial) -> None:
        """Take in a complete trial, if an earlier run of the study left anything to retain."""

    def add_fit(self, trial: OpenTrial, fit: Fit, seconds_left: float) -> None:
        problem = trial.problem.models[trial.spec.model].problem
        seconds = [
            self.costs.estimate_closing_seconds(problem, m) for m in fit.measurements.values()
        ]
        self.cache.add_fit(fit, is_usable=max(seconds, default=0.0) < seconds_left)

    def add_trial(self, trial: OpenTrial, outcome: Trial) -> None:
        if outcome.splits:
            fit_count = trial.spec.fidelity.sample_count + len(outcome.splits)
            artifacts = self.create_artifacts(trial, fit_count, outcome)
            self.store.put_predictions(outcome, artifacts.predictions)
            can_win = outcome.is_complete and trial.kind not in self._excluded_kinds
            if can_win and self.is_usable(artifacts):
                self.cache.add_trial(artifacts)

    def release(self, trial: OpenTrial, open_trials: Sequence[OpenTrial]) -> None:
        """Free the predictions of `trial` unless `open_trials` need them, and evict models."""
        if all(other.spec.model_key != trial.spec.model_key for other in open_trials):
            for fit in trial.get_finished_fits():
                fit.predictions = {}
        # The smallest samples come last, so they are evicted first.
        ordered = sorted(open_trials, key=lambda other: -(other.steps[-1].n_rows or math.inf))
        open_fits = (fit for other in ordered for fit in other.get_finished_fits())
        self.cache.evict_models([fit for old in self.abandoned for fit in old.fits] or open_fits)
        self.cache.top_trials = list(filter(self.is_usable, self.cache.top_trials))

    def end_search(self, open_trials: Sequence[OpenTrial], is_halted: bool) -> None:
        """Fill `abandoned` from `open_trials`, before those are dropped."""
        if not self.cache.top_trials:
            self.abandoned = list(self.find_unfinished(open_trials))

    def find_unfinished(self, open_trials: Sequence[OpenTrial]) -> Iterator[TrialArtifacts]:
        """Yield those of `open_trials` that have a model, the furthest first."""
        started = [t for t in open_trials if t.path and t.kind is not TrialKind.DEFAULTS]
        for trial in sorted(started, key=_get_progress_key)[::-1]:
            fit_count = len(trial.path)
            outcome = trial.create_partial_outcome(fit_count)
            if (artifacts := self.create_artifacts(trial, fit_count, outcome)).has_model:
                yield artifacts

    def create_artifacts(self, trial: OpenTrial, fit_count: int, outcome: Trial) -> TrialArtifacts:
        problem, fits = (
            trial.problem.models[trial.spec.model].problem,
            trial.get_scored_fits(fit_count),
        )
        fit_by_step = dict(zip(trial.steps[fit_count - len(fits) :], fits, strict=False))
        steps = sorted(fit_by_step, key=lambda step: -len(problem.splits[step.split][0]))
        iterations, (first, *_) = trial.get_measurements(fit_count)
        return TrialArtifacts(
            outcome,
            [fit_by_step[step] for step in steps],
            iterations,
            self.costs.estimate_closing_seconds(problem, first),
            steps,
            trial.spec.model,
            {
                step.split: fit.predictions[iterations]
                for step, fit in fit_by_step.items()
                if iterations in fit.predictions
            },
        )


def _get_progress_key(trial: OpenTrial) -> tuple[float, int, float]:
    """Sort unfinished trials by the rows that they were fitted on, the splits and the score."""
    step = trial.steps[len(trial.path) - 1]
    return step.n_rows or math.inf, step.split, trial.path[-1]
