"""Time commands and Python entry points against their usual alternatives, in fresh processes."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import scipy.sparse

from entry_point_jobs import MAX_ROWS_FOR_FOLDS, N_TRIALS, SPACE_FILE
from timing import EXISTING_PATH, ProcessResult, run_python


@click.group(help=__doc__)
def main() -> None:
    pass


JOBS_SCRIPT = Path(__file__).absolute().with_name("entry_point_jobs.py")


def create_sparse_table() -> pd.DataFrame:
    X = scipy.sparse.random_array((5000, 2000), density=0.005, rng=0).toarray().round(2)
    return pd.DataFrame(X).add_prefix("x").assign(target=(X[:, :150].sum(axis=1) > 0.2) * 1)


def run_process(directory: Path, *arguments: object) -> ProcessResult:
    return run_python(*arguments, directory=directory, XDG_CACHE_HOME=directory / "cache")


def time_command(directory: Path, peer_job: str, cold: str, warm: str) -> list[float]:
    """Return the seconds of the commands `cold` and `warm`, then twice those of `peer_job`."""
    shutil.rmtree(directory / "cache", ignore_errors=True)
    times = [run_process(directory, "-m", "jaxhpo", *line.split()).seconds for line in (cold, warm)]
    return times + [run_process(directory, JOBS_SCRIPT, peer_job, 1).seconds] * 2


def time_jobs(directory: Path, jaxhpo_job: str, peer_job: str) -> list[float]:
    """Return the cold and warm seconds of `jaxhpo_job`, then those of `peer_job`."""
    times = []
    for job in (jaxhpo_job, peer_job):
        process = run_process(directory, JOBS_SCRIPT, job, 2)
        warm_seconds = float(process.stdout.split()[-1])
        times += [process.seconds - warm_seconds, warm_seconds]
    return times


def time_table_entry_points(
    directory: Path, cv: Any, only: tuple[str, ...]
) -> Iterator[tuple[str, list[float]]]:
    run = f"run table.csv --target target --space space.toml --cv {cv} --max-trials {N_TRIALS}"
    run += " --no-early-stop --out"
    resume = f"--max-trials {N_TRIALS + 4}"
    commands = {
        "run": ("run_sklearn_script", f"{run} a", f"{run} b"),
        "predict": ("predict_sklearn_csv", "predict a table.csv", "predict b table.csv"),
        "report": ("write_pandas_report", "report a", "report b"),
        "trials": ("print_pandas_trials", "trials a", "trials b"),
        "resume": ("resume_sklearn_script", f"resume a {resume}", f"resume b {resume}"),
    }
    calls = {
        "SearchCV": ("fit_search_cv", "fit_randomized_search"),
        "load_model": ("predict_jaxhpo_frame", "predict_sklearn_frame"),
        "load_trials": ("print_jaxhpo_trials", "print_pandas_trials"),
    }
    for name, arguments in commands.items():
        if name in only or not only:
            yield name, time_command(directory, *arguments)
    for name, jobs in calls.items():
        if name in only or not only:
            yield name, time_jobs(directory, *jobs)


def time_other_entry_points(directory: Path) -> Iterator[tuple[str, list[float]]]:
    yield "space", time_command(directory, "start_python", "space", "space")
    yield "Tuner", time_jobs(directory, "run_tuner", "run_optuna")
    yield "minimize", time_jobs(directory, "run_minimize", "run_jax_random_search")


def print_timings(table: str, rows: Iterator[tuple[str, list[float]]]) -> None:
    for name, (cold, warm, peer_cold, peer_warm) in rows:
        click.echo(
            f"{name:<12}{table:<24}"
            f" cold {cold:6.2f} s / {peer_cold:6.2f} = {cold / peer_cold:5.1f}x"
            f"   warm {warm:7.3f} s / {peer_warm:7.3f} = {warm / peer_warm:5.1f}x"
        )


@main.command("all")
@click.argument("tables", nargs=-1, type=EXISTING_PATH)
@click.option("--only", metavar="NAME", multiple=True, help="Most others need `run` too.")
@click.option("--sparse/--no-sparse", default=True)
def time_entry_points(tables: tuple[Path, ...], only: tuple[str, ...], sparse: bool) -> None:
    """Time each command and Python entry point on the Parquet files TABLES and a sparse table.

    Cold is with an empty compile cache. Warm is a command's second run, or a call's second in its
    process. Both searches make the same number of fits, so pruning is off.
    """
    with tempfile.TemporaryDirectory() as name:
        print_timings("", iter(()) if only else time_other_entry_points(Path(name)))
    for table in [*tables, *[None] * sparse]:
        frame = pd.read_parquet(table) if table else create_sparse_table()
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            frame.to_csv(directory / "table.csv", index=False)
            pd.read_csv(directory / "table.csv").to_parquet(directory / "table.parquet")
            (directory / "space.toml").write_text(SPACE_FILE)
            cv = 5 if len(frame) < MAX_ROWS_FOR_FOLDS else "holdout"
            print_timings(
                table.stem if table else "sparse", time_table_entry_points(directory, cv, only)
            )


_FITTED_ROWS = 20_000


def create_decimal_table() -> pd.DataFrame:
    """Return a table of unique values, which is the slowest to parse."""
    X = np.random.default_rng(0).normal(size=(200_000, 30))
    return pd.DataFrame(X).add_prefix("x").assign(target=(X[:, 0] + X[:, 1] * X[:, 2] > 0) * 1)


def time_predictions(directory: Path, frame: pd.DataFrame, n_runs: int) -> np.ndarray:
    frame.to_csv(directory / "table.csv", index=False)
    frame.sample(min(len(frame), _FITTED_ROWS), random_state=0).to_csv(
        directory / "train.csv", index=False
    )
    (directory / "space.toml").write_text("n_estimators = 200")
    run = "run train.csv --target target --space space.toml --cv holdout --agent grid"
    run_process(directory, "-m", "jaxhpo", *run.split(), "--refit-all", "--out", "a")
    run_process(directory, JOBS_SCRIPT, "fit_sklearn_model", 1)
    commands = (
        ("-m", "jaxhpo", "predict", "a", "table.csv"),
        (JOBS_SCRIPT, "predict_sklearn_csv", 1),
    )
    return np.median(
        [[run_process(directory, *arguments)[1:] for arguments in commands] for _ in range(n_runs)],
        axis=0,
    )


@main.command("predict")
@click.argument("tables", nargs=-1, type=EXISTING_PATH)
@click.option("--runs", default=5)
def time_predict_command(tables: tuple[Path, ...], runs: int) -> None:
    """Time `jaxhpo predict` against pandas and joblib, on TABLES of classes and two synthetic ones.

    Both read the same CSV file, predict with 200 XGBoost trees and print CSV. They alternate, and
    their median seconds and CPU seconds are printed.
    """
    frames = {table.stem: pd.read_parquet(table) for table in tables}
    for name, frame in (
        frames | {"sparse": create_sparse_table(), "decimals": create_decimal_table()}
    ).items():
        with tempfile.TemporaryDirectory() as directory:
            pairs = time_predictions(Path(directory), frame, runs).T
        cells = [
            f"{seconds:6.2f} s / {peer_seconds:5.2f} = {seconds / peer_seconds:.2f}x"
            for seconds, peer_seconds in pairs
        ]
        click.echo(f"{name:<24}{frame.shape!s:<14}{cells[0]}   CPU{cells[1]}")


if __name__ == "__main__":
    main()
