"""A time budget always leaves a model, and a resume never replaces it with a worse one."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from jaxhpo import AutoClassifier, load_model

pytestmark = pytest.mark.slow

BLEND_OPTIONS = "--model", "logistic_regression", "--model", "xgboost"
# Expires before the first fit can start.
EXPIRED_BUDGET = "--time-budget", 0.001


@pytest.fixture
def frame(binary, tmp_path):
    frame = pd.DataFrame(binary[0]).add_prefix("x").assign(y=binary[1])
    frame.to_csv(tmp_path / "table.csv", index=False)
    return frame


@pytest.fixture
def run_command(jaxhpo, frame, tmp_path):
    def run_command(name, *options):
        directory = tmp_path / "study"
        arguments = [tmp_path / "table.csv", "--cv", 2, "--agent", "random", "--out"] * (
            name == "run"
        )
        result = jaxhpo(name, *arguments, directory, *options, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run_command


@pytest.mark.parametrize(
    "options", [BLEND_OPTIONS, (*BLEND_OPTIONS, "--refit-all"), ("--model", "xgboost")]
)
def test_a_resume_never_saves_a_model_that_validates_worse(run_command, jaxhpo, frame, options):
    first = run_command("run", *options, "--max-trials", 4)
    directory = Path(first["study"])
    expected = load_model(directory).predict_proba(frame)
    timed_out = run_command("resume", *EXPIRED_BUDGET)
    assert timed_out["valid_score"] == pytest.approx(first["valid_score"])
    assert timed_out["test_score"] == pytest.approx(first["test_score"])
    np.testing.assert_allclose(load_model(directory).predict_proba(frame), expected, atol=1e-6)
    extended = run_command("resume", "--time-budget", 3600, "--max-trials", 8)
    assert extended["valid_score"] >= first["valid_score"]


def test_a_resume_removes_the_report_of_the_older_model(run_command, jaxhpo):
    directory = Path(run_command("run", *BLEND_OPTIONS, "--max-trials", 2)["study"])
    assert jaxhpo("report", directory).exit_code == 0
    run_command("resume")
    assert (directory / "report.html").exists()
    run_command("resume", "--max-trials", 3)
    assert {"report.html", "trials.csv"}.isdisjoint(path.name for path in directory.iterdir())


def test_a_timed_resume_after_a_kill_blends_the_earlier_trials(run_command):
    first = run_command("run", *BLEND_OPTIONS, "--max-trials", 4)
    Path(first["study"], "model.skops").unlink()
    resumed = run_command("resume", "--time-budget", 3600, "--max-trials", 5)
    best_score = max(best["score"] for best in resumed["best_by_model"].values())
    assert resumed["valid_score"] >= max(best_score, first["valid_score"] - 1e-3)


@pytest.mark.parametrize("options", [BLEND_OPTIONS, ("--model", "logistic_regression")])
def test_with_no_time_for_a_fit_the_model_is_a_constant(run_command, jaxhpo, frame, options):
    report = run_command("run", *options, *EXPIRED_BUDGET)
    probabilities = load_model(report["study"]).predict_proba(frame)[:, 1]
    assert report["fitted_on"] == "nothing"
    assert probabilities == pytest.approx(frame["y"].mean(), abs=0.02)
    assert "constant" in jaxhpo("resume", report["study"]).stdout
    assert jaxhpo("report", report["study"]).exit_code == 0
    assert run_command("resume", "--max-trials", 4)["valid_score"] > report["valid_score"]


def test_a_stored_auto_search_keeps_its_blend_under_a_short_budget(binary, tmp_path):
    models = [(LogisticRegression(), {}), (DecisionTreeClassifier(random_state=0), {})]
    auto = AutoClassifier(models, cv=2, agent="grid", random_state=0, storage=tmp_path)
    expected = auto.fit(*binary).predict_proba(binary[0])
    auto.set_params(time_budget=0.001).fit(*binary)
    np.testing.assert_allclose(auto.predict_proba(binary[0]), expected, atol=1e-6)
