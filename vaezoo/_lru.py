"""The one bounded cache, which keeps surveys, plans, counts and tapes between calls."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class _Entry(Generic[Value]):
    """Hashed by identity, so that noting a use does not hash a long key a second time."""

    def __init__(self, value: Value) -> None:
        self.value = value


class LRU(Generic[Value]):
    """Holds at most `capacity` values, and drops the one that was used longest ago. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, _Entry[Value]] = {}
        self._keys_by_age: OrderedDict[_Entry[Value], Hashable] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._keys_by_age.move_to_end(entry)
            return entry.value

    def put(self, key: Hashable, value: Value) -> None:
        with self._lock:
            entry = self._entries.setdefault(key, _Entry(value))
            entry.value = value
            self._keys_by_age[entry] = key
            self._keys_by_age.move_to_end(entry)
            if len(self._entries) > self._capacity:
                _, oldest_key = self._keys_by_age.popitem(last=False)
                del self._entries[oldest_key]

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """`compute()`, or what it gave for `key` before. `compute` may use this cache too."""
        value = self.get(key)
        if value is None:
            value = compute()
            self.put(key, value)
        return value
