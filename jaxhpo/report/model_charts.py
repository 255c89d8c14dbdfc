"""Charts of a model's predictions for the test rows. Two stand side by side on a wide page."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxhpo.report.charts import BLUE, GOLD, GREY, RED, render_as_data_uri

_FIGURE_SIZE = 4.3, 3.3
_MAX_POINTS, _MAX_STEPS = 3000, 400
_MAX_BINS, _ROWS_PER_BIN = 10, 15


@render_as_data_uri
def plot_precision_recall(
    probabilities: np.ndarray, is_positive: np.ndarray, weights: np.ndarray, threshold: float
) -> Figure:
    """Plot precision and recall by threshold on `probabilities`, and mark `threshold`."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, thresholds = precision_recall_curve(
        is_positive, probabilities, sample_weight=weights
    )
    # Evenly by rank and by value, as the probabilities of a rare class concentrate near 0.
    indices = np.union1d(
        np.linspace(0, len(thresholds) - 1, _MAX_STEPS).astype(int),
        thresholds[:-1].searchsorted(np.linspace(0, 1, _MAX_STEPS)),
    )
    figure, axes = _create_panel("Threshold", "")
    axes.step(thresholds[indices], precision[indices], color=BLUE, label="precision")
    axes.step(thresholds[indices], recall[indices], color=GOLD, label="recall")
    axes.axvline(threshold, color=RED, linestyle="--", linewidth=1, label="the model's")
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter("{x:.0%}")
    figure.legend(loc="outside upper right", ncols=3)
    return figure


@render_as_data_uri
def plot_calibration(
    probabilities: np.ndarray, outcomes: np.ndarray, weights: np.ndarray
) -> Figure:
    """Plot the observed frequency of `outcomes` against the binned `probabilities`.

    Bins have equal sums of weight and Bernoulli variance, so confident rows do not fill them all.
    """
    order = np.argsort(probabilities)
    probabilities, outcomes, weights = (
        probabilities[order].astype(float),
        outcomes[order],
        weights[order],
    )
    variances = weights * probabilities * (1 - probabilities)
    mass = np.cumsum(weights / weights.sum() + variances / (variances.sum() or 1))
    n_bins = int(np.clip(len(probabilities) // _ROWS_PER_BIN, 2, _MAX_BINS))
    edges = probabilities[mass.searchsorted(mass[-1] * np.arange(1, n_bins) / n_bins)]
    bins = edges.searchsorted(probabilities)
    sums = np.array(
        [np.bincount(bins, weights * values) for values in (1, probabilities, outcomes, weights)]
    )
    total, predicted, observed, squared_weights = sums[:, sums[0] > 0]
    predicted, observed = predicted / total, observed / total
    margin = 2 * np.sqrt((predicted * (1 - predicted)).clip(0) * squared_weights) / total
    figure, axes = _create_panel("Predicted probability", "Observed")
    axes.fill_between(
        predicted,
        predicted - margin,
        predicted + margin,
        color=GREY,
        alpha=0.3,
        lw=0,
        label="within chance",
    )
    axes.axline((0, 0), slope=1, color=GREY, linewidth=1)
    axes.plot(predicted, observed, "o-", color=BLUE, markersize=4, clip_on=False, label="the model")
    axis_limit = min(1.15 * max(predicted.max(), observed.max(), 1e-3), 1)
    axes.set(xlim=(0, axis_limit), ylim=(0, axis_limit))
    figure.legend(loc="outside upper right", ncols=2)
    return figure


@render_as_data_uri
def plot_predicted_against_actual(predicted: np.ndarray, y: np.ndarray) -> Figure:
    figure, axes = _create_panel("Predicted", "Actual")
    _plot_points(axes, predicted, y)
    axes.axline((y.mean(), y.mean()), slope=1, color=RED, linewidth=1)
    return figure


@render_as_data_uri
def plot_residuals(predicted: np.ndarray, y: np.ndarray, bounds: Any) -> Figure:
    """Plot `y - predicted`, with each row's 90% interval from `bounds` unless that is None."""
    figure, axes = _create_panel("Predicted", "Actual less predicted")
    _plot_points(axes, predicted, y - predicted)
    axes.axhline(0, color=RED, linewidth=1)
    if bounds is not None:
        indices = np.argsort(predicted)[np.linspace(0, len(y) - 1, _MAX_STEPS).astype(int)]
        low, high = ((bound - predicted)[indices] for bound in bounds)
        axes.fill_between(
            predicted[indices], low, high, color=GOLD, alpha=0.2, label="90% interval"
        )
        axes.legend(loc="upper right")
    return figure


def _create_panel(x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(_FIGURE_SIZE, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.locator_params(nbins=5)
    return figure, axes


def _plot_points(axes: Any, x: np.ndarray, y: np.ndarray) -> None:
    rows = np.random.default_rng(0).permutation(len(x))[:_MAX_POINTS]
    opacity = float(np.clip(300 / len(rows), 0.25, 0.8))
    axes.scatter(x[rows], y[rows], 9, BLUE, alpha=opacity, linewidths=0, rasterized=True)
