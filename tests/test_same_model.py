"""How a table is written changes neither its model nor its predictions."""

import html
import io
import json
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from sklearn.metrics import recall_score

from jaxhpo import JaxhpoError, load_model, load_rows
from jaxhpo.storage.database import Study

pytestmark = pytest.mark.slow

QUICK_OPTIONS = "--max-trials", 1, "--cv", "holdout", "--json"


@pytest.fixture(scope="module")
def flats():
    rng, row_count = np.random.default_rng(0), 300
    frame = pd.DataFrame(
        {
            "ratio": rng.uniform(1, 3, row_count).round(3),
            "day": pd.Timestamp(2023, 1, 1) + pd.to_timedelta(rng.integers(0, 365, row_count), "D"),
            "city": rng.choice(["Zürich", "Köln", "bern"], row_count),
            "member": rng.choice(["Yes", "No"], row_count),
            "rate": rng.integers(10, 90, row_count) / 100,
            "code": rng.choice(10**18 + np.arange(3), row_count),
        }
    )
    price = 200 * frame["ratio"] + frame["day"].dt.day_of_year + 300 * frame["rate"]
    price += 150 * (frame["city"] == "Zürich") + 50 * (frame["member"] == "Yes")
    return frame.assign(price=(price + 40 * (frame["code"] % 10)).round(1))


def format_percentages(frame):
    return frame.assign(rate=[f"{100 * rate:.0f}%" for rate in frame["rate"]])


GERMAN_CSV_OPTIONS = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y"}


@pytest.fixture
def run_study(jaxhpo, tmp_path):
    def run_study(frame, *options, **csv_options):
        frame.to_csv(tmp_path / "train.csv", index=False, **csv_options)
        result = jaxhpo("run", tmp_path / "train.csv", *QUICK_OPTIONS, *options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout) | {"stderr": result.stderr}

    return run_study


@pytest.mark.parametrize(
    ("model", "seed", "unit", "offset"),
    [("xgboost", 0, 1e-9, 0), ("random_forest", 1, 1e25, 0), ("xgboost", 2, 1, 1e9)],
)
def test_any_spelling_unit_and_row_order_gives_the_same_model(
    run_study, flats, model, seed, unit, offset
):
    expected = load_model(run_study(flats, "--model", model)["study"]).predict(flats)
    other = format_percentages(flats).assign(
        ratio=flats["ratio"] * unit + offset,
        price=flats["price"] * unit + offset,
        city=flats["city"].str.upper().str.normalize("NFD"),
        member=flats["member"].mask(flats.index % 3 == 0, flats["member"].str.lower()),
    )
    report = run_study(
        other.sample(frac=1, random_state=seed), "--model", model, **GERMAN_CSV_OPTIONS
    )
    actual = (load_model(report["study"]).predict(other) - offset) / unit
    # Rounding can break a few ties between splits the other way.
    assert np.abs(actual - expected).mean() < 0.005 * expected.std()
    assert np.corrcoef(actual, flats["price"])[0, 1] > 0.9


def test_a_new_file_is_parsed_with_the_training_formats(run_study, jaxhpo, flats, tmp_path):
    study_directory = run_study(format_percentages(flats), **GERMAN_CSV_OPTIONS)["study"]
    new = flats[flats["day"].dt.day <= 12].head(2).assign(ratio=[1.125, 2.875], city="Zürich")
    expected = load_model(study_directory).predict(new.assign(rate=format_percentages(new)["rate"]))

    def predict(frame, **csv_options):
        frame.to_csv(tmp_path / "new.csv", index=False, **csv_options)
        result = jaxhpo("predict", study_directory, tmp_path / "new.csv")
        assert result.exit_code == 0, result.stderr
        return pd.read_csv(io.StringIO(result.stdout))["prediction"].to_numpy(), result.stderr

    decomposed = unicodedata.normalize("NFD", "ZÜRICH")
    for frame, csv_options in [
        (format_percentages(new), GERMAN_CSV_OPTIONS),
        (format_percentages(new), {"date_format": "%d/%m/%y"}),
        (format_percentages(new), {"sep": ";"}),
        (format_percentages(new), {"decimal": ","}),
        (
            format_percentages(new).assign(city=decomposed, member=new["member"] == "Yes"),
            GERMAN_CSV_OPTIONS,
        ),
        (format_percentages(new).assign(day=(new["day"] - pd.Timestamp(1899, 12, 30)).dt.days), {}),
        (format_percentages(new).rename(columns=str.upper), {}),
    ]:
        actual, stderr = predict(frame, **csv_options)
        assert (actual.tolist(), stderr) == (pytest.approx(expected), "")
    for rates in (new["rate"], (100 * new["rate"]).round()):
        actual, stderr = predict(new.assign(rate=rates))
        assert actual == pytest.approx(expected)
        assert "'rate' has changed its form" in stderr
    assert "'ratio' has changed its scale" in predict(format_percentages(new).assign(ratio=2000))[1]
    assert (
        "in 1 of 2 rows, such as 'Rome'"
        in predict(format_percentages(new).assign(city=["Rome", "Bern"]))[1]
    )

    with_missing = pd.concat([format_percentages(new)] * 2, ignore_index=True).astype(
        {"code": "Int64"}
    )
    with_missing.loc[3, "code"] = None
    table = pa.Table.from_pandas(with_missing).replace_schema_metadata()
    pyarrow.parquet.write_table(table, tmp_path / "new.parquet")
    output = pd.read_csv(
        io.StringIO(jaxhpo("predict", study_directory, tmp_path / "new.parquet").stdout)
    )
    assert output["prediction"][:2].tolist() == pytest.approx(expected)
    assert load_model(study_directory).predict(table)[:2] == pytest.approx(expected)
    with pytest.raises(JaxhpoError, match="lost digits"):
        load_model(study_directory).predict(table.to_pandas())


def test_the_positive_class_defaults_to_the_rarer_one(run_study, flats):
    frame = flats.assign(price=np.where(flats["price"] > 1000, "churned", "stayed"))
    for options, positive in [((), "churned"), (("--positive", "stayed"), "stayed")]:
        report = run_study(frame, "--metric", "recall", *options)
        with Study.open(Path(report["study"])) as study:
            test = frame.iloc[study.read_arrays("test_split")["1"]]
        actual = load_model(report["study"]).predict(test)
        assert report["test_score"] == recall_score(test["price"], actual, pos_label=positive)
        assert report["positive"] == positive
        assert f"positive class is {positive!r}" in report["stderr"]


def test_the_metric_determines_the_task(run_study, flats):
    report = run_study(flats.assign(price=flats["price"] // 100), "--metric", "mae")
    assert (report["task"], report["metric"]) == ("regression", "neg_mean_absolute_error")


@pytest.mark.parametrize("model", ["xgboost", "svc"])
def test_the_reports_code_gives_the_saved_model(run_study, jaxhpo, flats, tmp_path, model):
    frame = flats.assign(weight=1 + flats.index % 3)
    study_directory = run_study(frame, "--model", model, "--weight", "weight", "--target", "price")[
        "study"
    ]
    page = Path(jaxhpo("report", study_directory).stdout.strip()).read_text()
    code = re.search(r'<pre id="code">(.*?)</pre>', page, re.DOTALL)[1]
    exec(html.unescape(code), namespace := {})
    X, y, weights = load_rows(study_directory)
    raw = pd.read_csv(tmp_path / "train.csv")
    for rows in (X, raw.loc[X.index]):
        rebuilt = namespace["model"].fit(rows, y, model__sample_weight=weights)
        np.testing.assert_allclose(
            rebuilt.predict(raw), load_model(study_directory).predict(raw), 1e-6
        )
