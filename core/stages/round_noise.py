"""Gaussian noise for each round: independent, from a tree, or buffered."""

import math
from typing import NamedTuple

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.privacy_choices import Blt
from fedbeam.core.errors import InputError

NOISE_BUFFERS = "noise_buffers"
"""The name of BLT's state. It is the server's secret, and no client downloads it."""
_CHUNK = 1 << 16  # Values drawn at a time, so that they are added while still in cache.


class TreeNode(NamedTuple):
    """A node of the aggregation tree. It covers the 2^level rounds that end with `last_round`."""

    level: int
    last_round: int


def tree_nodes(round: int) -> tuple[TreeNode, list[TreeNode]]:
    """Returns the node that a round completes, and those that it replaces in the prefix sum."""
    level = (round & -round).bit_length() - 1  # The position of the lowest set bit.
    return TreeNode(level, round), [TreeNode(lower, round - 2**lower) for lower in range(level)]


class RoundNoise:
    """One round's draws, for a unit standard deviation.

    `gaussian` noise is new in each round. `tree` noise (Kairouz et al., 2021) is such that its sum
    over rounds 1 to t is one unit draw for each set bit of t. That takes two draws a round on
    average: the node that is completed, less those that it covers, which are drawn again. Both
    follow from the seed alone, and so need no state.
    """

    def __init__(self, mechanism: str, seed: int, round: int):
        new, covered = tree_nodes(round) if mechanism == "tree" else (TreeNode(0, round), [])
        self._new = randomness.stream(seed, "noise", *new)
        self._covered = [randomness.stream(seed, "noise", *node) for node in covered]
        self.scalar = self._new.standard_normal() - sum(
            node.standard_normal() for node in self._covered
        )
        """One extra draw, which noises the count of clipped updates."""

    def add(self, values: np.ndarray, stddev: float) -> np.ndarray:
        """Returns a noised copy of a float vector. Call it once: it uses up the round's draws."""
        noised = np.empty_like(values)
        for start in range(0, len(values), _CHUNK):
            part = noised[start : start + _CHUNK]
            self._new.standard_normal(dtype=part.dtype, out=part)
            for node in self._covered:
                part -= node.standard_normal(len(part), part.dtype)
            part *= stddev
            part += values[start : start + _CHUNK]
        return noised


class BufferedNoise:
    """One round's BLT draws, for a unit standard deviation. It is used as `RoundNoise` is.

    The round's noise is a new draw, less a weighted sum of the buffers, which remember the earlier
    rounds' noise. They have a column for the count, and then one for each value.
    """

    def __init__(self, blt: Blt, seed: int, round: int, buffers: np.ndarray):
        self._noise = np.empty(buffers.shape[1], buffers.dtype)
        self.buffers = np.empty_like(buffers)
        """For the next round."""
        # Runs that differ only in their number of rounds share a seed, but not a fit. Two
        # mixtures of the same draws could be solved for those draws.
        fit = (value.hex() for value in blt.decays + blt.scales)
        draws = randomness.stream(seed, "buffered noise", round, *fit)
        decays = np.array(blt.decays, buffers.dtype)[:, None]
        for start in range(0, len(self._noise), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            part = draws.standard_normal(dtype=buffers.dtype, out=self._noise[chunk])
            for scale, buffer in zip(blt.scales, buffers[:, chunk], strict=True):
                part -= scale * buffer
            self.buffers[:, chunk] = decays * buffers[:, chunk] + part
        self.scalar = float(self._noise[0])

    def add(self, values: np.ndarray, stddev: float) -> np.ndarray:
        return values + stddev * self._noise[1:]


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
            f"above {total / 2:g}, or leave it out"
        )
    return total / math.sqrt(1 - (total / (2 * count_stddev)) ** 2)
