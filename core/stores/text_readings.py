"""The ways in which a cell of a text file can be read: a boolean, a number, a date or a list."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.stores import text_files

_MISSING = ["", "-", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "\\N"]
_MISSING += ["null", "NULL", "None"]
_SPACE = " '\u00a0\u202f\u2019"
_SIGN = "[-+\u2212]?"
_INT64_DIGITS = 19
_FEW = 32
_SHORT = 64
"""Characters. Python's patterns backtrack, so they get no longer value."""

_TIME = r"([ T]\d\d?:\d\d(:\d\d(\.\d+)?)? ?([AaPp][Mm]|Z|UTC|[-+]\d\d(:?\d\d)?)?)?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_WITH_MONTH_NAME = r"\d\d?[- ][A-Za-z]{3,9}[- ]\d\d(\d\d)?|[A-Za-z]{3,9} \d\d?, \d{4}"
_YEAR_LAST = r"\d\d?[-/]\d\d?[-/]\d\d(\d\d)?|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]

LOOKS_TYPED = (
    rf"^({_SIGN}[($€£¥ ]*[.,]?\d[\d.,{_SPACE}]*([eE][-+]?\d+)?[-)%$€£¥ ]*"
    rf"|({_YEAR_FIRST}|{_WITH_MONTH_NAME}|{_YEAR_LAST}){_TIME})$"
)
"""What a person would take for a number or a date, whether or not it can be read as one."""

CODE = rf"^(0\d+|\d{{{_INT64_DIGITS},}})$"
"""Digits that name something: a postcode with a leading zero, or a very long id."""


@dataclasses.dataclass(frozen=True)
class Reading:
    kind: str
    """The word for it in `data.types`."""
    convention: str
    """The value of `data.decimal` or `data.date_order` that it stands for, if any."""
    type: pa.DataType
    pattern: str
    parse: Callable[[pa.Array], pa.Array]
    """Takes values that match the pattern. Raises ArrowInvalid, or gives null, for a misfit."""

    def misfit(self, values: pa.Array) -> str | None:
        """One of the values that cannot be read in this way, if there is one."""
        if (value := first(values, f"^({self.pattern})$", matching=False)) is not None:
            return value
        if self.kind == "integer":
            for long in values.filter(pc.greater_equal(pc.binary_length(values), _INT64_DIGITS)):
                try:
                    self.parse(pa.array([long]))
                except pa.ArrowInvalid:
                    return long.as_py()
        elif pa.types.is_temporal(self.type) and (dates := self.parse(values)).null_count:
            return values.filter(dates.is_null())[0].as_py()
        return None


def first(values: pa.Array, pattern: str, matching: bool = True) -> str | None:
    """The first value that matches, or that does not.

    It is usually among the first few, which Python tries: Arrow compiles the pattern at each call.
    """
    short = list(itertools.takewhile(lambda v: len(v) <= _SHORT, values[:_FEW].to_pylist()))
    search = re.compile(pattern.replace("$", r"\Z"), re.ASCII).search
    for value in short:
        if bool(search(value)) == matching:
            return value
    rest = values[len(short) :]
    at = pc.index(pc.match_substring_regex(rest, pattern), matching).as_py() if rest else -1
    return rest[at].as_py() if at >= 0 else None


def without_missing(cells: pa.Array) -> pa.Array:
    """Null for each of the usual spellings of a missing value."""
    missing = pc.is_in(cells, pa.array(_MISSING))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def _number(kind: str, convention: str) -> Reading:
    mark, group = (".", ",") if convention == "point" else (",", ".")
    digits = rf"(\d+|[1-9]\d{{0,2}}([{group}{_SPACE}]\d{{3}})+)"
    if kind == "number":
        digits = rf"(({digits}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))"
    target = pa.int64() if kind == "integer" else pa.float64()

    def parse(values: pa.Array) -> pa.Array:
        content = (values.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
        changes = [*((each, "") for each in f"{group}{_SPACE}+"), ("\u2212", "-"), (",", ".")]
        for old, new in changes:
            if old.encode() in content:
                values = pc.replace_substring(values, old, new)
        return values.cast(target)

    return Reading(kind, convention, target, _SIGN + digits, parse)


def _list(number: str, target: pa.DataType) -> Reading:
    """As Python and JSON print a list of numbers, or with spaces alone as NumPy does."""

    def parse(values: pa.Array) -> pa.Array:
        inner = pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_trim(values, "[]"), ",", " "))
        lists = pc.ascii_split_whitespace(inner)
        empty = pa.scalar([], lists.type)
        return pc.if_else(pc.equal(inner, ""), empty, lists).cast(pa.list_(target))

    items = rf"{number}((\s*,\s*{number})*|(\s+{number})*)"
    return Reading("list", "", pa.list_(target), rf"\[\s*({items})?\s*\]", parse)


def _date(kind: str, convention: str) -> Reading:
    order = ("%d", "%m") if convention == "day_first" else ("%m", "%d")
    days = [mark.join([*order, year]) for mark in "/-." for year in ("%y", "%Y")]
    names = itertools.product(" -", ("%b", "%B"), ("%y", "%Y"))
    days += [mark.join(["%d", month, year]) for mark, month, year in names]
    days += ["%b %d, %Y", "%B %d, %Y"]
    formats = [day + clock for clock in (_CLOCKS if kind == "timestamp" else [""]) for day in days]
    target = pa.date32() if kind == "date" else pa.timestamp("us")
    pattern = f"({_YEAR_FIRST}|{_WITH_MONTH_NAME}|{_YEAR_LAST})" + _TIME * (kind == "timestamp")
    return Reading(kind, convention, target, pattern, functools.partial(_dates, formats, target))


def _dates(formats: list[str], target: pa.DataType, values: pa.Array) -> pa.Array:
    """A time with an offset becomes UTC."""
    try:
        return values.cast(target)  # ISO 8601, which needs no list of formats.
    except pa.ArrowInvalid:
        encoded = values.dictionary_encode()
    with text_files.connect() as connection:
        connection.register("cells", pa.table({"cell": encoded.dictionary}))
        parsed = connection.sql(
            r"""SELECT CASE WHEN regexp_matches(cell, '^\d{4}') THEN try_cast(
                regexp_replace(cell, '^(\d+)\.(\d+)\.', '\1-\2-') AS TIMESTAMPTZ)::TIMESTAMP
                ELSE try_strptime(cell, ?) END FROM cells""",
            params=[formats],
        ).to_arrow_table()
    return parsed.column(0).combine_chunks().cast(target).take(encoded.indices)


READINGS = [
    Reading("boolean", "", pa.bool_(), "(?i:true|false)", lambda values: values.cast(pa.bool_())),
    *(_number(kind, mark) for mark in ("point", "comma") for kind in ("integer", "number")),
    *(
        _date(kind, order)
        for order in ("day_first", "month_first")
        for kind in ("date", "timestamp")
    ),
    _list(r"-?\d{1,18}", pa.int64()),
    _list(r"-?(\d+(\.\d*)?([eE][-+]?\d+)?|nan|NaN|inf)", pa.float64()),
]
"""Within a convention, the narrower reading comes first."""

AMBIGUOUS_NUMBER = "[.,]"
AMBIGUOUS_DATE = f"^({_YEAR_LAST})"
