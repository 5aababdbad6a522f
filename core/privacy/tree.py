"""The sensitivity of tree aggregation to a client that takes part more than once.

The tree has a noised node for each aligned run of 2^h rounds that is complete. A client that is in
c of a node's rounds moves that node by at most c clip norms, so its squared sensitivity is the sum
of c^2 over the nodes (Kairouz et al., 2021, "Practical and Private (Deep) Learning without Sampling
or Shuffling", appendix D). This finds the greatest sum that the participation limits allow.
"""

import functools

import numpy as np

EXACT_UP_TO = 32
"""Participations. Beyond this the search gives way to `level_bound`."""

Patterns = np.ndarray
"""Ways to take part in a stretch of rounds, a column each. The rows are: the participations; the
latest round at which the first can come; the earliest at which one can follow the last; and the
sum of squares. Rounds count from the stretch's start."""

NEVER = 1 << 40
_ABSENT = np.array([[0], [NEVER], [0], [0]])


def level_bound(rounds: int, participations: int, separation: int) -> int:
    """An upper bound: each level is filled as if the others did not constrain it.

    A node holds only so many participations, and a sum of squares is greatest with full nodes.
    """
    total = 0
    for height in range(rounds.bit_length()):
        room = -(-(1 << height) // (separation + 1))
        full, rest = divmod(min(participations, room * (rounds >> height)), room)
        total += full * room**2 + rest**2
    return total


def _best(patterns: Patterns) -> Patterns:
    """Drops each pattern that another of as many participations equals or beats in every way."""
    count, latest, free, squares = patterns
    patterns = patterns[:, np.lexsort((-squares, free, -latest, count))]
    patterns = patterns[:, np.r_[True, np.diff(patterns[:3]).any(axis=0)]]
    kept = []
    for group in np.split(patterns, np.flatnonzero(np.diff(patterns[0])) + 1, axis=1):
        _, _, free, squares = group
        beats = (free[:, None] <= free) & (squares[:, None] >= squares)
        kept.append(group[:, ~np.triu(beats, 1).any(axis=0)])
    return np.concatenate(kept, axis=1)


def _joined(left: Patterns, right: Patterns, offset: int, most: int, stride: int) -> Patterns:
    """Every pattern of `left` followed by every one of `right`, which starts at `offset`."""
    fits = (left[2, :, None] <= right[1] + offset) & (left[0, :, None] + right[0] <= most)
    first, second = np.nonzero(fits)
    count, latest, free, squares = left[:, first]
    more, next_latest, next_free, next_squares = right[:, second]
    return np.stack(
        [
            count + more,
            np.minimum(latest, next_latest + offset - count * stride),
            np.maximum(next_free + offset, free + more * stride),
            squares + next_squares,
        ]
    )


@functools.lru_cache(maxsize=64)
def _node(size: int, most: int, stride: int) -> Patterns:
    """The patterns of one node, with all the nodes below it."""
    if size <= stride:
        return np.c_[_ABSENT, [1, size - 1, stride, size.bit_length()]]
    half = _node(size // 2, most, stride)
    patterns = _joined(half, half, size // 2, most, stride)
    # No earlier participation reaches further in than the separation, and no later one can come
    # before the node ends.
    patterns[1] = np.where(patterns[0], np.minimum(patterns[1], stride - 1), NEVER)
    patterns[2] = np.maximum(patterns[2], size)
    patterns[3] += patterns[0] ** 2
    return _best(patterns)


@functools.lru_cache(maxsize=64)
def _forest(rounds: int, most: int, stride: int) -> Patterns:
    """The patterns of the first rounds. With nothing before them, their start does not matter."""
    if not rounds:
        return _ABSENT
    last = rounds & -rounds
    before = _forest(rounds - last, most, stride)
    patterns = _joined(before, _node(last, most, stride), rounds - last, most, stride)
    patterns[2] = np.maximum(patterns[2], rounds)
    patterns = patterns[:, np.lexsort((-patterns[3], patterns[2], patterns[0]))]
    score = patterns[0] * NEVER + patterns[3]
    return patterns[:, np.diff(np.maximum.accumulate(score), prepend=-1) > 0]


def squared_sensitivity(rounds: int, participations: int, separation: int) -> int:
    """In squared clip norms. `separation` is the least number of rounds between two turns.

    Only the nodes that a participation falls in matter, so it is always put as early as those
    allow. That leaves a few patterns for each node, which are built from those of its halves.
    """
    stride = separation + 1
    possible = min(participations, -(-rounds // stride))
    if possible > EXACT_UP_TO or not separation:
        # With no separation, the first rounds fill every level at once: the bound is met.
        return level_bound(rounds, possible, separation)
    most = min(participations, EXACT_UP_TO)
    end = rounds - rounds % (1 << (stride.bit_length() - 1))
    count, _, free, squares = _forest(end, most, stride)
    best = squares.max()
    while end < rounds:  # The small nodes that are left have room for one between them.
        levels = (rounds - end).bit_length()
        end += 1 << (levels - 1)
        fits = (count < most) & (free < end)
        best = max(best, squares.max(where=fits, initial=-levels) + levels)
    return int(best)
