"""A gymnax environment that replays learning curves, to train and judge a pruner."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from jaxhpo_envs.curves.checkpoints import Checkpoint
from jaxhpo_envs.curves.features import FEATURE_COUNT, Context, compute_features, is_prunable
from jaxhpo_envs.curves.history import Incumbent, Peers
from jaxhpo_envs.curves.tasks import MAX_REGRET, MIN_REGRET, CurveTask, Decision, DecisionTable
from jaxhpo_envs.jax_support.gymnax_import import environment, spaces

HINDSIGHT_COUNT = 8
# Each is prime, so that as a stride it visits every trial of a smaller task once.
_STRIDES = np.array([10007, 10037, 10061, 10079, 10111, 10133, 10159, 10181, 20011, 30011, 40009])


@struct.dataclass
class CurveParams(environment.EnvParams):
    """The curves and the rewards of a `CurveEnv`.

    Attributes:
        time_penalty: The fall in log regret that repays an increase of 1 in log work, at first.
        halving_trials: The trials after which it has halved, as new trials gain ever less.
        start_work: By `ResultRule`, the whole trials added to the work before its logarithm is
            taken. A search over folds also pays for its workers' start and for a refit, and
            first fits are only a small part of its work.
        min_search_fraction: Each search uses from this fraction to all of its task's trials.
        max_workers: Each search has from 1 to this many workers.
    """

    table: DecisionTable = struct.field(kw_only=True)
    rung_count: int = struct.field(kw_only=True, pytree_node=False)
    time_penalty: float = 1.4
    halving_trials: float = 55.0
    start_work: tuple[float, ...] = (0.5, 0.5, 0.5, 5.0, 40.0)
    min_search_fraction: float = 1.0
    max_workers: int = 1
    max_steps_in_episode: int = np.iinfo(np.int32).max


class Search(NamedTuple):
    """One replayed search.

    Attributes:
        task: Its row of `DecisionTable.tasks`.
        start, stride: Give the order of its trials.
        incumbent: The best trial so far.
        reported, report_work: The incumbent that the pruner knows, and the total work at which
            it learns of a better one. With several workers that trial is still running until then.
    """

    task: jax.Array
    start: jax.Array
    stride: jax.Array
    worker_count: jax.Array
    max_trials: jax.Array
    trial_count: jax.Array
    peers: Peers
    incumbent: Incumbent
    reported: Incumbent
    report_work: jax.Array


@struct.dataclass
class CurveState(environment.EnvState):
    """A search, and its running trial's row of the table and best value by each rung."""

    search: Search
    row_index: jax.Array
    row: jax.Array
    curve: jax.Array


class CurveEnv(environment.Environment):
    """Replays searches on recorded curves. The action is 0 to continue a trial and 1 to prune it.

    An episode is one trial. The next belongs to the same search until that has used all the trials
    of its task. A step is rewarded with its fall in the search's log regret, less a penalty
    for its increase in log work. The best trial cannot be pruned if it must complete to count.

    An observation is a dict: a pruner may use "features", and only a critic "hindsight", which
    describes the rest of the curve. `info` has the search's "regret" and "work" after the step.

    Args:
        tasks: The curves of each tuning problem.
    """

    def __init__(self, tasks: Sequence[CurveTask]) -> None:
        table = DecisionTable.from_tasks(tasks)
        with jax.transfer_guard("allow"):
            self._params = CurveParams(
                table=jax.device_put(table), rung_count=int(table.rows[:, 0].max()) + 1
            )

    @property
    def default_params(self) -> CurveParams:
        return self._params

    def step(self, key: jax.Array, state: CurveState, action: Any, params: Any = None) -> Any:
        """As in gymnax, except that the reset after an episode keeps the search."""
        with jax.transfer_guard("allow"):
            obs, state, reward, terminated, info = _step(key, state, action, params or self._params)
            flags = {"terminated": terminated, "truncated": jnp.zeros_like(terminated)}
        return obs, state, reward, *flags.values(), info | flags | {"final_observation": obs}

    def reset(self, key: jax.Array, params: Any = None) -> tuple[dict[str, jax.Array], CurveState]:
        with jax.transfer_guard("allow"):
            return _reset(key, params or self._params)

    @property
    def num_actions(self) -> int:
        return 2

    def action_space(self, params: CurveParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(2)

    def observation_space(self, params: CurveParams | None = None) -> spaces.Dict:
        counts = {"features": FEATURE_COUNT, "hindsight": HINDSIGHT_COUNT}
        return spaces.Dict({k: spaces.Box(-np.inf, np.inf, (n,)) for k, n in counts.items()})


@jax.jit
def _reset(key: jax.Array, params: CurveParams) -> tuple[dict[str, jax.Array], CurveState]:
    search = jax.device_put(_start_search(key, params))
    curve = jnp.full(params.rung_count, jnp.nan, jnp.float32)
    state = _move_to_row(search, _get_first_row_index(search, params), curve, 0, params)
    return _observe(state, params), state


@jax.jit
def _step(key: jax.Array, state: CurveState, action: Any, params: CurveParams) -> tuple[Any, ...]:
    search, (checkpoint, decision) = state.search, _split_row(state.row)
    is_pruned = (action == 1) & is_prunable(checkpoint, _get_context(search, decision), jnp)
    is_pruned |= decision.is_last > 0
    row = jnp.where(is_pruned, state.row, params.table.rows[state.row_index + 1])
    last, outcome = _split_row(row)
    curve = _extend_curve(state.curve, last)
    has_ended = is_pruned | (outcome.is_last > 0)
    reward = jnp.subtract(*_get_gain_and_penalty(state, outcome.result, last.resource, params))
    info = {
        "regret": jnp.minimum(search.incumbent.result, outcome.result),
        "work": search.peers.work + last.resource * outcome.cost,
        "trial_count": search.trial_count,
    }

    ended_curve = jnp.where(has_ended & (jnp.arange(len(curve)) <= last.rung), curve, jnp.nan)
    peers = search.peers.add_curve(ended_curve, last.resource * has_ended, outcome.cost, jnp)
    result = jnp.where(has_ended, outcome.result, jnp.inf)
    incumbent = search.incumbent.add_result(curve, last, result, jnp)
    is_first_unreported = search.reported.result == search.incumbent.result
    delay = (search.worker_count - 1) * last.resource * outcome.cost
    report_work = jnp.where(is_first_unreported, peers.work + delay, search.report_work)
    search = search._replace(
        trial_count=search.trial_count + has_ended,
        peers=peers,
        incumbent=incumbent,
        reported=optax.tree.where(peers.work >= report_work, incumbent, search.reported),
        report_work=report_work,
    )
    search = optax.tree.where(
        search.trial_count >= search.max_trials, _start_search(key, params), search
    )

    row_index = jnp.where(has_ended, _get_first_row_index(search, params), state.row_index + 1)
    curve, time = jnp.where(has_ended, jnp.nan, curve), jnp.where(has_ended, 0, state.time + 1)
    state = _move_to_row(search, row_index, curve, time, params)
    return _observe(state, params), state, reward, has_ended, info


def _start_search(key: jax.Array, params: CurveParams) -> Search:
    draws = jax.random.uniform(key, (5,), jnp.float32)
    task = jnp.asarray(params.table.tasks)[jnp.int32(draws[0] * len(params.table.tasks))]
    _, trial_count, _, is_ordered = task
    any_stride = jnp.int32(_STRIDES)[jnp.int32(draws[1] * len(_STRIDES))] % trial_count
    stride = jnp.where(
        is_ordered, jnp.minimum(1 + jnp.int32(3 * draws[1]), trial_count), any_stride
    )
    start = jnp.int32(draws[2] * jnp.where(is_ordered, stride, trial_count))
    # Half of the searches have one worker.
    worker_count = jnp.float32(params.max_workers) ** jnp.maximum(2 * draws[3] - 1, 0)
    max_trials = trial_count // jnp.where(is_ordered, stride, 1)
    max_trials = max_trials * jnp.float32(params.min_search_fraction) ** draws[4]
    peers = Peers.create_empty(params.rung_count, np.float32)
    none = Incumbent.create_empty(params.rung_count, np.float32)
    settings = task, start, stride, worker_count, max_trials
    return Search(*settings, jnp.int32(0), peers, none, none, jnp.float32(0))


def _get_first_row_index(search: Search, params: CurveParams) -> jax.Array:
    first_trial, trial_count, *_ = search.task
    trial = (search.start + search.stride * search.trial_count) % trial_count
    return params.table.first_rows[first_trial + trial]


def _move_to_row(
    search: Search, row_index: jax.Array, curve: jax.Array, time: Any, params: CurveParams
) -> CurveState:
    row = params.table.rows[row_index]
    return CurveState(
        jnp.int32(time), search, row_index, row, _extend_curve(curve, _split_row(row)[0])
    )


def _extend_curve(curve: jax.Array, checkpoint: Checkpoint) -> jax.Array:
    is_later = jnp.arange(len(curve)) >= checkpoint.rung
    return jnp.where(is_later, checkpoint.best, curve)


def _split_row(row: jax.Array) -> tuple[Checkpoint, Decision]:
    rung, half_rung, *fields = jnp.unstack(row)
    count = len(Checkpoint._fields) - 2
    checkpoint = Checkpoint(jnp.int32(rung), jnp.int32(half_rung), *fields[:count])
    return checkpoint, Decision(*fields[count:])


def _get_context(search: Search, decision: Decision) -> Context:
    rule = search.task[2]
    return Context(search.peers, search.reported, rule, decision.max_resource, decision.cost)


def _get_log_regret(regret: jax.Array) -> jax.Array:
    return jnp.log(jnp.minimum(regret, MAX_REGRET) + MIN_REGRET)


def _get_gain_and_penalty(
    state: CurveState, result: jax.Array, resource: jax.Array, params: CurveParams
) -> tuple[jax.Array, jax.Array]:
    """Return those of continuing the running trial until it has `result` at `resource`."""
    search, (checkpoint, decision) = state.search, _split_row(state.row)
    regret = jnp.minimum(search.incumbent.result, decision.result)
    gain = _get_log_regret(regret) - _get_log_regret(jnp.minimum(regret, result))
    work = jnp.float32(params.start_work)[search.task[2]] + search.peers.work
    extra_work = jnp.maximum(resource - checkpoint.resource, 0) * decision.cost
    rate = params.time_penalty / (1 + search.trial_count / params.halving_trials)
    # Until a search has a result, no trial can be pruned.
    has_result = jnp.isfinite(regret)
    return gain * has_result, rate * extra_work / work * has_result


def _observe(state: CurveState, params: CurveParams) -> dict[str, jax.Array]:
    checkpoint, decision = _split_row(state.row)
    context = _get_context(state.search, decision)
    gain, penalty = _get_gain_and_penalty(
        state, decision.final_result, decision.final_resource, params
    )
    regret = jnp.minimum(state.search.incumbent.result, decision.result)
    hindsight = [
        jnp.maximum(gain - penalty, 0),
        gain > 0,
        jnp.sqrt(gain),
        penalty,
        _get_log_regret(regret) / 2,
        jnp.tanh(_get_log_regret(decision.final_result) - _get_log_regret(regret)),
        is_prunable(checkpoint, context, jnp),
        jnp.isfinite(regret),
    ]
    features = compute_features(checkpoint, context, jnp)
    return {"features": features, "hindsight": jnp.array(hindsight, jnp.float32)}
