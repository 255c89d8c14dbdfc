"""The search's charts, each rendered as a data URI, or None if it has no data."""

import base64
import functools
import io
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

_WIDTH = 9.0
BLUE, GREY, RED, GOLD = "#1f6fb2", "#a9b1ba", "#c8402f", "#d98e04"
COLOURS = {
    "complete": BLUE,
    "pruned": GREY,
    "failed": RED,
    "defaults": GOLD,
    "unfinished": "#dde1e5",
}
# The states that have the colour and legend label of another name.
STATE_LABELS = {"timed_out": "failed", "running": "unfinished"}
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "font.size": 9,
    "legend.frameon": False,
    # A user's "$x$" is a name, not a formula.
    "text.parse_math": False,
}
PANELS_PER_ROW, _MAX_PANELS, _MAX_CHOICES = 3, 24, 12
# Above this many marks, a raster image is smaller than vector shapes.
_MAX_VECTOR_MARKS = 3000


def render_as_data_uri(draw: Callable[..., Figure | None]) -> Callable[..., str | None]:
    """Wrap `draw` so that it returns its figure as an SVG data URI, or None without a figure."""

    @functools.wraps(draw)
    def render_figure(*args: Any) -> str | None:
        # Warnings are of glyphs that the font lacks.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            if (figure := draw(*args)) is None:
                return None
            figure.savefig(image := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()

    return render_figure


@render_as_data_uri
def plot_intervals(rows: Mapping[str, tuple[float, float, float]]) -> Figure:
    """Plot the (score, low, high) test intervals in `rows` of the tuned and default models."""
    figure = create_figure(1.2)
    axes = figure.subplots()
    for name, label, colour in (("default", "defaults", GOLD), ("tuned", "tuned", BLUE)):
        if name in rows:
            axes.plot(rows[name][1:], [label] * 2, color=colour, linewidth=3, alpha=0.5)
            axes.plot(rows[name][0], label, "o", color=colour)
    axes.margins(y=0.6)
    axes.set_xlabel("Test score")
    return figure


@render_as_data_uri
def plot_progress(
    scored: pd.DataFrame, sign: int, selected_number: int | None, default_score: float | None
) -> Figure | None:
    """Plot the scores in `scored` against time. `sign` is -1 if lower scores are better."""
    complete = scored[scored["state"] == "complete"].sort_values("ended")
    if complete.empty:
        return None
    figure = create_figure(3)
    axes = figure.subplots()
    _plot_scores(axes, scored["ended"], scored, sign)
    best_scores = sign * (sign * complete["score"]).cummax()
    axes.step(
        [*complete["ended"], scored["ended"].max()],
        [*best_scores, best_scores.iloc[-1]],
        where="post",
        color=BLUE,
        label="best so far",
    )
    if len(selected := complete[complete["number"] == selected_number]):
        axes.plot(
            selected["ended"], selected["score"], "*", markersize=13, color=RED, label="selected"
        )
    if default_score is not None:
        axes.axhline(default_score, color=GOLD, linestyle="--", label="defaults")
        axes.set_ylim(
            min(
                axes.get_ylim()[0], default_score - 0.05 * abs(best_scores.iloc[-1] - default_score)
            )
        )
    axes.set(xlabel="Seconds", ylabel="Validation score")
    figure.legend(loc="outside upper right", ncols=5)
    return figure


@render_as_data_uri
def plot_effects(values: pd.DataFrame, trials: pd.DataFrame, sign: int) -> Figure | None:
    """Plot the scores of `trials` against each hyperparameter column of `values`."""
    names = list(values)[:_MAX_PANELS]
    if not names:
        return None
    n_rows = math.ceil(len(names) / PANELS_PER_ROW)
    figure = create_figure(2 * n_rows)
    panels = figure.subplots(n_rows, PANELS_PER_ROW, sharey=True, squeeze=False).ravel()
    for name, axes in zip(names, panels, strict=False):
        column = values[name].dropna()
        if column.dtype.kind not in "iuf":
            codes, choices = pd.factorize(column, sort=True)
            column = pd.Series(codes, column.index)
            labels = list(map(truncate_label, choices[:_MAX_CHOICES]))
            axes.set_xticks(range(len(labels)), labels, rotation=30 if len(labels) > 3 else 0)
            axes.set_xlim(-0.5, len(choices) - 0.5)
        elif needs_log_scale(column):
            set_log_x_axis(axes)
        _plot_scores(axes, column, trials, sign)
        bins = column if column.nunique() <= 5 else pd.qcut(column, 4, duplicates="drop")
        medians = pd.DataFrame({"x": column, "y": trials["score"]}).groupby(bins).median()
        axes.plot(medians["x"], medians["y"], color=RED, linewidth=1)
        axes.set_xlabel(truncate_label(name))
    for axes in panels[len(names) :]:
        axes.remove()
    return figure


@render_as_data_uri
def plot_timeline(fits: pd.DataFrame, trials: pd.DataFrame) -> Figure | None:
    """Plot the `fits` of each worker over time, coloured by their state in `trials`."""
    if fits.empty:
        return None
    states = trials.set_index("number")["state"].replace(STATE_LABELS)
    fits = fits.assign(
        state=fits["trial"]
        .map(states)
        .fillna("unfinished")
        .mask(fits["kind"] == "defaults", "defaults")
    )
    workers = sorted(set(fits["worker"]), key=lambda name: (len(name), name))
    figure = create_figure(min(1.1 + 0.3 * len(workers), 8))
    axes = figure.subplots()
    for (worker, state), group in fits.groupby(["worker", "state"]):
        spans, row = group[["started", "seconds"]].to_numpy(), (workers.index(worker) - 0.4, 0.8)
        is_dense = len(fits) > _MAX_VECTOR_MARKS
        axes.broken_barh(
            spans,
            row,
            facecolor=COLOURS[state],
            edgecolor="white",
            linewidth=0 if is_dense else 0.3,
            rasterized=is_dense,
        )
    tick_step = math.ceil(len(workers) / 24)
    axes.set_yticks(
        range(0, len(workers), tick_step), list(map(truncate_label, workers[::tick_step]))
    )
    axes.set(xlabel="Seconds", xlim=0)
    handles = [
        Patch(color=colour, label=state)
        for state, colour in COLOURS.items()
        if state in set(fits["state"])
    ]
    figure.legend(handles=handles, loc="outside upper right", ncols=5)
    return figure


@render_as_data_uri
def plot_agent_updates(updates: pd.DataFrame) -> Figure | None:
    """Plot each metric of the A2C `updates` against the number of finished trials."""
    if updates.empty:
        return None
    figure, curves = create_figure(2), updates.set_index("n_trials")
    for axes, (name, curve) in zip(
        figure.subplots(1, curves.shape[1]), curves.items(), strict=True
    ):
        axes.plot(curve, ".-" if len(curve) < 50 else "-", color=BLUE)
        axes.set(title=name.replace("_", " ").capitalize(), xlabel="Trials")
    return figure


def create_figure(height: float) -> Figure:
    """Return a figure as wide as the page, and `height` inches high."""
    return Figure((_WIDTH, height), layout="constrained")


def needs_log_scale(values: Any) -> bool:
    """Return whether the array or series `values` is positive and spans a factor above 20."""
    return bool(values.min() > 0 and values.max() > 20 * values.min())


def set_log_x_axis(axes: Any, includes_zero: bool = False) -> None:
    """Make the x axis of `axes` logarithmic, but linear from 0 to 1 if it `includes_zero`."""
    if includes_zero:
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    else:
        axes.set_xscale("log")
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")


def _plot_scores(axes: Any, x: pd.Series, trials: pd.DataFrame, sign: int) -> None:
    """Plot the scores of `trials` against `x`, clipping low outliers to keep the scale readable."""
    rewards = sign * trials["score"]
    min_reward = rewards.max() - 5 * ((rewards.max() - rewards.median()) or math.inf)
    for state in ("pruned", "complete"):
        rows = x.index[trials["state"][x.index] == state]
        if len(rows):
            y = sign * rewards[rows].clip(min_reward)
            axes.scatter(
                x[rows],
                y,
                12,
                COLOURS[state],
                label=state,
                rasterized=len(x) > _MAX_VECTOR_MARKS // 10,
            )


def truncate_label(text: str) -> str:
    """Return the end of `text` in at most 32 printable characters."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= 32 else f"…{text[-31:]}"
