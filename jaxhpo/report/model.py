"""The report's section on the saved model, computed from its predictions for the test rows."""

from typing import Any

import numpy as np

from jaxhpo.ensemble.intervals import Residuals
from jaxhpo.report import model_charts
from jaxhpo.storage.database import Study
from jaxhpo.storage.model_file import load_model, read_saved_labels
from jaxhpo.tables.held_out import Arrays, compute_standard_metrics
from jaxhpo.tables.importance import compute_permutation_importance
from jaxhpo.tables.study_table import read_dataset
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.refitting import compute_timed_outputs
from jaxhpo_envs.scoring.thresholds import DEFAULT_THRESHOLD, to_probabilities

_MAX_CLASSES, _MAX_MISCLASSIFICATIONS, _MAX_COLUMNS = 40, 8, 20
_THRESHOLDS, _LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9), (0.5, 0.8, 0.9, 0.95)
_IMPORTANCE_SECONDS, _MAX_IMPORTANCE_SECONDS, _TIMED_ROWS = 3.0, 30.0, 1000


def describe_model(study: Study, result: dict[str, Any]) -> dict[str, Any] | None:
    """Return the variables of `model.html`, or None if `study` has no test predictions."""
    test_targets, outputs = study.read_arrays("truth"), study.read_arrays("tuned")
    weights = (
        test_targets.get("weights", np.ones(len(test_targets["y"]))) if outputs else np.zeros(0)
    )
    if not weights.any():
        return None
    weights = weights / weights.mean()
    task_content = (
        _describe_regression(study, test_targets["y"], outputs["values"], weights)
        if "values" in outputs
        else _describe_classification(study, result, test_targets, outputs, weights)
    )
    return task_content | {
        "n_rows": len(weights),
        "is_weighted": "weights" in test_targets,
        "metrics": compute_standard_metrics(test_targets, outputs),
        "importance": _describe_importance(study, result["metric"], test_targets),
    }


def _describe_regression(
    study: Study, y: np.ndarray, predicted: np.ndarray, weights: Any
) -> dict[str, Any]:
    residual_fields = study.get_metadata("residuals")
    bounds = {
        level: Residuals(**residual_fields).compute_interval(predicted, level)
        for level in _LEVELS
        if residual_fields
    }
    median = np.quantile(y, 0.5, weights=weights, method="inverted_cdf")
    return {
        "constant_error": np.average(np.abs(y - median), weights=weights),
        "against_actual": model_charts.plot_predicted_against_actual(predicted, y),
        "residuals": model_charts.plot_residuals(predicted, y, bounds.get(0.9)),
        "intervals": [
            (level, np.average((low <= y) & (y <= high), weights=weights), np.median(high - low))
            for level, (low, high) in bounds.items()
        ],
    }


def _describe_classification(
    study: Study, result: dict[str, Any], test_targets: Arrays, outputs: Arrays, weights: np.ndarray
) -> dict[str, Any]:
    y, classes, probabilities = test_targets["y"], outputs["classes"], outputs.get("chances")
    predicted = outputs["labels"] if "labels" in outputs else classes[outputs["chances"].argmax(1)]
    labels = study.get_metadata("labels") or read_saved_labels(study.directory)
    labels = labels or [f"class {index}" for index in range(max(y.max(), classes.max()) + 1)]
    matrix = np.bincount(y * len(labels) + predicted, weights, len(labels) ** 2)
    matrix = matrix.reshape(len(labels), -1)
    content: dict[str, Any] = _describe_confusion(matrix, labels) | {
        "threshold_rows": None,
        "calibration": None,
    }
    if len(labels) == len(classes) == 2:
        positive = int(test_targets.get("positive", 1))
        positive_probabilities = to_probabilities(
            outputs["margins" if probabilities is None else "chances"]
        )[:, positive]
        threshold = result.get("threshold") or DEFAULT_THRESHOLD
        content |= {"positive": content["classes"][positive], "threshold": threshold}
        if matrix[positive].any():
            content["threshold_rows"] = _compute_threshold_rows(
                positive_probabilities, y == positive, weights, threshold
            )
            content["by_threshold"] = model_charts.plot_precision_recall(
                positive_probabilities, y == positive, weights, threshold
            )
        if probabilities is not None:
            content["calibration"] = model_charts.plot_calibration(
                positive_probabilities, y == positive, weights
            )
    elif probabilities is not None:
        is_correct = classes[probabilities.argmax(axis=1)] == y
        content["calibration"] = model_charts.plot_calibration(
            probabilities.max(axis=1), is_correct, weights
        )
    return content


def _describe_confusion(matrix: np.ndarray, labels: list[str]) -> dict[str, Any]:
    """Describe the confusion `matrix`. Above `_MAX_CLASSES` labels, list only the most frequent."""
    actual_counts, predicted_counts = matrix.sum(axis=1), matrix.sum(axis=0)
    class_indices = np.sort(np.argsort(-actual_counts, kind="stable")[:_MAX_CLASSES])
    error_counts = matrix * ~np.eye(len(labels), dtype=bool)
    error_indices = np.argsort(-error_counts.ravel(), kind="stable")[:_MAX_MISCLASSIFICATIONS]
    return {
        "n_classes": len(labels),
        "majority_fraction": actual_counts.max() / actual_counts.sum(),
        "has_matrix": len(class_indices) == len(labels),
        "classes": [
            {
                "label": labels[index],
                "rows": actual_counts[index],
                "counts": matrix[index, class_indices].tolist(),
                "precision": _compute_fraction(matrix[index, index], predicted_counts[index]),
                "recall": _compute_fraction(matrix[index, index], actual_counts[index]),
            }
            for index in class_indices
        ],
        "misclassifications": [
            (labels[row], labels[column], error_counts[row, column])
            for row, column in zip(*np.divmod(error_indices, len(labels)), strict=True)
            if error_counts[row, column]
        ],
    }


def _compute_threshold_rows(
    probabilities: np.ndarray, is_positive: np.ndarray, weights: Any, model_threshold: float
) -> list[tuple]:
    """Return (threshold, flagged fraction, precision, recall), also for `model_threshold`."""
    rows = []
    for threshold in sorted({*_THRESHOLDS, model_threshold}):
        flagged = weights * (probabilities >= threshold)
        true_positives = flagged @ is_positive
        precision_recall = (
            _compute_fraction(true_positives, flagged.sum()),
            _compute_fraction(true_positives, weights @ is_positive),
        )
        rows.append((threshold, flagged.mean(), *precision_recall))
    return rows


def _compute_fraction(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _describe_importance(study: Study, metric: str, test_targets: Arrays) -> dict[str, Any]:
    """Return the columns with the largest decrease in `metric`, or an `error` message."""
    try:
        importance = study.get_metadata("importance") or _measure_importance(
            study, metric, test_targets
        )
    except JaxhpoError as error:
        return {"error": str(error)}
    score_decreases = sorted(importance["falls"].items(), key=lambda pair: -pair[1])
    return importance | {
        "falls": score_decreases[:_MAX_COLUMNS],
        "omitted_count": max(len(score_decreases) - _MAX_COLUMNS, 0),
    }


def _measure_importance(study: Study, metric: str, test_targets: Arrays) -> dict[str, Any]:
    if study.get_metadata("settings")["refit_all"]:
        raise JaxhpoError("The saved model was refitted on the test rows, so they cannot judge it.")
    model, X = load_model(study.directory), read_dataset(study).X
    X = X.iloc[study.read_arrays("test_split")["1"]]
    probe = X.iloc[np.arange(_TIMED_ROWS) % len(X)]
    row_seconds = compute_timed_outputs(model.estimator, probe).predict_seconds / _TIMED_ROWS
    limits = _IMPORTANCE_SECONDS, _MAX_IMPORTANCE_SECONDS
    if importance := compute_permutation_importance(
        model, X, test_targets, metric, row_seconds, *limits
    ):
        return importance
    raise JaxhpoError(
        f"It would take over {_MAX_IMPORTANCE_SECONDS:g} s, or the metric is undefined on a sample"
        " of the rows."
    )
