"""The graph's outputs: an estimator's, after the model's adjustment and decision rule."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from jaxhpo.ensemble.adjustment import Adjustment
from jaxhpo.ensemble.averaging import Averaged
from jaxhpo.ensemble.blend import Blend
from jaxhpo.storage.export.columns import Columns
from jaxhpo.storage.export.ensembles import add_ensemble, pad_probabilities, shrink
from jaxhpo.storage.export.graph import Tensor
from jaxhpo.storage.export.links import compute_probabilities
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.schema import Schema
from jaxhpo_envs.scoring.thresholds import DEFAULT_THRESHOLD, Outputs

PREDICTION, PROBABILITIES, MARGINS = "prediction", "probabilities", "decision_function"


class SavedModel(Protocol):
    """What the export reads of a `TableModel`."""

    estimator: Any
    schema: Schema
    classes: Any
    positive: int | None
    threshold: float | None
    adjustment: Adjustment | None

    def predict_outputs(self, features: pd.DataFrame) -> Outputs: ...


class DecisionRule(NamedTuple):
    """Selects the class with the highest probability / `divisors`, unless `threshold` is set."""

    divisors: np.ndarray
    positive: int = 1
    threshold: float | None = None

    @classmethod
    def from_model(cls, model: SavedModel) -> DecisionRule:
        """Return the rule over the estimator's classes. Each stage overrides the earlier ones."""
        estimator = model.estimator
        ones = np.ones(len(estimator.classes_))
        rule = cls(ones)
        if isinstance(estimator, Blend):
            plan = estimator.plan
            if "threshold" in plan:
                rule = cls(ones, plan["positive"], plan["threshold"])
            else:
                rule = cls(np.array(plan["shares"]) ** plan["tilt"])
        if model.adjustment and hasattr(estimator, "predict_proba"):
            priors = model.adjustment.get_class_priors(estimator.classes_)
            rule = cls(priors**model.adjustment.prior_exponent)
        if model.positive is not None and model.threshold is not None and len(ones) == 2:
            rule = cls(ones, model.positive, model.threshold)
        return cls(ones) if rule.threshold == DEFAULT_THRESHOLD else rule

    def add_class_indices(self, probabilities: Tensor) -> Tensor:
        if self.threshold is None:
            return (probabilities / self.divisors).apply("ArgMax", axis=1, keepdims=0, dtype="i8")
        is_positive = probabilities.select_columns(self.positive) >= self.threshold
        return (is_positive if self.positive else ~is_positive).astype(np.int64)

    def compute_boundary_distances(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a lower bound on the change in `probabilities` that changes each row's class."""
        if self.threshold is not None:
            return np.abs(probabilities[:, self.positive] - self.threshold)
        top_scores = np.sort(probabilities / self.divisors, axis=1)[:, -2:]
        return np.ptp(top_scores, axis=1) * self.divisors.min() / 2


def get_labels(model: SavedModel) -> np.ndarray | None:
    """Return the labels in the order of the output's columns, or None for regression."""
    if not is_classifier(model.estimator):
        return None
    classes = model.estimator.classes_ if model.classes is None else model.classes
    labels = np.array(classes.tolist())
    if labels.dtype.kind not in "biufU":
        raise JaxhpoError(f"labels such as {classes[0]!r} are not strings, numbers or booleans")
    return labels


def add_outputs(columns: Columns, model: SavedModel) -> None:
    """Add `prediction`, and for classes `probabilities` or else `decision_function`."""
    estimator, adjustment, graph = model.estimator, model.adjustment, columns.graph
    labels, has_probabilities = get_labels(model), hasattr(estimator, "predict_proba")
    width = 1 if labels is None else len(estimator.classes_)
    width -= width == 2 and not has_probabilities
    outputs = columns.map_batches(lambda batch: add_ensemble(batch, estimator), width)
    if labels is None:
        if adjustment:
            outputs = shrink(outputs, adjustment.constant, adjustment.shrinkage)
        graph.add_output(PREDICTION, outputs.reshape(-1), "N")
        return
    classes = estimator.classes_
    all_classes = classes if model.classes is None else np.arange(len(labels))
    if has_probabilities:
        if adjustment:
            outputs = shrink(outputs, adjustment.get_class_priors(classes), adjustment.shrinkage)
        scores, name, width = outputs, PROBABILITIES, len(labels)
        outputs = pad_probabilities(outputs, classes, all_classes)
    else:
        outputs, scores = _adjust_margins(columns, model, outputs, width)
        name = MARGINS
    indices = DecisionRule.from_model(model).add_class_indices(scores)
    predictions = indices.look_up(labels[np.searchsorted(all_classes, classes)])
    graph.add_output(PREDICTION, predictions, "N")
    graph.add_output(name, outputs, "N", width)


def _adjust_margins(
    columns: Columns, model: SavedModel, margins: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Return the adjusted `[N, width]` `margins`, and the scores that the decision rule takes."""
    # The margins of one SVC round to its counts of votes.
    has_votes = not isinstance(model.estimator, Averaged)
    if model.adjustment and model.adjustment.shrinkage:
        zeros = np.zeros((1, width) if width > 1 else 1)
        row = {"classes": model.estimator.classes_, "margins": zeros}
        margins, has_votes = columns.repeat_row(model.adjustment.apply(row)["margins"]), False
    if width == 1:
        return margins, compute_probabilities(margins, 1)
    return margins, margins.apply("Round") if has_votes else margins
