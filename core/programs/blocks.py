"""Cuts a cohort into blocks, by a rule that knows nothing of the machine."""

import numpy as np

SMALLEST_SECONDS = 0.002
"""A call and a merge cost a good part of this, so a smaller block is not worth having."""

USUAL_OVER_SMALLEST = 32
"""Work is halved until blocks are this many times the smallest, to leave some for every core."""

MOST_BYTES = 128 << 20


def cut(seconds: np.ndarray, sizes: np.ndarray, overhead: float = 0.0) -> list[np.ndarray]:
    """Positions of the clients of each block. Blocks have about equal work, and none is empty.

    `seconds` is a rough estimate of each client's work, and `sizes` the bytes that it holds
    while its block runs (decoded examples, and its row). `overhead` is what one more block
    costs, in seconds: that of zeroing and merging a total. The longest clients come
    first, so that short ones fill the end of the round.
    """
    if not len(seconds):
        return []
    work, smallest = float(seconds.sum()), max(SMALLEST_SECONDS, 4 * overhead)
    count = 2 if work >= 2 * smallest else 1
    while count < len(seconds) and work / count > USUAL_OVER_SMALLEST * smallest:
        count *= 2
    order = np.argsort(-seconds, kind="stable")
    by_work = (np.cumsum(seconds[order]) - seconds[order] / 2) * count // max(work, 1e-12)
    by_size = np.cumsum(sizes[order]) // MOST_BYTES
    return np.split(order, np.flatnonzero(np.diff(by_work + by_size)) + 1)
