"""Transformation of a regression target, and the pipeline that inverts it."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import r2_score
from sklearn.pipeline import Pipeline

from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.encoding import TableEncoder


class TargetTransform(BaseEstimator):
    """Maps a target to what a model learns, and predictions back to the target's unit.

    If no target in `fit` is negative, no prediction is.

    Parameters
    ----------
    log_scale : float or None
        The model learns `log(1 + y / log_scale)`.
    trend_column : str or None
        The model learns the residuals of a straight line over this column of times.
    """

    def __init__(self, log_scale: float | None = None, trend_column: str | None = None) -> None:
        self.log_scale, self.trend_column = log_scale, trend_column

    def fit(self, X: Any, y: Any, sample_weight: Any = None, kinds: Any = None) -> Self:
        """Fit to the target `y`. `kinds` is the parameter of the `TableEncoder` that reads `X`."""
        y = np.asarray(y, np.float64)
        self.min_prediction_ = 0.0 if y.min() >= 0 else -math.inf
        if (name := self.trend_column) is not None:
            kinds = {name: kinds[name]} if isinstance(kinds, Mapping) else kinds
            self.time_encoder_ = TableEncoder("scaled", kinds=kinds).fit(X[[name]])
            times = self._encode_times(X)
            centered = times - np.average(times, weights=sample_weight)
            moments = centered * self._apply_log(y), centered**2
            covariance, variance = np.average(moments, axis=1, weights=sample_weight)
            self.slope_ = float(covariance / variance) if variance else 0.0
            # The line peaks at 0, so a positive target stays positive, as a Poisson loss needs.
            self.intercept_ = -float(np.max(self.slope_ * times))
        # The exponential would magnify the extrapolation of a linear model without bound.
        self.max_output_ = float(self.transform(X, y).max()) + 1 if self.log_scale else math.inf
        return self

    def transform(self, X: Any, y: Any) -> np.ndarray:
        return self._apply_log(np.asarray(y, np.float64)) - self.compute_trend(X)

    def inverse_transform(self, outputs: Any, trend: Any) -> np.ndarray:
        """Return `outputs` in the target's unit. `trend` is `compute_trend` of the same rows."""
        values = np.minimum(outputs, self.max_output_, dtype=np.float64) + trend
        if self.log_scale:
            values = self.log_scale * np.sign(values) * np.expm1(np.abs(values))
        return np.maximum(values, self.min_prediction_)

    def compute_trend(self, X: Any) -> Any:
        if self.trend_column is None:
            return 0.0
        return self.intercept_ + self.slope_ * self._encode_times(X)

    def _encode_times(self, X: Any) -> np.ndarray:
        X = X if isinstance(X, ColumnTable) else X[[self.trend_column]]
        return self.time_encoder_.transform(X)[:, 0]

    def _apply_log(self, y: np.ndarray) -> np.ndarray:
        return np.sign(y) * np.log1p(np.abs(y) / self.log_scale) if self.log_scale else y


class RegressionPipeline(Pipeline):
    """A `Pipeline` that learns a transformed target, and predicts in the original unit.

    If no target in `fit` is negative, no prediction is.

    Parameters
    ----------
    steps, transform_input, memory, verbose
        As in `Pipeline`.
    log_scale : float or None
        The steps learn `log(1 + y / log_scale)`.
    trend_column : str or None
        The steps learn the residuals of a straight line over this column of times.
    """

    def __init__(
        self,
        steps: list[tuple[str, Any]],
        *,
        log_scale: float | None = None,
        trend_column: str | None = None,
        transform_input: Any = None,
        memory: Any = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(steps, transform_input=transform_input, memory=memory, verbose=verbose)
        self.log_scale, self.trend_column = log_scale, trend_column

    @classmethod
    def from_fitted(cls, pipeline: Pipeline, transform: TargetTransform) -> Self:
        """Wrap a `pipeline` that was fitted on the output of the fitted `transform`."""
        model = cls(pipeline.steps, **transform.get_params())
        model.target_transform_ = transform
        return model

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        weights = next((params[key] for key in params if key.endswith("__sample_weight")), None)
        transform = TargetTransform(self.log_scale, self.trend_column)
        self.target_transform_ = transform.fit(X, y, weights, getattr(self[0], "kinds", None))
        return super().fit(X, transform.transform(X, y), **params)

    def predict(self, X: Any, **params: Any) -> np.ndarray:
        return self.invert_outputs(X, super().predict(X, **params))

    def invert_outputs(self, X: Any, outputs: np.ndarray) -> np.ndarray:
        """Return the predictions for `X` from the last step's `outputs`."""
        transform = self.target_transform_
        return transform.inverse_transform(outputs, transform.compute_trend(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        return r2_score(y, self.predict(X), sample_weight=sample_weight)
