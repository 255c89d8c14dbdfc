import contextlib
import json
import pickle
import shutil
import subprocess
import threading

import pytest
from distributed import Client
from sklearn.base import clone

from clusters import Cluster, kill_process_group
from gated import Gated
from jaxhpo import Float, JaxhpoError, SearchCV, load_trials
from processes import wait_until
from toys import ROWS, Toy, logged

pytestmark = pytest.mark.slow


def make_search(toy, **options):
    return SearchCV(toy, {"x": Float(0, 1)}, cv=3, max_trials=40, random_state=0, **options)


def get_results(fitted):
    return [list(fitted.cv_results_[key]) for key in ("params", "state", "mean_test_score")]


def connect_with_short_timeout(address):
    """Return a client with a 3 s timeout, retrying while the scheduler at `address` starts."""
    for _ in range(100):
        with contextlib.suppress(OSError):
            return Client(address, timeout=3, set_as_default=False)
    raise TimeoutError


@pytest.fixture
def private_cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def local_results():
    return get_results(make_search(Toy(ripple=0.01)).fit(*ROWS))


def test_cluster_matches_local_results_and_removes_job_files(client, cluster, local_results):
    fitted = clone(make_search(Toy(ripple=0.01), client=client)).fit(*ROWS)
    assert get_results(fitted) == local_results
    assert fitted.client is client
    assert pickle.loads(pickle.dumps(fitted)).client is None
    wait_until(lambda: not list(cluster.directory.glob("jaxhpo-*")))


@pytest.mark.extended
def test_search_survives_worker_loss_and_resumes_after_scheduler_loss(
    private_cluster, local_results, tmp_path
):
    toy = Gated(ripple=0.01, log=tmp_path / "log", gate=tmp_path / "gate", n_free=35)

    def add_and_kill_processes(recorded_warnings):
        wait_until(
            lambda: any("no workers" in str(warning.message) for warning in recorded_warnings)
        )
        first_worker = private_cluster.add_worker()
        wait_until(lambda: len(logged(toy.log)) >= 10)
        private_cluster.add_worker()
        kill_process_group(first_worker)
        wait_until(lambda: len(logged(toy.log)) >= 35)
        kill_process_group(private_cluster.scheduler)

    stored_search = make_search(toy, storage=tmp_path / "study")
    with (
        connect_with_short_timeout(private_cluster.address) as client,
        pytest.raises(JaxhpoError, match="scheduler is lost"),
        pytest.warns(match="no workers") as recorded_warnings,
    ):
        threading.Thread(
            target=add_and_kill_processes, args=[recorded_warnings], daemon=True
        ).start()
        clone(stored_search).set_params(client=client).fit(*ROWS)
    toy.gate.touch()
    assert set(load_trials(stored_search.storage)["state"]) == {"complete", "pruned", "running"}
    assert get_results(stored_search.fit(*ROWS)) == local_results


def test_version_mismatch_error_names_the_package(private_cluster, tmp_path):
    (info := tmp_path / "old" / "scikit_learn-0.1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: scikit-learn\nVersion: 0.1\n")
    private_cluster.add_worker(path=info.parent)
    with Client(private_cluster.address, set_as_default=False) as client:
        client.wait_for_workers(1)
        for package in ("scikit-learn", "jax", "lightgbm"):
            info = info.rename(info.with_name(f"{package.replace('-', '_')}-0.1.dist-info"))
            (info / "METADATA").write_text(f"Name: {package}\nVersion: 0.1\n")
            with pytest.raises(JaxhpoError, match=rf"has {package} 0\.1, but this machine"):
                make_search(Toy(), client=client).fit(*ROWS)


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_command_runs_over_tls(jaxhpo, table, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    openssl_command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -days 1"
    subprocess.run(
        [*openssl_command.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    tls = "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key
    cluster = Cluster(tmp_path, *tls, "--protocol", "tls")
    try:
        cluster.add_worker()
        options = "run", table, "--model", "svc", "--max-trials", 4, "--json"
        remote = json.loads(jaxhpo(*options, "--scheduler", cluster.address, *tls).stdout)
        refused = jaxhpo(*options, "--scheduler", cluster.address)
    finally:
        cluster.close()
    local = json.loads(jaxhpo(*options).stdout)
    assert (remote["best_params"], remote["test_score"]) == (
        local["best_params"],
        local["test_score"],
    )
    assert "Cannot reach a Dask scheduler" in refused.stderr
