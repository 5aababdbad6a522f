"""Sorts each column of a stack of updates: millions of columns, each as short as the cohort."""

import functools
from collections.abc import Iterator

import numpy as np

_CHUNK = 1 << 17  # Values sorted at a time, which keeps the copy small and in cache.
_MAX_NETWORK_ROWS = 24  # Above this, one sort for each column is the faster.


def sorted_columns(rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Each slice of the columns, with a copy in which each column ascends. NaN comes last."""
    count, size = rows.shape
    step = max(16, _CHUNK // count)
    for start in range(0, size, step):
        part = slice(start, start + step)
        if count > _MAX_NETWORK_ROWS:
            columns = rows[:, part].T.copy()
            columns.sort()
            yield part, columns.T
            continue
        lines = list(rows[:, part].copy())
        spare = np.empty_like(lines[0])
        for low, high in _sorting_network(count):
            np.fmin(lines[low], lines[high], out=spare)
            np.maximum(lines[low], lines[high], out=lines[high])
            lines[low], spare = spare, lines[low]
        yield part, np.stack(lines)


@functools.cache
def _sorting_network(count: int) -> list[tuple[int, int]]:
    """The pairs of rows that Batcher's odd-even merge sort compares, in order."""
    pairs = []
    for level in range((count - 1).bit_length()):
        merged = 2 << level
        for gap in (1 << power for power in range(level, -1, -1)):
            for first in range(gap % (merged // 2), count - gap, 2 * gap):
                lows = range(first, min(first + gap, count - gap))
                pairs += [
                    (low, low + gap) for low in lows if low // merged == (low + gap) // merged
                ]
    return pairs
