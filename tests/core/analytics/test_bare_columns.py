"""A column that is neither grouped nor aggregated."""

import pyarrow as pa
import pytest

from fedbeam.core.analytics.bare_columns import refuse_bare_columns
from fedbeam.core.analytics.query import prepare
from fedbeam.core.errors import InputError
from fedbeam.protos.task_analytics_pb2 import Analytics
from tests.core.analytics.harness import Clients, computation, rows, run

SCHEMA = pa.schema(
    dict.fromkeys(["a", "B", "at", "desc", "group", "two words", "tags"], pa.string())
)


def check(sql):
    refuse_bare_columns(prepare(sql, "analytics.client_sql", SCHEMA, Analytics()))


@pytest.mark.parametrize(
    ("sql", "name"),
    [
        ("SELECT a, COUNT(*) FROM examples", "a"),
        ("SELECT a, b, TOTAL(at) FROM examples GROUP BY a; -- b is bare", "b"),
        ("SELECT a, b FROM examples GROUP BY 1", "b"),
        ("SELECT * FROM examples GROUP BY a", "b"),
        ("SELECT at, COUNT(*) FROM examples GROUP BY date(at)", "at"),
        ("SELECT substr(a, 2), COUNT(*) FROM examples GROUP BY substr(a, 1)", "a"),
        ("SELECT a || 'X', COUNT(*) FROM examples GROUP BY a || 'x'", "a"),
        ("SELECT b AS a, COUNT(*) FROM examples GROUP BY a", "b"),
        ("SELECT SUM(a) / b FROM examples", "b"),
        ("SELECT a, MIN(b), MAX(b) FROM examples", "a"),
        ("SELECT max(a, b), COUNT(*) FROM examples GROUP BY a", "b"),
        ("SELECT a FROM examples GROUP BY a HAVING b IS NOT at", "b"),
        ("SELECT a FROM examples GROUP BY a ORDER BY at LIMIT 1", "at"),
        ("SELECT a FROM examples GROUP BY a ORDER BY at LIMIT 1, 2", "at"),
        ("SELECT a, SUM(b) OVER () FROM examples GROUP BY a", "b"),
        ("SELECT a, rank() OVER w FROM examples GROUP BY a WINDOW w AS (ORDER BY b)", "b"),
        ("SELECT n FROM (SELECT a AS k, COUNT(*) AS n FROM examples)", "a"),
        ("WITH e(x, y) AS (SELECT a, b FROM examples) SELECT x, y FROM e GROUP BY x", "y"),
        ("WITH e AS (SELECT * FROM examples) SELECT e.at, COUNT(*) FROM e", "at"),
        ("SELECT 'all', 1 UNION ALL SELECT a, COUNT(*) FROM examples", "a"),
        ("SELECT x.a FROM examples x JOIN examples y ON x.b = y.b GROUP BY y.a", "a"),
        ("SELECT value, COUNT(*) FROM examples, json_each(tags)", "value"),
        ("SELECT value, COUNT(*) FROM examples JOIN json_each(tags)", "value"),
        ("SELECT (SELECT 1 FROM examples WHERE b = e.b) FROM examples e GROUP BY a", "b"),
        ("SELECT [two words], COUNT(*) count FROM examples GROUP BY `a`", "two words"),
        ("SELECT desc, COUNT(*) day FROM examples WHERE a IS b AND b NOT GLOB 'x*'", "desc"),
        ('SELECT "group", COUNT(*) FROM examples GROUP BY a ORDER BY 2 DESC', "group"),
        ("SELECT at, COUNT(*) FROM examples NATURAL JOIN (SELECT 1 AS a)", "at"),
        ("SELECT rowid, group_concat(a) FROM examples", "rowid"),
    ],
)
def test_a_bare_column_is_refused(sql, name):
    with pytest.raises(InputError, match=f"client_sql: column '{name}' is neither .* GROUP BY"):
        check(sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT A, examples.b, COUNT(*) FROM main.examples GROUP BY B, examples.a",
        "SELECT upper(a) || b, 1, 'it''s [a]', x'0a', TRUE, 1e3 FROM examples GROUP BY a, b",
        "SELECT DATE( at ) AS day, COUNT(*) AS n FROM examples GROUP BY day HAVING n > 1",
        "SELECT DATE(at) || 'x', COUNT(*) FROM examples GROUP BY date(AT)",
        "SELECT date(at) AS day, COUNT(*) FROM examples GROUP BY day HAVING day > '2'",
        "SELECT CASE WHEN a IS NULL THEN CAST(b AS INT) END, COUNT() FROM examples GROUP BY 1",
        "SELECT a, b, COUNT(*), MAX(at) FROM examples",
        "SELECT a, MIN(at) FROM examples GROUP BY b HAVING min(at) > 0",
        "SELECT a, max(a, b), COUNT(*) OVER (), SUM(b) OVER (PARTITION BY at) FROM examples",
        "SELECT a, 1.0 * COUNT(*) / SUM(COUNT(*)) OVER () FROM examples GROUP BY a",
        "SELECT COUNT(*) FILTER (WHERE b > 1), group_concat(at ORDER BY b) FROM examples",
        "SELECT a, (SELECT COUNT(*) FROM examples) FROM examples",
        "SELECT a, (SELECT e.b || COUNT(*) FROM examples WHERE a = e.a) FROM examples e",
        "SELECT a, (SELECT b FROM examples WHERE a = e.a) FROM examples e GROUP BY a",
        "SELECT a, (SELECT b AS at FROM examples ORDER BY at) FROM examples GROUP BY a",
        "WITH t AS (SELECT COUNT(*) n FROM examples) SELECT COUNT(*) / n FROM examples, t",
        "SELECT a, COUNT(*) FROM (SELECT a FROM examples ORDER BY at DESC LIMIT 1)",
        "SELECT a, COUNT(*) FROM examples, json_each(tags) GROUP BY examples.rowid",
        "SELECT key, value ->> '$[0]', COUNT(*) FROM examples, json_each(tags) GROUP BY 1, 2",
        "SELECT *, COUNT(*) FROM (SELECT a, b FROM examples) GROUP BY 1, 2",
        "SELECT a, COUNT(*) AS b FROM examples GROUP BY a ORDER BY b DESC LIMIT 3",
        "SELECT a FROM examples GROUP BY a ORDER BY b",
        "SELECT y.a, COUNT(*) FROM examples x JOIN examples y USING (a) GROUP BY a",
        "SELECT * FROM (SELECT a FROM examples) JOIN (SELECT 1 a, 2 b) USING (a) GROUP BY 1, 2",
        "SELECT column1, COUNT(*) FROM (VALUES (1), (2)) GROUP BY column1",
        "WITH RECURSIVE n(v) AS (SELECT 1 UNION ALL SELECT v + 1 FROM n) SELECT SUM(v) FROM n",
    ],
)
def test_a_query_with_one_answer_is_accepted(sql, caplog):
    check(sql)
    assert not caplog.records


def test_a_query_that_cannot_be_checked_runs_with_a_warning(caplog):
    check("SELECT a, COUNT(*) FROM examples NOT INDEXED")
    assert "check yourself" in caplog.text


def test_a_task_is_refused_and_the_row_of_a_maximum_is_not():
    population = Clients({"k": pa.string(), "v": pa.int64()}, [[("a", 1), ("b", 5), ("c", 2)]] * 2)
    task = {"group_by": "k", "sum": "v"}
    with pytest.raises(InputError, match="'k' is neither"):
        computation(population, task | {"client_sql": "SELECT k, SUM(v) AS v FROM examples"})
    found = run(population, task | {"client_sql": "SELECT k, MAX(v) AS v FROM examples"})
    assert rows(found.result) == [("b", 10)]
