"""Decoded examples, kept within a memory budget."""

import collections
import dataclasses
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fedbeam.core.contracts.arrays import cut, ranges
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.contracts.population import RECORD, Population
from fedbeam.core.stores.examples import Examples, ReadFailure, aligned_empty
from fedbeam.core.stores.schemas import find_column
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult

Decode = Callable[[pa.Table], tuple[Tensors, dict[int, str]]]
"""Decodes a table. Returns arrays with one row for each of its rows, whose other dimensions and
dtypes never vary, and the cause of each row that could not be decoded, by its position."""

READ_BYTES = 16 << 20
# A population that fits the budget is loaded whole if it is stored in less than PRELOAD_BYTES,
# once the share PRELOAD_AFTER of its clients has been asked for.
PRELOAD_BYTES = 1 << 30
PRELOAD_AFTER = 1 / 32


def _empty_like(arrays: Tensors, rows: int) -> Tensors:
    return {name: aligned_empty((rows, *a.shape[1:]), a.dtype) for name, a in arrays.items()}


@dataclasses.dataclass(frozen=True)
class _DecodedClients:
    clients: np.ndarray
    examples: Examples


class ExampleCache:
    """Keeps clients in the order that they are first asked for, until the budget is full.

    Nothing is evicted: under uniform sampling no policy hits more often, and since rows are never
    rewritten, any thread may use the arrays for as long as it likes. Clients that do not fit are
    decoded each time.
    """

    def __init__(
        self,
        population: Population,
        columns: Sequence[str],
        decode: Decode,
        budget_bytes: int,
        expected: float = 0,
    ) -> None:
        """`expected` is how many clients will be asked for in all, where that is known."""
        self._expected = expected
        self._population, self._names, self._decode = population, list(columns), decode
        # A test set may spell its columns in another case than the training data.
        self._columns = [
            name if name == RECORD else find_column(population.schema, name, "model")
            for name in columns
        ]
        self._free_bytes = budget_bytes
        self._lock = threading.Lock()
        size = 1 if population.copied else len(population.counts)
        self._arrays: Tensors = {}
        self._row_bytes = self._capacity_rows = self._used_rows = self._cached_clients = 0
        self._cached = np.zeros(size, bool)
        self._starts = np.zeros(size, np.int64)
        self._counts = np.zeros(size, np.int64)
        self._failed = np.zeros(size, bool)
        self._failures: dict[int, ReadFailure] = {}
        self._may_preload = False
        self._to_preload: collections.deque[np.ndarray] = collections.deque()

    def get(self, clients: np.ndarray) -> Examples:
        """Returns the clients' examples, in the order asked for.

        The arrays are the cache's own if it holds all the clients and no strings, and else a copy.
        """
        clients = np.asarray(clients, np.int64)
        if self._population.copied:  # Every client has the first client's rows.
            clients = np.zeros_like(clients)
        all_cached = bool(self._arrays) and self._cached[clients].all()
        uncached = [] if all_cached else self._load_missing(clients)
        failures = {
            i: self._failures[clients[i]] for i in np.flatnonzero(self._failed[clients]).tolist()
        }
        cached = Examples(self._arrays, self._starts[clients], self._counts[clients], failures)
        # TensorFlow converts every string in an array, so it is given only those that it needs.
        if uncached or any(array.dtype.hasobject for array in self._arrays.values()):
            return _assemble(clients, cached, uncached)
        return cached

    def _missing(self, clients: np.ndarray) -> np.ndarray:
        return np.unique(clients[~self._cached[clients]])

    def _batches(self, clients: np.ndarray) -> list[np.ndarray]:
        """Splits clients into batches of about READ_BYTES, stored or decoded."""
        decoded = self._population.counts[clients] * self._row_bytes
        sizes = np.maximum(self._population.sizes[clients], decoded)
        return np.split(clients, cut(sizes, READ_BYTES)[1:-1])

    def _load_missing(self, clients: np.ndarray) -> list[_DecodedClients]:
        """Reads the clients that are not cached. Returns the batches that did not wholly fit."""
        with self._lock:
            if not self._arrays:
                self._allocate()
            asked = max(self._cached_clients + len(self._missing(clients)), self._expected)
            if self._may_preload and asked >= PRELOAD_AFTER * len(self._cached):
                self._may_preload = False
                self._to_preload.extend(self._batches(np.flatnonzero(~self._cached)))
        for batch in _drain(self._to_preload):
            self._keep(self._read(batch))
        missing = self._missing(clients)
        if not len(missing):
            return []
        batches = map(self._read, self._batches(missing))
        return [batch for batch in batches if not self._keep(batch)]

    def _allocate(self) -> None:
        """Allocates arrays for as many rows as the budget allows, or for all the population's."""
        population = self._population
        arrays = self._read(np.zeros(0, np.int64)).examples.arrays
        self._row_bytes = sum(a.itemsize * math.prod(a.shape[1:]) for a in arrays.values())
        size = len(self._cached)
        rows, stored = int(population.counts[:size].sum()), int(population.sizes[:size].sum())
        strings = sum(math.prod(a.shape[1:]) for a in arrays.values() if a.dtype.hasobject)
        string_bytes = strings * sys.getsizeof(b"") + (stored // max(rows, 1) if strings else 0)
        self._capacity_rows = min(rows, self._free_bytes // max(self._row_bytes + string_bytes, 1))
        self._free_bytes -= self._capacity_rows * self._row_bytes
        self._may_preload = self._capacity_rows == rows and stored < PRELOAD_BYTES
        self._arrays = _empty_like(arrays, self._capacity_rows)

    def _read(self, clients: np.ndarray) -> _DecodedClients:
        """Reads and decodes clients. One bad example fails its client."""
        rows = self._population.read(clients, self._columns)
        arrays, causes = self._decode(rows.table.rename_columns(self._names))
        bad = np.array(sorted(causes), np.int64)
        owners, first = np.unique(
            np.searchsorted(rows.offsets, bad, "right") - 1, return_index=True
        )
        errors = {
            int(owner): f"example {row - rows.offsets[owner] + 1}: {causes[row]}"
            for owner, row in zip(owners, bad[first].tolist(), strict=True)
        } | rows.unparsable
        failures = {
            i: ReadFailure(FLRunnerResult.TENSORFLOW_ERROR, why) for i, why in errors.items()
        }
        for i, why in rows.unreadable.items():
            failures[i] = ReadFailure(FLRunnerResult.EXAMPLE_ITERATOR_ERROR, why)
        counts = np.diff(rows.offsets)
        counts[list(failures)] = 0
        return _DecodedClients(clients, Examples(arrays, rows.offsets[:-1], counts, failures))

    def _keep(self, batch: _DecodedClients) -> bool:
        """Adds as many of the clients as fit. Says whether the cache now holds them all."""
        clients, examples = batch.clients, batch.examples
        strings = [array for array in examples.arrays.values() if array.dtype.hasobject]
        string_bytes = sum(sum(map(sys.getsizeof, array.flat)) for array in strings)
        with self._lock:
            if strings and string_bytes > self._free_bytes:
                return False
            added = ~self._cached[clients] & (
                examples.counts <= self._capacity_rows - self._used_rows
            )
            for i, failure in examples.failures.items():
                if failure.status == FLRunnerResult.EXAMPLE_ITERATOR_ERROR:
                    added[i] = False  # The next read may succeed.
            added &= (
                np.cumsum(np.where(added, examples.counts, 0))
                <= self._capacity_rows - self._used_rows
            )
            counts = examples.counts[added]
            _copy_rows(examples, added, self._arrays, self._used_rows)
            self._starts[clients[added]] = _starts(counts, self._used_rows)
            self._counts[clients[added]] = counts
            for i, failure in examples.failures.items():
                if added[i]:
                    self._failures[clients[i]] = failure
                    self._failed[clients[i]] = True
            self._cached[clients[added]] = True  # Last, since `get` reads without the lock.
            self._used_rows += int(counts.sum())
            self._cached_clients += len(counts)
            if len(counts):
                self._free_bytes -= string_bytes
            return bool(self._cached[clients].all())


def _starts(counts: np.ndarray, first_row: int) -> np.ndarray:
    """Returns each client's first row, counting on from `first_row`; 0 if it has no rows."""
    return np.where(counts > 0, first_row + np.cumsum(counts) - counts, 0)


def _drain(queue: collections.deque[np.ndarray]) -> Iterator[np.ndarray]:
    """Takes from a queue that other threads take from too."""
    while True:
        try:
            yield queue.popleft()
        except IndexError:
            return


def _copy_rows(source: Examples, chosen: np.ndarray, target: Tensors, start: int) -> None:
    """Writes the rows of the chosen clients, one after another, from row `start` on."""
    rows = ranges(source.starts[chosen], source.counts[chosen])
    in_order = (np.diff(rows) == 1).all()
    for name, array in source.arrays.items():
        place = target[name][start : start + len(rows)]
        if len(rows) == len(array) and in_order:
            place[...] = array
        elif len(rows):
            np.take(array, rows, axis=0, out=place, mode="clip")


def _assemble(clients: np.ndarray, cached: Examples, uncached: list[_DecodedClients]) -> Examples:
    """Copies the clients' rows out of the cache and out of the batches that it had no room for."""
    starts, counts, failures = (
        np.zeros_like(cached.starts),
        cached.counts.copy(),
        dict(cached.failures),
    )
    sources, in_cache = [], np.ones(len(clients), bool)
    for batch in uncached:
        positions = np.flatnonzero(np.isin(clients, batch.clients))
        in_source = np.searchsorted(batch.clients, clients[positions])
        in_cache[positions] = False
        counts[positions] = batch.examples.counts[in_source]
        for i in np.flatnonzero(np.isin(in_source, list(batch.examples.failures))):
            failures[int(positions[i])] = batch.examples.failures[in_source[i]]
        sources.append((batch.examples, in_source, positions))
    sources.append((cached, np.flatnonzero(in_cache), np.flatnonzero(in_cache)))
    rows = int(counts.sum())
    if not any(array.dtype.hasobject for array in cached.arrays.values()):
        # XLA compiles once for each size, so sizes are rounded up to a power of 4.
        rows = 4 ** math.ceil(max(rows, 255).bit_length() / 2)
    arrays, end = _empty_like(cached.arrays, rows), 0
    for source, in_source, positions in sources:
        _copy_rows(source, in_source, arrays, end)
        starts[positions] = _starts(counts[positions], end)
        end += int(counts[positions].sum())
    return Examples(arrays, starts, counts, failures)
