"""Gaussian noise for each round. It follows from the seed alone, so it needs no state."""

import math

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.errors import InputError

_CHUNK = 1 << 16  # Values drawn at a time, so that they are added while still in cache.


def tree_nodes(round: int) -> tuple[tuple[int, int], list[tuple[int, int]]]:
    """The node that a round completes, and those that it takes the place of in the prefix sum.

    A node is (level, last round), and covers 2^level rounds.
    """
    level = (round & -round).bit_length() - 1
    return (level, round), [(lower, round - (1 << lower)) for lower in range(level)]


class RoundNoise:
    """One round's draws, for a unit standard deviation.

    `gaussian` noise is new in each round. `tree` noise (Kairouz et al., 2021) is such that its sum
    over rounds 1 to t is one unit draw for each set bit of t. That takes two draws a round on
    average: the node that is completed, less those that it covers, which are drawn again.
    """

    def __init__(self, mechanism: str, seed: int, round: int):
        new, covered = tree_nodes(round) if mechanism == "tree" else ((0, round), [])
        self._new = randomness.stream(seed, "noise", *new)
        self._covered = [randomness.stream(seed, "noise", *node) for node in covered]
        self.scalar = self._new.standard_normal() - sum(n.standard_normal() for n in self._covered)
        """One more coordinate, for a count."""

    def add(self, values: np.ndarray, stddev: float) -> np.ndarray:
        """A noised copy of a float vector. Call it once."""
        noised = np.empty_like(values)
        for start in range(0, len(values), _CHUNK):
            part = noised[start : start + _CHUNK]
            self._new.standard_normal(dtype=part.dtype, out=part)
            for node in self._covered:
                part -= node.standard_normal(len(part), part.dtype)
            part *= stddev
            part += values[start : start + _CHUNK]
        return noised


def split_noise(total: float, count_stddev: float) -> float:
    """The multiplier for the updates, such that with the noised count they cost what `total` does.

    A client moves the centred count by a half (Andrew et al., 2021, theorem 1).
    """
    if not total:
        return 0.0
    if 2 * count_stddev <= total:
        raise InputError(
            f"privacy.adaptive_clip: a count noise of {count_stddev:g} alone spends all that a "
            f"noise multiplier of {total:g} allows. Set privacy.adaptive_clip.count_stddev well "
            f"above {total / 2:g}, or use a larger cohort: the default is a twentieth of it"
        )
    return total / math.sqrt(1 - (total / (2 * count_stddev)) ** 2)
