"""A gymnax environment that fits real models, with one host callback for a whole batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import struct

from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.gpu import limit_gpu_workers
from jaxhpo_envs.evaluation.host import TrialHost
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.records import Store, Trial
from jaxhpo_envs.evaluation.retention import Retention
from jaxhpo_envs.evaluation.setup import make_problem, needs_rescaling, resolve_space
from jaxhpo_envs.evaluation.transitions import Action, ActionKind
from jaxhpo_envs.fit_step import call_host, register_host_step
from jaxhpo_envs.point_env import PointEnv, PointParams
from jaxhpo_envs.pools import LocalPool, count_workers
from jaxhpo_envs.spaces import Space

# The reward for a failure before any trial has a score to compare it with.
_FIRST_FAILURE_REWARD = -1e6

type _Result = tuple[np.ndarray, dict[str, np.ndarray]]


@struct.dataclass
class FitParams(PointParams):
    """`handle` names the engine. It is traced, so one compiled step serves every search."""

    handle: int = -1


class FitEnv(PointEnv):
    """Rewards a point with its validation score. Get one from `open_fit_env`.

    A failed fit is rewarded with the lowest score so far. An action of NaN starts no trial. `info`
    holds `done` (a trial ended in this environment; if not, the reward is 0), `failed`, and
    `halted` (the time is up or the host has an error to raise; this also terminates the episode).
    """

    def __init__(self, space: Space, handle: int = -1) -> None:
        super().__init__(space.n_dims)
        self.space, self._handle = space, handle

    @property
    def default_params(self) -> FitParams:
        return FitParams(handle=self._handle)

    def evaluate(
        self, point: jax.Array, params: FitParams
    ) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        reward, info = call_host(params.handle, point, _create_result)
        return reward, info["halted"], info


class _CompleteTrialHost:
    """Starts a trial at each point that is not NaN, and continues all until they have ended."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lowest_reward = engine, np.inf

    def step(self, points: np.ndarray) -> _Result:
        host, action = TrialHost(self._engine, len(points)), Action.create(*points.shape)
        is_started = ~np.isnan(points).any(axis=1)
        action.kind[is_started], action.point[:] = ActionKind.START, points
        rewards, info = np.zeros(len(points)), _create_result(len(points))[1]
        while not info["halted"].any() and (info["done"] != is_started).any():
            transition = host.step(action)
            action.kind[:], info["halted"] = ActionKind.CONTINUE, transition.halted
            rewards += transition.reward
            info["done"] |= transition.done
        info["failed"] = np.isnan(rewards)
        scores = rewards[info["done"] & ~info["failed"]]
        lowest = self._lowest_reward = scores.min(initial=self._lowest_reward)
        rewards[info["failed"]] = _FIRST_FAILURE_REWARD if lowest == np.inf else lowest
        limit = np.finfo(np.float32).max
        return rewards.clip(-limit, limit).astype(np.float32), info


def _create_result(env_count: int) -> _Result:
    flags = {name: np.zeros(env_count, bool) for name in ("done", "failed", "halted")}
    return np.zeros(env_count, np.float32), flags


@contextlib.contextmanager
def open_fit_env(
    estimator: Any,
    X: Any,
    y: Any,
    space: Any = None,
    *,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = -1,
    trial_timeout: float | None = None,
) -> Iterator[tuple[FitEnv, list[Trial]]]:
    """Open an environment for any agent. An error in the host is raised when the block ends.

    Args:
        estimator, scoring, cv, n_jobs, trial_timeout: As in `SearchCV`.
        X, y: The rows to fit and validate on.
        space: As `param_distributions` in `SearchCV`.

    Yields:
        The `FitEnv`, and the list of its trials, which grows as they end.
    """
    rescales = needs_rescaling(estimator, space, y)
    problem = make_problem(estimator, X, y, scoring=scoring, cv=cv, scales_target=rescales)
    pool = LocalPool(limit_gpu_workers(problem, count_workers(n_jobs)))
    models = ModelSet(problem, resolve_space(estimator, space, X))
    engine = Engine(models, Retention(CostModel(problem, pool), Store()), timeout=trial_timeout)
    with engine.run_workers(), register_host_step(_CompleteTrialHost(engine).step) as handle:
        yield FitEnv(engine.space, handle), engine.trials
    if engine.error:
        raise engine.error
