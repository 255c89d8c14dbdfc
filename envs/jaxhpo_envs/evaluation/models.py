"""Configuring and fitting the user's estimator, which may be a pipeline."""

from typing import Any

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    MetaEstimatorMixin,
    RegressorMixin,
    clone,
    is_classifier,
)
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import get_routing_for_object

from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.preprocessing.column_settings import align_searched_params
from jaxhpo_envs.preprocessing.targets import TargetUnit
from jaxhpo_envs.spaces import Params


class DefaultScoreMixin:
    """scikit-learn's default `score`, for a model that may be a classifier or a regressor."""

    def score(self: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        mixin = ClassifierMixin if is_classifier(self) else RegressorMixin
        return mixin.score(self, X, y, sample_weight)


class TargetWrapper(MetaEstimatorMixin, BaseEstimator):
    """Fits `estimator` on an encoded target, and decodes its predictions.

    Attributes that it lacks, such as `feature_importances_`, are those of `estimator_`.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Any:
        self._fit_target(y)
        if fit_params.get("eval_set"):
            pairs = fit_params["eval_set"]
            fit_params["eval_set"] = [(rows, self._encode_target(target)) for rows, target in pairs]
        self.estimator_ = clone(self.estimator)
        self.estimator_.fit(X, self._encode_target(y), sample_weight=sample_weight, **fit_params)
        return self

    def _fit_target(self, y: Any) -> None:
        raise NotImplementedError

    def _encode_target(self, y: Any) -> np.ndarray:
        raise NotImplementedError

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.estimator)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "estimator_" not in vars(self):
            raise AttributeError(name)
        return getattr(self.estimator_, name)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags


class LabelEncoded(ClassifierMixin, TargetWrapper):
    """Encodes labels for a classifier that accepts only 0, 1, 2 and so on, such as XGBoost."""

    def predict(self, X: Any) -> np.ndarray:
        return self.classes_[self.estimator_.predict(X)]

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.estimator_.predict_proba(X)

    def _fit_target(self, y: Any) -> None:
        self.classes_ = np.unique(np.ravel(y))

    def _encode_target(self, y: Any) -> np.ndarray:
        labels, codes = np.unique(np.ravel(y), return_inverse=True)
        if not np.isin(labels, self.classes_).all():
            raise ValueError("eval_set has labels that the training rows lack.")
        return np.searchsorted(self.classes_, labels)[codes]


class Rescaled(RegressorMixin, TargetWrapper):
    """Fits a regressor on `(y - offset_) / scale_`, so that the target's unit does not matter.

    Parameters
    ----------
    estimator : regressor
        It is cloned, and fitted as `estimator_`. `predict` returns the target's original unit.
    """

    def predict(self, X: Any) -> np.ndarray:
        return TargetUnit(self.offset_, self.scale_).restore(self.estimator_.predict(X))

    def _fit_target(self, y: Any) -> None:
        self.offset_, self.scale_ = TargetUnit.from_target(y)

    def _encode_target(self, y: Any) -> np.ndarray:
        return TargetUnit(self.offset_, self.scale_).apply(y)


def find_final_estimator(estimator: Any) -> tuple[str, Any]:
    """Return the parameter prefix and the final estimator in a pipeline or target transform."""
    if isinstance(estimator, Pipeline):
        name, nested_estimator = estimator.steps[-1]
    elif type(estimator) is TransformedTargetRegressor and estimator.regressor is not None:
        name, nested_estimator = "regressor", estimator.regressor
    else:
        return "", estimator
    prefix, final_estimator = find_final_estimator(nested_estimator)
    return f"{name}__{prefix}", final_estimator


def transforms_target(estimator: Any) -> bool:
    """Return whether the last step of `estimator` transforms the target."""
    if isinstance(estimator, Pipeline):
        return transforms_target(estimator.steps[-1][1])
    return isinstance(estimator, TransformedTargetRegressor | Rescaled)


def clone_with_params(estimator: Any, params: Params) -> Any:
    """Return an unfitted clone of `estimator` with clones of `params`, which may be estimators."""
    params = align_searched_params(estimator, migrate_removed_params(estimator, params))
    return clone(estimator).set_params(**clone(params, safe=False))


def migrate_removed_params(estimator: Any, params: Params) -> Params:
    """Return `params`, with a replacement for each name that `estimator`'s library has removed."""
    models, migrated = estimator.get_params() | params | {"": estimator}, {}
    for name, value in params.items():
        owner, separator, param_name = name.rpartition("__")
        param_name, value = get_estimator_family(models.get(owner)).resolve_renamed_param(
            models.get(owner), param_name, value
        )
        migrated[owner + separator + param_name] = value
    return migrated


def route_weights(model: Any, weights: Any) -> Params:
    """Return the keyword arguments of `model.fit` that pass `weights` to its last step."""
    if weights is None:
        return {}
    if isinstance(model, Pipeline):
        name, last_step = model.steps[-1]
        return {f"{name}__{key}": value for key, value in route_weights(last_step, weights).items()}
    if isinstance(model, TransformedTargetRegressor):
        return route_weights(model.regressor, weights)
    return {"sample_weight": weights}


def fit_estimator(
    model: Any, X: Any, y: Any, fit_params: Params, thread_count: int, rescales: bool = False
) -> Any:
    """Call `model.fit` with `thread_count` threads, and return the fitted model.

    The final estimator is wrapped if `rescales` is true or its library needs encoded labels.
    """
    prefix, final_estimator = find_final_estimator(model)
    family = get_estimator_family(final_estimator)
    original_params = family.set_fit_params(final_estimator, thread_count)
    if rescales or (
        family.needs_label_codes and is_classifier(final_estimator) and not _are_class_indices(y)
    ):
        wrapped = Rescaled(final_estimator) if rescales else LabelEncoded(final_estimator)
        model = model.set_params(**{prefix[:-2]: wrapped}) if prefix else wrapped
    if y is None:
        model.fit(X, **fit_params)
    else:
        model.fit(X, y, **fit_params)
    if original_params:
        family.restore_params(final_estimator, original_params)
        if isinstance(last_step := find_final_estimator(model)[1], TargetWrapper):
            family.restore_params(last_step.estimator_, original_params)
    return model


def wrap_target_decoder(model: Any, classes: Any, unit: TargetUnit | None) -> Any:
    """Return `model`, wrapped if it was fitted in `unit` or on indices into `classes`."""
    wrapped: TargetWrapper
    if unit is not None:
        wrapped = Rescaled(clone(model))
        wrapped.offset_, wrapped.scale_ = unit
    elif (
        classes is not None
        and get_estimator_family(model).needs_label_codes
        and not _are_class_indices(classes)
    ):
        wrapped = LabelEncoded(clone(model))
        wrapped.classes_ = classes
    else:
        return model
    wrapped.estimator_ = model
    return wrapped


def _are_class_indices(y: Any) -> bool:
    """Return whether the labels in `y` equal 0, 1, 2 and so on, as booleans and floats can."""
    labels = np.asarray(y)
    if labels.ndim > 1 and labels.shape[1] > 1:
        return True
    classes = np.unique(labels)
    return np.array_equal(classes, np.arange(len(classes)))
