"""`max_predict_ms`, and the removal of members without a validated gain. No test reads a clock."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.pipeline import Pipeline

from jaxhpo import AutoClassifier, load_model
from jaxhpo.ensemble.greedy import SmoothLoss, select_weights
from jaxhpo.ensemble.validation import ValidationSet
from jaxhpo.ensemble.weighting import weigh_outputs
from jaxhpo.io.dataset import Roles, build_dataset
from jaxhpo.storage import row_timer
from jaxhpo.storage.row_timer import RowTimer
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions

PARSE_MS = 1.0


def simulate_ms(estimator):
    """A tree takes 1 ms, an SVC 3 ms, and a linear model 1 ms."""
    if isinstance(estimator, list):
        return sum(map(simulate_ms, estimator))
    if isinstance(estimator, Pipeline):
        final = estimator[-1]
        return getattr(final, "n_estimators", 3 if hasattr(final, "kernel") else 1)
    return simulate_ms(getattr(estimator, "estimators", []))


@pytest.fixture
def simulated_timer(monkeypatch):
    monkeypatch.setattr(RowTimer, "measure_ms", lambda _, model: PARSE_MS + simulate_ms(model))


def fit_auto(max_predict_ms, **params):
    X = np.random.default_rng(0).normal(size=(150, 2))
    models = ["svc", "logistic_regression"]
    auto = AutoClassifier(models, cv=3, max_trials=2, n_jobs=1, random_state=0, **params)
    auto.set_params(max_predict_ms=max_predict_ms).fit(X, np.square(X + 0.4).sum(axis=1) > 1.5)
    blend = auto.model_.estimator
    assert auto.predict_proba(X).shape == (150, 2)
    return {m["model"]: len(e) for m, e in zip(auto.members_, blend.estimators, strict=True)}


@pytest.mark.parametrize(
    ("max_predict_ms", "expected"),
    [(100, {"svc": 3}), (8, {"svc": 2}), (4.5, {"svc": 1}), (3.5, {"logistic_regression": 2})],
)
def test_blend_meets_the_limit_with_its_best_members(simulated_timer, max_predict_ms, expected):
    assert fit_auto(max_predict_ms) == expected


def test_blend_that_is_slower_than_its_parts_is_selected_again(monkeypatch):
    def measure_ms(_, model):
        return PARSE_MS + simulate_ms(model) + 2 * hasattr(model, "plan")

    monkeypatch.setattr(RowTimer, "measure_ms", measure_ms)
    assert fit_auto(4.5) == {"logistic_regression": 1}


def test_timer_reports_the_minimum_of_all_its_measurements(monkeypatch):
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=20, tz="UTC"), "y": range(20)})
    dataset = build_dataset(RawTable.from_frame(frame), Roles(task="regression"), ReadOptions())
    timer, model = RowTimer(dataset.X, dataset.schema), DummyRegressor().fit(dataset.X, dataset.y)
    for step_ms, expected in [(3, 3), (2, 2), (5, 2)]:
        clock = SimpleNamespace(perf_counter=itertools.count(0, step_ms / 1000).__next__)
        monkeypatch.setattr(row_timer, "time", clock)
        assert timer.measure_ms(model) == pytest.approx(expected)


def test_unreachable_limit_gives_the_quickest_trial_and_a_warning(simulated_timer, tmp_path):
    assert fit_auto(None, storage=tmp_path) == {"svc": 3}
    # The stored blend validates better, and the study has no fold models to measure.
    with pytest.warns(UserWarning, match=r"takes 2.0 ms, which exceeds max_predict_ms=0.5"):
        assert fit_auto(0.5, storage=tmp_path) == {"logistic_regression": 1}


@pytest.mark.parametrize("value", [0, -1, "1", np.nan])
def test_invalid_limit_is_refused(value):
    with pytest.raises(JaxhpoError, match="max_predict_ms must be a number of milliseconds"):
        fit_auto(value)


@pytest.mark.slow
def test_blend_limit_survives_resume(jaxhpo, table, tmp_path, simulated_timer):
    study, models = tmp_path / "study", ["--model", "svc", "--model", "logistic_regression"]
    options = "--max-trials", 2, "--max-predict-ms", 4, "--workers", 1, "--out", study
    assert "One row alone takes 3.0 ms" in jaxhpo("run", table, *models, *options).stdout
    expected = load_model(study).estimator.plan
    (study / "model.skops").unlink()
    jaxhpo("resume", study, "--workers", 1)
    assert load_model(study).estimator.plan == expected
    report = json.loads(jaxhpo("resume", study, "--max-trials", 3, "--workers", 1, "--json").stdout)
    assert (report["predict_ms"], report["max_predict_ms"]) == (3, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("max_predict_ms", "tree_count"), [(46, 40), (10, 1), (0.5, 1)])
def test_one_family_gives_way_to_fewer_members_or_a_quicker_trial(
    jaxhpo, table, tmp_path, simulated_timer, max_predict_ms, tree_count
):
    study, space = tmp_path / "study", tmp_path / "space.toml"
    space.write_text("n_estimators = [1, 40]\nmax_features = [1]\n")
    options = "--space", space, "--agent", "grid", "--cv", 2, "--ensemble", 2, "--workers", 1
    limit = "--max-predict-ms", max_predict_ms
    text = jaxhpo("run", table, "--model", "extra_trees", *options, *limit, "--out", study).stdout
    assert simulate_ms(load_model(study).estimator) == tree_count
    assert ("exceeds --max-predict-ms 0.5" in text) == (max_predict_ms == 0.5)


@pytest.mark.parametrize("seed", range(5))
def test_members_stay_within_each_cost_limit(seed):
    rng = np.random.default_rng(seed)
    errors, costs = rng.normal(size=(12, 200)), rng.random((12, 2))
    weights = select_weights(errors, lambda e: -np.square(e).mean(axis=1), 12, costs, (1.5, 2.0))
    assert (weights > 0).sum() > 1
    assert (costs[weights > 0].sum(axis=0) <= (1.5, 2.0)).all()


@pytest.mark.parametrize("seed", range(5))
def test_member_without_a_validated_gain_is_removed(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=2000)
    validation = ValidationSet(make_problem(DummyRegressor(), y[:, None], y, cv=5))
    first, second = validation.y + rng.normal(size=(2, 2000))
    near_copies = first + 0.03 * rng.normal(size=(3, 2000))
    arguments = SmoothLoss(validation), [second, *near_copies], 5
    weights = weigh_outputs(*arguments, removes_weak_members=True)[0]
    assert weights[0] == pytest.approx(0.5, abs=0.1)
    assert np.count_nonzero(weights) == 2 < np.count_nonzero(weigh_outputs(*arguments)[0])
