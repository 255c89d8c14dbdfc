"""A real Dask scheduler and workers, in processes of their own on 127.0.0.1."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from processes import wait_until


class Cluster:
    def __init__(self, directory, *options):
        self.directory, self._options, self._processes = directory, options, []
        scheduler_file = directory / "scheduler.json"
        self.scheduler = self._start_process(
            "scheduler", "--port", "0", "--scheduler-file", scheduler_file
        )
        wait_until(
            lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}")
        )
        self.address = json.loads(scheduler_file.read_text())["address"]

    def add_worker(self, threads=1, path=""):
        options = "--nthreads", threads, "--local-directory", self.directory, "--memory-limit", 0
        return self._start_process("worker", self.address, *options, path=path)

    def _start_process(self, *arguments, path=""):
        address_options = (
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        )
        directories = str(path), str(Path(__file__).parent), os.environ.get("PYTHONPATH")
        search_path = os.pathsep.join(filter(None, directories))
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "dask",
                *map(str, (*arguments, *address_options, *self._options)),
            ],
            env=os.environ | {"PYTHONPATH": search_path, "TMPDIR": str(self.directory)},
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def close(self):
        for process in self._processes:
            kill_process_group(process)


def kill_process_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
