"""A Dask cluster as a pool, with a worker for each of its threads.

Each call is pinned to one machine, which holds the job and its cached intermediate results.
"""

import contextlib
import itertools
import logging
import pickle
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import cloudpickle

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.pools import hosting
from jaxhpo_envs.pools.jobs import PackedJob, pack_job
from jaxhpo_envs.pools.protocol import Control, Worker, WorkerGone, WorkerLost

try:
    import distributed
except ModuleNotFoundError:
    raise JaxhpoError("A cluster needs Dask: install jaxhpo with its [dask] extra.") from None

_POLL_SECONDS, _WATCH_SECONDS, _RENEW_SECONDS = 0.05, 0.25, 5.0
_RESPONSE_TIMEOUT, _CANCEL_TIMEOUT = 15.0, 1.0
# A worker may lack these. If it has one, the version must match.
_OPTIONAL_PACKAGES = ("lightgbm",)
_PACKAGES = (
    *("jaxhpo", "distributed", "numpy", "scipy", "pandas", "scikit-learn", "xgboost"),
    *("jax", "jaxlib", "flax", "optax", *_OPTIONAL_PACKAGES),
)
_DISCONNECTION_ERRORS = (OSError, CancelledError, distributed.KilledWorker)
_Versions = dict[str, str]


@contextlib.contextmanager
def connect(
    address: str, tls_ca_file: str | None, tls_cert: str | None, tls_key: str | None
) -> Iterator[DaskPool]:
    """Yield a pool for the scheduler at `address`. Without TLS files, Dask's settings apply."""
    # Its logs would repeat our errors, with tracebacks.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    files = {"tls_ca_file": tls_ca_file, "tls_client_cert": tls_cert, "tls_client_key": tls_key}
    tls_options = {name: path for name, path in files.items() if path}
    try:
        security = distributed.Security(
            **tls_options, **{"require_encryption": True} if tls_options else {}
        )
        with warnings.catch_warnings(action="ignore"):
            client = distributed.Client(
                address, timeout=10, security=security, set_as_default=False
            )
    except Exception as error:
        cause = error.__cause__ or error
        raise JaxhpoError(f"Cannot reach a Dask scheduler at {address}: {cause}") from None
    try:
        yield DaskPool(client)
    finally:
        with contextlib.suppress(OSError):
            client.close(timeout=2)


class DaskPool:
    """The workers of `client`'s cluster, updated as they join and leave."""

    shared_cores = 0

    def __init__(self, client: Any) -> None:
        if not isinstance(client, distributed.Client) or client.asynchronous:
            raise JaxhpoError(f"client must be a synchronous distributed.Client, got {client!r}.")
        self._client = client
        self._thread_counts = self._get_thread_counts()
        _require_versions(client, None, ("python", "jaxhpo", "distributed"))

    @property
    def size(self) -> int:
        return max(1, sum(self._thread_counts.values()))

    @contextlib.contextmanager
    def acquire_workers(
        self, job: Any, on_worker: Callable[[Worker], None], on_error: Callable[[Exception], None]
    ) -> Iterator[None]:
        packed, stop_event = pack_job(job), threading.Event()
        machines: dict[str, _Machine] = {}

        def monitor_cluster() -> None:
            renewal_time = time.monotonic()
            try:
                while not stop_event.is_set():
                    self._update_machines(machines, packed, on_worker)
                    self._fetch_reports(list(machines.values()))
                    if time.monotonic() - renewal_time > _RENEW_SECONDS:
                        renewal_time = time.monotonic()
                        self._renew_leases(machines, is_finished=False)
                    stop_event.wait(_WATCH_SECONDS)
            except JaxhpoError as error:
                on_error(error)
                for machine in machines.values():
                    machine.is_disconnected = True

        if not self._thread_counts:
            warnings.warn("The cluster has no workers yet; waiting for some.", stacklevel=2)
        monitor_thread = threading.Thread(target=monitor_cluster, daemon=True)
        monitor_thread.start()
        try:
            yield
        finally:
            stop_event.set()
            monitor_thread.join(_CANCEL_TIMEOUT)
            self._renew_leases(machines, is_finished=True)

    def _update_machines(
        self, machines: dict[str, _Machine], packed: PackedJob, on_worker: Callable[[Worker], None]
    ) -> None:
        self._thread_counts = self._get_thread_counts()
        for address, machine in list(machines.items()):
            if machine.is_disconnected or address not in self._thread_counts:
                machines.pop(address).is_disconnected = True
        for address in self._thread_counts.keys() - machines.keys():
            machine = machines[address] = _Machine(
                self._client, address, self._thread_counts[address], packed
            )
            for slot_index in range(machine.n_slots):
                on_worker(_Slot(machine, slot_index))

    def _fetch_reports(self, machines: list[_Machine]) -> None:
        """Append new reports to the `reports` of all `machines`, with one request."""
        addresses = [machine.address for machine in machines if machine.reports]
        reports = {
            key: received
            for machine in machines
            for key, received in machine.reports.copy().items()
        }
        if not addresses:
            return
        start_indices = {key: len(received) for key, received in reports.items()}
        for response in _run_on_workers(
            self._client, addresses, hosting.get_reports, start_indices
        ):
            for key, new_reports in response.items():
                reports[key].extend(new_reports)

    def _get_thread_counts(self) -> dict[str, int]:
        try:
            if self._client.status != "running":
                raise OSError
            return self._client.nthreads(callback_timeout=_RESPONSE_TIMEOUT)
        except Exception:
            raise JaxhpoError(
                "The connection to the Dask scheduler is lost. A study keeps what had finished,"
                " and can be resumed."
            ) from None

    def _renew_leases(self, machines: dict[str, _Machine], is_finished: bool) -> None:
        live_machines = [
            machine for machine in list(machines.values()) if not machine.is_disconnected
        ]
        if live_machines:
            tokens = [machine.token for machine in live_machines]
            _run_on_workers(
                self._client,
                [machine.address for machine in live_machines],
                hosting.renew_leases,
                tokens,
                is_finished,
            )


class _Machine:
    """One Dask worker, and the state of this job on it."""

    def __init__(self, client: Any, address: str, n_slots: int, packed: PackedJob) -> None:
        self.client, self.address, self.n_slots, self._packed = client, address, n_slots, packed
        self.token, self.is_disconnected = uuid.uuid4().hex, False
        # The pickled reports so far of each running call that has an `on_report`, by task key.
        self.reports: dict[str, list[bytes]] = {}
        self._lock, self._is_installed, self._call_counter = (
            threading.Lock(),
            False,
            itertools.count(),
        )

    def run(
        self, slot_index: int, request: bytes | None, timeout: float | None, control: Control
    ) -> Any:
        try:
            with self._lock:
                if not self._is_installed and not self.is_disconnected:
                    _require_versions(self.client, self.address, ("python", *_PACKAGES))
                    (job_future,) = self.client.scatter([self._packed], [self.address], hash=False)
                    self._run_task(
                        self._create_task_key(),
                        control,
                        hosting.install_job,
                        self.token,
                        job_future,
                        self.n_slots,
                    )
                    self._is_installed = True
            key = self._create_task_key()
            return self._run_task(
                key, control, hosting.run_call, self.token, slot_index, key, request, timeout
            )
        except JaxhpoError, WorkerLost:
            raise
        except Exception as error:
            is_worker_lost = isinstance(
                error, (*_DISCONNECTION_ERRORS, hosting.JobMissing, WorkerGone)
            )
            if not is_worker_lost and self.client.status == "running":
                raise
            # If the worker is still connected, it rejoins as a new `_Machine`.
            self.is_disconnected = True
            raise WorkerGone from None

    def _create_task_key(self) -> str:
        return f"jaxhpo-{self.token}-{next(self._call_counter)}"

    def _run_task(
        self, key: str, control: Control, function: Callable[..., Any], *args: Any
    ) -> Any:
        if self.is_disconnected:
            raise WorkerGone
        future = self.client.submit(function, *args, key=key, workers=[self.address], retries=0)
        done_event = threading.Event()
        future.add_done_callback(lambda _: done_event.set())
        reports = self.reports.setdefault(key, []) if control.on_report else []
        n_delivered = 0
        try:
            while not done_event.wait(_POLL_SECONDS):
                for report in reports[n_delivered:]:
                    n_delivered += 1
                    control.report(pickle.loads(report))
                if self.is_disconnected:
                    raise WorkerGone
                if control.is_cancelled:
                    _run_on_workers(
                        self.client, [self.address], hosting.cancel_call, self.token, key
                    )
                    if not done_event.wait(_CANCEL_TIMEOUT):
                        raise WorkerLost("cancelled")
            return future.result(_RESPONSE_TIMEOUT)
        finally:
            self.reports.pop(key, None)
            if not done_event.is_set() and not self.is_disconnected and not control.is_cancelled:
                # `on_report` has raised, and the call would otherwise keep its slot.
                _run_on_workers(self.client, [self.address], hosting.cancel_call, self.token, key)
            future.release()


class _Slot:
    def __init__(self, machine: _Machine, slot_index: int) -> None:
        self._machine, self._slot_index, self._is_prepared = machine, slot_index, False
        self.name = f"{machine.address.rpartition('/')[2]} #{slot_index + 1}"

    def prepare(self, control: Control) -> None:
        if not self._is_prepared:
            self._machine.run(self._slot_index, None, None, control)
            self._is_prepared = True

    def call[Result](
        self,
        function: Callable[..., Result],
        *args: Any,
        timeout: float | None,
        control: Control,
    ) -> Result:
        request = cloudpickle.dumps((function, args))
        return pickle.loads(self._machine.run(self._slot_index, request, timeout, control))


def _run_on_workers(
    client: Any, addresses: list[str], function: Callable[..., Any], *args: Any
) -> list[Any]:
    """Run `function(*args)` outside the task queue of each worker in `addresses`.

    Returns the results that arrive in time. Errors are ignored: leases cover a lost message.
    """
    with contextlib.suppress(Exception):
        options = {"on_error": "ignore", "callback_timeout": _CANCEL_TIMEOUT}
        return list(client.run(function, *args, workers=addresses, **options).values())
    return []


def _require_versions(client: Any, address: str | None, names: tuple[str, ...]) -> None:
    """Raise unless the packages in `names` have the same versions at `address` as locally.

    `address=None` checks the scheduler. Other versions could score a trial differently.
    """

    # Nested, so that it is sent by value and runs where jaxhpo is absent.
    def get_versions() -> _Versions:
        import importlib.metadata
        import sys

        versions = {"python": f"{sys.version_info.major}.{sys.version_info.minor}"}
        for name in names[1:]:
            for distribution in (name, f"{name}-cpu"):
                for installed in importlib.metadata.distributions(name=distribution):
                    versions.setdefault(name, installed.version)
        return versions

    description = f"The Dask worker {address}" if address else "The Dask scheduler"
    try:
        remote_versions = (
            client.run(get_versions, workers=[address])[address]
            if address
            else client.run_on_scheduler(get_versions)
        )
    except Exception as error:
        if address and isinstance(error, (*_DISCONNECTION_ERRORS, KeyError)):
            raise WorkerGone from None
        raise JaxhpoError(
            f"{description} cannot run the version check; use the same Python there: {error!r}"
        ) from None
    for name, local_version in get_versions().items():
        default = local_version if name in _OPTIONAL_PACKAGES else "not installed"
        if (remote_version := remote_versions.get(name, default)) != local_version:
            raise JaxhpoError(
                f"{description} has {name} {remote_version}, but this machine has {local_version}."
                " Install the same versions everywhere."
            )
