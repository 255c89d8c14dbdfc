"""The manual's examples run."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from scipy.special import expit

import jaxhpo as package
from jaxhpo import cli
from jaxhpo_envs.spaces import load_space

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Their examples build on each other, in this order.
TUTORIAL_PAGES = [ROOT / "docs/tutorial.md", ROOT / "docs/recipes.md"]
QUICK_OPTIONS = "--max-trials", 1, "--cv", "holdout", "--agent", "random"


def find_code_blocks(language):
    pattern = re.compile(f"```{language}\n(.*?)```", re.DOTALL)
    pages = [page for page in PAGES if page not in TUTORIAL_PAGES]
    return [
        pytest.param(b, id=page.name) for page in pages for b in pattern.findall(page.read_text())
    ]


@pytest.mark.parametrize("source", find_code_blocks("python"))
def test_python_examples(source, capsys, jaxhpo, table, monkeypatch):
    monkeypatch.chdir(table.parent)
    if "load_model" in source:
        jaxhpo("run", table.rename("sales.csv"), "--max-trials", 2, "--out", "sales")
    exec(source, {})
    output = capsys.readouterr().out
    assert bool(output) == ("print(" in source)
    assert "nan" not in output


def find_commands(text):
    scripts = "".join(re.findall(r"(?s)```sh\n(.*?)```", text))
    return [shlex.split(line) for line in re.findall(r"(?m)^jaxhpo ([^#>\n]*)", scripts)]


def test_the_readmes_commands_run(jaxhpo, table, monkeypatch):
    monkeypatch.chdir(table.parent)
    frame = pd.read_csv(table).rename(columns={"price": "revenue"})
    frame.to_csv("sales.csv", index=False)
    frame.drop(columns="revenue")[:3].to_csv("next_month.csv", index=False)
    results = [
        jaxhpo(*arguments, *("--max-trials", 6) * (arguments[0] == "run"))
        for arguments in find_commands(PAGES[0].read_text())
    ]
    assert [result.exit_code for result in results] == [0] * 5
    assert len(results[-2].stdout.splitlines()) == 4


def normalize_output(output):
    """Return the words of `output` without progress lines, and with every number as 0."""
    lines = [line for line in output.splitlines() if " | trials " not in line]
    return re.sub(r"-?\d[\d.,e-]*", "0", "\n".join(lines)).split()


def test_the_tutorial_and_the_recipes_run_as_shown(jaxhpo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for page in TUTORIAL_PAGES:
        for language, source in re.findall(r"(?s)```(\w+)\n(.*?)```", page.read_text()):
            if language == "python":
                exec(source, namespace)
                output = capsys.readouterr().out
            elif language == "text":
                assert normalize_output(source) == normalize_output(output)
            for line in source.splitlines() if language == "sh" else ():
                command, _, file = line.partition(" > ")
                arguments = shlex.split(command)[1:]
                is_unbounded = arguments[0] == "run" and "--max-trials" not in arguments
                result = jaxhpo(*arguments, *QUICK_OPTIONS * is_unbounded)
                assert result.exit_code == 0, result.stderr
                output = result.stderr + result.stdout
                if file:
                    Path(file).write_text(result.stdout)
    explanation = namespace["explanation"]
    probabilities = expit(explanation.base_values + explanation.values.sum(axis=1))
    assert probabilities == pytest.approx(pd.read_csv("predictions.csv")["proba_yes"], abs=1e-4)


def test_every_exported_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [n for n in package.__all__ if not re.search(rf"`(jaxhpo\.)?{n}\b", manual)] == []


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_the_manuals_commands_name_real_options(page):
    """They need a cluster, many tables or minutes, so they are only parsed."""
    for name, *arguments in find_commands(page.read_text()):
        assert cli.main.commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("source", find_code_blocks("toml"))
def test_toml_examples(source, tmp_path):
    (tmp_path / "space.toml").write_text(source)
    assert "gamma" in load_space(tmp_path / "space.toml").names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                heading.lower().replace("`", "").replace(" ", "-") for heading in headings
            ]
