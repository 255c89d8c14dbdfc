"""The request that a worker passes to `Family.stages`, and the checkpoints that it yields."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from jaxhpo_envs.pools import Control

# The minimum fraction of the capacity that an entry counts as, which bounds the entry count.
_MIN_ENTRY_FRACTION = 1 / 64


class Cache:
    """A worker's most recently used intermediate results, within `capacity` bytes. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: LRUCache = LRUCache(capacity, getsizeof=lambda entry: entry[1])
        self._lock = threading.Lock()
        self._key_locks = weakref.WeakValueDictionary[Hashable, Any]()
        self._live_values = weakref.WeakValueDictionary[Hashable, Any]()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._entries.get(key, (None, 0))[0]

    def put(self, key: Hashable, value: Any, n_bytes: int) -> None:
        with self._lock:
            self._entries.pop(key, None)
            if n_bytes <= self.capacity:
                self._entries[key] = value, max(n_bytes, _MIN_ENTRY_FRACTION * self.capacity)

    def get_or_create[Value](self, key: Hashable, create: Callable[[], tuple[Value, int]]) -> Value:
        """Return the value of `key`. If there is none, `create` returns it with its size in bytes.

        Concurrent callers share one value, also one beyond `capacity`.
        """
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            value = self.get(key) or self._live_values.get(key)
            if value is None:
                value, n_bytes = create()
                self._live_values[key] = value
                self.put(key, value, n_bytes)
            return value


@dataclass(frozen=True)
class Fold:
    """One split, as the last step of the pipeline sees it.

    Attributes:
        key: Identifies these rows and their preprocessing.
        X, y, weights: The training rows.
        inputs: The rows to predict: the validation rows, then the training rows if they are scored.
    """

    key: Hashable
    X: Any
    y: Any
    weights: Any
    inputs: Sequence[Any]
    n_bytes: int


@dataclass(frozen=True)
class Request:
    """One fit with shared work.

    Attributes:
        sizes: The values of the family's `size_param` to yield a stage for, in ascending order. All
            but the last may be skipped.
        reuse_key: Equal for fits on this fold that differ only in size or `reuse_param`.
        expects_reuse: Whether the space makes such fits likely.
        control: Polled during the fit, for a cancellation or a new thread count.
        model_bytes: The memory limit for retaining the model; 0 if it is not needed.
        is_batched: The fit must train on JAX's default device, together with concurrent ones.
    """

    fold: Fold
    sizes: Sequence[int]
    reuse_key: Hashable
    expects_reuse: bool
    cache: Cache
    control: Control
    model_bytes: int
    is_batched: bool = False


@dataclass(frozen=True)
class Stage:
    """A fitted model of one size. `models[i]` on `inputs[i]` predicts the fold's `inputs[i]`.

    Attributes:
        seconds: The fit time up to this stage, including that of cached intermediate results.
        build: Returns a real estimator of at least this size, in two parts as `Family.detach`
            does, or None if it was not retained.
        model_bytes, row_seconds: That estimator's size and its prediction time per row, or 0.
        checkpoint_iteration: Set for an intermediate checkpoint of a fit that has no `size`, such
            as an epoch. It is reported, but neither scored nor built.
    """

    size: int | None
    models: Sequence[Any]
    inputs: Sequence[Any]
    seconds: float
    build: Callable[[], tuple[Any, bytes] | None]
    model_bytes: int = 0
    row_seconds: float = 0.0
    checkpoint_iteration: int | None = None
