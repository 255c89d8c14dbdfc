"""Scoring of a study's model on a labelled file, for comparison with its test score."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo.io.dataset import extract_weights
from jaxhpo.storage.database import Study
from jaxhpo.storage.model_file import load_model
from jaxhpo.storage.table_model import TableModel
from jaxhpo.tables.drift import Profile, compute_profile, find_drifted_columns
from jaxhpo.tables.held_out import bootstrap_scores, compute_standard_metrics, score_or_none
from jaxhpo.tables.predicting import read_new_table
from jaxhpo_envs.errors import JaxhpoError, format_count
from jaxhpo_envs.preprocessing.literals import is_missing
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions
from jaxhpo_envs.preprocessing.spellings import match_spellings

# With more rows the bootstrap is slow, and its interval too narrow to matter.
_MAX_BOOTSTRAP_ROWS, _RESAMPLES = 100_000, 200
_MAX_DRIFTED_COLUMNS = 5

_logger = logging.getLogger(__name__)


def score_file(study_directory: Path, data_path: Path, options: ReadOptions) -> dict[str, Any]:
    """Score the study's model on the file `data_path`, and return the report of `score --json`."""
    model = load_model(study_directory)
    with Study.open(study_directory) as study:
        metric, settings, result = map(study.get_metadata, ("metric", "settings", "result"))
        test_targets, test_outputs, profile = (
            study.read_arrays("truth"),
            study.read_arrays("tuned"),
            _load_profile(study),
        )
    table = read_new_table(model, data_path, options)
    X, targets = _read_labelled_rows(model, table, options, settings["weight"])
    targets |= {name: test_targets[name] for name in test_targets.keys() & {"positive"}}
    outputs = model.predict_outputs(X)
    file_score, interval = score_or_none(metric, targets, outputs), None
    if file_score is None:
        _logger.info("%s is undefined on these rows. Do they lack a class?", metric)
    elif 1 < len(X) <= _MAX_BOOTSTRAP_ROWS:
        samples = bootstrap_scores(metric, targets, [outputs], _RESAMPLES)
        interval = np.percentile(samples[np.isfinite(samples)], [2.5, 97.5]).tolist()
    return {
        "metric": metric,
        "score": file_score,
        "interval": interval,
        "test_score": result and result["test_score"],
        "n_rows": len(X),
        "metrics": compute_standard_metrics(targets, outputs),
        "test_metrics": compute_standard_metrics(test_targets, test_outputs)
        if test_outputs
        else {},
        "drift": None if profile is None else find_drifted_columns(profile, X),
    }


def summarize_score(report: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of text that summarize `report`."""

    def format_row(label: str, *scores: float | None) -> str:
        cells = ("-" if score is None else f"{score:.5g}" for score in scores)
        return f"{label:<{width}}" + "".join(f"{cell:>12}" for cell in cells)

    metric, drift = report["metric"], report["drift"]
    width = max(len(metric), 20)
    yield f"{format_count(report['n_rows'], 'row'):<{width}}{'this file':>12}{'test rows':>12}"
    yield format_row(metric, report["score"], report["test_score"])
    for name, value in report["metrics"].items():
        if name != metric:
            yield format_row(f"  {name}", value, report["test_metrics"].get(name))
    if report["interval"]:
        low, high = report["interval"]
        yield f"\nA 95% interval for this file's {metric} is {low:.4g} to {high:.4g}."
    if drift is None:
        yield "\nDrift is unknown: this study did not record its columns, and its table is gone."
    elif not drift:
        yield "\nNo column has drifted by more than chance explains."
    else:
        yield "\nColumns that have drifted most, with the fraction of their rows that moved"
        name_width = max(len(entry["column"]) for entry in drift[:_MAX_DRIFTED_COLUMNS])
        for entry in drift[:_MAX_DRIFTED_COLUMNS]:
            yield f"  {entry['column']:<{name_width}}{entry['distance']:>6.0%}  {entry['change']}"
        if len(drift) > _MAX_DRIFTED_COLUMNS:
            yield f"  and {len(drift) - _MAX_DRIFTED_COLUMNS:,} more, which --json lists"


def _load_profile(study: Study) -> Profile | None:
    """Return the profile of `study`. If none is stored, compute it from the table."""
    if profile := study.get_metadata("profile"):
        return profile
    from jaxhpo.tables.study_table import read_dataset

    with contextlib.suppress(JaxhpoError):
        return compute_profile(read_dataset(study).X, study.read_arrays("test_split")["0"])
    return None


def _read_labelled_rows(
    model: TableModel,
    table: RawTable,
    options: ReadOptions,
    weight: str | None,
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Return the features and the target arrays of the rows of `table` that have a target."""
    schema, target = model.schema, model.schema.target
    if table.find_columns([target]) == [None]:
        raise JaxhpoError(f"{table.source} lacks the target {target!r}, so it cannot be scored.")
    kinds = {target: "number" if model.classes is None else "category"}
    if weight and table.find_columns([weight]) == [None]:
        _logger.info("The file lacks the weights %r, so its scores are unweighted.", weight)
    elif weight:
        kinds[weight] = "number"
    frame = model.read(table, options, kinds).frame
    if model.classes is None:
        y = frame[target].to_numpy(float)
        is_labelled, targets = ~np.isnan(y), {}
    else:
        y = _encode_labels(frame[target], model)
        is_labelled, targets = y >= 0, {"classes": np.arange(len(model.classes))}
    if not is_labelled.any():
        raise JaxhpoError(f"No row of {table.source} has a {target!r}.")
    if not is_labelled.all():
        _logger.info("Left out %s with no target.", format_count(int(np.sum(~is_labelled)), "row"))
        frame, y = frame[is_labelled], y[is_labelled]
    if weight in kinds:
        targets["weights"] = extract_weights(frame, weight)
    return frame[list(schema.kinds)], targets | {"y": y, "groups": np.arange(len(y))}


def _encode_labels(labels: pd.Series, model: TableModel) -> np.ndarray:
    """Return the index of each of `labels` in the classes of `model`, or -1 if it is missing."""
    texts = labels.array.categories
    # Labels are matched singly, as a missing-value literal would disable boolean matching.
    class_texts = list(map(_strip_decimal_zeros, model.label_texts))
    class_indices = [
        match_spellings([_strip_decimal_zeros(text)], class_texts)[0] for text in texts
    ]
    for text, class_index in zip(texts, class_indices, strict=True):
        if class_index < 0 and not is_missing(text):
            raise JaxhpoError(
                f"The target has the label {text[:40]!r}, which the training table lacked."
                f" Correct the label, or leave its rows out with --missing {text[:40]!r}."
            )
    return np.array([*class_indices, -1])[labels.array.codes]


def _strip_decimal_zeros(label: str) -> str:
    """Return `label` with "0.0" and "1.0" as "0" and "1". Missing values cause that format."""
    return re.sub(r"^([01])[.,]0+$", r"\1", label)
