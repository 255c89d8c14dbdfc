"""Predictions do not depend on the order, spelling or dtype of columns that mean the same."""

import decimal
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from jaxhpo import AutoRegressor, JaxhpoError, SearchCV, TableEncoder, load_model

pytestmark = pytest.mark.slow

ROW_COUNT = 120
ZONE = "Europe/Berlin"
OPTIONS = {"cv": 2, "n_jobs": 1, "agent": "grid", "random_state": 0}
ESTIMATOR_NAMES = ["Auto", "SearchCV", "TableEncoder"]
WORDS = ["quick", "slow", "kind", "rude", "cheap", "late", "clean"]


def cast(dtype):
    return lambda column: column.astype(dtype)


def to_arrow(arrow_type):
    return lambda column: pd.Series(
        pd.arrays.ArrowExtensionArray(pa.array(column).cast(arrow_type))
    )


def map_values(function):
    return lambda column: column.astype(object).map(function, na_action="ignore")


def to_objects(column):
    return column.astype(object).where(column.notna(), None)


def to_decimals(column):
    return to_objects(map_values(lambda value: decimal.Decimal(f"{value:.2f}"))(column))


def reverse_categories(column):
    return pd.Series(pd.Categorical(column, [*sorted(set(column.dropna()))[::-1], "unused"]))


def read_with_pandas(column):
    return pd.read_csv(io.StringIO(column.to_frame().assign(other=1).to_csv())).iloc[:, 1]


STRING_DTYPES = [
    *map(cast, ["category", "string", "string[python]"]),
    *(to_objects, to_arrow(pa.string()), to_arrow(pa.large_string()), read_with_pandas),
]
# For each column, conversions that keep its meaning.
CONVERSIONS = {
    "price": [
        *map(cast, ["float32", "Float64", "double[pyarrow]", "category", "str"]),
        *(to_objects, to_decimals, cast(pd.SparseDtype(float)), map_values("{:.2f}".format)),
        lambda column: to_decimals(column).astype(pd.ArrowDtype(pa.decimal128(8, 2))),
    ],
    "units": list(
        map(cast, ["int8", "uint64", "Int64", "int64[pyarrow]", float, object, "str", "category"])
    ),
    "is member": [
        *map(cast, ["boolean", "bool[pyarrow]", int, float, object, "str", "category"]),
        map_values({True: "yes", False: "no"}.get),
    ],
    "city": [
        *STRING_DTYPES,
        *(reverse_categories, map_values(str.upper), map_values(" {} ".format)),
        lambda column: pd.Series(
            pd.arrays.ArrowExtensionArray(pa.array(column).dictionary_encode())
        ),
        lambda column: column.fillna("NA"),
    ],
    "garage": [*STRING_DTYPES, reverse_categories],
    "zip": [
        *STRING_DTYPES,
        cast(int),
        cast(float),
        lambda column: column.astype(int).astype("category"),
    ],
    "day": [
        *map(cast, ["datetime64[s]", "datetime64[ns]", "str", "category", object]),
        *(to_arrow(pa.date32()), to_arrow(pa.timestamp("ms"))),
        lambda column: column.dt.date,
        lambda column: column.dt.to_period("D"),
        lambda column: column.dt.strftime("%d %b %Y"),
    ],
    "local time": [
        cast("str"),
        lambda column: column.dt.tz_localize(ZONE),
        lambda column: column.dt.tz_localize(ZONE).astype("str"),
        lambda column: column.dt.tz_localize(ZONE).astype(object),
        lambda column: column.dt.tz_localize(ZONE).astype("category"),
        lambda column: column.dt.strftime("%Y-%m-%dT%H:%M:%S-0330"),
    ],
    "zoned time": [
        *(cast("str"), cast(object), to_arrow(pa.timestamp("us", "Asia/Tokyo"))),
        lambda column: column.dt.tz_convert("UTC"),
        lambda column: column.dt.tz_localize(None),
        lambda column: column.dt.tz_localize(None).astype("str"),
    ],
    "wait": [cast("timedelta64[s]"), cast(object), to_arrow(pa.duration("ms"))],
    "review": [*STRING_DTYPES, map_values(str.upper)],
}


@pytest.fixture(scope="module")
def orders():
    rng = np.random.default_rng(0)

    def draw_times(hours):
        days = pd.to_timedelta(rng.integers(300, size=ROW_COUNT), "D")
        return pd.Timestamp(2024, 1, 1) + days + pd.to_timedelta(rng.choice(hours, ROW_COUNT), "h")

    X = pd.DataFrame(
        {
            "price": np.where(
                np.arange(ROW_COUNT) % 9, rng.integers(400, size=ROW_COUNT) / 4, np.nan
            ),
            "units": rng.integers(20, size=ROW_COUNT),
            "is member": rng.random(ROW_COUNT) < 0.5,
            "city": rng.choice(["Oslo", "Köln", None], ROW_COUNT),
            "garage": rng.choice(["None", "Single", "Double"], ROW_COUNT),
            "zip": rng.choice(["01234", "20095", "08001"], ROW_COUNT),
            "day": draw_times([0]),
            "local time": draw_times(range(6, 24)),
            "zoned time": draw_times(range(6, 24)).tz_localize(ZONE),
            "wait": pd.to_timedelta(rng.integers(90, size=ROW_COUNT), "h"),
            "review": [" ".join(rng.choice(WORDS, 5)) for _ in range(ROW_COUNT)],
        }
    )
    y = X["units"] + 9 * (X["garage"] == "None") + X["zoned time"].dt.hour
    return X, y + rng.normal(size=ROW_COUNT)


@pytest.fixture(scope="module")
def models(orders, jaxhpo, tmp_path_factory):
    """Linear models, whose predictions any change in a feature moves."""
    (X, y), directory = orders, tmp_path_factory.mktemp("orders")
    X.assign(y=y).to_parquet(directory / "orders.parquet")
    options = "--model", "ridge", "--agent", "grid", "--max-trials", 1, "--cv", 2
    result = jaxhpo("run", directory / "orders.parquet", "--out", directory / "study", *options)
    assert result.exit_code == 0, result.stderr
    fitted = {name: build_model(name, ("review",)).fit(X, y) for name in ESTIMATOR_NAMES}
    return fitted | {"load_model": load_model(directory / "study")}


def build_model(name, text=()):
    if name == "Auto":
        return AutoRegressor([(Ridge(), {})], **OPTIONS)
    if name == "SearchCV":
        return SearchCV(Ridge(), {}, **OPTIONS)
    return make_pipeline(TableEncoder("scaled", "regression", text), Ridge())


def draw_variant(X, seed):
    """Return `X` with other dtypes, column names, column order and index, and the row order."""
    rng = np.random.default_rng(seed)
    columns = {"unused": np.arange(len(X))}
    for name, conversions in CONVERSIONS.items():
        spelling = rng.choice([name, name.upper(), f" {name.title()} "])
        columns[str(spelling)] = conversions[seed % len(conversions)](X[name])
    rows = rng.permutation(len(X))[: rng.choice([1, 5, len(X)])]
    return pd.DataFrame(columns).iloc[rows, rng.permutation(len(columns))], rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["load_model", *ESTIMATOR_NAMES])
def test_equivalent_frames_get_the_same_predictions(models, orders, name):
    model, X = models[name], orders[0]
    expected = model.predict(X)
    for seed in range(max(map(len, CONVERSIONS.values()))):
        variant, rows = draw_variant(X, seed)
        np.testing.assert_allclose(model.predict(variant), expected[rows], 1e-6, err_msg=f"{seed=}")
    for table in (pa.table(X), pytest.importorskip("polars").from_pandas(X)):
        np.testing.assert_allclose(model.predict(table), expected, 1e-6)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize(
    "labels",
    [
        pd.Index([2021, 2022, 2023]),
        pd.MultiIndex.from_tuples([("sales", 1), ("sales", 2), ("shop", "")]),
    ],
    ids=["years", "multi"],
)
def test_labels_that_are_not_strings_are_matched_by_name(orders, name, labels):
    X, y = orders[0][["price", "units", "garage"]].set_axis(labels, axis=1), orders[1]
    model = build_model(name).fit(X, y)
    expected = model.predict(X)
    np.testing.assert_allclose(model.predict(X.iloc[:, [1, 0, 2]]), expected)
    np.testing.assert_allclose(
        model.predict(X.set_axis(map(str, labels), axis=1).iloc[:, ::-1]), expected
    )
    with pytest.raises(JaxhpoError, match="lacks columns"):
        model.predict(X.iloc[:, 1:])


@pytest.mark.parametrize("kinds", [None, "auto"])
@pytest.mark.parametrize(
    "convert", [pa.table, lambda X: pa.table(X).to_pandas(types_mapper=pd.ArrowDtype)]
)
def test_decimals_are_numbers(orders, kinds, convert):
    X = orders[0][["price"]]
    encoded = TableEncoder(kinds=kinds).fit_transform(convert(X.apply(to_decimals)))
    np.testing.assert_array_equal(encoded, X)


@pytest.mark.parametrize("name", ["load_model", "Auto", "SearchCV"])
def test_missing_values_in_a_complete_column_are_reported(models, orders, name):
    X = orders[0].assign(**orders[0][["units", "zip", "day"]].shift(2))
    with pytest.warns(UserWarning, match=r"had none: 'units' in 2 of 120 rows, 'zip'.*'day'"):
        models[name].predict(X)
