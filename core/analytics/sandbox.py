"""A SQLite database in memory that has no files, and no clock but the task's."""

import contextlib
import datetime
import functools
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import apsw
import pyarrow as pa

from fedbeam.core.analytics import sqlite_values
from fedbeam.core.errors import InputError

NO_CLOCK = "the query reads the clock, which would change its answer: set analytics.now"

_JULIAN_MS_AT_1970 = 210_866_760_000_000
_connection_lock = threading.RLock()


class _SandboxVfs(apsw.VFS):
    """SQLite's view of the operating system: no files, and a clock that is fixed or absent."""

    def __init__(self, now: datetime.datetime | None) -> None:
        self.name, self._now = f"fedbeam {now}", now
        super().__init__(self.name, "")

    def xOpen(self, name: Any, flags: Any) -> NoReturn:
        raise apsw.CantOpenError("a query reaches no files")

    def xCurrentTimeInt64(self) -> int:
        if self._now is None:
            raise InputError(NO_CLOCK)
        return _JULIAN_MS_AT_1970 + round(self._now.timestamp() * 1000)


_vfs = functools.cache(_SandboxVfs)


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def declare(table: str, schema: pa.Schema) -> str:
    """The CREATE TABLE statement for a schema. SQLite needs a column, so an empty one gets `_`."""
    columns = (
        f"{quote(f.name)} {sqlite_values.DECLARED[sqlite_values.stored_type(f.type)]}"
        for f in schema
    )
    return f"CREATE TABLE {table} ({', '.join(columns) or '_'})"


@contextlib.contextmanager
def database(now: datetime.datetime | None) -> Iterator[apsw.Connection]:
    """Opens a database in memory.

    Only one is open at a time in a process, as SQLite's memory limit covers all its connections.
    """
    with (
        _connection_lock,
        contextlib.closing(apsw.Connection(":memory:", vfs=_vfs(now).name)) as opened,
    ):
        opened.pragma("temp_store", "memory")
        # A misspelt "column" is then an error, and not a string.
        opened.config(apsw.SQLITE_DBCONFIG_DQS_DML, 0)
        opened.limit(apsw.SQLITE_LIMIT_ATTACHED, 0)
        opened.drop_modules(["json_each", "json_tree"])
        yield opened
