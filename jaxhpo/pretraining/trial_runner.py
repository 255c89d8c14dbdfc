"""Runs a sequence of points on the engine, without a policy or pruning."""

from collections.abc import Iterable, Iterator

import numpy as np

from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.open_trial import OpenTrial
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.evaluation.retention import Retention
from jaxhpo_envs.evaluation.scheduler import Scheduler


def run_trials(
    models: ModelSet, retention: Retention, points: Iterable[np.ndarray], max_open_trials: int
) -> Iterator[tuple[OpenTrial, Trial]]:
    """Yield each trial with its outcome as it finishes. Its `number` is its index in `points`.

    `points` is consumed lazily, so it can end when the caller's budget is exhausted.
    """
    with Engine(models, retention, Scheduler(is_seeded=False)).run_workers() as engine:
        for index, point in enumerate(points):
            engine.submit_point(point, slot=index)
            if len(engine.scheduler.open_trials) >= max_open_trials:
                yield from engine.wait_for_trials()
        while engine.scheduler.open_trials:
            yield from engine.wait_for_trials()
