"""The policy behind Optuna's sampler interface. All its state is derived from the study."""

import functools
import math
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhpo.policies import DEFAULT_AGENT
from jaxhpo.policies.protocol import StopConfig
from jaxhpo.policies.pruned_rewards import estimate_pruned_reward
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.inferred_space import InferredSpace, TrialSuggestions
from jaxhpo.search.initial_design import generate_initial_points
from jaxhpo.search.proposer import MAX_ENVS, Proposer
from jaxhpo.search.scalarization import Outcome, Scalarizer
from jaxhpo_envs.errors import JaxhpoError, require_count
from jaxhpo_envs.spaces import Categorical, Dimension, Float, Int

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution
    from optuna.trial import FrozenTrial

try:
    from optuna.samplers import BaseSampler
except ModuleNotFoundError:
    # The error waits for a call, so that `from jaxhpo import *` works without the extra.
    BaseSampler = object  # type: ignore[assignment, misc]

_N_INITIAL_TRIALS = 6
_TRIALS_PER_WEIGHTING = 2


class OptunaSampler(BaseSampler):
    """Proposes the trials of an Optuna study.

    Args:
        seed: The same seed gives the same trials, if they run one at a time.
        agent: The search policy.
        n_envs: The number of running trials that the policy allows for.
    """

    def __init__(
        self, seed: int | None = None, *, agent: str = DEFAULT_AGENT, n_envs: int = 8
    ) -> None:
        if BaseSampler is object:
            raise JaxhpoError("OptunaSampler needs optuna: install jaxhpo with its [optuna] extra.")
        require_count("n_envs", n_envs, maximum=MAX_ENVS)
        if seed is not None:
            require_count("The seed", seed, minimum=0)
        self._seed, self._agent, self._n_envs = seed, agent, n_envs
        self._entropy = np.random.SeedSequence(seed).entropy
        self._spec = PolicySpec.load(agent)
        self._lock = threading.Lock()
        self._adapter: _StudyAdapter | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments; a copy derives the rest from its study."""
        return functools.partial(type(self), agent=self._agent, n_envs=self._n_envs), (self._seed,)

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Return no space. A trial's values are chosen together, and decoded one at a time."""
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {
            name: self.sample_independent(study, trial, name, distribution)
            for name, distribution in search_space.items()
        }

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        with self._lock:
            coordinate = self._get_coordinates(study, trial).get(param_name)
        if coordinate is None:
            coordinate = self._create_rng(trial.number, zlib.crc32(param_name.encode())).random()
        dimension = _to_dimension(param_distribution)
        value = dimension.decode(coordinate)
        if isinstance(dimension, Int):
            value = _avoid_rounding_out_of_range(value, dimension)
        return param_distribution.to_external_repr(value)

    def _get_coordinates(self, study: Study, trial: FrozenTrial) -> dict[str, float]:
        adapter, key = self._adapter, (study.study_name, trial.number, trial.datetime_start)
        if adapter is None or key not in adapter.proposals:
            trials = study.get_trials(deepcopy=False)
            if adapter is None or not adapter.is_same_study(study, trials):
                adapter = self._adapter = _StudyAdapter(
                    study, self._spec, self._n_envs, self._create_rng
                )
            adapter.proposals[key] = adapter.propose_trial(trial.number, trials)
        return adapter.proposals[key]

    def _create_rng(self, *keys: int) -> np.random.Generator:
        """`keys` include the trial's number, so that workers with one seed draw independently."""
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=keys))


class _StudyAdapter:
    """Synchronizes a `Proposer` with one study, and recreates it if the space or rewards change.

    Attributes:
        proposals: The coordinates of this process's running trials, by study, number and start.
    """

    def __init__(
        self, study: Study, spec: PolicySpec, n_envs: int, rng: Callable[..., np.random.Generator]
    ) -> None:
        self._name, self._spec, self._n_envs, self._create_rng = study.study_name, spec, n_envs, rng
        self._signs = np.array([1 if d.name == "MAXIMIZE" else -1 for d in study.directions])
        self.proposals: dict[tuple[str, int, Any], dict[str, float]] = {}
        self._start_times: dict[int, Any] = {}
        self._suggestions: dict[int, TrialSuggestions] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._n_feasible = self._n_infeasible = 0
        self._points: dict[int, np.ndarray | None] = {}
        self._incumbent: FrozenTrial | None = None
        self._inferred = InferredSpace([])
        self._proposer: Proposer | None = None
        self._slots: dict[int, int] = {}
        self._scalarization_key: tuple[int, ...] = ()

    def is_same_study(self, study: Study, trials: Sequence[FrozenTrial]) -> bool:
        """Another study can have the same name, but its first trial began at another time."""
        start = trials[0].datetime_start
        is_same = self._start_times.get(trials[0].number, start) == start
        return is_same and study.study_name == self._name

    def propose_trial(self, number: int, trials: Sequence[FrozenTrial]) -> dict[str, float]:
        self._start_times[trials[0].number] = trials[0].datetime_start
        unrecorded_trials = [trial for trial in trials if trial.number not in self._suggestions]
        finished = self._record_finished_trials(
            [trial for trial in unrecorded_trials if trial.state.is_finished()]
        )
        if not all(self._inferred.is_consistent_with(self._suggestions[n]) for n in finished):
            self._inferred = InferredSpace(
                [self._suggestions[n] for n in sorted(self._suggestions)]
            )
            self._proposer, self._points = None, {}
        if not self._inferred.space.names:
            return {}
        weighting = number // _TRIALS_PER_WEIGHTING if len(self._signs) > 1 else 0
        # The penalty's scales are estimated again whenever either count doubles.
        counts = (self._n_feasible, self._n_infeasible) if self._n_infeasible else ()
        scalarization_key = weighting, *(count.bit_length() for count in counts)
        if self._proposer is None or scalarization_key != self._scalarization_key:
            self._scalarization_key, finished = scalarization_key, list(self._suggestions)
            self._proposer = self._create_proposer(number, weighting)
        proposer = self._proposer
        self._tell_results(proposer, finished)
        for trial in unrecorded_trials:
            if trial.state.name == "RUNNING" and trial.number != number:
                self._register_running_trial(proposer, trial)
        if proposer.busy.all():
            # The oldest trial releases its slot, and will be told like another process's.
            proposer.busy[self._slots.pop(next(iter(self._slots)))] = False
        slot = int(proposer.busy.argmin())
        if proposer.ask(slot) is None:
            return {}
        self._slots[number] = slot
        return self._inferred.get_coordinates(proposer.points[slot])

    def _record_finished_trials(self, finished: list[FrozenTrial]) -> list[int]:
        self._incumbent = max(
            filter(_has_result, [self._incumbent, *finished] if self._incumbent else finished),
            key=lambda trial: self._signs[0] * trial.values[0],
            default=None,
        )
        for trial in finished:
            self._suggestions[trial.number] = _get_suggestions(trial)
            violations = {name: excess for name, excess in trial.constraints.items() if excess > 0}
            rewards = _compute_rewards(trial, self._incumbent, self._signs)
            self._outcomes[trial.number] = Outcome(rewards, violations)
            self._n_infeasible += bool(violations)
            self._n_feasible += not violations and bool(np.isfinite(rewards).all())
        self.proposals = {
            key: point for key, point in self.proposals.items() if key[1] not in self._suggestions
        }
        return [trial.number for trial in finished]

    def _create_proposer(self, number: int, weighting: int) -> Proposer:
        space = self._inferred.space
        self._scalarizer = Scalarizer(
            list(self._outcomes.values()), self._create_rng(weighting, 0, 0)
        )
        self._slots = {}
        seed = int(self._create_rng(number).integers(2**63))
        initial_design = functools.partial(
            generate_initial_points, self._spec, space, max(_N_INITIAL_TRIALS - number, 0)
        )
        proposer = Proposer(self._spec, space, self._n_envs, seed, StopConfig(), initial_design)
        if self._proposer is not None:
            # The space is unchanged, so `_points` and the tried configurations still apply.
            proposer.history = self._proposer.history
        return proposer

    def _tell_results(self, proposer: Proposer, numbers: list[int]) -> None:
        backlog = []
        rewards = self._scalarizer.compute_rewards([self._outcomes[number] for number in numbers])
        for number, reward in zip(numbers, rewards, strict=True):
            slot = self._slots.pop(number, None)
            if number not in self._points:
                self._points[number] = self._register_point(
                    proposer, number, self._suggestions[number], slot
                )
            if (point := self._points[number]) is None:
                if slot is not None:
                    proposer.busy[slot] = False
            elif slot is None:
                backlog.append((reward, point))
            else:
                # An enqueued value, or one that the space did not foresee, moves the point.
                if not np.allclose(point, proposer.points[slot], atol=1e-4):
                    proposer.occupy_slot(slot, point)
                proposer.tell(slot, reward)
        for reward, point in backlog:
            proposer.tell_point(point, reward)

    def _register_running_trial(self, proposer: Proposer, trial: FrozenTrial) -> None:
        """Mark as pending a running `trial` that this process did not propose."""
        if trial.number in self._slots:
            return
        suggestions = _get_suggestions(trial)
        if self._inferred.is_consistent_with(suggestions):
            point = self._register_point(proposer, trial.number, suggestions, None)
            # One slot stays free for the trial that is being proposed.
            if point is not None and (~proposer.busy).sum() > 1:
                self._slots[trial.number] = slot = int(proposer.busy.argmin())
                proposer.occupy_slot(slot, point)

    def _register_point(
        self, proposer: Proposer, number: int, suggestions: TrialSuggestions, slot: int | None
    ) -> np.ndarray | None:
        """Return the point of trial `number`, and add it to the history of `proposer`.

        A coordinate that the trial did not suggest is as proposed, or else random. With a constant
        there, the policy would keep exploring a parameter that has no effect.
        """
        space = self._inferred.space
        if slot is None:
            default_point = self._create_rng(number).random(space.n_dims, np.float32)
        else:
            default_point = proposer.points[slot]
        point = self._inferred.encode(suggestions, default_point) if suggestions.values else None
        if point is not None:
            proposer.history.add(space.decode(point))
        return point


def _to_dimension(distribution: Any) -> Dimension:
    """Return the range of Optuna's internal values, in which a choice is its index."""
    if hasattr(distribution, "choices"):
        return Categorical(range(len(distribution.choices)))
    return _create_range(distribution.low, distribution.high, distribution.log, distribution.step)


@functools.lru_cache(maxsize=1024, typed=True)
def _create_range(low: float, high: float, log: bool, step: float | None) -> Dimension:
    return (Int if isinstance(low, int) else Float)(low, high, bool(log), step)


def _avoid_rounding_out_of_range(value: int, dimension: Int) -> int:
    """Optuna stores `value` as a float64, which can round a large one past the bounds.

    Return the nearest level that is stored within them, or `value` if there is none.
    """
    low, high, step = dimension.low, dimension.high, dimension.step
    if float(value) > high:
        value_in_range = low + (int(math.nextafter(value, -math.inf)) - low) // step * step
    elif float(value) < low:
        value_in_range = low - (low - int(math.nextafter(value, math.inf))) // step * step
    else:
        return value
    return value_in_range if low <= value_in_range <= high else value


def _get_suggestions(trial: FrozenTrial) -> TrialSuggestions:
    # Another thread may be adding to a running trial.
    distributions, params = dict(trial.distributions), dict(trial.params)
    names = [name for name in distributions if name in params]
    return TrialSuggestions(
        {name: _to_dimension(distributions[name]) for name in names},
        {name: distributions[name].to_internal_repr(params[name]) for name in names},
        trial.state.name != "FAIL",
    )


def _has_result(trial: FrozenTrial) -> bool:
    """Return whether `trial` is complete and feasible, with a finite first value."""
    if trial.state.name != "COMPLETE" or not math.isfinite(trial.values[0]):
        return False
    return not any(excess > 0 for excess in trial.constraints.values())


def _compute_rewards(
    trial: FrozenTrial, incumbent: FrozenTrial | None, signs: np.ndarray
) -> np.ndarray:
    """Return a reward for each objective, where greater is better; NaN for a failure."""
    if trial.state.name == "COMPLETE":
        return signs * trial.values
    if trial.state.name == "PRUNED" and trial.last_step is not None and incumbent:
        curves, sign = (trial.intermediate_values, incumbent.intermediate_values), int(signs[0])
        return np.array([estimate_pruned_reward(*curves, sign * incumbent.values[0], sign)])
    return signs * math.nan
