"""Collecting meta-data and recordings, and training on meta-data."""

import logging

import numpy as np
import pandas as pd
import pytest
from sklearn.svm import SVC

from jaxhpo import JaxhpoError, SearchCV
from jaxhpo.io.dataset import Roles, load_dataset
from jaxhpo.policies.pretrained.weights import load_shipped_weights, load_weights
from jaxhpo.pretraining import pruner
from jaxhpo.pretraining.meta_data import read_meta_data
from jaxhpo.pretraining.record import record_trials
from jaxhpo.pretraining.train import train
from jaxhpo_envs import load_curves
from jaxhpo_envs.families import parse_family_names
from jaxhpo_envs.replay.recordings import load_recordings

pytestmark = pytest.mark.slow


@pytest.fixture
def table_path(binary, tmp_path):
    path = tmp_path / "table.parquet"
    pd.DataFrame(binary[0]).add_prefix("x").assign(y=binary[1]).to_parquet(path)
    return path


@pytest.fixture
def collect(jaxhpo):
    """A function that runs `jaxhpo collect` with a minimal budget and returns its log lines."""

    def run_collect(*arguments):
        result = jaxhpo("collect", *arguments, "--seconds", 1e-9, "--workers", 2)
        assert result.exit_code == 0, result.stderr
        return result.stderr.splitlines()

    return run_collect


def test_collect_resumes_meta_data_and_reads_a_study(table_path, collect, jaxhpo, tmp_path):
    output_path, study_directory = tmp_path / "meta.parquet", tmp_path / "study"
    options = "--model", "svc", "--out", output_path
    assert collect(table_path, *options) == ["svc on table: 20 configurations"]
    jaxhpo("run", table_path, "--model", "svc", "--max-trials", 5, "--out", study_directory)
    assert collect(table_path, study_directory, *options) == ["svc on study: 5 configurations"]
    assert collect(study_directory, "--out", output_path) == []
    rows = read_meta_data(output_path).query("table == 'table'")
    assert rows["metric"].value_counts().to_dict() == {"accuracy": 20, "balanced_accuracy": 20}


@pytest.mark.extended
def test_collect_records_each_auto_family_and_resumes(table_path, collect, tmp_path):
    directory = tmp_path / "recordings"
    arguments = table_path, "--model", "auto", "--out", directory
    collect(*arguments)
    assert set(load_recordings(directory)["table"]) == set(
        parse_family_names("auto", "classification")
    )
    (directory / "table/svc.npz").unlink()
    assert collect(*arguments) == ["svc on table: 1 configurations"]


def test_collect_rejects_duplicate_table_names_and_invalid_outputs(table_path, jaxhpo, tmp_path):
    result = jaxhpo("collect", table_path, "other/table.csv", "--out", tmp_path / "meta.parquet")
    assert "'table' is repeated" in result.stderr
    assert "is not meta-data" in jaxhpo("collect", table_path, "--out", table_path).stderr
    result = jaxhpo("collect", table_path, "--model", "auto", "--out", table_path)
    assert "--out must be a directory" in result.stderr


def test_recording_has_out_of_sample_predictions(binary, table_path):
    recording = record_trials(load_dataset(table_path, Roles()), "extra_trees", 1e-9, 1)
    assert len(recording.valid_y) + len(recording.test_y) == len(binary[1])
    assert recording.seconds.shape == (1, 5) and recording.seconds.min() > 0
    for outputs, y in ((recording.valid, recording.valid_y), (recording.test, recording.test_y)):
        np.testing.assert_allclose(np.exp(outputs.astype(float)).sum(axis=2), 1, atol=0.01)
        # Extra trees have an accuracy of 1 on their training rows.
        assert 0.7 < np.mean(outputs[0].argmax(axis=1) == y) < 1


@pytest.mark.extended
def test_train_resumes_from_a_checkpoint(binary, table_path, collect, tmp_path, caplog):
    input_path = tmp_path / "meta.parquet"
    resumed_path, expected_path = tmp_path / "resumed.npz", tmp_path / "expected.npz"
    collect(table_path, "--model", "svc", "--out", input_path)

    def interrupt_after_checkpoint(record):
        if record.getMessage().startswith("Round"):
            raise KeyboardInterrupt

    with (
        caplog.at_level(logging.INFO, "jaxhpo"),
        caplog.filtering(interrupt_after_checkpoint),
        pytest.raises(KeyboardInterrupt),
    ):
        train(input_path, resumed_path, n_rounds=1, n_envs=2, seed=0)
    with pytest.raises(JaxhpoError, match="is for other input or other options"):
        train(input_path, resumed_path, n_rounds=2, n_envs=3, seed=0)
    for output_path in (resumed_path, expected_path):
        train(input_path, output_path, n_rounds=2, n_envs=2, seed=0)
    weights = load_weights(resumed_path)
    np.testing.assert_array_equal(weights.network, load_weights(expected_path).network)
    assert set(weights.priors) == {"svc"} and weights.portfolio == load_shipped_weights().portfolio
    search = SearchCV(SVC(), agent=str(resumed_path), max_trials=3, cv=2)
    assert search.fit(*binary).best_score_ > 0.7


def test_collected_curves_train_a_pruner(table_path, collect, jaxhpo, tmp_path, monkeypatch):
    curves_path, weights_path = tmp_path / "curves.npz", tmp_path / "mine.npz"
    arguments = table_path, "--model", "xgboost", "--out", curves_path
    assert collect(*arguments) == ["xgboost on table: 20 configurations"]
    assert collect(*arguments) == []
    tasks = load_curves(curves_path)
    assert set(tasks) == {"table/xgboost/folds", "table/xgboost/iterations"}
    assert tasks["table/xgboost/folds"].losses.shape == (20, 5)
    monkeypatch.setattr(pruner, "_UPDATES_PER_ROUND", 4)
    result = jaxhpo("train", curves_path, "--out", weights_path, "--rounds", 1, "--n-envs", 8)
    assert result.exit_code == 0, result.stderr
    trained, shipped = load_weights(weights_path), load_shipped_weights()
    assert 0 < np.abs(trained.pruner[0][0] - shipped.pruner[0][0]).max() < 0.1
    np.testing.assert_array_equal(trained.network, shipped.network)
