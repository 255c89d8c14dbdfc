"""The host's side of the policy: proposes untried configurations and records their rewards."""

import functools
import itertools
import json
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhpo.policies import stopping
from jaxhpo.policies.protocol import Feedback, StopConfig, StopStatus
from jaxhpo.policies.rewards import RewardScale
from jaxhpo.policies.spec import PolicySpec
from jaxhpo_envs.errors import require_count
from jaxhpo_envs.scoring.values import get_distance_to_optimum
from jaxhpo_envs.spaces import Params, Space
from jaxhpo_envs.spaces.history import History

if TYPE_CHECKING:
    from jaxhpo.policies.sampling import SamplerState

MAX_ENVS = 4096
_N_FIRST_REWARDS = 16
# The sampler retains only its best results, so the queue is cut to this many.
_MAX_QUEUE_LENGTH = 128
_CHECKPOINT_ARRAYS = (
    "points",
    "busy",
    "_is_policy_proposal",
    "_done",
    "_rewards",
    "_proposals",
    "_has_current_proposal",
)
# A mean of scores that all reach the target can round to just below it.
_TARGET_ROUNDING = 1e-15


class Proposer:
    """Keeps one trial in each of `n_envs` slots. Only `load` and `step` import JAX.

    `ask` calls `step` once the initial design is exhausted.

    `stop.tolerance` is a fraction of the best reward's distance from the optimum if
    `is_standard_metric`, and otherwise of its excess over the median of the first rewards.

    Attributes:
        points: `[N, D]`, each slot's latest trial.
        busy: `[N]`, the slots whose trial has not been told.
        script: Points to propose next in place of the policy's, to replay an earlier run. The
            policy is still asked, so that with a seed it reaches exactly the state that it had.
        state: The sampler's state, once it is loaded.
        incumbent: The stop rule's record of a warm start, which the caller sets.
    """

    def __init__(
        self,
        spec: PolicySpec,
        space: Space,
        n_envs: int,
        seed: int | None,
        stop: StopConfig,
        create_initial_design: Callable[[np.random.Generator], Iterator[np.ndarray]],
        is_standard_metric: bool = False,
    ) -> None:
        require_count("n_envs", n_envs, maximum=MAX_ENVS)
        if seed is not None:
            require_count("The seed", seed, minimum=0)
        rng = self._rng = np.random.default_rng(seed)
        self._spec, self._space, self._is_grid = spec, space, spec.name == "grid"
        self._stop, self._is_standard_metric = stop, is_standard_metric
        self._scale = RewardScale.create_empty()
        self._first_rewards: list[float] = []
        self._key_data = rng.integers(2**32, size=2, dtype=np.uint32)
        self._initial_design = create_initial_design(rng)
        self.state: SamplerState | None = None
        self._stop_state = stopping.init()
        self._expected_gain, self.incumbent = math.inf, stopping.Incumbent()
        # The best reward so far, and its standard error or NaN.
        self._best_reward, self._best_noise = -math.inf, math.nan
        # The rewards that the stop rule has not counted.
        self._unchecked_rewards: list[float] = []
        # The reward, point and log work of results that the sampler has not seen and no slot holds.
        self._queue: list[tuple[float, np.ndarray, float]] = []
        self.script: deque[np.ndarray] = deque()
        self._displaced_grid_points: list[np.ndarray] = []
        self.history = History(space, rng)
        self.points = np.zeros((n_envs, space.n_dims), np.float32)
        self.busy = np.zeros(n_envs, bool)
        self._is_policy_proposal = np.zeros(n_envs, bool)
        self._done = np.zeros(n_envs, bool)
        self._rewards = np.zeros(n_envs)
        self._log_work = np.zeros(n_envs, np.float32)
        self._proposals = self.points.copy()
        self._has_current_proposal = np.zeros(n_envs, bool)

    def load(self, on_compile: Callable[[], None] = lambda: None) -> None:
        """Read the sampler from the cache, or else call `on_compile` and compile it.

        Another thread may call this.
        """
        from jaxhpo.policies import padding, sampling
        from jaxhpo.search import programs

        sampler, inputs, shape = sampling.create_sampler(self._spec, self._space, len(self.busy))
        self._pad_feedback = functools.partial(padding.pad_feedback, shape=shape)
        load_program = functools.partial(
            programs.load_program, device=programs.get_host_device(), on_compile=on_compile
        )
        args = self._key_data, inputs
        state = load_program(sampling.init, (sampler, shape[0]), args)(*args)
        zeros, no_slots = np.zeros(len(self.busy), np.float32), np.zeros_like(self.busy)
        feedback = self._pad_feedback(
            Feedback(self.points, zeros, no_slots, no_slots, no_slots, log_work=zeros)
        )
        # Beside fits, the time of a step matters less than that of compiling it.
        self._step = load_program(
            sampling.step, (sampler,), (state, feedback), is_optimized=not self._spec.is_fit
        )
        self._fetch = programs.fetch_arrays
        if self.state is None:
            self.state = state

    def check_stop(self) -> StopStatus:
        """Count the results told since the last check, and return whether the search should stop.

        It does not import JAX. The results stay queued for the next `step`.
        """
        rewards, self._unchecked_rewards = np.array(self._unchecked_rewards), []
        n_missing = _N_FIRST_REWARDS - len(self._first_rewards)
        self._first_rewards += rewards[~np.isnan(rewards)][:n_missing].tolist()
        with np.errstate(all="ignore"):
            self._stop_state, status = stopping.check(
                self._get_absolute_stop_config(),
                self._stop_state,
                rewards,
                np.ones(len(rewards), bool),
                self._expected_gain,
                self.incumbent,
            )
        return StopStatus(int(status))

    def is_unbeaten(self, reward: float) -> bool:
        """Return whether no trial has gained on `reward`, by the stop rule's tolerance."""
        with np.errstate(all="ignore"):
            return not self._best_reward > reward + self._get_absolute_stop_config().tolerance

    def step(self) -> StopStatus:
        """Return `check_stop()`, after giving the sampler all results that it has not seen."""
        status = self.check_stop()
        if self.state is None:
            self.load()
        self._truncate_queue()
        is_occupied = self.busy | self._done
        free_slots, no_slots = np.flatnonzero(~is_occupied), np.zeros_like(self.busy)
        # Marked as busy, an occupied slot retains the sampler's record of its proposal.
        while len(self._queue) > len(free_slots):
            self._run_sampler(np.arange(len(self.busy)), no_slots, is_occupied)
        self._run_sampler(free_slots, self._done, self.busy)
        self._has_current_proposal, self._done[:] = ~self.busy, False
        return status

    def get_update_metrics(self) -> dict[str, float] | None:
        """Return the metrics of the A2C update in the last `step`, or None if it made none."""
        if self.state is None or self.state.sampler_state is None:
            return None
        arrays = self._fetch(self.state.sampler_state.metrics)
        metrics = {name: float(value) for name, value in arrays._asdict().items()}
        return None if math.isnan(metrics["entropy"]) else metrics

    def get_network_weights(self) -> np.ndarray:
        """Return the actor-critic's current weights as one vector; empty if the agent has none."""
        if self.state is None and self._spec.weights:
            return self._spec.weights.network
        if self.state is None or self.state.sampler_state is None:
            return np.zeros(0, np.float32)
        return np.asarray(self._fetch(self.state.sampler_state.learner.weights))

    def ask(self, slot: int) -> Params | None:
        """Start an untried configuration in `slot`; return None if the space is exhausted."""
        params = self._propose_params(slot)
        if not self.script:
            return params
        point = self.script.popleft()
        if params is not None and np.array_equal(point, self.points[slot]):
            return params
        if params is not None:
            self.history.discard(params)
            if self._is_grid:
                self._displaced_grid_points.append(self.points[slot].copy())
        self.history.add(params := self._space.decode(point))
        self._assign_slot(slot, point, is_policy_proposal=False)
        return params

    def occupy_slot(self, slot: int, point: np.ndarray) -> None:
        """Assign `slot` to a running trial at `point` that the policy did not propose."""
        self._release_result(slot)
        self._assign_slot(slot, point, is_policy_proposal=False)
        self._has_current_proposal[:] = False

    def tell(
        self, slot: int, reward: float, noise: float | None = None, log_work: float = 0.0
    ) -> None:
        """Finish the trial in `slot`. A greater `reward` is better, and NaN is a failure.

        While `reward` is the best, the stop rule's tolerance is at least `noise`. `log_work` is as
        in `Feedback`.
        """
        self._log_work[slot] = log_work
        self._rewards[slot] = self._record_reward(reward, noise)
        self.busy[slot], self._done[slot] = False, True

    def tell_point(self, point: np.ndarray, reward: float) -> None:
        """Record the `reward` of a `point` that no slot holds."""
        self._enqueue_result(self._record_reward(reward, None), point)

    def skip_initial_design(self, n_proposed: int) -> None:
        """Drop the initial design points that an earlier run's `n_proposed` proposals have used."""
        # A grid skips the configurations in `history` by itself.
        if not self._is_grid:
            self._initial_design = itertools.islice(self._initial_design, n_proposed, None)

    def create_checkpoint(self) -> dict[str, np.ndarray]:
        """Return all the state except `history` and the position in the initial design."""
        return {
            **{name: getattr(self, name) for name in _CHECKPOINT_ARRAYS},
            **self._flatten_state()[0],
            "top_rewards": self._scale.top_rewards,
            "first_rewards": np.array(self._first_rewards),
            "stop_state": np.array(self._stop_state),
            "stop_inputs": np.array([self._expected_gain, self._best_reward, self._best_noise]),
            "unchecked_rewards": np.array(self._unchecked_rewards),
            "queued_rewards": np.array([reward for reward, *_ in self._queue]),
            "queued_points": np.array([point for _, point, _ in self._queue]),
            "rng": np.array(json.dumps(self._rng.bit_generator.state)),
        }

    def restore_checkpoint(self, checkpoint: Mapping[str, np.ndarray]) -> bool:
        """Return False, and restore nothing, if another version laid out `checkpoint` otherwise."""
        arrays, unflatten = self._flatten_state()
        if any(name not in checkpoint for name in self.create_checkpoint()) or any(
            (checkpoint[name].shape, checkpoint[name].dtype) != (array.shape, array.dtype)
            for name, array in arrays.items()
        ):
            return False
        self.state = unflatten([checkpoint[name] for name in arrays])
        for name in _CHECKPOINT_ARRAYS:
            setattr(self, name, checkpoint[name].copy())
        self._scale = RewardScale(checkpoint["top_rewards"])
        self._first_rewards = checkpoint["first_rewards"].tolist()
        self._stop_state = stopping.StopState(*checkpoint["stop_state"])
        self._expected_gain, self._best_reward, self._best_noise = checkpoint[
            "stop_inputs"
        ].tolist()
        self._unchecked_rewards = checkpoint["unchecked_rewards"].tolist()
        queued = zip(
            checkpoint["queued_rewards"].tolist(), checkpoint["queued_points"], strict=True
        )
        # Only a search of fits measures work, and it is retraced instead of restored.
        self._queue = [(reward, point, 0.0) for reward, point in queued]
        self._rng.bit_generator.state = json.loads(str(checkpoint["rng"]))
        return True

    def _flatten_state(self) -> tuple[dict[str, np.ndarray], Callable[[Sequence[Any]], Any]]:
        """Return the sampler's arrays by path, and a function that rebuilds `state` from them."""
        import jax

        if self.state is None:
            self.load()
        leaves, structure = jax.tree.flatten_with_path(self._fetch(self.state))
        arrays = {f"state{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}
        return arrays, functools.partial(jax.tree.unflatten, structure)

    def _get_absolute_stop_config(self) -> StopConfig:
        """Return the stop rule's parameters with `tolerance` in the units of the rewards."""
        target, n_trials_no_change, fraction = self._stop
        if self._is_standard_metric:
            scale = get_distance_to_optimum(self._best_reward)
        else:
            scale = self._best_reward - statistics.median(self._first_rewards or [0])
        tolerance = np.fmax(fraction * scale, self._best_noise)
        target *= 1 - math.copysign(_TARGET_ROUNDING, target)
        return StopConfig(target, n_trials_no_change, max(tolerance, 0.0))

    def _record_reward(self, reward: float, noise: float | None) -> float:
        """Queue `reward` for the stop rule, and return it; NaN if it is not finite."""
        reward = float(reward) if math.isfinite(reward) else math.nan
        self._unchecked_rewards.append(reward)
        if reward > self._best_reward:
            self._best_reward, self._best_noise = reward, math.nan if noise is None else noise
        return reward

    def _enqueue_result(self, reward: float, point: np.ndarray, log_work: float = 0.0) -> None:
        self._queue.append((reward, point.copy(), log_work))
        if len(self._queue) > 2 * _MAX_QUEUE_LENGTH:
            self._truncate_queue()

    def _truncate_queue(self) -> None:
        if len(self._queue) > _MAX_QUEUE_LENGTH:
            self._queue.sort(key=lambda result: math.inf if math.isnan(result[0]) else -result[0])
            del self._queue[_MAX_QUEUE_LENGTH:]

    def _release_result(self, slot: int) -> None:
        """Free `slot` of a result that the sampler has not seen."""
        if self._done[slot] and self._is_policy_proposal[slot]:
            # The A2C update needs the observation that the sampler stores for this slot.
            self.step()
        elif self._done[slot]:
            self._enqueue_result(self._rewards[slot], self.points[slot], self._log_work[slot])
            self._done[slot] = False

    def _run_sampler(self, queue_slots: np.ndarray, done: np.ndarray, busy: np.ndarray) -> None:
        """Run one step on the results of the `done` slots, and on queued ones in `queue_slots`."""
        points, rewards = self.points.copy(), np.where(done, self._rewards, np.nan)
        done, is_policy_proposal = done.copy(), self._is_policy_proposal & done
        log_work = self._log_work.copy()
        for slot, result in zip(queue_slots, self._queue, strict=False):
            rewards[slot], points[slot], log_work[slot] = result
            done[slot] = True
        del self._queue[: len(queue_slots)]
        with np.errstate(all="ignore"):
            self._scale, rescaling = self._scale.add_rewards(rewards, np)
            rewards = np.where(done, self._scale.to_relative(rewards, np), np.float32(0))
        feedback = Feedback(points, rewards, done, is_policy_proposal, busy, rescaling, log_work)
        self.state, *outputs = self._step(self.state, self._pad_feedback(feedback))
        proposals, expected_gain = self._fetch(outputs)
        self._proposals = proposals[: len(points), : self._space.n_dims]
        with np.errstate(all="ignore"):
            self._expected_gain = float(self._scale.to_reward_units(float(expected_gain), np))

    def _propose_params(self, slot: int) -> Params | None:
        self._release_result(slot)
        self.busy[slot] = False
        if self._displaced_grid_points and not self.script:
            self._initial_design, self._displaced_grid_points = (
                itertools.chain(self._displaced_grid_points, self._initial_design),
                [],
            )
        for point in self._initial_design:
            if not self._is_grid:
                return self._claim_nearest(slot, point, is_policy_proposal=False)
            if self.history.add(params := self._space.decode(point)):
                self._assign_slot(slot, point, is_policy_proposal=False)
                return params
        if self._is_grid:
            return None
        if not self._has_current_proposal[slot] or self._done.any() or self._queue:
            self.step()
        return self._claim_nearest(slot, self._proposals[slot], is_policy_proposal=True)

    def _claim_nearest(
        self, slot: int, point: np.ndarray, is_policy_proposal: bool
    ) -> Params | None:
        if (claimed := self.history.reserve_nearest(point)) is None:
            return None
        self._assign_slot(slot, claimed[0], is_policy_proposal)
        return claimed[1]

    def _assign_slot(self, slot: int, point: np.ndarray, is_policy_proposal: bool) -> None:
        self.points[slot], self._is_policy_proposal[slot] = point, is_policy_proposal
        self.busy[slot], self._has_current_proposal[slot] = True, False
