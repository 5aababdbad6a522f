"""Work on whole tables that a single row can break: the user's function, or text that is not."""

from collections.abc import Callable
from typing import TypeVar

import pyarrow as pa

from fedbeam.core import user_code
from fedbeam.core.errors import InputError
from fedbeam.core.stores.schemas import plain_table

T = TypeVar("T")


class PreprocessError(Exception):
    """The user's function raised."""


def preprocess(reference: str, table: pa.Table) -> pa.Table:
    """Applies the task's `preprocess`, if it has one."""
    if not reference:
        return table
    function = user_code.load(reference, "model.preprocess")
    try:
        result = plain_table(pa.table(function(table)))
    except Exception as error:
        raise PreprocessError(f"preprocess raised {type(error).__name__}: {error}") from error
    if result.num_rows != table.num_rows:
        raise InputError(
            f"model.preprocess turned {table.num_rows} rows into {result.num_rows}; "
            "it must give one row for each row"
        )
    return result


def isolating(
    work: Callable[[pa.Table], T], table: pa.Table
) -> tuple[list[tuple[range, T]], dict[int, str]]:
    """Runs `work`, halving the table where it raises. Gives the spans done, and the rows not."""
    done = []
    causes: dict[int, str] = {}
    pending = [range(table.num_rows)]
    while pending:
        span = pending.pop()
        try:
            done.append((span, work(table.slice(span.start, len(span)))))
        except (PreprocessError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            if len(span) > 1:
                pending += [span[len(span) // 2 :], span[: len(span) // 2]]
            else:
                causes |= dict.fromkeys(span, str(error))
    return done, causes
