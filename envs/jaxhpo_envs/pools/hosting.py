"""The code that runs inside a Dask worker. Dask cannot stop a task, so fits run in child processes.

Calls and results pass through as bytes, so the worker itself never imports a model's library.
"""

import contextlib
import pickle
import threading
from collections import defaultdict
from typing import Any

from jaxhpo_envs.pools.jobs import PackedJob, write_job_file
from jaxhpo_envs.pools.local import acquire_workers
from jaxhpo_envs.pools.protocol import Control

# A job is dropped, with its fits and its data, if its lease is not renewed for this long.
LEASE_SECONDS = 60.0

_jobs: dict[str, _HostedJob] = {}


class JobMissing(Exception):
    """This worker has restarted, or the job's lease has expired, since `install_job`."""


class _HostedJob:
    def __init__(self, token: str, packed: PackedJob, n_slots: int) -> None:
        self._token, self._resources = token, contextlib.ExitStack()
        path = self._resources.enter_context(write_job_file(packed))
        self.workers = self._resources.enter_context(acquire_workers(n_slots, path))
        self.locks = [threading.Lock() for _ in self.workers]
        self.controls: dict[str, Control] = defaultdict(Control)
        self.reports: dict[str, list[bytes]] = {}
        self.lease_renewed, self.is_finished = threading.Event(), False
        threading.Thread(target=self._close_on_expiry, daemon=True).start()

    def _close_on_expiry(self) -> None:
        while self.lease_renewed.wait(LEASE_SECONDS) and not self.is_finished:
            self.lease_renewed.clear()
        self.is_finished = True
        if _jobs.get(self._token) is self:
            del _jobs[self._token]
        for control in list(self.controls.values()):
            control.cancel()
        with contextlib.ExitStack() as lock_stack:
            for lock in self.locks:
                lock_stack.enter_context(lock)
            self._resources.close()


def install_job(token: str, packed: PackedJob, n_slots: int) -> None:
    _jobs[token] = _HostedJob(token, packed, n_slots)


def run_call(
    token: str, slot_index: int, call_id: str, request: bytes | None, timeout: float | None
) -> Any:
    """Run the pickled `(function, args)` in `request`, in the process of `slot_index`.

    Returns the pickled result. With `request=None`, only starts the process.
    """
    if (job := _jobs.get(token)) is None:
        raise JobMissing
    worker, control = job.workers[slot_index], job.controls[call_id]
    control.on_report = job.reports.setdefault(call_id, []).append
    try:
        with job.locks[slot_index]:
            if request is None and not job.is_finished:
                return worker.prepare(control)
            if not job.is_finished:
                return worker.call(_unpickle_and_call, request, timeout=timeout, control=control)
    finally:
        del job.controls[call_id], job.reports[call_id]
        if job.is_finished:
            raise JobMissing


def cancel_call(token: str, call_id: str) -> None:
    if job := _jobs.get(token):
        job.controls[call_id].cancel()


def get_reports(start_indices: dict[str, int]) -> dict[str, list[bytes]]:
    """Return the pickled reports of each running call in `start_indices`, from that index on."""
    return {
        call_id: reports[start_indices[call_id] :]
        for job in list(_jobs.values())
        for call_id, reports in job.reports.copy().items()
        if call_id in start_indices
    }


def renew_leases(tokens: list[str], is_finished: bool) -> None:
    """Extend the leases of the jobs in `tokens`, or end them if `is_finished`."""
    for job in filter(None, map(_jobs.get, tokens)):
        job.is_finished |= is_finished
        job.lease_renewed.set()


def _unpickle_and_call(job: Any, control: Control, request: bytes) -> bytes:
    import cloudpickle

    function, args = pickle.loads(request)
    if send_report := control.on_report:
        control.on_report = lambda message: send_report(cloudpickle.dumps(message))
    return cloudpickle.dumps(function(job, control, *args))
