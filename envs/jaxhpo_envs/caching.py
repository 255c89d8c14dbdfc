"""Caches of values derived from a fitted model, which are not saved, pickled or copied with it."""

import weakref
from collections.abc import Callable
from typing import Any


class IdentityCache[T]:
    """Holds a value for each key object until that is freed. No value may refer to its key."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[T, weakref.ref]] = {}

    def get(self, key: Any, compute: Callable[[Any], T]) -> T:
        """Return the value of `key`, which the first call sets to `compute(key)`."""
        identity, entries = id(key), self._entries
        if (entry := entries.get(identity)) is None:
            reference = weakref.ref(key, lambda _: entries.pop(identity, None))
            entry = entries[identity] = compute(key), reference
        return entry[0]

    def discard(self, key: Any) -> None:
        self._entries.pop(id(key), None)


class TransientProperty[T]:
    """A cached property that is not in the instance's `__dict__`. `del` discards any value."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._cache = compute, IdentityCache[T]()

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return self._cache.get(instance, self._compute)

    def __delete__(self, instance: Any) -> None:
        self._cache.discard(instance)
