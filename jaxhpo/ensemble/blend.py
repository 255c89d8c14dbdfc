"""A weighted blend of several trials' models, and the plan that parameterizes it."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict

import joblib
import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from threadpoolctl import threadpool_limits

from jaxhpo.ensemble.inference import TablePredictor, compute_output, get_encoder, to_column_table
from jaxhpo_envs.evaluation.models import DefaultScoreMixin, route_weights
from jaxhpo_envs.evaluation.problem import MODEL
from jaxhpo_envs.scoring.calibration import apply_calibration, compute_logit_features, pad_columns
from jaxhpo_envs.scoring.thresholds import predict_class_indices, predict_with_prior_exponent
from jaxhpo_envs.spaces.space import Params, remove_param_prefix

CONSTANT_MODEL = "constant"

_MIN_ROWS_FOR_THREADS = 1000


class PlanMember(TypedDict, total=False):
    """A trial in a `Plan`.

    Attributes:
        margins: Whether its models output margins instead of probabilities.
        calibration: The coefficients that calibrate its outputs, if any.
        splits: The splits that it finished, if the trial is incomplete.
        model_splits: The split of each of its models. None is a fit on all the rows.
        is_bounded, reach: Only in model format 3.
    """

    number: int
    model: str
    params: Params
    weight: float
    margins: bool
    calibration: list[float] | None
    splits: Sequence[int]
    model_splits: Sequence[int | None]
    is_bounded: bool
    reach: float


class Plan(TypedDict, total=False):
    """The parameters of a `Blend`, as studies and model files store them.

    Attributes:
        classes: The labels, or None for regression.
        score: The validation score, or None if the scorer needs a fitted model.
        shrinkage: The weight of the constant prediction.
        centre, shares: The constant prediction: a value, or the class priors.
        calibration: The coefficients that calibrate the members' weighted mean, if any.
        positive, threshold: For two classes, the positive class's index and its threshold.
        tilt: For more classes, the exponent of the class priors in the choice of a label.
        range, slope: Only in model format 3.
    """

    members: list[PlanMember]
    classes: list[Any] | None
    score: float | None
    shrinkage: float
    centre: float
    shares: list[float]
    calibration: list[float] | None
    positive: int
    threshold: float
    tilt: float
    range: Sequence[float]
    slope: float


class Blend(TablePredictor, DefaultScoreMixin, BaseEstimator):
    """A weighted mean of the members of `plan`, which predicts the labels in `plan["classes"]`.

    Parameters
    ----------
    estimators : list of lists of estimators
        For each of the plan's members, its fitted models, which are averaged.
    plan : dict
        Its constant prediction, `centre` or the class priors in `shares`, has the weight
        `shrinkage`, or all the weight if there are no members.
    """

    def __init__(self, estimators: Sequence[Sequence[Any]], plan: Plan) -> None:
        self.estimators, self.plan = estimators, plan

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Blend:
        """Fit one model of each member on `X` and `y`. `plan` is unchanged."""
        models = [clone(first) for first, *_ in self.estimators]
        self.estimators = [[m.fit(X, y, **route_weights(m, sample_weight))] for m in models]
        return self

    def predict(self, X: Any) -> np.ndarray:
        if self.plan["classes"] is None:
            return self._predict_outputs(X)
        return self.convert_probabilities_to_labels(self.predict_proba(X))

    @available_if(lambda self: self.plan["classes"] is not None)
    def predict_proba(self, X: Any) -> np.ndarray:
        return self._predict_outputs(X)

    def convert_probabilities_to_labels(self, probabilities: np.ndarray) -> np.ndarray:
        plan = self.plan
        if "threshold" in plan:
            return self.classes_[
                predict_class_indices(probabilities, plan["positive"], plan["threshold"])
            ]
        return self.classes_[
            predict_with_prior_exponent(probabilities, plan["shares"], plan["tilt"])
        ]

    @property
    def is_refitted(self) -> bool:
        """Whether every member is one model, fitted on all the rows."""
        return all(member["model_splits"] == [None] for member in self.plan["members"])

    @property
    def classes_(self) -> np.ndarray:
        if self.plan["classes"] is None:
            raise AttributeError("A regressor has no classes_.")
        return np.array(self.plan["classes"])

    def _predict_outputs(self, X: Any) -> np.ndarray:
        constant = np.array(self.plan["centre" if self.plan["classes"] is None else "shares"])
        if not self.estimators:
            return np.repeat([constant], len(X), axis=0)
        outputs = combine_outputs(self.plan, self._predict_by_member(X))
        return shrink(outputs, constant, self.plan.get("shrinkage", 0.0))

    def _predict_by_member(self, X: Any) -> list[np.ndarray]:
        groups = self._group_by_encoder()
        X = X if None in groups else to_column_table(X)
        totals: list[Any] = [0.0] * len(self.estimators)
        # The libraries release the GIL while they predict, but threads take time to start.
        with contextlib.ExitStack() as stack:
            apply: Callable = map
            tasks = [list(groups.values())]
            if len(X) >= _MIN_ROWS_FOR_THREADS and len(groups) > 1:
                stack.enter_context(threadpool_limits(1, "blas"))
                apply = stack.enter_context(ThreadPoolExecutor(joblib.cpu_count())).map
                tasks = [[group] for group in groups.values()]
            for sums in apply(functools.partial(self._predict_groups, X), tasks):
                for index, output in sums:
                    totals[index] += output
        return [total / len(models) for total, models in zip(totals, self.estimators, strict=True)]

    def _group_by_encoder(self) -> dict[Any, list[tuple[int, Any]]]:
        """Map each encoder, or None, to the models that use it, with their member indices."""
        groups = defaultdict(list)
        for index, models in enumerate(self.estimators):
            for model in models:
                groups[get_encoder(model)].append((index, model))
        return groups

    def _predict_groups(
        self, X: Any, groups: Sequence[Sequence[tuple[int, Any]]]
    ) -> list[tuple[int, np.ndarray]]:
        """Return sums of the calibrated outputs of the models in `groups`, with member indices."""
        # The models of a member that have seen the same classes are calibrated in one call.
        outputs = defaultdict(list)
        for group in groups:
            encodings: dict[bool, Any] = {}
            for index, model in group:
                method, labels = "predict", ()
                if self.plan["classes"] is not None:
                    has_margins = self.plan["members"][index]["margins"]
                    method = "decision_function" if has_margins else "predict_proba"
                    labels = tuple(model.classes_.tolist())
                outputs[index, labels].append(compute_output(model, method, X, encodings))
        sums = []
        for (index, labels), arrays in outputs.items():
            stacked = self._calibrate(self.plan["members"][index], np.concatenate(arrays), labels)
            sums.append((index, sum(stacked.reshape(len(arrays), len(X), *stacked.shape[1:]))))
        return sums

    def _calibrate(self, member: PlanMember, output: np.ndarray, labels: Any) -> np.ndarray:
        """Return values or probabilities for the `output` of a model with the classes `labels`."""
        if self.plan["classes"] is None:
            return np.clip(output, *self.plan.get("range", (-np.inf, np.inf)), dtype=np.float64)
        classes = self.classes_
        if member["calibration"] is None:
            return pad_columns(output, labels, classes)
        columns = np.searchsorted(classes, labels)
        parts = compute_logit_features(output, member["margins"], columns, len(classes))
        return apply_calibration(parts, self.plan["shares"], member["calibration"])

    def __sklearn_clone__(self) -> Blend:
        return Blend([[clone(first)] for first, *_ in self.estimators], copy.deepcopy(self.plan))

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.plan["classes"] is None:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        else:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags


def describe_plan_members(plan: Plan) -> list[dict[str, Any]]:
    """Return the `model`, `weight` and unprefixed `params` of each member of `plan`."""
    return [
        {
            "model": member["model"],
            "params": get_model_params(member["params"]),
            "weight": member["weight"],
        }
        for member in plan["members"]
    ] or [{"model": CONSTANT_MODEL, "params": {}, "weight": 1.0}]


def get_model_params(params: Params) -> Params:
    """Return `params` without the model selector and the model's name prefix."""
    return remove_param_prefix(
        {name: params[name] for name in params if name != MODEL}, f"{params[MODEL]}__"
    )


def compute_weighted_mean(
    members: Sequence[PlanMember], outputs: Sequence[np.ndarray]
) -> np.ndarray:
    total = sum(member["weight"] * output for member, output in zip(members, outputs, strict=True))
    return np.asarray(total / sum(member["weight"] for member in members))


def shrink(outputs: np.ndarray, constant: Any, weight: float) -> np.ndarray:
    return (1 - weight) * outputs + weight * constant if weight else outputs


def combine_outputs(plan: Plan, outputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the blend's values or probabilities before shrinkage, from its members' `outputs`."""
    if "range" in plan:
        return _combine_clamped_values(plan, outputs)
    mean = compute_weighted_mean(plan["members"], outputs)
    if plan["classes"] is None:
        return mean
    if plan["calibration"] is not None:
        parts = compute_logit_features(mean, False, np.arange(mean.shape[1]), mean.shape[1])
        mean = apply_calibration(parts, plan["shares"], plan["calibration"])
    probabilities = mean.astype(np.float64)
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def _combine_clamped_values(plan: Plan, outputs: Sequence[np.ndarray]) -> np.ndarray:
    """For model format 3: clamp each member to within its `reach` of the tree models' mean."""
    pairs = list(zip(plan["members"], outputs, strict=True))
    if trees := [(member, output) for member, output in pairs if member["is_bounded"]]:
        anchor = compute_weighted_mean(*zip(*trees, strict=True))
        outputs = [
            output if m["is_bounded"] else output.clip(anchor - m["reach"], anchor + m["reach"])
            for m, output in pairs
        ]
    mean = compute_weighted_mean(plan["members"], outputs)
    return plan["centre"] + plan["slope"] * (mean - plan["centre"])
