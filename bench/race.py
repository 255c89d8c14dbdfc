"""Compare jaxhpo's test loss with that of other tuners, or of an earlier release, on TABLES.

TABLES are Parquet or CSV files, or directories of them. Each contestant runs in a fresh process on
all cores, timed with its imports and refit, and is scored on outer test rows. The order is reversed
on every other table. Each release has a compile cache beside --out; a run that adds to it counts as
an untimed warm-up and is repeated. Run the same command again to resume.
"""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

from jaxhpo.io.dataset import Roles, load_dataset
from jaxhpo_envs.preprocessing.splits import make_holdout_split, make_stratified_order
from race_contestants import AUTOML_PEERS, BASELINES, CONTESTANTS
from race_entry import RANDOM_SEARCH_SPACES
from timing import (
    EXISTING_PATH,
    append_records,
    get_skip_reason,
    make_absolute,
    read_records,
    run_python,
)

_CONTESTANT_SCRIPT = Path(__file__).absolute().with_name("race_contestants.py")
_TEST_FRACTION = 0.25
_MAX_SVC_ROWS = 6000
_MAX_WARM_UPS = 3
_DEFAULT_ENTRIES = ("jaxhpo:10", "optuna:40", "optuna:10", "flaml:40", "defaults:0")


def write_split(table: Path, target: str, model: str, seed: int, directory: Path) -> str:
    """Write the outer split of `table`, with duplicate rows on one side, and return the task."""
    dataset = load_dataset(table, Roles(target))
    rows = np.sort(
        make_stratified_order(dataset.strata)[: _MAX_SVC_ROWS if model == "svc" else None]
    )
    frame = pd.concat([dataset.X, pd.Series(dataset.y, name=target)], axis=1).iloc[rows]
    parts = make_holdout_split(dataset.strata[rows], dataset.groups[rows], _TEST_FRACTION, seed)
    rng = np.random.default_rng(seed)
    for name, part in zip(("train", "test"), parts, strict=True):
        frame.iloc[rng.permutation(part)].to_parquet(directory / f"{name}.parquet", index=False)
    return dataset.task


def run_contestant(job: dict[str, Any], directory: Path, python: str, cache: Path) -> dict:
    """Return the result of the first run of `job` that adds no compiled program to `cache`."""
    for warm_up_count in itertools.count():
        cached_programs = set(cache.glob("jaxhpo/*"))
        (directory / "job.json").write_text(json.dumps(job | {"start_time": time.time()}))
        try:
            run_python(_CONTESTANT_SCRIPT, directory=directory, python=python, XDG_CACHE_HOME=cache)
            result = json.loads((directory / "result.json").read_text())
        except click.ClickException as error:
            click.echo(error.message, err=True)
            result = {"loss": None, "seconds": None, "error": error.message.splitlines()[-1]}
        is_warm = set(cache.glob("jaxhpo/*")) <= cached_programs
        if is_warm or warm_up_count == _MAX_WARM_UPS:
            break
    return result | {"warm_up_count": warm_up_count, "is_warm": is_warm}


def format_comparison(results: pd.DataFrame, entries: list[str]) -> Iterator[str]:
    """Yield the losses, the times, and the paired log ratios for each pair of `entries`."""
    losses = results.pivot(index=["table", "seed"], columns="entry", values="loss").astype(float)
    yield losses[entries].to_string(float_format="{:.4g}".format)
    for entry in entries:
        runs = results[results["entry"] == entry]
        times = runs["seconds"].astype(float)
        yield (
            f"{entry:<26} median {times.median():5.1f} s, maximum {times.max():5.1f} s,"
            f" failed on {runs['loss'].isna().sum()}"
        )
    for first, second in itertools.combinations(entries, 2):
        ratios = 100 * np.log(losses[first] / losses[second]).dropna()
        yield (
            f"{f'{first} / {second}':<40} {ratios.mean():+.1f}% ± {ratios.sem():.1f}, median"
            f" {ratios.median():+.1f}%, at most {ratios.max():+.1f}%,"
            f" lower on {(ratios < 0).sum()} of {len(ratios)}"
        )


def plot_results(results: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    results = results.astype({"loss": float, "seconds": float})
    min_loss = results.groupby(["table", "seed"])["loss"].transform("min")
    results = results.assign(excess=100 * np.log(results["loss"] / min_loss))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, runs in results.groupby("contestant", sort=False):
        budgets = runs.groupby("budget")
        x, y = budgets["seconds"].median(), budgets["excess"]
        axes.errorbar(x, y.mean(), y.sem(), marker="o", capsize=3, label=name)
    axes.set(xscale="log", xlabel="Median seconds", ylabel="Test loss above each table's best, %")
    axes.legend()
    figure.savefig(path)


def parse_entries(entries: tuple[str, ...], model: str, has_baseline: bool) -> dict[str, dict]:
    """Map each of `entries` that can run to its contestant and budget."""
    jobs = {}
    for entry in entries:
        name, _, budget = entry.partition(":")
        if name not in CONTESTANTS or not budget.isdecimal():
            raise click.BadParameter(f"{entry!r} is not NAME:SECONDS.", param_hint="--entry")
        if name in BASELINES and not has_baseline:
            raise click.UsageError(f"--entry {entry} requires --baseline-python.")
        skip_reason = get_skip_reason(name) if name in ("optuna", "flaml") else None
        if (name, model) == ("flaml", "svc"):
            skip_reason = "has no kernel SVC"
        if skip_reason:
            click.echo(f"{name} {skip_reason}")
        else:
            jobs[entry] = {"entry": entry, "contestant": name, "budget": int(budget)}
    return jobs


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, required=True, type=EXISTING_PATH)
@click.option(
    "--model", type=click.Choice(list(RANDOM_SEARCH_SPACES)), default="xgboost", show_default=True
)
@click.option("--out", "output_path", type=Path, required=True, help="A JSON Lines file.")
@click.option("--target", default="target", show_default=True)
@click.option(
    "--entry",
    "entries",
    metavar="NAME:SECONDS",
    multiple=True,
    default=_DEFAULT_ENTRIES,
    show_default=True,
    help=f"Names: {', '.join(CONTESTANTS)}.",
)
@click.option("--seed", default=0, show_default=True)
@click.option(
    "--baseline-python",
    type=make_absolute,
    metavar="PATH",
    help=f"The interpreter with an earlier release, for {', '.join(BASELINES)}.",
)
@click.option(
    "--python",
    "peer_python",
    type=make_absolute,
    metavar="PATH",
    default=sys.executable,
    help=f"The interpreter for {', '.join(AUTOML_PEERS)}.",
)
@click.option(
    "--time-predictions",
    "timed_entries",
    metavar="NAME:SECONDS",
    multiple=True,
    help="Also time the predictions of this entry.",
)
def main(
    tables: tuple[Path, ...],
    model: str,
    output_path: Path,
    target: str,
    entries: tuple[str, ...],
    seed: int,
    baseline_python: str | None,
    peer_python: str,
    timed_entries: tuple[str, ...],
) -> None:
    jobs = parse_entries(entries, model, baseline_python is not None)
    interpreters = dict.fromkeys(AUTOML_PEERS, peer_python)
    if baseline_python:
        interpreters |= dict.fromkeys(BASELINES, baseline_python)
    cache_root = output_path.absolute().with_suffix(".cache")
    paths = [
        file for path in tables for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    for index, table in enumerate(path for path in paths if path.suffix in (".parquet", ".csv")):
        key: dict[str, Any] = {"table": table.stem, "model": model, "seed": seed}
        finished = {run["entry"] for run in read_records(output_path) if key.items() <= run.items()}
        if not (pending := [key | job for entry, job in jobs.items() if entry not in finished]):
            continue
        runs = []
        with tempfile.TemporaryDirectory() as directory:
            task = write_split(table, target, model, seed, Path(directory))
            for job in reversed(pending) if (index + seed) % 2 else pending:
                name, times_predictions = job["contestant"], job["entry"] in timed_entries
                options = {"target": target, "task": task, "times_predictions": times_predictions}
                python = interpreters.get(name, sys.executable)
                cache = cache_root / ("baseline" if name in BASELINES else "current")
                runs.append(job | run_contestant(job | options, Path(directory), python, cache))
        # Written together, so that a table's contestants always run consecutively.
        append_records(output_path, runs)
        click.echo(f"Finished {table.stem}", err=True)

    records = [
        run for run in read_records(output_path) if run["model"] == model and run["entry"] in jobs
    ]
    if not records:
        raise click.ClickException(f"{output_path} has no results for the entries {entries}.")
    results = pd.DataFrame(records)
    click.echo("\n".join(format_comparison(results, list(jobs))))
    plot_results(results, output_path.with_suffix(".png"))


if __name__ == "__main__":
    main()
