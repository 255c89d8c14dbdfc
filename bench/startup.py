"""Measure the start-up cost of a short search, in fresh processes."""

import contextlib
import functools
import itertools
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

from timing import EXISTING_PATH, append_records, make_absolute, read_records, run_python

_ENV_COUNT, _DESIGN_SIZE = 16, 8
_RUN_ARGUMENTS = ("-m", "jaxhpo", "run", "--n-envs", str(_ENV_COUNT), "--json", "--out", "study")


@click.group(help=__doc__)
def main() -> None:
    pass


def read_event_times(study_directory: Path) -> dict[str, float]:
    """Map each phase of the search that occurred to its end time on the study's clock."""
    with contextlib.closing(sqlite3.connect(study_directory / "study.sqlite")) as connection:
        fits = pd.read_sql("SELECT *, started + seconds AS ended FROM fits", connection)
        query = "SELECT number FROM trials WHERE kind = 'search' ORDER BY number"
        design_numbers = pd.read_sql(query, connection)["number"][:_DESIGN_SIZE]
    search_fits = fits[fits["kind"] == "search"]
    is_design = search_fits["trial"].isin(design_numbers)
    end_times = {
        "process start to first fit": fits["started"].min(),
        "initial design": search_fits[is_design]["ended"].max(),
        "until the sampler's first proposal": search_fits[~is_design]["started"].min(),
        "rest of the search": search_fits[~is_design]["ended"].max(),
        "refinement": fits[fits["kind"] == "refinement"]["ended"].max(),
    }
    return {phase: end_time for phase, end_time in end_times.items() if pd.notna(end_time)}


def measure_phases(run_arguments: tuple[str, ...], seed: int) -> pd.Series:
    """Return the seconds of each phase of one `jaxhpo run`."""
    with tempfile.TemporaryDirectory() as directory:
        study_directory = Path(directory, "study")
        command = [sys.executable, *_RUN_ARGUMENTS[:-1], str(study_directory), "--seed", str(seed)]
        with Path(directory, "stderr").open("w+") as stderr:
            start_time = time.time()
            with subprocess.Popen(
                [*command, *run_arguments], stdout=subprocess.PIPE, stderr=stderr
            ) as process:
                assert process.stdout
                output = process.stdout.readline()
                report_seconds = time.time() - start_time
                output += process.stdout.read()
            total_seconds = time.time() - start_time
            if process.returncode:
                stderr.seek(0)
                raise click.ClickException(f"{command} failed:\n{stderr.read()[-2000:]}")
        # The study's clock starts after the interpreter's, and stops just before the report.
        clock_offset = report_seconds - json.loads(output)["seconds"]
        end_times = pd.Series(read_event_times(study_directory)) + clock_offset
        end_times["refit"] = (study_directory / "model.skops").stat().st_mtime - start_time
    end_times["shutdown"] = total_seconds
    durations = end_times.cummax().diff().fillna(end_times.iloc[0])
    durations["total"] = total_seconds
    return durations


@main.command("phases")
@click.argument("run_arguments", nargs=-1)
@click.option("--seeds", "seed_count", default=3, show_default=True)
def report_phases(run_arguments: tuple[str, ...], seed_count: int) -> None:
    """Print the seconds of each phase of `jaxhpo run --n-envs 16 RUN_ARGUMENTS`, by seed.

    Put `--` before RUN_ARGUMENTS. The initial design is taken to be the first 8 trials, which
    holds without --time-budget and with at least 17 trials. A proposal is timed by its first fit.
    The refit includes testing and saving the model. The compile cache is the caller's.
    """
    phases = pd.DataFrame({seed: measure_phases(run_arguments, seed) for seed in range(seed_count)})
    click.echo(phases.assign(mean=phases.mean(axis=1)).round(2).to_string())


def run_search(python: str, cache: Path | None, *arguments: object) -> dict[str, float]:
    """Return the seconds, trial count and test loss of a run, with an empty `cache` if None."""
    with tempfile.TemporaryDirectory() as directory:
        process = run_python(
            *_RUN_ARGUMENTS,
            *arguments,
            directory=directory,
            python=python,
            JAX_COMPILATION_CACHE_DIR=cache or Path(directory, "cache"),
        )
    report = json.loads(process.stdout)
    score = report["test_score"]
    loss = -score if score < 0 else 1 - score
    return {"seconds": process.seconds, "trials": report["n_trials"], "loss": loss}


def print_summary(cache_state: str, runs: pd.DataFrame) -> None:
    values = runs.pivot(
        index=["table", "seed"], columns="release", values=["seconds", "trials", "loss"]
    )
    values = values.dropna()
    means = values.mean().unstack(0)
    click.echo(f"\n{cache_state} cache, mean of {len(values)} runs")
    click.echo(means.to_string(float_format="{:.4g}".format))
    if {"current", "baseline"} <= set(means.index):
        ratio = means.loc["current", "seconds"] / means.loc["baseline", "seconds"]
        differences = values["loss", "current"] - values["loss", "baseline"]
        click.echo(
            f"current / baseline seconds: {ratio:.2f}; current - baseline test loss:"
            f" {differences.mean():+.4g} ± {differences.sem():.2g}"
        )
        for name in ("seconds", "loss"):
            logs = np.log(values[name, "current"] / values[name, "baseline"])
            click.echo(f"mean log ratio of {name}: {logs.mean():+.3f} ± {logs.sem():.3f}")


@main.command("compare")
@click.argument("run_arguments", nargs=-1)
@click.option("--seeds", "seed_count", default=10, show_default=True)
@click.option("--table", "tables", type=make_absolute, multiple=True, help="[default: bundled]")
@click.option("--baseline-python", type=make_absolute, metavar="PATH", help="An earlier release.")
@click.option("--out", "output_path", type=Path, required=True, help="A JSON Lines file.")
@click.option(
    "--cache",
    "cache_states",
    type=click.Choice(["warm", "empty"]),
    multiple=True,
    default=("warm", "empty"),
    show_default=True,
)
def compare_releases(
    run_arguments: tuple[str, ...],
    seed_count: int,
    tables: tuple[str, ...],
    baseline_python: str | None,
    output_path: Path,
    cache_states: tuple[str, ...],
) -> None:
    """Time `jaxhpo run --n-envs 16 RUN_ARGUMENTS` with a warm and an empty compile cache.

    Put `--` before RUN_ARGUMENTS, and make their paths absolute. The releases alternate, and each
    has an untimed warm-up. Run the same command again to resume.
    """
    interpreters = {"current": sys.executable}
    if baseline_python:
        interpreters["baseline"] = baseline_python
    cache_root = output_path.absolute().with_suffix(".cache")

    @functools.cache
    def warm_cache(release: str) -> Path:
        run_search(interpreters[release], cache_root / release, *run_arguments)
        return cache_root / release

    records, stored_records = [], read_records(output_path)
    cases = itertools.product(enumerate(tables or [""]), range(seed_count), cache_states)
    for (index, table), seed, cache_state in cases:
        arguments = *([table, "--target", "target"] if table else []), "--seed", seed
        for release in sorted(interpreters, reverse=(index + seed) % 2 == 1):
            key = {"release": release, "cache": cache_state, "table": table, "seed": seed}
            key["arguments"] = list(run_arguments)
            record = next((row for row in stored_records if key.items() <= row.items()), None)
            if record is None:
                cache = warm_cache(release) if cache_state == "warm" else None
                python = interpreters[release]
                record = key | run_search(python, cache, *arguments, *run_arguments)
                append_records(output_path, [record])
            records.append(record)
    for cache_state, runs in pd.DataFrame(records).groupby("cache", sort=False):
        print_summary(cache_state, runs)


@main.command("agent")
@click.argument("table", required=False, type=EXISTING_PATH)
@click.option("--time-budget", default=10.0, show_default=True)
@click.option("--seeds", "seed_count", default=1, show_default=True)
@click.option("--child-seed", type=int, hidden=True)
def report_agent_activity(
    table: Path | None, time_budget: float, seed_count: int, child_seed: int | None
) -> None:
    """Count the agent's updates and trials in `SearchCV(XGBClassifier())` with an empty cache.

    TABLE is a Parquet file with classes in the column `target`; the default is breast cancer.
    """
    if child_seed is not None:
        click.echo(count_agent_activity(table, time_budget, child_seed))
        return
    arguments = ["agent", "--time-budget", time_budget, *([table.absolute()] if table else [])]
    for seed in range(seed_count):
        with tempfile.TemporaryDirectory() as directory:
            process = run_python(
                Path(__file__).absolute(),
                *arguments,
                f"--child-seed={seed}",
                directory=directory,
                JAX_COMPILATION_CACHE_DIR=Path(directory, "cache"),
            )
        click.echo(f"seed {seed}: {process.stdout.strip()}")


def count_agent_activity(table: Path | None, time_budget: float, seed: int) -> str:
    """Run the search in this process, with counters around two methods of `Proposer`.

    No record says which trials the sampler proposed. They are those after its first step.
    """
    from sklearn.datasets import load_breast_cancer
    from xgboost import XGBClassifier

    from jaxhpo import SearchCV
    from jaxhpo.search.proposer import Proposer

    counts = Counter[str]()

    def observe_results(method: Callable[..., Any], callback: Callable[[Any], None]) -> None:
        def call_method(*args: Any) -> Any:
            callback(result := method(*args))
            return result

        setattr(Proposer, method.__name__, call_method)

    observe_results(
        Proposer.get_update_metrics, lambda metrics: counts.update(steps=1, updates=bool(metrics))
    )
    observe_results(
        Proposer.ask, lambda params: counts.update(proposals=bool(params and counts["steps"]))
    )
    frame = pd.read_parquet(table) if table else load_breast_cancer(as_frame=True).frame
    y = frame.pop("target").factorize(sort=True)[0]
    search = SearchCV(XGBClassifier(), time_budget=time_budget, random_state=seed).fit(frame, y)
    return (
        f"{counts['updates']:d} A2C updates; the agent proposed {counts['proposals']:d} trials;"
        f" {len(search.cv_results_['params'])} trials finished in all"
    )


if __name__ == "__main__":
    main()
