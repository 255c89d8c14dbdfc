import html
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from jaxhpo import Float, Tuner, load_model, load_trials
from jaxhpo.report.effects import compute_param_importances
from jaxhpo.storage.database import Study
from jaxhpo.storage.frames import write_csv
from jaxhpo.tables.held_out import bootstrap_scores

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("stored")
SCRIPT_TAG = "<script>document.title='ran'</script>"


@pytest.fixture(scope="module")
def report(jaxhpo, table_text, tmp_path_factory):
    table = (tmp_path := tmp_path_factory.mktemp("report")) / "table.csv"
    frame = pd.read_csv(io.StringIO(table_text), keep_default_na=False).rename(
        columns={"label": SCRIPT_TAG, "x": "=1+1"}
    )
    frame.to_csv(table, index=False)
    choices = json.dumps(["gini", "entropy", SCRIPT_TAG, "=1+1", "$\\frac$"])
    space = f"criterion = {choices}\nn_estimators = 5\n"
    space += "[min_samples_leaf]\ntype = 'int'\nlow = 1\nhigh = 40"
    (tmp_path / "space.toml").write_text(space)
    options = "--model", "random_forest", "--space", tmp_path / "space.toml", "--n-envs", 4
    jaxhpo(
        "run", table, *options, "--max-trials", 30, "--no-early-stop", "--out", tmp_path / "study"
    )
    assert jaxhpo("report", tmp_path / "study").exit_code == 0
    return tmp_path / "study" / "report.html"


def parse_table_cells(page, table_id):
    rows = page.partition(f'id="{table_id}"')[2].partition("</table>")[0].split("<tr")[1:]
    return [[html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)", row)] for row in rows]


def test_page_is_self_contained_and_its_code_rebuilds_the_model(report):
    page, table = report.read_text(), report.parent.with_name("table.csv")
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert page.count("<img") == 7 + page.count('id="curves-by-')
    assert 'id="curves-by-fit"' in page
    assert page.index('id="verdict"') < page.index('id="confusion"') < page.index('id="trials"')
    assert parse_table_cells(page, "importance")[0][0] in ("=1+1", "price")
    assert "the trial limit was reached" in page
    assert "criterion" in page.partition('id="failures"')[2]
    assert "'=1+1" in report.with_name("trials.csv").read_text()
    assert "=1+1" in set(load_trials(report.parent)["param_criterion"])

    exec(
        html.unescape(re.search(r'<pre id="code">(.*?)</pre>', page, re.DOTALL)[1]), namespace := {}
    )
    saved, frame = (
        load_model(report.parent),
        pd.read_csv(table, keep_default_na=False, na_values=""),
    )
    with Study.open(report.parent) as study:
        training_rows = frame.iloc[study.read_arrays("test_split")["0"]]
    columns = list(saved.feature_names_in_)
    rebuilt = namespace["model"].fit(training_rows[columns], training_rows[SCRIPT_TAG])
    np.testing.assert_allclose(rebuilt.predict_proba(frame[columns]), saved.predict_proba(frame))


def test_page_evaluates_the_model_and_explains_a_selected_trial_that_ranks_lower(jaxhpo, tmp_path):
    directory = shutil.copytree(STORED / "format1_refined", tmp_path / "study")
    frame = pd.read_csv(STORED / "table.csv")

    def render_page():
        return Path(jaxhpo("report", directory).stdout.strip()).read_text()

    with Study.open(directory, writable=True) as study:
        test_rows = frame.iloc[study.read_arrays("test_split")["1"]]
        study.set_metadata(ending=study.get_metadata("ending") | {"winner": 11})
        with study.open_transaction() as connection:
            connection.execute("UPDATE trials SET score = score - 1 WHERE number = 11")
    page = render_page()
    matrix = confusion_matrix(test_rows["label"], load_model(directory).predict(test_rows))
    assert [
        list(map(int, row[:2])) for row in parse_table_cells(page, "confusion")[2:]
    ] == matrix.tolist()
    assert f"finds <b>{matrix[1, 1] / matrix[1].sum():.0%}</b>" in page
    assert "importance could not be measured. There is no file" in page
    searched = {row[0] for row in parse_table_cells(page, "hyperparameters")}
    assert "max_depth" in searched and "n_estimators" not in searched
    assert re.search(r"Trial 11 won. Trial \d+ scored better.*more trees", page)
    assert parse_table_cells(page, "trials")[-1][0] == "11"

    with Study.open(directory, writable=True) as study:
        study.set_metadata(
            settings=study.get_metadata("settings") | {"data": str(STORED / "table.csv")}
        )
    assert parse_table_cells(render_page(), "importance")[0][0] == "price"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_browser_renders_every_chart_and_runs_no_script(report, tmp_path):
    # A copy without the Content-Security-Policy, so that escaping alone must block scripts.
    page = re.sub(r"<meta http-equiv.*", "", report.read_text())
    probe = "<script>onload = () => document.body.append('drawn:' + "
    probe += "[...document.images].filter(i => i.naturalWidth).length)</script>"
    (tmp_path / "probe.html").write_text(page + probe)
    flags = "--headless --disable-gpu --disable-quic"
    flags += " --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    uri = (tmp_path / "probe.html").as_uri()
    dom = subprocess.run([*command, uri], capture_output=True, text=True, timeout=120).stdout
    assert f"drawn:{page.count('<img')}" in dom
    assert "<title>study: jaxhpo report</title>" in dom
    assert html.escape(SCRIPT_TAG, quote=False) in dom


@pytest.mark.parametrize("n_trials", [0, 1, 9])
def test_tuner_study_has_a_report_at_any_trial_count(jaxhpo, tmp_path, n_trials):
    tuner = Tuner({"x": Float(-5, 5), "y": Float(-5, 5)}, storage=tmp_path)
    for trial in tuner.ask(n_trials):
        tuner.tell(trial, trial.params["x"] ** 2)
    assert jaxhpo("report", tmp_path).exit_code == 0
    page = (tmp_path / "report.html").read_text()
    assert "lower is better" in page
    assert not n_trials or f"Trial {tuner.best_trial.number} won" in page


def test_blend_from_the_initial_design_has_a_report_without_an_agent(jaxhpo, table, tmp_path):
    jaxhpo("run", table, "--model", "auto", "--max-trials", 4, "--cv", 2, "--out", tmp_path)
    page = Path(jaxhpo("report", tmp_path).stdout.strip()).read_text()
    text = re.sub(r"<[^>]*>", "", page.partition("<body>")[2])
    assert not re.search(r"\bagent|\bwon\b|defaults|Rebuilding", text)
    assert sum(float(row[1]) for row in parse_table_cells(page, "members")[1:]) == pytest.approx(
        1, abs=0.03
    )
    model_names = {row[3].partition(":")[0] for row in parse_table_cells(page, "trials")[1:]}
    assert model_names == set(load_trials(tmp_path).query("state == 'complete'")["param_model"])


def test_learning_is_charted_only_for_a_study_with_agent_updates(jaxhpo, tmp_path):
    Tuner({"x": Float(-5, 5)}, storage=tmp_path).close()
    for updates in ([], [{"n_trials": 20, "entropy": 1.0, "reward": 0.5}]):
        with Study.open(tmp_path, writable=True) as study:
            study.set_metadata(updates=updates)
        page = Path(jaxhpo("report", tmp_path).stdout.strip()).read_text()
        assert ("The agent's learning" in page) == bool(updates)


def test_bootstrap_deviation_matches_the_binomial_standard_error():
    y, predictions = (
        np.arange(400) % 2,
        np.where(np.arange(400) < 320, np.arange(400), np.arange(400) + 1) % 2,
    )
    outputs = {"classes": np.arange(2), "chances": np.eye(2)[predictions]}
    scores = bootstrap_scores("accuracy", {"y": y, "groups": np.arange(400)}, [outputs])
    assert scores.std() == pytest.approx((0.8 * 0.2 / 400) ** 0.5, rel=0.1)


def test_importance_ranks_the_influential_hyperparameter_first():
    values = pd.DataFrame(np.random.default_rng(0).random((80, 3)), columns=list("abc"))
    assert compute_param_importances(values, -((values["b"] - 0.4) ** 2))["b"] > 0.8


def test_only_spreadsheet_formulas_are_escaped():
    texts = ["=1+1", "@a", "+a", "-2+3", " =x", "-", "+", "-1.5", "+1", "a=b"]
    with pytest.warns(match="spreadsheet"):
        write_csv(pd.DataFrame({"=name": texts, "n": -1}), file := io.StringIO())
    escaped = [f"'{text}" for text in texts[:5]]
    assert file.getvalue().splitlines() == [
        "'=name,n",
        *(f"{text},-1" for text in escaped + texts[5:]),
    ]


def test_report_of_a_read_only_study_goes_to_the_working_directory(jaxhpo, tmp_path, monkeypatch):
    Tuner({"x": Float(-5, 5)}, storage=tmp_path / "study").close()
    monkeypatch.chdir(tmp_path)
    original_access = os.access
    monkeypatch.setattr(
        os,
        "access",
        lambda path, *args, **kwargs: (
            path != tmp_path / "study" and original_access(path, *args, **kwargs)
        ),
    )
    assert jaxhpo("report", tmp_path / "study").stdout.strip() == "study-report/report.html"
    assert not (tmp_path / "study" / "report.html").exists()
