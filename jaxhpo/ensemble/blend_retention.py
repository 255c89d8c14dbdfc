"""What a search retains when any trial can become a member of a blend."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from jaxhpo.ensemble.greedy import SmoothLoss
from jaxhpo.ensemble.members import describe_member
from jaxhpo.ensemble.validation import ValidationSet
from jaxhpo.ensemble.weighting import weigh_outputs
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.model_cache import TrialArtifacts
from jaxhpo_envs.evaluation.open_trial import OpenTrial
from jaxhpo_envs.evaluation.records import Store, Trial
from jaxhpo_envs.evaluation.retention import Retention

SELECTION_SECONDS = 0.015


class BlendRetention(Retention):
    """A blend is selected from predictions alone, and repeats the fit of a missing model.

    Args:
        max_members: That of the blend whose `weights` it tracks; 0 tracks none.
        selection_seconds: The time to consider one trial for the blend.

    Attributes:
        weights: By trial number, those of a blend that is selected on the first split.
    """

    calibrates_margins = True

    def __init__(
        self,
        costs: CostModel,
        store: Store,
        trial_count: int,
        max_members: int = 0,
        selection_seconds: float = SELECTION_SECONDS,
    ) -> None:
        super().__init__(costs, store, trial_count)
        self.needs_predictions, self._max_members = True, max_members
        self.selection_seconds = selection_seconds
        self.weights: dict[int, float] = {}
        self._first_split = ValidationSet(costs.problem, [Step(0)])
        self._first_outputs: dict[int, np.ndarray] = {}

    def update(self, open_trials: Sequence[OpenTrial]) -> None:
        """Select `weights` again, if there is a new trial to select from."""
        if not self._max_members:
            return
        candidates = self._get_candidates(open_trials)
        if candidates.keys() == self.weights.keys():
            return
        self._first_outputs = {
            number: self._first_outputs[number]
            if number in self._first_outputs
            else describe_member(self._first_split, artifacts.trial, artifacts.predictions)[1]
            for number, artifacts in candidates.items()
        }
        outputs, loss = list(self._first_outputs.values()), SmoothLoss(self._first_split)
        weights = weigh_outputs(loss, outputs, self._max_members)[0].tolist() if outputs else []
        self.weights = dict(zip(candidates, weights, strict=True))

    def estimate_closing_seconds(self, open_trials: Sequence[OpenTrial]) -> float:
        """Return the time to select the blend, and to fetch, test and save its members' models."""
        candidates = self._get_candidates(open_trials)
        member_seconds = sum(
            artifacts.closing_seconds * len(artifacts.steps)
            for number, artifacts in candidates.items()
            if self.weights.get(number)
        )
        seconds = max(member_seconds, super().estimate_closing_seconds(open_trials))
        return seconds + self.selection_seconds * len(candidates)

    def get_min_score_to_cache(self, trial: OpenTrial, step: Step) -> float:
        return self.cache.get_min_score_to_cache(step, cache_all=True)

    def is_usable(self, artifacts: TrialArtifacts) -> bool:
        return artifacts.has_model or bool(artifacts.predictions)

    def can_resume_unfinished_trials(self) -> bool:
        return False

    def rescore(self, trial: OpenTrial, outcome: Trial) -> Trial:
        """Return a complete trial of margins with the scores that it has as the only member.

        Its fits were scored with a calibration each, but a member has one for all its splits.
        """
        problem = self.costs.problem
        if not (outcome.is_complete and problem.models[trial.spec.model].problem.gives_margins):
            return outcome
        predictions = self.create_artifacts(trial, len(trial.steps), outcome).predictions
        if len(predictions) < len(outcome.splits):
            return outcome
        validation = ValidationSet(problem)
        decision, scores = validation.score_splits(
            describe_member(validation, outcome, predictions)[1]
        )
        if not all(map(math.isfinite, scores)):
            return outcome
        pairs = zip(outcome.splits, scores, strict=True)
        splits = [measurement.rescore(score, decision) for measurement, score in pairs]
        return replace(outcome, splits=splits, reward=fmean(scores))

    def add_stored_trial(self, trial: Trial) -> None:
        is_cached = any(top.trial.number == trial.number for top in self.cache.top_trials)
        if not is_cached and (predictions := self.store.predictions(trial.number)):
            model = self.costs.problem.get_model(trial.params)
            seconds = self.costs.estimate_closing_seconds(model.problem, trial.splits[0])
            steps = model.problem.get_steps(with_samples=False)
            self.cache.add_trial(
                TrialArtifacts(trial, [], None, seconds, steps, model.name, predictions)
            )

    def end_search(self, open_trials: Sequence[OpenTrial], is_halted: bool) -> None:
        """Unless the search `is_halted`, finished folds are unused, as a seed does not fix them."""
        if is_halted or not self.cache.top_trials:
            self.abandoned = list(self.find_unfinished(open_trials))

    def _get_candidates(self, open_trials: Sequence[OpenTrial]) -> dict[int, TrialArtifacts]:
        """Return by number the trials that have predictions for the first split."""
        return {
            artifacts.trial.number: artifacts
            for artifacts in (*self.find_unfinished(open_trials), *self.cache.top_trials)
            if artifacts.trial.kind.is_counted and 0 in artifacts.predictions
        }
