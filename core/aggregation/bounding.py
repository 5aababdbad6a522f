"""Bounds what one client adds to a private group-by."""

import dataclasses
import math

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.aggregation import number_lists


@dataclasses.dataclass(frozen=True)
class Bounds:
    """Limits on the norms of one client's sums over its groups. Infinity is no limit."""

    linf: float = math.inf
    l1: float = math.inf
    l2: float = math.inf
    signed: bool = False
    """Sums are clamped to [-linf, linf], and not to [0, linf]."""

    def sensitivities(self, max_groups: int) -> tuple[float, float]:
        """How far replacing one client can move the bounded sums, in L1 and in L2."""
        spread = math.sqrt((4 if self.signed else 2) * max_groups)
        return min(2 * max_groups * self.linf, 2 * self.l1), min(spread * self.linf, 2 * self.l2)

    def apply(self, sums: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Clamps each sum, then scales each client's sums down to meet L1 and L2.

        `owners` has the client of each sum. NaN counts as 0, and infinity as the largest value that
        the bounds allow.
        """
        largest = min(self.linf, self.l1, self.l2)
        sums = np.nan_to_num(sums, posinf=largest, neginf=-largest)
        sums = np.clip(sums, -self.linf if self.signed else 0.0, self.linf)
        if min(self.l1, self.l2) == math.inf or not len(sums):
            return sums
        # Norms are taken in units of each owner's peak, so that they cannot overflow.
        peaks = np.full(owners.max() + 1, np.finfo(float).tiny)
        np.maximum.at(peaks, owners, np.abs(sums))
        units = np.ldexp(1.0, np.frexp(peaks)[1] - 1)
        scaled = sums / units[owners]
        with np.errstate(divide="ignore", over="ignore"):
            l1_scale = self.l1 / np.bincount(owners, np.abs(scaled))
            l2_scale = self.l2 / np.sqrt(np.bincount(owners, scaled * scaled))
        return scaled * np.minimum(units, np.minimum(l1_scale, l2_scale))[owners]


def sample_numbers(
    numbers: np.ndarray, lists: np.ndarray, owners: np.ndarray, bits: np.ndarray
) -> np.ndarray:
    """Returns one number of each list, chosen uniformly among those that are not NaN, or else NaN.

    `lists` has each number's list, `owners` each list's client in ascending order, and `bits` each
    client's random bits. The choice depends on no other client, nor on the order of the numbers.
    """
    valid = ~np.isnan(numbers)
    numbers, lists = numbers[valid], lists[valid]
    lengths = np.bincount(lists, minlength=len(owners))
    places = np.arange(len(owners)) - np.searchsorted(owners, owners)
    draws = randomness.mix(bits[owners] + places.astype(np.uint64))
    ranks = (draws % np.maximum(lengths, 1).astype(np.uint64)).astype(np.int64)
    rows = (np.cumsum(lengths) - lengths + ranks)[lengths > 0]
    chosen = np.full(len(owners), np.nan)
    chosen[lengths > 0] = numbers[number_lists.order(numbers, lists, len(owners))[rows]]
    return chosen


def sample_rows(owners: np.ndarray, bits: np.ndarray, limit: int) -> np.ndarray:
    """Returns a mask that keeps at most `limit` of each client's rows, chosen uniformly.

    `owners` has each row's client, in ascending order, and `bits` each client's random bits. One
    client's choice depends on no other client.
    """
    counts = np.bincount(owners, minlength=len(bits))
    contested = np.flatnonzero(counts[owners] > limit)
    contested_owners = owners[contested]
    places = contested - (np.cumsum(counts) - counts)[contested_owners]
    priority = randomness.mix(bits[contested_owners] + places.astype(np.uint64))
    # One sort of (owner, priority), which share 64 bits.
    shift = np.uint64(len(bits).bit_length())
    packed = (contested_owners.astype(np.uint64) << (np.uint64(64) - shift)) | (priority >> shift)
    kept = np.ones(len(owners), bool)
    kept[contested[np.argsort(packed, kind="stable")]] = places < limit
    return kept
