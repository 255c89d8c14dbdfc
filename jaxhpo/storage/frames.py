"""A study's trials and fits as DataFrames, and DataFrames as CSV."""

import json
import re
import warnings
from pathlib import Path
from typing import IO, Any

import pandas as pd

from jaxhpo.storage.database import Study

_FORMULA = re.compile(r"\s*[=@]|\s*[-+].|[\t\r]", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")


def load_trials(folder: str | Path) -> pd.DataFrame:
    """Load the trials of a study, which may be running or read-only.

    Args:
        folder: The study directory.

    Returns:
        One row for each numbered trial, with the columns `number`, `state`, `score`, `fit_seconds`,
            `ended`, `parent`, `error` and a `param_NAME` for each hyperparameter.

    Raises:
        JaxhpoError: If `folder` holds no readable study.
    """
    with Study.open(Path(folder)) as study:
        return read_trials(study)


def read_trials(study: Study) -> pd.DataFrame:
    """Return the trials of `study` in the layout of `load_trials`."""
    columns = ["number", "state", "score", "ended", "parent", "error"]
    rows = study.fetch_rows("SELECT * FROM trials WHERE number IS NOT NULL ORDER BY number")
    trials = pd.DataFrame([[row[name] for name in columns] for row in rows], columns=columns)
    trials = trials.astype({"score": float, "ended": float, "parent": "Int64", "error": "str"})
    query = "SELECT trial, kind, sum(seconds) FROM fits GROUP BY trial, kind"
    seconds = {(number, kind): total for number, kind, total in study.fetch_rows(query)}
    totals = [seconds.get((row["number"], row["kind"])) for row in rows]
    trials.insert(3, "fit_seconds", pd.Series(totals, dtype=float))
    params = pd.DataFrame([json.loads(row["params"]) for row in rows], dtype=object)
    # The object dtype distinguishes the value None from the NaN of an inactive hyperparameter.
    non_null_names = [name for name in params if not any(value is None for value in params[name])]
    params[non_null_names] = params[non_null_names].infer_objects()
    prefix = study.get_metadata("prefix") or ""
    params = params.rename(columns=lambda name: f"param_{name.removeprefix(prefix)}")
    return pd.concat([trials, params], axis=1)


def read_fits(study: Study) -> pd.DataFrame:
    """Return the kind, trial, worker, start time and duration of each fit in `study`."""
    columns = ["kind", "trial", "worker", "started", "seconds"]
    rows = study.fetch_rows("SELECT kind, trial, worker, started, seconds FROM fits")
    return pd.DataFrame(list(map(tuple, rows)), columns=columns)


def write_csv(frame: pd.DataFrame, file: IO[str]) -> None:
    """Write `frame` to `file`, escaping spreadsheet formulas with a quote and a warning."""
    escaped: dict[str, str] = {}
    for values in (
        frame.columns,
        *(column.unique() for _, column in frame.items() if column.dtype.kind == "O"),
    ):
        escaped |= {value: f"'{value}" for value in values if _is_formula(value)}
    if escaped:
        frame = frame.rename(columns=escaped).replace(escaped)
        first_value = next(iter(escaped))
        message = f"Put ' before text such as {first_value[:40]!r}, which a spreadsheet would run."
        warnings.warn(message, stacklevel=2)
    frame.to_csv(file, index=False, lineterminator="\n")


def _is_formula(value: Any) -> bool:
    return isinstance(value, str) and bool(_FORMULA.match(value)) and not _NUMBER.fullmatch(value)
