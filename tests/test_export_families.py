"""An exported pipeline of each family agrees with it on training rows and on new ones."""

import pandas as pd
import pytest

from exports import assert_exports, create_classes, create_table, fit_model
from jaxhpo.storage.export.pipelines import CONVERTERS
from jaxhpo_envs.families import FAMILY_NAMES, get_family

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FRAME, SCORE = create_table()
ROWS = pd.concat([FRAME, create_table(300, seed=1)[0].replace({"Town 3": "Unseen"})])
TARGETS = {
    "binary": create_classes(SCORE, 2),
    "multiclass": create_classes(SCORE, 3),
    "regression": SCORE - SCORE.min() + 0.1,
}
VARIANTS = [
    ("xgboost", "multiclass", {"multi_strategy": "multi_output_tree"}),
    ("xgboost", "binary", {"multi_strategy": "multi_output_tree", "grow_policy": "lossguide"}),
    ("xgboost", "regression", {"multi_strategy": "multi_output_tree"}),
    ("xgboost", "regression", {"objective": "count:poisson"}),
    ("xgboost", "binary", {"gamma": 1e9}),
    ("xgboost", "binary", {"max_cat_to_onehot": 100}),
    ("xgboost", "multiclass", {"booster": "dart", "rate_drop": 0.5, "num_parallel_tree": 2}),
    ("xgboost", "regression", {"tree_method": "approx", "gamma": 3.0}),
    ("lightgbm", "regression", {"objective": "tweedie"}),
    ("lightgbm", "binary", {"min_data_per_group": 2, "cat_smooth": 0.1, "min_child_samples": 2}),
    ("lightgbm", "binary", {"min_child_samples": 1000}),
    ("lightgbm", "multiclass", {"objective": "multiclassova"}),
    ("lightgbm", "regression", {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
    ("hist_gradient_boosting", "regression", {"loss": "poisson", "min_samples_leaf": 2}),
    ("svc", "binary", {"kernel": "poly", "coef0": 1.0}),
    ("svc", "multiclass", {"kernel": "linear"}),
    ("svc", "regression", {"kernel": "sigmoid"}),
    ("svc", "regression", {"epsilon": 100.0}),
    ("mlp", "regression", {"loss": "poisson", "bins": 8}),
]
QUICK_CASES = [
    ("lightgbm", "regression"),
    ("xgboost", "multiclass"),
]
DEFAULTS = [
    (name, task, {})
    for name in CONVERTERS
    for task in TARGETS
    if get_family(name).classes[task == "regression"]
]


def create_case(name, task, params):
    marks = () if (name, task) in QUICK_CASES and not params else pytest.mark.extended
    return pytest.param(name, task, params, marks=marks, id="-".join([name, task, *params]))


@pytest.mark.parametrize(
    "name", ["logistic_regression", pytest.param("xgboost", marks=pytest.mark.extended)]
)
def test_statistics_of_integers_and_pairs_export(name, tmp_path):
    frame, score = create_table(1500)
    frame = frame[["town", "customer", "count"]].assign(size=(frame["size"] * 20).round())
    y = create_classes(score, 3)
    model = fit_model(name, frame[:1200], y[:1200], encoder_params={"statistics": "pairs"})
    statistics = model.estimator[0].statistics_
    assert "size" in statistics.integers_
    assert max(map(len, statistics.keys_)) == 2
    assert_exports(model, frame, tmp_path / "model.onnx")


def test_ngrams_of_several_columns_export(tmp_path):
    frame = ROWS[["review"]].assign(title=ROWS["review"].to_numpy()[::-1])
    kinds = dict.fromkeys(frame.columns, "text")
    model = fit_model("logistic_regression", frame[:400], TARGETS["binary"], kinds=kinds)
    assert len(model.estimator[0].ngrams_.blocks_) == 5
    assert_exports(model, frame, tmp_path / "model.onnx")


def test_every_family_but_catboost_has_a_converter():
    assert sorted([*CONVERTERS, "catboost"]) == FAMILY_NAMES


@pytest.mark.parametrize(
    ("name", "task", "params"), [create_case(*case) for case in DEFAULTS + VARIANTS]
)
def test_exported_family_agrees_with_its_pipeline(name, task, params, tmp_path):
    model = fit_model(name, FRAME, TARGETS[task], params)
    assert_exports(model, ROWS, tmp_path / "model.onnx")
