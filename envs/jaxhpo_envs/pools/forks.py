"""A process that `fork` created has its parent's thread pools, but none of their threads.

JAX and GNU OpenMP then wait forever for those threads.
"""

import os
import sys
from pathlib import Path

from threadpoolctl import ThreadpoolController

# Among a Linux process's flags in /proc/PID/stat: it was forked, and has not called `exec`.
_PF_FORKNOEXEC = 0x40
_FLAGS_INDEX_AFTER_NAME = 6


def _has_fork_flag() -> bool:
    """Detects a fork that happened before this module was imported, on Linux."""
    if not (path := Path("/proc/self/stat")).exists():
        return False
    fields = path.read_bytes().rpartition(b")")[2].split()
    return bool(int(fields[_FLAGS_INDEX_AFTER_NAME]) & _PF_FORKNOEXEC)


def _record_fork() -> None:
    global _is_forked, _inherits_jax
    _is_forked, _inherits_jax = True, "jax" in sys.modules


_is_forked = _inherits_jax = False
if _has_fork_flag():
    _record_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def is_jax_inherited() -> bool:
    """Return whether a parent may have initialised JAX, so that this process cannot run it."""
    return _inherits_jax


def limit_inherited_openmp() -> None:
    """In a forked process, limit GNU OpenMP to one thread, with which it does not use its pool."""
    if _is_forked:
        ThreadpoolController().select(prefix="libgomp").limit(limits=1)
