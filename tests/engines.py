"""The engine's parts for tests: a fake clock, a pool without processes, and their assembly."""

import contextlib
import math

import numpy as np

from jaxhpo_envs.evaluation.budget import TimeBudget
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.records import Store
from jaxhpo_envs.evaluation.retention import Retention
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.pools import Cancelled, WorkerLost
from jaxhpo_envs.spaces import as_space


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class InProcessPool:
    """Runs each fit in its dispatcher thread, after `before_fit(task, control)`."""

    shared_cores = 0

    def __init__(self, size=1, before_fit=lambda task, control: None):
        self.size, self.before_fit, self.tasks = size, before_fit, []

    @contextlib.contextmanager
    def acquire_workers(self, job, add_worker, on_error):
        for index in range(self.size):
            add_worker(InProcessWorker(str(index), job, self))
        yield


class InProcessWorker:
    def __init__(self, name, job, pool):
        self.name, self._job, self._pool = name, job, pool

    def prepare(self, control):
        pass

    def call(self, function, task, timeout, control):
        self._pool.tasks.append(task)
        try:
            self._pool.before_fit(task, control)
            return function(self._job, control, task)
        except Cancelled:
            raise WorkerLost("cancelled") from None


def create_engine(problem, space, pool, scheduler=None, deadline=math.inf, clock=None):
    retention = Retention(CostModel(problem, pool), Store())
    budget = TimeBudget(deadline, clock or FakeClock())
    return Engine(ModelSet(problem, as_space(space)), retention, scheduler, budget)


def create_factory(estimator, space=None):
    problem = make_problem(estimator, np.zeros((20, 2)), np.arange(20) % 2, cv=2)
    return ModelSet(problem, as_space(space or {})).factories[""]
