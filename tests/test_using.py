"""After the search: thresholds, intervals, copied columns, scores on a new file, and drift."""

import io
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import (
    balanced_accuracy_score,
    f1_score,
    fbeta_score,
    make_scorer,
    root_mean_squared_error,
)

from jaxhpo import JaxhpoError, TableEncoder, load_model, load_trials
from jaxhpo.ensemble.intervals import Residuals
from jaxhpo.search.progress import Progress
from jaxhpo.storage.database import Study
from jaxhpo.storage.table_model import TableModel
from jaxhpo.tables import importance
from jaxhpo.tables.drift import compute_profile, find_drifted_columns
from jaxhpo_envs.scoring.decisions import DecisionTuner
from jaxhpo_envs.scoring.scorers import Scoring

STORED_DIRECTORY = Path(__file__).with_name("stored")
QUICK_OPTIONS = "--max-trials", 2, "--cv", 2, "--agent", "random", "--json"
CHURN_OPTIONS = "--target", "status", "--drop", "spend"
SPEND_OPTIONS = "--target", "spend", "--drop", "status", "--drop", "weight"


def make_customers(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"{index:06}" for index in rng.permutation(row_count)],
            "calls": rng.normal(size=row_count).round(3),
            "noise": rng.normal(size=row_count).round(3),
            "plan": rng.choice(["basic", "plus", "pro"], row_count),
            "weight": rng.integers(1, 4, row_count),
        }
    )
    churns = rng.random(row_count) < expit(1.3 * frame["calls"] - 2.6)
    spend = np.exp(3 + frame["calls"] / 2 + rng.normal(size=row_count) / 4).round(2)
    return frame.assign(spend=spend, status=np.where(churns, "churned", "stayed"))


@pytest.fixture(scope="module")
def training_table():
    return make_customers(1500, 0)


@pytest.fixture(scope="module")
def new_table():
    return make_customers(3000, 1)


@pytest.fixture
def run_study(jaxhpo, training_table, new_table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_table.to_csv("later.csv", index=False)

    def run_study(*options, table=training_table):
        table.to_csv("past.csv", index=False)
        result = jaxhpo("run", "past.csv", *QUICK_OPTIONS, *options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_study


def get_test_rows(report):
    with Study.open(Path(report["study"])) as study:
        return study.read_arrays("test_split")["1"]


def parse_predictions(result):
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout), dtype={"id": str})


def delete_model_and_predictions(study_directory):
    Path(study_directory, "model.skops").unlink()
    with (
        Study.open(Path(study_directory), writable=True) as study,
        study.open_transaction() as connection,
    ):
        connection.execute("DELETE FROM predictions")


@pytest.fixture(scope="module")
def calibrated():
    rng = np.random.default_rng(0)
    probability = expit(1.5 * rng.normal(size=20_000) - 2.8)
    return (rng.random(len(probability)) < probability).astype(int), np.column_stack(
        [1 - probability, probability]
    )


def tune_threshold(spec, y, probabilities, weights=None, positive=1):
    tuner = DecisionTuner(Scoring.parse(spec, positive=positive), np.arange(2), None)
    return (
        tuner.choose([tuner.summarize(probabilities, y, weights)])[0] if tuner.is_tunable else 0.5
    )


def test_tuned_thresholds_match_their_theoretical_values(calibrated):
    y, probabilities = calibrated
    assert tune_threshold("balanced_accuracy", y, probabilities) == pytest.approx(
        y.mean(), abs=0.03
    )
    best = tune_threshold("f1", y, probabilities)
    assert best == pytest.approx(f1_score(y, probabilities[:, 1] >= best) / 2, abs=0.04)
    assert tune_threshold("f1", 1 - y, probabilities[:, ::-1], positive=0) == best
    assert tune_threshold("accuracy", y, probabilities, 1 + 3.0 * y) == pytest.approx(0.2, abs=0.04)
    unweighted = make_scorer(lambda y, labels: fbeta_score(y, labels, beta=3))
    assert tune_threshold(unweighted, y[:3000], probabilities[:3000]) < 0.12


@pytest.mark.parametrize(
    "metric", ["recall", "precision", "precision_macro", "roc_auc", "neg_log_loss", "accuracy"]
)
def test_threshold_is_default_if_tuning_is_degenerate_or_insignificant(calibrated, metric):
    assert tune_threshold(metric, *calibrated) == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("models", [["xgboost", "--ensemble", 2], ["svc", "--model", "xgboost"]])
def test_the_threshold_is_in_the_model_and_in_every_score(
    run_study, jaxhpo, training_table, new_table, models
):
    report = run_study(*CHURN_OPTIONS, "--metric", "f1", "--weight", "weight", "--model", *models)
    study_directory, test = report["study"], training_table.iloc[get_test_rows(report)]
    model = load_model(study_directory)

    def compute_f1(rows, labels):
        return f1_score(rows["status"], labels, pos_label="churned", sample_weight=rows["weight"])

    assert model.threshold == report["threshold"] < 0.4
    assert compute_f1(test, model.predict(test)) == pytest.approx(report["test_score"])
    output = parse_predictions(jaxhpo("predict", study_directory, "later.csv", "--proba"))
    is_flagged = output["proba_churned"] >= report["threshold"]
    assert is_flagged.equals(output["prediction"] == "churned")
    score = json.loads(jaxhpo("score", study_directory, "later.csv", "--json").stdout)
    assert score["score"] == pytest.approx(compute_f1(new_table, output["prediction"]))
    assert score["interval"][0] < score["score"] < score["interval"][1]
    assert (score["metric"], score["test_score"]) == ("f1", report["test_score"])
    default = parse_predictions(jaxhpo("predict", study_directory, "later.csv", "--threshold", 0.5))
    assert score["score"] > compute_f1(new_table, default["prediction"]) + 0.05

    delete_model_and_predictions(study_directory)
    resumed = json.loads(jaxhpo("resume", study_directory, "--json").stdout)
    assert (resumed["threshold"], resumed["test_score"]) == (
        report["threshold"],
        report["test_score"],
    )


@pytest.mark.slow
def test_margin_threshold_is_independent_of_the_test_rows(run_study, training_table, new_table):
    Path("plain.toml").write_text("C = [0.05]\nkernel = ['linear']")
    options = *CHURN_OPTIONS, "--model", "svc", "--space", "plain.toml", "--time", "day"
    table, new_table = (
        frame.assign(day=np.arange(len(frame)) % 1500, status=frame["spend"] > 40)
        for frame in (training_table, new_table)
    )
    report = run_study(*options, table=table)
    assert report["threshold_valid_score"] == report["valid_score"]
    assert report["valid_score"] == pytest.approx(load_trials(report["study"])["score"].max())
    labels = load_model(report["study"]).predict(new_table)
    assert balanced_accuracy_score(new_table["status"], labels) > 0.8
    table.loc[get_test_rows(report), "calls"] *= -1
    assert run_study(*options, table=table)["threshold"] == report["threshold"]


@pytest.mark.slow
def test_a_fixed_threshold_applies_to_trial_scores(run_study, jaxhpo):
    options = *CHURN_OPTIONS, "--model", "logistic_regression", "--metric", "recall"
    default, fixed = run_study(*options), run_study(*options, "--threshold", 0.05)
    assert (default["threshold"], fixed["threshold"]) == (0.5, 0.05)
    for key in ("default_valid_score", "default_test_score"):
        assert default[key] < 0.4 and fixed[key] > 0.7
    assert fixed["test_score"] > max(default["test_score"], 0.7)
    assert load_trials(fixed["study"])["score"].min() > 0.7
    assert "two classes" in jaxhpo("run", "past.csv", *SPEND_OPTIONS, "--threshold", 0.3).stderr
    assert jaxhpo("run", "past.csv", "--threshold", "nan").exit_code == 2
    assert (
        "for regression" in jaxhpo("predict", fixed["study"], "later.csv", "--interval", 0.9).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("models", [["xgboost"], ["ridge", "--model", "xgboost"]])
def test_interval_coverage_matches_the_level(run_study, jaxhpo, training_table, new_table, models):
    report = run_study(*SPEND_OPTIONS, "--cv", 4, "--model", *models)
    study_directory = report["study"]
    output = parse_predictions(jaxhpo("predict", study_directory, "later.csv", "--interval", 0.9))
    assert list(output) == ["prediction", "low", "high"]
    is_covered = new_table["spend"].between(output["low"], output["high"])
    assert is_covered.mean() == pytest.approx(0.9, abs=0.035)
    assert is_covered[new_table["calls"] > 0.5].mean() > 0.8
    score = json.loads(jaxhpo("score", study_directory, "later.csv", "--json").stdout)
    assert -score["score"] == pytest.approx(
        root_mean_squared_error(new_table["spend"], output["prediction"])
    )

    test = training_table.iloc[get_test_rows(report)]
    coverage = (
        test["spend"].between(*load_model(study_directory).predict_interval(test, 0.9).T).mean()
    )
    page = Path(jaxhpo("report", study_directory).stdout.strip()).read_text()
    assert re.search(f"<td>90%</td><td[^>]*>{coverage:.0%}<", page)
    delete_model_and_predictions(study_directory)
    jaxhpo("resume", study_directory)
    bounds = load_model(study_directory).predict_interval(new_table)
    np.testing.assert_allclose(bounds, output[["low", "high"]], rtol=1e-4)


def test_intervals_use_weights_and_are_clipped_at_zero():
    y = np.arange(199.0)
    residuals = Residuals.from_predictions(y, np.full(199, 50.0), None)
    assert np.ravel(residuals.compute_interval(np.array([50.0]), 0.9)) == pytest.approx([9, 189])
    assert residuals.compute_interval(np.array([1.0]), 0.9)[0] == 0
    weighted = Residuals.from_predictions(y, np.full(199, 50.0), np.where(y < 100, 1000.0, 1.0))
    assert weighted.compute_interval(np.array([50.0]), 0.9)[1] == pytest.approx(95, abs=1)
    with pytest.warns(match="about 99.0%"):
        TableModel(None, None, residuals=residuals).require_residuals(0.999)
    with pytest.raises(JaxhpoError, match="between 0 and 1"):
        residuals.compute_interval(y, 90)


def test_copied_columns_are_unchanged_and_aligned(run_study, jaxhpo, new_table):
    study_directory = run_study(*CHURN_OPTIONS, "--model", "logistic_regression")["study"]
    new = new_table.head(40).assign(code=pd.array([2**60 + 1, None] * 20, "Int64"), prediction="x")
    new.iloc[3] = None
    expected = load_model(study_directory).predict_proba(new)[:, 0]
    new.to_csv("new.csv", index=False)
    new.to_parquet("new.parquet")
    for name in ("new.csv", "new.parquet"):
        result = jaxhpo(
            "predict", study_directory, name, "--keep", "ID", "--keep", "code", "--proba"
        )
        assert result.stdout.startswith(
            f"id,code,prediction,proba_churned,proba_stayed\n{new['id'][0]},{2**60 + 1},"
        )
        assert parse_predictions(result)["id"].equals(new["id"])
        np.testing.assert_allclose(parse_predictions(result)["proba_churned"], expected)
    new_table.head(40).to_csv("bare.csv", index=False, header=False)
    assert parse_predictions(jaxhpo("predict", study_directory, "bare.csv", "--keep", "id"))[
        "id"
    ].equals(new_table["id"].head(40))
    assert (
        "Did you mean 'code'"
        in jaxhpo("predict", study_directory, "new.csv", "--keep", "cod").stderr
    )
    assert (
        "of its own" in jaxhpo("predict", study_directory, "new.csv", "--keep", "prediction").stderr
    )


@pytest.mark.slow
def test_score_is_invariant_to_label_spelling(run_study, jaxhpo, new_table):
    study_directory = run_study(
        *CHURN_OPTIONS, "--model", "logistic_regression", "--metric", "auc"
    )["study"]
    Path("past.csv").unlink()

    def score_frame(frame, *options):
        frame.to_csv("new.csv", index=False)
        return jaxhpo("score", study_directory, "new.csv", *options)

    new_table = new_table.head(400)
    expected = json.loads(score_frame(new_table[5:], "--json").stdout)
    assert expected["drift"] == []
    respelled = score_frame(
        new_table.assign(status=["NA"] * 5 + list(new_table["status"].str.upper()[5:])), "--json"
    )
    assert json.loads(respelled.stdout) == expected
    assert "Left out 5 rows with no target" in respelled.stderr
    shifted = score_frame(
        new_table.assign(noise=new_table["noise"] + 1, plan=new_table["plan"].replace("pro", "max"))
    )
    assert re.findall(r"(?m)^  (\w+) +\d+%", shifted.stdout) == ["noise", "plan"]
    assert (
        json.loads(score_frame(new_table[new_table["status"] == "stayed"], "--json").stdout)[
            "score"
        ]
        is None
    )
    assert "lacks the target 'status'" in score_frame(new_table.drop(columns="status")).stderr
    assert "label 'paused'" in score_frame(new_table.replace("stayed", "paused")).stderr


def test_drift_is_detected_in_every_column_type_without_false_positives():
    def make_table(seed, row_count, shift):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(rng.normal(size=(row_count, 50))).add_prefix("same")
        return frame.assign(
            buyer=pd.Categorical(rng.integers(row_count, size=row_count).astype(str)),
            sparse=np.where(rng.random(row_count) < 0.7 * shift, np.nan, rng.random(row_count)),
            flag=(rng.random(row_count) < 0.02 + 0.5 * shift) * 1.0,
            day=pd.Timestamp(2024, 1, 1)
            + pd.to_timedelta(rng.integers(99, size=row_count) + 200 * shift, "D"),
            note=pd.Series(
                ["word " * k for k in rng.integers(4, 9 + 2 * shift, row_count)], dtype="str"
            ),
        )

    profile = json.loads(json.dumps(compute_profile(make_table(0, 1000, 0), np.arange(1000))))
    assert [
        find_drifted_columns(profile, make_table(1, row_count, 0)) for row_count in (1, 30, 5000)
    ] == [[], [], []]
    actual = {
        entry["column"]: entry["change"]
        for entry in find_drifted_columns(profile, make_table(1, 500, 1))
    }
    assert list(actual) == ["day", "sparse", "flag", "note"]
    assert re.fullmatch(r"missing in (6|7)\d% of rows, was 0%", actual["sparse"])


@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in STORED_DIRECTORY.glob("*/model.skops"))
)
def test_a_study_of_every_format_is_scored(jaxhpo, tmp_path, name):
    study_directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / name)
    score = json.loads(
        jaxhpo("score", study_directory, STORED_DIRECTORY / "table.csv", "--json").stdout
    )
    stored = pd.read_csv(study_directory / "predictions.csv")["prediction"]
    assert (
        score["metrics"]["accuracy"]
        == (stored == pd.read_csv(STORED_DIRECTORY / "table.csv")["label"]).mean()
    )


@pytest.mark.parametrize("encoding", ["codes", "categories", "scaled"])
def test_encoded_feature_names_are_unique(encoding):
    rng, row_count = np.random.default_rng(0), 600
    X = pd.DataFrame(
        {"plan": rng.choice(["a", "b"], row_count), "empty": np.nan, "size": [None, 1.0, 2.0] * 200}
    )
    X = X.assign(
        day=pd.Timestamp(2024, 1, 1) + pd.to_timedelta(np.arange(row_count), "D"),
        buyer=[f"b{index // 2}" for index in range(row_count)],
        note=[f"order {index} came late" for index in range(row_count)],
    )
    encoder = TableEncoder(encoding, text=("note",)).fit(X, np.arange(row_count) % 3)
    encoded = pd.DataFrame(
        np.asarray(encoder.transform(X)), columns=encoder.get_feature_names_out()
    )
    assert encoded.columns.is_unique
    plan = encoded["plan = a" if encoding == "scaled" else "plan"]
    for actual, expected in [
        (plan, X["plan"] == "a"),
        (encoded["day: day of week"], X["day"].dt.day_of_week),
    ]:
        assert abs(np.corrcoef(actual, expected)[0, 1]) == pytest.approx(1)


def test_importance_is_the_permutation_loss_and_respects_its_time_budget(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(importance, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def outputs(rows):
        clock.now += 1e-4 * len(rows)
        return {"values": (2 * rows["a"] + rows["b"]).to_numpy()}

    X = pd.DataFrame(np.random.default_rng(0).normal(size=(9000, 3)), columns=list("abc"))
    model, targets = SimpleNamespace(predict_outputs=outputs), {"y": outputs(X)["values"]}

    def measure_importance(row_seconds, seconds):
        clock.now = 0.0
        return importance.compute_permutation_importance(
            model, X, targets, "mse", row_seconds, seconds, seconds
        )

    assert measure_importance(1e-4, 1.0)["falls"] == pytest.approx(
        {"a": 8, "b": 2, "c": 0}, rel=0.1
    )
    assert 0.5 < clock.now <= 1.001
    assert (measure_importance(1e-4, 0.05), clock.now) == (None, 0)


def test_progress_rewrites_one_line_in_a_notebook(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(Progress, "_format_line", lambda progress, engine: engine)
    with Progress(None) as progress:
        for line in ("first", "second"):
            progress(line)
            progress._bar.refresh()
    assert "\rfirst" in stream.getvalue() and "\rsecond" in stream.getvalue()
    assert "\n" not in stream.getvalue()
