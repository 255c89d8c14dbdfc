"""Progress on standard error: the best score, the trials and the time."""

import contextlib
import math
import sys
import threading
import time
from typing import TYPE_CHECKING

from tqdm import tqdm

from jaxhpo.search.config import SearchConfig

if TYPE_CHECKING:
    from jaxhpo_envs.evaluation.engine import Engine

_LOG_INTERVAL_SECONDS = 5.0


class _Bar(tqdm):
    """A tqdm bar without the monitor thread and inter-process lock, which outlive a search."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


class Progress:
    """A progress line that updates in place on a terminal or in a notebook, or else is logged."""

    def __init__(self, config: SearchConfig) -> None:
        self._config, self._last_log_time = config, -math.inf
        # A notebook's stream is no terminal, but it too rewrites a line after a carriage return.
        is_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
        disable = False if is_notebook else None
        self._bar = _Bar(bar_format="{desc}", leave=False, disable=disable, miniters=0)

    def __call__(self, engine: Engine) -> None:
        # A closed standard error must not stop the search.
        with contextlib.suppress(OSError):
            if not self._bar.disable:
                self._bar.set_description_str(self._format_line(engine), refresh=False)
                self._bar.update(0)
            elif engine.trials and time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
                self._last_log_time = time.monotonic()
                print(self._format_line(engine), file=sys.stderr, flush=True)

    def _format_line(self, engine: Engine) -> str:
        config, n_trials = self._config, len(engine.trials)
        elapsed, remaining_seconds = time.monotonic() - config.started, engine.budget.seconds_left
        if config.max_trials and n_trials:
            remaining_seconds = min(remaining_seconds, elapsed * (config.max_trials / n_trials - 1))
        parts = [
            f"best {engine.best.reward:.5g}" if engine.best else "no score yet",
            f"trials {n_trials}" + (f"/{config.max_trials}" if config.max_trials else ""),
            f"{elapsed:.0f} s"
            + (
                ""
                if remaining_seconds == math.inf
                else f", about {max(remaining_seconds, 0):.0f} s left"
            ),
        ]
        return " | ".join(parts)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
