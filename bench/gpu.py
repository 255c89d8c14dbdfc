"""Measures a GPU against this machine's CPU cores, and prints a JSON object for each comparison.

TABLES are Parquet files with two classes in a column `target`. The first is the table of the
`search` and `workers` sections. A comparison's `speedup` is the peer's time over the GPU's, and its
`loss_change` is relative to the peer's test loss.

\b
trainer  16 seeded draws: the batched trainer against XGBoost on all cores and on the GPU
search   `jaxhpo run` with 32 trials and no early stop, with an empty and a warm compile cache
blend    `--model auto` for 15 s with the GPU against 60 s without, on tables of 50,000 rows or more
bundled  the bundled table, with the default fit device against the CPU
agent    the agent's update and `minimize_training`, on the GPU and on the CPU
workers  all cores as CPU workers, against two
"""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import pyarrow.parquet

from jaxhpo_envs.imports import get_jax_environment_defaults
from timing import EXISTING_PATH, measure_median_seconds, run_python, time_call

type Record = dict[str, Any]

_SEARCH_OPTIONS = "--max-trials", 32, "--no-early-stop"
_MIN_BLEND_ROWS, _GPU_BLEND_SECONDS, _CPU_BLEND_SECONDS = 50_000, 15, 60
_REPORT_KEYS = "seconds", "test_score", "n_trials", "n_fits", "fit_device", "fitted_on"


class Settings(NamedTuple):
    tables: Sequence[Path]
    seed: int
    repeats: int
    cache_directory: str


def run_command(settings: Settings, table: Path | None, *options: object) -> Record:
    """Return the wall time and the main results of `jaxhpo run` on `table`, or the bundled one."""
    arguments = [
        "-m",
        "jaxhpo",
        "run",
        *([table.absolute(), "--target", "target"] if table else []),
    ]
    arguments += [*options, "--seed", settings.seed, "--json"]
    with tempfile.TemporaryDirectory() as directory:
        process = run_python(
            *arguments, directory=directory, JAX_COMPILATION_CACHE_DIR=settings.cache_directory
        )
    report = json.loads(process.stdout) | {"seconds": process.seconds}
    return {key: report[key] for key in _REPORT_KEYS}


def compare_runs(run: Record, peer: Record, **labels: object) -> Record:
    speedup, loss_ratio = peer["seconds"] / run["seconds"], run["test_score"] / peer["test_score"]
    return labels | {"speedup": speedup, "loss_change": loss_ratio - 1, "run": run, "peer": peer}


def measure_trainer(settings: Settings) -> Iterator[Record]:
    from gpu_trainer import measure_table, sample_draws

    for table in settings.tables:
        yield measure_table(table, sample_draws(16, settings.seed), settings.repeats)


def measure_search(settings: Settings) -> Iterator[Record]:
    run = functools.partial(run_command, settings, settings.tables[0], *_SEARCH_OPTIONS)
    cold, warm, peer = (run("--fit-device", device) for device in ("gpu", "gpu", "cpu"))
    yield compare_runs(cold, peer, cache="empty")
    yield compare_runs(warm, peer, cache="warm")


def measure_blend(settings: Settings) -> Iterator[Record]:
    for table in settings.tables:
        if pyarrow.parquet.read_metadata(table).num_rows >= _MIN_BLEND_ROWS:
            run = functools.partial(run_command, settings, table, "--model", "auto", "--fit-device")
            # The first run fills the compile cache.
            _, on_gpu = (
                run("gpu", "--time-budget", seconds)
                for seconds in (_CPU_BLEND_SECONDS, _GPU_BLEND_SECONDS)
            )
            peer = run("cpu", "--time-budget", _CPU_BLEND_SECONDS)
            yield compare_runs(on_gpu, peer, table=table.stem)


def measure_bundled(settings: Settings) -> Iterator[Record]:
    devices = "cpu", "auto", "cpu"
    _, run, peer = (run_command(settings, None, "--fit-device", device) for device in devices)
    yield compare_runs(run, peer)


def measure_agent(settings: Settings) -> Iterator[Record]:
    import jax

    from hot_path import REFERENCE_ENVS, time_pruner

    for platform in dict.fromkeys([jax.default_backend(), "cpu"]):
        with jax.default_device(platform):
            for env_count in (REFERENCE_ENVS, 4096):
                timing = time_pruner(env_count, 0.5, None)
                yield {"device": platform, "agent_envs": env_count, **timing._asdict()}
            yield {"device": platform, **time_minimize_training()}


def time_minimize_training() -> Record:
    """Tune gradient descent on least squares with 4,096 rows and 256 columns."""
    import jax
    import jax.numpy as jnp

    from jaxhpo import Float, minimize_training

    key = jax.random.key(0)
    X = jax.random.normal(key, (4096, 256))
    compute_loss = jax.value_and_grad(lambda weights: jnp.mean((X @ weights - X[:, 0]) ** 2))

    def create_weights(params: Record, key: jax.Array) -> jax.Array:
        return jnp.zeros(X.shape[1])

    def take_step(params: Record, weights: jax.Array, key: jax.Array) -> tuple[Any, Any]:
        loss, gradient = compute_loss(weights)
        return weights - params["rate"] * gradient, loss

    @jax.jit
    def search(key: jax.Array) -> jax.Array:
        space = {"rate": Float(1e-4, 1, log=True)}
        return minimize_training(
            create_weights, take_step, space, key, n_envs=16, n_steps=200, max_steps=50
        ).best_value

    def run_search() -> None:
        search(key).block_until_ready()

    return {
        "minimize_training_cold_seconds": time_call(run_search),
        "minimize_training_seconds": measure_median_seconds(run_search, 0.5),
    }


def measure_workers(settings: Settings) -> Iterator[Record]:
    options = *_SEARCH_OPTIONS, "--fit-device", "cpu"
    run = functools.partial(run_command, settings, settings.tables[0], *options)
    yield compare_runs(run(), run("--workers", 2), cores=os.cpu_count())


SECTIONS: dict[str, Callable[[Settings], Iterator[Record]]] = {
    "search": measure_search,
    "blend": measure_blend,
    "bundled": measure_bundled,
    "workers": measure_workers,
    "trainer": measure_trainer,
    "agent": measure_agent,
}


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--section", "names", type=click.Choice(SECTIONS), multiple=True, help="Repeatable.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=3, help="Of the trainer's fits.")
def main(tables: tuple[Path, ...], names: tuple[str, ...], seed: int, repeats: int) -> None:
    os.environ.update(get_jax_environment_defaults() | dict(os.environ))
    with tempfile.TemporaryDirectory() as cache_directory:
        for name in filter(lambda name: name in (names or SECTIONS), SECTIONS):
            for record in SECTIONS[name](Settings(tables, seed, repeats, cache_directory)):
                click.echo(json.dumps({"section": name} | record))


if __name__ == "__main__":
    main()
