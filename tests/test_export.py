"""Export of whole models: ensembles, decisions, stored files, refusals and the command."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier

from exports import (
    assert_exports,
    create_classes,
    create_table,
    fit_model,
    fit_pipeline,
    parse_table,
    run_graph,
)
from jaxhpo import AutoClassifier, AutoRegressor, load_model
from jaxhpo.ensemble.adjustment import Adjustment
from jaxhpo.ensemble.averaging import Averaged
from jaxhpo.ensemble.blend import Blend
from jaxhpo.storage.export import pipelines
from jaxhpo.storage.table_model import TableModel
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.target_transform import RegressionPipeline

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STORED = Path(__file__).with_name("stored")
STORED_MODELS = sorted(STORED.glob("*/*.skops"))
QUICK_STORED_MODELS = [STORED / "format3_blend/model.skops"]
FULL_FRAME, SCORE = create_table(200)
FRAME = FULL_FRAME[["size", "count", "town"]]
FEATURES, SCHEMA = parse_table(FRAME)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def read_metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def create_blend(class_count, **plan):
    """Return a blend in which one model of each member lacks the first of over two classes."""
    y = create_classes(SCORE, class_count)
    row_masks = np.arange(len(y)) % 2 == 0, (y > 0) | (class_count == 2)
    calibrations = {"svc": [1.5, 0.3, 0.5], "logistic_regression": [0.8, 0.2], "extra_trees": None}
    members = [
        {"model": name, "weight": weight, "margins": name == "svc", "calibration": calibration}
        for weight, (name, calibration) in enumerate(calibrations.items(), 1)
    ]
    models = [
        [fit_pipeline(name, FEATURES[rows], y[rows]) for rows in row_masks] for name in calibrations
    ]
    priors = np.arange(1, class_count + 1) / np.arange(class_count + 1).sum()
    plan |= {"members": members, "classes": list(range(class_count)), "shares": priors.tolist()}
    return Blend(models, plan | {"calibration": [1.2, -0.1], "shrinkage": 0.1})


@pytest.mark.parametrize(
    ("class_count", "decision"),
    [(2, {"positive": 0, "threshold": 0.3}), (3, {"tilt": 0.5})],
)
def test_blend_exports_with_its_calibration_and_decision(class_count, decision, path):
    labels = np.arange(class_count) * 4 + 1
    assert_exports(TableModel(create_blend(class_count, **decision), SCHEMA, labels), FRAME, path)


@pytest.mark.parametrize(
    ("name", "class_count", "settings"),
    [
        ("logistic_regression", 2, {"positive": 1, "threshold": 0.7}),
        ("logistic_regression", 3, {"adjustment": Adjustment([0.6, 0.3, 0.1], 0.3, 0.75)}),
        ("svc", 2, {"positive": 0, "threshold": 0.4}),
        ("svc", 3, {"adjustment": Adjustment([0.2, 0.5, 0.3], 1.0)}),
        ("svc", 3, {}),
        ("ridge", 0, {"adjustment": Adjustment(2.0, 0.3)}),
    ],
)
def test_average_exports_with_its_adjustment_and_threshold(name, class_count, settings, path):
    y = create_classes(SCORE, class_count) if class_count else SCORE
    models = [fit_pipeline(name, FEATURES[start::2], y[start::2]) for start in (0, 1)]
    labels = np.array([False, True] if class_count == 2 else [0.5, 1.5, 2.5])
    model = TableModel(Averaged(models), SCHEMA, labels if class_count else None, **settings)
    assert_exports(model, FRAME, path)


def test_members_share_the_tokenization_of_a_text(path):
    features, schema = parse_table(FULL_FRAME[["review"]])
    models = [
        fit_pipeline("xgboost", features[i::2], SCORE[i::2], text=schema.text) for i in (0, 1)
    ]
    TableModel(Averaged(models), schema).export_onnx(path)
    (loop,) = [node for node in onnx.load(path).graph.node if node.op_type == "Loop"]
    operators = [node.op_type for node in loop.attribute[0].g.node]
    assert (operators.count("MurmurHash3"), operators.count("TreeEnsemble")) == (1, 2)


def test_class_without_training_rows_gets_a_column_of_zeros(path):
    pipeline = fit_pipeline("xgboost", FEATURES, create_classes(SCORE, 2) * 2)
    assert_exports(TableModel(pipeline, SCHEMA, np.array(["a", "b", "c"])), FRAME, path)


def test_constant_model_exports_for_any_row_count(path):
    model = TableModel(Blend([], {"members": [], "classes": None, "centre": 0.1}), SCHEMA)
    assert_exports(model, FRAME, path)
    for row_count in (0, 1, 512, 513):
        assert run_graph(path, FRAME.iloc[[0] * row_count])["prediction"].shape == (row_count,)


@pytest.mark.extended
def test_target_transform_and_float32_sums_are_reproduced(path):
    frame = FULL_FRAME[["size", "town", "day"]]
    features, schema = parse_table(frame)
    steps = fit_pipeline("xgboost", features, SCORE, {"n_estimators": 200}).steps
    pipeline = RegressionPipeline(steps, log_scale=1e-30, trend_column="day")
    assert_exports(TableModel(pipeline.fit(features, np.exp(SCORE / 8)), schema), frame, path)


@pytest.mark.parametrize(
    "zone", ["Europe/Zurich", pytest.param("UTC+05:30", marks=pytest.mark.extended)]
)
def test_dates_are_read_in_the_training_zone(zone, path):
    rng = np.random.default_rng(0)
    times = pd.Series(pd.to_datetime(rng.integers(-2e9, 4e9, 2000), unit="s"))
    training = times.dt.tz_localize("UTC").dt.tz_convert(zone).to_frame("day")
    model = fit_model("ridge", training, rng.normal(size=len(times)))
    # Leap days, and the hours that Zurich's clocks skip and repeat.
    starts = ["2000-02-28", "2024-03-30", "2024-10-26", "2024-12-30", "2100-02-27"]
    ranges = [pd.date_range(start, periods=250, freq="17min").to_series() for start in starts]
    assert_exports(model, pd.concat([times, *ranges]).to_frame("day"), path)


def test_metadata_gives_the_unit_and_zone_of_each_input(path):
    times = [f"2024-03-{day:02} 10:00+0{day % 2 + 1}:00" for day in range(1, 21)]
    frame = pd.DataFrame({"day": times, "size": [f"{40 + index}%" for index in range(20)]})
    model = fit_model("ridge", frame, SCORE[:20])
    model.export_onnx(path)
    assert read_metadata(path)["columns"] == [
        {"name": "day", "kind": "date", "zone": "UTC"},
        {"name": "size", "kind": "number", "unit": "%"},
    ]
    inputs = pd.DataFrame({"day": pd.to_datetime(times, utc=True), "size": np.arange(40, 60) / 100})
    assert run_graph(path, inputs)["prediction"] == pytest.approx(model.predict(frame))


def test_missing_literals_and_other_cases_are_read_as_in_training(path):
    frame = FRAME.fillna({"town": "None"}).replace({"count": {2.0: -999.0}})
    model = fit_model("ridge", frame, SCORE, missing=("-999", "unknown"))
    towns = ["TOWN 3", "town 4", "unknown", "?", None, "None", "NA", "Nowhere"]
    assert_exports(model, frame[: len(towns) * 10].assign(town=towns * 10), path)


@pytest.mark.parametrize("ngrams", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_text_is_lowercased_and_tokenized_as_in_python(ngrams, path):
    rng = np.random.default_rng(0)
    alphabet = [*"abAB \n\t'._1\u00b2\u00a0\u00c9\u00e9\u0130\u0301\u0391\u03a3\u03a3\U0001f600?"]
    texts = ["".join(rng.choice(alphabet, rng.integers(12))) for _ in range(1000)]
    frame = pd.DataFrame({"review": [*texts, "ab " * 5000]})
    model = fit_model(
        "ridge", frame, rng.normal(size=len(frame)), encoder_params={"ngrams": ngrams}
    )
    assert_exports(model, frame, path)
    for text in ("", "a", "ab AB"):
        row = pd.DataFrame({"review": [text]})
        assert run_graph(path, row)["prediction"] == pytest.approx(model.predict(row), abs=1e-6)


@pytest.mark.parametrize(
    "model_path",
    [
        pytest.param(path, marks=() if path in QUICK_STORED_MODELS else pytest.mark.extended)
        for path in STORED_MODELS
    ],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_model_of_an_earlier_release_exports(model_path, path):
    rows_path = model_path.with_suffix(".csv")
    frame = pd.read_csv(rows_path if rows_path.exists() else STORED / "table.csv")
    assert_exports(load_model(model_path), frame, path)


@pytest.mark.extended
@pytest.mark.parametrize("estimator_class", [AutoClassifier, AutoRegressor])
def test_auto_estimator_exports(estimator_class, path):
    labels = np.array(["low", "mid", "top"])[create_classes(SCORE, 3)]
    y = labels if estimator_class is AutoClassifier else SCORE
    estimator = estimator_class(max_trials=6, cv=2, agent="random", n_jobs=1, random_state=0)
    assert_exports(estimator.fit(FULL_FRAME, y), FULL_FRAME, path)


def test_member_that_differs_is_named_and_no_file_changes(path, monkeypatch):
    convert = pipelines.CONVERTERS["extra_trees"]
    monkeypatch.setitem(pipelines.CONVERTERS, "extra_trees", lambda *args: convert(*args) + 0.01)
    path.write_text("previous")
    model = TableModel(create_blend(2, positive=1, threshold=0.5), SCHEMA, np.arange(2))
    with pytest.raises(JaxhpoError, match=r"member 3 \(extra_trees\): it would differ by 0.01"):
        model.export_onnx(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["previous"]


def test_verification_detects_a_threshold_that_is_off_by_one_bit(path, monkeypatch):
    from jaxhpo.storage.export import xgboost

    def read_inclusive_tree(*args, read_tree=xgboost._read_tree):
        tree = read_tree(*args)
        return tree._replace(thresholds=np.nextafter(tree.thresholds, np.inf))

    monkeypatch.setattr(xgboost, "_read_tree", read_inclusive_tree)
    with pytest.raises(JaxhpoError, match="would differ"):
        fit_model("xgboost", FRAME[["size"]], SCORE).export_onnx(path)


def test_unsupported_member_and_reserved_column_name_are_refused(path):
    y = create_classes(SCORE, 2)
    models = [fit_pipeline("logistic_regression", FEATURES, y) for _ in range(2)]
    models[1].set_params(model=KNeighborsClassifier()).fit(FEATURES, y)
    with pytest.raises(JaxhpoError, match="member 2: KNeighborsClassifier is not supported"):
        TableModel(Averaged(models), SCHEMA, np.arange(2)).export_onnx(path)
    frame = pd.DataFrame({"prediction": SCORE})
    with pytest.raises(JaxhpoError, match="the column 'prediction'"):
        fit_model("ridge", frame, SCORE, kinds={"prediction": "number"}).export_onnx(path)
    assert not path.exists()


@pytest.mark.extended
def test_inputs_keep_any_column_name(path):
    frame = FRAME.set_axis(["0", "a.b", "größe / m²"], axis=1)
    kinds = dict(zip(frame.columns, SCHEMA.kinds.values(), strict=True))
    assert_exports(fit_model("ridge", frame, SCORE, kinds=kinds), frame, path)


def test_missing_extra_is_explained(path, monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxhpo.storage.export.writer", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(JaxhpoError, match=r"needs onnx: install jaxhpo with its \[onnx\] extra"):
        TableModel(None, SCHEMA).export_onnx(path)


def test_command_writes_a_file_that_needs_only_onnxruntime_and_numpy(jaxhpo, script, path):
    study = shutil.copytree(STORED / "format4", path.parent / "study")
    assert jaxhpo("export", study, "--out", path).stdout.startswith(f"Wrote {path}")
    assert "must be a new file" in jaxhpo("export", study, "--out", path).stderr
    onnx.checker.check_model(path, full_check=True)
    metadata = read_metadata(path)
    assert metadata["labels"] == ["no", "yes"]
    assert [column["kind"] for column in metadata["columns"]] == ["date", "number", "category"]
    assert {"jaxhpo", "onnxruntime", "xgboost"} <= metadata["versions"].keys()
    output = script(f"""
        import sys

        class ImportFilter:
            def find_spec(self, name, path, target=None):
                if name.split(".")[0] not in {{"numpy", "onnxruntime", *sys.stdlib_module_names}}:
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, ImportFilter())
        import onnxruntime

        row = {{"day": [[1721865600.0]], "price": [[54.4]], "shelf": [["c"]]}}
        labels, probabilities = onnxruntime.InferenceSession({str(path)!r}).run(None, row)
        print(labels[0], probabilities[0, 1])
    """)
    expected = pd.read_csv(study / "predictions.csv").iloc[0]
    label, probability = output.split()
    assert label == expected["prediction"]
    assert float(probability) == pytest.approx(expected["proba_yes"], abs=1e-5)
