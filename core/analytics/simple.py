"""The commonest queries, answered for a whole block at once with SQLite's own result.

    SELECT column, 1, COUNT(*), COUNT(column), SUM(column), ... FROM examples [GROUP BY columns]

Anything else, and any block on which this could differ from SQLite, is left to SQLite.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.aggregation import grouping
from fedbeam.core.analytics import sqlite_values
from fedbeam.core.analytics.query import Query

_FLAGS = re.IGNORECASE | re.ASCII
_SELECT = re.compile(r"select ([\w ,()*]+?) from examples(?: group by ([\w ,]+?))? ?;?", _FLAGS)
_ITEM = re.compile(r"(?:(count|sum) ?\( ?(\*|\w+) ?\)|(\w+))(?: as (\w+))?", _FLAGS)
_LONGEST_FLOAT_SUM = 1_000

_ItemKind = Literal["column", "constant", "count", "sum"]
_FUNCTIONS: dict[str, _ItemKind] = {"count": "count", "sum": "sum"}


class _SelectItem(NamedTuple):
    kind: _ItemKind
    argument: str
    """A column's name, a constant's digits, or `*`."""


def _parse(query: Query) -> tuple[list[_SelectItem], list[str]] | None:
    """The items and the GROUP BY columns. SQLite has already found the query valid."""
    match = _SELECT.fullmatch(re.sub(r"\s+", " ", query.sql, flags=re.ASCII).strip())
    if not match:
        return None
    columns = {
        name.lower(): name for name in query.reads.names if re.match(r"[a-z_]", name, _FLAGS)
    }
    keys = [key.strip().lower() for key in match[2].split(",")] if match[2] else []
    items = []
    for text in match[1].lower().split(","):
        if not (item := _ITEM.fullmatch(text.strip())):
            return None
        function, argument, bare, alias = item.groups()
        if alias in keys and alias != bare:
            return None
        name = argument or bare or ""
        if bare and bare.isdigit() and len(bare) < 19:  # It fits an int64.
            items.append(_SelectItem("constant", bare))
        elif name in columns or name == "*":
            items.append(_SelectItem(_FUNCTIONS.get(function, "column"), columns.get(name, "*")))
        else:
            return None
    return (items, [columns[key] for key in keys]) if columns.keys() >= set(keys) else None


def run(
    query: Query, columns: Mapping[str, pa.ChunkedArray], offsets: np.ndarray, ordered: bool
) -> tuple[list[pa.ChunkedArray], np.ndarray] | None:
    """The query's outputs and each row's client; None where SQLite must run it.

    With `ordered`, a client's groups are sorted by key as SQLite's are, which takes longer.
    """
    # These queries stay within the default limits, but only SQLite can judge a task's own.
    if query.max_steps or query.max_memory_mb:
        return None
    parsed = _parse(query)
    if parsed is None:
        return None
    items, keys = parsed
    clients = np.arange(len(offsets) - 1)
    owners = np.repeat(clients, np.diff(offsets))
    if keys or any(item.kind in ("count", "sum") for item in items):
        if any(item.kind == "column" and item.argument not in keys for item in items):
            return None
        if keys:
            grouped = [pa.chunked_array([owners]), *(columns[key] for key in keys)]
            groups, first_rows = grouping.factorize(grouped, len(owners))
            if ordered:
                groups, first_rows = _in_key_order(grouped, groups, first_rows)
            owners = owners[first_rows]
        else:  # Each client is one group, even if it has no rows.
            groups, first_rows, owners = owners, clients, clients
    else:  # Nothing is aggregated, so each row is its own group.
        groups = first_rows = np.arange(len(owners))
    outputs = []
    for kind, argument in items:
        if kind == "column":
            output = columns[argument].take(first_rows)
        elif kind == "constant":
            output = pa.chunked_array([np.full(len(owners), int(argument))])
        elif argument == "*":
            output = pa.chunked_array([np.bincount(groups, minlength=len(owners))])
        else:
            output = _aggregate(kind, columns[argument], groups, len(owners))
        if output is None:
            return None
        outputs.append(output)
    return outputs, owners


def _in_key_order(
    keys: list[pa.ChunkedArray], groups: np.ndarray, first_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Renumbers the groups in the order of their keys, with nulls first as in SQLite."""
    distinct = [key.take(first_rows) for key in keys]
    columns = [column for key in distinct for column in (key.is_valid(), key)]
    order = grouping.key_order(columns, len(first_rows))
    return np.argsort(order)[groups], first_rows[order]


def _aggregate(
    function: str, column: pa.ChunkedArray, groups: np.ndarray, size: int
) -> pa.ChunkedArray | None:
    """COUNT or SUM of a column for each of `size` groups; None where SQLite must compute it."""
    if column.null_count:
        groups, column = groups[column.is_valid().to_numpy()], column.drop_null()
    counts = np.bincount(groups, minlength=size)
    if function == "count":
        return pa.chunked_array([counts])
    longest = int(counts.max(initial=0))
    if column.type == pa.int64():
        largest = max(abs(extreme or 0) for extreme in pc.min_max(column).as_py().values())
        if largest * longest >= 2**63:
            return None
        sums = np.zeros(size, np.int64)
        np.add.at(sums, groups, column.to_numpy())
    elif column.type == pa.float64() and longest <= _LONGEST_FLOAT_SUM:
        sums = _compensated_sums(column.to_numpy()[np.argsort(groups, kind="stable")], counts)
    else:
        return None
    return sqlite_values.canonical(pa.chunked_array([pa.array(sums, mask=counts == 0)]))


def _compensated_sums(numbers: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The sum of each run of numbers as SQLite takes it, by the Kahan-Babuska-Neumaier method."""
    starts = np.cumsum(counts) - counts
    sums, errors = np.zeros(len(counts)), np.zeros(len(counts))
    runs = np.arange(len(counts))
    with np.errstate(all="ignore"):
        for step in range(counts.max(initial=0)):
            runs = runs[counts[runs] > step]
            old, new = sums[runs], numbers[starts[runs] + step]
            sums[runs] = total = old + new
            errors[runs] += np.where(abs(old) > abs(new), old - total + new, new - total + old)
        return np.where(np.isfinite(errors), sums + errors, sums)
