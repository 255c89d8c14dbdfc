"""The first tests hold for every pool; the rest are for local processes alone."""

import contextlib
import itertools
import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from jaxhpo import JaxhpoError
from jaxhpo_envs.pools import (
    Cancelled,
    Control,
    LocalPool,
    WorkerGone,
    WorkerLost,
    WorkerTimeout,
    count_workers,
    local,
)
from jaxhpo_envs.pools.batching import Batcher
from jaxhpo_envs.pools.shared import start_thread_workers
from processes import is_gone, wait_until


@pytest.fixture(params=["local", "dask"])
def pool(request):
    from jaxhpo_envs.pools.dask import DaskPool

    return LocalPool(2) if request.param == "local" else DaskPool(request.getfixturevalue("client"))


@contextlib.contextmanager
def acquire_workers(pool, job):
    worker_queue = queue.Queue()
    with pool.acquire_workers(job, worker_queue.put, worker_queue.put):
        yield [worker_queue.get(timeout=600) for _ in range(pool.size)]


def call_worker(worker, function, timeout=None, control=None):
    return worker.call(function, timeout=timeout, control=control or Control())


def get_pid(worker):
    return call_worker(worker, lambda job, control: os.getpid())


@pytest.mark.slow
def test_worker_loads_its_job_once(pool):
    def count_calls(job, control):
        job["calls"] += 1
        return job["calls"], job["rows"].sum()

    with acquire_workers(pool, {"calls": 0, "rows": np.arange(5)}) as (worker, _):
        assert [call_worker(worker, count_calls) for _ in range(2)] == [(1, 10), (2, 10)]


def test_replacing_one_worker_does_not_affect_another(pool):
    with acquire_workers(pool, "job") as (killed_worker, other_worker):
        before = get_pid(killed_worker), get_pid(other_worker)
        with pytest.raises(WorkerTimeout):
            call_worker(killed_worker, lambda job, control: time.sleep(600), timeout=0.1)
        wait_until(lambda: is_gone(before[0]))
        with pytest.raises(WorkerLost, match="crashed"):
            call_worker(killed_worker, lambda job, control: os._exit(1))
        assert call_worker(killed_worker, lambda job, control: job) == "job"
        assert get_pid(other_worker) == before[1]


def test_cooperative_cancellation_keeps_the_process(pool, monkeypatch):
    monkeypatch.setattr(local, "_CANCEL_GRACE_SECONDS", 600)

    def wait_for_cancellation(job, control):
        while not control.is_cancelled:
            time.sleep(0.005)
        control.raise_if_cancelled()

    with acquire_workers(pool, None) as (worker, _):
        before, control = get_pid(worker), Control()
        threading.Timer(0.3, control.cancel).start()
        with pytest.raises(WorkerLost, match="cancelled"):
            call_worker(worker, wait_for_cancellation, control=control)
        # A Dask worker has its own grace period, which a busy machine can miss.
        assert get_pid(worker) == before or not isinstance(pool, LocalPool)


def report_until_cancelled(job, control):
    for index in itertools.count():
        control.raise_if_cancelled()
        control.report(index)
        time.sleep(0.02)


def test_reports_arrive_in_order_in_the_calling_thread_during_the_call(pool):
    reports, unpicklable_lock = [], threading.Lock()

    def on_report(message):
        with unpicklable_lock:
            reports.append((message, threading.get_ident()))
        if message == 20:
            control.cancel()

    control = Control(on_report=on_report)
    with acquire_workers(pool, None) as (worker, _), pytest.raises(WorkerLost, match="cancelled"):
        call_worker(worker, report_until_cancelled, control=control)
    assert len(reports) > 20
    assert reports == [(index, threading.get_ident()) for index in range(len(reports))]
    assert pickle.loads(pickle.dumps(control)).on_report is None


def test_reports_of_an_earlier_call_do_not_reach_the_next(pool):
    def store_control(job, control):
        job["earlier_control"] = control
        control.report("earlier")

    def report_through_both_controls(job, control):
        while True:
            control.raise_if_cancelled()
            job["earlier_control"].report("earlier")
            control.report("current")
            time.sleep(0.02)

    first_reports, second_reports = [], []
    control = Control(on_report=lambda message: (second_reports.append(message), control.cancel()))
    with acquire_workers(pool, {}) as (worker, _):
        call_worker(worker, store_control, control=Control(on_report=first_reports.append))
        reports_at_return = list(first_reports)
        with pytest.raises(WorkerLost, match="cancelled"):
            call_worker(worker, report_through_both_controls, control=control)
    assert set(second_reports) == {"current"}
    assert first_reports == reports_at_return
    assert first_reports == ["earlier"] or not isinstance(pool, LocalPool)


def test_worker_is_usable_after_on_report_raises_or_a_reporting_call_times_out(pool):
    def report_forever(job, control):
        while True:
            control.report(None)
            time.sleep(0.01)

    with acquire_workers(pool, "job") as (worker, _):
        with pytest.raises(ZeroDivisionError):
            call_worker(worker, report_until_cancelled, control=Control(on_report=lambda _: 1 / 0))
        with pytest.raises(WorkerTimeout):
            call_worker(worker, report_forever, timeout=0.1)
        assert call_worker(worker, lambda job, control: job) == "job"


def test_unpicklable_job_raises(pool):
    with (
        pytest.raises(JaxhpoError, match="cannot be sent"),
        acquire_workers(pool, threading.Lock()),
    ):
        pass


def test_processes_are_reused_by_the_next_job():
    with acquire_workers(LocalPool(2), None) as workers:
        first = set(map(get_pid, workers))
    with acquire_workers(LocalPool(2), None) as workers:
        assert set(map(get_pid, workers)) == first


def test_workers_memory_map_the_job_arrays():
    def measure_shared_bytes(job, control):
        before = psutil.Process().memory_full_info()
        job["x"].to_numpy().sum()
        after = psutil.Process().memory_full_info()
        return after.shared - before.shared

    import pandas as pd

    with acquire_workers(LocalPool(1), pd.DataFrame({"x": np.ones(4_000_000)})) as (worker,):
        assert call_worker(worker, measure_shared_bytes) > 30e6


def test_running_call_sees_a_new_thread_count():
    def wait_for_thread_change(job, control):
        first = control.threads
        Path(job).touch()
        while control.threads == first:
            time.sleep(0.005)
        return first, control.threads

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as executor:
        marker_file, control = Path(directory, "started"), Control(2)
        with acquire_workers(LocalPool(1), marker_file) as (worker,):
            future = executor.submit(call_worker, worker, wait_for_thread_change, None, control)
            wait_until(marker_file.exists)
            control.threads = 5
            assert future.result() == (2, 5)


@pytest.mark.slow
def test_workers_have_distinct_seeds_and_restart_with_the_fork_server():
    with acquire_workers(LocalPool(2), None) as workers:
        assert len({call_worker(worker, lambda *_: np.random.random()) for worker in workers}) == 2
        before = get_pid(workers[0])
        if sys.platform == "linux":
            psutil.Process(before).parent().kill()
            wait_until(lambda: is_gone(before))
            assert get_pid(workers[0]) != before


def test_count_workers_follows_scikit_learn():
    assert (count_workers(None), count_workers(3), count_workers(-200)) == (1, 3, 1)
    with pytest.raises(JaxhpoError, match="n_jobs"):
        count_workers(0)


@pytest.mark.slow
def test_killed_parent_leaves_no_worker_or_job_file(tmp_path):
    source = """
import os, time
from jaxhpo_envs.pools import Control, LocalPool
workers, limits = [], {"timeout": None, "control": Control()}
with LocalPool(1).acquire_workers("private", workers.append, print):
    print(workers[0].call(lambda *_: os.getpid(), **limits), flush=True)
    workers[0].call(lambda *_: time.sleep(600), **limits)
"""
    parent = subprocess.Popen(
        [sys.executable, "-c", source],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    child = int(parent.stdout.readline())
    assert list(Path(tmp_path).glob("jaxhpo-*"))
    parent.kill()
    parent.wait()
    wait_until(lambda: is_gone(child) and not list(Path(tmp_path).glob("jaxhpo-*")))


def test_job_file_is_removed_where_mapped_files_cannot_be(tmp_path, monkeypatch):
    """Emulates Windows, which refuses to remove a file while any process maps it."""
    remove_tree, refused_directories = shutil.rmtree, []

    def remove_unless_mapped(directory, **options):
        if any(mapping.path.startswith(directory) for mapping in process.memory_maps()):
            refused_directories.append(directory)
        else:
            remove_tree(directory, **options)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(shutil, "rmtree", remove_unless_mapped)
    job = {"rows": np.ones(100_000)}
    job["cycle"] = job
    with acquire_workers(LocalPool(1), job) as (worker,):
        process = psutil.Process(get_pid(worker))
        # A stopped worker cannot release the job before the first attempt to remove its file.
        process.suspend()
    process.resume()
    assert refused_directories
    wait_until(lambda: not list(tmp_path.glob("jaxhpo-*")))


def test_thread_workers_share_a_process_that_survives_a_timeout(tmp_path):
    def wait_for_marker(job, control):
        while not (tmp_path / "marker").exists():
            time.sleep(0.01)
        return "abandoned"

    slow_worker, other_worker = start_thread_workers("slot", 2)
    pid = get_pid(other_worker)
    with pytest.raises(WorkerTimeout):
        call_worker(slow_worker, wait_for_marker, timeout=0.01)
    call_worker(other_worker, lambda job, control: (tmp_path / "marker").touch())
    assert get_pid(slow_worker) == pid != os.getpid()
    slow_worker.stop_process()
    wait_until(lambda: is_gone(pid))
    with pytest.raises(WorkerGone, match="crashed"):
        get_pid(other_worker)


def test_batcher_gives_each_iterator_its_own_results_in_order():
    batch_sizes, states = [], [[1000 * index] for index in range(4)]
    all_started = threading.Barrier(len(states))

    def increment_states(batch):
        batch_sizes.append(len(batch))
        for state in batch:
            state[0] += 1
        return [state[0] for state in batch]

    def read_results(state):
        results = batcher.iterate_results(state, 200, Control())
        first = next(results)
        all_started.wait()
        return [first, *results]

    batcher = Batcher(increment_states)
    with ThreadPoolExecutor(len(states)) as executor:
        actual = list(executor.map(read_results, states))
    assert actual == [list(range(1000 * index + 1, 1000 * index + 201)) for index in range(4)]
    assert max(batch_sizes) > 1


def test_batcher_stops_at_a_cancellation_and_continues_after_an_error():
    advanced = []

    def invert_states(batch):
        advanced.extend(batch)
        return [1 / state for state in batch]

    batcher, control = Batcher(invert_states), Control()
    with pytest.raises(ZeroDivisionError):
        next(batcher.iterate_results(0, 1000, control))
    results = batcher.iterate_results(2, 1000, control)
    assert next(results) == 0.5
    control.cancel()
    with pytest.raises(Cancelled):
        next(results)
    assert list(batcher.iterate_results(4, 2, Control())) == [0.25, 0.25]
    assert (advanced.count(0), advanced.count(4)) == (1, 2)
    assert advanced.count(2) <= 3
