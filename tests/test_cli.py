import json
import logging
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

from jaxhpo.cli import common
from jaxhpo.ensemble.refit_finalizer import RefitFinalizer
from jaxhpo.tables import run
from jaxhpo_envs import pools
from processes import is_gone, wait_until

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "jaxhpo"]


@pytest.mark.parametrize(
    ("model", "metric"),
    [("xgboost", "neg_log_loss"), ("random_forest", "neg_log_loss"), ("svc", "balanced_accuracy")],
)
def test_each_family_classifies_and_regresses(jaxhpo, table, model, metric):
    options = "run", table, "--model", model, "--max-trials", 3, "--cv", 2, "--json"
    result = jaxhpo(*options)
    report = json.loads(result.stdout)
    assert "constant, left out (1): same" in result.stderr
    assert "'label' (the last column): classification, 2 classes" in result.stderr
    expected = {"metric": metric, "n_rows": 200, "n_features": 4, "n_trials": 3, "n_failed": 0}
    assert (expected | {"model": model, "stop_reason": "max_trials"}).items() <= report.items()
    report = json.loads(jaxhpo(*options, "--target", "price").stdout)
    assert (report["task"], report["metric"]) == ("regression", "neg_root_mean_squared_error")
    for key in ("valid_score", "test_score", "default_valid_score", "default_test_score"):
        assert -5e4 < report[key] < -5e3


def test_a_printed_space_can_be_run_as_a_file(jaxhpo, table, tmp_path):
    (tmp_path / "space.toml").write_text(
        jaxhpo("space", "--model", "svc", "--space", "paper").stdout
    )
    options = "run", table, "--model", "svc", "--max-trials", 5, "--metric", "accuracy", "--json"
    from_file, paper = (
        json.loads(jaxhpo(*options, "--space", space).stdout)
        for space in (tmp_path / "space.toml", "paper")
    )
    assert from_file["best_params"] == paper["best_params"]
    assert set(from_file["best_params"]) == {"C", "kernel", "gamma"}


def test_random_labels_score_near_chance_even_with_repeated_rows(jaxhpo, tmp_path):
    rng = np.random.default_rng(0)
    frame = (
        pd.DataFrame(rng.normal(size=(500, 4))).add_prefix("x").assign(y=rng.integers(0, 2, 500))
    )
    pd.concat([frame] * 3).to_parquet(tmp_path / "noise.parquet")
    options = "--metric", "accuracy", "--max-trials", 4, "--cv", 2, "--json"
    report = json.loads(jaxhpo("run", tmp_path / "noise.parquet", *options).stdout)
    assert report["n_repeated_rows"] == 1000
    for key in ("valid_score", "test_score", "default_valid_score", "default_test_score"):
        assert 0.35 < report[key] < 0.65


def test_search_and_refit_exclude_the_test_rows(jaxhpo, table, monkeypatch):
    rows, search, build_model = {}, run.run_search, RefitFinalizer.build_model

    def record_search(problem, *args):
        rows["searched"] = set(problem.X.index)
        return search(problem, *args)

    def record_refit(finalizer, result, test_rows):
        rows.update(refitted=set(finalizer.problem.X.index), tested=set(test_rows.index))
        return build_model(finalizer, result, test_rows)

    monkeypatch.setattr(run, "run_search", record_search)
    monkeypatch.setattr(RefitFinalizer, "build_model", record_refit)
    summary = jaxhpo("run", table, "--model", "svc", "--max-trials", 2).stdout
    assert rows["searched"] == rows["refitted"] == set(range(200)) - rows["tested"]
    assert len(rows["tested"]) == pytest.approx(40, abs=1)
    assert "the trial limit was reached" in summary


def test_log_messages_are_escaped_and_the_handler_is_removed(capsys):
    logger = logging.getLogger("jaxhpo.tables.run")
    with pytest.raises(SystemExit), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pools, "stop_workers", lambda: None)
        with common.command_context():
            logger.info("100% of \x1b[2J")
            raise KeyboardInterrupt
    logger.info("After the session.")
    assert capsys.readouterr().err == "100% of \\x1b[2J\nInterrupted before there was a result.\n"
    assert not logging.getLogger("jaxhpo").handlers


def test_preloading_skops_does_not_import_or_block_dask(script):
    source = """
        import sys
        from jaxhpo.cli.common import preload_with_skops
        preload_with_skops("jaxhpo.tables.predicting")
        print("skops.io" in sys.modules, "dask" in sys.modules)
    """
    assert script(source) == "True False"


def test_a_table_too_large_for_memory_is_refused_before_any_fit(jaxhpo, table, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10_000))
    assert "Use --workers 1" in jaxhpo("run", table, "--workers", 2).stderr
    assert "fewer rows or columns" in jaxhpo("run", table, "--model", "svc").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "There is no file"),
        (["table.csv", "--target", "lable"], "Unknown column 'lable'. Did you mean 'label'?"),
        (["table.csv", "--target", "same"], "single class"),
        (["table.csv", "--task", "regression"], "needs a numeric target"),
        (["table.csv", "--target", "price", "--task", "classification"], "too many"),
        (["table.csv", "--space", "empty.toml"], "the range is empty"),
        (["table.csv", "--space", "misspelt.toml"], "Did you mean 'max_depth'?"),
        (["table.csv", "--space", "invalid.toml"], "max_depth"),
        (["table.csv", "--space", "absent.toml"], "Cannot read the space"),
        (["table.csv", "--metric", "acuracy"], "Did you mean 'accuracy'?"),
        (["table.csv", "--cv", "1"], "cv must be"),
        (["table.csv", "--model", "lightgbm", "--space", "paper"], "no space for lightgbm"),
    ],
)
def test_invalid_input_gives_a_short_error(jaxhpo, table, monkeypatch, arguments, message):
    monkeypatch.chdir(table.parent)
    (table.parent / "empty.toml").write_text("[max_depth]\ntype = 'int'\nlow = 5\nhigh = 2")
    (table.parent / "misspelt.toml").write_text("max_dept = [1, 2]")
    (table.parent / "invalid.toml").write_text("max_depth = [-10, -3]")
    result = jaxhpo("run", *arguments)
    error = result.stderr.partition("Error: ")[2]
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in error
    assert len(error) < 400


def test_requesting_a_missing_gpu_gives_an_error():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [*COMMAND, "run", "--device", "gpu"], capture_output=True, text=True, env=environment
    )
    assert process.returncode == 1
    assert "JAX finds no GPU" in process.stderr


def test_sigint_prints_the_best_result_and_stops_all_workers():
    arguments = ["run", "--model", "svc", "--no-early-stop", "--max-trials", "100000", "--json"]
    process = subprocess.Popen(
        [*COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    next(line for line in process.stderr if line.startswith("best"))
    children = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    os.killpg(process.pid, signal.SIGINT)
    output, errors = process.communicate(timeout=600)
    report = json.loads(output)
    assert (process.returncode, report["stop_reason"]) == (130, "interrupted")
    assert report["test_score"] > 0.5
    assert "Traceback" not in errors
    wait_until(lambda: all(map(is_gone, children)))
