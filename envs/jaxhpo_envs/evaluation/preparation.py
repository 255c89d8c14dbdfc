"""Preparing the rows of one split for a fit: selection, the target transform and preprocessing."""

import copy
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags

from jaxhpo_envs.evaluation.encoder_steps import route_to_encoders
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.problem import Problem, count_cells, count_rows
from jaxhpo_envs.families.stages import Fold
from jaxhpo_envs.preprocessing.target_transform import RegressionPipeline, TargetTransform
from jaxhpo_envs.preprocessing.targets import TargetUnit
from jaxhpo_envs.scoring.routing import split_fit_params
from jaxhpo_envs.spaces import Params


@dataclass(frozen=True)
class _Rows:
    """Rows to be scored, before any preprocessing."""

    X: Any
    y: Any
    weights: Any
    routed: dict[str, Params]


@dataclass(frozen=True)
class PreparedFold:
    """A fold, its fitted preprocessor, and the rows to score."""

    fold: Fold
    preprocessor: Pipeline | None
    fit_params: Params
    scored_rows: Sequence[_Rows]
    # All the labels, if some are missing from this fold.
    classes: np.ndarray | None
    # The offset and scale of the target in shared fits.
    unit: TargetUnit | None
    seconds: float
    # The fitted transform of `fold.y`, and its trend for each of `scored`.
    target_transform: TargetTransform | None
    trends: Sequence[Any]

    @property
    def scored_row_count(self) -> int:
        return sum(count_rows(rows.X) or 1 for rows in self.scored_rows)


@dataclass
class _Inverted(RegressorMixin, BaseEstimator):
    """A model of a transformed target, which predicts the rows of `trend` in the user's unit."""

    model: Any
    target_transform: TargetTransform
    trend: Any

    def predict(self, X: Any) -> np.ndarray:
        return self.target_transform.inverse_transform(self.model.predict(X), self.trend)


def prepare_fold(problem: Problem, key: Hashable, model: Any, step: Step) -> PreparedFold:
    """Select the rows of `step`, and fit all steps of `model` except the last on them."""
    started = time.perf_counter()
    train, valid = problem.get_rows(step)
    # A precomputed kernel has a column for each row. The model takes those of the training rows.
    columns = train if get_tags(model).input_tags.pairwise else None

    def select_rows(rows: np.ndarray) -> _Rows:
        X = _safe_indexing(problem.X, rows)
        X = X if columns is None else _safe_indexing(X, columns, axis=1)
        routed = {
            name: select_param_rows(params, rows)
            for name, params in (problem.score_params or {}).items()
        }
        return _Rows(
            X,
            _take_rows(problem, problem.y, rows),
            _take_rows(problem, problem.weights, rows),
            routed,
        )

    def select_param_rows(params: Params, rows: np.ndarray) -> Params:
        return {name: _take_rows(problem, value, rows) for name, value in params.items()}

    training = select_rows(train)
    scored = [select_rows(valid), *([training] if problem.score_training_rows else [])]
    encoder_params = route_to_encoders(model, groups=problem.groups, times=problem.times)
    fit_params = select_param_rows(encoder_params | problem.fit_params, train)
    transform, trends = None, []
    if problem.has_target_transform:
        transform = TargetTransform(**problem.target_params or {})
        transform.fit(training.X, training.y, training.weights)
        training = replace(training, y=transform.transform(training.X, training.y))
        trends = [transform.compute_trend(rows.X) for rows in scored]
    X, inputs, preprocessor = training.X, [rows.X for rows in scored], None
    if can_split_pipeline(model, problem.fit_params):
        preprocessor, (preprocessor_params, fit_params) = (
            model[:-1],
            split_fit_params(model, fit_params),
        )
        # Copied, because a step may work in place on rows that are needed again.
        X = preprocessor.fit_transform(_copy_rows(X), training.y, **preprocessor_params)
        inputs = [preprocessor.transform(_copy_rows(rows)) for rows in inputs]

    has_all_classes = problem.classes is None or all(
        len(np.unique(rows.y)) == len(problem.classes) for rows in (training, scored[0])
    )
    n_bytes = sum(8 * count_cells(rows) for rows in (X, *inputs))
    fold = Fold(key, X, training.y, training.weights, inputs, n_bytes)
    classes = None if has_all_classes else problem.classes
    unit = TargetUnit.from_target(training.y) if problem.rescales else None
    seconds = time.perf_counter() - started
    return PreparedFold(
        fold, preprocessor, fit_params, scored, classes, unit, seconds, transform, trends
    )


def _take_rows(problem: Problem, value: Any, rows: np.ndarray) -> Any:
    return _safe_indexing(value, rows) if count_rows(value) == problem.n_rows else value


def invert_target_transform(
    problem: Problem, model: Any, prepared: PreparedFold, index: int
) -> Any:
    """Return `model`, wrapped to predict `prepared.scored_rows[index]` in the user's unit."""
    if (transform := prepared.target_transform) is None:
        return model
    if not problem.scores_predictions:
        return RegressionPipeline.from_fitted(model, transform)
    return _Inverted(model, transform, prepared.trends[index])


def _copy_rows(rows: Any) -> Any:
    """Return a copy of `rows`. A shallow one suffices for a DataFrame, which is copy-on-write."""
    return rows.copy(deep=False) if isinstance(rows, pd.DataFrame) else copy.deepcopy(rows)


def can_split_pipeline(model: Any, fit_params: Params) -> bool:
    """Return whether the steps of `model` before the last can be fitted once and reused."""
    if type(model) is not Pipeline or len(model.steps) < 2:
        return False
    # Only the whole pipeline passes keywords such as `X_val` through its earlier steps.
    return set(model.transform_input or ()).isdisjoint(
        [*fit_params, *split_fit_params(model, fit_params)[1]]
    )
