import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import FunctionTransformer

from jaxhpo import JaxhpoError, Tuner, load_model
from jaxhpo.storage.database import Study
from jaxhpo_envs.families import FAMILY_NAMES, get_family

pytestmark = pytest.mark.slow

FAST_OPTIONS = "--max-trials", 2, "--cv", "holdout", "--json"


@pytest.fixture(scope="module")
def shop():
    rng, row_count = np.random.default_rng(0), 700
    frame = pd.DataFrame(
        {
            "order_id": np.arange(row_count),
            "day": pd.Timestamp(2024, 1, 1) + pd.to_timedelta(rng.integers(0, 300, row_count), "D"),
            "price": rng.normal(50, 20, row_count).round(2),
            "shelf": rng.choice(["01", "02", "7", "A"], row_count),
            "buyer": [f"b{buyer_id}" for buyer_id in rng.integers(0, 600, row_count)],
            "note": [
                f"order {index} came in {rng.choice(['good', 'poor'])} shape"
                for index in range(row_count)
            ],
        }
    )
    is_back = frame["note"].str.contains("poor") & (frame["price"] > 40) | (frame["shelf"] == "7")
    return frame.assign(outcome=np.where(is_back, "=returned", "None"))


@pytest.fixture
def run_study(jaxhpo, shop, tmp_path):
    shop.to_csv(tmp_path / "shop.csv", index=False)

    def run_study(*options):
        result = jaxhpo("run", tmp_path / "shop.csv", *FAST_OPTIONS, *options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_study


def read_split_indices(report, name):
    with Study.open(Path(report["study"])) as study:
        return list(study.read_arrays(name).values())


@pytest.mark.parametrize("model", sorted(set(FAMILY_NAMES) - {"ridge"}))
def test_every_family_is_saved_as_the_model_that_was_tested(run_study, shop, model):
    report = run_study("--model", model, "--metric", "accuracy")
    loaded, test = (
        load_model(report["study"]),
        shop.iloc[read_split_indices(report, "test_split")[1]],
    )
    assert is_classifier(loaded)
    assert loaded.score(test, test["outcome"]) == pytest.approx(report["test_score"])
    assert report["test_score"] > 0.7
    assert type(loaded.core()).__name__ == get_family(model).classes[0]
    assert loaded.core().n_features_in_ == len(set(loaded.encode(test)))


@pytest.mark.parametrize("model", ["xgboost", "svc", "ridge", "mlp"])
def test_regression_ensembles_are_saved_too(run_study, shop, model):
    report = run_study("--model", model, "--target", "price", "--ensemble", 2)
    loaded, test = (
        load_model(report["study"]),
        shop.iloc[read_split_indices(report, "test_split")[1]],
    )
    error = np.sqrt(np.mean((loaded.predict(test) - test["price"]) ** 2))
    assert error == pytest.approx(-report["test_score"], rel=1e-5)
    assert len(report["ensemble"]) == len(loaded.estimator.estimators) == 2


def test_later_file_is_parsed_with_the_training_schema(run_study, jaxhpo, shop, tmp_path, script):
    study_directory = run_study()["study"]
    model = load_model(study_directory)
    # Here the shelves all look like numbers, and the days could be months.
    new = shop[shop["shelf"].isin(["7"]) & (shop["day"].dt.day <= 12)].assign(buyer="unseen")
    expected = model.predict_proba(new)

    def predict(frame, *options, **csv_options):
        frame.to_csv(tmp_path / "new.csv", index=False, **csv_options)
        return jaxhpo("predict", study_directory, tmp_path / "new.csv", *options)

    shuffled = new.drop(columns=["outcome", "order_id"]).iloc[:, ::-1].assign(extra="x")
    result = predict(shuffled, "--proba", sep=";", decimal=",")
    output = pd.read_csv(io.StringIO(result.stdout), keep_default_na=False)
    assert list(output) == ["prediction", "proba_=returned", "proba_None"]
    np.testing.assert_allclose(output.iloc[:, 1:], expected, rtol=1e-6)
    assert set(output["prediction"]) == {"'=returned"}
    assert "spreadsheet" in result.stderr
    assert predict(new.drop(columns="outcome"), "--proba", header=False).stdout == result.stdout
    assert "--date-order" in predict(new, date_format="%d/%m/%Y").stderr
    assert (
        "lacks columns that the model needs: 'price'" in predict(new.drop(columns="price")).stderr
    )
    assert "has 'cheap'" in predict(new.assign(price="cheap")).stderr
    assert len(predict(new.head(1).assign(price=None, shelf=None)).stdout.splitlines()) == 2
    predict(shop, "--out", tmp_path / "out.parquet")
    assert set(pd.read_parquet(tmp_path / "out.parquet")["prediction"]) == {"=returned", "None"}

    source = (
        f"import sys, jaxhpo; jaxhpo.load_model({study_directory!r}); print('jax' in sys.modules)"
    )
    assert script(source) == "False"
    assert cross_val_score(model, shop, shop["outcome"], cv=2).mean() > 0.7


def test_loading_rejects_untrusted_types(run_study, tmp_path):
    import skops.io

    path = tmp_path / "model.skops"
    with zipfile.ZipFile(f"{run_study()['study']}/model.skops") as archive:
        manifest = json.loads(archive.read("jaxhpo.json"))
    for version, message in [(3, "builtins.print"), (5, "newer jaxhpo")]:
        skops.io.dump(FunctionTransformer(print), path)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("jaxhpo.json", json.dumps(manifest | {"format_version": version}))
        with pytest.raises(JaxhpoError, match=message):
            load_model(path)


def test_splits_by_time_and_by_group(run_study, shop):
    report = run_study("--time", "day", "--cv", 3)
    (train_rows, test), folds = (
        read_split_indices(report, "test_split"),
        read_split_indices(report, "splits"),
    )
    days = shop["day"].to_numpy()
    assert days[train_rows].max() < days[test].min()
    assert len(folds) == 6
    assert all(
        days[train_rows][fold_train].max() < days[train_rows][fold_valid].min()
        for fold_train, fold_valid in zip(folds[::2], folds[1::2], strict=True)
    )
    report = run_study("--group", "buyer")
    (train_rows, test), (train, valid) = (
        read_split_indices(report, "test_split"),
        read_split_indices(report, "splits"),
    )
    buyers = [set(shop["buyer"][rows]) for rows in (train_rows[train], train_rows[valid], test)]
    assert sum(map(len, buyers)) == shop["buyer"].nunique()
    assert "buyer" not in report["columns"]


def test_test_score_is_weighted_and_refit_all_uses_every_row(run_study, shop):
    report = run_study("--weight", "order_id", "--model", "random_forest")
    test = shop.iloc[read_split_indices(report, "test_split")[1]]

    def compute_loss(report):
        probabilities = load_model(report["study"]).predict_proba(test)
        return log_loss(test["outcome"], probabilities, sample_weight=test["order_id"])

    assert compute_loss(report) == pytest.approx(-report["test_score"])
    refit_report = run_study("--weight", "order_id", "--model", "random_forest", "--refit-all")
    assert refit_report["test_score"] == pytest.approx(report["test_score"])
    assert compute_loss(refit_report) < compute_loss(report)


def test_model_file_omits_module_paths_and_reports_version_mismatch(run_study, monkeypatch):
    import sklearn
    import xgboost

    study_directory = run_study("--target", "price", "--ensemble", 2)["study"]
    with zipfile.ZipFile(f"{study_directory}/model.skops") as archive:
        assert b"jaxhpo" not in archive.read("schema.json")
    version_pattern = f"scikit-learn {sklearn.__version__}, and this is 9.9.*jaxhpo resume"
    monkeypatch.setattr(sklearn, "__version__", "9.9")
    with pytest.warns(match=version_pattern):
        load_model(study_directory)
    monkeypatch.delattr(xgboost.Booster, "inplace_predict")
    with pytest.raises(JaxhpoError, match=version_pattern):
        load_model(study_directory)


def test_predict_reports_that_a_tuner_study_has_no_model(jaxhpo, table, tmp_path):
    Tuner({"x": [1, 2]}, storage=tmp_path / "study").close()
    assert "made by Tuner holds only trials" in jaxhpo("predict", tmp_path / "study", table).stderr
    assert "made by a Tuner" in jaxhpo("resume", tmp_path / "study").stderr
