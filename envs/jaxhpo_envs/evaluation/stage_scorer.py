"""Scores the stages of one fit, inside a worker."""

import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxhpo_envs.evaluation.preparation import PreparedFold, invert_target_transform
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Measurement
from jaxhpo_envs.families.predictions import PredictedClasses
from jaxhpo_envs.families.stages import Stage
from jaxhpo_envs.scoring.calibration import (
    apply_calibration,
    compute_logit_features,
    estimate_class_priors,
    fit_calibration,
    pad_columns,
)
from jaxhpo_envs.scoring.thresholds import to_probabilities
from jaxhpo_envs.scoring.values import Scores

# For all the sizes that one fit scores. The largest sizes are kept.
_MAX_PREDICTION_BYTES = 64 << 20


class _Validation(NamedTuple):
    """A stage's result on the validation rows, which took `seconds` to score.

    Attributes:
        output: Its probabilities, or else margins or values, if they are needed and numeric.
        decision_summary, log_loss: As in `Measurement`.
    """

    value: float
    scores: Scores
    seconds: float
    output: np.ndarray | None = None
    decision_summary: np.ndarray | None = None
    log_loss: float | None = None


@dataclass(eq=False)
class StageScorer:
    """Scores stages on the rows of `prepared`.

    Attributes:
        returns_predictions, calibrates_margins: As in `Fitter`.
        predictions: For the validation rows, by the size of each stage given to `measure_stage`.
    """

    problem: Problem
    prepared: PreparedFold
    returns_predictions: bool
    calibrates_margins: bool
    predictions: dict[int | None, np.ndarray] = field(default_factory=dict)
    # By size, without outputs.
    _checkpoints: dict[int, _Validation] = field(default_factory=dict)

    def get_loss_targets(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the validation targets as the final estimator predicts them, and their weights."""
        valid, transform = self.prepared.scored_rows[0], self.prepared.target_transform
        scoring = self.problem.scoring
        routed = valid.routed.get(scoring.objective or next(iter(scoring.scorers)), {})
        y = transform.transform(valid.X, valid.y) if transform else valid.y
        return np.asarray(y), routed.get("sample_weight", valid.weights)

    def score_checkpoint(self, stage: Stage) -> float | None:
        """Return the score that the fit would have if it ended at `stage`, if that is defined."""
        # Only the scores of the stages that the task asks for can fail the fit.
        with contextlib.suppress(ValueError):
            validation = self._score_validation_rows(stage)
            if stage.size is not None:
                self._checkpoints[stage.size] = validation._replace(output=None)
            if (tuner := self.problem.decision_tuner) and validation.decision_summary is not None:
                return float(tuner.choose([validation.decision_summary])[1][0])
            return validation.value
        return None

    def measure_stage(self, stage: Stage, thread_count: int | None) -> Measurement:
        """Return the scores of `stage` on all scored rows, and add its `predictions`.

        `thread_count` is None for a plain fit, whose model predicts while it is scored.
        """
        train_scores: Scores = {}
        if self.calibrates_margins and self.problem.gives_margins:
            stage, margins = self._calibrate_margins(stage)
            validation, thread_count = self._score_validation_rows(stage), 1
            output: np.ndarray | None = margins
            seconds = validation.seconds
        else:
            if stage.size is not None and stage.size in self._checkpoints:
                validation = self._checkpoints[stage.size]
                output = self._predict_output(stage)
            else:
                validation = self._score_validation_rows(stage)
                output = validation.output
            started = time.perf_counter()
            if self.problem.score_training_rows:
                train_scores = self._score_rows(stage, 1)
            seconds = validation.seconds + time.perf_counter() - started
        if output is not None:
            self._add_predictions(stage.size, output)
        return Measurement(
            validation.value,
            validation.scores,
            train_scores,
            fit_seconds=self.prepared.seconds + stage.seconds,
            score_seconds=seconds,
            threads=thread_count or 1,
            model_bytes=stage.model_bytes,
            row_seconds=(
                stage.row_seconds if thread_count else seconds / self.prepared.scored_row_count
            ),
            decision_summary=validation.decision_summary,
            log_loss=validation.log_loss,
        )

    def _score_validation_rows(self, stage: Stage) -> _Validation:
        started, problem = time.perf_counter(), self.problem
        scores = self._score_rows(stage, 0)
        value = problem.scoring.get_objective_score(scores)
        if not math.isfinite(value):
            raise ValueError(f"the score is {value}; is the metric defined on every split?")
        seconds = time.perf_counter() - started
        output = self._predict_output(stage)
        tuner, classes, rows = problem.decision_tuner, problem.classes, self.prepared.scored_rows[0]
        if tuner is None or classes is None or output is None:
            return _Validation(value, scores, seconds, output)
        is_calibrated = type(stage.models[0]) is PredictedClasses
        # The margins of more than two classes are votes, which no decision applies to.
        if problem.gives_margins and not is_calibrated and output.ndim > 1:
            return _Validation(value, scores, seconds, output)
        probabilities = pad_columns(to_probabilities(output), self.prepared.fold.y, classes)
        losses = PredictedClasses(probabilities, classes).compute_losses(np.asarray(rows.y))
        summary = tuner.summarize(probabilities, rows.y, rows.weights)
        log_loss = float(np.average(losses, weights=rows.weights))
        return _Validation(value, scores, seconds, output, summary, log_loss)

    def _score_rows(self, stage: Stage, index: int) -> Scores:
        """Score `stage` on the validation rows for `index=0`, and the training rows for 1."""
        prepared, rows = self.prepared, self.prepared.scored_rows[index]
        model, X = self._get_model(stage, index), stage.inputs[index]
        return self.problem.scoring(model, X, rows.y, rows.weights, prepared.classes, rows.routed)

    def _get_model(self, stage: Stage, index: int) -> Any:
        return invert_target_transform(self.problem, stage.models[index], self.prepared, index)

    def _predict_output(self, stage: Stage) -> np.ndarray | None:
        if not (self.returns_predictions or self.problem.decision_tuner):
            return None
        model, methods = (
            self._get_model(stage, 0),
            ("predict_proba", "decision_function", "predict"),
        )
        # The scorer alone decides whether a fit has failed.
        with contextlib.suppress(Exception):
            name = next(name for name in methods if hasattr(model, name))
            dtype = np.float64 if name == "predict" else np.float32
            return np.asarray(getattr(model, name)(stage.inputs[0]), dtype)
        return None

    def _add_predictions(self, size: int | None, output: np.ndarray) -> None:
        predictions = self.predictions
        predictions[size] = output
        while sum(array.nbytes for array in predictions.values()) > _MAX_PREDICTION_BYTES:
            del predictions[next(iter(predictions))]

    def _calibrate_margins(self, stage: Stage) -> tuple[Stage, np.ndarray]:
        """Return `stage` with calibrated probabilities for the validation rows, and its margins."""
        started, model, fold = time.perf_counter(), stage.models[0], self.prepared.fold
        rows, classes = self.prepared.scored_rows[0], self.problem.classes
        assert classes is not None
        margins = self.problem.family.compute_output(model, "decision_function", stage.inputs[0])
        row_seconds = stage.row_seconds or (time.perf_counter() - started) / len(margins)
        parts = compute_logit_features(
            margins, True, np.searchsorted(classes, model.classes_), len(classes)
        )
        y, trained = (np.searchsorted(classes, labels) for labels in (rows.y, fold.y))
        class_priors = estimate_class_priors(trained, len(classes), fold.weights)
        probabilities = apply_calibration(
            parts, class_priors, fit_calibration(parts, class_priors, y, rows.weights)
        )
        stage = replace(
            stage,
            models=[PredictedClasses(probabilities, classes)],
            seconds=stage.seconds + time.perf_counter() - started,
            row_seconds=row_seconds,
        )
        return stage, margins.astype(np.float32)
