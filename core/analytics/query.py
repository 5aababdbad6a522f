"""Checks a client's SQL against the data's columns, without running it."""

import dataclasses
import datetime
import re

import apsw
import apsw.ext
import pyarrow as pa

from fedbeam.core.analytics import sandbox
from fedbeam.core.errors import InputError, suggest
from fedbeam.core.stores import schemas
from fedbeam.protos.task_analytics_pb2 import Analytics

_ALLOWED_ACTIONS = {
    apsw.SQLITE_SELECT,
    apsw.SQLITE_RECURSIVE,
    apsw.SQLITE_READ,
    apsw.SQLITE_FUNCTION,
}
# These would tell of the other clients, or reach outside the database.
_REFUSED_FUNCTIONS = {
    "changes",
    "total_changes",
    "last_insert_rowid",
    "load_extension",
    "fts3_tokenizer",
}
_CLOCK_FUNCTIONS = {"current_date", "current_time", "current_timestamp"}
_DATE_FUNCTIONS = {"date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff"}


@dataclasses.dataclass(frozen=True)
class Query:
    key: str
    """The task's key that holds the SQL, such as analytics.client_sql."""
    sql: str
    reads: pa.Schema
    """The columns of the data that it uses."""
    outputs: list[str]
    origins: list[pa.DataType | None]
    """For each output that is a column of the data, that column's type."""
    now: datetime.datetime | None
    max_steps: int
    max_memory_mb: int
    """Limits on one client. 0 means the default, which grows with the client's data."""
    functions: frozenset[str]
    """The names of the functions that it calls, in lower case."""

    def position(self, name: str, key: str) -> int:
        """The index of the output column `name`, ignoring case as SQL does.

        `key` is the task's key that asks for the column, for the error message.
        """
        found = [
            index for index, output in enumerate(self.outputs) if output.lower() == name.lower()
        ]
        if not found:
            hint = suggest(name, self.outputs)
            raise InputError(f"{key}: {self.key} gives no column {name!r}; {hint}")
        if len(found) > 1:
            raise InputError(f"{key}: {self.key} gives {len(found)} columns named {name!r}")
        return found[0]


def read_now(analytics: Analytics) -> datetime.datetime | None:
    """Parses `analytics.now`. A time with no zone is in UTC, as SQLite's are."""
    if not analytics.HasField("now"):
        return None
    try:
        now = datetime.datetime.fromisoformat(analytics.now)
    except ValueError:
        raise InputError(
            f"analytics.now must be a time such as 2025-01-31T12:00:00Z; found {analytics.now!r}"
        ) from None
    return now if now.tzinfo else now.replace(tzinfo=datetime.UTC)


def prepare(sql: str, key: str, schema: pa.Schema, analytics: Analytics) -> Query:
    """Checks `sql`, and finds the columns that it reads and gives.

    Raises InputError unless it is one SELECT over `examples` whose answer is reproducible.
    """
    now = read_now(analytics)
    with sandbox.database(now) as database:
        try:
            database.execute(sandbox.declare("examples", schema))
        except (apsw.Error, ValueError) as error:
            raise InputError(f"the data's columns do not make a SQLite table: {error}") from None
        try:
            details = _inspect_select(database, sql)
        except (apsw.Error, ValueError) as error:
            raise InputError(
                f"{key}{_line_of(sql, error)}: {error}{_hint(error, schema)}"
            ) from None
    actions = details.actions or []
    functions = {action.function_name for action in actions}
    text_arguments = set(re.findall(r"[(,]\s*'(\w+)'\s*(?=[,)])", sql.lower()))
    if now is None and (
        functions & _CLOCK_FUNCTIONS or (functions & _DATE_FUNCTIONS and "now" in text_arguments)
    ):
        raise InputError(f"{key}: {sandbox.NO_CLOCK}")
    if functions & _DATE_FUNCTIONS and text_arguments & {"localtime", "utc"}:
        raise InputError(
            f"{key}: 'localtime' and 'utc' depend on the machine's time zone: "
            "give an offset such as '+02:00'"
        )
    names = {action.column_name for action in actions if action.table_name == "examples"}
    # SQLite does not report the columns that these joins compare.
    has_implicit_columns = re.search(r"\b(using|natural)\b", sql, re.IGNORECASE)
    reads = pa.schema([field for field in schema if has_implicit_columns or field.name in names])
    for field in reads:
        schemas.require_certain(field)
    types = dict(zip(reads.names, reads.types, strict=True))
    columns = details.description_full or ()
    return Query(
        key,
        details.first_query,
        reads,
        [name for name, *_ in columns],
        [types.get(column) if table == "examples" else None for *_, table, column in columns],
        now,
        analytics.max_steps,
        analytics.max_memory_mb,
        frozenset(name.lower() for name in functions if name),
    )


def _inspect_select(database: apsw.Connection, sql: str) -> apsw.ext.QueryDetails:
    def authorize(action: int, table: str | None, name: str | None, *_: str | None) -> int:
        if action not in _ALLOWED_ACTIONS:
            raise InputError("it must be a SELECT, which reads and changes nothing else")
        if action == apsw.SQLITE_FUNCTION and name in _REFUSED_FUNCTIONS:
            raise InputError(f"the function {name}() is not available")
        if action == apsw.SQLITE_READ and str(table).lower().startswith(("sqlite_", "pragma_")):
            raise InputError(f"it can read the table examples, but not {table}")
        return apsw.SQLITE_OK

    # Some pragmas act as soon as they are parsed, so nothing is parsed without the authorizer.
    database.authorizer = authorize
    details = apsw.ext.query_info(database, sql)
    rest = details.query_remaining
    while rest:
        further = apsw.ext.query_info(database, rest)
        if further.has_vdbe:
            raise InputError("it must be one statement; WITH and UNION ALL combine several")
        rest = further.query_remaining
    if details.is_explain or not details.is_readonly or not details.description:
        raise InputError("it must be a SELECT")
    if details.bindings_count:
        raise InputError("it has a parameter, which nothing fills in")
    return apsw.ext.query_info(database, details.first_query, actions=True)


def _line_of(sql: str, error: Exception) -> str:
    offset = getattr(error, "error_offset", -1)
    if offset < 0:
        return ""
    line = sql.encode()[:offset].count(b"\n") + 1
    return f", line {line}"


def _hint(error: Exception, schema: pa.Schema) -> str:
    if missing := re.search(r"no such column: \"?(?:\w+\.)?([^\"]*)", str(error)):
        return "; " + suggest(missing[1], schema.names)
    return "; the client's table is called examples" if "no such table" in str(error) else ""
