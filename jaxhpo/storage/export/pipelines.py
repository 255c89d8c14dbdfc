"""One pipeline as nodes: its encoder, its estimator and the transforms of its target."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from jaxhpo.storage.export.columns import Columns
from jaxhpo.storage.export.encoders import Features, add_encoder, iterate_categories
from jaxhpo.storage.export.graph import Tensor
from jaxhpo.storage.export.lightgbm import add_lightgbm
from jaxhpo.storage.export.linear import add_linear_model, add_svm
from jaxhpo.storage.export.network import add_network
from jaxhpo.storage.export.sklearn_trees import add_forest, add_hist_gradient_boosting
from jaxhpo.storage.export.xgboost import add_xgboost
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.models import LabelEncoded, Rescaled
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.preprocessing.target_transform import RegressionPipeline, TargetTransform

CONVERTERS: dict[str, Callable[[Features, Any], Tensor]] = {
    "extra_trees": add_forest,
    "hist_gradient_boosting": add_hist_gradient_boosting,
    "lightgbm": add_lightgbm,
    "logistic_regression": add_linear_model,
    "mlp": add_network,
    "random_forest": add_forest,
    "ridge": add_linear_model,
    "svc": add_svm,
    "xgboost": add_xgboost,
}


def iterate_pipeline_categories(pipeline: Any) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield each categorical column with values that the encoder of `pipeline` distinguishes."""
    yield from iterate_categories(_get_encoder(pipeline))


def add_pipeline(columns: Columns, pipeline: Any) -> Tensor:
    """Return the probabilities, margins or values of `pipeline`, as a float64 matrix."""
    outputs = _add_estimator(add_encoder(columns, _get_encoder(pipeline)), pipeline[1])
    if isinstance(pipeline, RegressionPipeline):
        return _invert_target_transform(columns, pipeline.target_transform_, outputs)
    return outputs


def _get_encoder(pipeline: Any) -> TableEncoder:
    is_pair = type(pipeline) in (Pipeline, RegressionPipeline) and len(pipeline) == 2
    if not is_pair or type(pipeline[0]) is not TableEncoder:
        raise JaxhpoError("it is not a pipeline of one TableEncoder and one estimator")
    return pipeline[0]


def _add_estimator(features: Features, model: Any) -> Tensor:
    if isinstance(model, LabelEncoded):
        return _add_estimator(features, model.estimator_)
    if isinstance(model, Rescaled):
        return _add_estimator(features, model.estimator_) * model.scale_ + model.offset_
    if type(model) is TransformedTargetRegressor and type(model.transformer_) is StandardScaler:
        scaler = model.transformer_
        return _add_estimator(features, model.regressor_) * scaler.scale_ + scaler.mean_
    if (family := get_estimator_family(model).name) not in CONVERTERS:
        raise JaxhpoError(f"{type(model).__name__} is not supported")
    if features.sparse_blocks and CONVERTERS[family] is not add_linear_model:
        raise JaxhpoError("n-grams are supported only for linear models")
    return CONVERTERS[family](features, model)


def _invert_target_transform(
    columns: Columns, transform: TargetTransform, outputs: Tensor
) -> Tensor:
    values = outputs.minimum(transform.max_output_)
    if transform.trend_column is not None:
        times = add_encoder(columns, transform.time_encoder_).matrix.select_columns([0])
        values += times * transform.slope_ + transform.intercept_
    if transform.log_scale:
        values = values.apply("Sign") * (values.apply("Abs").apply("Exp") - 1) * transform.log_scale
    return values.maximum(transform.min_prediction_)
