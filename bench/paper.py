"""Reproduce the paper's Figures 2 to 4 on the Parquet files in TABLES, under two protocols.

Each grid is fitted once and saved in --out, so the same command resumes. Every search then reads
its accuracies from the grid, and is charged the time of each fit that it asks for. The paper's
protocol rewards test accuracy; the honest one rewards validation accuracy. Both report on test.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from sklearn.metrics import make_scorer

from jaxhpo import Categorical, Float, Int, SearchCV, Tuner
from jaxhpo.io.dataset import Roles, load_dataset
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.files import write_atomically
from jaxhpo_envs.preprocessing.splits import make_holdout_split, make_stratified_order
from jaxhpo_envs.spaces import Params, Space, as_space, load_space
from jaxhpo_envs.spaces.space import remove_param_prefix

_PROTOCOLS = {"paper": "test", "honest": "valid"}
_AGENTS = ("grid", "random", "paper", "pretrained")
_N_TRIALS = 60
# The paper stops at a target accuracy, but names none. This is about the gain that it claims.
_TARGET_GAIN = 0.007
# Parts of the paper's grids. What is not named keeps its whole grid, or for XGBoost its start.
_SUBGRIDS: dict[str, dict[str, Any]] = {
    "random_forest": {
        "min_samples_split": Int(2, 50, step=24, start=2),
        "min_samples_leaf": Int(2, 18, step=8, start=2),
        "n_estimators": Int(100, 200, step=100, start=100),
    },
    "svc": {},
    "xgboost": {
        "learning_rate": Float(0.01, 0.09, step=0.04, start=0.01),
        "max_depth": Int(3, 8, step=5, start=3),
        "min_child_weight": Int(1, 5, step=4, start=1),
        "subsample": Float(0.5, 1.0, step=0.5, start=0.5),
        "n_estimators": Int(100, 200, step=10, start=100),
    },
}
MODELS = list(_SUBGRIDS)
_FOREST_START = {"min_samples_split": 4, "min_samples_leaf": 4}
# Scoring is cheap beside fitting, and more rows make the accuracies less noisy.
_SCORED_ROWS_PER_TRAINING_ROW = 2


def create_subgrid(model: str) -> Space:
    full_space = load_space(get_family(model).get_space_file("paper"))
    dimensions = {
        axis.name: Categorical([axis.dimension.start]) if model == "xgboost" else axis.dimension
        for axis in full_space.axes
    }
    return as_space(dimensions | _SUBGRIDS[model])


def get_start_params(model: str) -> Params:
    space = create_subgrid(model)
    start = space.decode(np.asarray(space.start()))
    return start | (_FOREST_START if model == "random_forest" else {})


def fit_grid(table: Path, model: str, n_rows: int) -> pd.DataFrame:
    """Return the accuracies and fit seconds on `table` of the start values, then each point."""
    dataset = load_dataset(table, Roles("target"))
    development_rows, test = make_holdout_split(dataset.strata, dataset.groups, 0.2, 0)
    train, valid = (
        development_rows[indices]
        for indices in make_holdout_split(
            dataset.strata[development_rows], dataset.groups[development_rows], 0.25, 0
        )
    )
    n_scored = _SCORED_ROWS_PER_TRAINING_ROW * n_rows
    train, valid, test = (
        rows[make_stratified_order(dataset.strata[rows])[:max_rows]]
        for rows, max_rows in ((train, n_rows), (valid, n_scored), (test, n_scored))
    )
    rows = np.concatenate([train, valid, test])
    scoring = {
        "valid": make_scorer(_compute_accuracy, part=slice(len(valid))),
        "test": make_scorer(_compute_accuracy, part=slice(len(valid), None)),
    }
    pipeline = build_pipeline(get_family(model), "classification", 0, dataset.schema.text)
    split = np.arange(len(train)), np.arange(len(train), len(rows))
    start = as_space({name: [value] for name, value in get_start_params(model).items()})
    frames = []
    for space in (start, create_subgrid(model)):
        search = SearchCV(
            pipeline, space.add_prefix("model__"), scoring, [split], agent="grid", refit=False
        )
        search.set_params(early_stop=False, error_score="raise", random_state=0)
        results = search.fit(dataset.X.iloc[rows], dataset.y[rows]).cv_results_
        keys = [
            get_grid_key(model, remove_param_prefix(params, "model__"))
            for params in results["params"]
        ]
        columns = {name: results[f"mean_test_{name}"] for name in scoring}
        frames.append(pd.DataFrame({"key": keys, **columns, "seconds": results["mean_fit_time"]}))
    return pd.concat(frames, ignore_index=True)


def get_grid_key(model: str, params: Params) -> str:
    return repr(sorted(get_family(model).migrate_params(params, is_classifier=True).items()))


def _compute_accuracy(y: np.ndarray, predictions: np.ndarray, part: slice) -> float:
    return float(np.mean(y[part] == predictions[part]))


def replay_search(
    grid: pd.DataFrame, model: str, agent: str, reward: str, seed: int
) -> pd.DataFrame:
    """Return the rows of `grid` that `agent` proposes, in order."""
    points = grid.drop_duplicates("key").set_index("key")
    rewards = points[reward].to_dict()
    keys: list[str] = []
    tuner = Tuner(create_subgrid(model), "maximize", seed, agent=agent, n_envs=1)
    while (agent == "grid" or len(keys) < _N_TRIALS) and (trials := tuner.ask()):
        keys.append(get_grid_key(model, trials[0].params))
        tuner.tell(trials[0], rewards[keys[-1]])
    return points.loc[keys]


def generate_outcomes(grid: pd.DataFrame, model: str, n_seeds: int) -> Iterator[dict[str, Any]]:
    start = grid.iloc[0]
    for (protocol, reward), agent in itertools.product(_PROTOCOLS.items(), _AGENTS):
        targets = {"none": np.inf, "target": start[reward] + _TARGET_GAIN}
        for seed in range(1 if agent == "grid" else n_seeds):
            trials = replay_search(grid, model, agent, reward, seed)
            for name, target in targets.items():
                used_trials = trials[: 1 + (trials[reward].cummax() < target).sum()]
                accuracy = 100 * used_trials["test"].iloc[used_trials[reward].argmax()]
                yield {"protocol": protocol, "agent": agent, "stop": name} | {
                    "accuracy": accuracy,
                    "gain": accuracy - 100 * start["test"],
                    "seconds": used_trials["seconds"].sum(),
                }


def compute_figures(runs: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Seeds are averaged first, so standard errors are over tables."""
    means = runs.groupby(["stop", "protocol", "model", "agent", "table"]).mean()
    gains = means.loc["none", "gain"].groupby(["protocol", "model", "agent"]).agg(["mean", "sem"])
    yield "Figure 2: test accuracy over the start values, in points", gains.unstack("protocol")

    early, full = means.loc["target"], means.loc["none"]
    saved = 100 * (1 - early["seconds"] / full["seconds"])
    changes = pd.DataFrame({"saved, %": saved, "lost, points": full["gain"] - early["gain"]})
    changes = changes.groupby(["protocol", "model", "agent"]).mean().unstack("protocol")
    yield "Figure 3: stopping at the target", changes

    efficiency = (means["accuracy"] / means["seconds"]).unstack("agent")
    peer_efficiency = {
        "only it stops": efficiency.loc["none", ["grid", "random"]].max(axis=1),
        "all stop": efficiency.loc["target", ["grid", "random"]].max(axis=1),
    }
    wins = {
        name: efficiency.loc["target", ["paper", "pretrained"]].gt(best, axis=0)
        for name, best in peer_efficiency.items()
    }
    counts = pd.concat(wins, axis=1).groupby("protocol").sum()
    yield "Figure 4: tables and models with more accuracy a second than grid and random", counts


@click.command(help=__doc__)
@click.argument("tables", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True)
@click.option("--rows", default=1000, show_default=True, help="Training rows at most.")
@click.option("--seeds", default=5, show_default=True)
def main(tables: Path, out: Path, rows: int, seeds: int) -> None:
    out.mkdir(exist_ok=True)
    runs = []
    for table, model in itertools.product(sorted(tables.glob("*.parquet")), MODELS):
        if not (path := out / f"{table.stem}.{model}.{rows}.parquet").exists():
            with write_atomically(path) as temporary_path:
                fit_grid(table, model, rows).to_parquet(temporary_path)
            click.echo(f"Fitted {model} on {table.stem}", err=True)
        names = {"table": table.stem, "model": model}
        runs += [names | run for run in generate_outcomes(pd.read_parquet(path), model, seeds)]
    for title, frame in compute_figures(pd.DataFrame(runs)):
        click.echo(f"\n{title}\n{frame.round(2).to_string()}")


if __name__ == "__main__":
    main()
