"""The finalizer that refines the best trial and refits it on all the rows."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxhpo.ensemble.average_spec import AverageSpec
from jaxhpo.ensemble.averaging import assign_member_seeds
from jaxhpo.ensemble.final_model import (
    GRACE_SECONDS,
    FinalModel,
    build_constant_model,
)
from jaxhpo.ensemble.latency import LatencyLimit, choose_refit_within_limit
from jaxhpo.ensemble.refinement import Refiner, choose_among_ties
from jaxhpo.ensemble.refits import average_fold_models, average_refits
from jaxhpo.policies.pretrained.prior import Prior
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.finalizer import SearchContext, SearchSetup
from jaxhpo.search.model_design import FEW_TRIALS
from jaxhpo.search.priors import create_prior
from jaxhpo.search.run import SearchResult
from jaxhpo_envs.errors import NoResultError
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.gpu_pool import GpuPool
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.open_trial import Candidate
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Trial, TrialKind
from jaxhpo_envs.evaluation.refitting import Refit, refit_configurations
from jaxhpo_envs.evaluation.retention import Retention
from jaxhpo_envs.families.wide import get_unchanged_range_names
from jaxhpo_envs.spaces import Params, Space

# Under a smaller trial limit, no trial is reserved for refinement.
_MIN_TRIALS_TO_REFINE = 12
# With time for fewer trials, forests are compared with a fraction of their trees. Small ones too
# often give a class a probability of 0, so they need more to classify.
_MIN_TRIALS_FOR_FULL_FORESTS, _MIN_TREES_TO_CLASSIFY, _MIN_TREES_TO_REGRESS = 56, 0.5, 0.32
# The fraction of a time budget that all the defaults' fits may take.
_DEFAULTS_TIME_FRACTION = 0.2
# Under a latency limit, the time of this many refits is reserved for quicker trials.
_ALTERNATIVE_REFIT_COUNT = 1


@dataclass
class RefitFinalizer:
    """For a problem with one model. If the refit is late, the search's fold models replace it.

    Attributes:
        averages_folds: That replacement averages the fold models, and is not only the largest's.
        scores_defaults: Also score the estimator as it is. It wins only if `defaults_can_win`.
        refits_defaults: Also refit it, if it was scored.
        latency_limit: A model that exceeds it gives way to fewer members, or to another trial.
    """

    problem: Problem
    config: SearchConfig
    averages_folds: bool = False
    scores_defaults: bool = False
    defaults_can_win: bool = False
    refits_defaults: bool = False
    latency_limit: LatencyLimit | None = None

    def create_prior(self, spec: PolicySpec, models: ModelSet) -> Prior | None:
        (factory,) = models.factories.values()
        return create_prior(spec, factory)

    def set_up(self, context: SearchContext) -> SearchSetup:
        problem, config, space = self.problem, self.config, context.models.space
        (factory,) = context.models.factories.values()
        has_time = context.trial_count >= FEW_TRIALS
        # Routed keywords are mostly weights, with which a fit still chooses its own iterations.
        can_refine = not problem.fit_params or problem.score_params is not None
        can_refine &= np.ndim(problem.y) == 1 and context.has_prior and bool(space.auto_sizes)
        wide_names = get_unchanged_range_names(
            factory.family, problem.n_classes > 0, space, factory.prefix
        )
        can_refine &= factory.iterations_name in wide_names
        min_trials = 2 if config.warm_design.is_refined else _MIN_TRIALS_TO_REFINE
        can_refine &= (config.max_trials or math.inf) >= min_trials
        # With time for too few trials to refine one, each needs all the trees that it can grow.
        if can_refine and has_time and not factory.family.supports_early_stopping:
            space = self._reduce_trees(space, context.trial_count)
        # A fit that stops by the clock would make its score on a sample meaningless.
        uses_row_samples = config.races and not (config.follows_clock and space.auto_sizes)
        # On a GPU, a fit on all rows ends before a CPU worker's fit on a sample.
        uses_row_samples &= not isinstance(config.pool, GpuPool)
        models = ModelSet(problem, space, uses_row_samples)
        (factory,) = models.factories.values()
        seconds, refit_count = context.budget.seconds_left, 1 + config.extra_refit_count
        refit_count += _ALTERNATIVE_REFIT_COUNT * bool(self.latency_limit)
        self._refiner = Refiner(
            factory, context.costs, seconds, can_refine, config.ensemble, refit_count
        )

        candidates = []
        if self.scores_defaults and has_time:
            fraction = _DEFAULTS_TIME_FRACTION * context.costs.pool.size / (len(problem.splits) + 1)
            spec = factory.create_defaults_spec()
            candidates.append(Candidate(spec, TrialKind.DEFAULTS, timeout_fraction=fraction))
        # The best trial's models, and the next best's in case it has none or is a worse refinement.
        # Without a deadline the refit always ends, so no fold model can matter.
        trial_count = 2 if context.budget.is_limited and config.refit_cores else 0
        excluded_kinds = () if self.defaults_can_win else [TrialKind.DEFAULTS]
        retention = Retention(context.costs, context.store, trial_count, excluded_kinds)
        return SearchSetup(models, retention, candidates, int(self._refiner.adds_trial))

    def estimate_seconds(self, best: Trial, may_refine: bool) -> float:
        return self._refiner.estimate_seconds(best, may_refine)

    def choose_winner(
        self, engine: Engine, best: Trial | None, may_add_trial: bool, may_refine: bool
    ) -> Trial | None:
        refines = best is not None and may_refine and self._refiner.adds_trial
        if refines:
            best = self._refine(engine, may_add_trial)
        engine.wait_for_unattended_trials()
        defaults = engine.defaults if self.defaults_can_win else None
        if defaults and (best is None or defaults.reward > best.reward):
            best = defaults
        if best and refines and self.problem.decision_tuner:
            complete = [trial for trial in engine.trials if trial.is_complete]
            return choose_among_ties(self.problem, [*complete, *filter(None, [defaults])])
        return best

    def choose_members(self, ranked: Sequence[Trial], seconds: float) -> list[Params]:
        if self.config.ensemble == 1 or not ranked[0].is_complete:
            return [ranked[0].params]
        return self._refiner.choose_members(ranked, seconds)

    def build_model(self, result: SearchResult, test_rows: Any = None) -> FinalModel:
        """Refit the members of `result`, and raise the error of any that fails."""
        final = self._refit_members(result, test_rows)
        if not (limit := self.latency_limit):
            return final
        return choose_refit_within_limit(limit, final, self.problem, self.config, test_rows)

    def _refit_members(self, result: SearchResult, test_rows: Any) -> FinalModel:
        problem, config = self.problem, self.config
        best_artifacts = [
            artifacts for artifacts in result.retained if artifacts.trial is result.best
        ]
        fallback = next(iter(best_artifacts or result.retained), None)
        finalization_seconds = fallback.closing_seconds if fallback else 0.0

        @functools.cache
        def build_fallback() -> Refit:
            assert fallback is not None
            seconds = config.refit_deadline + GRACE_SECONDS - config.clock()
            count = int(np.clip(seconds / max(finalization_seconds, 1e-9), 1, len(fallback.fits)))
            models = fallback.load_models(count if self.averages_folds else 1)
            return average_fold_models(list(models.values()), test_rows)

        def prepare_fallback() -> None:
            # Predicting can be slow, so a core that the refit leaves idle does it in advance.
            if fallback and test_rows is not None and problem.useful_threads < config.refit_cores:
                with contextlib.suppress(Exception):
                    build_fallback()

        members = (
            assign_member_seeds(problem.estimator, result.members) if result.best.splits else []
        )
        refits_defaults = self.refits_defaults and result.defaults is not None
        is_default = result.defaults is not None and members == [result.defaults.params]
        configurations = members + [{}] * (refits_defaults and not is_default)
        deadline = config.refit_deadline - finalization_seconds
        refits = refit_configurations(
            problem, configurations, config.refit_cores, deadline, test_rows, prepare_fallback
        )
        defaults = refits[-1] if refits_defaults and isinstance(refits[-1], Refit) else None
        if averaged := average_refits(refits[: len(members)], test_rows):
            finished = [params for params, fit in zip(result.members, refits, strict=False) if fit]
            result, spec = replace(result, members=finished), AverageSpec(problem, finished)
            return FinalModel(averaged, result, spec, defaults=defaults)
        if fallback is None and config.allows_constant:
            return build_constant_model(problem, result, test_rows)
        if fallback is None:
            raise NoResultError(
                f"The time budget of {config.time_budget:g} s is too short for the refit."
            )
        result = replace(result, best=fallback.trial, members=[fallback.trial.params])
        fitted_on = "splits" if fallback.trial.splits else "sample"
        return FinalModel(
            build_fallback(), result, AverageSpec(problem, result.members), fitted_on, defaults
        )

    def _refine(self, engine: Engine, may_add_trial: bool) -> Trial:
        """Refine the best trial unless an earlier run did, and return the best of all those."""
        complete = [t for t in engine.trials if t.kind is TrialKind.SEARCH and t.is_complete]
        parent = choose_among_ties(self.problem, sorted(complete, key=lambda trial: trial.number))
        is_refined = any(trial.parent == parent.number for trial in engine.trials)
        spec = self._refiner.create_spec(parent, engine.spare_seconds)
        if spec and may_add_trial and not is_refined and not engine.is_halted:
            engine.submit(Candidate(spec, TrialKind.REFINEMENT, parent=parent.number))
            engine.wait_for_unattended_trials()

        def is_better(refined: Trial) -> bool:
            # An earlier run may have refined another trial, to a score that still stands.
            is_child = refined.parent == parent.number
            return (
                self._refiner.is_better(refined, parent)
                if is_child
                else refined.reward > parent.reward
            )

        refinements = [trial for trial in engine.trials if trial.kind is TrialKind.REFINEMENT]
        return max(filter(is_better, refinements), key=lambda trial: trial.reward, default=parent)

    def _reduce_trees(self, space: Space, trial_count: float) -> Space:
        min_fraction = _MIN_TREES_TO_CLASSIFY if self.problem.n_classes else _MIN_TREES_TO_REGRESS
        fraction = min(max(trial_count / _MIN_TRIALS_FOR_FULL_FORESTS, min_fraction), 1.0)
        auto_sizes = [
            (name, replace(limit, high=max(limit.low, int(fraction * limit.high))))
            for name, limit in space.auto_sizes
        ]
        return replace(space, auto_sizes=tuple(auto_sizes))
