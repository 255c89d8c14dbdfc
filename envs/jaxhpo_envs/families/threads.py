"""The limit on OpenMP threads, for a fit that was granted more or a prediction that needs one."""

import contextlib
import functools
from collections.abc import Iterator

from threadpoolctl import LibController, ThreadpoolController, threadpool_limits

_thread_limit = 1


def set_openmp_limit(thread_count: int) -> None:
    """Set the OpenMP limit to `thread_count`. It also caps XGBoost's `n_jobs`."""
    global _thread_limit
    # Finding the loaded libraries takes milliseconds, so it is done only for a change.
    if thread_count != _thread_limit:
        threadpool_limits(_thread_limit := thread_count, "openmp")


@contextlib.contextmanager
def disable_openmp(library: str) -> Iterator[None]:
    """Limit the calling thread to one OpenMP thread in `library`, which is already imported."""
    runtimes = _find_openmp_runtimes(library)
    thread_counts = [runtime.num_threads for runtime in runtimes]
    try:
        for runtime in runtimes:
            runtime.set_num_threads(1)
        yield
    finally:
        for runtime, thread_count in zip(runtimes, thread_counts, strict=True):
            runtime.set_num_threads(thread_count)


@functools.cache
def _find_openmp_runtimes(library: str) -> list[LibController]:
    """Return the loaded runtimes. They are cached by `library`, as each can load its own."""
    return ThreadpoolController().select(user_api="openmp").lib_controllers
