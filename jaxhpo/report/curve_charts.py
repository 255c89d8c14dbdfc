"""Charts with a line for each trial, and a marker where it was pruned."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxhpo.report.charts import (
    COLOURS,
    PANELS_PER_ROW,
    STATE_LABELS,
    create_figure,
    render_as_data_uri,
    set_log_x_axis,
    truncate_label,
)

_BEST, _PRUNING_POINT = "best trial", "pruned here"
# By legend label, in drawing order.
_STYLES: dict[str, dict[str, Any]] = {
    "unfinished": {"color": COLOURS["pruned"], "linewidth": 0.8, "linestyle": ":"},
    "pruned": {"color": COLOURS["pruned"], "linewidth": 0.8},
    "failed": {"color": COLOURS["failed"], "linewidth": 0.8, "alpha": 0.6},
    "complete": {"color": COLOURS["complete"], "linewidth": 0.9, "alpha": 0.6},
    _BEST: {"color": "#1d2733", "linewidth": 2.2},
    _PRUNING_POINT: {"color": "#5b6672", "linestyle": "", "marker": "x", "markersize": 4.5},
}
# The y range omits this fraction of the competitive curves' points, usually their first ones,
# and then grows by at most this factor to include the ends of other curves.
_CLIPPED_FRACTION, _MAX_RANGE_GROWTH = 0.05, 2
_X_LABELS = {"iteration": "Rounds, epochs or trees", "step": "Step", "fit": "Splits"}


class Curve(NamedTuple):
    """The scores `y` of trial `number` at ascending `x`. A score can be NaN or infinite.

    Attributes:
        is_pruned_at_end: Whether it was pruned at the last `x`, and not in another chart.
    """

    number: int
    state: str
    x: np.ndarray
    y: np.ndarray
    is_pruned_at_end: bool


class Panel(NamedTuple):
    """The `curves` of one `family`, which is "" outside a blend. `is_log` is for the x axis."""

    family: str
    curves: Sequence[Curve]
    best_number: int | None
    is_log: bool


@render_as_data_uri
def plot_curves(panels: Sequence[Panel], axis: str, metric: str, sign: int) -> Figure:
    """Plot `metric` against `axis` for each of `panels`. `sign` is -1 if lower is better."""
    n_rows = math.ceil(len(panels) / PANELS_PER_ROW)
    figure = create_figure(0.7 + 2.3 * n_rows)
    grid = figure.subplots(n_rows, math.ceil(len(panels) / n_rows), squeeze=False)
    for panel, axes in zip(panels, grid.flat, strict=False):
        _plot_panel(axes, panel, sign, _compute_reward_range(panel, sign, axis == "fit"))
        axes.set_xlabel(_X_LABELS[axis])
        min_x = min(curve.x[0] for curve in panel.curves)
        if panel.is_log:
            set_log_x_axis(axes, includes_zero=min_x == 0)
        else:
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        if axis == "fit":
            _label_sample_ticks(axes, min_x)
    labels = {line.get_label() for axes in grid.flat for line in axes.lines}
    for axes in grid[:, 0]:
        axes.set_ylabel(truncate_label(metric))
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    handles = [
        Line2D([], [], label=label, **style) for label, style in _STYLES.items() if label in labels
    ]
    figure.legend(handles=handles, loc="outside upper right", ncols=len(_STYLES))
    return figure


def _plot_panel(axes: Any, panel: Panel, sign: int, reward_range: tuple[float, float]) -> None:
    low, high = sorted(sign * reward for reward in reward_range)
    span = high - low
    axes.set_ylim(low - 0.04 * span, high + 0.04 * span)
    title = [truncate_label(panel.family)] if panel.family else []
    pruning_points = []
    for curve in panel.curves:
        label = STATE_LABELS.get(curve.state, curve.state)
        if curve.number == panel.best_number:
            label = _BEST
            title.append(f"best: trial {curve.number}")
        # A non-finite score is the worst. Clipping far outside the axes prevents overflow.
        y = np.where(np.isfinite(curve.y), curve.y, -sign * np.inf)
        y = y.clip(low - 100 * span, high + 100 * span)
        z_order = 2 + list(_STYLES).index(label) / 10
        axes.plot(curve.x, y, label=label, zorder=z_order, **_STYLES[label])
        end_x, end_y = curve.x[-1], np.clip(y[-1], *axes.get_ylim())
        if curve.is_pruned_at_end:
            pruning_points.append((end_x, end_y))
        elif len(y) == 1 or end_y != y[-1]:
            axes.plot(end_x, end_y, ".", color=_STYLES[label]["color"], clip_on=False)
    if pruning_points:
        x, y = np.transpose(pruning_points)
        axes.plot(x, y, label=_PRUNING_POINT, zorder=3, clip_on=False, **_STYLES[_PRUNING_POINT])
    axes.set_title(", ".join(title), loc="left", fontsize="medium")


def _compute_reward_range(panel: Panel, sign: int, is_running_mean: bool) -> tuple[float, float]:
    """Return a non-empty range of `sign * y` that shows the competitive curves of `panel`.

    Those are the best trial's and the better half by peak, each only up to its peak, after which
    it may diverge. If `is_running_mean`, the better half of the complete curves also count in full.
    """
    curves = [curve for curve in panel.curves if np.isfinite(curve.y).any()]
    if not curves:
        return -1, 1
    rewards = [sign * curve.y[np.isfinite(curve.y)] for curve in curves]
    peaks = np.array([values.max() for values in rewards])
    ends = np.array([values[-1] for values in rewards])
    is_complete = np.array([curve.state == "complete" for curve in curves])
    is_best = np.array([curve.number == panel.best_number for curve in curves])
    is_full = is_running_mean & is_complete & (ends >= _compute_upper_median(ends[is_complete]))
    points = [
        rewards[index] if is_full[index] else rewards[index][: rewards[index].argmax() + 1]
        for index in np.flatnonzero(is_best | is_full | (peaks >= _compute_upper_median(peaks)))
    ]
    high, low = peaks.max(), np.quantile(np.concatenate(points), _CLIPPED_FRACTION, method="lower")
    low = min([low, *ends[is_full], *peaks[is_best]])
    # Extend the range to the ends of nearby curves. An empty range extends to the nearest end.
    max_distance = _MAX_RANGE_GROWTH * (high - low)
    low = ends[ends >= high - max_distance].min(initial=low)
    if low < high:
        return low, high
    margin = 0.05 * (abs(high) or 1)
    return (ends[ends < high].max(), high) if ends.min() < high else (high - margin, high + margin)


def _compute_upper_median(values: np.ndarray) -> float:
    """Return the greater of the middle elements of `values`, or infinity if it is empty."""
    return np.sort(values)[len(values) // 2] if len(values) else math.inf


def _label_sample_ticks(axes: Any, min_x: float) -> None:
    """Label the samples of rows, which are at x from `min_x` to 0, as S1, S2 and so on."""
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x > 0 else f"S{x - min_x + 1:g}")
    if min_x < 1:
        axes.set_xlabel("Samples of rows (S), then splits")
