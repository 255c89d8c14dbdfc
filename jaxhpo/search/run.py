"""A whole search on real fits, from its settings to its winner."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from jaxhpo.policies.pretrained.weights import Weights
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.driver import Driver
from jaxhpo.search.finalizer import SearchContext, SearchFinalizer
from jaxhpo.search.model_design import ModelDesign
from jaxhpo.search.pruner import Pruner
from jaxhpo_envs.errors import NoResultError
from jaxhpo_envs.evaluation.budget import TimeBudget
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.gpu import get_used_device, limit_gpu_workers
from jaxhpo_envs.evaluation.gpu_pool import GpuPool
from jaxhpo_envs.evaluation.model_cache import TrialArtifacts
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Store, Trial, TrialKind, TrialState
from jaxhpo_envs.evaluation.scheduler import Scheduler
from jaxhpo_envs.pools import LocalPool
from jaxhpo_envs.spaces import Params, Space

# Under a time budget, one trial is open for this many that there is time for.
_TRIALS_PER_OPEN_TRIAL = 3


@dataclass(frozen=True)
class SearchResult:
    """A search that has a winner.

    Attributes:
        trials: The counted ones, in the order of proposal. Those still running are left out.
        best: The winner. It is incomplete only if time ran out before any trial was complete.
        members: What to refit: the winner's configuration, or those of an ensemble.
        retained: The trials that have models from the search, best first.
        unfinished: Those with models that the end of the search cut short, the furthest first.
        worker_use: The fraction of the CPU workers' time spent in fits, from the first to the end.
        fit_device: "gpu" if any fit of this run was on a GPU, or else "cpu".
        updates: The metrics of each A2C update.
        weights: The pretrained agent as this search left it, if it learned.
        model_record: The keys that the final model adds to a study's record of the search.
    """

    trials: list[Trial]
    best: Trial
    members: list[Params]
    defaults: Trial | None
    retained: list[TrialArtifacts]
    unfinished: list[TrialArtifacts]
    stop_reason: str
    n_fits: int
    worker_use: float
    fit_device: str
    updates: list[dict[str, float]]
    weights: Weights | None
    model_record: dict[str, Any] = field(default_factory=dict)


def run_search(
    problem: Problem,
    space: Space,
    config: SearchConfig,
    finalizer: SearchFinalizer,
    on_progress: Callable[[Engine], None] | None = None,
    store: Store | None = None,
) -> SearchResult:
    """Run a search, after retracing whatever `store` holds of it.

    Ctrl-C ends it with the reason "interrupted", if anything has finished.

    Raises:
        NoResultError: If no trial has a score, and `config` does not allow a constant.
    """
    config.require_end(space)
    if isinstance(config.pool, LocalPool):
        config = replace(config, pool=LocalPool(limit_gpu_workers(problem, config.pool.size)))
    budget, models = TimeBudget(config.deadline, config.clock), ModelSet(problem, space)
    costs = CostModel(problem, config.pool, config.refit_cores, config.n_test_rows)
    spec = PolicySpec.load(config.agent)
    if spec.weights is not None:
        spec = replace(spec, prior=finalizer.create_prior(spec, models), is_fit=True)
    trial_count = _estimate_trial_count(spec, models, costs, budget)
    setup = finalizer.set_up(
        SearchContext(models, costs, budget, store or Store(), bool(spec.prior), trial_count)
    )
    pruner = None
    if config.races:
        pruner = Pruner(spec.pruner, setup.models, config.n_envs, config.reports_partial_means)

    def estimate_finalization_seconds(best: Trial) -> float:
        return finalizer.estimate_seconds(best, may_refine=not driver.is_sampler_delayed)

    is_seeded = config.seed is not None and not config.follows_clock
    engine = Engine(
        setup.models,
        setup.retention,
        Scheduler(is_seeded, pruner is not None, setup.prioritize),
        budget,
        timeout=config.trial_timeout,
        max_time_fractions=setup.max_time_fractions,
        estimate_finalization_seconds=estimate_finalization_seconds,
        on_progress=on_progress,
    )
    for candidate in setup.candidates:
        engine.submit(candidate)
    max_trials = config.max_trials or math.inf
    max_proposals = max_trials - config.n_refined - setup.reserved_trial_count
    # A few trials on several threads each are better than many that time cuts short.
    uses_threads = config.pool.shared_cores and engine.dispatcher.uses_threads
    is_narrow = uses_threads and not setup.prioritize
    max_open_trials = trial_count / _TRIALS_PER_OPEN_TRIAL if is_narrow else math.inf
    driver = Driver(engine, spec, pruner, config, max_proposals, max_open_trials)

    with engine.run_workers():
        reason = driver.run()
        worker_use = engine.dispatcher.get_worker_use()
        engine.end_search(keeps_provisional=reason not in ("converged", "target"))
        ranked = [t for t in engine.trials if t.kind is TrialKind.SEARCH and t.splits]
        ranked.sort(key=lambda trial: (not trial.is_complete, -trial.reward, trial.number))
        best = next((trial for trial in ranked if trial.is_complete), None)
        trial_total = max(driver.proposal_count, len(engine.stored_points))
        trial_total += sum(trial.kind is TrialKind.REFINEMENT for trial in engine.trials)
        # A trial that reached the target is not refined, as its score could fall below it.
        may_refine = reason not in ("target", "callback")
        if best or reason is None:
            best = finalizer.choose_winner(engine, best, trial_total < max_trials, may_refine)

    retained = engine.retention.get_best_artifacts()
    if reason is None and best is None and retained:
        best = retained[0].trial
    if isinstance(engine.error, KeyboardInterrupt) and best:
        reason = "interrupted"
    elif engine.error:
        raise engine.error
    trials = sorted(engine.trials, key=lambda trial: trial.number)
    has_errors = any(trial.state is TrialState.FAILED for trial in trials)
    if best is None and (reason or has_errors or not config.allows_constant):
        raise _create_no_result_error(trials, config)
    best = best or Trial(0, {}, TrialState.PRUNED, kind=TrialKind.SAMPLE)
    timeout_count = sum(trial.state is TrialState.TIMED_OUT for trial in trials)
    if timeout_count and config.trial_timeout is None:
        message = f"{timeout_count} trials passed the default time limit; set trial_timeout."
        warnings.warn(message, stacklevel=3)
    if isinstance(config.pool, GpuPool) and (cause := config.pool.fallback_reason):
        warnings.warn(f"Some fits ran on the CPU, not the GPU. The first: {cause}", stacklevel=3)

    seconds = 0.0 if reason == "interrupted" else engine.spare_seconds
    members = finalizer.choose_members([best, *(t for t in ranked if t is not best)], seconds)
    weights = spec.weights if driver.updates else None
    return SearchResult(
        trials=trials,
        best=best,
        members=members,
        defaults=engine.defaults,
        retained=retained,
        unfinished=engine.retention.abandoned,
        stop_reason=reason or "time_budget",
        n_fits=engine.dispatcher.fit_count,
        worker_use=worker_use,
        fit_device=get_used_device(problem, config.pool),
        updates=driver.updates,
        weights=weights and replace(weights, network=driver.proposer.get_network_weights()),
    )


def _estimate_trial_count(
    spec: PolicySpec, models: ModelSet, costs: CostModel, budget: TimeBudget
) -> float:
    """Return how often the best guess of the cheapest model fits in `budget`."""
    if not budget.is_limited:
        return math.inf
    designs = (ModelDesign(spec, f, costs, budget.seconds_left) for f in models.factories.values())
    return max(design.trial_count for design in designs)


def _create_no_result_error(trials: list[Trial], config: SearchConfig) -> Exception:
    failures = [trial for trial in trials if trial.has_failed]
    if not failures:
        return NoResultError(
            f"No trial finished within the time budget of {config.time_budget:g} s."
        )
    first = next((trial for trial in failures if trial.state is TrialState.FAILED), failures[0])
    hint = " Raise the trial timeout." if first.state is TrialState.TIMED_OUT else ""
    error = NoResultError(f"All {len(failures)} finished trials failed. {first.error}{hint}")
    error.__cause__ = first.exception
    return error
