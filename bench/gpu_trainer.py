"""Times the batched trainer against XGBoost, on seeded draws from XGBoost's wide space.

Every fit trains on 75% of the rows until its loss on the others stalls. Draws that the batched
trainer does not support go to XGBoost on the CPU, and count toward its time. Binning a table is
timed apart from the fits, for every engine.
"""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xgboost
from sklearn.model_selection import train_test_split

from jaxhpo_envs.boosting import BatchedTrainer, Table, build_table, is_supported
from jaxhpo_envs.evaluation.gpu import find_xgboost_gpu_error
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.wide import load_wide_space
from jaxhpo_envs.preprocessing.encoding import TableEncoder

CHUNK_ROUNDS, MAX_ROUNDS = 8, 4000
CORE_COUNT = len(os.sched_getaffinity(0))

# A fit's validation loss after every chunk of rounds.
Curve = list[float]
# A seed, and hyperparameters.
Draws = dict[int, dict[str, Any]]


class Dataset(NamedTuple):
    X: pd.DataFrame | np.ndarray
    y: np.ndarray
    is_train: np.ndarray


def load_dataset(path: Path) -> Dataset:
    frame = pd.read_parquet(path)
    y, labels = pd.factorize(frame.pop("target"))
    if len(labels) != 2:
        raise click.ClickException(f"{path} has {len(labels)} classes, expected 2.")
    train, _ = train_test_split(np.arange(len(y)), test_size=0.25, stratify=y, random_state=0)
    X = TableEncoder("categories").fit(frame.iloc[train]).transform(frame)
    return Dataset(X, y, np.isin(np.arange(len(y)), train))


def sample_draws(count: int, seed: int) -> Draws:
    space = load_wide_space(get_family("xgboost"), True)
    points = np.random.default_rng(seed).random((count, space.n_dims))
    return {count * seed + index: space.decode(point) for index, point in enumerate(points)}


def has_stalled(curve: Curve) -> bool:
    """Whether 1.3 times the rounds, plus 15, gained under 0.2%, much as a search decides it."""
    round_count = len(curve) * CHUNK_ROUNDS
    earlier = curve[: max(int((round_count - 15) / 1.3 / CHUNK_ROUNDS), 0)]
    return round_count >= MAX_ROUNDS or (bool(earlier) and min(curve) > 0.998 * min(earlier))


def build_matrices(dataset: Dataset, device: str) -> dict[int, list[xgboost.DMatrix]]:
    """Returns the training and validation matrices for both values of `max_bin`."""
    X, y, is_train = dataset
    options = {"enable_categorical": True}
    matrices = {}
    for max_bin in (32, 256):
        train = xgboost.QuantileDMatrix(X[is_train], y[is_train], max_bin=max_bin, **options)
        valid = xgboost.DMatrix(X[~is_train], y[~is_train], **options)
        # Every round would otherwise compare the column names, under the GIL.
        train.feature_names = valid.feature_names = None
        matrices[max_bin] = [train, valid]
        # The first use converts a matrix for the device, and is not thread-safe.
        params = {"max_bin": max_bin, "device": device}
        xgboost.train(params, train, 1, evals=[(valid, "valid")], verbose_eval=False)
    return matrices


def fit_xgboost(
    matrices: dict, draws: Draws, device: str, parallel_fits: int, max_threads: int
) -> dict[int, Curve]:
    """Runs `parallel_fits` at once. They share the cores, up to `max_threads` apiece."""
    unfinished = set(draws)

    def fit_draw(seed: int) -> Curve:
        train, valid = matrices[draws[seed]["max_bin"]]
        params = {"objective": "binary:logistic", "device": device, "seed": seed, "nthread": 1}
        booster = xgboost.Booster(draws[seed] | params, [train, valid])
        curve: Curve = []
        while not has_stalled(curve):
            thread_count = min(
                max(CORE_COUNT // min(len(unfinished), parallel_fits), 1), max_threads
            )
            if thread_count != params["nthread"]:
                params["nthread"] = thread_count
                booster.set_param({"nthread": thread_count})
            for offset in range(CHUNK_ROUNDS):
                booster.update(train, len(curve) * CHUNK_ROUNDS + offset)
            curve.append(float(booster.eval(valid).rpartition(":")[2]))
        unfinished.remove(seed)
        return curve

    with ThreadPoolExecutor(parallel_fits) as executor:
        return dict(zip(draws, executor.map(fit_draw, draws), strict=True))


@jax.jit
def compute_log_loss(margins: jax.Array, y_valid: jax.Array) -> jax.Array:
    """Returns the validation loss after the last round of a chunk's `margins`."""
    last = margins[-1, 0, : len(y_valid)]
    return (jax.nn.softplus(last) - y_valid * last).mean()


def fit_batched(table: Table, y_valid: jax.Array, matrices: dict, draws: Draws) -> dict[int, Curve]:
    fallbacks = {seed: params for seed, params in draws.items() if not is_supported(table, params)}
    trainer = BatchedTrainer(table, chunk_rounds=CHUNK_ROUNDS)
    fits = {seed: trainer.start_fit(draws[seed], seed) for seed in draws if seed not in fallbacks}
    curves: dict[int, Curve] = {seed: [] for seed in fits}
    with ThreadPoolExecutor(1) as executor:
        on_cpu = executor.submit(fit_xgboost, matrices, fallbacks, "cpu", CORE_COUNT, CORE_COUNT)
        while seeds := [seed for seed in fits if not has_stalled(curves[seed])]:
            chunks = trainer.advance_fits([fits[seed] for seed in seeds])
            losses = jax.device_get([compute_log_loss(chunk.margins, y_valid) for chunk in chunks])
            for seed, loss in zip(seeds, losses, strict=True):
                curves[seed].append(float(loss))
        return curves | on_cpu.result()


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def measure_engine(fit_draws: Callable[[], dict[int, Curve]], repeats: int) -> dict[str, float]:
    runs = [time_call(fit_draws) for _ in range(repeats)]
    curves = runs[0][0].values()
    return {
        "seconds": statistics.median(seconds for _, seconds in runs),
        "best_loss": min(map(min, curves)),
        "mean_loss": statistics.fmean(map(min, curves)),
        "rounds": CHUNK_ROUNDS * sum(map(len, curves)),
    }


def measure_table(path: Path, draws: Draws, repeats: int) -> dict[str, Any]:
    X, y, is_train = dataset = load_dataset(path)
    matrices, matrix_seconds = time_call(partial(build_matrices, dataset, "cpu"))
    rows = X[is_train], y[is_train], None, [X[~is_train]]
    table, table_seconds = time_call(
        partial(build_table, *rows, "binary:logistic", thread_count=CORE_COUNT)
    )
    batched = partial(fit_batched, table, jnp.asarray(y[~is_train], float), matrices, draws)
    # A stored program would hide the time to compile.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.clear_caches()
    _, cold_seconds = time_call(batched)
    engines = {
        "batched": batched,
        "xgboost_cpu_one_thread": partial(fit_xgboost, matrices, draws, "cpu", CORE_COUNT, 1),
        "xgboost_cpu_shared_cores": partial(
            fit_xgboost, matrices, draws, "cpu", CORE_COUNT, CORE_COUNT
        ),
    }
    if find_xgboost_gpu_error() is None:
        on_gpu = partial(fit_xgboost, build_matrices(dataset, "cuda"), draws, "cuda")
        engines |= {f"xgboost_gpu_{count}": partial(on_gpu, count, 1) for count in (1, 4)}
    results = {name: measure_engine(engine, repeats) for name, engine in engines.items()}
    ours, *peers = results.values()
    peer = min(peers, key=lambda result: result["seconds"])
    return {
        "table": path.stem,
        "device": jax.devices()[0].device_kind,
        "cores": CORE_COUNT,
        "speedup": peer["seconds"] / ours["seconds"],
        "cold_speedup": peer["seconds"] / cold_seconds,
        "best_loss_change": ours["best_loss"] / peer["best_loss"] - 1,
        "fallbacks": sum(not is_supported(table, params) for params in draws.values()),
        "cold_seconds": cold_seconds,
        "binning_seconds": {"batched": table_seconds, "xgboost": matrix_seconds},
        **results,
    }
