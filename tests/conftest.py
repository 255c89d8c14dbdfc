import copy
import gc
import importlib.util
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.datasets import make_classification, make_regression
from threadpoolctl import threadpool_limits

from clusters import Cluster
from jaxhpo import cli
from jaxhpo.cli.devices import LEGACY_EMITTER_XLA_FLAG
from jaxhpo_envs import pools

# The tests compile far more than they compute.
os.environ.setdefault("XLA_FLAGS", f"{LEGACY_EMITTER_XLA_FLAG} --xla_backend_optimization_level=0")


def pytest_runtest_setup(item):
    """CatBoost is too large for the dev group, so the tests of all families skip it if absent."""
    if "catboost" in item.name and not importlib.util.find_spec("catboost"):
        pytest.skip("needs the catboost extra")


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """One for all the processes of a run."""
    base = tmp_path_factory.getbasetemp()
    run = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(run / "jax")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(scope="session", autouse=True)
def freeze_imported_objects():
    """Tracing and plotting trigger many collections, each of which would scan every library."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def few_threads():
    """The threads of XGBoost's tiny fits would spin against those of other tests."""
    import xgboost  # noqa: F401

    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell starts background jobs with it ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def studies_go_elsewhere(tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def jaxhpo():
    """Runs the command in this process, keeping its workers for the next test."""

    def run(*words):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pools, "stop_workers", lambda: None)
            patch.setattr(os, "environ", os.environ.copy())
            return CliRunner().invoke(cli.main, list(map(str, words)), catch_exceptions=False)

    return run


@pytest.fixture(scope="session")
def table_text():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    frame = pd.DataFrame({"x": x, "city": rng.choice(["a", "b", None], 200), "same": 1})
    frame["price"] = 1e5 * x + rng.normal(0, 1e4, 200)
    frame["label"] = np.where(x > 0, "high", "None")
    frame.loc[::17, "x"] = np.nan
    return frame.to_csv(index=False)


@pytest.fixture
def table(table_text, tmp_path):
    (tmp_path / "table.csv").write_text(table_text)
    return tmp_path / "table.csv"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("dask"))
    cluster.add_worker(threads=2)
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def client(cluster):
    from distributed import Client

    with Client(cluster.address, set_as_default=False) as client:
        client.wait_for_workers(1)
        yield client


@pytest.fixture(scope="session")
def binary():
    return make_classification(160, 6, n_informative=4, flip_y=0.1, random_state=0)


@pytest.fixture(scope="session")
def regression():
    X, y = make_regression(160, 5, noise=10.0, random_state=0)
    return X, y / y.std()


@pytest.fixture
def script(tmp_path):
    """Runs source as a file with no `__main__` guard, and returns what it printed."""

    def run(source):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def compilations():
    """The list of programs that JAX traces and lowers during the test."""
    import jax.monitoring

    events = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def policy_steps(monkeypatch):
    """A list that gets one item for each step of a search's policy during the test."""
    from jaxhpo.search.proposer import Proposer

    steps, step = [], Proposer._run_sampler

    def record_step(proposer, *args):
        steps.append(step(proposer, *args))

    monkeypatch.setattr(Proposer, "_run_sampler", record_step)
    return steps


@pytest.fixture
def eager_agent(tmp_path_factory):
    """The path of weights that prune wherever that is allowed."""
    from jaxhpo.policies.pretrained.weights import load_shipped_weights
    from jaxhpo_envs.curves.features import FEATURE_COUNT

    path = tmp_path_factory.mktemp("weights") / "eager.npz"
    layers = [(np.zeros((FEATURE_COUNT, 1)), np.ones(1))]
    copy.replace(load_shipped_weights(), pruner=layers).save(path)
    return path
