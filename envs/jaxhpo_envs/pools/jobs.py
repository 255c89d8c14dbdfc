"""Serialization of a job. Its arrays are stored out of band, so that workers share one copy."""

import io
import operator
import pickle
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import joblib
import numpy as np
from joblib.externals.loky.backend import resource_tracker

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.files import explain_full_disk
from jaxhpo_envs.imports import LAZY_IMPORT_TYPE
from jaxhpo_envs.pools.modules import Importer, PackedModule, pack_modules

PackedJob = tuple[dict[str, PackedModule], bytes, list[np.ndarray]]

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 5.0


class _JobPickler(cloudpickle.Pickler):
    """Records in `module_names` the candidate modules that the job depends on."""

    module_names: set[str]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LAZY_IMPORT_TYPE):
            return operator.getitem, ([value.resolve()], 0)
        if isinstance(value, type | FunctionType):
            self.module_names.add(value.__module__)
        elif isinstance(value, ModuleType):
            self.module_names.add(value.__name__)
        elif isinstance(value, CodeType):
            self.module_names.update(value.co_names)
        return super().reducer_override(value)


def pack_job(job: Any) -> PackedJob:
    """Return the user modules that `job` needs, its pickle, and its out-of-band buffers."""
    buffers: list[Any] = []
    pickler = _JobPickler(stream := io.BytesIO(), protocol=5, buffer_callback=buffers.append)
    pickler.module_names = set()
    try:
        pickler.dump(job)
    except Exception as error:
        raise JaxhpoError(
            f"The estimator, scorer or data cannot be sent to a worker process: {error}"
        ) from error
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    return pack_modules(pickler.module_names), stream.getvalue(), arrays


@contextmanager
def create_private_directory() -> Iterator[str]:
    """Yield a temporary directory, which is removed on exit or if this process is killed."""
    directory = tempfile.mkdtemp(prefix="jaxhpo-")
    # loky's tracker outlives this process, so the user's data is removed even after a kill.
    resource_tracker.register(directory, "folder")
    try:
        yield directory
    finally:
        if not _remove_directory(directory):
            threading.Thread(target=_retry_removal, args=[directory], daemon=True).start()


def _remove_directory(directory: str) -> bool:
    """Return whether `directory` was removed. Until it is, the resource tracker keeps it listed."""
    shutil.rmtree(directory, ignore_errors=True)
    if Path(directory).exists():
        return False
    resource_tracker.unregister(directory, "folder")
    return True


def _retry_removal(directory: str) -> None:
    """Windows cannot remove a file until every process has unmapped and closed it."""
    delay = _MIN_RETRY_SECONDS
    while not _remove_directory(directory):
        time.sleep(delay)
        delay = min(2 * delay, _MAX_RETRY_SECONDS)


@contextmanager
def write_job_file(packed: PackedJob) -> Iterator[str]:
    """Yield the path of a temporary file that contains `packed`."""
    with create_private_directory() as directory:
        with explain_full_disk(directory):
            joblib.dump(packed, path := str(Path(directory) / "job"))
        yield path


def open_job(path: str, importer: Importer) -> Any:
    """Return the job at `path`, with arrays mapped copy-on-write and modules from `importer`."""
    modules, stream, buffers = joblib.load(path, mmap_mode="c")
    importer.set_modules(modules)
    return pickle.loads(stream, buffers=buffers)
