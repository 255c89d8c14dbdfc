"""The model that a finalizer builds from a search, and the interfaces of both."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from jaxhpo.ensemble.average_spec import AverageSpec
from jaxhpo.ensemble.blend import Blend
from jaxhpo.ensemble.blend_spec import BlendSpec
from jaxhpo.ensemble.decision import Decision
from jaxhpo.ensemble.intervals import Residuals
from jaxhpo.ensemble.selection import select_constant
from jaxhpo.ensemble.validation import ValidationSet
from jaxhpo.search.finalizer import SearchFinalizer
from jaxhpo.search.run import SearchResult
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.evaluation.refitting import Refit, compute_timed_outputs

# The time after the refit's deadline within which fold models must be loaded and tested.
GRACE_SECONDS = 0.3
# The values of `fitted_on` for a model that the time budget degraded, and their descriptions.
FALLBACKS = {
    "splits": "There was no time to refit on all rows, so the model is from the search's splits.",
    "sample": "No trial ended in time, so the model and its score are from a sample of the rows.",
    "nothing": "No fit ended in time, so the model predicts a constant.",
}


class EnsembleSpec(Protocol):
    """The members of a final model and how they combine: `AverageSpec` or `BlendSpec`."""

    @classmethod
    def from_outcome(cls, problem: Problem, search_outcome: Mapping[str, Any]) -> EnsembleSpec:
        """Return the spec that a study's `search_outcome` record stores."""

    def describe_members(self, model_name: str, prefix: str, max_members: int) -> dict[str, Any]:
        """Return the `members` and `ensemble` keys of a run's result, without `prefix` in names."""

    def choose_decision(
        self,
        result: SearchResult,
        load_predictions: Callable[[Trial], dict[int, np.ndarray]],
        stored_residuals: Residuals | None,
        cores: int,
        deadline: float,
    ) -> Decision:
        """Return the model's decision, from the validation predictions of the search `result`.

        Args:
            load_predictions: Returns a trial's stored predictions by split. Missing ones are
                computed again until `deadline`.
            stored_residuals: Those of the study's saved model.
        """

    def recompute_residuals(self, cores: int) -> Residuals | None:
        """Return the residuals for a finished study that stored none, if they can be computed."""

    def rebuild_model(self, cores: int, test_rows: Any) -> tuple[Refit, str]:
        """Fit the model again with no deadline, and return it with its `FinalModel.fitted_on`."""

    def refit_model(self, problem: Problem, cores: int, deadline: float) -> Refit | None:
        """Fit each member once on all rows of `problem`. Return None if `deadline` passes first."""


@dataclass(frozen=True)
class FinalModel:
    """A fitted model, and the search result updated with its actual best trial and members.

    Attributes:
        fitted_on: "all" the rows; "folds" of them, as is normal for a blend; or a key of
            `FALLBACKS`.
        defaults: The refit of the defaults, if it was requested and finished by the deadline.
    """

    refit: Refit
    result: SearchResult
    spec: EnsembleSpec
    fitted_on: str = "all"
    defaults: Refit | None = None

    @property
    def note(self) -> str | None:
        """A message for the user, if the model is a fallback or a constant."""
        if cause := FALLBACKS.get(self.fitted_on):
            return f"{cause} A longer time budget would give a better model."
        if not self.result.members:
            return "No model beat a constant on the validation rows, so the model predicts one."
        return None


class Finalizer(SearchFinalizer, Protocol):
    """Turns the trials of a search into a model: `RefitFinalizer` or `BlendFinalizer`."""

    def build_model(self, result: SearchResult, test_rows: Any = None) -> FinalModel:
        """Return the model of `result`, with its predictions for `test_rows`, by the deadline."""


def get_spec_type(search_outcome: Mapping[str, Any]) -> type[EnsembleSpec]:
    """Return the type of the spec that a study's `search_outcome` record stores."""
    return BlendSpec if search_outcome.get("plan") else AverageSpec


def build_constant_model(problem: Problem, result: SearchResult, test_rows: Any) -> FinalModel:
    """Return a blend with no members, for a search `result` that has no fitted model."""
    selection = select_constant(ValidationSet(problem))
    plan = selection.plan
    result = replace(result, members=[], model_record={"plan": dict(plan)})
    refit = compute_timed_outputs(Blend([], plan), test_rows)
    return FinalModel(refit, result, BlendSpec(problem, plan, selection), "nothing")
