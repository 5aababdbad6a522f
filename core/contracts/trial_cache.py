"""Lets the trials of a sweep reuse each other's compiled programs and decoded examples."""

import collections
from collections.abc import Callable, Hashable
from typing import Any

_MOST = 8

_shelves: dict[Hashable, "TrialCache"] = {}


class TrialCache:
    """The few things that were last used. Not thread-safe: jobs are built one at a time."""

    def __init__(self) -> None:
        self._things: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._things:
            self._things[key] = make()
        self._things.move_to_end(key)
        if len(self._things) > _MOST:
            self._things.popitem(last=False)
        return self._things[key]


def cache_for(data: Hashable) -> TrialCache:
    """A process keeps one shelf, so that the examples of only one data set are in memory."""
    if data not in _shelves:
        clear()
        _shelves[data] = TrialCache()
    return _shelves[data]


def clear() -> None:
    _shelves.clear()
