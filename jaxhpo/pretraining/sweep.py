"""Rows of meta-data, from a Sobol sweep of a family's wide space or from a finished study."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import qmc

from jaxhpo.io.dataset import Dataset
from jaxhpo.pretraining.meta_data import MAX_CONFIGURATIONS, MetaDataRow
from jaxhpo.pretraining.trial_runner import run_trials
from jaxhpo.storage.database import Study
from jaxhpo.storage.store import StudyStore
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.models import find_final_estimator
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Store, Trial, TrialKind
from jaxhpo_envs.evaluation.retention import Retention
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.pools import LocalPool
from jaxhpo_envs.preprocessing.encoding import has_categories
from jaxhpo_envs.preprocessing.splits import make_splits, make_stratified_order
from jaxhpo_envs.scoring.scorers import SINGLE_SCORE_KEY, Scoring
from jaxhpo_envs.spaces import load_space
from jaxhpo_envs.spaces.space import remove_param_prefix

_MIN_CONFIGURATIONS = 20
_N_FOLDS, _MAX_ROWS_FOR_FOLDS = 3, 2_500


def create_model_set(
    dataset: Dataset, family_name: str, seed: int, fold_count: int | None = None
) -> ModelSet:
    """Return the family's wide space on a sample of the table, with the default metric first.

    Without `fold_count`, a small table has a few folds and any other has a holdout.
    """
    family = get_family(family_name)
    pipeline = build_pipeline(family, dataset.task, seed, dataset.schema.text)
    space = load_space(family.get_space_file(), dataset.task, has_categories(dataset.X))
    row_indices = np.sort(
        make_stratified_order(dataset.strata)[: family.get_max_pretraining_rows(dataset.n_classes)]
    )
    groups = dataset.groups[row_indices]
    cv = fold_count or (_N_FOLDS if len(row_indices) <= _MAX_ROWS_FOR_FOLDS else "holdout")
    splits = make_splits(cv, dataset.strata[row_indices], groups, seed)
    metrics = ["neg_root_mean_squared_error"]
    if dataset.classes is not None:
        metrics = ["neg_log_loss"] * hasattr(pipeline, "predict_proba")
        metrics += ["accuracy", "balanced_accuracy"]
    X, y = dataset.X.iloc[row_indices], dataset.y[row_indices]
    # With `fold_count` only the first metric is recorded, and the others would take time.
    scoring = Scoring.parse(metrics[:1] if fold_count else metrics)
    problem = Problem(pipeline, X, y, splits, scoring, scales_target=True, groups=groups)
    return ModelSet(problem, space.add_prefix(find_final_estimator(pipeline)[0]))


def run_for_seconds(
    models: ModelSet, points: Iterable[np.ndarray], seconds: float, n_workers: int
) -> Iterator[Trial]:
    """Yield the trials of `points` as they end: a minimum number, and more within `seconds`."""
    deadline = time.monotonic() + seconds

    def generate_points() -> Iterator[np.ndarray]:
        for index, point in enumerate(itertools.islice(points, MAX_CONFIGURATIONS)):
            if index >= _MIN_CONFIGURATIONS and time.monotonic() > deadline:
                return
            yield point.astype(np.float32)

    retention = Retention(CostModel(models.problem, LocalPool(n_workers)), Store())
    return (trial for _, trial in run_trials(models, retention, generate_points(), n_workers + 1))


def run_sweep(
    dataset: Dataset, family_name: str, seed: int, seconds: float, n_workers: int
) -> Iterator[MetaDataRow]:
    """Fit configurations for about `seconds`, and yield a row for each one and each metric."""
    models = create_model_set(dataset, family_name, seed)
    problem = models.problem
    meta_features = {
        "n_rows": len(problem.splits[0][0]),
        "n_valid": sum(len(valid) for _, valid in problem.splits),
        "n_features": dataset.X.shape[1],
        "n_classes": 0 if dataset.classes is None else len(dataset.classes),
    }
    points = qmc.Sobol(models.space.n_dims, rng=seed).random(MAX_CONFIGURATIONS)
    prefix = find_final_estimator(problem.estimator)[0]
    for trial in run_for_seconds(models, points, seconds, n_workers):
        for metric in () if trial.has_failed else problem.scoring.scorers:
            yield meta_features | _create_row(trial, prefix, metric, score_key=metric)


def read_study_rows(study_directory: Path, family_name: str) -> Iterator[MetaDataRow]:
    """Yield each trial's score on the first split, the only one that pruned trials also have."""
    with Study.open(study_directory) as study:
        result, splits = study.get_metadata("result"), study.read_arrays("splits")
        if result is None or study.get_metadata("settings")["space"] != "wide":
            raise JaxhpoError(
                f"{study_directory} is not a finished `jaxhpo run` in the wide space."
            )
        meta_features = {
            "n_rows": len(splits["0"]),
            "n_valid": len(splits["1"]),
            "n_features": result["n_features"],
            "n_classes": len(study.read_arrays("truth").get("classes", ())),
        }
        prefix, metric = study.get_metadata("prefix"), result["metric"]
        for trial in StudyStore(study).trials() if result["model"] == family_name else ():
            if trial.splits and trial.kind is TrialKind.SEARCH:
                truncated = replace(trial, splits=trial.splits[:1])
                yield meta_features | _create_row(
                    truncated, prefix, metric, score_key=SINGLE_SCORE_KEY
                )


def _create_row(trial: Trial, prefix: str, metric: str, score_key: str) -> MetaDataRow:
    return {
        "params": json.dumps(remove_param_prefix(trial.params, prefix)),
        "metric": metric,
        "scores": np.array([split.valid[score_key] for split in trial.splits], np.float32),
        "seconds": np.float32(trial.seconds_per_fit),
    }
