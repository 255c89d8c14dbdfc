"""Records the learning curves and fold scores of a family's configurations on a table."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxhpo.io.dataset import Dataset
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.pretraining.sweep import create_model_set, run_for_seconds
from jaxhpo.search.model_design import ModelDesign
from jaxhpo_envs.curves.checkpoints import ResultRule
from jaxhpo_envs.curves.tasks import CurveTask
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.evaluation.setup import DEFAULT_FOLD_COUNT
from jaxhpo_envs.pools import LocalPool


def record_curves(
    dataset: Dataset, family_name: str, seed: int, seconds: float, n_workers: int
) -> dict[str, CurveTask]:
    """Fit the agent's initial design, unpruned, for about `seconds`.

    Returns the tasks "folds" and "iterations", each if at least two trials have such a curve.
    """
    models = create_model_set(dataset, family_name, seed, DEFAULT_FOLD_COUNT)
    (factory,) = models.factories.values()
    costs, rng = CostModel(models.problem, LocalPool(n_workers)), np.random.default_rng(seed)
    design = ModelDesign(PolicySpec.load("pretrained"), factory, costs, math.inf, rng)
    points = map(design.get_point, itertools.count())
    trials = [t for t in run_for_seconds(models, points, seconds, n_workers) if t.is_complete]
    trials.sort(key=lambda trial: trial.number)
    tasks = {}
    if len(trials) > 1:
        losses = -np.array([trial.path for trial in trials])
        fit_seconds = np.array([trial.seconds_per_fit for trial in trials])
        tasks["folds"] = CurveTask(losses, costs=fit_seconds, rule=ResultRule.LAST_ESTIMATE)
    if len(trials := [trial for trial in trials if len(trial.curve) > 1]) > 1:
        tasks["iterations"] = _create_iteration_task(trials)
    return tasks


def _create_iteration_task(trials: Sequence[Trial]) -> CurveTask:
    """Return the curves of `trials`, interpolated at every iteration that any of them has."""
    curves = [np.array(trial.curve).T for trial in trials]
    iterations = np.unique(np.concatenate([curve[0] for curve in curves])).astype(int)
    return CurveTask(
        -np.array([np.interp(iterations, *curve) for curve in curves]),
        steps=iterations - 1,
        lengths=iterations.searchsorted([curve[0, -1] for curve in curves]) + 1,
        rule=ResultRule.BEST_OF_FIRST_FIT,
        is_length_known=False,
    )
