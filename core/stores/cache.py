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
from fedbeam.core.contracts.population import RECORD, Population
from fedbeam.core.stores.examples import Examples, aligned_empty
from fedbeam.core.stores.schemas import find_column
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult

Arrays = dict[str, np.ndarray]
Decode = Callable[[pa.Table], tuple[Arrays, dict[int, str]]]
"""Gives arrays with a row for each row, always of one shape and dtype, and each bad row's cause."""

READ_BYTES = 16 << 20
# A population that fits is loaded whole if it is this small, and a 32nd of it is asked for.
PRELOAD_BYTES = 1 << 30
PRELOAD_AFTER = 1 / 32


def _like(arrays: Arrays, rows: int) -> Arrays:
    return {name: aligned_empty((rows, *a.shape[1:]), a.dtype) for name, a in arrays.items()}


@dataclasses.dataclass(frozen=True)
class _Loaded:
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
        self._arrays: Arrays = {}
        self._row_bytes = self._capacity = self._used = self._kept = 0
        self._held = np.zeros(size, bool)
        self._starts = np.zeros(size, np.int64)
        self._counts = np.zeros(size, np.int64)
        self._failed = np.zeros(size, bool)
        self._failures: dict[int, tuple[int, str]] = {}
        self._may_preload = False
        self._to_preload: collections.deque[np.ndarray] = collections.deque()

    def get(self, clients: np.ndarray) -> Examples:
        """The cache's own arrays if it holds all the clients and no strings; else a copy."""
        clients = np.asarray(clients, np.int64)
        if self._population.copied:  # The first stands for all.
            clients = np.zeros_like(clients)
        unkept = [] if self._arrays and self._held[clients].all() else self._load_missing(clients)
        failures = {
            i: self._failures[clients[i]] for i in np.flatnonzero(self._failed[clients]).tolist()
        }
        held = Examples(self._arrays, self._starts[clients], self._counts[clients], failures)
        # TensorFlow converts every string in an array, so it is given only those that it needs.
        if unkept or any(array.dtype.hasobject for array in self._arrays.values()):
            return _assemble(clients, held, unkept)
        return held

    def _missing(self, clients: np.ndarray) -> np.ndarray:
        return np.unique(clients[~self._held[clients]])

    def _pieces(self, clients: np.ndarray) -> list[np.ndarray]:
        decoded = self._population.counts[clients] * self._row_bytes
        sizes = np.maximum(self._population.sizes[clients], decoded)
        return np.split(clients, cut(sizes, READ_BYTES)[1:-1])

    def _load_missing(self, clients: np.ndarray) -> list[_Loaded]:
        """Reads whoever is missing, and returns the pieces that could not be kept whole."""
        with self._lock:
            if not self._arrays:
                self._allocate()
            asked = max(self._kept + len(self._missing(clients)), self._expected)
            if self._may_preload and asked >= PRELOAD_AFTER * len(self._held):
                self._may_preload = False
                self._to_preload.extend(self._pieces(np.flatnonzero(~self._held)))
        for piece in _drain(self._to_preload):
            self._keep(self._read(piece))
        if not len(missing := self._missing(clients)):
            return []
        pieces = map(self._read, self._pieces(missing))
        return [piece for piece in pieces if not self._keep(piece)]

    def _allocate(self) -> None:
        population = self._population
        arrays = self._read(np.zeros(0, np.int64)).examples.arrays
        self._row_bytes = sum(a.itemsize * math.prod(a.shape[1:]) for a in arrays.values())
        size = len(self._held)
        rows, stored = int(population.counts[:size].sum()), int(population.sizes[:size].sum())
        strings = sum(math.prod(a.shape[1:]) for a in arrays.values() if a.dtype.hasobject)
        string_bytes = strings * sys.getsizeof(b"") + (stored // max(rows, 1) if strings else 0)
        self._capacity = min(rows, self._free_bytes // max(self._row_bytes + string_bytes, 1))
        self._free_bytes -= self._capacity * self._row_bytes
        self._may_preload = self._capacity == rows and stored < PRELOAD_BYTES
        self._arrays = _like(arrays, self._capacity)

    def _read(self, clients: np.ndarray) -> _Loaded:
        rows = self._population.read(clients, self._columns)
        arrays, causes = self._decode(rows.table.rename_columns(self._names))
        bad = np.array(sorted(causes), np.int64)
        owners, first = np.unique(np.searchsorted(rows.offsets, bad, "right") - 1, True)
        errors = {
            int(owner): f"example {row - rows.offsets[owner] + 1}: {causes[row]}"
            for owner, row in zip(owners, bad[first].tolist(), strict=True)
        } | rows.unparsable
        failures: dict[int, tuple[int, str]] = {
            i: (FLRunnerResult.TENSORFLOW_ERROR, why) for i, why in errors.items()
        }
        for i, why in rows.unreadable.items():
            failures[i] = FLRunnerResult.EXAMPLE_ITERATOR_ERROR, why
        counts = np.diff(rows.offsets)
        counts[list(failures)] = 0
        return _Loaded(clients, Examples(arrays, rows.offsets[:-1], counts, failures))

    def _keep(self, piece: _Loaded) -> bool:
        """Adds as many of the clients as fit. Says whether the cache now holds them all."""
        clients, examples = piece.clients, piece.examples
        strings = [array for array in examples.arrays.values() if array.dtype.hasobject]
        string_bytes = sum(sum(map(sys.getsizeof, array.flat)) for array in strings)
        with self._lock:
            if strings and string_bytes > self._free_bytes:
                return False
            new = ~self._held[clients] & (examples.counts <= self._capacity - self._used)
            for i, (status, _) in examples.failures.items():
                new[i] &= status != FLRunnerResult.EXAMPLE_ITERATOR_ERROR  # It may pass.
            new &= np.cumsum(examples.counts * new) <= self._capacity - self._used
            counts = examples.counts[new]
            _copy(examples, new, self._arrays, self._used)
            self._starts[clients[new]] = (self._used + np.cumsum(counts) - counts) * (counts > 0)
            self._counts[clients[new]] = counts
            for i, failure in examples.failures.items():
                if new[i]:
                    self._failures[clients[i]] = failure
                    self._failed[clients[i]] = True
            self._held[clients[new]] = True  # Last, since `get` reads without the lock.
            self._used += int(counts.sum())
            self._kept += len(counts)
            self._free_bytes -= string_bytes if len(counts) else 0
            return bool(self._held[clients].all())


def _drain(queue: collections.deque[np.ndarray]) -> Iterator[np.ndarray]:
    """Takes from a queue that other threads take from too."""
    while True:
        try:
            yield queue.popleft()
        except IndexError:
            return


def _copy(source: Examples, chosen: np.ndarray, target: Arrays, start: int) -> None:
    """Writes the rows of the chosen clients, one after another, from row `start` on."""
    rows = ranges(source.starts[chosen], source.counts[chosen])
    in_order = (np.diff(rows) == 1).all()
    for name, array in source.arrays.items():
        place = target[name][start : start + len(rows)]
        if len(rows) == len(array) and in_order:
            place[...] = array
        elif len(rows):
            np.take(array, rows, axis=0, out=place, mode="clip")


def _assemble(clients: np.ndarray, held: Examples, unkept: list[_Loaded]) -> Examples:
    """Copies the clients' rows out of the cache and out of the pieces that it had no room for."""
    starts, counts, failures = np.zeros_like(held.starts), held.counts.copy(), dict(held.failures)
    sources, in_cache = [], np.ones(len(clients), bool)
    for piece in unkept:
        where = np.flatnonzero(np.isin(clients, piece.clients))
        found = np.searchsorted(piece.clients, clients[where])
        in_cache[where] = False
        counts[where] = piece.examples.counts[found]
        for i in np.flatnonzero(np.isin(found, list(piece.examples.failures))):
            failures[int(where[i])] = piece.examples.failures[found[i]]
        sources.append((piece.examples, found, where))
    sources.append((held, np.flatnonzero(in_cache), np.flatnonzero(in_cache)))
    rows = int(counts.sum())
    if not any(array.dtype.hasobject for array in held.arrays.values()):
        rows = 4 ** (max(rows, 255).bit_length() + 1 >> 1)  # XLA compiles for each size: use few.
    arrays, end = _like(held.arrays, rows), 0
    for source, found, where in sources:
        _copy(source, found, arrays, end)
        starts[where] = (end + np.cumsum(counts[where]) - counts[where]) * (counts[where] > 0)
        end += int(counts[where].sum())
    return Examples(arrays, starts, counts, failures)
