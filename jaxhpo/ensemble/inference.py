"""The outputs of fitted pipelines, without the DataFrames and input checks between their steps."""

import contextlib
from typing import Any

from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline

from jaxhpo_envs.evaluation.models import LabelEncoded, Rescaled
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.families.threads import disable_openmp
from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.preprocessing.raw_table import to_pandas
from jaxhpo_envs.preprocessing.target_transform import RegressionPipeline
from jaxhpo_envs.preprocessing.targets import TargetUnit

# With at most this many rows, waking other threads takes longer than they save.
_MAX_SERIAL_ROWS = 64


class TablePredictor:
    """A mixin for a model whose prediction methods take a `ColumnTable` as well as a DataFrame."""


def to_column_table(X: Any) -> ColumnTable:
    return X if isinstance(X, ColumnTable) else ColumnTable.from_frame(to_pandas(X))


def get_encoder(model: Any) -> TableEncoder | None:
    """Return the first step of `model`, if that is a pipeline of a `TableEncoder` and one more."""
    if type(model) not in (Pipeline, RegressionPipeline) or len(model.steps) != 2:
        return None
    return encoder if type(encoder := model.steps[0][1]) is TableEncoder else None


def compute_output(model: Any, method: str, X: Any, encodings: dict | None = None) -> Any:
    """Return `getattr(model, method)(X)`, where `X` may also be a `ColumnTable`.

    `encodings` caches the encoded `X` among calls whose models have the same encoder.
    """
    if isinstance(model, TablePredictor):
        return getattr(model, method)(X)
    if (encoder := get_encoder(model)) is None:
        return getattr(model, method)(X.frame if isinstance(X, ColumnTable) else X)
    table, encodings = to_column_table(X), {} if encodings is None else encodings

    def compute_final_output(estimator: Any) -> Any:
        if type(estimator) is Rescaled:
            unit = TargetUnit(estimator.offset_, estimator.scale_)
            return unit.restore(compute_final_output(estimator.estimator_))
        if type(estimator) is TransformedTargetRegressor:
            values = compute_final_output(estimator.regressor_)
            return estimator.transformer_.inverse_transform(values.reshape(-1, 1))[:, 0]
        if type(estimator) is LabelEncoded and method == "predict_proba":
            return compute_final_output(estimator.estimator_)
        family = get_estimator_family(estimator)
        is_native = encoder.encoding == family.encoding and encoder.layout is None
        as_codes = is_native and family.predicts_from_codes
        if as_codes not in encodings:
            encodings[as_codes] = encoder.encode_table(table, as_codes)
        if not is_native:
            return getattr(estimator, method)(encodings[as_codes])
        is_serial = family.predicts_with_openmp and len(table) <= _MAX_SERIAL_ROWS
        with disable_openmp(family.library) if is_serial else contextlib.nullcontext():
            return family.compute_output(estimator, method, encodings[as_codes])

    output = compute_final_output(model.steps[1][1])
    return model.invert_outputs(table, output) if type(model) is RegressionPipeline else output
