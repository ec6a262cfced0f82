"""The caches that a sweep keeps, and how it rebuilds any other chunk's cache from them."""

from collections.abc import Callable

from .._cache import Cache
from .request import Request
from .schedule import borders_to_keep

Advance = Callable[[int, Cache, bool], Cache]
"""Takes a chunk's number, the cache before it, and whether it may write over that. It gives the cache after it."""


class CacheSnapshots:
    """By a chunk's number, the cache before it. That of the first chunk is the caller's, and is always at hand."""

    def __init__(self, request: Request, first_cache: Cache | None) -> None:
        self.first_cache = first_cache
        self._device = request.device
        self._is_offloaded = request.offload and request.device.type != "meta"
        self._kept: dict[int, Cache] = {}

    def keep(self, number: int, cache: Cache) -> None:
        self._kept[number] = {key: entry.cpu() if self._is_offloaded else entry for key, entry in cache.items()}

    def clear(self) -> None:
        self._kept = {}

    def cache_before(self, number: int, most_snapshots: int, advance: Advance) -> Cache:
        """Runs forward from the nearest snapshot, and takes new ones on the way. Ask for later chunks first."""
        start, cache = self._nearest(number)
        free_snapshots = most_snapshots - len(self._kept)
        new_borders = {start + distance for distance in borders_to_keep(number - start + 1, free_snapshots)}
        for position in range(start, number):
            if position in new_borders:
                self.keep(position, cache)
            owns_cache = position != start and position not in new_borders
            cache = advance(position, cache, owns_cache)
        return cache

    def _nearest(self, number: int) -> tuple[int, Cache]:
        """The last snapshot up to chunk `number`, on the device. It uses up that chunk's own and later ones."""
        self._kept = {border: cache for border, cache in self._kept.items() if border <= number}
        start = max(self._kept, default=0)
        snapshot = self._kept.get(start) or self.first_cache or {}
        if start == number:
            self._kept.pop(start, None)
        return start, {key: entry.to(self._device) for key, entry in snapshot.items()}
