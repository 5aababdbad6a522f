"""Refuses a column that a query neither groups by nor aggregates.

SQLite takes such a column from an arbitrary row of its group, and does not say so.
"""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fedbeam.core.analytics import sandbox
from fedbeam.core.analytics.query import Query
from fedbeam.core.analytics.syntax_tree import SyntaxNode, children, parse
from fedbeam.core.errors import InputError

_log = logging.getLogger(__name__)

_ROW_IDS = ("rowid", "oid", "_rowid_")
_JSON_COLUMNS = ("key", "value", "type", "atom", "id", "parent", "fullkey", "path")
_NOT_MEANING = ("alias", "qualified_name", "query_location", "query_location_length")


class _Table(NamedTuple):
    """What a FROM clause names. All names are in lower case."""

    name: str
    columns: Sequence[str]
    has_one_row: bool = False


class _Column(NamedTuple):
    table: int
    """Its table's position in the FROM clause."""
    name: str


def refuse_bare_columns(query: Query) -> None:
    """Raises InputError if the answer of a valid query would come from an arbitrary row."""
    if not (query.functions & _aggregates() or re.search(r"\bgroup\b", query.sql, re.IGNORECASE)):
        return
    tree = parse(query.sql, query.reads.names)
    if tree is None:
        _log.warning(
            "%s has syntax that is SQLite's alone, so check yourself that it groups by or "
            "aggregates each column",
            query.key,
        )
        return
    examples = _Table("examples", [name.lower() for name in query.reads.names])
    for select in _selects(tree, {"examples": examples}):
        if column := select.bare_column():
            raise InputError(
                f"{query.key}: column {column!r} is neither grouped nor aggregated, so SQLite "
                "would take it from an arbitrary row: add it to the query's GROUP BY, or put it "
                "in an aggregate such as MIN()"
            )


@functools.cache
def _aggregates() -> frozenset[str]:
    with sandbox.database(None) as database:
        rows = database.execute("SELECT name FROM pragma_function_list WHERE type != 's'")
        return frozenset(name for (name,) in rows)


def _selects(node: SyntaxNode, known: Mapping[str, _Table]) -> Iterator["_Select"]:
    """Every SELECT in the tree. `known` has the tables that can be named there."""
    known = _with_common_tables(node, known)
    if node.get("type") == "SELECT_NODE":
        yield _Select(node, known)
    for child in children(node):
        yield from _selects(child, known)


def _with_common_tables(node: SyntaxNode, known: Mapping[str, _Table]) -> Mapping[str, _Table]:
    """Adds the tables of the node's WITH clause."""
    for entry in node.get("cte_map", {}).get("map", ()):
        name, common = entry["key"].lower(), entry["value"]
        table = _result(name, common["query_node"], known)
        columns = [alias.lower() for alias in common["aliases"]] or table.columns
        known = {**known, name: table._replace(columns=columns)}
    return known


def _result(name: str, node: SyntaxNode, known: Mapping[str, _Table]) -> _Table:
    """A subquery as a table. A compound query has the columns of its first SELECT."""
    known = _with_common_tables(node, known)
    if node["type"] != "SELECT_NODE":
        first = node["children"][0] if "children" in node else node["left"]
        return _Table(name, _result(name, first, known).columns)
    select = _Select(node, known)
    return _Table(name, [_output_name(item) for item in select.items], select.has_one_row)


def _path(node: SyntaxNode) -> list[str]:
    """The parts of a name such as `examples.day`; none for any other expression."""
    return [part.lower() for part in node.get("column_names", ())]


def _output_name(item: SyntaxNode) -> str:
    return item.get("alias", "").lower() or "".join(_path(item)[-1:])


def _tables(source: SyntaxNode, known: Mapping[str, _Table]) -> list[_Table]:
    """The tables of a FROM clause, in order."""
    alias = source["alias"].lower()
    match source["type"]:
        case "JOIN":
            return _tables(source["left"], known) + _tables(source["right"], known)
        case "SUBQUERY":
            return [_result(alias, source["subquery"]["node"], known)]
        case "TABLE_FUNCTION":
            return [_Table(alias or source["function"]["function_name"].lower(), _JSON_COLUMNS)]
        case "BASE_TABLE":
            name = source["table_name"].lower()
            return [known.get(name, _Table(name, ()))._replace(name=alias or name)]
        case "EXPRESSION_LIST":
            return [_Table(alias, [f"column{n + 1}" for n in range(len(source["values"][0]))])]
    return []


def _joined_on(source: SyntaxNode) -> list[str]:
    """The columns of a FROM clause's USING lists."""
    if source["type"] != "JOIN":
        return []
    return [name.lower() for name in source["using_columns"]] + _joined_on(source["left"])


def _is_aggregate(node: SyntaxNode) -> bool:
    if node.get("class") != "FUNCTION":
        return False
    name = node["function_name"].lower()
    if name in ("min", "max"):  # With more arguments, these compare within a row.
        return len(node["arguments"]) == 1
    return name == "count_star" or name in _aggregates()


@dataclasses.dataclass(frozen=True)
class _Select:
    """One SELECT, without its subqueries."""

    node: SyntaxNode
    known: Mapping[str, _Table]

    @functools.cached_property
    def tables(self) -> list[_Table]:
        return _tables(self.node["from_table"], self.known)

    @functools.cached_property
    def items(self) -> list[SyntaxNode]:
        """The result's columns, with each `*` written out."""
        items = []
        for item in self.node["select_list"]:
            if item["class"] != "STAR":
                items.append(item)
                continue
            # A column that is joined on comes once, and with no table's name.
            paths = dict.fromkeys(
                (column,) if column in _joined_on(self.node["from_table"]) else (table.name, column)
                for table in self.tables
                if item["relation_name"].lower() in ("", table.name)
                for column in table.columns
            )
            items += [{"class": "COLUMN_REF", "column_names": list(path)} for path in paths]
        return items

    @property
    def has_one_row(self) -> bool:
        if self._modifier("limit", {}).get("literal", {}).get("text") == "1":
            return True
        is_ungrouped = not self.node["group_expressions"]
        return is_ungrouped and (not self.tables or any(self._calls(self.items)))

    def bare_column(self) -> str:
        """Returns the name of a column that has no one value in a group, or "" if none."""
        keys = [self._meaning(self._key(each)) for each in self.node["group_expressions"]]
        order = [each["expression"] for each in self._modifier("orders", [])]
        used = [*self.items, *filter(None, [self.node["having"]])]
        calls = list(self._calls(used + order))
        extremes = {
            repr(self._meaning(call))
            for call in calls
            if call["function_name"].lower() in ("min", "max")
        }
        # Beside a single MIN or MAX, SQLite promises the row that holds it.
        if not (keys or calls) or len(extremes) == 1:
            return ""
        if self._modifier("limit", None):  # Only then does the order decide which rows are kept.
            aliases = [[_output_name(item)] for item in self.items]
            used += [each for each in order if _path(each) not in aliases]
        # A table that is grouped by its row's id has one row in a group.
        by_row = {key.table for key in keys if isinstance(key, _Column) and key.name in _ROW_IDS}
        for column in (column for each in used for column in self._ungrouped(each, keys, ())):
            if column.table not in by_row and not self.tables[column.table].has_one_row:
                return column.name
        return ""

    def resolve(self, node: SyntaxNode) -> _Column | None:
        """The column of this SELECT's tables that an expression is, if it is one."""
        if node.get("class") != "COLUMN_REF":
            return None
        *path, name = _path(node)
        if name in _joined_on(self.node["from_table"]):
            path = []  # It is the same in each table that has it.
        for position, table in enumerate(self.tables):
            if path[-1:] in ([], [table.name]) and name in (*table.columns, *_ROW_IDS):
                return _Column(position, name)
        return None

    def _modifier(self, name: str, default: Any) -> Any:
        return next((each[name] for each in self.node["modifiers"] if each.get(name)), default)

    def _calls(self, nodes: Any) -> Iterator[SyntaxNode]:
        """The aggregates in some expressions, but not in their subqueries."""
        for node in children(nodes):
            if _is_aggregate(node):
                yield node
            elif node.get("type") != "SELECT_NODE":
                yield from self._calls(node)

    def _key(self, node: SyntaxNode) -> SyntaxNode:
        """A term of GROUP BY, in which a number stands for one of the result's columns."""
        if node["class"] == "CONSTANT" and node["literal"]["kind"] == "INTEGER":
            position = int(node["literal"]["text"])
            return self.items[position - 1] if position <= len(self.items) else node
        return node

    def _meaning(self, node: Any, aliases: bool = True) -> Any:
        """An expression in a form that is equal however it is written.

        As in SQLite, a name is an alias of the result only if no table has such a column.
        """
        if isinstance(node, list):
            return [self._meaning(each, aliases) for each in node]
        if not isinstance(node, dict):
            return node
        if column := self.resolve(node):
            return column
        if aliases and len(names := _path(node)) == 1:
            for item in self.items:
                if item.get("alias", "").lower() == names[0]:
                    return self._meaning(item, aliases=False)
        parts = {k: self._meaning(v, aliases) for k, v in node.items() if k not in _NOT_MEANING}
        return parts | {"function_name": node.get("function_name", "").lower()}

    def _ungrouped(
        self, node: SyntaxNode, keys: list[Any], inner: tuple["_Select", ...]
    ) -> Iterator[_Column]:
        """This SELECT's columns in an expression, outside of its keys and aggregates.

        `inner` has the subqueries that the expression is in, whose own columns hide these.
        """
        if _is_aggregate(node) or any(select.resolve(node) for select in inner):
            return
        if "class" in node and self._meaning(node) in keys:
            return
        if column := self.resolve(node):
            yield column
        if node.get("type") == "SELECT_NODE":
            known = _with_common_tables(node, inner[-1].known if inner else self.known)
            inner = (*inner, _Select(node, known))
        for child in children(node):
            yield from self._ungrouped(child, keys, inner)
