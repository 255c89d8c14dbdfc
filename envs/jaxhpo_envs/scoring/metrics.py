"""Metric names: scikit-learn's, and their short aliases."""

import functools
import re
from typing import Any, Literal

from sklearn import metrics

from jaxhpo_envs.errors import create_unknown_name_error

_ALIASES = {
    "acc": "accuracy",
    "auc": "roc_auc",
    "auroc": "roc_auc",
    "brier": "neg_brier_score",
    "logloss": "neg_log_loss",
    "mae": "neg_mean_absolute_error",
    "mape": "neg_mean_absolute_percentage_error",
    "mcc": "matthews_corrcoef",
    "mse": "neg_mean_squared_error",
    "msle": "neg_mean_squared_log_error",
    "pr_auc": "average_precision",
    "rmse": "neg_root_mean_squared_error",
    "rmsle": "neg_root_mean_squared_log_error",
}
_REGRESSION_PATTERN = re.compile("error|deviance|variance|^r2$")
_CLASSIFICATION_PATTERN = re.compile(
    "accuracy|precision|recall|f1|jaccard|roc_auc|brier|log_loss|matthews|likelihood_ratio"
)
_POSITIVE_LABEL_METRICS = {
    "f1": metrics.f1_score,
    "jaccard": metrics.jaccard_score,
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
}
# In the order in which `class_likelihood_ratios` returns them.
_LIKELIHOOD_RATIOS = "positive_likelihood_ratio", "neg_negative_likelihood_ratio"


def resolve_metric_name(text: str) -> str:
    """Return scikit-learn's scorer name for `text`. A loss is negated, so greater is better."""
    names = metrics.get_scorer_names()
    normalized = re.sub(r"[-\s]+", "_", text.strip().lower())
    alias_target = _ALIASES.get(normalized.removeprefix("neg_"), "")
    # "neg_auc" is not an alias of "auc".
    alias_target = alias_target if alias_target.startswith("neg_") or normalized in _ALIASES else ""
    for name in (normalized, f"neg_{normalized}", normalized.removesuffix("_score"), alias_target):
        if name in names:
            return name
    raise create_unknown_name_error("metric", text, [*_ALIASES, *names])


def get_metric_task(name: str) -> Literal["classification", "regression"] | None:
    """Return the only task that the metric `name` can score, or None, as for clustering metrics."""
    name = resolve_metric_name(name)
    if _REGRESSION_PATTERN.search(name):
        return "regression"
    return "classification" if _CLASSIFICATION_PATTERN.search(name) else None


def has_positive_class(name: str) -> bool:
    """Return whether the metric `name` depends on which of two classes is positive."""
    return resolve_metric_name(name) in (
        *_POSITIVE_LABEL_METRICS,
        *_LIKELIHOOD_RATIOS,
        "average_precision",
    )


def build_named_scorer(name: str, positive: int | None = None) -> Any:
    """Return scikit-learn's scorer `name`, with class `positive` (0 or 1) as its positive class."""
    if positive is None or not has_positive_class(name):
        return metrics.get_scorer(name)
    if name in _POSITIVE_LABEL_METRICS:
        return metrics.make_scorer(_POSITIVE_LABEL_METRICS[name], pos_label=positive)
    if name in _LIKELIHOOD_RATIOS:
        ratio_index = _LIKELIHOOD_RATIOS.index(name)
        ratio = functools.partial(_compute_likelihood_ratio, ratio_index, [1 - positive, positive])
        return metrics.make_scorer(ratio, greater_is_better=ratio_index == 0)
    return metrics.make_scorer(
        metrics.average_precision_score,
        response_method=("decision_function", "predict_proba"),
        pos_label=positive,
    )


def _compute_likelihood_ratio(
    ratio_index: int, labels: list[int], y_true: Any, y_pred: Any, sample_weight: Any = None
) -> float:
    return metrics.class_likelihood_ratios(
        y_true, y_pred, labels=labels, sample_weight=sample_weight, replace_undefined_by=1.0
    )[ratio_index]
