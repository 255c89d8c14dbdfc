"""The network as scikit-learn estimators."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_regressor
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error, require_count
from jaxhpo_envs.network.layers import Layers, run_layers
from jaxhpo_envs.network.rows import (
    SAMPLE_ROWS,
    append_ramps,
    compute_center_and_scale,
    compute_quantile_ramps,
    deduplicate_rows,
    iterate_row_slices,
    scale_columns,
)
from jaxhpo_envs.network.training import Progress, train_network

_LOSSES = ("squared_error", "absolute_error", "poisson")
_DEVICES = (None, "cpu", "gpu")
# A float32 table is not converted, which would triple its memory.
_DTYPES = (np.float64, np.float32)


class BaseNetwork(BaseEstimator):
    """A residual network on robustly scaled columns, trained by AdamW in batches of 128 rows.

    Parameters
    ----------
    epochs : float
        The passes over a table of 1,000 distinct rows. Sixteen times the rows get half as many.
    width, depth : int
        The size and the number of the hidden layers. Each new pair is compiled once in a process.
    learning_rate : float
        The peak. The rate rises over a tenth of the steps, and then falls to zero.
    weight_decay : float
        For a table of 1,000 distinct rows. Four times the rows get half as much.
    dropout : float
    bins : int
        Above 1, each column of numbers also gets an input for each of this many quantile bins.
    device : {None, "cpu", "gpu"}
        Where to fit. None is the CPU, unless JAX was set to use only an accelerator.
    random_state : int, RandomState or None
    """

    epochs: float
    width: int
    depth: int
    learning_rate: float
    weight_decay: float
    dropout: float
    bins: int = 1
    ramps_ = np.empty((4, 0))
    device: str | None
    random_state: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        for _ in self.fit_in_chunks(X, y, sample_weight):
            pass
        return self

    def fit_in_chunks(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        is_batched: bool = False,
    ) -> Iterator[Progress]:
        """Run `fit` as a generator, which yields a `Progress` after each piece of work.

        `is_batched` is as in `train_network`.
        """
        self._check_params()
        self.__dict__.pop("kernels_", None)
        X, y = validate_data(self, X, y, dtype=_DTYPES, y_numeric=is_regressor(self))
        weights = _validate_weights(sample_weight, len(y))
        y = self._encode_targets(y)
        if not weights.all():
            X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
        row_indices, weights = deduplicate_rows(X, y, weights)
        yield Progress()
        sample = X[row_indices[:SAMPLE_ROWS]].astype(np.float64)
        self.center_, self.spread_ = compute_center_and_scale(X, sample)
        self.ramps_ = compute_quantile_ramps(
            scale_columns(sample, self.center_, self.spread_), self.bins
        )
        targets = self._fit_targets(y[row_indices], weights)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        self.kernels_, self.biases_ = yield from train_network(
            self, X, row_indices, targets, weights, rng, is_batched
        )

    def compute_inputs(self, X: np.ndarray, dtype: type = np.float64) -> np.ndarray:
        """Return the first layer's inputs for the rows `X`, in `dtype`."""
        return append_ramps(scale_columns(X, self.center_, self.spread_, dtype), self.ramps_)

    def predict_with_layers(self, layers: Layers, inputs: np.ndarray) -> np.ndarray:
        """Return the probabilities or values that `layers` give for the first layer's `inputs`."""
        row_slices = iterate_row_slices(len(inputs), 8 * len(layers.kernels[-1]))
        return self._decode_outputs(
            np.vstack([run_layers(layers, inputs[row_slice]) for row_slice in row_slices])
        )

    def _decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def get_objective(
        self, y: np.ndarray, weights: np.ndarray
    ) -> tuple[str, np.ndarray, np.ndarray]:
        """Return the loss name, initial output and per-class smoothing for `y` and `weights`."""
        raise NotImplementedError

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _fit_targets(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _check_params(self) -> None:
        require_count("width", self.width)
        require_count("depth", self.depth)
        require_count("bins", self.bins)
        _require_number("epochs", self.epochs, allows_zero=False)
        _require_number("learning_rate", self.learning_rate, allows_zero=False)
        _require_number("weight_decay", self.weight_decay)
        _require_number("dropout", self.dropout, upper_bound=1)
        if self.device not in _DEVICES:
            raise create_unknown_name_error("device", self.device, _DEVICES)

    def predict_unchecked(self, X: np.ndarray) -> np.ndarray:
        """Return the probabilities or values for `X`, a finite array with the columns of `fit`."""
        return self._decode_outputs(self._run_network(X))

    def _compute_outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "kernels_")
        return self._run_network(validate_data(self, X, dtype=_DTYPES, reset=False))

    def _run_network(self, X: np.ndarray) -> np.ndarray:
        """Return the output layer for `X`, in float64, so that it is independent of batching."""
        outputs = np.empty((len(X), len(self.biases_[-1])))
        layers = Layers([kernel.astype(np.float64) for kernel in self.kernels_], self.biases_)
        for row_slice in iterate_row_slices(len(X), 8 * len(self.kernels_[-1])):
            outputs[row_slice] = run_layers(layers, self.compute_inputs(X[row_slice]))
        return outputs


class NetworkClassifier(ClassifierMixin, BaseNetwork):
    """A neural network for classes. `BaseNetwork` describes the other parameters.

    Parameters
    ----------
    label_smoothing : float
        The fraction of each target that is replaced by the classes' frequencies.
    """

    def __init__(
        self,
        *,
        epochs: float = 30,
        width: int = 128,
        depth: int = 3,
        learning_rate: float = 0.015,
        weight_decay: float = 0.25,
        dropout: float = 0.05,
        bins: int = 1,
        label_smoothing: float = 0.01,
        device: str | None = None,
        random_state: Any = None,
    ) -> None:
        self.epochs, self.width, self.depth, self.bins = epochs, width, depth, bins
        self.learning_rate, self.weight_decay, self.dropout = learning_rate, weight_decay, dropout
        self.label_smoothing, self.device, self.random_state = label_smoothing, device, random_state

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._decode_outputs(self._compute_outputs(X))

    def _decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs.astype(np.float64, copy=False), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        class_indices = self._compute_outputs(X).argmax(axis=1)
        return self.classes_[class_indices]

    def get_objective(
        self, y: np.ndarray, weights: np.ndarray
    ) -> tuple[str, np.ndarray, np.ndarray]:
        # Smoothing towards a uniform distribution would inflate the probability of a rare class.
        class_priors = np.bincount(y, weights, len(self.classes_)) / weights.sum()
        return (
            "log_loss",
            np.log(np.maximum(class_priors, 1e-9)),
            self.label_smoothing * class_priors,
        )

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        return codes

    def _fit_targets(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return y.astype(np.int32)

    def _check_params(self) -> None:
        super()._check_params()
        _require_number("label_smoothing", self.label_smoothing, upper_bound=1)


class NetworkRegressor(RegressorMixin, BaseNetwork):
    """A neural network for a number in any unit. It predicts within the training targets' range.

    `BaseNetwork` describes the other parameters.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "poisson"}
    """

    def __init__(
        self,
        *,
        epochs: float = 30,
        width: int = 128,
        depth: int = 3,
        learning_rate: float = 0.015,
        weight_decay: float = 0.25,
        dropout: float = 0.05,
        bins: int = 1,
        loss: str = "squared_error",
        device: str | None = None,
        random_state: Any = None,
    ) -> None:
        self.epochs, self.width, self.depth, self.bins = epochs, width, depth, bins
        self.learning_rate, self.weight_decay, self.dropout = learning_rate, weight_decay, dropout
        self.loss, self.device, self.random_state = loss, device, random_state

    def predict(self, X: Any) -> np.ndarray:
        return self._decode_outputs(self._compute_outputs(X))

    def _decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        output = outputs[:, 0].astype(np.float64, copy=False)
        if self.loss == "poisson":
            output = np.exp(output.clip(-50, 50))
        return (self.target_center_ + self.target_spread_ * output).clip(*self.target_range_)

    def get_objective(
        self, y: np.ndarray, weights: np.ndarray
    ) -> tuple[str, np.ndarray, np.ndarray]:
        return self.loss, np.zeros(1), np.zeros(1)

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        return y.astype(np.float64)

    def _fit_targets(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.loss == "poisson":
            if y.min() < 0 or not y.any():
                raise JaxhpoError("The Poisson loss needs targets of 0 or more, and not all 0.")
            center, scale = 0.0, np.average(y, weights=weights)
        elif self.loss == "absolute_error":
            center = np.quantile(y, 0.5, weights=weights, method="inverted_cdf")
            scale = np.average(np.abs(y - center), weights=weights)
        else:
            center = np.average(y, weights=weights)
            # Divided first, as the squares of very small or large numbers are out of range.
            value_range = np.ptp(y) or 1.0
            scale = value_range * np.sqrt(
                np.average(np.square((y - center) / value_range), weights=weights)
            )
        self.target_center_, self.target_spread_ = float(center), float(scale) or 1.0
        self.target_range_ = np.array([y.min(), y.max()])
        return ((y - center) / self.target_spread_).astype(np.float32)

    def _check_params(self) -> None:
        super()._check_params()
        if self.loss not in _LOSSES:
            raise create_unknown_name_error("loss", self.loss, _LOSSES)


def _require_number(
    name: str, value: Any, allows_zero: bool = True, upper_bound: float = math.inf
) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < upper_bound and (value or allows_zero)):
        bounds = "of at least 0" if allows_zero else "above 0"
        bounds += f" and below {upper_bound}" if upper_bound < math.inf else ""
        raise JaxhpoError(f"{name} must be a number {bounds}, got {value!r}.")


def _validate_weights(weights: Any, n_rows: int) -> np.ndarray:
    if weights is None:
        return np.ones(n_rows)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise JaxhpoError(f"sample_weight has shape {weights.shape}, but there are {n_rows} rows.")
    if weights.min() < 0 or not weights.any():
        raise JaxhpoError("sample_weight must not be negative, and its weights not all zero.")
    return weights
