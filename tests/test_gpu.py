import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn.model_selection import cross_val_score

from jaxhpo import SearchCV, load_model
from jaxhpo_envs.evaluation import gpu, gpu_pool
from jaxhpo_envs.evaluation.setup import make_problem

needs_gpu = pytest.mark.skipif(
    not (gpu.get_free_gpu_bytes(0) and xgboost.build_info()["USE_CUDA"]), reason="needs a GPU"
)


@pytest.fixture
def install_mock_gpu(tmp_path, monkeypatch):
    """Return a function that puts a mock `nvidia-smi` with one GPU on `PATH`."""

    def install_nvidia_smi(gpu_index, mebibytes):
        executable = tmp_path / "nvidia-smi"
        print_command = f"printf 'memory.free [MiB]\\n{mebibytes}\\n'"
        executable.write_text(
            f'#!/bin/sh\n[ "$1" = --id={gpu_index} ] && {print_command} || echo No devices\n'
        )
        executable.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        # A real GPU stays hidden from JAX.
        monkeypatch.setattr(gpu_pool, "PLATFORM", "mock_gpu")

    return install_nvidia_smi


@pytest.mark.parametrize(
    ("device", "mebibytes", "expected"),
    [("cuda", 80_000, 4), ("cuda", 3_200, 2), ("gpu", 1_200, 1), ("cpu", 1, 16), ("cuda:1", 1, 16)],
)
def test_worker_count_is_limited_by_free_gpu_memory(
    binary, install_mock_gpu, device, mebibytes, expected
):
    install_mock_gpu(0, mebibytes)
    problem = make_problem(xgboost.XGBClassifier(device=device), *binary)
    assert gpu.limit_gpu_workers(problem, 16) == expected


def test_wide_sparse_table_gets_one_worker_on_the_visible_gpu(install_mock_gpu, monkeypatch):
    install_mock_gpu(3, 16_000)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    X = scipy.sparse.random_array((1000, 2000), density=0.005, rng=0)
    problem = make_problem(xgboost.XGBClassifier(device="cuda:1"), X, np.arange(1000) % 2)
    assert gpu.limit_gpu_workers(problem, 16) == 1


@pytest.mark.parametrize(("model", "cause"), [("xgboost", "GPU"), ("svc", "only xgboost")])
def test_fits_never_fall_back_to_the_cpu(jaxhpo, install_mock_gpu, model, cause):
    install_mock_gpu(7, 80_000)
    result = jaxhpo("run", "--model", model, "--fit-device", "gpu")
    assert result.exit_code == 1
    assert cause in result.stderr


@pytest.mark.skipif(not xgboost.build_info()["USE_CUDA"], reason="needs XGBoost's CUDA build")
@pytest.mark.skipif(gpu.get_free_gpu_bytes(0) is not None, reason="needs a machine without a GPU")
@pytest.mark.parametrize("model", ["xgboost", "auto"])
def test_gpu_that_xgboost_cannot_use_is_rejected(jaxhpo, install_mock_gpu, model):
    install_mock_gpu(0, 80_000)
    result = jaxhpo("run", "--model", model, "--fit-device", "gpu", "--max-trials", 1)
    assert result.exit_code == 1
    assert "changed device='cuda' to 'cpu'" in result.stderr


def test_cuda_error_is_reported_without_its_stack_trace(monkeypatch):
    def raise_cuda_error(*args, **kwargs):
        raise xgboost.core.XGBoostError("cudaErrorNoKernelImageForDevice\nStack trace:\n  [bt] (0)")

    monkeypatch.setattr(xgboost, "train", raise_cuda_error)
    assert gpu.find_xgboost_gpu_error() == "cudaErrorNoKernelImageForDevice"


@needs_gpu
def test_shared_fits_on_the_gpu_match_cross_val_score(binary):
    model = xgboost.XGBClassifier(device="cuda", subsample=0.8, random_state=0)
    space = {"n_estimators": [5, 20], "max_depth": [2, 5]}
    search = SearchCV(model, space, "neg_log_loss", cv=3, agent="grid").fit(*binary)
    results = search.cv_results_
    for params, score in zip(results["params"], results["mean_test_score"], strict=True):
        expected_scores = cross_val_score(
            model.set_params(**params), *binary, cv=3, scoring="neg_log_loss"
        )
        assert score == pytest.approx(expected_scores.mean(), rel=1e-5)


@needs_gpu
def test_model_fitted_on_the_gpu_is_saved_for_the_cpu(table, tmp_path):
    options = "--fit-device", "gpu", "--max-trials", "4", "--json", "--out", tmp_path / "study"
    output = subprocess.check_output([sys.executable, "-m", "jaxhpo", "run", table, *options])
    assert json.loads(output)["n_failed"] == 0
    model, frame = load_model(tmp_path / "study"), pd.read_csv(table, keep_default_na=False)
    assert model.estimator[-1].device is None
    assert np.mean(model.predict(frame) == frame["label"]) > 0.9
