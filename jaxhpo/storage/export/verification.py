"""Comparison of an exported graph, run by ONNX Runtime, with the saved model."""

import warnings
from collections.abc import Mapping

import numpy as np
import onnxruntime
import pandas as pd

from jaxhpo.storage.export.columns import parse_frame
from jaxhpo.storage.export.outputs import PREDICTION, DecisionRule, SavedModel, get_labels
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.column_formats import ColumnFormat
from jaxhpo_envs.preprocessing.schema import Schema
from jaxhpo_envs.preprocessing.time_zones import SEVERAL_OFFSETS

# In units of probability or margin, or of the standard deviation of the predicted values.
TOLERANCE = 1e-4
# float64 cannot resolve the tolerance for outputs that are constant or huge.
_MIN_RELATIVE_SCALE = 1e-8


def verify_graph(serialized: bytes, model: SavedModel, inputs: Mapping[str, np.ndarray]) -> float:
    """Return the maximum difference between the graph `serialized` and `model` on `inputs`.

    Raises:
        JaxhpoError: If it exceeds `TOLERANCE`, or a label differs outside that tolerance of a tie.
    """
    with warnings.catch_warnings(action="ignore"):
        expected = model.predict_outputs(_read_inputs(model.schema, inputs))
    try:
        session = onnxruntime.InferenceSession(serialized, providers=["CPUExecutionProvider"])
        predictions, *scores = session.run(None, {name: x[:, None] for name, x in inputs.items()})
    # ONNX Runtime's exceptions have no common base class.
    except Exception as error:
        raise JaxhpoError(f"ONNX Runtime rejects its graph: {error}") from None
    if (labels := get_labels(model)) is None:
        values = expected["values"].astype(np.float64)
        scale = _estimate_target_std(model.schema, values)
        return _require_close(predictions, values, "standard deviations", scale)
    is_decided = np.ones(len(predictions), bool)
    if "chances" in expected:
        indices = slice(None) if model.classes is None else expected["classes"]
        difference = _require_close(scores[0][:, indices], expected["chances"], "in probability")
        distances = DecisionRule.from_model(model).compute_boundary_distances(expected["chances"])
        is_decided = distances > TOLERANCE
    else:
        difference = _require_close(scores[0], np.c_[expected["margins"]], "in margin")
    expected_labels = expected["labels"] if model.classes is None else labels[expected["labels"]]
    if count := np.sum((predictions != expected_labels) & is_decided):
        raise JaxhpoError(f"its {PREDICTION} would be another label in {count} synthetic rows")
    return difference


def _estimate_target_std(schema: Schema, predictions: np.ndarray) -> float:
    """A model file lacks the target's std. Extrapolated `predictions` must not inflate it."""
    sizes = schema.forms.get(schema.target, ColumnFormat()).sizes
    return float(np.std(predictions.clip(-sizes[-1], sizes[-1]) if sizes else predictions)) or 1.0


def _require_close(actual: np.ndarray, expected: np.ndarray, unit: str, scale: float = 1) -> float:
    if actual.shape != expected.shape:
        raise JaxhpoError(f"its output would have shape {actual.shape}, not {expected.shape}")
    scales = np.maximum(scale, _MIN_RELATIVE_SCALE * np.abs(expected))
    difference = float(np.max(np.abs(actual - expected) / scales))
    if not difference <= TOLERANCE:
        raise JaxhpoError(f"it would differ by {difference:.2g} {unit}, over {TOLERANCE:g}")
    return difference


def _read_inputs(schema: Schema, inputs: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Return the saved model's features for the graph's `inputs`."""
    columns = {}
    for name, kind in schema.kinds.items():
        column = pd.Series(inputs[name])
        if kind == "date":
            is_utc = schema.forms[name].zone == SEVERAL_OFFSETS
            column = pd.to_datetime(column, unit="s", utc=is_utc)
        columns[name] = column.astype("boolean") if kind == "boolean" else column
    return parse_frame(schema, pd.DataFrame(columns))
