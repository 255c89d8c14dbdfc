"""Builds a model's ONNX graph, verifies it, and writes it with its metadata."""

import copy
import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from jaxhpo.storage.export.columns import Columns
from jaxhpo.storage.export.ensembles import list_pipelines
from jaxhpo.storage.export.graph import Graph
from jaxhpo.storage.export.outputs import (
    MARGINS,
    PREDICTION,
    PROBABILITIES,
    SavedModel,
    add_outputs,
    get_labels,
)
from jaxhpo.storage.export.pipelines import iterate_pipeline_categories
from jaxhpo.storage.export.probes import create_probe_inputs
from jaxhpo.storage.export.verification import verify_graph
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.files import write_atomically
from jaxhpo_envs.preprocessing.time_zones import SEVERAL_OFFSETS

_LIBRARIES = "onnx", "onnxruntime", "numpy", "sklearn", "xgboost", "lightgbm"


def export_model(model: SavedModel, path: Path) -> float:
    """Write `model` to `path` atomically, and return the graph's maximum verified difference."""
    for name in {PREDICTION, PROBABILITIES, MARGINS} & model.schema.kinds.keys():
        raise JaxhpoError(
            f"Cannot export the column {name!r}, which is the name of an output. Rename it, and"
            " train again."
        )
    try:
        serialized, difference = _build_verified_graph(model)
    except JaxhpoError as error:
        raise _find_member_error(model) or JaxhpoError(
            f"Cannot export the model: {error}."
        ) from None
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialized)
    return difference


def _build_verified_graph(model: SavedModel) -> tuple[bytes, float]:
    serialized, probe_inputs = _build_graph(model)
    return serialized, verify_graph(serialized, model, probe_inputs)


def _build_graph(model: SavedModel) -> tuple[bytes, dict[str, np.ndarray]]:
    """Return the serialized graph of `model`, and inputs to verify it on."""
    categories = [
        pair
        for _, pipeline in list_pipelines(model.estimator)
        for pair in iterate_pipeline_categories(pipeline)
    ]
    columns = Columns(Graph(), model.schema, categories)
    try:
        add_outputs(columns, model)
        proto = columns.graph.build_model()
        proto.producer_name = "jaxhpo"
        proto.producer_version = importlib.metadata.version("jaxhpo")
        metadata = _describe_model(model, proto.producer_version)
        onnx.helper.set_model_props(proto, {key: json.dumps(metadata[key]) for key in metadata})
        serialized = proto.SerializeToString()
    except EncodeError:
        raise JaxhpoError("it exceeds the 2 GB that an ONNX file can hold") from None
    return serialized, create_probe_inputs(columns)


def _find_member_error(model: SavedModel) -> JaxhpoError | None:
    """Return the error of the first of the pipelines of `model` that cannot be exported alone."""
    for name, pipeline in list_pipelines(model.estimator):
        if pipeline is model.estimator:
            break
        member = copy.copy(model)
        member.estimator, member.adjustment, member.threshold = pipeline, None, None
        try:
            _build_verified_graph(member)
        except JaxhpoError as error:
            return JaxhpoError(f"Cannot export {name}: {error}.")
    return None


def _describe_model(model: SavedModel, version: str) -> dict[str, Any]:
    columns = []
    for name, kind in model.schema.kinds.items():
        column_format = model.schema.forms[name]
        zone = "UTC" if column_format.zone == SEVERAL_OFFSETS else column_format.zone
        details = {"unit": column_format.unit, "zone": zone}
        columns.append({"name": name, "kind": kind} | {k: v for k, v in details.items() if v})
    labels = get_labels(model)
    versions = {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
    return {
        "columns": columns,
        "labels": None if labels is None else labels.tolist(),
        "versions": {"jaxhpo": version} | versions,
    }
