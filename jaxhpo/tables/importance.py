"""Permutation importance of the input columns, on the test rows."""

import math
import time
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo.storage.table_model import TableModel
from jaxhpo.tables.held_out import Arrays, score_or_none

_MIN_ROWS, _MAX_ROWS, _MAX_REPEATS = 200, 5000, 5
# The fraction of the time budget for one round over all columns. An incomplete round is discarded.
_ROUND_TIME_FRACTION = 0.45
# Several shuffled copies are predicted at once, as a call costs as much as many rows.
_BATCH_CELLS, _MIN_BATCHES = 2_000_000, 4


def compute_permutation_importance(
    model: TableModel,
    X: pd.DataFrame,
    targets: Arrays,
    metric: str,
    row_seconds: float,
    seconds: float,
    max_seconds: float,
) -> dict[str, Any] | None:
    """Return the score decrease by column as `falls`, with the `n_rows` and `n_repeats` used.

    Returns None if the minimum sample would exceed `max_seconds`, or `metric` is undefined on it.

    Args:
        row_seconds: The estimated time to predict one row.
        seconds: The time budget that determines the row and repeat counts.
    """
    start_time, rng, names = time.monotonic(), np.random.default_rng(0), list(X)
    round_seconds_per_row = max(row_seconds, 1e-9) * (len(names) + 1)
    row_budget = _ROUND_TIME_FRACTION * seconds / round_seconds_per_row
    n_rows = min(int(np.clip(row_budget, _MIN_ROWS, _MAX_ROWS)), len(X))
    if n_rows * round_seconds_per_row > max_seconds:
        return None
    rows = rng.permutation(len(X))[:n_rows]
    X = X.iloc[rows]
    targets = {
        **targets,
        **{name: targets[name][rows] for name in targets.keys() & {"y", "weights"}},
    }
    if (baseline_score := score_or_none(metric, targets, model.predict_outputs(X))) is None:
        return None

    column_seconds = n_rows * max(row_seconds, 1e-9)
    batch_size = int(
        max(min(_BATCH_CELLS / X.size, max_seconds / _MIN_BATCHES / column_seconds), 1)
    )
    rounds: list[list[float]] = []
    while len(rounds) < _MAX_REPEATS:
        deadline, scores = start_time + (seconds if rounds else max_seconds), []
        for start in range(0, len(names), batch_size):
            if (batch_start_time := time.monotonic()) + column_seconds * (
                len(names) - start
            ) > deadline:
                break
            batch = names[start : start + batch_size]
            scores += _score_permutations(model, X, targets, metric, batch, rng)
            column_seconds = (time.monotonic() - batch_start_time) / len(batch)
        if len(scores) < len(names):
            break
        rounds.append(scores)
    if not rounds:
        return None
    score_decreases = np.nan_to_num(baseline_score - np.mean(rounds, axis=0)).tolist()
    return {
        "falls": dict(zip(names, score_decreases, strict=True)),
        "n_rows": n_rows,
        "n_repeats": len(rounds),
    }


def _score_permutations(
    model: TableModel, X: pd.DataFrame, targets: Arrays, metric: str, names: list[str], rng: Any
) -> list[float]:
    """Return the score with each of the columns `names` permuted in turn."""
    row_indices = np.tile(np.arange(len(X)), len(names))
    copies = X.iloc[row_indices].reset_index(drop=True)
    parts = [slice(index * len(X), (index + 1) * len(X)) for index in range(len(names))]
    for name, part in zip(names, parts, strict=True):
        shuffled = row_indices.copy()
        rng.shuffle(shuffled[part])
        copies[name] = X[name].array.take(shuffled)
    outputs = model.predict_outputs(copies)
    part_outputs = (
        {name: arrays if name == "classes" else arrays[part] for name, arrays in outputs.items()}
        for part in parts
    )
    scores = (score_or_none(metric, targets, arrays) for arrays in part_outputs)
    return [math.nan if score is None else score for score in scores]
