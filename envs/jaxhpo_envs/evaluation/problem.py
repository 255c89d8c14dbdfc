"""Everything that a worker needs to score configurations. It is sent to each worker once."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import sklearn
from scipy.sparse import issparse, sparray
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from jaxhpo_envs.evaluation.encoder_steps import find_encoders, route_to_encoders
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.models import (
    clone_with_params,
    find_final_estimator,
    fit_estimator,
    route_weights,
    transforms_target,
)
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.families.base import Family
from jaxhpo_envs.preprocessing.encoding import estimate_encoded_width
from jaxhpo_envs.preprocessing.splits import Split, make_stratified_order
from jaxhpo_envs.preprocessing.target_transform import RegressionPipeline
from jaxhpo_envs.scoring.calibration import estimate_class_priors
from jaxhpo_envs.scoring.decisions import DecisionTuner
from jaxhpo_envs.scoring.scorers import Scoring
from jaxhpo_envs.spaces import Params
from jaxhpo_envs.spaces.space import add_model_prefix

# Anything with one entry for each row that scikit-learn can index.
type Rows = pd.DataFrame | pd.Series | np.ndarray | sparray

# Among parameters: the choice of model, and the split whose training rows a refit takes.
MODEL, SPLIT = "model", "<split>"

# Each sample has this many times the rows of the one before it.
_SAMPLE_GROWTH = 4
_MIN_SAMPLE_ROWS = 1500
_MIN_SAMPLE_ROWS_PER_CLASS = 100
_MIN_SAMPLE_VALIDATION_ROWS = 4000
# For the samples that only make sure of a model.
_MIN_FALLBACK_ROWS, _MIN_FALLBACK_ROWS_PER_CLASS = 50, 5


@dataclass(frozen=True, eq=False)
class Model:
    """One of a problem's models, and the names of its hyperparameters.

    In a search's space they have its `name` as a prefix, and `MODEL` selects it. The only model of
    a problem can have the name "", and then needs neither.

    Attributes:
        problem: That of this model alone.
        estimator_prefix: The prefix with which its estimator takes the hyperparameters.
    """

    name: str
    problem: Problem
    estimator_prefix: str = ""

    @property
    def selector(self) -> Params:
        """The values that all its configurations have."""
        return {MODEL: self.name} if self.name else {}

    @property
    def prefix(self) -> str:
        return self.name and f"{self.name}__"

    def to_estimator_params(self, params: Params) -> Params:
        selector = self.selector
        return {
            add_model_prefix(name.removeprefix(self.prefix), self.estimator_prefix): value
            for name, value in params.items()
            if name not in selector
        }

    def to_search_name(self, name: str) -> str:
        return self.prefix + name.removeprefix(self.estimator_prefix)

    def to_search_params(self, params: Params) -> Params:
        return self.selector | {self.to_search_name(name): params[name] for name in params}


@dataclass(frozen=True, eq=False)
class Problem:
    """One or more estimators, their rows, and how those are split and scored.

    Attributes:
        weights: Row weights for the last step's `fit` and for the scorers.
        fit_params: Further arguments of `fit`; those with one entry a row are split with the rows.
        score_params: With metadata routing, the same for each scorer by name; else None.
        scales_target: A regressor is fitted inside `Rescaled`, unless it transforms its target.
        named_estimators: If the model is a choice, each one's estimator and the prefix of its
            hyperparameters there. `estimator` is then the first of them.
        tunes_decision: The saved model has a threshold or a prior exponent, so trials get one too.
        target_params: A regressor is fitted as a `RegressionPipeline` with these arguments.
        outlier_rows: The indices of rows that are in no split and no refit.
        groups, times: Each row's group and time, or None, for the estimator's `TableEncoder`.
    """

    estimator: BaseEstimator
    X: Rows
    y: Rows
    splits: Sequence[Split]
    scoring: Scoring
    weights: np.ndarray | None = None
    fit_params: Params = field(default_factory=dict)
    score_training_rows: bool = False
    scales_target: bool = False
    score_params: Mapping[str, Params] | None = None
    library_settings: dict[str, Any] = field(default_factory=sklearn.get_config)
    named_estimators: Mapping[str, tuple[BaseEstimator, str]] = field(default_factory=dict)
    tunes_decision: bool = False
    target_params: Params | None = None
    outlier_rows: Sequence[int] = ()
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    @cached_property
    def models(self) -> dict[str, Model]:
        """By name. There is at least one."""
        return {
            name: Model(name, replace(self, estimator=estimator, named_estimators={}), prefix)
            for name, (estimator, prefix) in self.named_estimators.items()
        } or {"": Model("", self)}

    def get_model(self, params: Params) -> Model:
        """Return the model that `params`, with the names of a search's space, are for."""
        return next(m for m in self.models.values() if m.selector.items() <= params.items())

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The rows of a fit, the columns that the model gets, and the classes."""
        width = self.n_features
        if isinstance(self.X, pd.DataFrame):
            width = estimate_encoded_width(self.X, self.family.encoding)
            encoders = find_encoders(self.estimator).values()
            width += sum(encoder.estimate_text_width(self.X) for encoder in encoders)
        return len(self.splits[0][0]), width, self.n_classes

    @cached_property
    def gives_margins(self) -> bool:
        return self.classes is not None and not hasattr(self.estimator, "predict_proba")

    def use_library_settings(self) -> AbstractContextManager[None]:
        """Apply the caller's scikit-learn settings. Only a routed search's fits route."""
        routing = {"enable_metadata_routing": self.score_params is not None}
        return sklearn.config_context(**self.library_settings | routing)

    @cached_property
    def scores_predictions(self) -> bool:
        """Whether the scorers need nothing of a model but its predictions."""
        routed = self.score_params or {}
        # The estimator's own `score` may hand its keywords to any step.
        reaches_steps = any(self.scoring.scorers[n].spec is None and routed[n] for n in routed)
        return self.scoring.reads_only_predictions and not reaches_steps

    @property
    def n_rows(self) -> int:
        return count_rows(self.X) or 0

    @property
    def n_features(self) -> int:
        return max(1, self.n_cells // self.n_rows)

    @cached_property
    def n_cells(self) -> int:
        """The number of stored values, a rough measure of the work in one fit."""
        return count_cells(self.X)

    @property
    def relative_noise(self) -> float:
        """About the standard error of a validation loss, as a fraction of that loss."""
        return min(sum(len(valid) for _, valid in self.splits), self.n_rows) ** -0.5

    @cached_property
    def classes(self) -> np.ndarray | None:
        """The labels of single-output classification; None for any other task."""
        if self.y is None or not is_classifier(self.estimator) or np.ndim(self.y) != 1:
            return None
        return np.unique(self.y)

    @property
    def n_classes(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    @cached_property
    def class_priors(self) -> np.ndarray:
        return estimate_class_priors(
            np.searchsorted(self.classes, self.y), self.n_classes, self.weights
        )

    @cached_property
    def decision_tuner(self) -> DecisionTuner | None:
        """None unless the metric is one of labels, whose decision is the search's to choose."""
        is_free = self.tunes_decision and self.scoring.threshold is None
        if self.classes is None or not (is_free and self.scores_predictions):
            return None
        tuner = DecisionTuner(self.scoring, self.classes, self.class_priors)
        return tuner if tuner.is_tunable else None

    @property
    def has_target_transform(self) -> bool:
        """A subclass of `Pipeline` would lose its own behaviour inside a `RegressionPipeline`."""
        return self.target_params is not None and type(self.estimator) is Pipeline

    @property
    def refit_rows(self) -> np.ndarray:
        return np.delete(np.arange(self.n_rows), list(self.outlier_rows))

    @cached_property
    def has_unseen_rows(self) -> bool:
        """Whether some row is in no split's training rows, as under a holdout or time order."""
        is_seen = np.zeros(self.n_rows, bool)
        for train, _ in self.splits:
            is_seen[train] = True
        return not is_seen[self.refit_rows].all()

    def exclude_outliers(self, rows: Sequence[int]) -> Problem:
        splits = [tuple(part[~np.isin(part, rows)] for part in split) for split in self.splits]
        nonempty = [(train, valid) for train, valid in splits if len(train) and len(valid)]
        return replace(self, splits=nonempty, outlier_rows=rows)

    @cached_property
    def rescales(self) -> bool:
        model = self.estimator
        return self.scales_target and is_regressor(model) and not transforms_target(model)

    @cached_property
    def family(self) -> Family:
        return get_estimator_family(find_final_estimator(self.estimator)[1])

    @cached_property
    def gpu(self) -> int | None:
        """The number of the GPU that the estimator fits on, if any."""
        return self.family.get_gpu_index(find_final_estimator(self.estimator)[1])

    @property
    def useful_threads(self) -> int:
        """The most threads that make one fit faster."""
        return 1 + int(self.n_cells / self.family.cells_per_thread) * (self.gpu is None)

    def get_steps(self, with_samples: bool) -> list[Step]:
        """Return the fits of one trial in order: samples of a large table, then every split."""
        min_row_count = max(_MIN_SAMPLE_ROWS, _MIN_SAMPLE_ROWS_PER_CLASS * self.n_classes)
        samples = self._get_sample_steps(min_row_count) if with_samples else []
        return samples + [Step(split) for split in range(len(self.splits))]

    def get_fallback_steps(self) -> list[Step]:
        """Return growing samples, from the fewest rows that give a model."""
        return self._get_sample_steps(
            max(_MIN_FALLBACK_ROWS, _MIN_FALLBACK_ROWS_PER_CLASS * self.n_classes)
        )

    def _get_sample_steps(self, min_row_count: int) -> list[Step]:
        steps: list[Step] = []
        n_rows = len(self.splits[0][0])
        while (n_rows := n_rows // _SAMPLE_GROWTH) >= min_row_count:
            steps.insert(0, Step(0, n_rows))
        return steps

    def get_rows(self, step: Step) -> Split:
        train, valid = self.splits[step.split]
        if step.n_rows is None:
            return train, valid
        n_valid = max(step.n_rows, _MIN_SAMPLE_VALIDATION_ROWS)
        return self._sample_rows(train, step.n_rows), self._sample_rows(valid, n_valid)

    def _sample_rows(self, rows: np.ndarray, count: int) -> np.ndarray:
        labels = np.zeros(len(rows)) if self.classes is None else np.asarray(self.y)[rows]
        return rows[np.sort(make_stratified_order(labels)[:count])]

    def refit(self, params: Params, thread_count: int) -> BaseEstimator:
        """Fit the estimator with `params` on all the rows, or a `SPLIT`'s, in this process."""
        selected = self.get_model(params)
        problem = selected.problem
        inner = selected.to_estimator_params({key: params[key] for key in params if key != SPLIT})
        X, y, weights, groups, times = data = self.X, self.y, self.weights, self.groups, self.times
        if SPLIT in params or self.outlier_rows:
            rows = self.splits[params[SPLIT]][0] if SPLIT in params else self.refit_rows
            X, y, weights, groups, times = (
                None if array is None else _safe_indexing(array, rows) for array in data
            )
        model = clone_with_params(problem.estimator, inner)
        if problem.has_target_transform:
            model = RegressionPipeline(model.steps, **self.target_params or {})
        fit_params = self.fit_params | route_weights(model, weights)
        with self.use_library_settings():
            fit_params = route_to_encoders(model, groups=groups, times=times) | fit_params
            return fit_estimator(model, X, y, fit_params, thread_count, problem.rescales)


def count_rows(value: Any) -> int | None:
    """Return the length of an array, table, sparse matrix or list; None for anything else."""
    if shape := getattr(value, "shape", None):
        return int(shape[0])
    is_array = hasattr(value, "__array__") and hasattr(value, "__len__") and shape is None
    return len(value) if is_array or isinstance(value, list | tuple | range) else None


def count_cells(table: Any) -> int:
    """Return the number of values that an array, table, sparse matrix or list of rows stores."""
    if issparse(table):
        return int(table.nnz)
    if hasattr(table, "shape"):
        return math.prod(table.shape)
    n_rows = count_rows(table) or 0
    return n_rows and n_rows * (count_rows(table[0]) or 1)
