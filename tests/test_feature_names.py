"""`core()` takes the rows of `encode()`, under the names of `get_feature_names_out()`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxhpo import load_model
from jaxhpo.io.dataset import Roles, build_dataset
from jaxhpo.storage.table_model import TableModel
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions

STORED = Path(__file__).with_name("stored")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_categories", [False, True])
@pytest.mark.parametrize(
    "family",
    ["xgboost", "lightgbm", "hist_gradient_boosting", "random_forest", "logistic_regression"],
)
def test_core_predicts_from_encoded_rows(family, has_categories):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({'size ["]': rng.normal(size=80), "age<30": rng.normal(size=80)})
    if has_categories:
        frame.insert(0, "city", rng.choice(["Oslo", "Rome"], 80))
    dataset = build_dataset(
        RawTable.from_frame(frame.assign(y=frame["age<30"] > 0)), Roles(), ReadOptions()
    )
    pipeline = build_pipeline(get_family(family), "classification", 0)
    iteration_params = {"model__n_estimators", "model__max_iter"} & pipeline.get_params().keys()
    pipeline.set_params(
        **dict.fromkeys(iteration_params, 30 if family == "logistic_regression" else 3)
    )
    model = TableModel(pipeline.fit(dataset.X, dataset.y), dataset.schema, dataset.classes)
    final_estimator, rows = model.core(), model.encode(frame)
    np.testing.assert_allclose(final_estimator.predict_proba(rows), model.predict_proba(frame))
    names = (
        final_estimator.feature_name_ if family == "lightgbm" else final_estimator.feature_names_in_
    )
    assert names[0].startswith("size")


def test_core_with_vector_leaves_predicts_the_same_from_a_tree_for_each_class():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"city": rng.choice([*"abcdefg"], 200), "size": rng.normal(size=200)})
    labels = (frame["city"].map(ord) + (frame["size"] > 0)) % 3
    frame.loc[::9, "size"] = np.nan
    dataset = build_dataset(RawTable.from_frame(frame.assign(y=labels)), Roles(), ReadOptions())
    pipeline = build_pipeline(get_family("xgboost"), "classification", 0)
    pipeline[-1].set_params(n_estimators=4, multi_strategy="multi_output_tree")
    model = TableModel(pipeline.fit(dataset.X, dataset.y), dataset.schema, dataset.classes)
    core = model.core()
    assert len(core.get_booster().get_dump()) == 4 * 3
    actual = core.predict_proba(model.encode(frame))
    np.testing.assert_allclose(actual, model.predict_proba(frame), atol=1e-6)


@pytest.mark.filterwarnings("ignore:The model works")
@pytest.mark.parametrize("study", ["format1", "format2", "format3"])
def test_core_of_an_earlier_release_has_readable_names(study):
    model, frame = load_model(STORED / study), pd.read_csv(STORED / "table.csv")
    final_estimator, rows = model.core(), model.encode(frame)
    assert list(final_estimator.feature_names_in_) == list(rows.columns)
    assert rows.columns[0] in frame.columns
    if hasattr(model, "classes_"):
        assert list(model.classes_[final_estimator.predict(rows)]) == list(model.predict(frame))
    else:
        assert np.corrcoef(final_estimator.predict(rows), model.predict(frame))[
            0, 1
        ] == pytest.approx(1)
