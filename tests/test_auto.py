"""Blends of several families, from the command line and from Python."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, f1_score, log_loss, make_scorer
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

from jaxhpo import AutoClassifier, AutoRegressor, JaxhpoError, load_model, load_trials
from jaxhpo.policies.pretrained.joint_prior import create_joint_prior
from jaxhpo.policies.pretrained.prior import Prior
from jaxhpo.storage.database import Study
from jaxhpo_envs.families import get_family

pytestmark = pytest.mark.slow

THREE_MODELS = "--model", "xgboost", "--model", "svc", "--model", "extra_trees"
# The pretrained agent compiles a program for each set of models.
QUICK_OPTIONS = "--max-trials", 3, "--cv", 2, "--agent", "paper", "--json"


@pytest.fixture(scope="module")
def shop():
    rng, row_count = np.random.default_rng(0), 300
    frame = pd.DataFrame(
        {
            "day": pd.Timestamp(2024, 1, 1) + pd.to_timedelta(np.arange(row_count), "D"),
            "size": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "city": rng.choice(["Bern", "Köln", None], row_count),
            "note": [
                f"order {index} came in {rng.choice(['good', 'poor'])} shape"
                for index in range(row_count)
            ],
        }
    )
    price = 3 * frame["size"].fillna(0) + 2 * (frame["city"] == "Bern") + rng.normal(size=row_count)
    return frame.assign(price=price, band=pd.qcut(price, 3, ["low", "mid", "high"]).astype(str))


@pytest.fixture
def run_study(jaxhpo, shop, tmp_path):
    shop.to_csv(tmp_path / "shop.csv", index=False)

    def run_study(*options):
        result = jaxhpo("run", tmp_path / "shop.csv", *options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_study


def get_test_rows(report):
    with Study.open(Path(report["study"])) as study:
        return study.read_arrays("test_split")["1"]


def test_auto_saves_the_blend_that_it_tested(run_study, jaxhpo, shop, script):
    report = run_study("--model", "auto", "--drop", "price", "--max-trials", 6, "--cv", 2, "--json")
    study_directory, test = report["study"], shop.iloc[get_test_rows(report)]
    assert len(set(load_trials(study_directory)["param_model"])) == 6
    assert sum(member["weight"] for member in report["members"]) == pytest.approx(1)
    assert report["valid_score"] > report["best_by_model"][report["best_model"]]["score"]
    probabilities = load_model(study_directory).predict_proba(test)
    assert log_loss(test["band"], probabilities) == pytest.approx(-report["test_score"])
    assert report["test_score"] > -0.8
    source = (
        f"import sys, jaxhpo; jaxhpo.load_model({study_directory!r}); print('jax' in sys.modules)"
    )
    assert script(source) == "False"
    assert "optimistic" in jaxhpo("resume", study_directory).stdout
    assert 'id="members"' in Path(jaxhpo("report", study_directory).stdout.strip()).read_text()

    Path(study_directory, "model.skops").unlink()
    assert jaxhpo("resume", study_directory).exit_code == 0
    np.testing.assert_allclose(
        load_model(study_directory).predict_proba(test), probabilities, atol=1e-5
    )


def test_an_extended_study_blends_its_earlier_trials(run_study, jaxhpo, tmp_path):
    (tmp_path / "space.toml").write_text("[svc]\nC = [1, 2]\n[ridge]\nalpha = [1, 2]")
    models = "--model", "ridge", "--model", "svc", "--space", tmp_path / "space.toml"
    options = *models, "--target", "price", "--drop", "band", "--cv", 2, "--json", "--no-racing"
    options += "--agent", "random"
    uninterrupted, partial = (run_study(*options, "--max-trials", count) for count in (4, 2))
    resumed = json.loads(jaxhpo("resume", partial["study"], "--max-trials", 4, "--json").stdout)
    assert resumed["n_fits"] == 4
    assert resumed["members"] == uninterrupted["members"]
    assert resumed["test_score"] == pytest.approx(uninterrupted["test_score"])


def test_time_ordered_blend_is_refitted_on_all_rows(run_study):
    report = run_study(
        *THREE_MODELS, *QUICK_OPTIONS, "--drop", "price", "--time", "day", "--ensemble", 1
    )
    (member,) = report["members"]
    assert (member["model"], report["fitted_on"]) == (report["best_model"], "all")
    assert [len(models) for models in load_model(report["study"]).estimator.estimators] == [1]


@pytest.mark.parametrize("agent", ["paper", "random", "grid"])
def test_every_agent_searches_several_models(agent, binary):
    models = [
        (LogisticRegression(), {"C": [0.1, 1]}),
        (DecisionTreeClassifier(), [{"max_depth": [2]}, {"max_leaf_nodes": [3]}]),
    ]
    auto = AutoClassifier(models, cv=2, agent=agent, n_envs=2, random_state=0).fit(*binary)
    assert (auto.stop_reason_, len(auto.cv_results_["params"])) == ("exhausted", 4)


def test_raw_frames_weights_groups_and_pickles(shop, tmp_path):
    X, y, reported_trials = shop.drop(columns=["price", "band"]), shop["band"], []
    auto = AutoClassifier(["xgboost", "svc"], cv=2, max_trials=2, random_state=0, storage=tmp_path)
    auto.set_params(callbacks=[reported_trials.append])
    keywords = {"sample_weight": np.where(y == "mid", 9.0, 1.0), "groups": X.index // 10}
    auto.fit(X, y, **keywords)
    assert [trial.params["model"] for trial in reported_trials] == ["xgboost", "svc"]
    assert auto.predict_proba(X)[:, list(auto.classes_).index("mid")].mean() > 0.45
    assert (pickle.loads(pickle.dumps(auto)).predict(X.iloc[:, ::-1]) == auto.predict(X)).all()
    resumed = clone(auto).fit(X, y, **keywords)
    np.testing.assert_allclose(resumed.predict_proba(X), auto.predict_proba(X), atol=1e-5)
    with pytest.raises(JaxhpoError, match="has changed"):
        clone(auto).set_params(models=["xgboost", "extra_trees"]).fit(X, y, **keywords)


def test_random_labels_score_like_the_class_prior():
    models, ratios = ["xgboost", "svc", "extra_trees", "logistic_regression"], []
    for rng in map(np.random.default_rng, range(4)):
        X, y = rng.normal(size=(3150, 8)), (rng.random(3150) < 0.3).astype(int)
        auto = AutoClassifier(models, max_trials=4, random_state=0).fit(X[:150], y[:150])
        baseline_loss = log_loss(y[150:], np.full(3000, y[:150].mean()))
        ratios.append(log_loss(y[150:], auto.predict_proba(X[150:])) / baseline_loss)
    assert np.mean(ratios) < 1.01


def test_threshold_is_tuned_for_the_metric():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 2))
    y = X[:, 0] + rng.normal(size=4000) > 2.2
    auto = AutoClassifier(["logistic_regression"], "balanced_accuracy", max_trials=1, agent="grid")
    assert balanced_accuracy_score(y, auto.fit(X, y).predict(X)) > 0.78


def test_scorers_may_name_the_labels(binary):
    X, y = binary[0], np.where(binary[1] & (binary[0][:, 0] > -1), "churned", "stayed")
    models = [(LogisticRegression(class_weight={"churned": 2}), {}), "xgboost"]
    scores = [
        AutoClassifier(models, scoring, cv=2, max_trials=2, agent="random", random_state=0)
        .fit(X, y)
        .valid_score_
        for scoring in ("f1", make_scorer(f1_score, pos_label="churned"))
    ]
    assert scores[0] == pytest.approx(scores[1]) and scores[0] > 0.5


def test_a_crashing_model_fails_only_its_own_trials(binary):
    class CrashingClassifier(LogisticRegression):
        def fit(self, X, y):
            os._exit(1)

    auto = AutoClassifier([(CrashingClassifier(), {}), (LogisticRegression(), {})], cv=2).fit(
        *binary
    )
    assert sorted(auto.cv_results_["state"]) == ["complete", "failed"]
    assert [member["model"] for member in auto.members_] == ["logistic_regression"]


def test_a_blend_on_a_cluster(client, binary):
    auto = AutoClassifier(["xgboost", "svc"], cv=2, max_trials=2, random_state=0)
    expected = clone(auto).fit(*binary).predict_proba(binary[0])
    actual = auto.set_params(client=client).fit(*binary).predict_proba(binary[0])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("estimator_class", "first", "second"),
    [
        (AutoClassifier, LogisticRegression(), DecisionTreeClassifier(random_state=0)),
        (AutoRegressor, Ridge(), DecisionTreeRegressor(random_state=0)),
    ],
)
def test_scikit_learns_estimator_checks(estimator_class, first, second):
    auto = estimator_class([(first, {}), (second, {})], cv=2, random_state=0)
    expected = {"check_sample_weight_equivalence_on_dense_data": "The encoder is unweighted."}
    results = check_estimator(auto, expected_failed_checks=expected, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.parametrize("n_classes", [0, 2, 4])
def test_vectorized_margins_match_libsvm(n_classes):
    rng = np.random.default_rng(n_classes)
    X, y = rng.normal(size=(200, 3)), rng.integers(n_classes or 50, size=200)
    model, method = (SVC(), "decision_function") if n_classes else (SVR(), "predict")
    actual = get_family("svc").compute_output(model.fit(X, y), method, X + 0.1)
    np.testing.assert_allclose(actual, getattr(model, method)(X + 0.1), atol=1e-9)


def test_joint_prior_matches_each_models_prior():
    rng = np.random.default_rng(0)
    first, second = (
        Prior(*(rng.normal(size=a.shape) for a in Prior.create_flat(row_count, 4)))
        for row_count in (2, 1)
    )
    joint = create_joint_prior(
        [(first, [1, 2], 1.0, 9.0), (None, [], -1.0, 2.0), (second, [3], 0.0, 9.0)], 4
    )
    points = np.array([[1 / 6, 0.1, 0.8, 0.5], [0.5, 0.5, 0.5, 0.5], [5 / 6, 0.5, 0.5, 0.3]])
    expected = first.predict(points[:1, 1:3])[1][0], np.log(2), second.predict(points[2:, 3:])[1][0]
    assert joint.predict(points)[1] == pytest.approx(expected, abs=1e-4)
    assert joint.predict(points)[0][1] == pytest.approx(-1, abs=1e-4)
