"""A query's uploads for a block of clients: all at once where it is simple, or else by SQLite."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedbeam.core.aggregation.statistic import Uploads
from fedbeam.core.analytics import simple, spare_cores, sqlite_values, statements
from fedbeam.core.analytics.query import Query
from fedbeam.core.contracts import arrays
from fedbeam.core.contracts.population import Population

_BLOCK_ROWS = 1 << 18


class BlockQuery:
    """One query over some clients. `failures` has the cause for each position that has failed."""

    def __init__(self, query: Query, population: Population, clients: np.ndarray, seed: int):
        rows = population.read(clients, query.reads.names)
        columns = {
            name: sqlite_values.to_sqlite(rows.table[name], name) for name in query.reads.names
        }
        self.failures = {**rows.unparsable, **rows.unreadable}
        keys, sizes = population.keys[clients], population.sizes[clients]
        self._work = statements.QueryInputs(
            query, seed, columns, rows.offsets, keys, sizes, set(self.failures)
        )

    def uploads(self, outputs: Mapping[str, int], ordered: bool = False) -> Iterator[Uploads]:
        """The outputs at those positions, by name, for the clients that succeed, in pieces.

        Only with `ordered` are each client's rows sure to be in SQLite's order.
        """
        work = self._work
        if not work.skipped and (
            quick := simple.run(work.query, work.columns, work.offsets, ordered)
        ):
            results, owners = quick
            yield Uploads({name: results[at] for name, at in outputs.items()}, owners, work.keys)
            return
        start = 0
        while start < len(work.keys):
            columns, counts, failures = spare_cores.call(statements.run, work, start, outputs)
            self.failures |= failures
            owners = np.repeat(np.arange(start, start + len(counts)), counts)
            yield Uploads(columns, owners, work.keys)
            start += len(counts)


def cut(population_rows: np.ndarray, sizes: np.ndarray, clients: np.ndarray) -> list[np.ndarray]:
    """Blocks of about 250,000 rows or 64 MB, from every client's rows and bytes."""
    weights = 1 + population_rows[clients] + sizes[clients] // 256
    return np.split(clients, arrays.cut(weights, _BLOCK_ROWS)[1:-1])
