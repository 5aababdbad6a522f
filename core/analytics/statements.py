"""Runs a query in SQLite once for each client, on a table that holds that client's rows alone."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import apsw
import numpy as np
import pyarrow as pa

from fedbeam.core import randomness
from fedbeam.core.aggregation import grouping
from fedbeam.core.analytics import sandbox, sqlite_values
from fedbeam.core.analytics.query import Query
from fedbeam.core.errors import InputError

STEPS, STEPS_PER_ROW = 5_000_000, 1_000
MEMORY_BYTES, MEMORY_PER_BYTE = 256 << 20, 20
PAST_LIMIT = "the query passed its limit"

_ROWS_AT_ONCE = 16_384
_UPLOAD_BYTES_AT_ONCE = 16 << 20
_SMALLEST_VALUE_LIMIT = 1 << 20
_INT32_MAX = 2**31 - 1
_LOAD_CLIENT = (
    "DELETE FROM examples; INSERT INTO examples SELECT * FROM _block WHERE _rowid_ BETWEEN ? AND ?"
)


@dataclasses.dataclass(frozen=True)
class QueryInputs:
    """All that is needed to run a query on a block's clients, in this process or another."""

    query: Query
    seed: int
    columns: Mapping[str, pa.ChunkedArray]
    offsets: np.ndarray
    keys: np.ndarray
    sizes: np.ndarray
    skipped: Collection[int]
    """The positions of those whose rows could not be read."""


class QueryRows(NamedTuple):
    columns: dict[str, pa.ChunkedArray]
    counts: list[int]
    """The number of rows from each client that was run, in order."""
    failures: dict[int, str]


def run(work: QueryInputs, start: int, outputs: Mapping[str, int]) -> QueryRows:
    """Runs the clients from position `start` on, and stops early once their uploads are large."""
    runner = _ClientRunner(work)
    with sandbox.database(work.query.now) as database:
        runner.load_block(database, start)
        counts = runner.run_from(database, start)
        return QueryRows(_fetch(database, outputs), counts, runner.failures)


class _ClientRunner:
    """Runs the query on one client after another, each under its own limits and random stream."""

    def __init__(self, work: QueryInputs) -> None:
        self._work = work
        self.failures: dict[int, str] = {}
        self._client = 0
        self._rng: np.random.Generator | None = None

    def load_block(self, database: apsw.Connection, start: int) -> None:
        """Puts the rows of the clients from `start` on in a table that the query cannot name."""
        query, columns, offsets = self._work.query, self._work.columns, self._work.offsets
        width = max(len(columns), 1)
        database.execute(sandbox.declare("examples", query.reads))
        database.execute(f"CREATE TABLE _block ({_column_names(width)})")
        database.execute(f"CREATE TABLE _upload ({_column_names(len(query.outputs))})")
        insert, end = f"INSERT INTO _block VALUES ({', '.join('?' * width)})", offsets[-1]
        with database:
            for first in range(offsets[start], end, _ROWS_AT_ONCE):
                size = min(_ROWS_AT_ONCE, end - first)
                lists = [c.slice(first, size).to_pylist() for c in columns.values()]
                if not lists:  # The query reads no column, but may count the rows.
                    lists = [[None] * size]
                database.executemany(insert, zip(*lists, strict=True))
        database.create_scalar_function("random", self._random, 0)
        database.create_scalar_function("randomblob", self._random_blob, 1)

    def run_from(self, database: apsw.Connection, start: int) -> list[int]:
        """Runs clients into the table `_upload`, and returns how many rows each one added."""
        work, query, cursor = self._work, self._work.query, database.cursor()
        upload = f"INSERT INTO _upload {query.sql}"
        offsets, sizes = work.offsets[start:] - work.offsets[start], work.sizes[start:]
        steps = np.minimum(STEPS + STEPS_PER_ROW * np.diff(offsets), _INT32_MAX)
        memory = MEMORY_BYTES + MEMORY_PER_BYTE * sizes
        limits = zip(
            itertools.repeat(query.max_steps) if query.max_steps else steps.tolist(),
            itertools.repeat(query.max_memory_mb << 20) if query.max_memory_mb else memory.tolist(),
            np.minimum(_SMALLEST_VALUE_LIMIT + MEMORY_PER_BYTE * sizes, _INT32_MAX).tolist(),
            strict=False,
        )
        memory_when_full = apsw.memory_used() + _UPLOAD_BYTES_AT_ONCE
        counts: list[int] = []
        uploaded = 0
        for (first, last), limit in zip(itertools.pairwise(offsets.tolist()), limits, strict=True):
            self._client, count = start + len(counts), 0
            if self._client not in work.skipped:
                cursor.execute(_LOAD_CLIENT, (first + 1, last))
                # A cached statement is faster, but its step count includes earlier clients'. So a
                # client that fails is run again on a fresh statement, which decides.
                for cached in (True, False):
                    if not (cause := self._attempt(database, upload, cached, *limit)):
                        count = database.changes()
                        break
                    # SQLite can report an interruption after it has committed the rows.
                    cursor.execute("DELETE FROM _upload WHERE _rowid_ > ?", (uploaded,))
                else:
                    self.failures[self._client] = cause
            counts.append(count)
            uploaded += count
            if apsw.memory_used() > memory_when_full:
                break
        return counts

    def _attempt(
        self,
        database: apsw.Connection,
        sql: str,
        cached: bool,
        steps: int,
        memory: int,
        length: int,
    ) -> str:
        """Runs the loaded client under its limits. Returns the cause, if it fails."""
        self._rng = None
        database.set_progress_handler(_interrupt, steps)
        database.limit(apsw.SQLITE_LIMIT_LENGTH, length)
        previous_limit = apsw.hard_heap_limit(apsw.memory_used() + memory)
        try:
            database.execute(sql, can_cache=cached)
        except apsw.InterruptError:
            return f"{PAST_LIMIT} of {steps:,} steps (analytics.max_steps)"
        except (MemoryError, apsw.NoMemError):
            return f"{PAST_LIMIT} of {memory >> 20:,} MB (analytics.max_memory_mb)"
        except apsw.TooBigError:
            return f"{PAST_LIMIT} of {length:,} bytes in one value"
        except apsw.Error as error:
            return f"the query failed: {error}"
        finally:
            apsw.hard_heap_limit(previous_limit)
            database.limit(apsw.SQLITE_LIMIT_LENGTH, _INT32_MAX)
            database.set_progress_handler(None)
        return ""

    def _stream(self) -> np.random.Generator:
        key = int(self._work.keys[self._client])
        self._rng = self._rng or randomness.stream(self._work.seed, "sql", key)
        return self._rng

    def _random(self, *_: object) -> int:
        return int(self._stream().integers(-(2**63) + 1, 2**63))

    def _random_blob(self, *arguments: object) -> bytes:
        (size,) = arguments
        length = max(size, 1) if isinstance(size, int | float) else 1
        if length > _SMALLEST_VALUE_LIMIT:
            raise apsw.TooBigError
        return self._stream().bytes(int(length))


def _interrupt() -> bool:
    """A progress handler. SQLite first calls it at the step limit, and True stops the query."""
    return True


def _column_names(count: int) -> str:
    return ", ".join(f"c{index}" for index in range(count))


def _fetch(database: apsw.Connection, outputs: Mapping[str, int]) -> dict[str, pa.ChunkedArray]:
    pieces: dict[str, list[pa.ChunkedArray]] = {name: [] for name in outputs}
    selected = ", ".join(f"c{position}" for position in outputs.values())
    rows = database.execute(f"SELECT {selected} FROM _upload")
    try:
        while flat := list(itertools.chain.from_iterable(itertools.islice(rows, _ROWS_AT_ONCE))):
            for index, name in enumerate(outputs):
                pieces[name].append(sqlite_values.from_sqlite(flat[index :: len(outputs)], name))
    except UnicodeDecodeError:
        raise InputError("the query gives text that is not UTF-8: CAST it to BLOB") from None
    return {name: grouping.unify(parts, name) for name, parts in pieces.items()}
