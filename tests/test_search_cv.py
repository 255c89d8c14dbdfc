"""`SearchCV` as a replacement for scikit-learn's searches."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator
from xgboost import XGBClassifier

from jaxhpo import Float, Int, JaxhpoError, SearchCV

C_GRID = {"C": [0.01, 0.1, 1.0]}


def assert_same_results(estimator, grid, X, y, fit_params=None, **options):
    expected = GridSearchCV(estimator, grid, **options).fit(X, y, **(fit_params or {}))
    actual = SearchCV(estimator, grid, agent="grid", **options).fit(X, y, **(fit_params or {}))
    assert set(actual.cv_results_) == {*expected.cv_results_, "state", "error"}
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    for key, column in expected.cv_results_.items():
        if "_test_" in key or "_train_" in key:
            np.testing.assert_allclose(actual.cv_results_[key], column, atol=1e-9, err_msg=key)
    assert (actual.best_index_, actual.best_params_) == (
        expected.best_index_,
        expected.best_params_,
    )
    assert actual.score(X, y) == pytest.approx(expected.score(X, y))
    return actual


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("estimator", "grid", "error_score"),
    [(LogisticRegression(), {"C": [0.1, 1.0]}, "raise"), (Ridge(), {"alpha": [0.1, 1.0]}, np.nan)],
)
def test_check_estimator_passes_wherever_it_does_for_grid_search(estimator, grid, error_score):
    def get_passed_checks(search_class):
        results = check_estimator(
            search_class(estimator, grid, cv=2, error_score=error_score), on_fail=None
        )
        failed = {record["check_name"] for record in results if record["status"] != "passed"}
        return {record["check_name"] for record in results} - failed

    assert get_passed_checks(GridSearchCV) - get_passed_checks(SearchCV) == set()


@pytest.mark.slow
def test_several_metrics_and_training_scores(binary):
    scoring = {"auc": "roc_auc", "size": lambda model, X, y: -np.abs(model.coef_).sum()}
    options = {"scoring": scoring, "refit": "auc", "return_train_score": True}
    search = assert_same_results(LogisticRegression(), C_GRID, *binary, **options)
    assert search.multimetric_
    assert set(search.scorer_) == set(scoring)
    with pytest.raises(JaxhpoError, match="set refit to one of"):
        search.set_params(refit=True).fit(*binary)


def test_callable_scorer_gets_the_real_pipeline_and_raw_rows(binary):
    def scorer(model, X, y):
        return {"nodes": model[-1].estimators_[-1].tree_.node_count, "sum": X.sum()}

    pipeline = make_pipeline(StandardScaler(), RandomForestClassifier(random_state=0))
    grid = {"randomforestclassifier__n_estimators": [3, 2]}
    assert_same_results(pipeline, grid, *binary, scoring=scorer, refit="nodes")


def test_sample_weight_is_passed_to_fit_and_score(binary):
    X, y = binary
    weights = np.where(y == 1, 9.0, 1.0)
    fit_params = {"sample_weight": weights}
    estimator_search = assert_same_results(
        LogisticRegression(), C_GRID, X, y, fit_params, scoring="neg_log_loss"
    )
    pipeline = Pipeline([("skip", "passthrough"), ("model", LogisticRegression())])
    pipeline_search = SearchCV(
        pipeline, {"model__C": C_GRID["C"]}, scoring="neg_log_loss", agent="grid"
    )
    assert pipeline_search.fit(X, y, **fit_params).best_score_ == pytest.approx(
        estimator_search.best_score_
    )
    np.testing.assert_allclose(pipeline_search.predict_proba(X), estimator_search.predict_proba(X))


def test_sample_weight_is_passed_to_the_last_step_inside_a_target_transform(regression):
    weights = np.random.default_rng(0).exponential(size=160)
    inner = TransformedTargetRegressor(make_pipeline(StandardScaler(), Ridge()))
    model = Pipeline([("skip", "passthrough"), ("outer", inner)])
    search = SearchCV(model, {"outer__regressor__ridge__alpha": [30.0]}, cv=2)
    search.fit(*regression, sample_weight=weights)
    model.set_params(**search.best_params_).fit(*regression, outer__ridge__sample_weight=weights)
    np.testing.assert_allclose(search.predict(regression[0]), model.predict(regression[0]))


def test_splitters_sparse_input_kernels_and_no_target(binary):
    X, y = binary
    assert_same_results(
        LogisticRegression(), C_GRID, sparse.coo_matrix(X), y, cv=TimeSeriesSplit(3)
    )
    assert_same_results(SVC(kernel="precomputed"), C_GRID, X @ X.T, y, cv=list(KFold(2).split(X)))
    assert_same_results(KMeans(random_state=0), {"n_clusters": [2, 3]}, X, None)


@pytest.mark.parametrize("estimator", [Ridge(), SVR()], ids=type)
def test_list_of_rows_with_a_range_as_target_matches_grid_search(estimator):
    X, grid = [[row, row % 3] for row in range(20)], {"tol": [0.1, 0.01]}
    assert_same_results(estimator, grid, X, range(20), cv=2)


@pytest.mark.slow
def test_dataframes_and_searched_steps(binary):
    frame = pd.DataFrame({"x": binary[0][:, 0], "kind": np.where(binary[1], "a", "b")})
    frame.index = frame.index[::-1]
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    space = [
        {"model": [LogisticRegression()], "model__C": stats.loguniform(1, 10)},
        {"model": [XGBClassifier()], "model__n_estimators": stats.randint(5, 9)},
    ]
    labels = pd.Series(np.where(binary[1], "yes", "no"), index=frame.index)
    search = SearchCV(Pipeline([("encode", encode), ("model", SVC())]), space, n_iter=8, cv=2)
    search.set_params(random_state=0).fit(frame, labels)
    assert list(search.cv_results_["mean_test_score"]) == [1.0] * 8
    assert 0 < search.cv_results_["param_model__C"].count() < 8
    assert list(search.feature_names_in_) == ["x", "kind"]
    assert len(pd.DataFrame(search.cv_results_)) == 8


@pytest.mark.parametrize("cv", [None, 3, "auto", "holdout"])
def test_no_group_spans_a_split(binary, cv):
    groups = np.array([f"g{row % 13}" for row in range(160)])
    search = SearchCV(LogisticRegression(), C_GRID, cv=cv).fit(*binary, groups=groups)
    for train, valid in search.splits_:
        assert not set(groups[train]) & set(groups[valid])


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_splitter_that_ignores_groups_is_rejected(binary):
    with pytest.raises(JaxhpoError, match="both sides"):
        SearchCV(SVC(), C_GRID, cv=KFold(2)).fit(*binary, groups=np.arange(160) % 4)


@pytest.mark.parametrize("labels", [(1, 5, 9), (-1, 1), ("None", "b", "a")], ids=str)
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_xgboost_accepts_any_labels(labels, in_pipeline):
    X, codes = load_iris(return_X_y=True)
    y = np.array(labels)[np.minimum(codes, len(labels) - 1)]
    model = XGBClassifier(n_estimators=20, reg_lambda=1.0)
    model = make_pipeline(StandardScaler(), model) if in_pipeline else model
    search = SearchCV(model, max_trials=2, cv=2, scoring="neg_log_loss", random_state=0).fit(X, y)
    assert "failed" not in search.cv_results_["state"]
    restored = pickle.loads(pickle.dumps(search))
    assert restored.predict(X).dtype == y.dtype
    assert (restored.predict(X) == y).mean() > 0.9
    assert list(restored.classes_) == sorted(labels)
    best = search.best_estimator_
    assert len((best[-1] if in_pipeline else best).feature_importances_) == 4


@pytest.mark.parametrize("dtype", [bool, float])
def test_xgboost_is_not_wrapped_for_labels_that_equal_0_and_1(dtype, binary):
    X, y = binary[0], binary[1].astype(dtype)
    model, grid = XGBClassifier(n_estimators=3), {"max_depth": [1, 2]}
    search = assert_same_results(model, grid, X, y, cv=2, scoring="f1")
    assert type(search.best_estimator_) is XGBClassifier


@pytest.mark.parametrize(
    "model", [XGBClassifier(n_estimators=5), RandomForestClassifier(5), DecisionTreeClassifier()]
)
def test_class_with_one_row_gives_finite_scores(model):
    y = np.repeat([0, 1, 2], [50, 1, 50])
    X = np.random.default_rng(0).normal(y[:, None], 1, (101, 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        search = SearchCV(model, {"max_depth": [1, 2]}, cv=5, scoring="neg_log_loss").fit(X, y)
    assert ["least populated class" in str(record.message) for record in caught] == [True]
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert search.predict_proba(X).shape == (101, 3)


def test_built_in_space_omits_parameters_set_on_the_estimator(binary):
    forest = RandomForestClassifier(7, min_samples_leaf=5, bootstrap=False)
    search = SearchCV(make_pipeline(StandardScaler(), forest), max_trials=3, cv=2).fit(*binary)
    assert {name.split("__")[1] for name in search.best_params_} == {"max_features", "criterion"}
    assert len(search.best_estimator_[-1].estimators_) == 7


@pytest.mark.slow
def test_rounds_are_chosen_by_validation_with_any_scorer(binary):
    def scorer(model, X, y):
        return model.get_booster().num_boosted_rounds()

    search = SearchCV(XGBClassifier(), scoring=scorer, max_trials=2, cv=2).fit(*binary)
    assert search.best_score_ == search.best_params_["n_estimators"] < 4000


def test_clone_and_nested_cross_validation(binary):
    search = SearchCV(SVC(), {"C": Float(0.1, 10, log=True)}, max_trials=4, cv=2, random_state=0)
    assert clone(search).get_params()["param_distributions"] == search.param_distributions
    assert cross_val_score(search, *binary, cv=2, scoring="roc_auc").min() > 0.7
    assert not hasattr(search, "predict_proba")


def test_refit_can_be_false_or_select_the_best_index(binary):
    search = SearchCV(LogisticRegression(), C_GRID, agent="grid", refit=False).fit(*binary)
    assert search.best_params_
    assert not hasattr(search, "best_estimator_")
    assert not hasattr(search, "predict")
    assert search.set_params(refit=lambda results: 0).fit(*binary).best_estimator_.C == 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"param_distributions": {"max_dept": Int(1, 3)}}, "Did you mean 'max_depth'"),
        ({"estimator": Lasso()}, "no built-in space for Lasso"),
        ({"scoring": "acuracy"}, "Did you mean 'accuracy'"),
        ({"agent": "best"}, "Unknown agent"),
        ({"n_envs": 0}, "n_envs must be"),
        ({"n_iter": 2, "max_trials": 3}, "only one"),
        ({"time_budget": -1}, "time_budget must be"),
        ({"cv": "five"}, "cv must be"),
    ],
)
def test_invalid_parameter_is_named_in_the_error(binary, options, message):
    with pytest.raises(JaxhpoError, match=message):
        SearchCV(**{"estimator": XGBClassifier()} | options).fit(*binary)


@pytest.mark.slow
def test_script_without_a_main_guard_runs_after_using_xgboost_and_jax(script):
    assert (
        script("""
        import jax.numpy as jnp
        from sklearn.datasets import load_iris
        from xgboost import XGBClassifier
        from jaxhpo import SearchCV

        class Local(XGBClassifier):
            pass

        X, y = load_iris(return_X_y=True)
        XGBClassifier(n_jobs=2).fit(X, y)
        jnp.ones(3).sum().block_until_ready()
        scorer = lambda model, X, y: model.score(X, y)
        search = SearchCV(Local(n_estimators=3), {"max_depth": [1, 2]}, scoring=scorer).fit(X, y)
        print("refitted" if search.score(X, y) > 0.9 else "poor")
    """)
        == "refitted"
    )


@pytest.mark.extended
@pytest.mark.slow
def test_script_that_nests_searches_in_parallel_cross_validation_exits(script):
    source = """
        from sklearn.datasets import load_iris
        from sklearn.model_selection import cross_val_score
        from sklearn.svm import SVC, SVR
        from jaxhpo import SearchCV

        search = SearchCV(SVC(), {"C": [1, 2]}, cv=2, n_jobs=1)
        print(cross_val_score(search, *load_iris(return_X_y=True), cv=2, n_jobs=2).min())
    """
    assert float(script(source)) > 0.9
