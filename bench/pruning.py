"""Measure the training steps that the learned pruner saves, and the time of its decisions.

Results are appended to --out, and a command runs only the searches that the file lacks. Those of
jaxhpo's pruner are stored under a digest of its weights, so new weights repeat only those.
"""

import functools
import hashlib
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import optuna
import pandas as pd

import pruning_curves
from jaxhpo.policies.pretrained.weights import load_shipped_weights
from pruning_curves import (
    DEFINITIONS,
    OPTUNA_PRUNERS,
    HalvingSettings,
    RecordedTask,
    create_pruner,
    expand_improvements,
)
from timing import EXISTING_PATH, append_records, read_records, run_python

type Record = dict[str, Any]

_FLAX_SCRIPT = Path(__file__).absolute().with_name("pruning_flax.py")
# The step counts at which jaxhpo's result is taken.
_BUDGETS = 300, 600
_BOOTSTRAP_COUNT = 2000
_TRAIN_ROW_COUNT, _HOLDOUT_ROW_COUNT = 4096, 512
_POLICY = "policy, ANY_CHECKPOINT"
_OPTUNA_ENTRY = "OptunaSampler + OptunaPruner"
_TPE_ENTRIES = [f"TPESampler + {name}" for name in OPTUNA_PRUNERS]


@click.group(help=__doc__)
def main() -> None:
    pass


def add_search_options(seed_count: int, peer_steps: int) -> Callable[[Any], Any]:
    """Return a decorator for the options of `curves` and `flax`, with these defaults."""
    option = functools.partial(click.option, show_default=True)
    options = [
        option("--out", "output_path", type=Path, required=True, help="A JSON Lines file."),
        option("--seeds", "seed_count", default=seed_count),
        option("--peer-steps", default=peer_steps, help="The length of a peer's search."),
        option("--rerun", multiple=True, help="Repeat this contestant's stored searches."),
        option("--skip", multiple=True, help="Leave out this contestant."),
    ]
    return lambda command: functools.reduce(lambda result, add: add(result), options, command)


def create_key(contestant: str, **fields: Any) -> Record:
    """Return the fields that identify a search, with the weights if `contestant` uses them."""
    if contestant not in (_POLICY, "minimize_training") and "OptunaPruner" not in contestant:
        return {"contestant": contestant} | fields
    arrays = itertools.chain.from_iterable(load_shipped_weights().pruner)
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    return {"contestant": contestant, "weights": digest[:12]} | fields


def find_records(path: Path, keys: Sequence[Record]) -> list[Record | None]:
    """Return the latest record in `path` for each of `keys`, which have the same fields."""
    records = {tuple(map(record.get, keys[0])): record for record in read_records(path)}
    return [records.get(tuple(key.values())) for key in keys]


def load_or_run(
    path: Path, keys: Sequence[Record], run: Callable[[list[Record]], None], is_forced: bool
) -> list[Any]:
    """Return the records of `keys`, after `run` has appended to `path` those that it lacks."""
    stored = zip(keys, find_records(path, keys), strict=True)
    if pending := [key for key, record in stored if is_forced or record is None]:
        click.echo(f"Running {len(pending)} of {keys[0]['contestant']}", err=True)
        run(pending)
    return find_records(path, keys)


def average_by_table(
    records: Sequence[Record], definition: str, column: int, grid: np.ndarray
) -> np.ndarray:
    """Return `[2, tables, grid]`, the mean log validation and test loss, or NaN if there is none.

    An improvement has its step count, two losses and any times. `column` is that of `grid`.
    """
    curves: dict[str, list[Any]] = {}
    for record in records:
        rows = np.array(record["results"][definition]).T
        positions = rows[column] + (record["startup"][column - 3] if column else 0)
        curves.setdefault(record["table"], []).append(
            [expand_improvements(positions, np.log(row), np.nan, grid) for row in rows[1:3]]
        )
    return np.stack([np.mean(table_curves, axis=0) for table_curves in curves.values()], axis=1)


def format_comparison(
    contestant: str, peers: Sequence[str], records: Mapping[str, list[Record]], definition: str
) -> Iterator[str]:
    """Yield the steps that `peers` need for the result of `contestant`, as multiples of its own.

    Intervals are 95% bootstrap intervals over tables. Test losses are the peers' excess.
    """
    if contestant not in records or not (peers := [name for name in peers if name in records]):
        return
    curves = {
        name: average_by_table(
            records[name], definition, 0, np.arange(records[name][0]["step_count"] + 1)
        )
        for name in (contestant, *peers)
    }
    table_count = curves[contestant].shape[1]
    uniform = np.full(table_count, 1 / table_count)
    samples = np.random.default_rng(0).multinomial(table_count, uniform, _BOOTSTRAP_COUNT)
    # Row 0 gives the estimate, and the others its interval.
    weights = np.vstack([uniform, samples / table_count])

    def format_interval(values: np.ndarray, format_value: Callable[[float], str]) -> str:
        low, high = np.quantile(values[1:], [0.025, 0.975], method="nearest")
        return f"{format_value(values[0])} [{format_value(low)}, {format_value(high)}]"

    def format_ratios(ratios: np.ndarray, limit: float) -> str:
        return format_interval(ratios, lambda x: f"{x:.2f}x" if x <= limit else f"over {limit:g}x")

    yield f"\n{contestant}, {table_count} tables; the result is {DEFINITIONS[definition]}"
    for budget in _BUDGETS:
        valid, test = weights @ curves[contestant][..., budget, None]
        yield f"{f'  At {budget} steps, mean log {valid[0, 0]:.4f}':<42}{'Steps':<32}Test loss"
        ratios, limit = {}, (curves[peers[0]].shape[2] - 1) / budget
        for name in peers:
            is_reached = weights @ curves[name][0] <= valid
            ratios[name] = np.where(is_reached.any(1), is_reached.argmax(1) / budget, np.inf)
            excess = 100 * (weights @ curves[name][1, :, budget] - test[:, 0])
            excess_text = format_interval(excess, "{:+.2f}%".format)
            yield f"    {name:<38}{format_ratios(ratios[name], limit):<32}{excess_text}"
        if names := [name for name in peers if name in (*OPTUNA_PRUNERS, *_TPE_ENTRIES)]:
            lowest_ratios = np.min([ratios[name] for name in names], axis=0)
            yield f"    {'the best Optuna pruner':<38}{format_ratios(lowest_ratios, limit)}"


def replay_task(
    contestant: str,
    task: RecordedTask,
    seed: int,
    step_count: int,
    halving: Mapping[str, HalvingSettings],
) -> dict[str, list[list[float]]]:
    """Return, by definition, the steps, regret and test loss of each improvement."""
    _, curves, test_curves = task.shuffle(seed, step_count)
    study_name, results = f"{task.name}/{seed}", {}
    for definition in ["any"] if contestant == _POLICY else DEFINITIONS:
        if contestant == _POLICY:
            trials = pruning_curves.replay_policy(curves, step_count)
        elif contestant == "no pruner":
            trials = pruning_curves.replay_without_pruning(step_count)
        elif contestant == "tuned halving":
            trials = pruning_curves.replay_halving(halving[definition], curves, step_count)
        # Only `OptunaPruner` reads the objective's result. Otherwise the previous study is reused.
        elif definition == "best" or (definition, contestant) == ("last", "OptunaPruner"):
            trials = pruning_curves.replay_study(
                create_pruner(contestant), curves, step_count, study_name, definition == "last"
            )
        valid, test = (pruning_curves.flatten_curves(x, trials) for x in (curves, test_curves))
        steps, sources = pruning_curves.find_improvements(valid, trials, definition)
        regrets = np.exp(task.compute_log_regret(valid[sources]))
        results[definition] = np.c_[steps + 1, regrets, test[sources].clip(1e-3)].tolist()
    return results


@main.command("curves")
@click.argument("curves_path", metavar="CURVES", type=EXISTING_PATH)
@click.option("--model", help="Only the tasks of this model, such as network.")
@add_search_options(seed_count=6, peer_steps=2400)
def compare_on_curves(
    curves_path: Path,
    model: str | None,
    output_path: Path,
    seed_count: int,
    peer_steps: int,
    rerun: Sequence[str],
    skip: Sequence[str],
) -> None:
    """Replay the dev/ tasks of CURVES, with the same random configurations for every pruner.

    CURVES is an .npz file with `names` as GROUP/TABLE/MODEL, and `valid` and `test` losses of shape
    [tasks, configurations, 50]. Halving with a stall limit is tuned on its train/ tasks.
    """

    def tune_halving(keys: list[Record]) -> None:
        settings = pruning_curves.tune_halving(pruning_curves.load_tasks(curves_path, "train"), 2)
        append_records(output_path, [keys[0] | {"settings": settings}])

    (tuning,) = load_or_run(output_path, [create_key("halving grid")], tune_halving, False)
    halving = {name: HalvingSettings(*values) for name, values in tuning["settings"].items()}
    tasks = {task.name: task for task in pruning_curves.load_tasks(curves_path, "dev")}
    names = [name for name in tasks if model in (None, name.split("/")[2])]
    if not names:
        raise click.ClickException(f"{curves_path} has no task named dev/TABLE/{model or 'MODEL'}.")

    def replay_tasks(keys: list[Record]) -> None:
        for key in keys:
            arguments = key["contestant"], tasks[key["task"]], key["seed"], key["step_count"]
            append_records(output_path, [key | {"results": replay_task(*arguments, halving)}])

    peers, records = [*OPTUNA_PRUNERS, "tuned halving", "no pruner"], {}
    for contestant in (name for name in (*peers, "OptunaPruner", _POLICY) if name not in skip):
        step_count = peer_steps if contestant in peers else max(_BUDGETS)
        key = create_key(contestant, step_count=step_count)
        keys = [
            key | {"table": name.split("/")[1], "task": name, "seed": seed}
            for seed, name in itertools.product(range(seed_count), names)
        ]
        records[contestant] = load_or_run(output_path, keys, replay_tasks, contestant in rerun)
    for definition, settings in halving.items():
        click.echo(f"Tuned for {DEFINITIONS[definition]}: {settings}")
    for contestant, definition in [*itertools.product(["OptunaPruner"], halving), (_POLICY, "any")]:
        for line in format_comparison(contestant, peers, records, definition):
            click.echo(line)


def time_decisions(pruner_name: str, curves: np.ndarray, trial_count: int) -> list[float]:
    """Return the CPU seconds of each `should_prune` in the 20 trials around `trial_count`."""
    study, times = optuna.create_study(pruner=create_pruner(pruner_name)), []

    def replay_trial(trial: optuna.Trial) -> float:
        for step, loss in enumerate(curves[trial.number].tolist()):
            trial.report(loss, step)
            start_time = time.thread_time()
            is_pruned = trial.should_prune()
            if trial.number >= trial_count - 10:
                times.append(time.thread_time() - start_time)
            if is_pruned:
                raise optuna.TrialPruned
        return float(curves[trial.number].min())

    study.optimize(replay_trial, trial_count + 10)
    return times


@main.command("decision")
@click.argument("curves_path", metavar="CURVES", type=EXISTING_PATH)
@click.option("--tasks", "task_count", default=6, show_default=True)
def compare_decision_times(curves_path: Path, task_count: int) -> None:
    """Time a warm `Trial.should_prune`, in studies that replay dev/ tasks of CURVES."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tasks = pruning_curves.load_tasks(curves_path, "dev")[:task_count]
    for trial_count in (30, 300):
        times: dict[str, list[float]] = {"OptunaPruner": [], "MedianPruner": []}
        for task, name in itertools.product(tasks, times):
            times[name] += time_decisions(name, task.shuffle(0, 2 * trial_count).valid, trial_count)
        for name, seconds in times.items():
            click.echo(
                f"{trial_count:>3} trials, {name}: mean {1e6 * np.mean(seconds):4.0f} µs, median"
                f" {1e6 * np.median(seconds):4.0f} µs, over {len(seconds)} decisions"
            )


def write_tables(paths: Sequence[Path], directory: Path) -> None:
    """Write each table's `pruning_flax.Table` to `directory`, as its name and `.npz`."""
    from jaxhpo import TableEncoder
    from jaxhpo.io.dataset import Roles, load_dataset

    tables = {}
    for path in paths:
        dataset = load_dataset(path, Roles("target"))
        order = np.random.default_rng(0).permutation(len(dataset.y))
        holdout_count = min(_HOLDOUT_ROW_COUNT, len(order) // 5)
        *holdouts, train_rows = np.split(order, [holdout_count, 2 * holdout_count])
        train_rows = train_rows[:_TRAIN_ROW_COUNT]
        encoder = TableEncoder("scaled", dataset.task)
        encoder.fit(dataset.X.iloc[train_rows], dataset.y[train_rows])
        if dataset.classes is None:
            y = ((dataset.y - dataset.y[train_rows].mean()) / dataset.y[train_rows].std())[:, None]
        else:
            y = np.eye(len(dataset.classes))[dataset.y]
        # A small table repeats its rows.
        holdout_rows = np.array([np.resize(rows, _HOLDOUT_ROW_COUNT) for rows in holdouts])
        X = np.asarray(encoder.transform(dataset.X)).clip(-5, 5)
        tables[path.stem] = X, y, np.resize(train_rows, _TRAIN_ROW_COUNT), holdout_rows
    widths = np.max([(X.shape[1], y.shape[1]) for X, y, *_ in tables.values()], axis=0)
    for name, (*arrays, train_rows, holdout_rows) in tables.items():
        X, y = (
            np.pad(array, ((0, 0), (0, width - array.shape[1]))).astype(np.float32)
            for array, width in zip(arrays, widths, strict=True)
        )
        np.savez(
            directory / name,
            X=X[train_rows],
            y=y[train_rows],
            holdout_X=X[holdout_rows],
            holdout_y=y[holdout_rows],
            output_mask=np.arange(widths[1]) < arrays[1].shape[1],
        )


def fill_compile_cache() -> None:
    """Compile the sampler, so that start-up is that of any run but a user's first."""
    from jaxhpo import OptunaSampler
    from pruning_flax import SPACE

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=OptunaSampler())
    study.optimize(lambda trial: sum(trial.suggest_float(name, 0, 1) for name in SPACE), 10)


def plot_losses(records: Mapping[str, list[Record]], clock: str, path: Path) -> None:
    """Plot each contestant from when all its searches have a result, to their median duration."""
    from matplotlib.figure import Figure

    column, figure = ["wall", "cpu"].index(clock) + 3, Figure((7, 4), layout="constrained")
    curves = {}
    for name, searches in records.items():
        duration = np.median([search["duration"][column - 3] for search in searches])
        grid = np.linspace(0, duration + searches[0]["startup"][column - 3], 500)
        curves[name] = pd.Series(average_by_table(searches, "any", column, grid)[0].mean(0), grid)
    axes, lowest = figure.subplots(), min(curve.min() for curve in curves.values())
    for name, curve in curves.items():
        axes.plot(100 * np.expm1(curve - lowest), label=name)
    axes.set(
        xlim=(0, None),
        ylim=(0, 20),
        xlabel=f"{'Wall' if clock == 'wall' else 'CPU'} seconds, with imports and compilation",
        ylabel="Validation loss above the lowest, %",
    )
    axes.legend()
    figure.savefig(path)


@main.command("flax")
@click.argument("tables", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--batches", "batch_count", default=16, show_default=True, help="In one epoch.")
@click.option("--n-envs", default=4, show_default=True, help="For minimize and minimize_training.")
@click.option("--clock", type=click.Choice(["wall", "cpu"]), default="wall", show_default=True)
@add_search_options(seed_count=4, peer_steps=1800)
def compare_on_flax(
    tables: Sequence[Path],
    batch_count: int,
    n_envs: int,
    clock: str,
    output_path: Path,
    seed_count: int,
    peer_steps: int,
    rerun: Sequence[str],
    skip: Sequence[str],
) -> None:
    """Tune a Flax network of 50 epochs on TABLES, whose label is the column `target`.

    Each contestant runs in a fresh process. The Optuna studies' losses are plotted against --clock,
    beside --out. `minimize` and `minimize_training` are compiled once, under `jit`.
    """

    def run_searches(keys: list[Record]) -> None:
        if not any(directory.iterdir()):
            write_tables(tables, directory)
        if keys[0]["contestant"] == _OPTUNA_ENTRY:
            fill_compile_cache()
        job = {"keys": keys, "output_path": str(output_path.absolute()), "start_time": time.time()}
        (directory / "job.json").write_text(json.dumps(job))
        run_python(_FLAX_SCRIPT, "job.json", directory=directory)

    peers, records = [*_TPE_ENTRIES, "minimize"], {}
    contestants = [*peers, _OPTUNA_ENTRY, "minimize_training"]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for contestant in (name for name in contestants if name not in skip):
            key = create_key(
                contestant,
                step_count=peer_steps if contestant in peers else max(_BUDGETS),
                batch_count=batch_count,
                n_envs=1 if " + " in contestant else n_envs,
            )
            keys = [
                key | {"table": table.stem, "seed": seed}
                for seed, table in itertools.product(range(seed_count), tables)
            ]
            records[contestant] = load_or_run(output_path, keys, run_searches, contestant in rerun)
    for line in itertools.chain(
        format_comparison(_OPTUNA_ENTRY, _TPE_ENTRIES, records, "best"),
        format_comparison(_OPTUNA_ENTRY, _TPE_ENTRIES, records, "any"),
        format_comparison("minimize_training", ["minimize"], records, "any"),
    ):
        click.echo(line)
    if studies := {name: searches for name, searches in records.items() if " + " in name}:
        plot_losses(studies, clock, output_path.with_suffix(".png"))


if __name__ == "__main__":
    main()
