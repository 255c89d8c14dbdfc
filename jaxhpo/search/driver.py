"""The loop on real fits: actions go to the environments, and their transitions to the policy."""

import contextlib
import functools
import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxhpo.policies import stopping
from jaxhpo.policies.protocol import StopConfig, StopStatus
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.portfolio import create_initial_design
from jaxhpo.search.proposer import Proposer
from jaxhpo.search.pruner import Pruner
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.host import TrialHost
from jaxhpo_envs.evaluation.transitions import Action, ActionKind, Transition
from jaxhpo_envs.pools.forks import is_jax_inherited

# Unless it follows the clock, the sampler runs when one in this many environments has a result.
_ENVS_PER_RESULT = 8
# The trials without a gain that end a search. A prior finds good trials sooner.
_N_TRIALS_NO_CHANGE, _N_TRIALS_NO_CHANGE_WITH_PRIOR = 40, 24
# A gain counts if it exceeds one standard error, or this many if the user has allotted a time.
_BUDGETED_GAIN_STD_ERRORS = 0.4
_JAX_LOAD_SECONDS = 1.5
# The trials of a sampler that compiling has delayed, which take precedence over refinement.
_MIN_SAMPLER_TRIALS = 2

type _BatchedStep = Callable[[int, Action], Transition]


class Driver:
    """Steps `config.n_envs` environments with the actions of a proposer and a pruner.

    Both see only the environments' transitions. JAX loads in a thread as the initial design nears
    its end, and until the sampler takes over, the environments' host step is called directly.

    Args:
        max_proposals: The trials to start, unless an earlier run started more.
        max_open_trials: The most that are open at once under a time budget.

    Attributes:
        updates: For each A2C update, the number of trials that had ended and the update's metrics.
    """

    def __init__(
        self,
        engine: Engine,
        spec: PolicySpec,
        pruner: Pruner | None,
        config: SearchConfig,
        max_proposals: float,
        max_open_trials: float = math.inf,
    ) -> None:
        self._engine, self._spec, self._pruner, self._config = engine, spec, pruner, config
        self._max_proposals = max(max_proposals, len(engine.stored_points))
        self._max_open_trials = max(1, min(config.n_envs, max_open_trials))
        self.updates: list[dict[str, float]] = []
        self.proposal_count = self._result_count = self._sampled_result_count = 0
        # Why no more trials will start, once that is so.
        self._stop_reason = None if self._max_proposals > 0 else "max_trials"
        self._can_load = "jax" in sys.modules or engine.budget.seconds_left > _JAX_LOAD_SECONDS
        self._loading: Future[_BatchedStep | None] | None = None
        self._cache_miss = threading.Event()
        self._is_sampling = False
        self._design_count = 0
        # The warm start's trials: those that have not ended, and the slots of those that run.
        self._pending_warm_count = len(config.warm_design.points)
        self._warm_slots: set[int] = set()

        n_trials_no_change = _N_TRIALS_NO_CHANGE_WITH_PRIOR if spec.prior else _N_TRIALS_NO_CHANGE
        self._min_gain_std_errors = _BUDGETED_GAIN_STD_ERRORS if config.time_budget else 1.0
        stop = StopConfig(
            math.inf if config.target_score is None else config.target_score,
            n_trials_no_change if config.early_stop else math.inf,
            self._min_gain_std_errors * engine.problem.relative_noise,
        )
        self._warm_trial_limit = float(
            stopping.get_trial_limit(stop, config.warm_design.trial_count)
        )
        scoring = engine.problem.scoring
        scorer = scoring.scorers.get(str(scoring.objective), next(iter(scoring.scorers.values())))
        is_standard = not callable(scorer.spec)
        self.proposer = Proposer(
            spec, engine.space, config.n_envs, config.seed, stop, self._create_design, is_standard
        )
        self.proposer.script.extend(engine.stored_points)

    @property
    def is_sampler_delayed(self) -> bool:
        """Whether the sampler was due, but had to be compiled, and its first trials are pending."""
        return (
            self._cache_miss.is_set()
            and not self._stop_reason
            and self._design.min_count
            <= self._result_count
            < self._design_count + _MIN_SAMPLER_TRIALS
        )

    def run(self) -> str | None:
        """Return why the search stopped, or None if the engine halted or the time is too short."""
        engine, action = self._engine, Action.create(*self.proposer.points.shape)
        host = TrialHost(engine, self._config.n_envs, self._can_start_sampling)
        step_envs: Callable[[Action], Transition] = host.step
        with contextlib.ExitStack() as stack:
            while True:
                if self._can_start_sampling():
                    self._is_sampling, step_envs = True, stack.enter_context(self._connect(host))
                if reason := self._update_policy(action):
                    return reason
                self._start_loading()
                if not self.proposer.busy.any():
                    if self._stop_reason or not self._loading:
                        return self._stop_reason
                    if not engine.wait_until(self._loading.done):
                        return None
                    continue
                trial_count = len(engine.trials)
                transition = step_envs(action)
                if self._call_callbacks(trial_count):
                    return "callback"
                if transition.halted.any():
                    return None
                action = self._observe(transition)

    def _observe(self, transition: Transition) -> Action:
        """Give the proposer the rewards of `transition`, and return the pruner's action."""
        for slot in np.flatnonzero(transition.done).tolist():
            means = transition.observation.scores[slot, -len(self._engine.problem.splits) :]
            std_error = _compute_std_error(means)
            reward = float(transition.reward[slot])
            # Every fit has a fixed cost too, so a very short one is not cheaper in proportion.
            log_work = math.log1p(transition.observation.relative_work[slot])
            self.proposer.tell(slot, reward, self._min_gain_std_errors * std_error, log_work)
            self._result_count += 1
            if slot in self._warm_slots:
                self._record_warm_result(slot, reward)
        action = Action.create(*self.proposer.points.shape)
        if self._pruner:
            self._pruner.decide(transition, action)
        return action

    def _record_warm_result(self, slot: int, reward: float) -> None:
        self._warm_slots.remove(slot)
        self._pending_warm_count -= 1
        if reward > self.proposer.incumbent.reward:
            trial_count = self._config.warm_design.trial_count
            self.proposer.incumbent = stopping.Incumbent(reward, trial_count)

    def _update_policy(self, action: Action) -> str | None:
        """Return a reason to stop now, or else add to `action` the trials that are due to start."""
        config, proposer = self._config, self.proposer
        if self._is_sampling:
            batch_size = 1 if config.follows_clock else math.ceil(config.n_envs / _ENVS_PER_RESULT)
            new_count = self._result_count - self._sampled_result_count
            if new_count < batch_size and self._sampled_result_count and proposer.busy.any():
                return None
            status, self._sampled_result_count = proposer.step(), self._result_count
            if metrics := proposer.get_update_metrics():
                self.updates.append({"n_trials": self._result_count} | metrics)
        else:
            status = proposer.check_stop()
        if status is StopStatus.TARGET:
            return "target"
        may_converge = self._result_count >= config.min_trials and not self._pending_warm_count
        # A blend gains from trials that are not the best, so it uses its time for the whole design.
        if self._engine.scheduler.prioritize and not self._may_end_in_design:
            may_converge &= self.proposal_count >= self._design.min_count
        if status and may_converge and not self._stop_reason:
            self._stop_reason = "converged"
            # By the clock only a few trials are open, and they have started.
            if not config.follows_clock:
                return self._stop_reason
        self._start_trials(action)
        return None

    def _start_trials(self, action: Action) -> None:
        config, proposer = self._config, self.proposer
        # By the clock, each trial is chosen only one trial before its start.
        width = min(self._max_open_trials, config.pool.size + 1)
        width += self._engine.scheduler.deferrable_count
        free_count = int(width if config.follows_clock else config.n_envs) - proposer.busy.sum()
        for slot in np.flatnonzero(~proposer.busy)[: max(free_count, 0)].tolist():
            if self._stop_reason or not (
                self._is_sampling or self.proposal_count < self._design.max_count
            ):
                return
            if proposer.ask(slot) is None:
                self._stop_reason = "exhausted"
                return
            action.kind[slot], action.point[slot] = ActionKind.START, proposer.points[slot]
            if self.proposal_count < len(config.warm_design.points):
                self._warm_slots.add(slot)
            self.proposal_count += 1
            self._design_count += not self._is_sampling
            if self.proposal_count >= self._max_proposals:
                self._stop_reason = "max_trials"

    def _create_design(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        # Under a small trial limit, the sampler still gets half of the trials.
        count = math.ceil(min(self._config.n_envs, self._max_proposals / (1 + self._can_load)))
        design = create_initial_design(self._spec, self._engine, self._config, count, rng)
        warm_points = np.array(self._config.warm_design.points, np.float32)
        self._design = design._replace(
            points=itertools.chain(warm_points, design.points),
            min_count=design.min_count + len(warm_points),
            max_count=design.max_count + len(warm_points),
        )
        return itertools.takewhile(lambda _: not self._is_sampling, self._design.points)

    def _can_start_sampling(self) -> bool:
        """In seeded order the whole initial design ends first, however soon JAX has loaded."""
        if self._is_sampling or self._stop_reason or not (self._loading and self._loading.done()):
            return False
        if self._engine.scheduler.is_seeded and self.proposer.busy.any():
            return False
        return self._result_count > 0 and self.proposal_count >= self._design.min_count

    @property
    def _may_end_in_design(self) -> bool:
        """Whether an unbeaten warm start can converge before the sampler has a turn."""
        limit, incumbent = self._warm_trial_limit, self.proposer.incumbent
        if not (self._config.warm_design.trial_count and limit < self._design.max_count):
            return False
        is_unbeaten = self.proposer.is_unbeaten(incumbent.reward)
        return self._pending_warm_count > 0 or (is_unbeaten and self._result_count <= limit)

    def _start_loading(self) -> None:
        is_near = self.proposal_count + self._config.pool.size >= self._design.min_count
        is_needed = is_near and not (self._loading or self._stop_reason or self._may_end_in_design)
        if self._can_load and is_needed:
            # In a thread, because neither a deadline nor Ctrl-C can stop JAX from loading.
            executor = ThreadPoolExecutor(1)
            self._loading = executor.submit(self._load)
            executor.shutdown(wait=False)
            self._loading.add_done_callback(lambda _: self._engine.notify())

    def _load(self) -> _BatchedStep | None:
        """Load the sampler, and return the batched step, or None if this process cannot run JAX."""
        from jaxhpo.search import programs

        self.proposer.load(on_compile=self._cache_miss.set)
        if self._pruner:
            self._pruner.load(on_compile=self._cache_miss.set)
        shape = *self.proposer.points.shape, len(self._engine.models.steps)
        return None if is_jax_inherited() else _compile_step(*shape, programs.get_host_device())

    @contextlib.contextmanager
    def _connect(self, host: TrialHost) -> Iterator[Callable[[Action], Transition]]:
        from jaxhpo_envs.fit_step import register_host_step

        batched_step = self._loading and self._loading.result()
        if batched_step and self._pruner:
            self._pruner.use_program()
        with register_host_step(host.step) as handle:
            yield functools.partial(batched_step, handle) if batched_step else host.step

    def _call_callbacks(self, first_index: int) -> bool:
        """Show the user's callbacks the trials from `first_index`, and return whether one stops."""
        config, should_stop = self._config, False
        for trial in self._engine.trials[first_index:]:
            if trial.has_failed and config.stop_on_error:
                raise trial.exception or JaxhpoError(f"{trial.params} failed. {trial.error}")
            for callback in config.callbacks:
                should_stop |= callback(trial) is True
        return should_stop


def _compute_std_error(means: np.ndarray) -> float:
    """Return the standard error of the last of `means`, the running means of the splits' scores."""
    deviations = np.diff((means - means[-1]) * np.arange(1, len(means) + 1), prepend=0)
    return float(np.hypot.reduce(deviations) / math.sqrt(len(means) * max(len(means) - 1, 1)))


@functools.cache
def _compile_step(
    env_count: int, dimension_count: int, fit_count: int, device: Any
) -> _BatchedStep:
    """Compile the environments' step apart from the policy, as a callback cannot be stored."""
    import jax

    from jaxhpo.search.programs import isolate_from_caller
    from jaxhpo_envs.fit_step import decode_float64, encode_float64, run_trial_env_step

    step = jax.jit(jax.vmap(functools.partial(run_trial_env_step, fit_count=fit_count), (None, 0)))
    action = encode_float64(Action.create(env_count, dimension_count))
    with isolate_from_caller(), jax.default_device(device):
        program = step.lower(np.int32(0), action).compile()

    @isolate_from_caller()
    def step_envs(handle: int, action: Action) -> Transition:
        return decode_float64(program(np.int32(handle), encode_float64(action)))

    return step_envs
