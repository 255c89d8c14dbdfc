"""Trials in the layout of scikit-learn's `cv_results_`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

from jaxhpo_envs.evaluation.records import Measurement, Trial


def build_cv_results(
    trials: Sequence[Trial], n_splits: int, metrics: Sequence[str], error_score: float
) -> dict[str, Any]:
    """Return a row for each of `trials`, with NaN for the splits that a pruned trial skipped.

    A failed trial has `error_score` instead. A pruned trial's mean is over the splits that ran.
    """
    results: dict[str, Any] = {}
    measurements = [trial.splits or ([trial.sample] if trial.sample else []) for trial in trials]

    def add_summary(name: str, rows: list[list[float]], fill_value: float) -> np.ndarray:
        results[f"mean_{name}"] = np.array([np.mean(row) if row else fill_value for row in rows])
        results[f"std_{name}"] = np.array([np.std(row or [fill_value]) for row in rows])
        return results[f"mean_{name}"]

    for kind in ("fit", "score"):
        seconds = [
            [getattr(measurement, f"{kind}_seconds") for measurement in row] for row in measurements
        ]
        add_summary(f"{kind}_time", seconds, 0.0)
    for name in dict.fromkeys(name for trial in trials for name in trial.params):
        results[f"param_{name}"] = _build_param_column(trials, name)
    results["params"] = [trial.params for trial in trials]

    is_complete = np.array([trial.is_complete for trial in trials])
    has_failed = np.array([trial.has_failed for trial in trials])
    has_train = any(split.train for trial in trials for split in trial.splits)
    for metric in metrics:
        for subset in ("test", "train") if has_train else ("test",):
            for split in range(n_splits):
                results[f"split{split}_{subset}_{metric}"] = np.array(
                    [
                        _get_score(trial.splits[split], subset, metric)
                        if split < len(trial.splits)
                        else (error_score if trial.has_failed else np.nan)
                        for trial in trials
                    ]
                )
            rows = [
                [_get_score(measurement, subset, metric) for measurement in row]
                for row in measurements
            ]
            means = add_summary(f"{subset}_{metric}", rows, error_score)
            if subset == "test":
                results[f"rank_test_{metric}"] = _rank_trials(means, is_complete, has_failed)
    results["state"] = np.array([str(trial.state) for trial in trials])
    results["error"] = [trial.error for trial in trials]
    return results


def _get_score(measurement: Measurement, subset: str, metric: str) -> float:
    return (measurement.valid if subset == "test" else measurement.train).get(metric, np.nan)


def _rank_trials(means: np.ndarray, is_complete: np.ndarray, has_failed: np.ndarray) -> np.ndarray:
    """Rank by `means`: complete trials first, then pruned ones, then failed ones."""
    score_ranks = rankdata(np.where(np.isnan(means) | has_failed, np.inf, -means), "min")
    tier = (~is_complete).astype(int) + has_failed
    return rankdata(tier * (len(means) + 1) + score_ranks, "min").astype(np.int32)


def _build_param_column(trials: Sequence[Trial], name: str) -> np.ma.MaskedArray:
    values = {row: trial.params[name] for row, trial in enumerate(trials) if name in trial.params}
    is_numeric = all(isinstance(value, int | float | np.number) for value in values.values())
    dtype = np.array(list(values.values())).dtype if is_numeric else object
    column = np.ma.masked_all(len(trials), dtype)
    for row, value in values.items():
        column[row] = value
    return column
