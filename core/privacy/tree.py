"""The sensitivity of tree aggregation to a client that takes part more than once.

The tree has a noised node for each aligned run of 2^h rounds that is complete. A client that is in
c of a node's rounds moves that node by at most c clip norms, so its squared sensitivity is the sum
of c^2 over the nodes (Kairouz et al., 2021, "Practical and Private (Deep) Learning without Sampling
or Shuffling", appendix D). This finds the greatest sum that the participation limits allow.
"""

import functools

import numpy as np

EXACT_UP_TO = 32
"""Participations. Beyond this the search gives way to a bound that is a few percent above it."""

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


class TreeSensitivity:
    """For at most `participations`, with at least `separation` rounds between any two.

    Only the nodes that a participation falls in matter, so it is always put as early as those
    allow. That leaves a few patterns for each node, which are built from those of its halves.
    """

    def __init__(self, participations: int, separation: int):
        self._most = participations
        self._stride = separation + 1
        self._unit = 1 << (self._stride.bit_length() - 1)  # The largest node that holds only one.
        self._node = functools.cache(self._node_patterns)
        self._forest = functools.lru_cache(maxsize=64)(self._forest_patterns)

    def squared(self, rounds: int) -> int:
        """In squared clip norms, after that many rounds. It never falls as they grow."""
        participations = min(self._most, -(-rounds // self._stride))
        if participations > EXACT_UP_TO or self._stride == 1:
            # With no separation, the first rounds fill every level at once: the bound is met.
            return level_bound(rounds, participations, self._stride - 1)
        end = rounds - rounds % self._unit
        count, _, free, squares = self._forest(end)
        best = squares.max()
        while end < rounds:  # The small nodes that are left have room for one between them.
            levels = (rounds - end).bit_length()
            end += 1 << (levels - 1)
            fits = (count < self._most) & (free < end)
            best = max(best, squares.max(where=fits, initial=-levels) + levels)
        return int(best)

    def _joined(self, left: Patterns, right: Patterns, offset: int) -> Patterns:
        """Every pattern of `left` followed by every one of `right`, which starts at `offset`."""
        fits = (left[2, :, None] <= right[1] + offset) & (left[0, :, None] + right[0] <= self._most)
        first, second = np.nonzero(fits)
        count, latest, free, squares = left[:, first]
        more, next_latest, next_free, next_squares = right[:, second]
        return np.stack(
            [
                count + more,
                np.minimum(latest, next_latest + offset - count * self._stride),
                np.maximum(next_free + offset, free + more * self._stride),
                squares + next_squares,
            ]
        )

    def _node_patterns(self, size: int) -> Patterns:
        if size == self._unit:
            return np.c_[_ABSENT, [1, size - 1, self._stride, size.bit_length()]]
        half = self._node(size // 2)
        patterns = self._joined(half, half, size // 2)
        # No earlier participation reaches further in than the separation, and no later one
        # can come before the node ends.
        patterns[1] = np.where(patterns[0], np.minimum(patterns[1], self._stride - 1), NEVER)
        patterns[2] = np.maximum(patterns[2], size)
        patterns[3] += patterns[0] ** 2
        return _best(patterns)

    def _forest_patterns(self, rounds: int) -> Patterns:
        """The patterns of the first rounds, which are a whole number of units."""
        if not rounds:
            return _ABSENT
        last = rounds & -rounds
        patterns = self._joined(self._forest(rounds - last), self._node(last), rounds - last)
        patterns[1] = 0
        patterns[2] = np.maximum(patterns[2], rounds)
        return _best(patterns)
