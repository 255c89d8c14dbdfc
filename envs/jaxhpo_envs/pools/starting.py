"""Starting worker processes.

They start by joblib's copy of loky, which does not import the main script. The separate loky
package takes over the same start method, which breaks the user's own `n_jobs`.

Importing scikit-learn takes each process a second. So on Linux one fork server does it, and the
workers are its forks. It never fits and never loads JAX, whose threads would make forking unsafe.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import util
from multiprocessing.connection import Connection
from typing import Any

import psutil
from joblib.externals.loky.backend import get_context

from jaxhpo_envs.pools import child

ENVIRONMENT = {
    # A fit that is granted more threads raises this limit itself.
    "OMP_NUM_THREADS": "1",
    # By default OpenMP threads spin so long that a fit on busy cores is tens of times slower.
    "GOMP_SPINCOUNT": "1000",
    "OPENBLAS_NUM_THREADS": "1",
    "PJRT_NPROC": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}


class _ForkServer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def fork_worker(self, modules: Sequence[str], pipes: Sequence[Connection]) -> None:
        with self._lock:
            if self._process is None or not self._process.is_alive():
                self._pipe, server_pipe = get_context("loky").Pipe()
                with server_pipe:
                    self._process = _spawn_process(_serve_forks, server_pipe)
            self._pipe.send((modules, len(pipes)))
            # `multiprocessing`'s own `send_handle` would wait for the server's imports to finish.
            with _open_socket(self._pipe) as channel:
                socket.send_fds(channel, [b"\0"], [pipe.fileno() for pipe in pipes])

    def stop(self) -> None:
        with self._lock:
            if self._process is not None and self._process.is_alive():
                kill_tree(psutil.Process(self._process.pid))
                self._process.join()
            self._process = None


_server, _daemon_lock = _ForkServer(), threading.Lock()


def _reset_after_fork() -> None:
    """A forked child must not use its parent's server, or wait for the parent's threads."""
    global _server, _daemon_lock
    _server, _daemon_lock = _ForkServer(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def start_process(modules: Sequence[str], pipe_count: int = 1) -> list[Connection]:
    """Return `pipe_count` pipes to a new worker that imports `modules`. It exits if one closes."""
    with contextlib.ExitStack() as stack:
        pairs = [get_context("loky").Pipe() for _ in range(pipe_count)]
        child_pipes = [stack.enter_context(child_pipe) for _, child_pipe in pairs]
        if sys.platform == "linux":
            _server.fork_worker(modules, child_pipes)
        else:
            _spawn_process(child.serve_requests, child_pipes, modules)
    return [parent_pipe for parent_pipe, _ in pairs]


def stop_server() -> None:
    """Kill the fork server and all workers that it has forked."""
    _server.stop()


def _spawn_process(target: Callable[..., None], pipes: Any, *args: Any) -> Any:
    """Return a new process that runs `target(pipes, parent_pid, *args)`."""
    arguments = pipes, os.getpid(), *args
    process = get_context("loky").Process(target=target, args=arguments, env=ENVIRONMENT)
    with _allow_children():
        process.start()
    # Inside another pool's process, exit waits for all children before any `atexit` hook.
    util.Finalize(None, kill_tree, [psutil.Process(process.pid)], exitpriority=30)
    return process


@contextlib.contextmanager
def _allow_children() -> Iterator[None]:
    """A daemon, such as a worker of `multiprocessing.Pool` or Dask, may not start processes.

    That rule prevents orphans. The processes started here exit with their parent.
    """
    with _daemon_lock:
        current = multiprocessing.current_process()
        is_daemon, current.daemon = current.daemon, False
        try:
            yield
        finally:
            current.daemon = is_daemon


def kill_tree(root: psutil.Process) -> None:
    """Kill `root` and its descendants, unless its process ID has been reused."""
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _open_socket(pipe: Connection) -> socket.socket:
    channel = socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    # Under `socket.setdefaulttimeout`, a new socket would leave the shared pipe non-blocking.
    channel.setblocking(True)
    return channel


def _serve_forks(pipe: Connection, parent_pid: int) -> None:
    child.ignore_interrupts()
    # The kernel then reaps each worker when it exits.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError, OSError):
        while child.wait_until_readable(pipe, parent_pid):
            modules, pipe_count = pipe.recv()
            with _open_socket(pipe) as channel:
                descriptors = socket.recv_fds(channel, 1, pipe_count)[1]
            with contextlib.ExitStack() as stack:
                worker_pipes = [stack.enter_context(Connection(number)) for number in descriptors]
                child.preload_modules(modules)
                server_pid = os.getpid()
                if os.fork() == 0:
                    pipe.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    child.serve_requests(worker_pipes, server_pid)
    os._exit(0)
