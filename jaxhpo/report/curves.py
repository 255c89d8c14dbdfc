"""Reads each trial's curves from a study, and selects the ones that the report plots."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxhpo.report.charts import needs_log_scale
from jaxhpo.report.curve_charts import Curve, Panel, plot_curves
from jaxhpo.storage.database import Study
from jaxhpo.storage.store import StudyStore
from jaxhpo_envs.evaluation.problem import MODEL
from jaxhpo_envs.evaluation.records import Trial, TrialState

# The limits of one chart, which bound the size of the page.
_MAX_CURVES, _MAX_POINTS = 150, 50
_NEGATED_LOSS_PREFIX = "neg_"


class CurveChart(NamedTuple):
    """A chart of curves, and the counts for its caption.

    Attributes:
        image: A data URI.
        curve_count: The number of trials that have a curve.
        plotted_count: The number of those that are plotted.
        max_points: The limit on the points of a line, or None if no curve exceeds it.
    """

    image: str | None
    curve_count: int
    plotted_count: int
    max_points: int | None


class CurveSection(NamedTuple):
    """The report's charts of curves.

    Attributes:
        metric: The name of the plotted values, which is the loss itself for a `neg_` metric.
        sign: -1 if lower plotted values are better, and otherwise 1.
        charts: By x axis: "step" for a `Tuner`, otherwise "iteration" and "fit".
    """

    metric: str
    sign: int
    is_blend: bool
    charts: Mapping[str, CurveChart]


def describe_curves(study: Study, sign: int) -> CurveSection | None:
    """Return the charts of the curves in `study`, or None if it has none.

    `sign` is -1 if lower stored scores are better.
    """
    trials = [trial for trial in StudyStore(study).trials() if trial.kind.is_counted]
    metric = study.get_metadata("metric") or "score"
    is_blend = study.get_metadata("maker") == "Auto" or bool(study.get_metadata("models"))
    factor = -1 if metric.startswith(_NEGATED_LOSS_PREFIX) else 1
    metric = metric.removeprefix(_NEGATED_LOSS_PREFIX)
    families = defaultdict(list)
    for trial in trials:
        families[str(trial.params[MODEL]) if is_blend else ""].append(trial)
    best_numbers = {name: _find_best_number(members, sign) for name, members in families.items()}
    charts = {}
    for axis, read_curve in _create_curve_readers(study, trials).items():
        curves = {
            name: [curve._replace(y=factor * curve.y) for curve in map(read_curve, members)]
            for name, members in sorted(families.items())
        }
        if chart := _create_chart(curves, best_numbers, axis, metric, factor * sign):
            charts[axis] = chart
    return CurveSection(metric, factor * sign, is_blend, charts) if charts else None


def _find_best_number(trials: Sequence[Trial], sign: int) -> int | None:
    """Return the number of the first complete trial with the highest `sign * reward`, or None."""
    complete = [trial for trial in trials if trial.is_complete]
    return max(complete, key=lambda trial: sign * trial.reward).number if complete else None


def _create_curve_readers(
    study: Study, trials: Sequence[Trial]
) -> dict[str, Callable[[Trial], Curve]]:
    """Return a function that reads the curve of one of `trials`, for each x axis of `study`."""
    if study.fetch_rows("SELECT 1 FROM sqlite_master WHERE name = 'reports'"):
        return {"step": lambda trial: _read_step_curve(study, trial)}
    sample_count = max([0, *(len(trial.path) - len(trial.splits) for trial in trials)])
    return {
        "iteration": _read_iteration_curve,
        "fit": lambda trial: _read_fit_curve(trial, sample_count),
    }


def _read_step_curve(study: Study, trial: Trial) -> Curve:
    """Return the values that `Tuner.report` stored in `study` for `trial`."""
    query = "SELECT step, value FROM reports WHERE trial = ? ORDER BY step"
    rows = study.fetch_rows(query, [trial.number])
    x, y = np.array(list(map(tuple, rows)), float).reshape(-1, 2).T
    return Curve(trial.number, trial.state, x, y, trial.state is TrialState.PRUNED)


def _read_iteration_curve(trial: Trial) -> Curve:
    """Return the scores of `trial` within its fit on the first split."""
    x, y = np.array(trial.curve, float).reshape(-1, 2).T
    is_pruned_at_end = trial.state is TrialState.PRUNED and not trial.splits
    return Curve(trial.number, trial.state, x, y, is_pruned_at_end)


def _read_fit_curve(trial: Trial, sample_count: int) -> Curve:
    """Return the score of `trial` after each fit.

    Splits are at x = 1, 2, ... and the study's `sample_count` samples of rows end at x = 0, so
    that trials with and without samples align.
    """
    scores = np.array([split.value for split in trial.splits], float)
    split_x = np.arange(1, len(scores) + 1)
    # Older studies store no `path` for a pruned trial.
    y = np.array(trial.path, float) if trial.path else scores.cumsum() / split_x
    x = np.concatenate([np.arange(1, len(y) - len(scores) + 1) - sample_count, split_x])
    is_pruned_at_end = trial.state is TrialState.PRUNED and bool(trial.splits or not trial.curve)
    return Curve(trial.number, trial.state, x, y, is_pruned_at_end)


def _create_chart(
    curves_by_family: Mapping[str, Sequence[Curve]],
    best_numbers: Mapping[str, int | None],
    axis: str,
    metric: str,
    sign: int,
) -> CurveChart | None:
    """Plot a panel for each family, or return None if the curves have fewer than two x."""
    families = {
        name: [curve for curve in curves if len(curve.x)]
        for name, curves in curves_by_family.items()
        if any(np.isfinite(curve.y).any() for curve in curves)
    }
    all_x = [curve.x for curves in families.values() for curve in curves]
    if not all_x or np.ptp(np.concatenate(all_x)) == 0:
        return None
    panels, is_downsampled = [], False
    limits = _allocate_curve_limits({name: len(curves) for name, curves in families.items()})
    for name, curves in families.items():
        selected = _select_curves(curves, best_numbers[name], limits[name])
        x = np.concatenate([curve.x for curve in selected])
        is_log = axis != "fit" and needs_log_scale(x.clip(1))
        is_downsampled |= any(len(curve.x) > _MAX_POINTS for curve in selected)
        selected = [_downsample_curve(curve, is_log, sign) for curve in selected]
        panels.append(Panel(name, selected, best_numbers[name], is_log))
    return CurveChart(
        plot_curves(panels, axis, metric, sign),
        len(all_x),
        sum(len(panel.curves) for panel in panels),
        _MAX_POINTS if is_downsampled else None,
    )


def _allocate_curve_limits(curve_counts: Mapping[str, int]) -> dict[str, int]:
    """Divide `_MAX_CURVES` equally among families, redistributing what a small one cannot use."""
    limits: dict[str, int] = {}
    for name in sorted(curve_counts, key=curve_counts.__getitem__):
        quota = (_MAX_CURVES - sum(limits.values())) // (len(curve_counts) - len(limits))
        limits[name] = min(curve_counts[name], max(quota, 1))
    return limits


def _select_curves(curves: Sequence[Curve], best_number: int | None, limit: int) -> list[Curve]:
    """Return `limit` of `curves`: that of trial `best_number`, and others evenly by number."""
    best = [curve for curve in curves if curve.number == best_number]
    others = [curve for curve in curves if curve.number != best_number]
    indices = np.linspace(0, len(others) - 1, limit - len(best)).round().astype(int)
    return [others[index] for index in indices] + best


def _downsample_curve(curve: Curve, is_log: bool, sign: int) -> Curve:
    """Return at most `_MAX_POINTS` of `curve`, evenly on its axis, with its ends and its best."""
    if len(curve.x) <= _MAX_POINTS:
        return curve
    positions = np.log1p(curve.x) if is_log else curve.x
    grid = np.linspace(positions[0], positions[-1], _MAX_POINTS - 1)[:-1]
    best_index = np.where(np.isfinite(curve.y), sign * curve.y, -np.inf).argmax()
    indices = np.union1d(positions.searchsorted(grid), [best_index, len(positions) - 1])
    return curve._replace(x=curve.x[indices], y=curve.y[indices])
