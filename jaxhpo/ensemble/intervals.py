"""Prediction intervals for regression, from a model's errors on the validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxhpo_envs.errors import JaxhpoError

_LEVELS = np.linspace(0, 1, 201)
_ROWS_PER_BAND, _MAX_BANDS = 400, 8


@dataclass(frozen=True)
class Residuals:
    """Quantiles of actual minus predicted values, in bands of the prediction.

    Model files store the fields as JSON.
    Attributes:
        centres: Each band's median prediction, in ascending order.
        quantiles: Each band's residual quantiles at `_LEVELS`.
        n_rows: The row count of the smallest band.
        is_signed: Whether any target was negative.
    """

    centres: Sequence[float]
    quantiles: Sequence[Sequence[float]]
    n_rows: int
    is_signed: bool

    @classmethod
    def from_predictions(
        cls, y: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None
    ) -> Residuals:
        """Summarize `y - predicted` over the rows whose `weights` are positive."""
        weights = np.ones(len(y)) if weights is None else weights
        y, predicted, weights = (array[weights > 0] for array in (y, predicted, weights))
        n_bands = int(np.clip(len(y) // _ROWS_PER_BAND, 1, _MAX_BANDS))
        bands = np.array_split(np.argsort(predicted, kind="stable"), n_bands)
        centres = np.array([np.median(predicted[rows]) for rows in bands])
        # Bands with equal median predictions are merged.
        merged = {
            float(centre): np.concatenate(
                [bands[index] for index in np.flatnonzero(centres == centre)]
            )
            for centre in centres
        }
        quantiles = [
            _compute_quantiles((y - predicted)[rows], weights[rows]) for rows in merged.values()
        ]
        return cls(list(merged), quantiles, min(map(len, merged.values())), bool(y.min() < 0))

    @property
    def max_level(self) -> float:
        """The expected fraction of new rows between the minimum and the maximum residual."""
        return (self.n_rows - 1) / (self.n_rows + 1)

    def compute_interval(
        self, predicted: np.ndarray, level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return equal-tailed bounds with coverage `level`, widened to contain `predicted`."""
        if not 0 < level < 1:
            raise JaxhpoError(f"An interval's level is between 0 and 1, such as 0.9; got {level}.")

        def compute_bound(probability: float) -> np.ndarray:
            band_residuals = [
                np.interp(probability, _LEVELS, quantiles) for quantiles in self.quantiles
            ]
            return predicted + np.interp(predicted, self.centres, band_residuals)

        low, high = compute_bound((1 - level) / 2), compute_bound((1 + level) / 2)
        low = low if self.is_signed else np.maximum(low, 0)
        return np.minimum(low, predicted), np.maximum(high, predicted)


def _compute_quantiles(residuals: np.ndarray, weights: np.ndarray) -> list[float]:
    """Return conformal quantiles: the k-th of n sorted `residuals` has the level k / (n + 1)."""
    order = np.argsort(residuals)
    weights = weights[order] / weights.mean()
    levels = (np.cumsum(weights) + (1 - weights) / 2) / (len(weights) + 1)
    return np.interp(_LEVELS, levels, residuals[order]).tolist()
