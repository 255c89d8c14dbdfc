"""Selects the device for fits, and limits the workers that share a GPU without batching."""

import json
import os
import shutil
import subprocess
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error
from jaxhpo_envs.evaluation.gpu_pool import GpuPool, get_batched_models
from jaxhpo_envs.evaluation.models import find_final_estimator
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.pools import LocalPool, Pool

FIT_DEVICES = "auto", "cpu", "gpu"
# A GPU time-slices processes, so a few saturate it and more only use its memory.
_MAX_WORKERS = 4
_USABLE_MEMORY_FRACTION = 0.8
_CONTEXT_BYTES, _CACHED_NODES = 800 << 20, 4096
# Two sums of 8 bytes in each of 256 bins, for one feature of one node.
_HISTOGRAM_BYTES = 4096


def select_fit_device(problem: Problem, pool: Pool, fit_device: str) -> tuple[Problem, Pool]:
    """Return the problem and the pool for one search that fits on `fit_device`.

    For "gpu" that is a `GpuPool` if JAX can use a GPU and `pool` is local. Otherwise the estimators
    are set to use a GPU themselves. "auto" is the CPU.

    Raises:
        JaxhpoError: If `fit_device` is unknown, or is "gpu" and no model can fit on a GPU.
    """
    if fit_device not in FIT_DEVICES:
        raise create_unknown_name_error("fit_device", fit_device, FIT_DEVICES)
    if fit_device != "gpu":
        return problem, pool
    if not (names := get_batched_models(problem)):
        raise JaxhpoError("None of these models can fit on a GPU; only xgboost and mlp can.")
    errors = []
    if isinstance(pool, LocalPool):
        gpu_pool = GpuPool(problem, pool.size)
        if (error := gpu_pool.find_gpu_error()) is None:
            return problem, gpu_pool
        gpu_pool.close()
        errors.append(error)
        names = [name for name in names if problem.models[name].problem.family.library == "xgboost"]
    if names:
        try:
            return _move_to_gpu(problem, names), pool
        except JaxhpoError as error:
            errors.append(str(error))
    raise JaxhpoError("\n".join([*errors, "Use the fit device 'cpu' instead."]))


def get_used_device(problem: Problem, pool: Pool) -> str:
    """Return "gpu" if the search of `problem` on `pool` has fitted on a GPU, or else "cpu"."""
    has_batched_fits = isinstance(pool, GpuPool) and pool.fit_count > 0
    has_gpu_model = any(model.problem.gpu is not None for model in problem.models.values())
    return "gpu" if has_batched_fits or has_gpu_model else "cpu"


def _move_to_gpu(problem: Problem, names: list[str]) -> Problem:
    """Return `problem` with the estimators of the models `names` set to fit on the first GPU."""

    def move_estimator(estimator: Any) -> Any:
        model = find_final_estimator(estimator := clone(estimator))[1]
        family = get_estimator_family(model)
        model.set_params(**family.get_gpu_params())
        if family.library == "xgboost" and (reason := find_xgboost_gpu_error()):
            raise JaxhpoError(f"XGBoost cannot fit on this machine's GPU: {reason}")
        return estimator

    if get_free_gpu_bytes(0) is None:
        raise JaxhpoError("This machine has no NVIDIA GPU to fit on.")
    if not problem.named_estimators:
        return replace(problem, estimator=move_estimator(problem.estimator))
    estimators = {
        name: (move_estimator(estimator) if name in names else estimator, prefix)
        for name, (estimator, prefix) in problem.named_estimators.items()
    }
    first_estimator, _ = next(iter(estimators.values()))
    return replace(problem, estimator=first_estimator, named_estimators=estimators)


def find_xgboost_gpu_error() -> str | None:
    """Return why a two-row fit with `device="cuda"` did not run on a GPU, or None if it did.

    Without a usable GPU, XGBoost only warns and changes `device` in the booster's configuration.
    """
    import xgboost

    matrix = xgboost.DMatrix(np.eye(2), label=[0, 1], nthread=1)
    with warnings.catch_warnings(action="ignore"):
        try:
            booster = xgboost.train({"device": "cuda", "nthread": 1}, matrix, num_boost_round=1)
        except xgboost.core.XGBoostError as error:
            return str(error).partition("Stack trace:")[0].strip()
    device = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    return None if device.startswith("cuda") else f"it changed device='cuda' to {device!r}."


def get_free_gpu_bytes(ordinal: int) -> int | None:
    """Return the free bytes of the GPU with CUDA index `ordinal`, or None if there is none."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [str(ordinal)] if visible is None else visible.split(",")[ordinal:]
    if not (names and names[0] and shutil.which("nvidia-smi")):
        return None
    query = ["nvidia-smi", f"--id={names[0]}", "--query-gpu=memory.free", "--format=csv,nounits"]
    mebibytes = subprocess.run(query, capture_output=True, text=True).stdout.split()[-1:]
    return int(mebibytes[0]) << 20 if mebibytes and mebibytes[0].isdecimal() else None


def limit_gpu_workers(problem: Problem, count: int) -> int:
    """Return `count`, limited by the GPU's free memory if `problem` fits on a GPU."""
    if problem.gpu is None or (free_bytes := get_free_gpu_bytes(problem.gpu)) is None:
        return count
    # The refit needs memory for one more process, as idle workers retain theirs.
    process_count = int(_USABLE_MEMORY_FRACTION * free_bytes // _estimate_worker_bytes(problem))
    return min(count, _MAX_WORKERS, max(1, process_count - 1))


def _estimate_worker_bytes(problem: Problem) -> int:
    """Return the peak GPU memory of one XGBoost worker on `problem`, with the deepest trees."""
    n_columns = getattr(problem.X, "shape", [problem.n_features])[-1]
    histogram_bytes = min(_CACHED_NODES, problem.n_rows) * n_columns * _HISTOGRAM_BYTES
    return _CONTEXT_BYTES + histogram_bytes + problem.n_cells * (16 + 4 * len(problem.splits))
