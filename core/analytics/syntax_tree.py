"""The syntax tree of a query.

SQLite gives out none, so it comes from DuckDB's parser, which runs none of the query. What DuckDB
spells differently is respelled first: the tree has the query's names and shape, and cannot be run.
"""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import apsw

from fedbeam.core.analytics import sandbox

SyntaxNode = dict[str, Any]
"""A query, a table or an expression, as DuckDB's json_serialize_sql gives it."""

_SPELLINGS = re.compile(
    r"""(?P<same> --[^\n]* | /\*.*?\*/ | x?'[^']*' | "[^"]*" | \d[\w.]* | natural\s[a-z\s]*?join\b)
      | \[(?P<bracketed>[^\]]*)\] | `(?P<ticked>[^`]*)`
      | (?P<comparison> is\b (\s+not\b)? (\s+distinct\s+from\b)?)
      | (?P<offset> limit\s+\d+\s*,)
      | (?P<join> ((left|inner|outer|cross)\s+)* join\b (?!.*\b(on|using)\b))
      | (?P<word> [^\W\d][\w$]*)""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# DuckDB has no `a IS b`, no `LIMIT 1, 2` and no JOIN without a condition.
_STAND_INS = {"comparison": " = ", "offset": "LIMIT ", "join": ","}


def parse(sql: str, columns: Collection[str]) -> SyntaxNode | None:
    """Parses a valid query that reads these columns. None if DuckDB cannot."""
    import duckdb  # Only a new run whose query aggregates pays for this import.

    with duckdb.connect(config={"enable_external_access": False, "threads": 1}) as parser:
        # SQLite lets some keywords name a column, so the second attempt takes those for names.
        for keywords in apsw.keywords, apsw.keywords - {name.upper() for name in columns}:
            respelled = _respell(sql, keywords)
            ((text,),) = parser.execute("SELECT json_serialize_sql(?)", [respelled]).fetchall()
            if not (tree := json.loads(text))["error"]:
                return tree
    return None


def children(node: SyntaxNode | list[Any]) -> Iterator[SyntaxNode]:
    """The nodes just below a node, or in a list."""
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, dict):
            yield child
        elif isinstance(child, list):
            yield from children(child)


def _respell(sql: str, keywords: Collection[str]) -> str:
    """Quotes every name, as DuckDB reserves more words, and puts in the stand-ins."""

    def replace(match: re.Match[str]) -> str:
        kind = match.lastgroup or ""
        if kind == "same" or (kind == "word" and match[0].upper() in keywords):
            return match[0]
        return _STAND_INS.get(kind) or sandbox.quote(match[kind])

    return _SPELLINGS.sub(replace, sql)
