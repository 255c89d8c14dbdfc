"""The code that runs inside a worker process."""

import contextlib
import copy
import gc
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np

from jaxhpo_envs.imports import preload
from jaxhpo_envs.pools.jobs import open_job
from jaxhpo_envs.pools.modules import Importer
from jaxhpo_envs.pools.protocol import Control

# Marks a report on the pipe. A response is a bare pickle, which starts with another byte.
REPORT_PREFIX = b"R"

_PARENT_POLL_SECONDS = 0.2

_job: Any = None
_job_cleanups = contextlib.ExitStack()
_importer: Importer
# Its attribute `channel` is the `_Channel` that the current thread serves.
_thread_state = threading.local()


class JobContext(NamedTuple):
    """A job's file, and the parent's `sys.path`, working directory and environment."""

    path: str
    search_path: list[str]
    directory: str
    environment: dict[str, str]


class _Channel:
    """A pipe to the parent, whose requests run one at a time."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe, self.control = pipe, Control()
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def serve_requests(self, parent_pid: int) -> NoReturn:
        _thread_state.channel = self
        threading.Thread(target=self._receive_messages, args=[parent_pid], daemon=True).start()
        try:
            while True:
                self.pipe.send_bytes(_handle_request(self._requests.get()))
        finally:
            os._exit(1)

    def _receive_messages(self, parent_pid: int) -> None:
        """Queue requests, apply `Control` updates immediately, and exit when `parent_pid` does."""
        with contextlib.suppress(EOFError, OSError):
            while wait_until_readable(self.pipe, parent_pid):
                message = self.pipe.recv()
                if isinstance(message, Control):
                    self.control.threads = message.threads
                    self.control.is_cancelled = message.is_cancelled
                else:
                    # A thread that outlives its call must not report through the next call's.
                    self.control = copy.copy(self.control)
                    self._requests.put(message)
        os._exit(1)


def serve_requests(
    pipes: Sequence[Connection], parent_pid: int, modules: Sequence[str] = ()
) -> NoReturn:
    """Import `modules`, then respond to each request on `pipes` with `(result, error)`.

    A request is a pickled `(function, args)`. Each pipe has a thread of its own. The process exits
    when `parent_pid` does, or when any pipe closes.
    """
    global _importer
    ignore_interrupts()
    preload_modules(modules)
    _importer = Importer()
    # Forked workers would otherwise give unseeded estimators the same random numbers.
    np.random.seed()
    # Redirect stdout to stderr, so that an estimator's output stays out of the parent's.
    os.dup2(2, 1)
    # When memory runs out, the OOM killer should choose a worker and not the parent.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    first, *others = map(_Channel, pipes)
    for channel in others:
        threading.Thread(target=channel.serve_requests, args=[parent_pid], daemon=True).start()
    first.serve_requests(parent_pid)


def ignore_interrupts() -> None:
    """Ignore SIGINT and SIGTERM, which reach the whole process group. The parent handles them."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)


def preload_modules(modules: Sequence[str]) -> None:
    # A library that cannot be imported is reported by the job that needs it.
    with contextlib.suppress(Exception):
        preload(modules)


def wait_until_readable(pipe: Connection, parent_pid: int) -> bool:
    """Return True once `pipe` is readable, or False once `parent_pid` has exited."""
    while os.getppid() == parent_pid:
        if pipe.poll(_PARENT_POLL_SECONDS):
            return True
    return False


def load_job(context: JobContext) -> int:
    """Apply `context` to this process, load its job, and return the process ID."""
    global _job
    # A worker outlives the call that started it, and the parent's state may have changed.
    sys.path[:] = context.search_path
    os.chdir(context.directory)
    set_environment(context.environment)
    _job = open_job(context.path, _importer)
    return os.getpid()


def set_environment(environment: Mapping[str, str]) -> None:
    """Replace this process's environment variables with `environment`."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


def unload_job() -> None:
    """Release the job, and with it the mapping of its file."""
    global _job
    _job = None
    _job_cleanups.close()
    gc.collect()
    # What is left is mostly libraries, which the next collection then need not scan.
    gc.freeze()


def is_running_job() -> bool:
    """Return whether this process is a worker that holds a job."""
    return _job is not None


def call_after_job(cleanup: Callable[[], None]) -> None:
    """Call `cleanup` when this worker releases its job."""
    _job_cleanups.callback(cleanup)


def call_with_job(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Return `function(job, control, *args)`, and send its reports to the parent until then."""
    channel = _thread_state.channel
    control, lock, is_running = channel.control, threading.Lock(), True

    def send_report(message: Any) -> None:
        with lock:
            if is_running:
                channel.pipe.send_bytes(REPORT_PREFIX + cloudpickle.dumps(message))

    control.on_report = send_report
    try:
        return function(_job, control, *args)
    finally:
        with lock:
            is_running = False


def _handle_request(request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
        return cloudpickle.dumps((function(*args), None))
    except Exception as error:
        return cloudpickle.dumps((None, copy_picklable_error(error) or RuntimeError(repr(error))))


def copy_picklable_error(error: object) -> Exception | None:
    """Return a copy of `error`, or None if it is no `Exception` or cannot be pickled."""
    with contextlib.suppress(Exception):
        return pickle.loads(pickle.dumps(error)) if isinstance(error, Exception) else None
    return None
