"""The finalizer that selects a weighted blend of the trials' fold models."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxhpo.ensemble.blend import Plan, PlanMember
from jaxhpo.ensemble.blend_building import ModelsByTrial, build_blend
from jaxhpo.ensemble.blend_retention import SELECTION_SECONDS, BlendRetention
from jaxhpo.ensemble.blend_spec import BlendSpec
from jaxhpo.ensemble.final_model import GRACE_SECONDS, FinalModel, build_constant_model
from jaxhpo.ensemble.fit_priorities import prioritize_fits
from jaxhpo.ensemble.latency import (
    MEASUREMENT_SECONDS,
    LatencyLimit,
    choose_blend_within_limit,
    drop_fold_models,
    measure_fold_models,
)
from jaxhpo.ensemble.selection import MemberCandidate, select_blend
from jaxhpo.policies.pretrained.prior import Prior
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.finalizer import SearchContext, SearchSetup
from jaxhpo.search.model_specs import MIN_SPLIT_COUNT
from jaxhpo.search.priors import create_model_set_prior
from jaxhpo.search.run import SearchResult
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.model_cache import TrialArtifacts
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.evaluation.refitting import compute_timed_outputs
from jaxhpo_envs.spaces import Params

_TRIALS_PER_MODEL = 4
# The time to open a fold model, and that to save one.
_OPEN_SECONDS, _SAVE_SECONDS = 0.004, 0.015
# The largest fraction of a time budget that is reserved from the search.
_MAX_TIME_FRACTION = 0.4
# The fraction of one worker's time that a forest's trial may take while other models wait for it.
_FOREST_TIME_FRACTION = 0.25


@dataclass
class BlendFinalizer:
    """For a problem with named models.

    Attributes:
        is_cv_default: The user did not choose the splits. If those leave rows unseen, refitting the
            members then gets only the time that is left over.
        stored_plan: That of an earlier run of the study. It stays if it validates better.
        stored_models: The models of that plan, which need not be fitted again.
        to_stored_params: Returns a trial's values as a study stores them.
        latency_limit: One fold model of each member must meet it. Further ones are kept if they do.
    """

    problem: Problem
    config: SearchConfig
    is_cv_default: bool = True
    stored_plan: Plan | None = None
    stored_models: ModelsByTrial = field(default_factory=dict)
    to_stored_params: Callable[[Params], Params] = dict
    latency_limit: LatencyLimit | None = None

    @property
    def _reserves_refit(self) -> bool:
        return self.problem.has_unseen_rows and not self.is_cv_default

    @property
    def _defers_splits(self) -> bool:
        """A member's fold models are its model, so any of its splits can be left undone."""
        return self.config.follows_clock and not self.problem.has_unseen_rows

    def create_prior(self, spec: PolicySpec, models: ModelSet) -> Prior:
        return create_model_set_prior(spec, models)

    def set_up(self, context: SearchContext) -> SearchSetup:
        self._refit_count = self._reserves_refit + self.config.extra_refit_count
        costs = replace(
            context.costs,
            refit_cores=self.config.refit_cores if self._refit_count else 0,
            # Only the command line tests and saves the models.
            seconds_per_model=_OPEN_SECONDS + _SAVE_SECONDS * bool(self.config.n_test_rows),
            min_split_count=MIN_SPLIT_COUNT if self._defers_splits else None,
        )
        trial_count = _TRIALS_PER_MODEL ** (1 if len(self.problem.models) > 1 else 2)
        max_members = self.config.ensemble * self._defers_splits
        selection_seconds = SELECTION_SECONDS + MEASUREMENT_SECONDS * bool(self.latency_limit)
        self._retention = retention = BlendRetention(
            costs, context.store, trial_count, max_members, selection_seconds
        )
        factories = context.models.factories
        max_time_fractions = {
            name: _FOREST_TIME_FRACTION / costs.split_count
            for name, factory in factories.items()
            if len(factories) > 1 and not factory.family.supports_early_stopping
        }
        setup = SearchSetup(context.models, retention, max_time_fractions=max_time_fractions)
        prioritize = functools.partial(prioritize_fits, retention, context.budget)
        return setup._replace(prioritize=prioritize) if self._defers_splits else setup

    def estimate_seconds(self, best: Trial, may_refine: bool) -> float:
        """Assume that each model's best trials will be members, unless they have no weight."""
        top_trials, config = self._retention.cache.top_trials, self.config
        seconds = self._retention.selection_seconds * len(top_trials)
        weights = self._retention.weights
        members = [top for top in top_trials if weights.get(top.trial.number, 1)]
        for artifacts in members[: config.ensemble]:
            finalization_seconds, fit_seconds = self._estimate_member_seconds(
                artifacts, self.stored_models
            )
            seconds += finalization_seconds + (0.0 if self._reserves_refit else fit_seconds)
            seconds += self._refit_count * self._retention.costs.estimate_refit_seconds(
                artifacts.trial
            )
        return min(seconds, _MAX_TIME_FRACTION * (config.time_budget or math.inf))

    def choose_winner(
        self, engine: Engine, best: Trial | None, may_add_trial: bool, may_refine: bool
    ) -> Trial | None:
        return best

    def choose_members(self, ranked: Sequence[Trial], seconds: float) -> list[Params]:
        return [ranked[0].params]

    def build_model(self, result: SearchResult, test_rows: Any = None) -> FinalModel:
        """Select the blend from the trials of `result`, and build it."""
        problem, config, limit = self.problem, self.config, self.latency_limit
        usable = {
            artifacts.trial.number: artifacts
            for artifacts in (*result.unfinished[::-1], *result.retained)
            if len(artifacts.predictions) == len(artifacts.steps)
        }
        if not usable:
            return build_constant_model(problem, result, test_rows)
        # Measuring imports the models' libraries, which must not count against the members.
        seconds_left = config.refit_deadline + GRACE_SECONDS - config.clock()
        build = functools.partial(self._build_blend, result, usable, test_rows, seconds_left)
        if limit is None:
            return build({}, math.inf)
        model_ms, max_ms = measure_fold_models(
            limit, problem, config, usable, self._get_stored_models(result)
        )
        return choose_blend_within_limit(
            limit, functools.partial(build, model_ms), model_ms, max_ms
        )

    def _build_blend(
        self,
        result: SearchResult,
        usable: Mapping[int, TrialArtifacts],
        test_rows: Any,
        seconds_left: float,
        model_ms: Mapping[int, float],
        max_ms: float,
    ) -> FinalModel:
        """Return the blend of those `usable` trials whose `model_ms` sum to at most `max_ms`."""
        problem, config, stored_plan = self.problem, self.config, self.stored_plan
        costs, limit = self._retention.costs, self.latency_limit
        stored_members = self._match_stored_members(result)
        stored_models = self._get_stored_models(result)
        unmeasured_ms = math.inf if model_ms else 0.0
        candidates = [
            MemberCandidate(
                artifacts,
                *self._estimate_member_seconds(artifacts, stored_models),
                model_ms.get(number, unmeasured_ms),
            )
            for number, artifacts in usable.items()
        ]
        if sum(model_ms.get(number, 0.0) for number in stored_members) > max_ms:
            stored_plan = None
        selection = select_blend(problem, candidates, config.ensemble, seconds_left, max_ms)
        plan = selection.plan
        # Two fold models have seen all the rows.
        is_complete = any(
            artifacts.trial.is_complete
            or len(artifacts.steps) >= (costs.min_split_count or math.inf)
            for artifacts in usable.values()
        )
        if stored_plan and 0 < len(stored_members) == len(stored_plan["members"]):
            stored_score, score = stored_plan["score"], plan["score"]
            is_stored_better = (
                stored_score is not None and score is not None and stored_score > score
            )
            if not is_complete or is_stored_better:
                plan, is_complete = stored_plan | {"members": list(stored_members.values())}, True
        is_new_plan = plan is selection.plan

        cached_models = {
            number: usable[number].load_models()
            for number in (member["number"] for member in plan["members"])
            if number in usable and number not in stored_models
        }
        deadline = config.refit_deadline - sum(usable[n].closing_seconds for n in cached_models)
        blend = build_blend(
            problem, plan, config.refit_cores, deadline, cached_models, stored_models
        )
        blend = drop_fold_models(limit, blend, model_ms) if limit else blend
        plan, fitted_on = blend.plan, "all" if blend.is_refitted else "folds"
        if not blend.is_refitted and (self._reserves_refit or not is_complete):
            fitted_on = "splits" if is_complete or result.best.splits else "sample"
        members = plan["members"]
        json_members = [m | {"params": self.to_stored_params(m["params"])} for m in members]
        result = replace(
            result,
            best=selection.best_trial or result.best,
            members=[member["params"] for member in members],
            model_record={"plan": {**plan, "members": json_members}},
        )
        spec = BlendSpec(problem, plan, selection if is_new_plan else None)
        return FinalModel(compute_timed_outputs(blend, test_rows), result, spec, fitted_on)

    def _get_stored_models(self, result: SearchResult) -> ModelsByTrial:
        members = self._match_stored_members(result)
        return {n: models for n, models in self.stored_models.items() if n in members}

    def _match_stored_members(self, result: SearchResult) -> dict[int, PlanMember]:
        """Return by number the stored members that are complete trials, with their real values."""
        trials = {trial.number: trial for trial in result.trials if trial.is_complete}
        return {
            number: member | {"params": trials[number].params}
            for member in (self.stored_plan["members"] if self.stored_plan else ())
            if (number := member["number"]) in trials
            and "splits" not in member
            and member["params"] == self.to_stored_params(trials[number].params)
        }

    def _estimate_member_seconds(
        self, artifacts: TrialArtifacts, stored_models: ModelsByTrial
    ) -> tuple[float, float]:
        """Return the time to test and save its models, and that to fit those that are missing."""
        is_stored = artifacts.trial.number in stored_models
        fit_seconds = 0.0 if is_stored else artifacts.missing_fit_seconds / self.config.refit_cores
        return artifacts.closing_seconds * len(artifacts.steps), fit_seconds
