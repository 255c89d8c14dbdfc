"""Tables for the export's tests, and the comparison of an ONNX file with a model on real rows."""

import json

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.base import clone

from jaxhpo.storage.table_model import TableModel
from jaxhpo_envs.evaluation.models import find_final_estimator, fit_estimator
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions
from jaxhpo_envs.preprocessing.schema import Schema

KINDS = {
    **dict.fromkeys(["size", "serial", "count", "empty"], "number"),
    **dict.fromkeys(["town", "customer"], "category"),
    **{"is_new": "boolean", "day": "date", "review": "text"},
}
WORDS = ["good", "Bad", "ÉTÉ", "été", "ΟΔΟΣ", "οδος", "İyi", "中文", "a", "x_1", "don't", "ok!"]


def create_table(row_count=400, seed=0):
    """Return a frame with each kind of column and missing values, and a score that uses all."""
    rng = np.random.default_rng(seed)
    town, customer = rng.integers(40, size=row_count), rng.permutation(row_count) % 300
    days, size = rng.uniform(0, 3000, row_count), rng.normal(size=row_count)
    reviews = [" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(row_count)]
    frame = pd.DataFrame(
        {
            "size": size,
            "serial": 1e9 + rng.normal(size=row_count),
            "count": rng.integers(-2, 3, row_count).astype(float),
            "empty": np.nan,
            "town": [f"Town {index}" for index in town],
            "customer": [f"c{index}" for index in customer],
            "is_new": pd.array(rng.random(row_count) < 0.5, "boolean"),
            "day": (pd.Timestamp("2019-01-01") + pd.to_timedelta(days, "D")).floor("s"),
            "review": reviews,
        }
    )
    score = size + town % 3 + (frame["serial"] - 1e9) + frame["count"].eq(0) + days / 2000
    score += frame["review"].str.count("good") + frame["is_new"].astype(float) + customer % 2
    for name in ("size", "town", "is_new", "day", "review"):
        frame[name] = frame[name].mask(rng.random(row_count) < 0.1)
    return frame, score.to_numpy()


def parse_table(frame, kinds=KINDS, missing=()):
    """Return the training features and the schema of `frame`."""
    kinds = {name: kinds[name] for name in frame.columns}
    options = ReadOptions(kinds=kinds, missing=missing)
    parsed = RawTable.from_frame(frame).parse_columns(list(kinds), options)
    return parsed.frame, Schema(kinds, parsed.formats, missing, missing_by_value=True)


def create_classes(score, class_count):
    return np.digitize(score, np.quantile(score, np.arange(1, class_count) / class_count))


def fit_pipeline(name, X, y, params=None, text=(), encoder_params=None):
    """Fit the family `name` as the command line does. Integers in `y` are classes."""
    task = "classification" if y.dtype.kind == "i" else "regression"
    family = get_family(name)
    pipeline = clone(build_pipeline(family, task, 0, text))
    pipeline[0].set_params(**encoder_params or {})
    sizes = {family.size_param: 12} if family.size_param else {}
    find_final_estimator(pipeline)[1].set_params(**sizes | (params or {}))
    return fit_estimator(pipeline, X, y, {}, 1, task == "regression" and name != "svc")


def fit_model(name, frame, y, params=None, encoder_params=None, **parse_options):
    X, schema = parse_table(frame, **parse_options)
    classes = np.array([*"abcd"][: y.max() + 1]) if y.dtype.kind == "i" else None
    return TableModel(
        fit_pipeline(name, X, y, params, schema.text, encoder_params), schema, classes
    )


def run_graph(path, frame):
    """Return the outputs of the ONNX file `path` by name, for the rows of `frame`."""
    session = onnxruntime.InferenceSession(path)
    inputs = {}
    for column in json.loads(session.get_modelmeta().custom_metadata_map["columns"]):
        values = frame[column["name"]]
        if column["kind"] == "date":
            clock_times = pd.to_datetime(values).dt.tz_localize(None)
            values = (clock_times - pd.Timestamp(0)).dt.total_seconds()
        dtype, missing = (object, "") if column["kind"] in ("category", "text") else (float, np.nan)
        inputs[column["name"]] = values.to_numpy(dtype, na_value=missing)[:, None]
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_exports(model, frame, path):
    """Export `model` to `path`, and assert that the file agrees with it on the rows of `frame`."""
    assert model.export_onnx(path) <= 1e-4
    outputs, expected = run_graph(path, frame), model.predict(frame)
    if not hasattr(model, "classes_"):
        tolerance = 1e-5 * np.std(expected) + 1e-12
        np.testing.assert_allclose(outputs.pop("prediction"), expected, rtol=0, atol=tolerance)
        assert outputs == {}
        return
    has_probabilities = hasattr(model, "predict_proba")
    scores = model.predict_proba(frame) if has_probabilities else model.decision_function(frame)
    name = "probabilities" if has_probabilities else "decision_function"
    np.testing.assert_allclose(outputs[name], np.c_[scores], rtol=1e-9, atol=1e-5)
    assert outputs["prediction"].tolist() == expected.tolist()
