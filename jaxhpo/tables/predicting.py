"""The predictions of a study's model for the rows of a file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxhpo.io.reading import read_table
from jaxhpo.storage.model_file import load_model
from jaxhpo.storage.table_model import TableModel
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictOptions:
    """The options of `jaxhpo predict`. `as_text` spells labels as the training file did."""

    proba: bool = False
    keep: Sequence[str] = ()
    interval: float | None = None
    threshold: float | None = None
    as_text: bool = True


def predict_file(
    study_directory: Path,
    data_path: Path,
    read_options: ReadOptions,
    predict_options: PredictOptions,
) -> pd.DataFrame:
    """Return a row of predictions for each row of the file `data_path`, in the same order."""
    model = load_model(study_directory)
    if predict_options.proba and not hasattr(model, "predict_proba"):
        raise JaxhpoError("This model gives no probabilities, so leave out --proba.")
    if predict_options.interval is not None:
        model.require_residuals(predict_options.interval)
    if predict_options.threshold is not None:
        if len(model.label_texts) != 2:
            raise JaxhpoError("--threshold is for a target with two classes.")
        model.threshold = predict_options.threshold
    table = read_new_table(model, data_path, read_options)
    copied_columns = {
        name: _copy_column(table.columns[name])
        for name in map(table.resolve_name, predict_options.keep)
    }
    columns = _build_prediction_columns(model, model.read(table, read_options), predict_options)
    for name in copied_columns.keys() & columns.keys():
        raise JaxhpoError(f"The output has a column {name!r} of its own. Rename the one to --keep.")
    return pd.DataFrame(copied_columns | columns, copy=False)


def read_new_table(model: TableModel, data_path: Path, options: ReadOptions) -> RawTable:
    """Read `data_path` for `model`. Without a header, it gets the training table's column names."""
    table = read_table(data_path, options, list(model.schema.kinds), model.schema.code_page)
    for note in table.notes:
        _logger.info(note)
    if not len(next(iter(table.columns.values()), ())):
        raise JaxhpoError(f"{data_path} has no rows.")
    return model.schema.assign_names(table)


def _build_prediction_columns(
    model: TableModel, X: ColumnTable, predict_options: PredictOptions
) -> dict[str, Any]:
    outputs = model.predict_outputs(X)
    if model.classes is None:
        columns = {"prediction": outputs["values"]}
        if predict_options.interval is not None and model.residuals:
            low, high = model.residuals.compute_interval(
                outputs["values"], predict_options.interval
            )
            columns |= {"low": low, "high": high}
        return columns
    labels = np.array(model.label_texts) if predict_options.as_text else model.classes
    probabilities = model.pad_probabilities(outputs).T if predict_options.proba else ()
    return {"prediction": labels[outputs["labels"]]} | {
        f"proba_{label}": column
        for label, column in zip(model.label_texts, probabilities, strict=False)
    }


def _copy_column(column: pd.Series | pa.DictionaryArray) -> Any:
    """Return the values of `column` unparsed, so that 007 in a text file does not become 7."""
    return (column if isinstance(column, pd.Series) else column.cast(pa.string()).to_pandas()).array
