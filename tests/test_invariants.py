"""The saved model is the validated one, and scores at least as well as baselines."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score, get_scorer, log_loss, root_mean_squared_error
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from jaxhpo import AutoClassifier, AutoRegressor, load_model, load_rows, load_trials
from jaxhpo.storage.database import Study
from jaxhpo.storage.store import read_predictions
from jaxhpo_envs.scoring.confusion import score_counts
from jaxhpo_envs.scoring.metrics import resolve_metric_name

pytestmark = pytest.mark.slow

QUICK_OPTIONS = "--max-trials", 2, "--cv", 3, "--agent", "random", "--json"
REGRESSORS = [(Ridge(), {}), (DecisionTreeRegressor(max_depth=4, random_state=0), {})]
CLASSIFIERS = [(SVC(), {}), (DecisionTreeClassifier(max_depth=4, random_state=0), {})]


def make_regression_table(kind, seed, row_count=400):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    signal, noise = X[:, 0] + X[:, 1] / 2, rng.normal(size=row_count)
    y = {
        "heavy_tail": np.exp(5 + 2 * signal + noise),
        "outliers": 100 + 15 * signal + noise,
        "trend": 100 + np.arange(row_count) / 2 + 5 * signal + noise,
        "counts": 1 + rng.poisson(np.exp(1 + 1.5 * signal)),
        "noise": 10 + noise,
    }[kind]
    return pd.DataFrame(X).add_prefix("x").assign(day=np.arange(row_count) * 1.5), y.astype(float)


def make_class_table(priors, strength, seed, row_count=400):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    logits = np.log(priors) + strength * X[:, : len(priors)]
    y = (softmax(logits, axis=1).cumsum(axis=1) < rng.random((row_count, 1))).sum(axis=1)
    return pd.DataFrame(X).add_prefix("x"), y


@pytest.fixture
def run_study(jaxhpo, tmp_path):
    def run_study(X, y, *options):
        X.assign(y=y).to_csv(tmp_path / "train.csv", index=False)
        result = jaxhpo("run", tmp_path / "train.csv", *QUICK_OPTIONS, *options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_study


def fit_blend(kind, models, X, y, metric, cv):
    with warnings.catch_warnings(action="ignore"):
        return kind(models, metric, cv=cv, agent="grid", random_state=0).fit(X, y)


def score_on_splits(model, X, y, metric, splits):
    scorer = get_scorer(resolve_metric_name(metric))
    return np.mean([scorer(model.fit(X.iloc[a], y[a]), X.iloc[b], y[b]) for a, b in splits])


@pytest.mark.parametrize("metric", ["rmse", "mae", "rmsle", "mape", "r2", "median_absolute_error"])
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["heavy_tail", "counts", "noise"])))
def test_regression_blend_scores_at_least_its_best_trial_and_a_constant(seed, kind, metric):
    X, y = make_regression_table(kind, seed)
    splits = list(KFold(3, shuffle=True, random_state=seed).split(X))
    blend = fit_blend(AutoRegressor, REGRESSORS, X, y, metric, splits)
    assert blend.valid_score_ >= blend.best_score_ - 1e-9 * abs(blend.best_score_)
    for strategy in ("mean", "median"):
        constant = score_on_splits(DummyRegressor(strategy=strategy), X, y, metric, splits)
        assert blend.valid_score_ >= constant - 0.03 * max(abs(constant), metric == "r2")
    assert blend.predict(X * 3).min() >= 0


@pytest.mark.parametrize("metric", ["logloss", "brier", "accuracy", "balanced_accuracy", "mcc"])
@pytest.mark.parametrize(
    ("priors", "strength"), [([0.94, 0.06], 1), ([0.7, 0.3], 0), ([0.8, 0.15, 0.05], 1)]
)
def test_classifier_blend_scores_at_least_its_best_trial_and_a_constant(priors, strength, metric):
    X, y = make_class_table(priors, strength, seed=len(metric))
    splits = list(KFold(3, shuffle=True, random_state=0).split(X))
    blend = fit_blend(AutoClassifier, CLASSIFIERS, X, y, metric, splits)
    assert blend.valid_score_ >= blend.best_score_ - 1e-6
    assert blend.valid_score_ >= score_on_splits(DummyClassifier(), X, y, metric, splits) - 0.005


@pytest.mark.parametrize("metric", ["f1", "roc_auc", "neg_log_loss", "neg_mean_absolute_error"])
def test_the_validation_score_is_that_of_the_saved_fold_models(metric):
    """Two splits with the same rows make the saved blend the one that each split validated."""
    kind, models, (X, y) = AutoClassifier, CLASSIFIERS, make_class_table([0.85, 0.15], 1.5, 0)
    if "error" in metric:
        kind, models, (X, y) = AutoRegressor, REGRESSORS, make_regression_table("heavy_tail", 0)
    train, valid = np.arange(400), np.arange(200, 400)
    blend = fit_blend(kind, models, X, y, metric, [(train, valid)] * 2)
    score = get_scorer(metric)(blend, X.iloc[valid], y[valid])
    assert blend.valid_score_ == pytest.approx(score, rel=1e-4)


def test_a_callable_scorer_scores_the_blend():
    def score_worst_error(model, X, y):
        return -np.abs(model.predict(X) - y).max()

    X, y = make_regression_table("counts", 0)
    blend = fit_blend(AutoRegressor, REGRESSORS, X, y, score_worst_error, 3)
    assert blend.valid_score_ >= blend.best_score_ - 1e-9


@pytest.mark.parametrize("typos", [[99999], [-1e9], [1100, 99999, 99999], [9999] * 5])
def test_blend_ignores_outlier_targets(typos):
    (X, y), (X_new, y_new) = (make_regression_table("outliers", seed) for seed in (0, 1))
    y[np.arange(len(typos)) * 71] = typos
    with pytest.warns(match="leave out the rows whose target is"):
        blend = AutoRegressor(REGRESSORS, cv=3, agent="grid").fit(X, y)
    assert root_mean_squared_error(y_new, blend.predict(X_new)) < 1.3


def test_extreme_targets_that_a_feature_explains_are_learned():
    X, y = make_regression_table("outliers", 0)
    X["is_bulk_order"] = X.index < 6
    y[:6] += 50_000
    blend = AutoRegressor(REGRESSORS, cv=3, agent="grid", random_state=0).fit(X, y)
    assert blend.predict(X[:6]).min() > 40_000


def test_single_family_and_refit_all_ignore_outlier_targets(run_study):
    (X, y), (X_new, y_new) = (make_regression_table("outliers", seed) for seed in (0, 1))
    y[::67] = 99999
    directory = run_study(X, y, "--refit-all")["study"]
    assert root_mean_squared_error(y_new, load_model(directory).predict(X_new)) < 6
    assert len(load_rows(directory)[1]) == 394


def test_a_heavy_tail_is_learned_on_the_scale_of_the_metric(run_study):
    report = run_study(*make_regression_table("heavy_tail", 0), "--metric", "rmsle")
    assert min(report["valid_score"], report["test_score"]) > -1.5


@pytest.mark.parametrize(
    "options", [[], ["--refit-all"], ["--model", "ridge", "--model", "xgboost", "--refit-all"]]
)
def test_a_trend_is_extrapolated_under_time_order(run_study, options):
    X, y = make_regression_table("trend", 0, row_count=800)
    report = run_study(X[:500], y[:500], "--target", "y", "--time", "day", *options)
    model = load_model(report["study"])
    low, high = model.predict_interval(X[500:], 0.9).T
    assert root_mean_squared_error(y[500:], model.predict(X[500:])) < 4
    assert np.mean((low <= y[500:]) & (y[500:] <= high)) > 0.7
    assert report["interval_coverage"] > 0.7


def test_growth_at_a_constant_rate_is_extrapolated(run_study):
    X, y = make_regression_table("outliers", 0, row_count=700)
    y *= np.exp(np.arange(700) / 150)
    model = load_model(run_study(X[:500], y[:500], "--target", "y", "--time", "day")["study"])
    assert np.mean(np.abs(model.predict(X[500:]) / y[500:] - 1)) < 0.1


def test_a_trend_that_has_ended_is_not_extrapolated(run_study):
    X, y = make_regression_table("trend", 0, row_count=800)
    y -= np.maximum(np.arange(800) - 150, 0) / 2
    model = load_model(run_study(X[:500], y[:500], "--target", "y", "--time", "day")["study"])
    assert abs(np.mean(model.predict(X[500:]) - y[500:])) < 5


@pytest.mark.parametrize("cv", [TimeSeriesSplit(3), ShuffleSplit(1, test_size=0.5), "holdout"])
def test_members_are_refitted_where_the_splits_leave_rows_unseen(cv):
    X, y = make_regression_table("trend", 0)
    blend = AutoRegressor([(DecisionTreeRegressor(), {})], cv=cv, agent="grid").fit(X, y)
    np.testing.assert_allclose(blend.predict(X), y, rtol=1e-5)


@pytest.mark.parametrize("model", ["ridge", "svc"])
def test_a_target_that_is_never_negative_gets_no_negative_prediction_or_bound(run_study, model):
    X, y = make_regression_table("counts", 0)
    saved = load_model(run_study(X, y, "--model", model)["study"])
    assert saved.predict(X * 2).min() >= 0
    assert saved.predict_interval(X * 2).min() >= 0


def test_trials_are_scored_at_the_threshold_that_is_saved(run_study):
    X, y = make_class_table([0.95, 0.05], 0.7, seed=0, row_count=11_500)
    scores = {}
    for metric in ("logloss", "f1"):
        report = run_study(X[:1500], y[:1500], "--metric", metric, "--max-trials", 4)
        scores[metric] = load_model(report["study"]).predict_proba(X[1500:])[:, 1]
    best_after_log_loss = max(
        f1_score(y[1500:], scores["logloss"] >= threshold) for threshold in expit(np.r_[-3:0:0.2])
    )
    assert f1_score(y[1500:], scores["f1"] >= report["threshold"]) > 0.85 * best_after_log_loss

    best = load_trials(report["study"]).query("state == 'complete'").nlargest(1, "score").iloc[0]
    with Study.open(Path(report["study"])) as study:
        predictions, splits = (
            read_predictions(study, int(best["number"])),
            study.read_arrays("splits"),
        )
    labels = load_rows(report["study"])[1]
    split_scores = [
        f1_score(labels[splits[str(2 * split + 1)]], probabilities[:, 1] >= report["threshold"])
        for split, probabilities in predictions.items()
    ]
    assert report["valid_score"] == pytest.approx(best["score"])
    assert report["valid_score"] == pytest.approx(np.mean(split_scores))


def test_one_family_favours_rare_classes_where_the_metric_does(run_study):
    X, y = make_class_table([0.85, 0.1, 0.05], 1.0, seed=0, row_count=4000)
    options = "--metric", "balanced_accuracy", "--model", "logistic_regression"
    model = load_model(run_study(X[:1000], y[:1000], *options)["study"])
    balanced = LogisticRegression(class_weight="balanced").fit(X[:1000], y[:1000])
    scorer = get_scorer("balanced_accuracy")
    assert scorer(model, X[1000:], y[1000:]) > scorer(balanced, X[1000:], y[1000:]) - 0.03


def test_scores_are_invariant_to_the_weight_scale(run_study):
    X, y = make_regression_table("outliers", 0)
    options = "--weight", "weight", "--max-trials", 1
    scores = [
        run_study(X.assign(weight=unit * (1 + X.index % 3)), y, *options)["test_score"]
        for unit in (1, 2**-13)
    ]
    assert scores[0] == pytest.approx(scores[1])
    weights = np.full(len(y), 2.0**-13)
    blend = AutoRegressor(REGRESSORS, cv=3, agent="grid", random_state=0).fit(X, y, weights)
    assert blend.score(X, y) > 0.99


def test_recall_does_not_select_the_all_positive_constant(run_study):
    X, y = make_class_table([0.3, 0.7], 2, seed=0)
    for models in (["xgboost"], ["xgboost", "--model", "logistic_regression"]):
        report = run_study(X, y, "--metric", "recall", "--model", *models)
        assert load_model(report["study"]).score(X, y) > 0.75


@pytest.mark.parametrize("strength", [0, 3])
def test_a_small_forest_scores_at_least_a_constant(run_study, tmp_path, strength):
    (tmp_path / "space.toml").write_text("n_estimators = [2]")
    X, y = make_class_table([0.25] * 4, strength, seed=0, row_count=2000)
    options = "--model", "random_forest", "--space", tmp_path / "space.toml"
    report = run_study(X[:600], y[:600], *options)
    loss = log_loss(y[600:], load_model(report["study"]).predict_proba(X[600:]))
    assert max(loss, -report["valid_score"]) < (1.1 if strength else 1.01 * np.log(4))


@pytest.mark.parametrize("class_count", [2, 4])
def test_metrics_from_counts_are_those_of_scikit_learn(class_count):
    rng = np.random.default_rng(class_count)
    names = ["f1", "jaccard", "recall"]
    metrics = [f"{name}_{average}" for name in names for average in ("macro", "weighted")]
    metrics += ["accuracy", "balanced_accuracy", "matthews_corrcoef", *names * (class_count == 2)]
    for row_count in (3, 5, 40):
        actual, predicted = rng.integers(class_count, size=(2, row_count))
        weights, matrix = rng.random(row_count), np.zeros((class_count, class_count))
        np.add.at(matrix, (actual, predicted), weights)
        model = DecisionTreeClassifier().fit(X := np.arange(row_count)[:, None], predicted)
        for metric in metrics:
            with warnings.catch_warnings(action="ignore"):
                expected = get_scorer(metric)(model, X, actual, sample_weight=weights)
            counts = matrix.diagonal(), matrix.sum(axis=0), matrix.sum(axis=1)
            assert score_counts(metric, *counts) == pytest.approx(expected, abs=1e-7)
