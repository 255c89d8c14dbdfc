"""No finished fit is lost or repeated, however a run ends."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from scipy.stats import uniform
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

from gated import Gated
from jaxhpo import Float, JaxhpoError, SearchCV, Tuner, load_model, load_trials
from jaxhpo.search.progress import Progress
from jaxhpo.storage import store
from jaxhpo.storage.database import Study
from jaxhpo.storage.store import StudyStore
from processes import is_gone, wait_until
from toys import ROWS, Toy, logged

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "jaxhpo"]
STORED = Path(__file__).with_name("stored")


def query_database(directory, sql):
    with contextlib.closing(sqlite3.connect(Path(directory) / "study.sqlite")) as connection:
        return connection.execute(sql).fetchall()


def count_finished_trials(directory):
    with contextlib.suppress(JaxhpoError):
        return int((load_trials(directory)["state"] != "running").sum())
    return 0


def load_untimed_trials(directory):
    return load_trials(directory).drop(columns=["fit_seconds", "ended"])


@pytest.mark.extended
def test_run_stopped_by_three_signals_matches_an_uninterrupted_run(jaxhpo, table, tmp_path):
    options = ["run", table, "--max-trials", 24, "--n-envs", 4, "--no-early-stop", "--racing"]
    options += ["--target", "price", "--cv", 3, "--json", "--out"]
    uninterrupted = json.loads(jaxhpo(*options, tmp_path / "whole").stdout)
    directory = tmp_path / "broken"
    arguments = [*options, directory]
    for count, signal_number in [(2, signal.SIGKILL), (7, signal.SIGINT), (13, signal.SIGTERM)]:
        process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        wait_until(lambda count=count: count_finished_trials(directory) >= count)
        children = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        finished_count = count_finished_trials(directory)
        (os.kill if signal_number == signal.SIGKILL else os.killpg)(process.pid, signal_number)
        assert b"Traceback" not in process.communicate(timeout=600)[1]
        wait_until(lambda children=children: all(map(is_gone, children)))
        assert count_finished_trials(directory) >= finished_count
        arguments = ["resume", directory]
    resumed = json.loads(jaxhpo("resume", directory, "--json").stdout)
    for key in ("best_params", "valid_score", "test_score", "n_trials", "stop_reason"):
        assert resumed[key] == uninterrupted[key]
    pd.testing.assert_frame_equal(
        load_untimed_trials(directory), load_untimed_trials(tmp_path / "whole")
    )
    fits = query_database(directory, "SELECT trial, split FROM fits")
    assert len(fits) == len(set(fits))


@pytest.fixture
def study(jaxhpo, table, tmp_path):
    jaxhpo("run", table, "--model", "svc", "--max-trials", 3, "--out", tmp_path / "study")
    return tmp_path / "study"


def test_finished_study_is_extended_on_the_same_test_rows(jaxhpo, study):
    before, rows = (
        load_untimed_trials(study),
        query_database(study, "SELECT npz FROM arrays WHERE name = 'test_split'"),
    )
    again = json.loads(jaxhpo("resume", study, "--json").stdout)
    assert (again["n_trials"], again["n_fits"]) == (3, 0)
    extended = json.loads(jaxhpo("resume", study, "--max-trials", 7, "--json").stdout)
    assert extended["n_trials"] == 7
    assert extended["default_test_score"] == pytest.approx(again["default_test_score"])
    pd.testing.assert_frame_equal(load_untimed_trials(study).head(3), before, check_dtype=False)
    assert rows == query_database(study, "SELECT npz FROM arrays WHERE name = 'test_split'")
    assert "is a total" in jaxhpo("resume", study, "--max-trials", 5).stderr


def test_refinement_trial_is_retained_in_an_extended_study(jaxhpo, table, tmp_path):
    jaxhpo("run", table, "--max-trials", 12, "--cv", 2, "--out", tmp_path)
    before = load_untimed_trials(tmp_path)
    assert before["parent"].notna().tolist() == [False] * 11 + [True]
    assert json.loads(jaxhpo("resume", tmp_path, "--max-trials", 16, "--json").stdout)[
        "n_trials"
    ] in (15, 16)
    pd.testing.assert_frame_equal(load_untimed_trials(tmp_path).head(12), before, check_dtype=False)


def test_interrupt_during_refinement_loses_no_fit(binary, tmp_path, monkeypatch):
    def interrupt_after_a_refined_fit(store, kind, number, job):
        put_job(store, kind, number, job)
        if kind == "refinement" and job.task.step.split == 0:
            os.kill(os.getpid(), signal.SIGINT)

    forest = RandomForestClassifier(
        random_state=0, max_features=2, min_samples_leaf=3, bootstrap=False
    )
    search = SearchCV(forest, scoring="neg_log_loss", cv=3, n_jobs=1, refit=False, storage=tmp_path)
    put_job = StudyStore.put_job
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StudyStore, "put_job", interrupt_after_a_refined_fit)
        search.fit(*binary)
    assert search.fit(*binary).best_params_["n_estimators"] == 1000
    assert search.n_fits_ == 2


def test_deleted_model_is_refitted_without_a_search(jaxhpo, study):
    before = json.loads(jaxhpo("resume", study, "--json").stdout)
    (study / "model.skops").unlink()
    after = json.loads(jaxhpo("resume", study, "--json").stdout)
    measured = dict.fromkeys(["seconds", "predict_seconds", "predict_ms", "model_bytes"])
    assert after | measured == before | measured
    assert load_model(study).classes_.tolist() == ["None", "high"]


def test_longer_timeout_reruns_timed_out_trials(tmp_path):
    toy = Gated(log=tmp_path / "log", gate=tmp_path / "gate")
    search = SearchCV(toy, {"x": [0.1]}, cv="holdout", trial_timeout=0.02, storage=tmp_path)
    with pytest.raises(JaxhpoError, match="Raise the trial timeout"):
        search.fit(*ROWS)
    toy.gate.touch()
    assert search.set_params(trial_timeout=600).fit(*ROWS).best_params_ == {"x": 0.1}


def test_stored_predictions_reproduce_the_scores(binary, tmp_path, monkeypatch):
    def run_search(directory):
        search = SearchCV(XGBClassifier(), scoring="neg_log_loss", cv=2, max_trials=6, racing=False)
        search.set_params(storage=directory, random_state=0).fit(*binary)
        with Study.open(directory) as study:
            return search, [StudyStore(study).predictions(number) for number in range(6)]

    search, stored_predictions = run_search(tmp_path / "all")
    for split, (_, valid) in enumerate(search.splits_):
        losses = [
            -log_loss(binary[1][valid], predictions[split]) for predictions in stored_predictions
        ]
        np.testing.assert_allclose(losses, search.cv_results_[f"split{split}_test_score"], 1e-5)
    monkeypatch.setattr(store, "MAX_PREDICTION_BYTES", 4000)
    search, stored_predictions = run_search(tmp_path / "few")
    assert list(map(bool, stored_predictions)) == list(search.cv_results_["rank_test_score"] <= 2)


def test_grid_after_another_agent_skips_no_point(tmp_path):
    search = SearchCV(Toy(), {"x": [n / 10 for n in range(8)]}, cv=2, storage=tmp_path)
    search.set_params(agent="random", max_trials=4, random_state=0).fit(*ROWS)
    assert (
        len(search.set_params(agent="grid", max_trials=None).fit(*ROWS).cv_results_["params"]) == 8
    )


def test_rejected_commands_leave_the_study_unchanged(jaxhpo, study, table):
    def get_rejection_message(*arguments):
        before = [
            query_database(study, f"SELECT * FROM {name} ORDER BY 1")
            for name in ("facts", "trials")
        ]
        result = jaxhpo(*arguments)
        assert result.exit_code == 1
        assert before == [
            query_database(study, f"SELECT * FROM {name} ORDER BY 1")
            for name in ("facts", "trials")
        ]
        return result.stderr

    extend_arguments = "resume", study, "--max-trials", 5
    assert "already holds a study" in get_rejection_message("run", table, "--out", study)
    with Study.open(study, writable=True):
        assert "in use" in get_rejection_message(*extend_arguments)
    moved = table.rename(table.with_name("moved.csv"))
    assert "There is no file" in get_rejection_message(*extend_arguments)
    table.write_text(moved.read_text().replace("high", "None", 1))
    assert "table has changed" in get_rejection_message(*extend_arguments)
    query_database(study, "PRAGMA user_version = 4")
    assert "newer jaxhpo" in get_rejection_message(*extend_arguments)
    query_database(study, "PRAGMA user_version = 3")
    assert jaxhpo(*extend_arguments, "--data", moved).exit_code == 0
    assert "There is no study" in jaxhpo("resume", study.parent / "absent").stderr


def test_invalid_input_creates_no_study(jaxhpo, table, tmp_path):
    assert jaxhpo("run", table, "--target", "lable", "--out", tmp_path / "study").exit_code == 1
    assert not (tmp_path / "study").exists()


@pytest.mark.extended
def test_full_disk_is_reported_and_the_study_resumes(jaxhpo, table, tmp_path):
    arguments = ["run", table, "--model", "svc", "--max-trials", 16, "--out", tmp_path / "study"]
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))"
    command = [sys.executable, "-c", f"{limit}; from jaxhpo.cli import main; main()"]
    process = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)
    assert (process.returncode, "Traceback" in process.stderr) == (1, False)
    assert "Is the disk full?" in process.stderr
    assert json.loads(jaxhpo("resume", tmp_path / "study", "--json").stdout)["n_trials"] == 16


def test_resume_after_ctrl_c_repeats_no_fit(tmp_path, monkeypatch):
    def interrupt_once(progress, engine):
        if len(engine.trials) >= 5 and not engine.is_halted:
            signal.raise_signal(signal.SIGINT)

    toy = Toy(seconds=0.02, ripple=0.01, log=tmp_path / "log")
    search = SearchCV(toy, {"x": uniform()}, cv=2, max_trials=40, random_state=0, refit=False)
    uninterrupted = clone(search).set_params(estimator__log=None).fit(*ROWS)
    monkeypatch.setattr(Progress, "__call__", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        search.set_params(storage=tmp_path / "study", verbose=1).fit(*ROWS)
    finished = {params["x"] for params in search.cv_results_["params"]}
    toy.log.unlink()
    search.set_params(verbose=0).fit(*ROWS)
    assert len(finished) >= 5
    assert not finished & {x for x, *_ in logged(toy.log)}
    for key in ("params", "state", "mean_test_score"):
        assert list(search.cv_results_[key]) == list(uninterrupted.cv_results_[key])


def test_unseeded_search_with_object_values_resumes(binary, tmp_path):
    def create_search(**options):
        space = {"scale": [StandardScaler(), MinMaxScaler()], "svc__C": Float(0.1, 10)}
        pipeline = Pipeline([("scale", None), ("svc", SVC())])
        return SearchCV(pipeline, space, cv="auto", storage=tmp_path, n_envs=3).set_params(
            **options
        )

    first, second = (create_search(max_trials=count).fit(*binary) for count in (5, 9))
    assert list(second.cv_results_["mean_test_score"][:5]) == list(
        first.cv_results_["mean_test_score"]
    )
    assert [type(params["scale"]) for params in second.cv_results_["params"][:5]] == [
        type(params["scale"]) for params in first.cv_results_["params"]
    ]
    X, y = binary
    for changed_search, rows, name in [
        (create_search(), X + 1, "data"),
        (create_search(estimator__svc__tol=0.1), X, "estimator"),
        (create_search(scoring="f1"), X, "scoring"),
        (create_search(cv=3), X, "cv"),
    ]:
        with pytest.raises(JaxhpoError, match=f"The {name} has changed"):
            changed_search.fit(rows, y)
    with pytest.raises(JaxhpoError, match="made by SearchCV"):
        Tuner({"x": [1]}, storage=tmp_path)


@pytest.mark.parametrize("seed", [0, None])
def test_tuner_resumes_from_its_study(tmp_path, seed):
    def create_tuner(storage):
        return Tuner(
            {"x": Float(-5, 5), "y": Float(-5, 5)},
            seed=seed,
            start=[{"x": 0.1234567891, "y": 0}],
            storage=storage,
        )

    def run_batches(tuner, n_batches):
        for _ in range(n_batches):
            for trial in reversed(tuner.ask(3)):
                tuner.tell(trial, None if trial.number == 4 else trial.params["x"] ** 2)
        return [(trial.params, trial.state, trial.value) for trial in tuner.trials]

    first = create_tuner(tmp_path)
    before, pending_trials = run_batches(first, 5), first.ask(3)
    with pytest.raises(JaxhpoError, match="in use"):
        create_tuner(tmp_path)
    del first
    after = run_batches(create_tuner(tmp_path), 3)
    assert after[:15] == before
    assert [params for params, *_ in after[15:18]] == [trial.params for trial in pending_trials]
    assert len(load_trials(tmp_path)) == 24
    assert (after == run_batches(create_tuner(None), 8)) == (seed is not None)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in STORED.glob("*/model.skops")))
def test_study_of_every_format_loads_and_resumes(jaxhpo, tmp_path, name):
    directory = shutil.copytree(STORED / name, tmp_path / name)
    frame = pd.read_csv(STORED / "table.csv")
    expected = pd.read_csv(directory / "predictions.csv")
    np.testing.assert_allclose(
        load_model(directory).predict_proba(frame)[:, 1], expected.iloc[:, 2], rtol=1e-5
    )
    database_bytes = (directory / "study.sqlite").read_bytes()
    assert jaxhpo("report", directory).exit_code == 0
    before = load_untimed_trials(directory)
    assert (directory / "study.sqlite").read_bytes() == database_bytes
    n_fits = query_database(directory, "SELECT count(*) FROM fits")[0][0]
    assert "tuned" in jaxhpo("resume", directory).stdout
    arguments = "resume", directory, "--data", STORED / "table.csv", "--max-trials", len(before) + 2
    report = json.loads(jaxhpo(*arguments, "--json").stdout)
    pd.testing.assert_frame_equal(
        load_untimed_trials(directory).head(len(before)), before, check_dtype=False
    )
    assert report["n_trials"] > len(before)
    refitted = query_database(directory, f"SELECT trial FROM fits WHERE rowid > {n_fits}")
    assert all(number is not None and number >= len(before) for (number,) in refitted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["format3_blend", "format4_trend"])
def test_stored_regression_model_reproduces_its_predictions(name):
    """The rows lie beyond the training range, where format 3 clamps and format 4 extrapolates."""
    rows = pd.read_csv(STORED / "regression" / f"{name}.csv")
    predictions = load_model(STORED / "regression" / f"{name}.skops").predict(rows)
    np.testing.assert_allclose(predictions, rows["prediction"], rtol=1e-5)


def test_migrated_study_has_the_tables_of_a_new_one(study, tmp_path):
    directory = shutil.copytree(STORED / "format1", tmp_path / "old")
    Study.open(directory, writable=True).close()
    tables = "SELECT sql FROM sqlite_master ORDER BY name"
    assert query_database(directory, tables) == query_database(study, tables)


def test_tuner_study_of_format_1_resumes(tmp_path):
    directory = shutil.copytree(STORED / "format1_tuner", tmp_path / "study")
    tuner = Tuner({"x": Float(-5, 5)}, seed=0, storage=directory)
    assert [trial.state for trial in tuner.trials] == ["complete"] * 10 + ["failed", "running"]
    assert tuner.best_value == min(trial.params["x"] ** 2 for trial in tuner.trials[:10])
    assert [trial.number for trial in tuner.ask(2)] == [11, 12]


def test_legacy_study_retains_its_positive_class_and_reports_a_misread_table(
    jaxhpo, table, tmp_path
):
    frame = pd.read_csv(table, keep_default_na=False)
    frame.assign(label=np.where(frame["price"] > 5e4, "churned", "stayed")).to_csv(
        table, index=False
    )
    directory = tmp_path / "study"
    jaxhpo("run", table, "--metric", "recall", "--max-trials", 1, "--cv", 2, "--out", directory)
    with Study.open(directory, writable=True) as study:
        settings = study.get_metadata("settings")
        del settings["positive"]
        study.set_metadata(settings=settings, positive=None)
    (directory / "model.skops").unlink()
    report = jaxhpo("resume", directory, "--max-trials", 2, "--json")
    assert json.loads(report.stdout)["positive"] == "stayed"
    with Study.open(directory, writable=True) as study:
        study.set_metadata(inputs={"table": "as it was read then"})
    assert "misread" in jaxhpo("resume", directory, "--max-trials", 3).stderr
    assert jaxhpo("predict", directory, table).exit_code == 0
