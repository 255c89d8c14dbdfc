"""A worker that fits the network on the CPU initialises no accelerator."""

import numpy as np
import pytest

from jaxhpo import stop_workers
from jaxhpo_envs.network import NetworkRegressor
from jaxhpo_envs.pools import Control, LocalPool

pytestmark = pytest.mark.slow

# JAX imports every module in `jax_plugins`, and calls a backend's factory to initialise it.
PLUGIN = """
from pathlib import Path
from jax.extend.backend import register_backend_factory

def initialize():
    marker = Path(__file__).with_name("initialized")
    register_backend_factory("accelerator", marker.touch, priority=-1)
"""


def run_job(function):
    workers = []
    with LocalPool(1).acquire_workers("job", workers.append, print):
        return workers[0].call(function, timeout=None, control=Control())


def test_cpu_fit_initializes_no_plugin_but_a_later_job_does(tmp_path, monkeypatch):
    def fit_network(job, control):
        NetworkRegressor(epochs=1, width=4, depth=1).fit(np.eye(4), np.arange(4.0))

    def list_devices(job, control):
        import jax

        jax.devices()

    (plugins := tmp_path / "jax_plugins").mkdir()
    (plugins / "accelerator.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    stop_workers()
    try:
        run_job(fit_network)
        assert not (plugins / "initialized").exists()
        run_job(list_devices)
        assert (plugins / "initialized").exists()
    finally:
        stop_workers()
