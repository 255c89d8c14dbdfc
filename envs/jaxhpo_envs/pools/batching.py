"""Advances the concurrent calls of a shared process in batches."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from jaxhpo_envs.pools.protocol import Control

# With two results ahead, a consumer that handles one in the time of a batch misses no batch.
_MAX_UNREAD_RESULTS = 2
_POLL_SECONDS = 0.02


@dataclass(eq=False)
class _Stream[State, Result]:
    state: State
    remaining_count: int
    results: queue.SimpleQueue[Result | Exception] = field(default_factory=queue.SimpleQueue)


class Batcher[State, Result]:
    """Calls `advance`, in a thread of its own, on the states of all open iterators at once.

    Args:
        advance: Updates each of a list of states in place, and returns a result for each.
    """

    def __init__(self, advance: Callable[[list[State]], Sequence[Result]]) -> None:
        self._advance = advance
        self._streams: list[_Stream[State, Result]] = []
        self._condition = threading.Condition()
        self._is_running = False

    def iterate_results(self, state: State, count: int, control: Control) -> Iterator[Result]:
        """Yield the results of advancing `state` `count` times. Closing it removes `state`.

        Raises `Cancelled` once `control` is cancelled, and the error of a batch that had `state`.
        """
        stream = _Stream[State, Result](state, count)
        with self._condition:
            self._streams.append(stream)
            self._condition.notify()
            if not self._is_running:
                threading.Thread(target=self._run_batches, daemon=True).start()
                self._is_running = True
        try:
            for _ in range(count):
                yield self._wait_for_result(stream, control)
        finally:
            with self._condition:
                self._streams.remove(stream)
                self._condition.notify()

    def _wait_for_result(self, stream: _Stream[State, Result], control: Control) -> Result:
        while True:
            control.raise_if_cancelled()
            try:
                result = stream.results.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            with self._condition:
                self._condition.notify()
            return result

    def _run_batches(self) -> None:
        while batch := self._wait_for_batch():
            try:
                results = self._advance([stream.state for stream in batch])
            except Exception as error:
                for stream in batch:
                    stream.remaining_count = 0
                    stream.results.put(error)
                continue
            for stream, result in zip(batch, results, strict=True):
                stream.remaining_count -= 1
                stream.results.put(result)

    def _wait_for_batch(self) -> list[_Stream[State, Result]]:
        """Return the streams that need a result, or an empty list once there are no streams."""
        with self._condition:
            while self._streams:
                if batch := [
                    stream
                    for stream in self._streams
                    if stream.remaining_count and stream.results.qsize() < _MAX_UNREAD_RESULTS
                ]:
                    return batch
                self._condition.wait()
            self._is_running = False
            return []
