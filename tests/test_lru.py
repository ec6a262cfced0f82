from vaezoo._lru import LRU


def test_the_value_that_was_used_longest_ago_is_dropped():
    cache = LRU(3)
    for key in "abc":
        cache.put(key, key.upper())
    assert cache.get("a") == "A"
    cache.put("b", "second B")
    assert cache.cached("d", lambda: "D") == cache.cached("d", lambda: "other") == "D"
    assert [cache.get(key) for key in "abcd"] == ["A", "second B", None, "D"]
    assert len(cache) == 3
