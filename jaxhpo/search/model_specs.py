"""The models that a blend searches, and its default validation splits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxhpo.io.dataset import Dataset
from jaxhpo_envs.evaluation.cost_model import MAX_TRIAL_FRACTION, estimate_static_seconds
from jaxhpo_envs.evaluation.limits import fits_in_memory
from jaxhpo_envs.evaluation.models import find_final_estimator
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.setup import DEFAULT_FOLD_COUNT
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.preprocessing.encoding import estimate_encoded_bytes, has_categories
from jaxhpo_envs.preprocessing.splits import limit_fold_count
from jaxhpo_envs.spaces import Space, load_space

# Under a time budget, a trial is worth starting if there is time for this many of its folds.
MIN_SPLIT_COUNT = 2
# The time budget that is assumed for a search without one.
_DEFAULT_BUDGET_SECONDS = 120.0
# Folds are used up to this many table cells per second of the time budget.
_MAX_CELLS_PER_SECOND = 100_000
_MAX_HOLDOUT_FRACTION, _MIN_HOLDOUT_FRACTION, _HOLDOUT_ROWS = 0.2, 0.1, 2500


class ModelSpec(NamedTuple):
    """One model. Its estimator takes the names of its space after `prefix`."""

    estimator: Any
    prefix: str
    space: Space


def load_blend_space(name: str, dataset: Dataset) -> Space:
    """Return the built-in space that the family `name` has in a blend for `dataset`."""
    path = get_family(name).get_blend_space_file()
    return load_space(path, dataset.task, has_categories(dataset.X), n_classes=dataset.n_classes)


def create_family_model_spec(
    name: str, task: str, seed: int, text_columns: tuple, metric: str, space: Space
) -> ModelSpec:
    """Return the family `name` with its preprocessing, and an objective that suits `metric`."""
    family = get_family(name)
    pipeline = build_pipeline(family, task, seed, text_columns)
    prefix, final_estimator = find_final_estimator(pipeline)
    final_estimator.set_params(**family.get_metric_params(metric))
    return ModelSpec(pipeline, prefix, space)


def choose_blend_cv(
    dataset: Dataset, n_rows: int, time_budget: float | None, follows_clock: bool = False
) -> int | float:
    """Return a fold count or a holdout fraction. A blend's fold models need most of the rows.

    A search that `follows_clock` always has folds, of which it fits as many as time allows.
    """
    max_cells = _MAX_CELLS_PER_SECOND * (time_budget or _DEFAULT_BUDGET_SECONDS)
    if follows_clock or n_rows * dataset.X.shape[1] <= max_cells:
        return limit_fold_count(DEFAULT_FOLD_COUNT, dataset.strata, dataset.groups)
    return float(np.clip(_HOLDOUT_ROWS / n_rows, _MIN_HOLDOUT_FRACTION, _MAX_HOLDOUT_FRACTION))


def attach_model_specs(problem: Problem, model_specs: Mapping[str, ModelSpec]) -> Problem:
    models = {name: (spec.estimator, spec.prefix) for name, spec in model_specs.items()}
    return replace(problem, estimator=next(iter(models.values()))[0], named_estimators=models)


def select_models_within_budget(
    problem: Problem, model_specs: Mapping[str, ModelSpec], time_budget: float | None
) -> Sequence[str]:
    """Return the names of the `model_specs` that fit in memory and in `time_budget`.

    One trial may take `MAX_TRIAL_FRACTION` of it. If none fits, return the fastest model.
    """
    seconds = {}
    split_count = min(len(problem.splits), MIN_SPLIT_COUNT if time_budget else math.inf)
    for name, model in attach_model_specs(problem, model_specs).models.items():
        model_problem, family = model.problem, model.problem.family
        params = find_final_estimator(model_problem.estimator)[1].get_params()
        low_cost_params = (
            params | family.get_low_cost_start(model_problem.n_features) if family.name else {}
        )
        trial_seconds = (
            estimate_static_seconds(model_problem, family.work(low_cost_params)) * split_count
        )
        # Boosters and forests stop growing at their deadline.
        seconds[name] = (
            0.0 if model_specs[name].space.auto_sizes else trial_seconds + family.startup_seconds
        )
        if not fits_in_memory(estimate_encoded_bytes(problem.X, family.encoding)):
            seconds[name] = math.inf
    max_seconds = MAX_TRIAL_FRACTION * (time_budget or _DEFAULT_BUDGET_SECONDS)
    return [name for name in seconds if seconds[name] <= max_seconds] or [
        min(seconds, key=seconds.__getitem__)
    ]
