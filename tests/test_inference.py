"""Predictions from dicts, and from plain arrays between a pipeline's steps."""

import gc
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from jaxhpo import AutoRegressor
from jaxhpo.ensemble.inference import compute_output
from jaxhpo.io.dataset import Roles, build_dataset
from jaxhpo.storage.table_model import TableModel
from jaxhpo_envs.caching import IdentityCache
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.models import fit_estimator
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.preprocessing.numeric_features import extract_date_features
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions

ROW_COUNT = 90
# For each column, values that are valid or give a warning, and then one that is invalid.
CELLS = {
    "age": [41, 41.5, "41", " 41.5 ", "1,200", None, np.nan, "NA", "", 10**6, 2**63, True, "old"],
    "town": ["Bern", "BERN", " Bern ", "Oslo", "None", "?", "", None, np.nan, 7, 7.0, ["Bern"]],
    "zip": ["01234", 1234, 1234.0, "1234", None, -1, 2**63 + 1, 2.0**60],
    "member": [True, False, "yes", "No", 1, 0, None, np.True_, "perhaps"],
    "joined": [
        *("2021-03-04", "2021-03-04T05:06:07+02:00", "25/03/2021", "4 March 21", None, 20210304),
        *(pd.Timestamp("2021-03-04"), pd.Timestamp("2021-03-04", tz="Asia/Tokyo"), "soon"),
    ],
}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    columns = {
        "age": rng.normal(40, 9, ROW_COUNT),
        "town": rng.choice(["Bern", "Chur", "None", "7"], ROW_COUNT),
        "zip": rng.choice(["01234", "04321", str(2**63 + 1)], ROW_COUNT),
        "member": rng.random(ROW_COUNT) < 0.5,
        "joined": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=ROW_COUNT), "D"),
    }
    frame = pd.DataFrame(columns)
    return frame.assign(y=frame["age"] + 9 * (frame["town"] == "Bern") + 5 * frame["member"])


def fit_model(frame, family_name, class_count=0, **params):
    options = ReadOptions(kinds={"zip": "category"})
    dataset = build_dataset(RawTable.from_frame(frame), Roles("y"), options)
    task = "classification" if class_count else "regression"
    pipeline = build_pipeline(get_family(family_name), task, 0)
    pipeline[-1].set_params(**params)
    # Labels from 1, and a rescaled target, need the wrappers of the final estimator.
    y = 1 + pd.qcut(dataset.y, class_count, labels=False) if class_count else dataset.y
    rescales = not class_count and family_name != "svc"
    return TableModel(fit_estimator(pipeline, dataset.X, y, {}, 1, rescales), dataset.schema)


def capture_outcome(predict, X):
    """Return the predictions or the error message, and the messages of any warnings."""
    with warnings.catch_warnings(record=True, action="always") as records:
        try:
            result = predict(X).tolist()
        except JaxhpoError as error:
            result = str(error)
    # The garbage collector can add a `ResourceWarning` of another test.
    user_records = [record for record in records if record.category is not ResourceWarning]
    return result, [(str(record.message), record.filename) for record in user_records]


def test_records_give_the_results_warnings_and_errors_of_their_dataframe(frame):
    model, rng, outcomes = fit_model(frame, "ridge"), np.random.default_rng(0), []
    for _ in range(150):
        records = frame.sample(rng.integers(1, 4), random_state=rng).to_dict("records")
        for name in rng.choice(list(CELLS), 2):
            for record in records:
                record[name] = CELLS[name][rng.integers(len(CELLS[name]))]
        if rng.random() < 0.2:
            del records[0][rng.choice(list(CELLS))]
        records[-1]["extra"] = {"nested": [1]}
        outcomes.append(capture_outcome(model.predict, pd.DataFrame(records)))
        rows = records if len(records) > 1 else records[0]
        assert capture_outcome(model.predict, rows) == outcomes[-1], records
    assert 20 < sum(isinstance(result, str) for result, _ in outcomes) < 130
    assert sum(bool(messages) for _, messages in outcomes) > 20


def test_dict_of_columns_is_refused(frame):
    with pytest.raises(JaxhpoError, match="A dict is one row"):
        fit_model(frame, "ridge").predict(frame.to_dict("list"))


@pytest.mark.parametrize("labels", [["a", "b"], [2020, 2021]])
def test_auto_estimator_takes_records(frame, labels):
    X = frame[["age", "town"]].set_axis(labels, axis=1)
    auto = AutoRegressor(["ridge"], cv=2, max_trials=1, n_jobs=1).fit(X, frame["y"])
    records = X[labels[::-1]].to_dict("records")
    np.testing.assert_array_equal(auto.predict(records), auto.predict(X))
    np.testing.assert_allclose(auto.predict(records[0]), auto.predict(X)[:1])


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize(
    ("family_name", "params"),
    [
        ("xgboost", {"n_estimators": 5}),
        ("lightgbm", {"n_estimators": 5, "min_child_samples": 3, "min_data_per_group": 3}),
        ("hist_gradient_boosting", {"max_iter": 3}),
        ("extra_trees", {"n_estimators": 5}),
        ("svc", {}),
        ("linear", {}),
    ],
)
def test_outputs_equal_those_of_the_pipeline(frame, family_name, params, class_count):
    if family_name == "linear":
        family_name = "logistic_regression" if class_count else "ridge"
    model = fit_model(frame, family_name, class_count, **params)
    rows = frame[:30].astype({"age": object})
    rows.loc[:3, ["age", "joined", "zip"]], rows.loc[3:5, "town"] = None, "Oslo"
    with warnings.catch_warnings(action="ignore"):
        table = model.read(RawTable.from_rows(rows.to_dict("records")), ReadOptions())
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(model.estimator, method):
            expected = getattr(model.estimator, method)(table.frame)
            actual = compute_output(model.estimator, method, table)
            np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9, strict=True)


def test_other_xgboost_objectives_use_the_estimators_method(frame):
    model = fit_model(frame, "xgboost", 3, n_estimators=5, objective="multi:softmax")
    table = model.read(RawTable.from_frame(frame), ReadOptions())
    actual = compute_output(model.estimator, "predict_proba", table)
    np.testing.assert_array_equal(actual, model.estimator.predict_proba(table.frame))


def test_lookups_are_not_pickled_and_follow_a_new_fit(frame):
    X = frame[["town", "zip"]].assign(id=np.arange(ROW_COUNT).astype(str))
    encoder = TableEncoder("scaled", "regression", statistics="pairs").fit(X, frame["y"])
    size = len(pickle.dumps(encoder))
    encoder.transform(X.assign(town="BERN"))
    assert len(pickle.dumps(encoder)) == size
    other = X[:50].assign(id=X["id"][:50] + "x", town=X["town"][:50] + "x")
    expected = clone(encoder).fit(other, frame["y"][:50]).transform(other)
    np.testing.assert_array_equal(encoder.fit(other, frame["y"][:50]).transform(other), expected)


def test_cached_value_is_freed_with_its_key():
    cache, key, freed = IdentityCache(), np.zeros(1), []
    value_type = type("Value", (), {"__del__": lambda _: freed.append(True)})
    assert cache.get(key, lambda _: value_type()) is cache.get(key, lambda _: None)
    del key
    gc.collect(0)
    assert freed


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_date_features_equal_those_of_pandas(unit):
    nanoseconds = np.random.default_rng(0).integers(-(2**62), 2**62, 500)
    times = pd.Series([*pd.to_datetime(nanoseconds), pd.NaT]).dt.as_unit(unit)
    days, parts = (times - pd.Timestamp(2000, 1, 1)) / pd.Timedelta(days=1), times.dt
    hours = parts.hour + parts.minute / 60
    expected = np.column_stack([days, parts.day_of_year, parts.day, parts.day_of_week, hours])
    np.testing.assert_array_equal(extract_date_features(times.to_numpy()), expected)
