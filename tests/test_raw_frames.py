"""SearchCV on DataFrames that the estimator cannot take, and TableEncoder in a pipeline."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from lightgbm import LGBMClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from jaxhpo import JaxhpoError, SearchCV, TableEncoder, load_trials
from jaxhpo_envs.evaluation.frames import add_encoder_if_needed

ROW_COUNT = 300


@pytest.fixture(scope="module")
def shop():
    """A target that depends on a number with NaNs, a category, a date string and free text."""
    rng = np.random.default_rng(0)
    x, (city, late, happy) = rng.normal(size=ROW_COUNT), rng.integers(2, size=(3, ROW_COUNT))
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        400 * late + rng.integers(90, size=ROW_COUNT), "D"
    )
    words = np.array(["quite bad and slow", "really good and quick"])[happy]
    X = pd.DataFrame(
        {
            "order": [f"A{row}" for row in range(ROW_COUNT)],
            "x": np.where(np.arange(ROW_COUNT) % 50 == 7, np.nan, 1000 * x),
            "city": np.array(["Oslo", None])[city],
            "day": days.strftime("%Y-%m-%d"),
            "review": [f"{phrase} shop w{rng.integers(40)}" for phrase in words],
        },
        index=np.arange(ROW_COUNT)[::-1],
    )
    return X, x + 2 * (city + late + happy) - 3


@pytest.mark.slow
def test_svc_on_a_raw_frame_has_unprefixed_parameter_names(shop, tmp_path):
    (X, y), trials = shop, []
    y = np.where(y > 0, "up", "down")
    options = {"cv": 2, "max_trials": 3, "random_state": 0, "callbacks": [trials.append]}
    search = SearchCV(SVC(), storage=tmp_path, **options).fit(X, y)
    assert search.best_score_ > 0.75
    assert set(search.best_params_) == set(trials[0].params) == {"C", "gamma", "class_weight"}
    assert list(load_trials(tmp_path)["param_C"]) == list(search.cv_results_["param_C"])
    assert list(search.feature_names_in_) == list(X)
    scores = cross_val_score(search.best_estimator_, X, y, cv=search.splits_)
    assert scores.mean() == pytest.approx(search.best_score_)
    restored = pickle.loads(pickle.dumps(search))
    assert list(restored.predict(X.iloc[:9, ::-1])) == list(search.predict(X)[:9])


def test_regression_uses_every_kind_of_column_in_any_unit(shop):
    search = SearchCV(SVR(kernel="linear"), cv=2, max_trials=1, agent="grid", refit=False)
    assert search.fit(shop[0], 1e6 * shop[1]).best_score_ > 0.9


@pytest.mark.slow
def test_xgboost_takes_polars_labels_and_keywords(shop):
    X, y = pytest.importorskip("polars").from_pandas(shop[0]), np.where(shop[1] > 0, "a", "b")
    search = SearchCV(XGBClassifier(), cv=2, max_trials=2, random_state=0)
    search.fit(X, y, sample_weight=np.where(y == "a", 1e-6, 1.0), verbose=False)
    assert set(search.predict(X)) == {"b"}
    assert "max_cat_threshold" not in search.best_params_


def test_routed_keywords_pass_the_encoder(shop):
    (X, y), weights = shop, np.random.default_rng(0).exponential(size=ROW_COUNT)
    unrouted = SearchCV(Ridge(), {"alpha": [9.0]}, cv=2, agent="grid").fit(
        X, y, sample_weight=weights
    )
    with sklearn.config_context(enable_metadata_routing=True):
        ridge = Ridge().set_fit_request(sample_weight="w").set_score_request(sample_weight=True)
        routed = SearchCV(ridge, {"alpha": [9.0]}, cv=2, agent="grid")
        score = routed.fit(X, y, w=weights, sample_weight=weights).score(X, y, weights)
    assert routed.best_score_ == pytest.approx(unrouted.best_score_)
    assert score == pytest.approx(unrouted.score(X, y, sample_weight=weights))


COLUMNS = {
    "number": np.arange(ROW_COUNT),
    "nan": [*range(ROW_COUNT - 1), np.nan],
    "late": [np.nan] * (ROW_COUNT - 9) + list(range(9)),
    "numeral": list(map(str, range(ROW_COUNT))),
    "stray": [*map(str, range(ROW_COUNT - 1)), "?"],
    "category": pd.Categorical(["a", "b"] * (ROW_COUNT // 2)),
    "many": pd.Categorical([f"c{row}" for row in range(ROW_COUNT)]),
    "date": pd.date_range("2024-01-01", periods=ROW_COUNT),
}


@pytest.mark.parametrize(
    ("model", "supported_columns", "encoding"),
    [
        (LogisticRegression(), "number numeral", "scaled"),
        (RandomForestClassifier(), "number nan late numeral", "codes"),
        (XGBClassifier(enable_categorical=False), "number nan late", "codes"),
        (XGBClassifier(enable_categorical=True), "number nan late category many", "categories"),
        (LGBMClassifier(), "number nan late category many", "categories"),
        (HistGradientBoostingClassifier(), "number nan late numeral category", "categories"),
        (DecisionTreeClassifier(), " ".join(COLUMNS), None),
        (make_pipeline(SVC()), " ".join(COLUMNS), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_encoder_is_added_only_for_unsupported_frames(model, supported_columns, encoding):
    frames = {
        name: pd.DataFrame({"x": np.arange(ROW_COUNT) % 7, "z": z}) for name, z in COLUMNS.items()
    }
    estimators = {name: add_encoder_if_needed(model, X, [], {}) for name, X in frames.items()}
    assert [
        name for name, estimator in estimators.items() if estimator is model
    ] == supported_columns.split()
    assert {
        estimator[0].encoding for estimator in estimators.values() if estimator is not model
    } <= {encoding}


@pytest.mark.parametrize(
    ("model", "space", "keywords", "message"),
    [
        (XGBClassifier(monotone_constraints=(0, 0, 1)), None, {}, "category column 'city'"),
        (XGBClassifier(), None, {"eval_set": []}, "eval_set would not"),
        (SVC(), {"gama": [1]}, {}, "of SVC 'gama'. Did you mean 'gamma'"),
    ],
)
def test_settings_incompatible_with_an_encoder_are_rejected(shop, model, space, keywords, message):
    with pytest.raises(JaxhpoError, match=message):
        SearchCV(model, space).fit(shop[0], shop[1] > 0, **keywords)


def test_arrow_dictionaries_are_encoded_for_lightgbm():
    X = pa.table({"x": [1, 2, 3], "kind": pa.array(["a", "b", "a"]).dictionary_encode()})
    assert add_encoder_if_needed(LGBMClassifier(), X, [], {})[0].encoding == "categories"


def test_encoder_works_in_a_user_pipeline(shop):
    X, y = shop
    model = make_pipeline(TableEncoder("scaled", "regression", kinds="auto"), Ridge()).fit(X, y)
    assert model.score(X.drop(columns="order"), y) > 0.95
    for options, message in [
        ({"encoding": "scale"}, "Did you mean 'scaled'"),
        ({"text": "review"}, "list of columns"),
        ({"text": ["reviews"]}, "Did you mean 'review'"),
        ({"kinds": {"x": "numbers"}}, "Did you mean 'number'"),
    ]:
        with pytest.raises(JaxhpoError, match=message):
            TableEncoder(**options).fit(X)
    with pytest.raises(JaxhpoError, match=r"lacks columns.*city"):
        TableEncoder().fit(X).transform(X.drop(columns="city"))
