"""One worker process that runs several calls at once, so that they can share a device."""

import math
from multiprocessing.connection import Connection

from jaxhpo_envs.pools import starting
from jaxhpo_envs.pools.local import FITTER_MODULE, LocalWorker
from jaxhpo_envs.pools.protocol import Control, WorkerGone, WorkerLost


class ThreadWorker(LocalWorker):
    """One thread of a shared process. If that process ends, all its workers raise `WorkerGone`."""

    def __init__(self, name: str, pipe: Connection) -> None:
        super().__init__()
        self.name, self._pipe = name, pipe

    def prepare(self, control: Control) -> None:
        """Wait for the end of any call that was abandoned after a timeout or a cancellation."""
        self.start()
        if self._n_pending_requests and self._wait_for_response(math.inf, control) is None:
            raise WorkerLost("cancelled")

    def kill(self) -> None:
        """Do nothing: a thread cannot be killed, and the other threads' calls must continue."""

    def stop_process(self) -> None:
        """Make the shared process exit. No call of this worker may be running."""
        self._pipe.close()

    def _receive_message(self) -> bytes:
        try:
            return super()._receive_message()
        except WorkerLost as error:
            raise WorkerGone(str(error)) from None


def start_thread_workers(name: str, worker_count: int) -> list[ThreadWorker]:
    """Start one process without a job, and return its workers, named `name` and a number."""
    pipes = starting.start_process([FITTER_MODULE], worker_count)
    return [ThreadWorker(f"{name} {number}", pipe) for number, pipe in enumerate(pipes, 1)]
