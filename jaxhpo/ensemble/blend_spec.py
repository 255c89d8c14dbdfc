"""The `EnsembleSpec` of a weighted blend, or of a constant: a blend with no members."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxhpo.ensemble.blend import Plan, describe_plan_members
from jaxhpo.ensemble.blend_building import build_blend, refit_blend
from jaxhpo.ensemble.decision import Decision, compute_residuals
from jaxhpo.ensemble.intervals import Residuals
from jaxhpo.ensemble.selection import Selection
from jaxhpo.search.run import SearchResult
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.evaluation.refitting import Refit, compute_timed_outputs


@dataclass(frozen=True)
class BlendSpec:
    """`selection` is the one that chose `plan`, or None if `plan` is from an earlier run."""

    problem: Problem
    plan: Plan
    selection: Selection | None = None

    @classmethod
    def from_outcome(cls, problem: Problem, search_outcome: Mapping[str, Any]) -> BlendSpec:
        return cls(problem, search_outcome["plan"])

    def describe_members(self, model_name: str, prefix: str, max_members: int) -> dict[str, Any]:
        return {"members": describe_plan_members(self.plan), "ensemble": None}

    def choose_decision(
        self,
        result: SearchResult,
        load_predictions: Callable[[Trial], dict[int, np.ndarray]],
        stored_residuals: Residuals | None,
        cores: int,
        deadline: float,
    ) -> Decision:
        residuals = stored_residuals
        if self.selection:
            residuals = compute_residuals(self.selection.validation, self.selection.outputs)
        return Decision(self.plan["score"], self.plan.get("threshold"), residuals=residuals)

    def recompute_residuals(self, cores: int) -> None:
        return None

    def rebuild_model(self, cores: int, test_rows: Any) -> tuple[Refit, str]:
        blend = build_blend(self.problem, self.plan, cores)
        return compute_timed_outputs(blend, test_rows), "all" if blend.is_refitted else "folds"

    def refit_model(self, problem: Problem, cores: int, deadline: float) -> Refit | None:
        blend = refit_blend(problem, self.plan, cores, deadline)
        return None if blend is None else Refit(blend)
