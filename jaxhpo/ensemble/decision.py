"""A model's post-processing parameters: its threshold, shrinkage and interval residuals."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxhpo.ensemble.adjustment import Adjustment
from jaxhpo.ensemble.blend import shrink
from jaxhpo.ensemble.intervals import Residuals
from jaxhpo.ensemble.validation import ValidationSet, fit_constant
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.scoring.calibration import estimate_class_priors
from jaxhpo_envs.scoring.thresholds import DEFAULT_THRESHOLD

_SHRINKAGES = 0.001, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0
# The gain, in standard errors, that is required to shrink a model that already beats a constant.
_MIN_SHRINKAGE_GAIN = 2.0


class Decision(NamedTuple):
    """Its fields other than `residuals` are keys of a run's result.

    Attributes:
        valid_score: The model's validation score with these parameters.
        threshold: For two classes.
        threshold_valid_score: `valid_score`, if a non-default `threshold` is applied to the
            estimator's outputs.
        residuals: For regression.
    """

    valid_score: float | None = None
    threshold: float | None = None
    threshold_valid_score: float | None = None
    shrinkage: float = 0.0
    prior_exponent: float = 0.0
    residuals: Residuals | None = None

    @classmethod
    def from_tuned(
        cls, problem: Problem, tuned_value: float | None, valid_score: float | None = None
    ) -> Decision:
        """Return the decision for `tuned_value`, which a `DecisionTuner` chose, or is None."""
        if problem.n_classes != 2:
            return cls(valid_score, prior_exponent=tuned_value or 0.0)
        threshold = problem.scoring.threshold or tuned_value or DEFAULT_THRESHOLD
        return cls(valid_score, threshold, None if threshold == DEFAULT_THRESHOLD else valid_score)

    @classmethod
    def from_result(cls, result: Mapping[str, Any], residuals: Residuals | None) -> Decision:
        """Return the decision that a run's stored `result` describes."""
        values = {name: result[name] for name in cls._fields if name in result}
        return cls(**values, residuals=residuals)

    def to_result(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "residuals"}

    def fit_adjustment(self, problem: Problem, class_count: int) -> Adjustment | None:
        """Return the adjustment for `problem`, whose labels are indices below `class_count`."""
        if not (self.shrinkage or self.prior_exponent):
            return None
        constant = (
            estimate_class_priors(problem.y, class_count, problem.weights).tolist()
            if class_count
            else fit_constant(problem, problem.refit_rows)
        )
        return Adjustment(constant, self.shrinkage, self.prior_exponent)

    def fit_residuals(self, problem: Problem) -> Residuals | None:
        """Return `residuals` with `is_signed` set from the targets of `problem`."""
        is_signed = bool(problem.y[problem.refit_rows].min() < 0)
        return self.residuals and dataclasses.replace(self.residuals, is_signed=is_signed)


def tune_decision(validation: ValidationSet, outputs: np.ndarray, trial_score: float) -> Decision:
    """Return the best decision for `outputs`, which scored `trial_score` in the search."""
    problem, constant = validation.problem, validation.constant_outputs
    score, shrinkage = trial_score, 0.0
    # Each class's margin is a count of votes, which only the trial itself has scored.
    has_votes = problem.gives_margins and problem.n_classes > 2
    is_tunable = problem.decision_tuner is not None and not has_votes
    if is_tunable:
        score = validation.score(outputs)
    is_below_constant = validation.constant_score > score
    if is_below_constant or problem.scoring.objective_name == "neg_log_loss":
        weights = _SHRINKAGES[-1:] if problem.gives_margins else _SHRINKAGES
        scores = [validation.score(shrink(outputs, constant, weight)) for weight in weights]
        index = int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))
        if is_below_constant or validation.is_gain(scores[index], score, _MIN_SHRINKAGE_GAIN):
            score, shrinkage = scores[index], weights[index]
    outputs = shrink(outputs, constant, shrinkage)
    tuned_value = validation.score_splits(outputs)[0] if is_tunable else None
    decision = Decision.from_tuned(problem, tuned_value, score)
    return decision._replace(shrinkage=shrinkage, residuals=compute_residuals(validation, outputs))


def compute_residuals(validation: ValidationSet, outputs: np.ndarray) -> Residuals | None:
    """Return the residuals of `outputs`, or None for classes or if all weights are 0."""
    has_weight = validation.weights is None or validation.weights.any()
    if validation.problem.classes is not None or not has_weight:
        return None
    return Residuals.from_predictions(validation.y, outputs, validation.weights)
