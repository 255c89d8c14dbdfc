"""A fit that reuses cached work gives the score of an independent fit."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_classification, make_regression
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, SVR
from xgboost import XGBClassifier, XGBRegressor

from engines import create_factory
from jaxhpo import SearchCV
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.fitter import Fitter
from jaxhpo_envs.evaluation.names import check_names
from jaxhpo_envs.evaluation.records import Task
from jaxhpo_envs.evaluation.setup import make_problem, resolve_space
from jaxhpo_envs.families import FAMILY_NAMES, get_estimator_family, get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.families.stages import Cache
from jaxhpo_envs.pools import Control
from jaxhpo_envs.spaces import as_space, load_space

FOREST = {
    "bootstrap": [True, False],
    "max_features": ["sqrt", 0.8],
    "min_samples_leaf": [1, 4],
    "max_depth": [None, 3],
}
BOOSTING = {
    "subsample": [0.6, 1.0],
    "colsample_bytree": [0.6, 1.0],
    "colsample_bynode": [0.5, 1.0],
    "max_bin": [None, 16],
    "num_parallel_tree": [None, 2],
    "grow_policy": ["depthwise", "lossguide"],
}
SVM = {
    "kernel": ["linear", "poly", "rbf", "sigmoid"],
    "gamma": ["scale", "auto", 0.05],
    "degree": [2, 3, 5],
    "coef0": [0.0, 0.5],
    "C": [0.3, 2.0],
}
CASES = {
    "forest": (RandomForestClassifier(random_state=1), FOREST, "neg_log_loss"),
    "extra trees": (ExtraTreesRegressor(random_state=1), FOREST, "r2"),
    "xgb classifier": (XGBClassifier(random_state=1), BOOSTING, "neg_log_loss"),
    "xgb regressor": (XGBRegressor(random_state=1), BOOSTING, "neg_mean_absolute_error"),
    "svc": (SVC(), SVM, "accuracy"),
    "svr": (SVR(), SVM, "r2"),
}


@pytest.fixture
def staged_fit_flags(monkeypatch):
    """Return a list that records, for each fit, whether its family's `stages` handled it."""
    flags = []
    for family in {type(get_family(name)) for name in ("random_forest", "xgboost", "svc")}:

        def record_stages(self, model, request, original=family.stages):
            stages = original(self, model, request)
            flags.append(stages is not None)
            return stages

        monkeypatch.setattr(family, "stages", record_stages)
    return flags


def compute_reference_score(problem, params, metric):
    (train, valid), X, y, weights = problem.splits[0], problem.X, problem.y, problem.weights
    model = clone(problem.estimator).set_params(**params)
    model.fit(X[train], y[train], sample_weight=None if weights is None else weights[train])
    keywords = {} if weights is None else {"sample_weight": weights[valid]}
    return get_scorer(metric)(model, X[valid], y[valid], **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("case", CASES)
def test_staged_fit_matches_an_independent_fit(case, seed, staged_fit_flags):
    estimator, choices, metric = CASES[case]
    rng = np.random.default_rng(seed)
    if metric in ("accuracy", "neg_log_loss"):
        X, y = make_classification(
            150, 8, n_informative=5, n_classes=2 + seed % 2, random_state=seed
        )
    else:
        X, y = make_regression(150, 8, noise=5.0, random_state=seed)
    checkpoints = (2, 5, 9) if get_estimator_family(estimator).size_param else ()
    if checkpoints and seed % 3 == 1:
        X[rng.random(X.shape) < 0.1] = np.nan
    if checkpoints and seed % 3 == 2:
        X = sparse.csr_array(np.where(X > 0, X, 0))
    weights = rng.uniform(0.2, 2, 150) if seed >= 3 else None
    problem = make_problem(estimator, X, y, scoring=metric, cv=3, weights=weights)
    params = {name: options[rng.integers(len(options))] for name, options in choices.items()}

    fitter = Fitter(problem, expects_reuse=True)
    if not checkpoints:
        fitter.run(Control(), Task(params | {"kernel": "rbf", "gamma": 9.0}, Step(0)))
        staged_fit_flags.clear()
    # The second task finds a smaller forest, the quantiles or the kernel in the cache.
    fitter.run(Control(), Task(params, Step(0), checkpoints[:1], reuse_key=0))
    fit = fitter.run(Control(1 + seed % 2), Task(params, Step(0), checkpoints, reuse_key=0))
    assert (fit.error, staged_fit_flags, list(fit.measurements)) == (
        None,
        [True, True],
        list(checkpoints or [None]),
    )
    for n_iterations, measurement in fit.measurements.items():
        expected = compute_reference_score(
            problem, params | ({"n_estimators": n_iterations} if n_iterations else {}), metric
        )
        # XGBoost's scores are float32, and newer versions can differ in their last bit.
        assert measurement.value == pytest.approx(expected, rel=2e-7 if "xgb" in case else 1e-12)


@pytest.mark.parametrize(
    "estimator",
    [
        XGBClassifier(n_estimators=4, booster="dart", rate_drop=0.5),
        XGBClassifier(n_estimators=4, booster="gblinear", updater="coord_descent"),
        XGBClassifier(n_estimators=4, tree_method="exact"),
        XGBClassifier(n_estimators=4, objective="binary:hinge"),
        RandomForestClassifier(4, random_state=np.random.RandomState(0)),
        RandomForestClassifier(30, oob_score=True, random_state=0),
        SVC(kernel=lambda a, b: a @ b.T),
        SVC(max_iter=5),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.filterwarnings("ignore")
def test_staged_fit_is_not_used_where_it_could_differ(estimator, staged_fit_flags, binary):
    problem = make_problem(estimator, *binary, scoring="accuracy", cv=3)
    checkpoints = create_factory(estimator).create_spec({}).fidelity.iterations
    fit = Fitter(problem, expects_reuse=True).run(Control(), Task({}, Step(0), checkpoints))
    assert not any(staged_fit_flags)
    assert [measurement.value for measurement in fit.measurements.values()] == [
        compute_reference_score(problem, {}, "accuracy")
    ]


def test_no_kernel_matrix_beyond_the_memory_cap(staged_fit_flags, binary):
    fit = Fitter(make_problem(SVC(), *binary), True, cache_bytes=100_000).run(
        Control(), Task({}, Step(0))
    )
    assert (fit.error, staged_fit_flags) == (None, [False])


def test_cache_evicts_the_least_recently_used_entry():
    cache = Cache(10)
    for key, byte_count in [("a", 4), ("b", 4), ("a", 4), ("c", 4), ("huge", 11)]:
        cache.put(key, key, byte_count)
    assert [cache.get(key) for key in ("a", "b", "c", "huge")] == ["a", None, "c", None]


@pytest.mark.slow
def test_paper_forest_space_has_1448_distinct_models():
    space = load_space(get_family("random_forest").get_space_file("paper"))
    factory = create_factory(RandomForestClassifier(), space)
    fixed_iterations_space = space.fix_params({"n_estimators": 100})
    assert (
        len(
            {
                factory.create_spec(fixed_iterations_space.decode(point)).model_key
                for point in fixed_iterations_space.grid()
            }
        )
        == 1448
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "grid", "n_models"),
    [
        (
            RandomForestClassifier(min_samples_leaf=3, random_state=0),
            {
                "n_estimators": [2, 4, 6],
                "criterion": ["entropy", "log_loss"],
                "min_samples_split": [2, 6, 7],
            },
            2,
        ),
        (XGBClassifier(subsample=0.7), {"n_estimators": [2, 3, 9], "max_depth": [1, 3]}, 2),
        (SVC(), {"C": [0.5, 2], "kernel": ["linear", "rbf"], "gamma": ["scale", "auto"]}, 6),
    ],
    ids=["forest", "xgboost", "svc"],
)
def test_grid_has_scikit_learns_scores_from_fewer_fits(estimator, grid, n_models, binary):
    def get_scores_by_params(search):
        results = search.fit(*binary).cv_results_
        return {
            tuple(sorted(params.items())): score
            for params, score in zip(results["params"], results["mean_test_score"], strict=True)
        }

    options = {"scoring": "roc_auc", "cv": 2}
    search = SearchCV(estimator, grid, agent="grid", **options)
    assert get_scores_by_params(search) == pytest.approx(
        get_scores_by_params(GridSearchCV(estimator, grid, **options))
    )
    assert search.n_fits_ == 2 * n_models


def test_preprocessing_is_fitted_once_for_each_fold_and_setting(binary, tmp_path):
    def log_training_call(X):
        with (tmp_path / "log").open("a") as log:
            log.write("train\n" if len(X) > 60 else "")
        return X

    pipeline = make_pipeline(FunctionTransformer(log_training_call), StandardScaler(), SVC())
    space = {"svc__C": [0.1, 1, 10], "standardscaler__with_std": [True, False]}
    search = SearchCV(pipeline, space, cv=3, n_jobs=1, refit=False, early_stop=False)
    search.fit(*binary)
    assert (tmp_path / "log").read_text().count("train") == 3 * 2


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_cross_val_score_of_best_params_equals_best_score(name, task, binary, regression):
    family = get_family(name)
    if not family.classes[task == "regression"]:
        pytest.skip("a classifier only")
    X, y = binary if task == "classification" else regression
    frame = pd.DataFrame(X).add_prefix("x")
    frame["kind"] = pd.Categorical(np.where(X[:, 0] > 0.5, None, np.where(X[:, 1] > 0, "a", "b")))
    frame.loc[::9, "x2"] = np.nan
    pipeline = build_pipeline(family, task, seed=0)
    metric = "r2" if task == "regression" else "roc_auc"
    search = SearchCV(pipeline, scoring=metric, cv=2, max_trials=2, random_state=0).fit(frame, y)
    best_pipeline = clone(pipeline).set_params(**search.best_params_)
    scores = cross_val_score(best_pipeline, frame, y, scoring=metric, cv=search.splits_)
    # The network computes in float32, and a worker's rounding differs.
    assert scores.mean() == pytest.approx(search.best_score_, rel=1e-6 if name == "mlp" else 1e-9)
    assert search.best_score_ > 0.5


def test_unknown_library_parameter_disables_staged_fits(monkeypatch, staged_fit_flags, binary):
    # To the family, an option that is missing from its list is a new one.
    family = get_family("random_forest")
    monkeypatch.setattr(family, "safe_params", family.safe_params - {"ccp_alpha"})
    forest = RandomForestClassifier(3, random_state=0)
    fitter, factory = Fitter(make_problem(forest, *binary)), create_factory(forest, as_space({}))
    for alpha, is_shared in [(0.1, False), (0.0, True)]:
        assert fitter.run(Control(), Task({"ccp_alpha": alpha}, Step(0), (3,))).error is None
        equivalent_params = [
            {"ccp_alpha": alpha, "criterion": name} for name in ("entropy", "log_loss")
        ]
        n_models = len({factory.create_spec(params).model_key for params in equivalent_params})
        assert (any(staged_fit_flags), n_models == 1) == (is_shared, is_shared)


@pytest.mark.parametrize(
    ("model", "omitted_names"),
    [
        (XGBClassifier(tree_method="exact"), {"colsample_bynode", "max_bin", "n_estimators"}),
        (LGBMClassifier(boosting_type="goss", verbose=-1), {"subsample", "subsample_freq"}),
        (LGBMClassifier(data_sample_strategy="goss", verbose=-1), {"subsample", "subsample_freq"}),
        (LGBMClassifier(eta=0.2, min_data=9, verbose=-1), {"learning_rate", "min_child_samples"}),
    ],
)
def test_built_in_space_omits_ranges_that_user_parameters_exclude(model, omitted_names, binary):
    search = SearchCV(model, max_trials=2, cv=2, error_score="raise", refit=False, random_state=0)
    all_names = set(resolve_space(type(model)(), None, binary[0]).names)
    assert all_names - search.fit(*binary).best_params_.keys() == omitted_names


def test_logistic_regression_after_c_is_removed(binary):
    class LogisticRegression(RidgeClassifier):
        __module__ = "sklearn.linear_model"

    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    check_names(pipeline, resolve_space(pipeline, None, binary[0]).names)
    problem, params = make_problem(pipeline, *binary), {"logisticregression__C": 0.25}
    assert Fitter(problem).run(Control(), Task(params, Step(0))).error is None
    assert problem.refit(params, 1)[-1].alpha == 4
    assert "C" not in resolve_space(LogisticRegression(alpha=2.0), None, binary[0]).names
