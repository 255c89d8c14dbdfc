"""A run's result as the JSON object that `--json` prints."""

import logging
import math
from typing import Any

import numpy as np

from jaxhpo.ensemble.final_model import FinalModel
from jaxhpo.storage.table_model import TableModel
from jaxhpo.tables.held_out import score_outputs
from jaxhpo.tables.task import TableTask
from jaxhpo_envs.evaluation.records import TrialKind, TrialState
from jaxhpo_envs.scoring.thresholds import Outputs

# The level of the intervals whose coverage of the test rows is reported.
COVERAGE_LEVEL = 0.9

_logger = logging.getLogger(__name__)


def describe_result(task: TableTask, final: FinalModel) -> dict[str, Any]:
    """Return the keys that describe `task`, the search and the members of `final`."""
    settings, dataset, result = task.settings, task.dataset, final.result
    states = [trial.state for trial in result.trials]
    best_model, best_params = task.describe_params(result.best.params)
    return {
        "model": settings["model"],
        "task": dataset.task,
        "target": dataset.schema.target,
        "positive": None
        if task.positive_index is None
        else dataset.label_texts[task.positive_index],
        "agent": settings["agent"],
        "warm_start": task.warm_start,
        "n_rows": len(dataset.y),
        "n_features": dataset.n_features,
        "n_unlabelled_rows": dataset.unlabelled_count,
        "n_repeated_rows": dataset.duplicates.n_repeated,
        "columns": {**dataset.schema.kinds, **dataset.ignored},
        "giveaways": dataset.target_leakage_columns,
        "best_model": best_model,
        "best_params": best_params,
        "best_by_model": task.describe_best_by_model(result.trials),
        **final.spec.describe_members(settings["model"], task.prefix, settings["ensemble"]),
        "default_valid_score": result.defaults and result.defaults.reward,
        "defaults_won": result.best.kind is TrialKind.DEFAULTS,
        "fitted_on": final.fitted_on,
        "n_trials": len(states),
        "n_pruned": states.count(TrialState.PRUNED),
        "n_failed": states.count(TrialState.FAILED) + states.count(TrialState.TIMED_OUT),
        "n_timed_out": states.count(TrialState.TIMED_OUT),
        "n_fits": result.n_fits,
        "worker_use": round(result.worker_use, 3),
        "fit_device": result.fit_device,
        "stop_reason": result.stop_reason,
    }


def describe_test(task: TableTask, model: TableModel, outputs: Outputs) -> dict[str, Any]:
    """Return the score and interval coverage of the `outputs` of `model` for the test rows."""
    targets, coverage = get_test_targets(task), None
    weights = targets.get("weights")
    if model.residuals and (weights is None or weights.any()):
        low, high = model.residuals.compute_interval(outputs["values"], COVERAGE_LEVEL)
        is_inside = (low <= targets["y"]) & (targets["y"] <= high)
        coverage = float(np.average(is_inside, weights=weights))
    score = score_on_test(task, outputs, "tuned")
    return {"test_score": score, "interval_coverage": coverage}


def get_test_targets(task: TableTask) -> dict[str, np.ndarray]:
    """Return the `targets` argument of `score_outputs` for the test rows."""
    dataset, test_rows = task.dataset, task.test_rows
    targets = {"y": dataset.y[test_rows], "groups": dataset.groups[test_rows]}
    if dataset.classes is not None:
        targets["classes"] = np.arange(len(dataset.classes))
    if task.positive_index is not None:
        targets["positive"] = np.array(task.positive_index)
    if dataset.weights is not None:
        targets["weights"] = dataset.weights[test_rows]
    return targets


def score_on_test(task: TableTask, outputs: Outputs, name: str) -> float | None:
    """Return the test score of the model `name`, or None if it is undefined for `outputs`."""
    try:
        score = score_outputs(task.metric, get_test_targets(task), outputs) if outputs else math.nan
    except ValueError as error:
        _logger.info("The %s model has no test score: %s", name, error)
        return None
    return score if math.isfinite(score) else None
