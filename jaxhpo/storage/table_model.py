"""A fitted model together with the schema of its training table."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from jaxhpo.ensemble.adjustment import Adjustment
from jaxhpo.ensemble.inference import compute_output, to_column_table
from jaxhpo.ensemble.intervals import Residuals
from jaxhpo.io.dataset import require_finite
from jaxhpo.io.labels import unwrap_nullable
from jaxhpo.storage.feature_names import copy_with_feature_names, sanitize_feature_names
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.models import DefaultScoreMixin, Rescaled, TargetWrapper
from jaxhpo_envs.families.predictions import compute_model_outputs
from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions
from jaxhpo_envs.preprocessing.schema import Schema
from jaxhpo_envs.preprocessing.target_transform import RegressionPipeline
from jaxhpo_envs.scoring.calibration import pad_columns
from jaxhpo_envs.scoring.thresholds import Outputs, apply_threshold

__all__ = ["RegressionPipeline", "Rescaled", "TableEncoder", "TableModel"]

# Rows predicted at once, which bounds the memory that encoding them takes.
_BATCH_ROWS = 100_000

type Rows = pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class TableModel(DefaultScoreMixin, BaseEstimator):
    """Predicts the original labels from a table, whose columns it finds by name.

    The table `X` is a DataFrame, a list with a dict for each row, or one such dict.

    Parameters
    ----------
    estimator : estimator
        The preprocessing and the model, which represents each class by its index in `classes`.
    schema : Schema
    classes : array or None
        The labels; None for regression.
    label_texts : sequence of str
        The labels as the training file spells them.
    positive : int or None
        Of two classes, the index of the positive one.
    threshold : float or None
        The probability from which that class is predicted. None leaves it to the estimator.
    residuals : Residuals or None
        A regressor's residuals on its validation rows.
    adjustment : Adjustment or None
        Applied to the estimator's outputs before the threshold.
    """

    # The default is for pickles of earlier releases.
    adjustment: Adjustment | None = None

    def __init__(
        self,
        estimator: Any,
        schema: Schema,
        classes: Any = None,
        label_texts: Sequence[str] = (),
        positive: int | None = None,
        threshold: float | None = None,
        residuals: Residuals | None = None,
        adjustment: Adjustment | None = None,
    ) -> None:
        self.estimator, self.schema = estimator, schema
        self.classes, self.label_texts = classes, label_texts
        self.positive, self.threshold, self.residuals = positive, threshold, residuals
        self.adjustment = adjustment

    def fit(self, X: Rows, y: Any) -> TableModel:
        """Refit the same configuration on `X` and `y`, retaining the threshold and adjustment."""
        if self.classes is not None:
            self.classes, y = np.unique(y, return_inverse=True)
            self.label_texts = list(map(str, self.classes))
        self.estimator = clone(self.estimator).fit(self._parse_features(X).frame, y)
        return self

    def predict(self, X: Rows) -> np.ndarray:
        """Return the predicted label or value for each row of `X`."""
        outputs = self.predict_outputs(self._parse_features(X))
        return outputs["values"] if self.classes is None else self.classes[outputs["labels"]]

    @available_if(lambda self: hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, X: Rows) -> np.ndarray:
        """Return `[rows, classes]` probabilities for `X`, in the order of `classes_`."""
        return self.pad_probabilities(self.predict_outputs(self._parse_features(X)))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, or for regression the R², of `predict(X)` for `y`."""
        return super().score(X, unwrap_nullable(y), sample_weight)

    def predict_interval(self, X: Rows, level: float = 0.9) -> np.ndarray:
        """Return `[rows, 2]` lower and upper bounds for `X`, with a coverage of about `level`."""
        return np.column_stack(
            self.require_residuals(level).compute_interval(self.predict(X), level)
        )

    def export_onnx(self, path: str | Path) -> float:
        """Write the model as one ONNX graph, from raw columns to the final answer.

        The graph is first compared with this model on synthetic rows. Needs the [onnx] extra.

        Parameters
        ----------
        path : str or Path
            The file to write or replace.

        Returns
        -------
        float
            The maximum difference on those rows: of a probability or margin, or in standard
            deviations of the predicted values. It is at most 1e-4.

        Raises
        ------
        JaxhpoError
            If a column or member cannot be reproduced. Nothing is written then.
        """
        try:
            from jaxhpo.storage.export.writer import export_model
        except ModuleNotFoundError as error:
            raise JaxhpoError(
                f"Export needs {error.name}: install jaxhpo with its [onnx] extra."
            ) from None
        return export_model(self, Path(path))

    def require_residuals(self, level: float) -> Residuals:
        """Return `residuals`. Raise if there are none, and warn if they are too few for `level`."""
        if self.classes is not None:
            raise JaxhpoError("Intervals are for regression, and this model predicts classes.")
        if self.residuals is None:
            raise JaxhpoError(
                "This model has no validation residuals, as it is from an older release or ran out"
                " of time. Delete model.skops, and `jaxhpo resume` makes it again with them."
            )
        if self.residuals.max_level < level < 1:
            warnings.warn(
                "There were too few validation rows for this level, so expect the intervals to hold"
                f" about {self.residuals.max_level:.1%} of the values.",
                stacklevel=3,
            )
        return self.residuals

    def predict_outputs(self, features: pd.DataFrame | ColumnTable) -> Outputs:
        """Return the output arrays for `features` from `read`. A classifier's include `labels`."""
        table = to_column_table(features)
        batches: Iterable[ColumnTable] = [table]
        if len(table) > _BATCH_ROWS:
            batches = (
                ColumnTable.from_frame(table.frame.iloc[start : start + _BATCH_ROWS])
                for start in range(0, len(table), _BATCH_ROWS)
            )
        parts = [compute_model_outputs(self.estimator, batch, compute_output) for batch in batches]
        outputs = {
            name: first if name == "classes" else np.concatenate([part[name] for part in parts])
            for name, first in parts[0].items()
        }
        return self.apply_decision(outputs)

    def apply_decision(self, outputs: Outputs) -> Outputs:
        """Return the `outputs` of `estimator` with the adjustment and the threshold applied."""
        outputs = dict(self.adjustment.apply(outputs) if self.adjustment else outputs)
        if "chances" in outputs and "labels" not in outputs:
            outputs["labels"] = outputs["classes"][outputs["chances"].argmax(axis=1)]
        return apply_threshold(outputs, self.positive, self.threshold)

    def pad_probabilities(self, outputs: Outputs) -> np.ndarray:
        """Return the probabilities in `outputs`, with zeros for classes unseen in `fit`."""
        return pad_columns(outputs["chances"], outputs["classes"], np.arange(len(self.classes)))

    def encode(self, X: Rows) -> pd.DataFrame:
        """Return `X` as the input of `core()`, with readable column names."""
        features = self._get_pipeline()[0].transform(self._parse_features(X))
        encoded = (pd.DataFrame.sparse.from_spmatrix if issparse(features) else pd.DataFrame)(
            features
        )
        encoded.index = X.index if isinstance(X, pd.DataFrame) else encoded.index
        return encoded.set_axis(self.get_feature_names_out(), axis=1)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return a readable name for each feature of `core()`. `input_features` is ignored."""
        names = self._get_pipeline()[0].get_feature_names_out()
        return sanitize_feature_names(self._get_final_estimator(), names)

    def core(self) -> Any:
        """Return a copy of the library's fitted model that takes the columns of `encode`."""
        return copy_with_feature_names(self._get_final_estimator(), self.get_feature_names_out())

    def _get_final_estimator(self) -> Any:
        final_step = self._get_pipeline()[-1]
        return (
            final_step.estimator_
            if isinstance(final_step, TargetWrapper)
            else getattr(final_step, "regressor_", final_step)
        )

    def _get_pipeline(self) -> Pipeline:
        if not isinstance(self.estimator, Pipeline):
            raise JaxhpoError(
                "This model averages several, each with features of its own. They are the pipelines"
                " in `estimator.estimators`."
            )
        return self.estimator

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))
    def decision_function(self, X: Rows) -> np.ndarray:
        """Return the decision scores for `X`."""
        features = self._parse_features(X)
        if self.adjustment and not hasattr(self, "predict_proba"):
            return self.predict_outputs(features)["margins"]
        return compute_output(self.estimator, "decision_function", features)

    @property
    def classes_(self) -> np.ndarray:
        if self.classes is None:
            raise AttributeError("A regressor has no classes_.")
        return self.classes

    @property
    def feature_names_in_(self) -> np.ndarray:
        return np.array(list(self.schema.kinds), object)

    def read(
        self, table: RawTable, options: ReadOptions, extra_kinds: Mapping[str, str] | None = None
    ) -> ColumnTable:
        """Parse `table` into the input of `estimator`, and warn of differences from training.

        `extra_kinds` maps additional columns to parse to their kinds.
        """
        schema = replace(self.schema, kinds={**self.schema.kinds, **(extra_kinds or {})})
        parsed = schema.conform(table, options)
        require_finite(parsed.table.columns)
        for note in parsed.notes:
            warnings.warn(note, stacklevel=4)
        return parsed.table

    def _parse_features(self, X: Rows) -> ColumnTable:
        return self.read(RawTable.from_rows(X), ReadOptions())

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)
