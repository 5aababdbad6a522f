"""A private quantile for each group, of numbers of any sign and size.

Numbers are rounded to a fixed grid. The answer is the first point of the grid whose noisy running
count passes the noisy target rank (AboveThreshold; Dwork and Roth, 2014, section 3.6). The scan
starts at the end that is further from the quantile, so that it seldom stops before the data, and
stops soon after it at the worst.
"""

import functools
import math

import numpy as np
import pyarrow as pa

from fedbeam.core.aggregation import number_lists
from fedbeam.core.aggregation.group_by import QuantileColumn
from fedbeam.core.aggregation.mechanisms import NO_NOISE, Mechanism

_STEPS_IN_RANGE = 1000
_STRAY_CHANCE = 1e-3
"""The most often that a scan stops before it has reached any of a group's numbers."""


@functools.cache
def grid(low: float, high: float) -> np.ndarray:
    """0 and the numbers of three significant digits from 1e-20 to 1e20, of both signs.

    A range cuts the grid, and adds its own ends and, if it has both, even steps between them.
    """
    digits = np.arange(100, 1000)
    # Powers of ten are exact up to 1e22 and their inverses are not, hence the division.
    decades = [digits / 10.0**-e if e < 0 else digits * 10.0**e for e in range(-22, 18)]
    positive = np.concatenate(decades)
    ends = [end for end in (low, high) if math.isfinite(end)]
    steps = np.linspace(low, high, _STEPS_IN_RANGE + 1) if len(ends) == 2 else ends
    points = np.unique(np.concatenate([-positive, [0.0], positive, steps]))
    return points[(low <= points) & (points <= high)]


def scan_noise(quantile: float, epsilon: float, max_groups: int | None) -> Mechanism:
    """The noise on the target rank and on each count. `max_groups` is None with no keys.

    With q the larger of quantile and 1 - quantile, and Laplace noise of scale 1, a number that
    joins a group costs q, one that leaves costs q + 1, and one that changes costs 2. Replacing a
    client is at worst `max_groups` of each of the first two.
    """
    if epsilon >= NO_NOISE:
        return Mechanism("none", 0.0)
    cost = 2 if max_groups is None else (2 * max(quantile, 1 - quantile) + 1) * max_groups
    return Mechanism("laplace", math.sqrt(2) * cost / epsilon)


class QuantileScan:
    """The scans of several groups, from lists that hold one number of each client.

    Between two of a group's numbers the running count stands still. Each such stretch is passed in
    one draw, of how long the scan would wait in it, so the work does not grow with the grid.
    """

    def __init__(self, column: QuantileColumn, lists: pa.ChunkedArray) -> None:
        self.noiseless = np.clip(number_lists.at_rank(lists, column.quantile), *column.range)
        """Each group's quantile within the range; NaN where it has no number."""
        points = grid(*column.range)
        numbers, lengths = number_lists.flatten(lists)
        places = np.searchsorted(points[:-1] / 2 + points[1:] / 2, numbers)
        if column.quantile < 0.5:
            points, places = points[::-1], len(points) - 1 - places
        self._points, size = points, len(points)
        self._targets = max(column.quantile, 1 - column.quantile) * lengths
        # A stretch begins at the grid's first point, and at each point that has a number.
        origins = np.arange(len(lengths)) * size
        filled = np.sort(np.repeat(origins, lengths) + places)
        begins = np.sort(np.concatenate([origins, filled]))
        begins = begins[np.diff(begins, prepend=-1) > 0]  # Far faster here than np.unique.
        self._groups, self._starts = np.divmod(begins, size)
        self._lengths = np.diff(begins, append=len(lengths) * size)
        self._firsts = np.flatnonzero(self._starts == 0)
        before = (np.cumsum(lengths) - lengths)[self._groups]
        self._counts = np.searchsorted(filled, begins, side="right") - before

    def draw(self, noise: Mechanism, rng: np.random.Generator) -> np.ndarray:
        """Returns each group's quantile, or NaN where it has too few numbers for this noise."""
        if noise.name == "none":
            return self.noiseless
        scale, size = noise.stddev / math.sqrt(2), len(self._points)
        targets = self._targets + noise.draw(rng, len(self._targets))
        # The scan's first count is a constant, so it is free. A target below it is so low that
        # the noise on one of the many empty points might pass it.
        least = scale * math.log(size / (4 * _STRAY_CHANCE))
        too_few = least + noise.draw(rng, len(targets)) > targets
        shortfall = (targets[self._groups] - self._counts) / scale
        # The chance that one point of a stretch does not pass is exp(-hazard).
        tail = np.exp(-np.abs(shortfall)) / 2
        hazard = np.where(shortfall > 0, -np.log1p(-tail), math.log(2) - shortfall)
        with np.errstate(divide="ignore", over="ignore"):
            waits = np.floor(rng.standard_exponential(len(hazard)) / hazard)
        stops = np.where(waits < self._lengths, self._starts + waits, size - 1).astype(np.int64)
        return np.where(too_few, np.nan, self._points[np.minimum.reduceat(stops, self._firsts)])
