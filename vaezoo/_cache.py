"""The temporal cache: a flat dict of tensors keyed by module path, which no call ever changes."""

from typing import Any, TypeAlias

Cache: TypeAlias = dict[str, Any]
"""`None` in its place keeps nothing, and `{}` starts a stream. What the caller holds has only tensors as values."""


def strip_prefix(cache: Cache | None, name: str) -> Cache | None:
    """The entries of the submodule `name`, keyed as it sees them."""
    if cache is None:
        return None
    prefix = name + "."
    return {key[len(prefix) :]: value for key, value in cache.items() if key.startswith(prefix)}


def add_prefix(cache: Cache | None, name: str) -> Cache:
    """A submodule's entries, keyed as its parent sees them."""
    return {f"{name}.{key}": value for key, value in (cache or {}).items()}
