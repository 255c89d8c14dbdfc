"""What a search needs from the code that turns its trials into a model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from jaxhpo.policies.pretrained.prior import Prior
from jaxhpo.policies.spec import PolicySpec
from jaxhpo_envs.evaluation.budget import TimeBudget
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.open_trial import Candidate
from jaxhpo_envs.evaluation.records import Store, Trial
from jaxhpo_envs.evaluation.retention import Retention
from jaxhpo_envs.evaluation.scheduler import Prioritizer
from jaxhpo_envs.spaces import Params


class SearchContext(NamedTuple):
    """A search before its first trial.

    Attributes:
        has_prior: Whether the agent knows its space.
        trial_count: The number of trials that there is time for; infinite if that is unknown.
    """

    models: ModelSet
    costs: CostModel
    budget: TimeBudget
    store: Store
    has_prior: bool
    trial_count: float


class SearchSetup(NamedTuple):
    """How a finalizer needs the search to run.

    Attributes:
        candidates: To evaluate beside the policy's.
        reserved_trial_count: The trials of a trial limit that it needs after the search.
        max_time_fractions: As in `Engine`.
        prioritize: As in `Scheduler`.
    """

    models: ModelSet
    retention: Retention
    candidates: Sequence[Candidate] = ()
    reserved_trial_count: int = 0
    max_time_fractions: Mapping[str, float] = {}
    prioritize: Prioritizer | None = None


class SearchFinalizer(Protocol):
    """The part of a finalizer that `run_search` calls, in this order."""

    def create_prior(self, spec: PolicySpec, models: ModelSet) -> Prior | None:
        """Return the prior over the space of `models`, from the weights of `spec`."""

    def set_up(self, context: SearchContext) -> SearchSetup: ...

    def estimate_seconds(self, best: Trial, may_refine: bool) -> float:
        """Return the time to reserve from the search, while `best` is its best complete trial.

        Args:
            may_refine: Whether to include the time for refinement, which is optional.
        """

    def choose_winner(
        self, engine: Engine, best: Trial | None, may_add_trial: bool, may_refine: bool
    ) -> Trial | None:
        """Return the winner, after any further trials.

        Args:
            best: The best complete trial of the search.
            may_add_trial: Whether the trial limit allows another.
            may_refine: Whether the reason to stop allows a refined trial to win.
        """

    def choose_members(self, ranked: Sequence[Trial], seconds: float) -> list[Params]:
        """Return the configurations to refit in `seconds`, given the winner and the next best."""
