"""Calls functions in a helper process that inherits no library state from this one."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from jaxhpo_envs.pools.local import LocalWorker
from jaxhpo_envs.pools.protocol import Control


def call_in_subprocess[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Return `function(*args)`. The process is reused for later calls, and exits with this one."""
    worker, lock = _get_worker(os.getpid())
    with lock:
        return worker.call(_call_without_job, function, args, timeout=None, control=Control())


@functools.cache
def _get_worker(pid: int) -> tuple[LocalWorker, threading.Lock]:
    """The cache is keyed by `pid`, so that a forked child does not use its parent's worker."""
    return LocalWorker(), threading.Lock()


def _call_without_job(
    job: None, control: Control, function: Callable[..., Any], args: tuple
) -> Any:
    return function(*args)
