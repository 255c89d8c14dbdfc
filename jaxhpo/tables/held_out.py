"""Scoring of stored predictions for the test rows, and their bootstrap."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxhpo_envs.scoring.scorers import Scoring, make_cached_predictor

Arrays = Mapping[str, np.ndarray]

_MAX_RESAMPLES, _MIN_RESAMPLES, _MAX_RESAMPLED_ROWS = 500, 100, 4_000_000
_REGRESSION_METRICS = {"rmse": "neg_root_mean_squared_error", "mae": "neg_mean_absolute_error"}
_CLASSIFICATION_METRICS = "accuracy", "balanced_accuracy"
_BINARY_METRICS = "precision", "recall", "f1", "roc_auc", "average_precision"


def score_outputs(metric: str, targets: Arrays, outputs: Arrays, rows: Any = slice(None)) -> float:
    """Return `metric` for `outputs` on `rows`.

    `targets` has `y`, and optionally `weights`, `classes` and `positive`.
    """
    model = make_cached_predictor(
        {name: array if name == "classes" else array[rows] for name, array in outputs.items()}
    )
    y, weights = targets["y"][rows], targets["weights"][rows] if "weights" in targets else None
    classes = targets.get("classes")
    if classes is not None and len(classes) == len(outputs["classes"]) == len(np.unique(y)):
        classes = None
    scoring = Scoring.parse(
        metric, positive=int(targets["positive"]) if "positive" in targets else None
    )
    return scoring.get_objective_score(scoring(model, y, y, weights, classes))


def score_or_none(
    metric: str, targets: Arrays, outputs: Arrays, rows: Any = slice(None)
) -> float | None:
    """Return `score_outputs`, or None if `metric` is undefined on `rows`."""
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        if math.isfinite(score := score_outputs(metric, targets, outputs, rows)):
            return score
    return None


def compute_standard_metrics(targets: Arrays, outputs: Arrays) -> dict[str, float]:
    """Return the task's standard metrics that are defined for `outputs`. Losses are not negated."""
    if "values" in outputs:
        metrics = _REGRESSION_METRICS | {"r2": "r2"}
    else:
        is_binary = len(targets.get("classes", outputs["classes"])) == 2
        names = _CLASSIFICATION_METRICS + (_BINARY_METRICS if is_binary else ("f1_macro",))
        metrics = {name: name for name in names}
        metrics |= {"log_loss": "neg_log_loss"} if "chances" in outputs else {}
    scores = {name: score_or_none(metric, targets, outputs) for name, metric in metrics.items()}
    return {
        name: -score if metrics[name].startswith("neg_") else score
        for name, score in scores.items()
        if score is not None
    }


def bootstrap_scores(
    metric: str, targets: Arrays, models: list[Arrays], max_resamples: int = _MAX_RESAMPLES
) -> np.ndarray:
    """Return `[resamples, models]` scores of a paired bootstrap over groups; NaN if undefined."""
    rng, groups = np.random.default_rng(0), np.unique(targets["groups"], return_inverse=True)[1]
    resample_count = np.clip(_MAX_RESAMPLED_ROWS // len(groups), _MIN_RESAMPLES, max_resamples)
    scores, n_groups = np.empty((resample_count, len(models))), groups.max() + 1
    for sample in scores:
        draws = np.bincount(rng.integers(n_groups, size=n_groups), minlength=n_groups)
        rows = np.repeat(np.arange(len(groups)), draws[groups])
        sample[:] = [score_or_none(metric, targets, outputs, rows) for outputs in models]
    return scores
