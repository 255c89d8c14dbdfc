"""The settings of a search on real fits."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from jaxhpo.policies import DEFAULT_AGENT
from jaxhpo.search.proposer import MAX_ENVS
from jaxhpo.search.warm_design import WarmDesign
from jaxhpo_envs.errors import JaxhpoError, require_count
from jaxhpo_envs.pools import LocalPool, Pool, count_workers
from jaxhpo_envs.spaces import Space

MAX_ENSEMBLE = 64
# As a share of the time budget.
_REFIT_OVERTIME = 0.04


@dataclass(frozen=True)
class SearchConfig:
    """The settings that all front ends share.

    Attributes:
        started: The time by `clock` from which `time_budget` counts.
        racing: None races whenever early stop is on, except on a grid.
        min_trials: The search does not count as converged before this many have ended.
        n_refined: The trials of `max_trials` that went on refinement before it was set.
        ensemble: The number of configurations to refit and average, or the most in a blend.
        max_predict_ms: The time in which the final model must predict one row.
        allows_constant: If no fit ends in time, the model is a constant, in place of an error.
        callbacks: Each gets every trial as it ends, and stops the search by returning True.
        refit_cores: Keep time to refit the winner on this many cores; 0 if it is not refitted.
        extra_refit_count: The work of any refits after the final model's, in refits on all rows.
        closing_seconds: The time to keep for whatever follows them.
        n_test_rows: The rows that the final model must predict within the time budget.
        reports_partial_means: A pruned trial's mean so far is shown, so it must not be the best.
        stop_on_error: End the search at the first failed trial.
        warm_design: The points of an earlier study, which precede the initial design.
    """

    pool: Pool
    started: float
    agent: str = DEFAULT_AGENT
    n_envs: int = 16
    max_trials: int | None = None
    time_budget: float | None = None
    trial_timeout: float | None = None
    target_score: float | None = None
    early_stop: bool = True
    racing: bool | None = None
    seed: int | None = None
    min_trials: int = 0
    n_refined: int = 0
    ensemble: int = 1
    max_predict_ms: float | None = None
    refit_cores: int = 0
    extra_refit_count: float = 0.0
    closing_seconds: float = 0.0
    n_test_rows: int = 0
    reports_partial_means: bool = False
    stop_on_error: bool = False
    allows_constant: bool = False
    warm_design: WarmDesign = field(default_factory=WarmDesign)
    clock: Callable[[], float] = time.monotonic
    callbacks: Sequence[Callable[[Any], Any]] = ()

    def __post_init__(self) -> None:
        if self.max_trials is not None:
            require_count("max_trials", self.max_trials)
        require_count("n_envs", self.n_envs, maximum=MAX_ENVS)
        require_count("ensemble", self.ensemble, maximum=MAX_ENSEMBLE)
        for name in ("time_budget", "trial_timeout", "max_predict_ms"):
            duration = getattr(self, name)
            if duration is not None and not (
                isinstance(duration, int | float | np.number) and duration > 0
            ):
                unit = "milliseconds" if name.endswith("_ms") else "seconds"
                raise JaxhpoError(f"{name} must be a number of {unit} above 0, got {duration!r}.")

    def require_end(self, space: Space) -> None:
        is_limited = self.max_trials or self.time_budget or self.target_score is not None
        if not (is_limited or self.early_stop or space.is_finite or self.agent == "grid"):
            raise JaxhpoError("Without early stop, give a trial limit, a time budget or a target.")

    @property
    def races(self) -> bool:
        return self.early_stop and self.agent != "grid" if self.racing is None else self.racing

    @property
    def follows_clock(self) -> bool:
        """Whether only time limits the search, so that a seed could not fix its result anyway."""
        return self.time_budget is not None and self.max_trials is None

    @property
    def refit_deadline(self) -> float:
        """A refit may run a little late, as stopping it loses all its work."""
        return self.deadline + _REFIT_OVERTIME * (self.time_budget or 0.0)

    @property
    def deadline(self) -> float:
        return self.started + (self.time_budget or math.inf) - self.closing_seconds


def python_config(
    started: float, n_jobs: int | None, client: Any, random_state: Any, **settings: Any
) -> SearchConfig:
    """From the arguments that scikit-learn's estimators take."""
    from sklearn.utils import check_random_state

    seed = random_state
    if seed is not None and not isinstance(seed, Integral):
        seed = check_random_state(seed).randint(2**31 - 1)
    cores = count_workers(n_jobs)
    pool: Pool = LocalPool(cores)
    if client is not None:
        from jaxhpo_envs.pools.dask import DaskPool

        pool = DaskPool(client)
    settings.setdefault("refit_cores", cores)
    return SearchConfig(pool, started, seed=seed, **settings)
