"""A quantile of clients' numbers: GoogleSQL:$differential_privacy_percentile_cont.

The private answer is the top of the first bucket whose noisy running count passes the noisy
target rank (AboveThreshold; Dwork and Roth, 2014, section 3.6). The buckets are a real server's,
which suit neither negative nor small numbers: a task's quantiles are in `quantile_scan`.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fedbeam.core import randomness
from fedbeam.core.aggregation.bounding import sample_rows
from fedbeam.core.aggregation.mechanisms import NO_NOISE, Budget, Mechanism
from fedbeam.core.aggregation.statistic import Deviation, Draw, ReleasedTable, Uploads

RESERVOIR = 50_000
"""A real server looks at a random sample of this many numbers."""

_LARGEST = 1e20
_GROWING = 100 * 1.01 ** np.arange(1, math.ceil(math.log(_LARGEST / 100, 1.01)))
BUCKET_TOPS = np.concatenate([np.arange(1, 1001) / 10, _GROWING, [_LARGEST]])
"""Buckets are 0.1 wide up to 100, then grow by 1%. The first also holds all below 0."""


@dataclasses.dataclass(frozen=True)
class Quantile:
    """A quantile of one column. Nulls and NaN are left out.

    The private answer uses one number from each client. A partial has a row for each number, which
    says whether it is its client's `chosen` one.
    """

    input: str
    output: str
    quantile: float
    budget: Budget | None = None

    @property
    def inputs(self) -> list[str]:
        return [self.input]

    def add(self, uploads: Uploads, seed: int) -> pa.Table:
        values = uploads.columns[self.input].cast(pa.float64(), safe=False).to_numpy()
        order = np.lexsort((values, uploads.owners))
        order = order[~np.isnan(values[order])]
        bits = randomness.client_bits(uploads.keys, seed, "quantile", self.input)
        return pa.table(
            {"value": values[order], "chosen": sample_rows(uploads.owners[order], bits, 1)}
        )

    def compact(self, partials: Sequence[pa.Table]) -> pa.Table:
        return pa.concat_tables(partials).combine_chunks()

    def exact(self, total: pa.Table) -> pa.Table:
        return self._table(self._at_rank(total["value"].to_numpy()))

    def release(self, total: pa.Table, draws: Iterable[Draw]) -> Iterator[ReleasedTable]:
        exact = self._at_rank(total["value"].to_numpy())
        chosen = total["value"].filter(total["chosen"]).to_numpy()
        counts = np.bincount(_bucket(chosen), minlength=len(BUCKET_TOPS))
        for draw in draws:
            if self.budget is None:
                yield ReleasedTable(self._table(exact))
                continue
            epsilon = self.budget.scaled(draw.factor).epsilon
            bounded = private = self._at_rank(chosen)
            mechanism = Mechanism("none", 0.0)
            if epsilon < NO_NOISE:
                mechanism = Mechanism("laplace", math.sqrt(2) * 2 / epsilon)
                bounded = float(BUCKET_TOPS[_bucket(bounded)]) if len(chosen) else math.nan
                private = self._above_threshold(counts, mechanism, draw.rng)
            errors = abs(bounded - exact), 0.0, abs(private - bounded), abs(private - exact)
            deviation = Deviation(self.output, mechanism, 1, 1, abs(exact), *errors)
            yield ReleasedTable(self._table(private), [deviation])

    def _above_threshold(
        self, counts: np.ndarray, noise: Mechanism, rng: np.random.Generator
    ) -> float:
        if counts.sum() > RESERVOIR:
            counts = rng.multivariate_hypergeometric(counts, RESERVOIR)
        target = self.quantile * counts.sum() + noise.draw(rng, 1)
        passes = np.cumsum(counts) + noise.draw(rng, len(counts)) > target
        return float(BUCKET_TOPS[np.argmax(passes) if passes.any() else -1])

    def _at_rank(self, values: np.ndarray) -> float:
        """The number that has floor(quantile * n) before it; NaN if there are none."""
        if not len(values):
            return math.nan
        rank = min(int(round(self.quantile * len(values), 6)), len(values) - 1)
        return float(np.partition(values, rank)[rank])

    def _table(self, value: float) -> pa.Table:
        return pa.table({self.output: pa.array([value], pa.float64(), from_pandas=True)})


def _bucket(values: np.ndarray | float) -> np.ndarray:
    return np.searchsorted(BUCKET_TOPS[:-1], values, side="right")
