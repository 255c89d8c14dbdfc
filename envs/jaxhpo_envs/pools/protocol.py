"""The interface between the fit engine and its workers, local or remote."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol


class WorkerLost(Exception):
    """The call ended without a result. The worker is usable again."""


class WorkerTimeout(WorkerLost):
    """The call exceeded its `timeout`, and was stopped."""


class WorkerGone(Exception):
    """The worker has left the pool. The call did not cause that, and can be retried."""


class Cancelled(Exception):
    """Raised inside a worker by `Control.check`, after the call was cancelled."""


@dataclass(eq=False)
class Control:
    """The channel between a caller and its running call.

    Attributes:
        threads, is_cancelled: Set by the caller, and copied to the worker's instance.
        on_report: Gets each message of `report`, in order, in the thread that runs `Worker.call`
            and before that returns. On a cluster the last messages of a call may be dropped.
            It is never pickled.
    """

    threads: int = 1
    is_cancelled: bool = False
    on_report: Callable[[Any], None] | None = None

    def __reduce__(self) -> tuple[type[Control], tuple[int, bool]]:
        return Control, (self.threads, self.is_cancelled)

    def report(self, message: Any) -> None:
        """Pass `message` from a running call to the `on_report` of its caller's control."""
        if self.on_report:
            self.on_report(message)

    def cancel(self) -> None:
        self.is_cancelled = True

    def raise_if_cancelled(self) -> None:
        """Raise `Cancelled` if `is_cancelled` is true."""
        if self.is_cancelled:
            raise Cancelled


class Worker(Protocol):
    """Runs one call at a time on a job, which is sent to it once.

    Cancelling `control` from another thread ends `prepare` or `call`, if necessary by killing the
    process.
    """

    name: str

    def prepare(self, control: Control) -> None:
        """Wait until the worker has loaded the job, so that no timeout includes its start-up."""

    def call[Result](
        self, function: Callable[..., Result], *args: Any, timeout: float | None, control: Control
    ) -> Result:
        """Return `function(job, control, *args)`, computed in the worker.

        Raises `WorkerTimeout` after `timeout` seconds, `WorkerLost` after a crash or cancellation,
        and `WorkerGone` if the worker leaves the pool.
        """


class Pool(Protocol):
    @property
    def size(self) -> int:
        """The number of workers now, or 1 while there are none."""

    @property
    def shared_cores(self) -> int:
        """The cores of this machine that calls may share as threads; 0 on a cluster."""

    def acquire_workers(
        self, job: Any, on_worker: Callable[[Worker], None], on_error: Callable[[Exception], None]
    ) -> AbstractContextManager[None]:
        """Acquire the workers for `job` until the context exits.

        `on_worker` is called with each worker, including any that joins later. `on_error` is called
        with the exception if the pool fails.
        """
