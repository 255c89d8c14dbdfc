"""Measure the fit engine: shared work, worker use, time budgets, early stop and crash recovery."""

import contextlib
import itertools
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import psutil

from timing import EXISTING_PATH, run_python


@click.group(help=__doc__)
def main() -> None:
    pass


GRID_SLICES: dict[str, dict[str, list[Any]]] = {
    "random_forest": {
        "n_estimators": list(range(100, 1201, 100)),
        "criterion": ["gini", "entropy", "log_loss"],
        "min_samples_split": [2, 50, 98],
        "min_samples_leaf": [50],
    },
    "xgboost": {
        "n_estimators": list(range(100, 1201, 10)),
        "max_depth": [3, 6],
        "learning_rate": [0.01, 0.1],
        "subsample": [0.8],
        "colsample_bytree": [0.8],
    },
    "svc": {
        "C": [step / 10 for step in range(1, 21)],
        "kernel": ["linear", "poly", "rbf"],
        "gamma": ["scale", "auto"],
    },
}


def fit_grid(name: str, model: str, table: Path, n_rows: int, folds: int) -> dict[str, Any]:
    from sklearn.model_selection import GridSearchCV
    from sklearn.preprocessing import scale

    from jaxhpo import SearchCV
    from jaxhpo_envs.families import get_family

    frame = pd.read_parquet(table).sample(frac=1, random_state=0)[:n_rows]
    y = pd.factorize(frame.pop("target"))[0]
    X = scale(pd.get_dummies(frame).fillna(0).to_numpy(float))
    estimator = get_family(model).create_estimator("classification", seed=0)
    options: dict[str, Any] = {"cv": folds, "n_jobs": -1, "refit": False}
    if name == "jaxhpo":
        search = SearchCV(estimator, GRID_SLICES[model], agent="grid", early_stop=False, **options)
    else:
        search = GridSearchCV(estimator, GRID_SLICES[model], **options)
    results = search.fit(X, y).cv_results_
    keys = [json.dumps(params, sort_keys=True) for params in results["params"]]
    return dict(zip(keys, results["mean_test_score"], strict=True))


@main.command("shared-work")
@click.argument("table", type=EXISTING_PATH)
@click.option("--model", "models", type=click.Choice(list(GRID_SLICES)), multiple=True)
@click.option("--rows", default=10_000, show_default=True, help="The maximum.")
@click.option("--folds", default=3, show_default=True)
@click.option("--child", type=(str, Path), hidden=True)
def measure_shared_work(
    table: Path, models: tuple[str, ...], rows: int, folds: int, child: Any
) -> None:
    """Compare the time and scores of SearchCV and GridSearchCV on a slice of the paper's grids.

    A slice has every value of the hyperparameter that shares work (`n_estimators` or `C`).
    """
    if child:
        child[1].write_text(json.dumps(fit_grid(child[0], models[0], table, rows, folds)))
        return
    for model in models or GRID_SLICES:
        times, scores = {}, {}
        for name in ("jaxhpo", "GridSearchCV"):
            with tempfile.TemporaryDirectory() as directory:
                output_path = Path(directory) / "scores.json"
                arguments = ["shared-work", table.absolute(), "--model", model, "--rows", rows]
                arguments += ["--folds", folds, "--child", name, output_path]
                script = Path(__file__).absolute()
                times[name] = run_python(script, *arguments, directory=directory).seconds
                scores[name] = json.loads(output_path.read_text())
        equal_count = sum(
            scores["jaxhpo"].get(key) == score for key, score in scores["GridSearchCV"].items()
        )
        click.echo(
            f"{model}: GridSearchCV {times['GridSearchCV']:.1f} s, jaxhpo {times['jaxhpo']:.1f} s,"
            f" {times['GridSearchCV'] / times['jaxhpo']:.1f}x, each in a fresh process;"
            f" {equal_count} of {len(scores['GridSearchCV'])} scores identical"
        )


@main.command("worker-use")
@click.option(
    "--workers", "worker_counts", type=int, multiple=True, help="Repeatable.  [default: 2]"
)
@click.option("--n-envs", default=16, show_default=True)
@click.option("--trials", default=64, show_default=True)
@click.option("--slowest", default=2.0, show_default=True, help="Seconds.")
@click.option(
    "--fastest", default=0.2, show_default=True, help="Seconds; 0 for fits that take none."
)
@click.option("--time-budget", type=float, help="Seconds, instead of --trials.")
@click.option("--scheduler", metavar="ADDRESS", help="Use this Dask cluster, not local workers.")
def measure_worker_use(
    worker_counts: tuple[int, ...],
    n_envs: int,
    trials: int,
    slowest: float,
    fastest: float,
    time_budget: float | None,
    scheduler: str | None,
) -> None:
    """Measure the fraction of a search that workers spend in fits that sleep for uneven times."""
    from sklearn.base import BaseEstimator

    from jaxhpo import Float
    from jaxhpo.ensemble.refit_finalizer import RefitFinalizer
    from jaxhpo.search.config import SearchConfig
    from jaxhpo.search.run import run_search
    from jaxhpo_envs.evaluation.setup import make_problem
    from jaxhpo_envs.pools import LocalPool, Pool
    from jaxhpo_envs.spaces import as_space

    class SleepingEstimator(BaseEstimator):
        """An estimator whose fit time the cost model cannot estimate."""

        def __init__(self, seconds: float = 0.2, x: float = 0.0) -> None:
            self.seconds, self.x = seconds, x

        def fit(self, X: Any, y: Any) -> SleepingEstimator:
            time.sleep(self.seconds)
            return self

        def score(self, X: Any, y: Any) -> float:
            return -((self.x - 0.3) ** 2)

    problem = make_problem(SleepingEstimator(), np.zeros((40, 1)), np.zeros(40), cv="holdout")
    space = as_space(
        {"seconds": Float(fastest, slowest, log=True) if fastest else [0], "x": Float(0, 1)}
    )
    pools: list[Pool] = [LocalPool(count) for count in worker_counts or (2,)]
    if scheduler:
        from distributed import Client

        from jaxhpo_envs.pools.dask import DaskPool

        pools = [DaskPool(Client(scheduler))]
    for pool in pools:
        # A short search first, so that the processes are up and the policy is compiled.
        config = SearchConfig(pool, 0.0, n_envs=n_envs, max_trials=n_envs + 1)
        run_search(problem, space, config, RefitFinalizer(problem, config))
        start_time = time.monotonic()
        limit: dict[str, Any] = (
            {"time_budget": time_budget} if time_budget else {"max_trials": trials}
        )
        config = SearchConfig(pool, start_time, n_envs=n_envs, early_stop=False, seed=0, **limit)
        result = run_search(problem, space, config, RefitFinalizer(problem, config))
        rate = f"{len(result.trials) / (time.monotonic() - start_time):.1f} trials a second"
        click.echo(f"{pool.size} workers: busy {result.worker_use:.1%}, {rate}")


def run_command(table: Path, *options: object) -> tuple[dict[str, Any], float]:
    """Return the report of `jaxhpo run` on `table`, and the seconds of its process."""
    arguments = "-m", "jaxhpo", "run", table.absolute(), "--target", "target", "--json", *options
    with tempfile.TemporaryDirectory() as directory:
        process = run_python(*arguments, directory=directory)
    return json.loads(process.stdout), process.seconds


@main.command("budgets")
@click.argument("tables", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--model", "models", multiple=True, help="[default: every family]")
@click.option("--time-budget", default=6.0, show_default=True)
@click.option("--busy", "busy_count", default=0, help="The number of concurrent busy loops.")
def check_budgets(
    tables: tuple[Path, ...], models: tuple[str, ...], time_budget: float, busy_count: int
) -> None:
    """Check that `jaxhpo run` returns a model within its time budget, also under CPU load."""
    from jaxhpo_envs.families import FAMILY_NAMES

    with contextlib.ExitStack() as stack:
        for _ in range(busy_count):
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        for table, model in itertools.product(tables, models or FAMILY_NAMES):
            try:
                report, seconds = run_command(table, "--model", model, "--time-budget", time_budget)
                outcome = (
                    f"{seconds:5.1f} s  {report['n_trials']:>3} trials,"
                    f" rows: {report['fitted_on']}, test {report['test_score']:.4g}"
                )
            except click.ClickException as error:
                outcome = error.message.splitlines()[-1]
            click.echo(f"{table.stem:<24}{model:<24}{outcome}")


@main.command("early-stop")
@click.argument("tables", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--model", default="xgboost", show_default=True)
@click.option("--seeds", "seed_count", default=2, show_default=True)
@click.option("--max-trials", default=400, show_default=True)
def measure_early_stop(
    tables: tuple[Path, ...], model: str, seed_count: int, max_trials: int
) -> None:
    """Measure the time that early stop saves and the log-loss that it adds on TABLES of classes."""
    changes = []
    for table, seed in itertools.product(tables, range(seed_count)):
        options = (
            "--model",
            model,
            "--seed",
            seed,
            "--metric",
            "logloss",
            "--max-trials",
            max_trials,
        )
        early, full = (
            pd.Series(run_command(table, *options, flag)[0])[["n_trials", "seconds", "test_score"]]
            for flag in ("--early-stop", "--no-early-stop")
        )
        click.echo(f"{table.stem}, seed {seed}: {early.to_dict()} against {full.to_dict()}")
        added_loss = np.log(early.test_score / full.test_score)
        changes.append([1 - early.seconds / full.seconds, added_loss])
    summary = 100 * pd.DataFrame(changes, columns=["time saved, %", "log-loss added, %"])
    click.echo(summary.agg(["mean", "sem"]).round(2).to_string())


JAXHPO_COMMAND = [sys.executable, "-m", "jaxhpo"]
KILL_RUN_OPTIONS = [
    "--max-trials",
    "40",
    "--n-envs",
    "8",
    "--cv",
    "3",
    "--no-early-stop",
    "--racing",
]
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGKILL


def inspect_study(study_directory: Path) -> tuple[bool, set[int], list[tuple[int, int]]]:
    """Return whether the database is intact, its finished trials, and its fits."""
    if not (study_directory / "study.sqlite").exists():
        return True, set(), []
    with contextlib.closing(sqlite3.connect(study_directory / "study.sqlite")) as connection:
        is_intact = connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        if not connection.execute("PRAGMA user_version").fetchone()[0]:
            return is_intact, set(), []
        finished_trials = connection.execute(
            "SELECT number FROM trials WHERE state != 'running'"
        ).fetchall()
        fits = connection.execute("SELECT trial, split FROM fits").fetchall()
    return is_intact, {number for (number,) in finished_trials}, fits


def find_orphans(marker: str) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [
        process
        for process in processes
        if (process.info["environ"] or {}).get("KILL_MARK") == marker
    ]


def run_and_kill(
    study_directory: Path, rng: random.Random, max_delay: float
) -> tuple[int, bytes, bytes]:
    has_study = (
        subprocess.run([*JAXHPO_COMMAND, "trials", study_directory], capture_output=True).returncode
        == 0
    )
    arguments = (
        ["resume", str(study_directory)]
        if has_study
        else ["run", *KILL_RUN_OPTIONS, "--out", str(study_directory)]
    )
    process = subprocess.Popen(
        [*JAXHPO_COMMAND, *arguments, "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"KILL_MARK": str(study_directory)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with contextlib.suppress(subprocess.TimeoutExpired):
        return 0, *process.communicate(timeout=rng.uniform(0.1, max_delay))
    rng.choice([os.kill, os.killpg])(process.pid, number := rng.choice(SIGNALS))
    return number, *process.communicate(timeout=120)


@main.command("kills")
@click.option("--kills", default=50, show_default=True)
@click.option("--seed", default=0, show_default=True)
def check_kills(kills: int, seed: int) -> None:
    """Kill `jaxhpo run` and `resume` at random times, and check the study after each kill."""
    from jaxhpo import load_trials

    rng, counts = random.Random(seed), Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        reference_run = subprocess.run(
            [*JAXHPO_COMMAND, "run", *KILL_RUN_OPTIONS, "--out", f"{name}/reference", "--json"],
            capture_output=True,
        )
        expected = json.loads(reference_run.stdout)
        trials = load_trials(f"{name}/reference").drop(columns=["fit_seconds", "ended"])
        study_directory, finished_trials = Path(name, "0"), set[int]()
        while counts["kills"] < kills or finished_trials:
            max_delay = 0.8 * expected["seconds"] if counts["kills"] < kills else 1e5
            number, output, errors = run_and_kill(study_directory, rng, max_delay)
            time.sleep(0.5 * bool(find_orphans(str(study_directory))))
            is_intact, stored_trials, fits = inspect_study(study_directory)
            counts.update(
                {
                    "kills": bool(number),
                    "corrupt studies": not is_intact,
                    "lost trials": len(finished_trials - stored_trials),
                    "repeated fits": len(fits) - len(set(fits)),
                    "orphans": len(find_orphans(str(study_directory))),
                    "tracebacks": b"Traceback" in errors,
                }
            )
            if b"Traceback" in errors:
                click.echo(errors.decode()[-1500:], err=True)
            finished_trials = stored_trials
            if not number:
                resumed = load_trials(study_directory).drop(columns=["fit_seconds", "ended"])
                is_same = json.loads(output)["test_score"] == expected["test_score"]
                counts["finished studies"] += 1
                counts["equal to the uninterrupted run"] += is_same and resumed.equals(trials)
                study_directory, finished_trials = (
                    Path(name, str(counts["finished studies"])),
                    set(),
                )
    for label, count in counts.items():
        click.echo(f"{label}: {count}")


if __name__ == "__main__":
    main()
