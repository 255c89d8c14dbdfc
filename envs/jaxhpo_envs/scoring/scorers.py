"""Scorers for every `scoring` value that scikit-learn's searches accept. Greater is better."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import metrics

from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error
from jaxhpo_envs.families.predictions import (
    PredictedClasses,
    PredictedMargins,
    PredictedValues,
    compute_model_outputs,
)
from jaxhpo_envs.scoring.calibration import pad_columns
from jaxhpo_envs.scoring.metrics import build_named_scorer, resolve_metric_name
from jaxhpo_envs.scoring.thresholds import DEFAULT_THRESHOLD, Outputs, apply_threshold
from jaxhpo_envs.scoring.values import Scores
from jaxhpo_envs.spaces import Params

# The key of the only score, when there is one.
SINGLE_SCORE_KEY = "score"

_SKLEARN_SCORER_TYPE = type(metrics.get_scorer("accuracy"))
# These metrics need `labels` if the scored rows lack a class.
_METRICS_WITH_LABELS = {
    "neg_log_loss": (metrics.log_loss, False),
    "neg_brier_score": (metrics.brier_score_loss, False),
    "d2_log_loss_score": (metrics.d2_log_loss_score, True),
    "d2_brier_score": (metrics.d2_brier_score, True),
    "top_k_accuracy": (metrics.top_k_accuracy_score, True),
}


def make_cached_predictor(outputs: Outputs) -> Any:
    """Return an estimator for scorers that predicts the precomputed `outputs`."""
    if "chances" in outputs:
        return PredictedClasses(outputs["chances"], outputs["classes"], outputs.get("labels"))
    if "margins" in outputs:
        return PredictedMargins(outputs["margins"], outputs["labels"], outputs["classes"])
    return PredictedValues(outputs["values"])


@dataclass(frozen=True)
class Scorer:
    """One scorer: a name, a callable, or None for the estimator's own `score`.

    Attributes:
        positive: The positive class, 0 or 1, of a named metric; None leaves it to scikit-learn.
    """

    spec: Any
    positive: int | None = None

    def __post_init__(self) -> None:
        if not (self.spec is None or isinstance(self.spec, str) or callable(self.spec)):
            raise JaxhpoError(f"A metric is a scorer's name or a callable, got {self.spec!r}.")
        if callable(self.spec):
            # Raises for a bare metric, such as `accuracy_score`, in place of a scorer.
            metrics.check_scoring(scoring=self.spec)

    @property
    def reads_only_predictions(self) -> bool:
        """Whether cached predictions can replace the model. A custom callable may inspect it."""
        return not callable(self.spec) or type(self.spec) is _SKLEARN_SCORER_TYPE

    def to_sklearn_scorer(self, estimator: Any) -> Any:
        """Return the equivalent scikit-learn scorer for `estimator`."""
        if isinstance(self.spec, str):
            return build_named_scorer(self.spec, self.positive)
        return metrics.check_scoring(estimator) if self.spec is None else self.spec

    def takes_weights(self, model: Any) -> bool:
        scorer = model.score if self.spec is None else self.to_sklearn_scorer(model)
        if type(scorer) is _SKLEARN_SCORER_TYPE:
            return "sample_weight" in scorer.get_metadata_routing().score.requests
        parameters = inspect.signature(scorer).parameters
        has_var_keyword = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        return has_var_keyword or "sample_weight" in parameters

    def __call__(self, model: Any, X: Any, y: Any, keywords: Params, classes: Any) -> Any:
        """Score `model` on `X`. Pass `classes` if the fitted or scored rows lack a class."""
        is_unweighted_log_loss = self.spec == "neg_log_loss" and classes is None and not keywords
        if is_unweighted_log_loss and type(model) is PredictedClasses:
            # scikit-learn's checks of each call's input take longer than many rounds of boosting.
            return -model.compute_losses(np.asarray(y)).mean()
        arguments = (X,) if y is None else (X, y)
        if self.spec is None:
            return model.score(*arguments, **keywords)
        if (
            classes is None
            or self.spec not in _METRICS_WITH_LABELS
            or not hasattr(model, "predict_proba")
        ):
            return self.to_sklearn_scorer(model)(model, *arguments, **keywords)
        padded = pad_columns(model.predict_proba(X), model.classes_, classes)
        function, greater_is_better = _METRICS_WITH_LABELS[self.spec]
        scorer = metrics.make_scorer(
            function,
            response_method="predict_proba",
            greater_is_better=greater_is_better,
            labels=classes,
        )
        return scorer(PredictedClasses(padded, classes), X, y, **keywords)


@dataclass(frozen=True)
class Scoring:
    """Named scorers, of which the search maximizes `objective`.

    Attributes:
        positive: The label of the positive class of two; None means the last.
        threshold: The user's fixed decision threshold, at which labels are scored.
    """

    scorers: Mapping[str, Scorer]
    objective: str | None = None
    positive: Any = None
    threshold: float | None = None

    @classmethod
    def parse(cls, spec: Any, objective: str | None = None, positive: int | None = None) -> Scoring:
        """Parse `spec`, scikit-learn's `scoring` argument. The default `objective` is the first."""
        if isinstance(spec, list | tuple | set):
            if not all(isinstance(name, str) for name in spec):
                raise JaxhpoError("A list of metrics holds names; give callables in a dict.")
            spec = {name: name for name in (sorted(spec) if isinstance(spec, set) else spec)}
        specs = spec if isinstance(spec, Mapping) else {SINGLE_SCORE_KEY: spec}
        if not specs:
            raise JaxhpoError("The list of metrics is empty.")
        scorers = {
            name: Scorer(
                resolve_metric_name(scorer_spec) if isinstance(scorer_spec, str) else scorer_spec,
                positive,
            )
            for name, scorer_spec in specs.items()
        }
        return cls(scorers, objective, positive)

    def get_positive_index(self, classes: np.ndarray) -> int:
        return int(self.positive is None or classes[1] == self.positive)

    @property
    def reads_only_predictions(self) -> bool:
        return all(scorer.reads_only_predictions for scorer in self.scorers.values())

    @property
    def objective_name(self) -> str | None:
        """The name or description of the objective's scorer; None for the estimator's `score`."""
        first = next(iter(self.scorers.values()))
        spec = self.scorers.get(str(self.objective), first).spec
        return None if spec is None else str(spec)

    def warn_if_unweighted(self, model: Any) -> None:
        for name, scorer in self.scorers.items():
            if not scorer.takes_weights(model):
                message = f"The scorer for {name!r} takes no sample_weight, so it is unweighted."
                warnings.warn(message, stacklevel=2)

    def __call__(
        self,
        model: Any,
        X: Any,
        y: Any,
        weights: Any,
        classes: Any = None,
        routed: Mapping[str, Params] | None = None,
    ) -> Scores:
        """Score `model`. `weights` go to scorers that accept them; `routed` is keyed by scorer."""
        scores: Scores = {}
        if self.threshold not in (None, DEFAULT_THRESHOLD):
            model = make_cached_predictor(
                apply_threshold(compute_model_outputs(model, X), self.positive, self.threshold)
            )
        for name, scorer in self.scorers.items():
            keywords = (routed or {}).get(name, {})
            if weights is not None and scorer.takes_weights(model):
                keywords = keywords | {"sample_weight": weights}
            result = scorer(model, X, y, keywords, classes)
            named_scores = result if isinstance(result, Mapping) else {name: result}
            scores |= {key: float(value) for key, value in named_scores.items()}
        return scores

    def get_objective_score(self, scores: Scores) -> float:
        """Return the objective's entry of `scores`."""
        if len(scores) == 1 or self.objective is None:
            return next(iter(scores.values()))
        if self.objective not in scores:
            raise create_unknown_name_error("metric to refit on", self.objective, scores)
        return scores[self.objective]
