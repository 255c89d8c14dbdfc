"""The end of a search: its best configurations again, with more trees or a lower learning rate.

These cost time in proportion and nearly always help, so the search itself runs without them.
"""

import math
import statistics
from collections.abc import Sequence

from jaxhpo_envs.evaluation.cost_model import PLANNED_FRACTION, CostModel
from jaxhpo_envs.evaluation.fidelity import IterationRule, create_geometric_iterations
from jaxhpo_envs.evaluation.fit_specs import FitSpec, FitSpecFactory
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.families.wide import get_unchanged_range_names
from jaxhpo_envs.scoring.values import get_distance_to_optimum
from jaxhpo_envs.spaces import Params
from jaxhpo_envs.spaces.space import remove_param_prefix

# The largest fraction of a time budget that refining and refitting take from the search. A forest
# has less to search, and with few trees it gives some true classes a probability of 0.
_BOOSTING_TIME_FRACTION, _FOREST_TIME_FRACTION = 0.42, 0.6
_MIN_FACTOR = 1.4
# Boosting at a lower rate is scored from and to these multiples of the rounds in proportion.
_ROUND_MULTIPLES = 0.4, 1.4
_ITERATION_RATIO = 1.08
_TIE_STD_ERRORS = 0.5


class Refiner:
    """Refines the winner as one more trial or, for several members, all of them without one.

    Args:
        seconds: The time that the search has.
        member_count: The number of configurations to refit.
        refit_count: The work of all refits of one member, in refits on the search's rows.

    Attributes:
        adds_trial: Whether the refinement is a trial.
    """

    def __init__(
        self,
        factory: FitSpecFactory,
        costs: CostModel,
        seconds: float,
        is_enabled: bool = True,
        member_count: int = 1,
        refit_count: float = 1.0,
    ) -> None:
        self._factory, self._family, self._costs = factory, factory.family, costs
        self._member_count, self._refit_count = member_count, refit_count
        space, classifies = factory.space, costs.problem.n_classes > 0
        # Refinement goes beyond the ranges, so it leaves alone any that the user has changed.
        self._refinable_names = get_unchanged_range_names(
            self._family, classifies, space, factory.prefix
        )
        self._refinable_names |= dict(space.auto_sizes).keys()
        self._is_enabled = is_enabled and bool(self._refine(dict.fromkeys(space.names, 1.0), 2.0))
        self.adds_trial = self._is_enabled and member_count == 1
        is_boosting = self._family.supports_early_stopping
        self._max_seconds = seconds * (
            _BOOSTING_TIME_FRACTION if is_boosting else _FOREST_TIME_FRACTION
        )

    def estimate_seconds(self, best: Trial, may_refine: bool = True) -> float:
        """Return the time to reserve for refitting `best`, and refining it if `may_refine`."""
        members = [best] * self._member_count
        factor = self._choose_factor(members, self._max_seconds)
        if may_refine and factor > 1:
            return factor * self._estimate_unit_seconds(members)
        seconds = self._estimate_refit_seconds(members)
        return min(seconds, max(self._max_seconds, seconds / len(members)))

    def create_spec(self, parent: Trial, seconds: float) -> FitSpec | None:
        """Return the refined `parent`, or None if `seconds` would buy too little."""
        factor = self._choose_factor([parent], seconds)
        if factor == 1 or not (params := self._refine(parent.params, factor)):
            return None
        spec = self._factory.create_spec(params)
        steps, count = (
            spec.fidelity.steps[spec.fidelity.sample_count :],
            spec.fidelity.iterations[-1],
        )
        if not self._costs.problem.scores_predictions:
            return spec.with_fidelity(steps=steps)
        low, high = _ROUND_MULTIPLES if self._family.supports_early_stopping else (1 / factor, 1.0)
        iterations = create_geometric_iterations(low * count, high * count, _ITERATION_RATIO)
        return spec.with_fidelity(steps=steps, iterations=iterations, rule=IterationRule.BEST)

    def is_better(self, refined: Trial, parent: Trial) -> bool:
        """Return whether `refined` wins. It may be a little lower, as the best of many has luck.

        One that time cut short has another reason to be lower, and must score at least as well.
        """
        scores = [split.value for split in parent.splits]
        std_error = statistics.pstdev(scores) / math.sqrt(len(scores))
        std_error = max(std_error, _estimate_noise(self._costs.problem, parent))
        before, after = (
            self._family.get_training_progress(self._remove_prefix(t.params))
            for t in (parent, refined)
        )
        tolerance = _TIE_STD_ERRORS * std_error if after * _ITERATION_RATIO >= before else 0.0
        return refined.is_complete and refined.reward >= parent.reward - tolerance

    def choose_members(self, ranked: Sequence[Trial], seconds: float) -> list[Params]:
        """Return as many of `ranked` as can be refitted in `seconds`, refined in any time left."""
        members = list(ranked[: self._member_count])
        while len(members) > 1 and self._estimate_refit_seconds(members) > seconds:
            members.pop()
        factor = self._choose_factor(members, seconds)
        return [(factor > 1 and self._refine(t.params, factor)) or t.params for t in members]

    def _estimate_refit_seconds(self, trials: Sequence[Trial]) -> float:
        seconds = sum(map(self._costs.estimate_refit_seconds, trials))
        return self._refit_count * seconds / PLANNED_FRACTION

    def _estimate_unit_seconds(self, trials: Sequence[Trial]) -> float:
        """Return the time to refine `trials` by a factor of 1, and refit them."""
        seconds = self._costs.estimate_repeat_seconds(trials[0]) if self.adds_trial else 0.0
        return seconds / PLANNED_FRACTION + self._estimate_refit_seconds(trials)

    def _choose_factor(self, trials: Sequence[Trial], seconds: float) -> float:
        if not self._is_enabled:
            return 1.0
        max_factor = self._family.get_max_refinement_factor(self._remove_prefix(trials[0].params))
        factor = min(max_factor, seconds / max(self._estimate_unit_seconds(trials), 1e-9))
        return factor if factor >= _MIN_FACTOR else 1.0

    def _remove_prefix(self, params: Params) -> Params:
        return remove_param_prefix(params, self._factory.prefix)

    def _refine(self, params: Params, factor: float) -> Params | None:
        refinable = {name: params[name] for name in params if name in self._refinable_names}
        changes = self._family.refine_params(self._remove_prefix(refinable), factor)
        prefixed = {self._factory.prefix + name: value for name, value in changes.items()}
        return params | prefixed if changes else None


def choose_among_ties(problem: Problem, trials: Sequence[Trial]) -> Trial:
    """Return the one of the complete `trials` with the best score, or a tie with a lower log-loss.

    That applies under a tuned decision, whose metric is so noisy that the best of many scores is
    mostly luck.
    """
    best = max(trials, key=lambda trial: trial.reward)
    if any(split.log_loss is None for trial in trials for split in trial.splits):
        return best
    ties = [
        trial for trial in trials if trial.reward >= best.reward - _estimate_noise(problem, best)
    ]
    return max(ties, key=lambda trial: sum(split.smooth_score for split in trial.splits))


def _estimate_noise(problem: Problem, trial: Trial) -> float:
    return problem.relative_noise * float(get_distance_to_optimum(trial.reward))
