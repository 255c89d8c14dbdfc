"""Measure the reading, encoding and memory use of tables."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import psutil
import pyarrow.csv
from scipy.stats import loguniform
from sklearn.compose import make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RandomizedSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from jaxhpo import SearchCV, TableEncoder
from jaxhpo.io.dataset import Dataset, Roles, load_dataset
from jaxhpo_envs.preprocessing.splits import make_holdout_split, make_splits
from timing import EXISTING_PATH, compare_cpu_seconds, measure_median_seconds


@click.group(help=__doc__)
def main() -> None:
    pass


def read_table(path: Path) -> Dataset:
    return load_dataset(path, Roles("target"))


def prepare_table(path: Path) -> None:
    dataset = read_table(path)
    train_rows, _ = make_holdout_split(dataset.strata, dataset.groups, 0.2, 0)
    make_splits("auto", dataset.strata[train_rows], dataset.groups[train_rows], 0)
    TableEncoder("categories").fit_transform(dataset.X.iloc[train_rows], dataset.y[train_rows])


def measure_run(path: Path, options: tuple[str, ...]) -> str:
    """Return the time, peak proportional set size and peak disk use of a run on `path`."""
    (space := path.with_name("space.toml")).write_text("n_estimators = 5\nmax_depth = [3, 4, 5, 6]")
    options = "--target", "target", *(options or ("--space", str(space), "--agent", "grid"))
    (directory := path.with_name("run")).mkdir()
    start_time, peak_memory, peak_disk = time.perf_counter(), 0, 0
    process = psutil.Popen(
        [sys.executable, "-m", "jaxhpo", "run", path, *options],
        cwd=directory,
        env=os.environ | {"TMPDIR": str(directory)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            processes = process, *process.children(recursive=True)
            peak_memory = max(
                peak_memory, sum(member.memory_full_info().pss for member in processes)
            )
            peak_disk = max(peak_disk, sum(file.stat().st_size for file in directory.rglob("*")))
        time.sleep(0.5)
    if process.returncode:
        raise click.ClickException(f"jaxhpo run {options} exited with status {process.returncode}.")
    seconds = time.perf_counter() - start_time
    return f"{seconds:.1f} s, {peak_memory / 2**30:.2f} GiB RAM, {peak_disk / 2**20:.0f} MiB disk"


@main.command("read")
@click.argument("table", type=EXISTING_PATH)
def time_reading(table: Path) -> None:
    """Time the reading of the Parquet file TABLE as CSV, against pandas."""
    steps = {
        "pandas.read_csv": pd.read_csv,
        "read": read_table,
        "read, split, encode": prepare_table,
    }
    with tempfile.TemporaryDirectory() as directory:
        pd.read_parquet(table).to_csv(path := Path(directory, "table.csv"), index=False)
        times = {
            name: measure_median_seconds(functools.partial(step, path), 2)
            for name, step in steps.items()
        }
    for name, seconds in times.items():
        click.echo(f"{name}: {seconds:.2f} s, {seconds / times['pandas.read_csv']:.1f}x")


@main.command("memory")
@click.argument("table", type=EXISTING_PATH)
@click.argument("options", nargs=-1)
@click.option("--scale", default=1, show_default=True, help="The multiple of the rows.")
def measure_memory(table: Path, options: tuple[str, ...], scale: int) -> None:
    """Measure `jaxhpo run` on TABLE: a grid of four small fits, unless OPTIONS follow a `--`."""
    frame = pd.concat([pd.read_parquet(table)] * scale, ignore_index=True)
    # Some columns are shuffled, so that the rows are not duplicates.
    for seed, name in enumerate(frame.columns.drop("target")[::4] if scale > 1 else ()):
        frame[name] = np.random.default_rng(seed).permutation(frame[name])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        pyarrow.csv.write_csv(pyarrow.Table.from_pandas(frame, preserve_index=False), path)
        click.echo(f"{len(frame):,} rows: {measure_run(path, options)}")


def create_raw_table(n_rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return `n_rows` of ten numbers with NaNs, four categories, a date and a text."""
    rng = np.random.default_rng(0)
    numbers, codes = rng.normal(size=(n_rows, 10)), rng.integers(12, size=(n_rows, 4))
    y = numbers[:, 0] + codes[:, 0] % 2 + rng.normal(size=n_rows) > 0.5
    X = pd.DataFrame(np.where(rng.random(numbers.shape) < 0.05, np.nan, numbers)).add_prefix("n")
    X = X.join(pd.DataFrame(codes).add_prefix("c").map("kind {}".format))
    X["day"] = (np.datetime64("2020-01-01") + rng.integers(1500, size=n_rows)).astype(str)
    words = np.array([f"word{index}" for index in range(2000)])
    return X.assign(note=list(map(" ".join, rng.choice(words, (n_rows, 8))))), y


def _extract_date_parts(column: pd.Series) -> np.ndarray:
    days = pd.to_datetime(column).dt
    return np.column_stack([days.year, days.day_of_year, days.day, days.day_of_week])


def create_column_transformer() -> Any:
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    return make_column_transformer(
        (numbers, [f"n{index}" for index in range(10)]),
        (OneHotEncoder(handle_unknown="ignore"), [f"c{index}" for index in range(4)]),
        (make_pipeline(FunctionTransformer(_extract_date_parts), StandardScaler()), "day"),
        (make_pipeline(TfidfVectorizer(), TruncatedSVD(24)), "note"),
        sparse_threshold=0,
    )


def _time_frames(n_rows: int, model: Any, repeat_count: int) -> None:
    X, y = create_raw_table(n_rows)
    encoder, space = TableEncoder("scaled", kinds="auto"), loguniform(0.01, 10)
    compare_cpu_seconds(
        f"TableEncoder, {n_rows:,} rows",
        lambda: encoder.fit(X, y).transform(X),
        lambda: create_column_transformer().fit(X, y).transform(X),
        repeat_count,
    )
    options = {"n_iter": 8, "cv": 3, "n_jobs": 1, "random_state": 0}
    pipeline = Pipeline([("encode", create_column_transformer()), ("model", model)])
    compare_cpu_seconds(
        f"SearchCV, {n_rows:,} rows",
        lambda: SearchCV(model, {"C": space}, early_stop=False, **options).fit(X, y),  # type: ignore[arg-type]
        lambda: RandomizedSearchCV(pipeline, {"model__C": space}, **options).fit(X, y),
        repeat_count,
    )


@main.command("frames")
def time_frames() -> None:
    """Time SearchCV on a raw frame against RandomizedSearchCV with a ColumnTransformer."""
    _time_frames(500, SVC(), 3)
    _time_frames(50_000, LogisticRegression(), 1)


if __name__ == "__main__":
    main()
