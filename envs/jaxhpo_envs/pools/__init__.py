"""Worker processes for fits. This package imports quickly, so that they can start early."""

from jaxhpo_envs.pools.local import LocalPool, count_workers, start_workers, stop_workers
from jaxhpo_envs.pools.protocol import (
    Cancelled,
    Control,
    Pool,
    Worker,
    WorkerGone,
    WorkerLost,
    WorkerTimeout,
)

__all__ = [
    "Cancelled",
    "Control",
    "LocalPool",
    "Pool",
    "Worker",
    "WorkerGone",
    "WorkerLost",
    "WorkerTimeout",
    "count_workers",
    "start_workers",
    "stop_workers",
]
