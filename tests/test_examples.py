import os
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.extended
def test_tune_learning_rate():
    losses = run_example("tune_learning_rate")["result"].best_value
    assert losses.shape == (8,)
    assert np.median(losses) < 1e-3


@pytest.mark.extended
def test_agent_on_cartpole():
    variables = run_example("agent_on_cartpole")
    assert variables["after"] > 3 * variables["before"]


def test_own_agent_on_fit_env():
    variables = run_example("own_agent_on_fit_env")
    assert len(variables["trials"]) == 32
    assert variables["mean_rewards"][-1] > max(0.95, variables["mean_rewards"][0])


def test_own_training_loop_resumes_exactly(tmp_path, capsys):
    train = run_example("own_training_loop")["train"]
    uninterrupted = train(tmp_path / "uninterrupted", 200)
    train(tmp_path / "parts", 100)
    capsys.readouterr()
    resumed = train(tmp_path / "parts", 200)
    assert capsys.readouterr().out == "after 200 updates: mean reward 1.00\n"
    jax.tree.map(np.testing.assert_array_equal, resumed, uninterrupted)


def test_log_to_mlflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    variables = run_example("log_to_mlflow")
    runs, results = (
        variables["runs"].sort_values("tags.mlflow.runName"),
        variables["search"].cv_results_,
    )
    assert list(runs["tags.state"]) == list(results["state"])
    is_complete = np.equal(results["state"], "complete")
    expected = np.where(is_complete, results["mean_test_score"], np.nan)
    assert len(runs) == 4 and is_complete.any()
    np.testing.assert_allclose(runs["metrics.score"], expected)
    assert list(map(float, runs["params.subsample"])) == list(results["param_subsample"])
