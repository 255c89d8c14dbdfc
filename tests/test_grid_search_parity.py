"""SearchCV gives GridSearchCV's scores, for any estimator, metadata and kind of table."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
import xgboost
from lightgbm import LGBMRegressor
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import make_classification, make_regression
from sklearn.ensemble import (
    ExtraTreesClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingClassifier,
)
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer, log_loss, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, RandomizedSearchCV, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier, XGBRegressor

from jaxhpo import JaxhpoError, SearchCV
from jaxhpo_envs.evaluation.names import check_names
from jaxhpo_envs.evaluation.setup import make_problem

pytestmark = pytest.mark.filterwarnings("ignore")

CLASS_WEIGHTS = [None, "balanced", {0: 0.0, 1: 2.0}, {0: 3.0}]
FOREST = {
    "bootstrap": [True, False],
    "max_features": ["sqrt", 0.8, 2],
    "min_samples_leaf": [1, 4, 0.05],
    "min_weight_fraction_leaf": [0.0, 0.05],
    "max_leaf_nodes": [None, 6],
    "ccp_alpha": [0.0, 0.01],
    "warm_start": [False, True],
}
FOREST_GRID = {"n_estimators": [2, 5], "min_samples_split": [2, 7]}
CLASS_FOREST = FOREST | {"class_weight": [*CLASS_WEIGHTS, "balanced_subsample"]}
BOOSTING = {
    "tree_method": [None, "hist", "hist", "approx", "exact"],
    "subsample": [0.6, 1.0],
    "colsample_bylevel": [0.6, None],
    "max_bin": [None, 16],
    "num_parallel_tree": [None, 2],
    "grow_policy": [None, "depthwise"],
    "base_score": [None, 0.3],
    "missing": [np.nan, 0.0],
    "monotone_constraints": [None, "(1,-1)"],
}
BOOSTING_GRID = {"n_estimators": [2, 5], "eta": [0.1, 0.5]}
SVM = {
    "kernel": ["linear", "poly", "rbf", "sigmoid"],
    "gamma": ["scale", "auto", 0.05],
    "coef0": [0.0, 0.5],
    "shrinking": [True, False],
}
SVM_GRID = {"C": [0.3, 2.0], "degree": [2, 3]}
MODELS = [
    (RandomForestClassifier(random_state=1), CLASS_FOREST, FOREST_GRID),
    (ExtraTreesClassifier(random_state=1), CLASS_FOREST, FOREST_GRID),
    (RandomForestRegressor(random_state=1), FOREST, FOREST_GRID),
    (XGBClassifier(random_state=1, n_jobs=1), BOOSTING, BOOSTING_GRID),
    (XGBRegressor(random_state=1, n_jobs=1), BOOSTING, BOOSTING_GRID),
    (SVC(), SVM | {"class_weight": CLASS_WEIGHTS, "break_ties": [False, True]}, SVM_GRID),
    (SVR(), SVM | {"epsilon": [0.0, 0.3]}, SVM_GRID),
]


def assert_same_scores(estimator, grid, X, y, fit_params=None, **options):
    def get_scores_by_params(search):
        results = search.fit(X, y, **(fit_params or {})).cv_results_
        names = [name for name in results if name.startswith(("mean_test", "mean_train"))]
        return {
            (name, str(sorted(params.items()))): score
            for name in names
            for params, score in zip(results["params"], results[name], strict=True)
        }

    options = {"cv": 2} | options
    expected_search = GridSearchCV(estimator, grid, **options)
    actual_search = SearchCV(estimator, grid, agent="grid", n_jobs=1, **options)
    assert get_scores_by_params(actual_search) == pytest.approx(
        get_scores_by_params(expected_search), rel=1e-6, abs=1e-6
    )
    return actual_search, expected_search


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4 * len(MODELS)))
def test_random_estimators_match_on_missing_sparse_and_weighted_rows(seed):
    rng = np.random.default_rng(seed)
    (model, choices, grid), weighting = MODELS[seed % len(MODELS)], seed // len(MODELS) % 4
    params = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    model = sklearn.clone(model).set_params(**params)
    if is_classifier(model):
        n_classes = 3 if weighting == 3 else rng.integers(2, 4)
        X, y = make_classification(90, 6, n_informative=4, n_classes=n_classes, random_state=seed)
        scoring = "neg_log_loss" if hasattr(model, "predict_proba") else None
    else:
        (X, y), scoring = make_regression(90, 6, noise=5.0, random_state=seed), None
        y /= y.std()
    input_format = rng.integers(4)
    if input_format == 0 and grid is not SVM_GRID:
        X[rng.random(X.shape) < 0.1] = np.nan
    if input_format == 1:
        X = sparse.csr_array(np.where(X > 0, X, 0))
    # No weights; positive ones; some zeros; zeros for a whole class.
    weight_mask = [None, 1, rng.random(90) > 0.1, y < y.max()][weighting]
    fit_params = (
        {} if weight_mask is None else {"sample_weight": weight_mask * rng.uniform(0.2, 2, 90)}
    )
    try:
        assert_same_scores(model, grid, X, y, fit_params, scoring=scoring, refit=False)
    except JaxhpoError:
        # scikit-learn itself fails on some of these.
        with pytest.raises((ValueError, IndexError)):
            GridSearchCV(model, grid, scoring=scoring, cv=2, error_score="raise").fit(
                X, y, **fit_params
            )


def to_arrow(X, y):
    return pa.table({f"x{index}": column for index, column in enumerate(X.T)}), pa.chunked_array(
        [y]
    )


def to_polars(X, y):
    pl = pytest.importorskip("polars")
    return pl.DataFrame(X), pl.Series(y)


@pytest.mark.slow
@pytest.mark.parametrize("convert", [to_arrow, to_polars, lambda X, y: (X.tolist(), y.tolist())])
@pytest.mark.parametrize("case", [0, 3, 5])
def test_arrow_polars_and_list_inputs_match_grid_search(convert, case, binary):
    (model, _, grid), (X, y) = MODELS[case], convert(*binary)
    fit_params = {"sample_weight": convert(binary[0], 1.0 + binary[1])[1]}
    actual_search, expected_search = assert_same_scores(
        model, grid, X, y, fit_params, scoring="roc_auc"
    )
    assert actual_search.score(X, y) == pytest.approx(expected_search.score(X, y))
    assert make_problem(model, X, y, cv="holdout").n_features == 6


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.fixture
def metadata():
    rng = np.random.default_rng(0)
    first, second = rng.exponential(size=(2, 160)) ** 2
    return {"sample_weight": first, "other": second, "groups": np.arange(160) % 7}


@pytest.mark.parametrize("case", [0, 3, 5])
def test_routing_to_steps_scorers_and_splitters(case, routing, metadata, binary):
    model, _, grid = MODELS[case]
    model = sklearn.clone(model).set_fit_request(sample_weight="other")
    scale = StandardScaler().set_fit_request(sample_weight=True)
    pipeline = Pipeline([("scale", scale), ("model", model)])
    grid = {f"model__{name}": values for name, values in grid.items()}
    cost_scorer = make_scorer(lambda y, predicted, cost: -np.mean(cost * (y != predicted)))
    scoring = {
        "weighted": get_scorer("roc_auc").set_score_request(sample_weight=True),
        "unweighted": get_scorer("roc_auc").set_score_request(sample_weight=False),
        "cost": cost_scorer.set_score_request(cost="other"),
    }
    options = {"scoring": scoring, "refit": "weighted", "return_train_score": True}
    actual_search, expected_search = assert_same_scores(
        pipeline, grid, *binary, metadata, cv=GroupKFold(2), **options
    )
    del metadata["groups"]
    expected = scoring["weighted"](
        expected_search, *binary, sample_weight=metadata["sample_weight"]
    )
    assert actual_search.score(*binary, **metadata) == pytest.approx(expected)


def test_routing_through_a_target_transform_and_to_the_estimator_score(
    routing, metadata, regression
):
    ridge = Ridge().set_fit_request(sample_weight=True)
    pipeline = make_pipeline(FunctionTransformer(), TransformedTargetRegressor(ridge))
    scoring = get_scorer("r2").set_score_request(sample_weight="other")
    del metadata["groups"]
    grid = {"transformedtargetregressor__regressor__alpha": [1, 50]}
    assert_same_scores(pipeline, grid, *regression, metadata, scoring=scoring)
    ridge.set_fit_request(sample_weight="other").set_score_request(sample_weight=True)
    pipeline = make_pipeline(FunctionTransformer(), ridge)
    assert_same_scores(pipeline, {"ridge__alpha": [1, 50]}, *regression, metadata)


@pytest.mark.slow
def test_routing_into_a_nested_search(routing, metadata, binary):
    model = LogisticRegression().set_fit_request(sample_weight=True)
    model.set_score_request(sample_weight="other")
    scores = []
    for search_class, options in [(GridSearchCV, {}), (SearchCV, {"agent": "grid"})]:
        search = search_class(model, {"fit_intercept": [True, False]}, cv=GroupKFold(2), **options)
        for outer in (search, make_pipeline(FunctionTransformer(), search)):
            scores.append(cross_validate(outer, *binary, cv=2, params=metadata)["test_score"])
    np.testing.assert_allclose(scores[2:], scores[:2])


def test_routing_with_labels_that_xgboost_needs_encoded(routing, metadata, binary):
    model = XGBClassifier(n_estimators=3, n_jobs=1).set_fit_request(sample_weight="other")
    pipeline, (X, y) = make_pipeline(StandardScaler(), model), binary
    search = SearchCV(pipeline, {"xgbclassifier__max_depth": [2]}, scoring="roc_auc", cv="holdout")
    search.fit(X, np.array(["a", "b"])[y], other=metadata["other"], groups=metadata["groups"])
    pipeline.set_params(**search.best_params_).fit(X, y, other=metadata["other"])
    np.testing.assert_allclose(search.predict_proba(X), pipeline.predict_proba(X))
    ((train, valid),) = search.splits_
    assert not set(train % 7) & set(valid % 7)


@pytest.mark.slow
def test_routed_weights_give_the_same_search_as_unrouted_weights(metadata, binary):
    search = SearchCV(XGBClassifier(), max_trials=12, cv=2, random_state=0, refit=False)
    expected = search.fit(*binary, sample_weight=metadata["other"]).cv_results_["params"]
    with sklearn.config_context(enable_metadata_routing=True):
        search.estimator.set_fit_request(sample_weight=True)
        search.set_params(scoring=get_scorer("accuracy").set_score_request(sample_weight=True))
        assert (
            search.fit(*binary, sample_weight=metadata["other"]).cv_results_["params"] == expected
        )


def test_metadata_that_nothing_requested_is_rejected(routing, metadata, binary):
    with pytest.raises(TypeError, match="not routed to any object"):
        SearchCV(SVC(), {"C": [1]}).fit(*binary, other=metadata["other"])


def test_study_detects_changed_scorer_metadata(routing, metadata, binary, tmp_path):
    model = SVC().set_score_request(sample_weight="other")
    search = SearchCV(model, {"C": [1]}, cv=2, storage=tmp_path / "study")
    search.fit(*binary, other=metadata["other"])
    with pytest.raises(JaxhpoError, match="changed"):
        search.fit(*binary, other=metadata["sample_weight"])


def test_estimator_whose_get_params_omits_unset_parameters(binary):
    class MinimalParamsClassifier(ClassifierMixin, BaseEstimator):
        """Omits the parameters that are None from `get_params`, as CatBoost does."""

        def __init__(self, depth=None, seed=None):
            self.set_params(depth=depth, seed=seed)

        def get_params(self, deep=True):
            return {
                name: value
                for name, value in vars(self).items()
                if value is not None and name[-1] != "_"
            }

        def set_params(self, **params):
            vars(self).update(params)
            return self

        def fit(self, X, y):
            self.tree_ = DecisionTreeClassifier(max_depth=self.depth, random_state=0).fit(X, y)
            self.classes_ = self.tree_.classes_
            return self

        def predict(self, X):
            return self.tree_.predict(X)

    assert_same_scores(MinimalParamsClassifier(seed=0), {"depth": [1, 3]}, *binary)
    assert_same_scores(
        VotingClassifier([("one", MinimalParamsClassifier())]), {"one__depth": [1, 3]}, *binary
    )
    with pytest.raises(JaxhpoError, match="Did you mean 'depth'"):
        SearchCV(MinimalParamsClassifier(), {"dept": [1]}).fit(*binary)


def test_subclass_that_accepts_arbitrary_keywords(binary):
    class CustomClassifier(XGBClassifier):
        pass

    assert_same_scores(
        CustomClassifier(n_estimators=2, n_jobs=1),
        {"eta": [0.1, 0.9]},
        *binary,
        scoring="neg_log_loss",
    )
    with pytest.raises(JaxhpoError, match="Did you mean 'max_depth'"):
        SearchCV(CustomClassifier(), {"max_dept": [1]}).fit(*binary)


def test_forests_on_categories(binary):
    if "categorical_features" not in RandomForestClassifier().get_params():
        pytest.skip("needs scikit-learn 1.10")
    codes = np.random.default_rng(0).integers(8, size=160)
    X, y = pd.DataFrame({"x": binary[0][:, 0], "kind": pd.Categorical(7 * codes)}), codes % 2
    forest = RandomForestClassifier(random_state=0, categorical_features="from_dtype")
    assert_same_scores(forest, FOREST_GRID, X, y)


def build_booster(**params):
    return XGBClassifier(n_estimators=3, n_jobs=1, **params)


@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (build_booster(eval_metric=["logloss", log_loss]), {"max_depth": [1, 3]}),
        (build_booster(), {"eval_metric": [("logloss", "auc"), "unknown", [log_loss, log_loss]]}),
        (build_booster(), {"missing": [0.0, None]}),
        (build_booster(subsample=0.6), {"seed": [1, 2]}),
        (XGBRegressor(objective="reg:expectileerror", n_estimators=3), {"expectile_alpha": [0.2]}),
        (LGBMRegressor(objective="fair", n_estimators=3, verbose=-1), {"fair_c": [0.5, 2.0]}),
    ],
)
def test_booster_parameters_match_grid_search(estimator, grid, binary):
    scoring = "neg_log_loss" if is_classifier(estimator) else None
    options = {"scoring": scoring, "error_score": -9, "pre_dispatch": "n_jobs", "refit": False}
    actual, expected = assert_same_scores(estimator, grid, *binary, **options)
    assert sorted(actual.cv_results_["std_test_score"]) == pytest.approx(
        sorted(expected.cv_results_["std_test_score"]), abs=1e-6
    )


@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (build_booster(enable_categorical=False), {"enable_categorical": [True, False]}),
        (RandomForestClassifier(3, random_state=0), {"categorical_features": [None, "from_dtype"]}),
    ],
)
def test_search_over_categorical_support_matches_grid_search(estimator, grid, binary):
    cities = pd.Categorical(np.array(["Oslo", "Rome", "Lima"])[np.arange(160) % 3])
    X = pd.DataFrame({"x": binary[0][:, 0], "city": cities})
    assert_same_scores(estimator, grid, X, binary[1], error_score=-9)


def test_search_over_text_columns_as_categorical_features_matches_grid_search(binary):
    X = pd.DataFrame({"x": binary[0][:, 0], "city": np.tile(["Oslo", "Rome", "Lima", "Kyiv"], 40)})
    grid = {"categorical_features": [["city"], [1], None]}
    forest = RandomForestClassifier(3, random_state=0)
    search, _ = assert_same_scores(forest, grid, X, binary[1], error_score=-9)
    assert isinstance(search.best_estimator_, RandomForestClassifier)


def test_every_parameter_that_xgboost_reports_can_be_searched():
    matrix = xgboost.DMatrix(np.eye(2), [0, 1])
    with pytest.raises(xgboost.core.XGBoostError) as error:
        xgboost.train({"objective": "unknown"}, matrix, 1)
    objectives = re.findall(r"candidate: (\S+)", str(error.value))
    assert "reg:expectileerror" in objectives
    configurations = [
        *({"objective": name, "num_class": 2 * name.startswith("multi")} for name in objectives),
        *({"booster": name} for name in ("dart", "gblinear")),
        *({"tree_method": name} for name in ("exact", "approx")),
    ]
    names = set()
    for params in configurations:
        params |= {"quantile_alpha": 0.5, "expectile_alpha": 0.5}
        names |= set(re.findall(r'"(\w+)":"', xgboost.Booster(params, [matrix]).save_config()))
    state_names = {"name", "num_feature", "num_trees", "rng_state", "updater_seq"}
    check_names(XGBRegressor(), sorted(names - state_names))


def test_every_lightgbm_parameter_can_be_searched_but_not_a_misspelling(binary):
    model = LGBMRegressor(n_estimators=1, verbose=-1)
    names = re.findall(r"^\[(\w+): ", model.fit(*binary).booster_.model_to_string(), re.MULTILINE)
    assert "fair_c" in names
    check_names(model, [*names, "num_leaf", "mc", "fs"])
    with pytest.raises(JaxhpoError, match="Did you mean 'num_leaves'"):
        SearchCV(model, {"num_leavs": [4]}).fit(*binary)


def test_every_argument_of_randomized_search_is_accepted():
    expected = RandomizedSearchCV(SVC(), {}).get_params()
    assert expected.keys() <= SearchCV(SVC()).get_params().keys()


@pytest.mark.parametrize(("index", "error"), [(0.5, TypeError), (-1, IndexError), (2, IndexError)])
def test_invalid_index_from_refit_raises_as_in_grid_search(index, error, binary):
    for search_class, options in [(GridSearchCV, {}), (SearchCV, {"agent": "grid"})]:
        search = search_class(SVC(), {"C": [1, 2]}, cv=2, refit=lambda _: index, **options)
        with pytest.raises(error):
            search.fit(*binary)
