"""Work on a whole table that one row can break, by invalid UTF-8 or in the user's function."""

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


def apply_around_errors(
    work: Callable[[pa.Table], T], table: pa.Table
) -> tuple[list[tuple[range, T]], dict[int, str]]:
    """Runs `work` on the table, and wherever it raises, on each half.

    Returns:
        Each range of rows on which it succeeded, with its result; and the error for each row on
        which it fails alone.
    """
    done = []
    causes: dict[int, str] = {}
    pending = [range(table.num_rows)]
    while pending:
        span = pending.pop()
        try:
            done.append((span, work(table.slice(span.start, len(span)))))
        except (PreprocessError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            if len(span) > 1:
                middle = len(span) // 2
                pending += [span[middle:], span[:middle]]  # The first half is popped first.
            else:
                causes |= dict.fromkeys(span, str(error))
    return done, causes
