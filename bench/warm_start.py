"""Measure a retrain with --warm-start against cold ones, on tables with 20% new rows."""

import json
import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd

from jaxhpo import load_trials
from jaxhpo.storage.database import Study
from timing import EXISTING_PATH, run_python

_OLD_FRACTION = 0.8


def measure_command(directory: Path, *arguments: object) -> dict[str, float]:
    """Run jaxhpo with `arguments` in `directory`, and return its trials, times and test loss."""
    process = run_python("-m", "jaxhpo", *arguments, "--json", directory=directory)
    result = json.loads(process.stdout)
    return {
        "trials": result["n_trials"],
        "wall s": process.seconds,
        "fit s": load_trials(directory / result["study"])["fit_seconds"].sum(),
        "test loss": -result["test_score"],
    }


def measure_cold_run(directory: Path, name: str, **changes: object) -> dict[str, float]:
    """Repeat the study "warm" as `name` without its warm start, on the same test rows and folds."""
    with Study.open(directory / "warm") as warm:
        settings = warm.get_metadata("settings") | {"warm_start": None} | changes
        with Study.open_or_create(directory / name, maker="run", settings=settings)[0] as cold:
            cold.write_arrays("test_split", warm.read_arrays("test_split"))
    return measure_command(directory, "resume", name)


def measure_table(path: Path, model: str, seed: int) -> pd.DataFrame:
    """Return the measures of a warm run, a cold one, and a cold one with as many trials."""
    frame = pd.read_parquet(path).sample(frac=1, random_state=seed)
    command = "run", "table.csv", "--target", "target", "--model", model, "--seed", seed
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        frame[: int(_OLD_FRACTION * len(frame))].to_csv(directory / "table.csv", index=False)
        measure_command(directory, *command, "--out", "old")
        frame.to_csv(directory / "table.csv", index=False)
        warm = measure_command(directory, *command, "--warm-start", "old", "--out", "warm")
        runs = {
            "warm": warm,
            "cold": measure_cold_run(directory, "cold"),
            "cold, as many trials": measure_cold_run(directory, "short", max_trials=warm["trials"]),
        }
    return pd.DataFrame.from_dict(runs, orient="index")


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--model", default="xgboost", show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(tables: tuple[Path, ...], model: str, seed: int) -> None:
    log_ratios = []
    for path in tables:
        runs = measure_table(path, model, seed)
        click.echo(f"{path.stem}\n{runs.to_string(float_format='{:.4g}'.format)}\n")
        log_ratios.append(np.log(runs / runs.loc["cold"]))
    ratios = np.exp(sum(log_ratios) / len(tables))
    click.echo(f"Geometric mean of the ratios to cold\n{ratios.round(3).to_string()}")


if __name__ == "__main__":
    main()
