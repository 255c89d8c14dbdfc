"""A gymnax environment that replays a blend's search from recorded fits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxhpo_envs.jax_support.gymnax_import import environment, spaces
from jaxhpo_envs.replay.blend import LOSS_FLOOR, Members, add_member, compute_log_loss_ratio
from jaxhpo_envs.replay.recordings import load_recordings
from jaxhpo_envs.replay.status import Choice, SearchStatus
from jaxhpo_envs.replay.tables import ReplayTables, list_choices, stack_recordings

_NO_TRIAL = -1


@struct.dataclass
class ReplayParams(environment.EnvParams):
    """Each episode samples a table, and `budget`, `slowness` and `price` from log-uniform ranges.

    Attributes:
        budget: The time budget in seconds.
        slowness: The multiplier of the recorded fit times.
        price: The penalty for using the whole budget, in log test loss.
        start_seconds: When the first fit starts.
        loading_seconds: How long one worker is then unavailable while JAX loads.
        finalization_seconds: The time reserved for selecting the blend.
    """

    max_steps_in_episode: int = 1000
    tables: ReplayTables = struct.field(kw_only=True)
    budget: tuple[float, float] = (8.0, 120.0)
    slowness: tuple[float, float] = (0.5, 4.0)
    price: tuple[float, float] = (0.003, 0.003)
    start_seconds: float = 2.5
    loading_seconds: float = 2.5
    finalization_seconds: float = 0.5


@struct.dataclass
class ReplayState(environment.EnvState):
    """One search. `test_loss` is the current blend's, in the units of `SearchStatus.loss`.

    Attributes:
        idle_times: `[W]`, when each worker will have finished its assigned fits.
        queue, finish_times: `[W]`, the open trials' choices, oldest first, and when they finish.
    """

    table: jax.Array
    slowness: jax.Array
    status: SearchStatus
    members: Members
    test_loss: jax.Array
    idle_times: jax.Array
    queue: jax.Array
    finish_times: jax.Array
    has_stopped: jax.Array


class ReplayEnv(environment.Environment):
    """Action `i` starts a trial of `choices[i]`; action `len(choices)` stops starting trials.

    A step lasts until the oldest open trial finishes, so `n_workers + 1` trials are open. A choice
    that was already started or was not recorded starts nothing. The observation is a
    `SearchStatus`. The reward is the decrease in the blend's log test loss, minus the time penalty.
    """

    def __init__(self, choices: Sequence[Choice], n_workers: int = 2) -> None:
        self.choices, self.n_workers = list(choices), n_workers

    @classmethod
    def load(
        cls, directory: str | Path, choices: Sequence[Choice] | None = None, n_workers: int = 2
    ) -> tuple[ReplayEnv, ReplayParams]:
        """Return an environment and its default parameters.

        Args:
            directory: The output of `jaxhpo collect --model auto`.
            choices: The actions, in order; by default all recorded choices, sorted.
            n_workers: The number of simulated workers.
        """
        recordings = load_recordings(Path(directory))
        env = cls(choices or list_choices(recordings), n_workers)
        return env, ReplayParams(tables=jax.device_put(stack_recordings(recordings, env.choices)))

    def begin(
        self, params: ReplayParams, table: Any, budget: Any, slowness: Any, price: Any
    ) -> ReplayState:
        """Return the initial state of a search, with given values instead of sampled ones.

        Args:
            table: The index of the table, in the order of the directory names.
            budget, slowness, price: Scalars, with the meanings that they have in `ReplayParams`.
        """
        tables = params.tables
        infinities, zeros = jnp.full(len(self.choices), jnp.inf), jnp.zeros(len(self.choices))
        status = SearchStatus(
            *(tables.family, tables.rank, tables.effort),
            slowness * tables.expected_seconds[table] / self.n_workers,
            *(zeros > 0, infinities, zeros, zeros, zeros, zeros),
            *(jnp.float32(params.start_seconds), jnp.float32(budget), jnp.float32(price)),
            tables.shape[table],
        )
        idle_times = jnp.full(self.n_workers, status.now).at[0].add(params.loading_seconds)
        loss = jnp.log1p(LOSS_FLOOR)
        queue = jnp.full(self.n_workers, _NO_TRIAL), jnp.zeros(self.n_workers), jnp.bool_(False)
        return ReplayState(
            jnp.int32(0), table, slowness, status, Members.create_empty(), loss, idle_times, *queue
        )

    def reset_env(self, key: jax.Array, params: ReplayParams) -> tuple[SearchStatus, ReplayState]:
        table, *fractions = jax.random.uniform(key, (4,))
        ranges = params.budget, params.slowness, params.price
        samples = (
            low * (high / low) ** fraction
            for fraction, (low, high) in zip(fractions, ranges, strict=True)
        )
        state = self.begin(params, jnp.int32(table * len(params.tables.shape)), *samples)
        return state.status, state

    def step_env(
        self, key: jax.Array, state: ReplayState, action: Any, params: ReplayParams
    ) -> tuple[SearchStatus, ReplayState, jax.Array, jax.Array, dict]:
        previous_state, is_stop_action = state, action == len(self.choices)
        state = state.replace(has_stopped=state.has_stopped | is_stop_action)
        state, choice, finish_time = self._start_trial(state, action, params.tables)
        queue = jnp.append(state.queue, choice)
        finish_times = jnp.append(state.finish_times, finish_time)
        status, oldest = state.status, queue[0]
        now = jnp.maximum(status.now, finish_times[0])
        exceeds_budget = now + params.finalization_seconds > status.budget
        now = jnp.minimum(now, status.budget - params.finalization_seconds)
        state = state.replace(
            time=state.time + 1,
            queue=queue[1:],
            finish_times=finish_times[1:],
            status=status._replace(now=now),
        )
        state = jax.tree.map(
            lambda new, old: jnp.where((oldest != _NO_TRIAL) & ~exceeds_budget, new, old),
            self._finish_trial(state, oldest, params.tables),
            state,
        )
        time_penalty = status.price * (now - status.now) / status.budget
        is_done = exceeds_budget | (state.queue == _NO_TRIAL).all()
        return (
            state.status,
            state,
            previous_state.test_loss - state.test_loss - time_penalty,
            is_done,
            {},
        )

    def _start_trial(
        self, state: ReplayState, action: Any, tables: ReplayTables
    ) -> tuple[ReplayState, jax.Array, jax.Array]:
        """Assign each fold to the first idle worker; return the state, choice and finish time."""
        status, choice = state.status, jnp.minimum(action, len(self.choices) - 1)
        can_start = ~state.has_stopped & ~status.is_started[choice]
        can_start &= jnp.isfinite(status.expected_seconds[choice])
        is_first = ~(status.is_started & (tables.family == tables.family[choice])).any()
        fit_seconds = state.slowness * tables.seconds[state.table, choice]
        idle_times, finish_time = jnp.maximum(state.idle_times, status.now), status.now
        for seconds in fit_seconds.at[0].add(is_first * tables.startup_seconds[choice]):
            finish_time = jnp.maximum(finish_time, (seconds > 0) * (idle_times.min() + seconds))
            idle_times = idle_times.at[idle_times.argmin()].add(can_start * seconds)
        status = status._replace(is_started=status.is_started.at[choice].max(can_start))
        state = state.replace(status=status, idle_times=idle_times)
        return state, jnp.where(can_start, choice, _NO_TRIAL), can_start * finish_time

    def _finish_trial(self, state: ReplayState, choice: Any, tables: ReplayTables) -> ReplayState:
        status, table = state.status, state.table
        members = add_member(tables, table, state.members, choice)
        trial_loss, blend_loss = (
            compute_log_loss_ratio(tables, tables.valid, table, blend)
            for blend in (Members.create_single(choice), members)
        )
        seconds = state.slowness * tables.seconds[table, choice].sum() / self.n_workers
        status = status._replace(
            ended_at=status.ended_at.at[choice].set(status.now),
            seconds=status.seconds.at[choice].set(seconds),
            loss=status.loss.at[choice].set(trial_loss),
            blend_loss=status.blend_loss.at[choice].set(blend_loss),
            weight=jnp.zeros_like(status.weight).at[members.choices].add(members.weights),
        )
        test_loss = compute_log_loss_ratio(tables, tables.test, table, members)
        return state.replace(status=status, members=members, test_loss=test_loss)

    def observe(self, key: jax.Array, state: ReplayState, action: Any, params: Any) -> SearchStatus:
        return state.status

    @property
    def num_actions(self) -> int:
        return len(self.choices) + 1

    def action_space(self, params: ReplayParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)
