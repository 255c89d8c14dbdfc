"""The timers, subprocess launcher and result files that the benchmarks share."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import click
import psutil
from threadpoolctl import threadpool_limits

EXISTING_PATH = click.Path(exists=True, path_type=Path)


class ProcessResult(NamedTuple):
    stdout: str
    seconds: float
    cpu_seconds: float


def time_call(function: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    start_time = clock()
    function()
    return clock() - start_time


def measure_median_seconds(function: Callable[[], Any], duration: float) -> float:
    """Return the median time of `function`, called for `duration` seconds and at least 3 times."""
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(time_call(function))
    return statistics.median(times)


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its live descendants."""
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def compare_cpu_seconds(
    label: str, run_jaxhpo: Callable[[], Any], run_peer: Callable[[], Any], repeat_count: int
) -> None:
    """Print each function's CPU seconds: the first call, and the median of `repeat_count` more."""
    with threadpool_limits(1):
        cold, *warm = [
            [time_call(function, get_cpu_seconds) for function in (run_jaxhpo, run_peer)]
            for _ in range(1 + repeat_count)
        ]
    seconds, peer_seconds = map(statistics.median, zip(*warm, strict=True))
    click.echo(
        f"{label:<36} first {cold[0]:6.2f} s / {cold[1]:6.2f}"
        f"   later {seconds:7.3f} s / {peer_seconds:7.3f} = {seconds / peer_seconds:4.2f}x"
    )


def run_python(
    *arguments: object, directory: Path | str, python: str = sys.executable, **variables: object
) -> ProcessResult:
    """Run `python` with `arguments` in `directory`, with the environment `variables` added.

    Any other interpreter than this one gets no `PYTHONPATH`, so it imports its own packages.

    Raises:
        click.ClickException: If the exit status is not 0.
    """
    environment = dict(os.environ)
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    if python != sys.executable:
        environment.pop("PYTHONPATH", None)
    environment |= {name: str(value) for name, value in variables.items()}
    command = [python, *map(str, arguments)]
    start_time, start_usage = time.perf_counter(), os.times()
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    seconds, usage = time.perf_counter() - start_time, os.times()
    if process.returncode:
        raise click.ClickException(
            f"{command} exited with status {process.returncode}:\n{process.stderr[-2000:].strip()}"
        )
    return ProcessResult(process.stdout, seconds, sum(usage[2:4]) - sum(start_usage[2:4]))


def make_absolute(path: str) -> str:
    """Return `path` with symbolic links kept, as resolving them would leave a virtualenv."""
    return str(Path(path).absolute())


def read_records(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def append_records(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def get_skip_reason(module: str) -> str | None:
    """Return why the peer that needs `module` is skipped, or None if it is installed."""
    if importlib.util.find_spec(module):
        return None
    return f"skipped: {module} is not installed (see docs/benchmarks.md)"
