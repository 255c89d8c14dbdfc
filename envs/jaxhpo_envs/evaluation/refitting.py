"""Fits on all the rows, in local workers that are stopped at a deadline."""

import contextlib
import queue
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.families.predictions import compute_model_outputs
from jaxhpo_envs.pools import Control, LocalPool, Worker, WorkerLost
from jaxhpo_envs.pools.child import copy_picklable_error
from jaxhpo_envs.pools.jobs import create_private_directory
from jaxhpo_envs.pools.results import SerializedResult
from jaxhpo_envs.spaces import Params


@dataclass(frozen=True)
class Refit:
    """A model that was fitted on all the rows.

    Attributes:
        outputs: Its predictions for the refit's `rows`, as from `compute_model_outputs`.
        warnings: The warnings of its fit, each with its file and line.
        predict_seconds: The time to compute `outputs`.
    """

    model: Any
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    warnings: Sequence[tuple[Any, str, int]] = ()
    predict_seconds: float = 0.0


def compute_timed_outputs(model: Any, rows: Any) -> Refit:
    """Return `model` with its timed outputs for `rows`, or without any if `rows` is None."""
    started = time.perf_counter()
    outputs = {} if rows is None else compute_model_outputs(model, rows)
    return Refit(model, outputs, predict_seconds=time.perf_counter() - started)


def refit_configurations(
    problem: Problem,
    configurations: Sequence[Params],
    core_count: int,
    deadline: float,
    rows: Any = None,
    on_wait: Callable[[], None] = lambda: None,
) -> list[Refit | Exception | None]:
    """Return each configuration's refit, or its error, or None if it missed `deadline`.

    Args:
        configurations: Started in this order, in parallel where more threads would gain less.
        core_count: The CPU cores to divide among the fits.
        deadline: A value of `time.monotonic`.
        rows: Rows for each model to predict, also before `deadline`.
        on_wait: Called once the fits have been submitted.
    """
    if not configurations or time.monotonic() >= deadline:
        return [None] * len(configurations)
    n_workers = 1 if problem.gpu is not None else max(1, core_count // problem.useful_threads)
    n_workers = min(n_workers, len(configurations))
    control = Control(core_count // n_workers)
    idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def run_refit(params: Params) -> Refit | Exception | None:
        worker = idle_workers.get()
        try:
            control.raise_if_cancelled()
            serialized = worker.call(
                _refit_and_serialize, params, directory, timeout=None, control=control
            )
            # A model that cannot be pickled, as it holds a lock or a file, is fitted locally.
            return (
                serialized.open() if serialized else _refit_model((problem, rows), control, params)
            )
        except Exception as error:
            is_lost = isinstance(error, WorkerLost)
            error = JaxhpoError(f"The refit was lost: {error}") if is_lost else error
            return None if control.is_cancelled else error
        finally:
            idle_workers.put(worker)

    with (
        create_private_directory() as directory,
        LocalPool(n_workers).acquire_workers((problem, rows), idle_workers.put, print),
        ThreadPoolExecutor(n_workers) as executor,
    ):
        try:
            futures = [executor.submit(run_refit, params) for params in configurations]
            on_wait()
            wait(futures, min(deadline - time.monotonic(), 1e9))
        finally:
            control.cancel()
    return [future.result() for future in futures]


def _refit_and_serialize(
    job: tuple[Problem, Any], control: Control, params: Params, directory: str
) -> SerializedResult | None:
    result = _refit_model(job, control, params)
    with contextlib.suppress(Exception):
        return SerializedResult(result, directory)
    return None


def _refit_model(job: tuple[Problem, Any], control: Control, params: Params) -> Refit:
    problem, rows = job
    # BLAS sums in an order that depends on its thread count, so it has one, as in the search.
    thread_limits = {"blas": 1, "openmp": control.threads}
    with warnings.catch_warnings(record=True) as caught, threadpool_limits(thread_limits):
        warnings.simplefilter("default")
        # The user need not act: a space's `C` is migrated to `alpha` once it is removed.
        warnings.filterwarnings("ignore", "'C' was deprecated", FutureWarning)
        model = problem.refit(params, min(control.threads, problem.useful_threads))
        result = compute_timed_outputs(model, rows)
    fit_warnings = [
        (
            copy_picklable_error(record.message) or UserWarning(str(record.message)),
            record.filename,
            record.lineno,
        )
        for record in caught
    ]
    return replace(result, warnings=fit_warnings)
