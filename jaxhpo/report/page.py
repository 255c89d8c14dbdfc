"""Computes the report's template variables, and renders the page."""

import os
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from jaxhpo.report import charts
from jaxhpo.report.best_trials import describe_best_trials, explain_selection, get_selected_number
from jaxhpo.report.curves import describe_curves
from jaxhpo.report.effects import compute_param_importances, select_varied_params
from jaxhpo.report.model import describe_model
from jaxhpo.report.views import create_view
from jaxhpo.storage.database import REPORT_FILE, TRIALS_FILE, Study
from jaxhpo.storage.frames import read_fits, read_trials, write_csv
from jaxhpo.tables.held_out import bootstrap_scores
from jaxhpo.tables.summary import STOP_REASON_DESCRIPTIONS
from jaxhpo_envs.files import write_atomically
from jaxhpo_envs.spaces.space import remove_param_prefix

_MAX_FAILURES, _MAX_HYPERPARAMETERS = 50, 15


def write_report(directory: Path) -> Path:
    """Write the page and the trials' CSV for the study in `directory`, and return the page's path.

    If `directory` is read-only, they go to NAME-report in the working directory. The study may be
    running, or have been created from Python.
    """
    with Study.open(directory) as study:
        trials = read_trials(study)
        content = _build_context(study, trials)
    if not os.access(directory, os.W_OK):
        (directory := Path(f"{directory.resolve().name}-report")).mkdir(exist_ok=True)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters["format_score"] = lambda score: "none" if score is None else f"{score:.5g}"
    templates.filters["format_number"] = _format_number
    templates.filters["format_percent"] = _format_percent
    with write_atomically(directory / REPORT_FILE) as temporary_path:
        temporary_path.write_text(
            templates.get_template(content["template_name"]).render(content), encoding="utf-8"
        )
    with (
        write_atomically(directory / TRIALS_FILE) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        write_csv(trials, file)
    return directory / REPORT_FILE


def _format_number(value: float) -> str:
    """Format `value` with three significant digits, or as an integer from 1,000."""
    return f"{value:,.0f}" if 999 < abs(value) < 1e12 else f"{value:.3g}"


def _format_percent(fraction: float | None) -> str:
    """Format `fraction`, with a decimal near 0 or 1 so that 99.7% is not rounded to 100%."""
    if fraction is None:
        return "-"
    return f"{fraction:.1%}" if 0 < min(fraction, 1 - fraction) < 0.05 else f"{fraction:.0%}"


def _build_context(study: Study, trials: pd.DataFrame) -> dict[str, Any]:
    """Return the variables of `page.html` for `study` and its `trials`."""
    result, outcome, settings = (
        study.get_metadata(name) for name in ("result", "ending", "settings")
    )
    metric, sign = (
        study.get_metadata("metric"),
        -1 if study.get_metadata("direction") == "minimize" else 1,
    )
    scored = trials.dropna(subset="score")
    complete = scored[scored["state"] == "complete"].set_index("number")
    ranked = complete.sort_values("score", ascending=sign < 0, kind="stable")
    selected_number = get_selected_number(outcome, ranked)
    members = outcome["members"] if outcome else []
    members = members or (
        [] if selected_number is None else [study.get_trial_params(selected_number)]
    )
    prefix = study.get_metadata("prefix") or ""
    members = [remove_param_prefix(params, prefix) for params in members]
    view = create_view(study, outcome or {}, members, selected_number)
    selected_number = view.selected_number
    # Refinement sets values outside the search space, so its trials would distort the effects.
    searched = scored[scored["parent"].isna()]
    query = "SELECT trial FROM fits WHERE kind = 'search' AND json_extract(details, '$.auto_size')"
    values = select_varied_params(searched, {number for (number,) in study.fetch_rows(query)})
    param_importances = compute_param_importances(values, sign * searched["score"])
    failed = trials[trials["state"].isin(["failed", "timed_out"])]
    default_score = result and result["default_valid_score"]
    is_finished = outcome and (
        study.get_metadata("is_finished") or outcome["stop_reason"] == "interrupted"
    )
    return {
        "name": study.directory.resolve().name,
        "table": Path(settings["data"]).name if settings and settings.get("data") else None,
        "result": result,
        "model": result and describe_model(study, result),
        "refit_all": settings and settings.get("refit_all"),
        "metric": metric,
        "greater_is_better": sign > 0,
        "counts": trials["state"].value_counts().to_dict(),
        "reason": STOP_REASON_DESCRIPTIONS[outcome["stop_reason"]] if is_finished else None,
        "comparison": result and _compare_with_defaults(study, result),
        "selected_kind": outcome and outcome["winner_kind"],
        "selection_reason": explain_selection(study, ranked, selected_number),
        "best_trials": describe_best_trials(study, ranked, selected_number),
        "members": members,
        **view._asdict(),
        "progress": charts.plot_progress(scored, sign, selected_number, default_score),
        "curves": describe_curves(study, sign),
        "importance": list(param_importances.head(_MAX_HYPERPARAMETERS).items()),
        "effects": charts.plot_effects(
            values[param_importances.index] if len(param_importances) else values, searched, sign
        ),
        "timeline": charts.plot_timeline(read_fits(study), trials),
        "agent_updates": charts.plot_agent_updates(pd.DataFrame(study.get_metadata("updates"))),
        "n_failed": len(failed),
        "failures": [
            {
                "number": row.number,
                "state": row.state,
                "error": row.error,
                "params": remove_param_prefix(study.get_trial_params(row.number), prefix),
            }
            for row in failed.head(_MAX_FAILURES).fillna({"error": ""}).itertuples()
        ],
    }


def _compare_with_defaults(study: Study, result: dict[str, Any]) -> dict[str, Any] | None:
    """Return the test scores in `result` and their difference, each with a 95% interval."""
    scores = {"tuned": result["test_score"], "default": result["default_test_score"]}
    names = [
        name for name, score in scores.items() if score is not None and study.read_arrays(name)
    ]
    if "tuned" not in names:
        return None
    test_targets = study.read_arrays("truth")
    samples = bootstrap_scores(result["metric"], test_targets, list(map(study.read_arrays, names)))
    columns = dict(zip(names, samples.T, strict=True))
    if "default" in names:
        scores["gain"], columns["gain"] = (
            scores["tuned"] - scores["default"],
            samples[:, 0] - samples[:, 1],
        )
    rows = {
        name: (scores[name], *np.nanpercentile(column, [2.5, 97.5]))
        for name, column in columns.items()
    }
    return {
        "rows": rows,
        "n_rows": len(test_targets["y"]),
        "n_samples": len(samples),
        "chart": charts.plot_intervals(rows),
    }
