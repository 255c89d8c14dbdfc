"""Long-lived worker processes on this machine.

Each has a pipe of its own, so that one can be killed without losing the others' calls.
"""

import contextlib
import functools
import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import joblib
import psutil

from jaxhpo_envs.errors import JaxhpoError, require_count
from jaxhpo_envs.imports import get_jax_environment_defaults
from jaxhpo_envs.pools import child, forks, starting
from jaxhpo_envs.pools.jobs import pack_job, write_job_file
from jaxhpo_envs.pools.modules import OutdatedModuleError, has_reloaded_library
from jaxhpo_envs.pools.protocol import (
    Cancelled,
    Control,
    Worker,
    WorkerLost,
    WorkerTimeout,
)

MAX_WORKERS = 256

FITTER_MODULE = "jaxhpo_envs.evaluation.fitter"
_POLL_SECONDS = 0.02
# A cancelled call gets this long to stop by itself, which saves its worker's cache.
_CANCEL_GRACE_SECONDS = 0.15

_idle_workers: list[LocalWorker] = []
_acquired_workers: set[LocalWorker] = set()
_idle_lock = threading.Lock()


def _reset_after_fork() -> None:
    """A forked child must not use its parent's workers, or wait for the parent's threads."""
    global _idle_workers, _acquired_workers, _idle_lock
    _idle_workers, _acquired_workers, _idle_lock = [], set(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


class LocalWorker:
    """One process, replaced whenever it is killed or dies."""

    def __init__(self) -> None:
        self._pipe: Any = None
        self._process: psutil.Process | None = None
        self._modules: Sequence[str] = [FITTER_MODULE]
        self._thread_count = 1
        self._n_pending_requests = 0
        self._job_context: child.JobContext | None = None
        self._is_prepared = False
        self.name = ""

    @property
    def is_started(self) -> bool:
        return self._pipe is not None

    def start(self, modules: Sequence[str] = ()) -> None:
        """Start the process if necessary. It imports `modules`, or else the previous ones."""
        self._modules = modules or self._modules
        # Detect a process that died between calls, so that the next trial does not fail.
        with contextlib.suppress(WorkerLost):
            while self.is_started and self._pipe.poll():
                self._receive_message()
        if not self.is_started:
            (self._pipe,) = starting.start_process(self._modules)

    def assign_job(self, job_context: child.JobContext | None) -> None:
        """Set the job for later calls. With `job_context=None`, unload the current job."""
        self._job_context, self._is_prepared = job_context, False
        if job_context is None and self.is_started:
            self._send_request(child.unload_job)

    def prepare(self, control: Control) -> None:
        self.start()
        while self._job_context is not None and not self._is_prepared:
            self._send_request(child.load_job, self._job_context)
            # A cancelled start-up continues, as the next job can use this process.
            if (response := self._wait_for_response(math.inf, control)) is None:
                raise WorkerLost("cancelled")
            try:
                pid, self._is_prepared = _unpack_response(response), True
            except OutdatedModuleError:
                self.kill()
                self.start()
                continue
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(pid)

    def call[Result](
        self, function: Callable[..., Result], *args: Any, timeout: float | None, control: Control
    ) -> Result:
        self.prepare(control)
        self._set_thread_count(control.threads)
        self._send_request(child.call_with_job, function, args)
        try:
            if response := self._wait_for_response(timeout or math.inf, control):
                return _unpack_response(response)
            self._send_message(Control(is_cancelled=True))
            grace_control = Control(self._thread_count, on_report=control.on_report)
            response = self._wait_for_response(_CANCEL_GRACE_SECONDS, grace_control)
            if response and control.is_cancelled:
                return _unpack_response(response)
        except Cancelled:
            pass
        finally:
            if self._n_pending_requests:
                self.kill()
        if control.is_cancelled:
            raise WorkerLost("cancelled")
        raise WorkerTimeout(f"timed out after {timeout:.3g} s")

    def kill(self) -> None:
        """Kill the process. One that has not yet loaded a job exits when its pipe closes."""
        if self._process is not None:
            starting.kill_tree(self._process)
        if self.is_started:
            self._pipe.close()
        self._pipe, self._process, self._is_prepared, self._n_pending_requests = (
            None,
            None,
            False,
            0,
        )

    def _send_request(self, function: Callable[..., Any], *args: Any) -> None:
        self._send_message(cloudpickle.dumps((function, args)))
        self._n_pending_requests += 1

    def _set_thread_count(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._send_message(Control(thread_count))

    def _send_message(self, message: bytes | Control) -> None:
        # A dead process is detected when its response is read.
        with contextlib.suppress(OSError):
            self._pipe.send(message)

    def _wait_for_response(self, timeout: float, control: Control) -> bytes | None:
        """Return the response to the last request, or None after `timeout` or a cancellation.

        Reports that arrive first go to `control.on_report`.
        """
        previous_time = time.monotonic()
        while True:
            if self._pipe.poll(_POLL_SECONDS):
                message = self._receive_message()
                if not self._n_pending_requests:
                    return message
                if control.on_report and message.startswith(child.REPORT_PREFIX):
                    control.report(pickle.loads(message.removeprefix(child.REPORT_PREFIX)))
            # A long interval is a suspension, such as Ctrl-Z, in which the call did not run either.
            now = time.monotonic()
            timeout, previous_time = timeout - min(now - previous_time, 1.0), now
            if control.is_cancelled or timeout < 0:
                return None
            if self._is_prepared and control.threads != self._thread_count:
                self._set_thread_count(control.threads)

    def _receive_message(self) -> bytes:
        try:
            message = self._pipe.recv_bytes()
        except EOFError, OSError:
            self.kill()
            raise WorkerLost("its process crashed, exited or ran out of memory") from None
        if not message.startswith(child.REPORT_PREFIX):
            self._n_pending_requests -= 1
        return message


def _unpack_response(response: bytes) -> Any:
    result, error = pickle.loads(response)
    if error is not None:
        raise error
    return result


@dataclass(frozen=True)
class LocalPool:
    """`size` processes on this machine, which are reused by later searches."""

    size: int

    @functools.cached_property
    def shared_cores(self) -> int:
        return min(self.size, joblib.cpu_count())

    @contextmanager
    def acquire_workers(
        self, job: Any, on_worker: Callable[[Worker], None], on_error: Callable[[Exception], None]
    ) -> Iterator[None]:
        with write_job_file(pack_job(job)) as path, acquire_workers(self.size, path) as workers:
            for worker in workers:
                on_worker(worker)
            yield


def count_workers(n_jobs: int | None) -> int:
    """Return the worker count for `n_jobs`: None is 1, -1 all cores, and -2 all but one."""
    if n_jobs is None:
        return 1
    require_count("n_jobs", n_jobs, -MAX_WORKERS, MAX_WORKERS)
    if n_jobs == 0:
        raise JaxhpoError("n_jobs cannot be 0: give the number of workers, or -1 for all cores.")
    return n_jobs if n_jobs > 0 else max(1, min(joblib.cpu_count(), MAX_WORKERS) + 1 + n_jobs)


def start_workers(worker_count: int, library: str) -> None:
    """Start `worker_count` idle workers, which import the fitter and `library`."""
    modules = [FITTER_MODULE, *([library] if library else [])]
    forks.limit_inherited_openmp()
    if has_reloaded_library():
        stop_workers()
    workers = _take_idle_workers(worker_count)
    for worker in workers:
        worker.start(modules)
    _release_workers(workers)


def stop_workers() -> None:
    """Stop the idle worker processes. The next search starts new ones."""
    for worker in _take_idle_workers(len(_idle_workers)):
        worker.kill()
    if not _acquired_workers:
        starting.stop_server()


@contextmanager
def acquire_workers(worker_count: int, path: str) -> Iterator[Sequence[LocalWorker]]:
    """Yield `worker_count` workers for the job file at `path`, and release them on exit."""
    workers = _take_idle_workers(worker_count)
    _acquired_workers.update(workers)
    job_context = create_job_context(path)
    try:
        for worker_number, worker in enumerate(workers, 1):
            worker.name = f"worker {worker_number}"
            worker.assign_job(job_context)
        yield workers
    finally:
        for worker in workers:
            worker.assign_job(None)
        _release_workers(workers)
        _acquired_workers.difference_update(workers)


def create_job_context(path: str) -> child.JobContext:
    """Return the context in which a worker loads the job file at `path`."""
    return child.JobContext(path, list(sys.path), str(Path.cwd()), get_worker_environment())


def get_worker_environment() -> dict[str, str]:
    """Return this process's environment variables, with a worker's defaults and thread limits."""
    return {**get_jax_environment_defaults(), **os.environ, **starting.ENVIRONMENT}


def _take_idle_workers(worker_count: int) -> list[LocalWorker]:
    with _idle_lock:
        workers, _idle_workers[:] = _idle_workers[:worker_count], _idle_workers[worker_count:]
    return workers + [LocalWorker() for _ in range(worker_count - len(workers))]


def _release_workers(workers: list[LocalWorker]) -> None:
    with _idle_lock:
        _idle_workers[:0] = workers
        _idle_workers.sort(key=lambda worker: not worker.is_started)
