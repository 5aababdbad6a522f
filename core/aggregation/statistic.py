"""What a group-by and a quantile share: uploads as columns, and partials as Arrow tables."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from fedbeam.core.aggregation.mechanisms import Budget, Mechanism

_TABLE_OVERHEAD_ROWS = 64
_MIN_BACKLOG_ROWS = 16_384


@dataclasses.dataclass(frozen=True)
class Uploads:
    """The rows of several clients, one client after another."""

    columns: Mapping[str, pa.ChunkedArray]
    owners: np.ndarray
    """For each row, its client's position in `keys`."""
    keys: np.ndarray
    """Each client's uint64 key, which its random choices follow from."""


class Draw(NamedTuple):
    """One run of a statistic's noise."""

    rng: np.random.Generator
    factor: float = 1.0
    """Multiplies the statistic's epsilon."""


@dataclasses.dataclass(frozen=True)
class Deviation:
    """How far one private column is from the exact one. Errors are sums of magnitudes."""

    column: str
    mechanism: Mechanism
    groups: int
    groups_released: int
    magnitude: float
    bounding_error: float
    dropped_error: float
    noise_error: float
    total_error: float


@dataclasses.dataclass(frozen=True)
class ReleasedTable:
    """A statistic's answer and, if it is private, how far each column is from the exact one."""

    table: pa.Table
    deviations: Sequence[Deviation] = ()


class Statistic(Protocol):
    """The logic of a group-by or a quantile. Its data is in partials, which are Arrow tables."""

    @property
    def inputs(self) -> list[str]:
        """The names of the uploaded columns that it reads."""

    @property
    def budget(self) -> Budget | None:
        """What a release spends. None where it is not private."""

    def add(self, uploads: Uploads, seed: int) -> pa.Table:
        """The partial of some clients."""

    def compact(self, partials: Sequence[pa.Table]) -> pa.Table:
        """Merges one or more partials, in that order."""

    def exact(self, total: pa.Table) -> pa.Table:
        """The answer with no bound, no group left out and no noise."""

    def release(self, total: pa.Table, draws: Iterable[Draw]) -> Iterator[ReleasedTable]:
        """What the server gives out, once for each draw."""


def empty_partial(statistic: Statistic) -> pa.Table:
    """Returns the partial of no clients."""
    columns = dict.fromkeys(statistic.inputs, pa.chunked_array([], pa.null()))
    return statistic.add(Uploads(columns, np.zeros(0, np.int64), np.zeros(0, np.uint64)), 0)


@dataclasses.dataclass
class PartialTables:
    """Partials that wait to be merged.

    They are compacted into one only when the later ones have twice the rows of the first, so that
    merging many takes linear time. `backlog` counts those later rows.
    """

    tables: list[pa.Table]
    backlog: int = 0

    def merge(self, other: "PartialTables", statistic: Statistic) -> "PartialTables":
        """Adds `other`'s partials in place, and leaves `other` as it is."""
        self.tables += other.tables
        self.backlog += sum(table.num_rows + _TABLE_OVERHEAD_ROWS for table in other.tables)
        if self.backlog > max(2 * self.tables[0].num_rows, _MIN_BACKLOG_ROWS):
            self.tables, self.backlog = [statistic.compact(self.tables)], 0
        return self
