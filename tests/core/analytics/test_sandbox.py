import pyarrow as pa
import pytest

from fedbeam.core.analytics import statements
from fedbeam.core.errors import InputError
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from tests.core.analytics.harness import Clients, computation, rows, run

SCHEMA = {"country": pa.string(), "size": pa.int64()}
THREE = Clients(SCHEMA, [[("a", 10)], [("b", 10**9)], [("c", 20)]])
COUNT_TO = (
    "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < (SELECT size FROM examples))"
)


def task(sql, **keys):
    return {"client_sql": sql, "sum": "v", **keys}


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELECT 1 AS v\nFROM examples WHER x", "line 2: near"),
        ("SELECT sise AS v FROM examples", "no such column: sise; did you mean 'size'"),
        ('SELECT "sise" AS v FROM examples', "did you mean 'size'"),
        ("SELECT 1 AS v FROM data", "is called examples"),
        ("SELECT c0 AS v FROM _block", "no such table"),
        ("SELECT COUNT(*) AS v FROM sqlite_master", "but not sqlite_master"),
        ("SELECT COUNT(*) AS v FROM pragma_database_list", "not pragma_database_list|a SELECT"),
        ("SELECT COUNT(*) AS v FROM dbstat", "no such table"),
        ("DELETE FROM examples RETURNING 1 AS v", "must be a SELECT"),
        ("PRAGMA hard_heap_limit = 1", "must be a SELECT"),
        ("EXPLAIN SELECT 1 AS v", "must be a SELECT"),
        ("-- nothing", "must be a SELECT"),
        ("SELECT 1 AS v; SELECT 2 AS v", "one statement"),
        ("SELECT 1 AS v; DROP TABLE examples", "must be a SELECT"),
        ("SELECT ? AS v", "parameter"),
        ("SELECT 1 AS v\0", "client_sql"),
        ("SELECT load_extension('x') AS v", "load_extension"),
        ("SELECT total_changes() AS v", "total_changes"),
        ("SELECT unixepoch('now') AS v WHERE 0", "set analytics.now"),
        ("SELECT unixepoch() AS v", "set analytics.now"),
        ("SELECT 1 AS v, CURRENT_DATE", "set analytics.now"),
        ("SELECT unixepoch(1, 'localtime') AS v", "time zone"),
        ("SELECT 1 AS w", "analytics.sum: .* no column 'v'"),
        ("SELECT 1 AS v, 2 AS V", "2 columns named"),
        ("SELECT country AS v FROM examples", "must hold numbers"),
        ("SELECT country || '' AS v FROM examples", "must hold numbers"),
        ("SELECT CAST(x'ff' AS TEXT) AS v", "not UTF-8"),
        ("SELECT json_extract(country, '$.a') AS v FROM examples", "none of 3.*malformed JSON"),
    ],
)
def test_a_mistake_is_reported_before_the_job(sql, cause):
    with pytest.raises(InputError, match=cause):
        computation(THREE, task(sql))


@pytest.mark.parametrize("sql", ["ATTACH '{}' AS other", "VACUUM INTO '{}'"])
def test_no_file_is_reached(sql, tmp_path):
    with pytest.raises(InputError, match="must be a SELECT"):
        computation(THREE, task(sql.format(tmp_path / "out.db")))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("sql", "keys", "cause"),
    [
        (f"{COUNT_TO} SELECT COUNT(*) AS v FROM n", {}, "5,001,000 steps"),
        (f"{COUNT_TO} SELECT 1 AS v FROM n", {"max_steps": 9999}, "9,999 steps"),
        (f"{COUNT_TO} SELECT 1 AS v, zeroblob(9999) FROM n", {"max_memory_mb": 2}, "2 MB"),
        (
            f"{COUNT_TO} SELECT 1 AS v FROM n ORDER BY zeroblob(9999) || i",
            {"max_memory_mb": 2},
            "2 MB",
        ),
        ("SELECT length(hex(zeroblob(size))) / 2 AS v FROM examples", {}, "in one value"),
        ("SELECT length(randomblob(size)) AS v FROM examples", {}, "in one value"),
        ("SELECT iif(size > 99, json('{'), size) AS v FROM examples", {}, "malformed JSON"),
    ],
)
def test_a_client_that_fails_is_a_row_and_adds_nothing(sql, keys, cause):
    found = run(THREE, task(sql, **keys))
    assert found.outcomes.succeeded.tolist() == [True, False, True]
    assert found.outcomes.status[1] == FLRunnerResult.EXAMPLE_ITERATOR_ERROR
    assert cause in found.outcomes.messages[1]
    assert found.outcomes.example_count.tolist() == [1, 0, 1]
    assert rows(found.result) == [(30,)]


def test_the_work_limit_does_not_depend_on_other_clients():
    sizes = [*range(1, 120), *range(120, 0, -1)]
    population = Clients(SCHEMA, [[("a", size)] for size in sizes])
    found = run(population, task(f"{COUNT_TO} SELECT COUNT(*) AS v FROM n", max_steps=1000))
    passed = found.outcomes.succeeded.tolist()
    largest = max(size for size, ok in zip(sizes, passed, strict=True) if ok)
    assert 10 < largest < 110
    assert passed == [size <= largest for size in sizes]
    assert rows(found.result) == [(sum(size for size in sizes if size <= largest),)]


@pytest.mark.parametrize("max_steps", range(10, 40, 3))
def test_an_interruption_at_any_step_neither_doubles_nor_keeps_rows(max_steps):
    sizes = [1, 2, 3] * 20
    population = Clients(SCHEMA, [[("a", 1)] * size for size in sizes])
    found = run(population, task("SELECT size AS v FROM examples", max_steps=max_steps))
    assert sum(found.result["v"].to_pylist()) == found.outcomes.example_count.sum()


def test_a_query_that_runs_away_on_a_large_population_is_refused_at_once():
    sql = "WITH RECURSIVE n(v) AS (SELECT 1 UNION ALL SELECT v FROM n) SELECT SUM(v) AS v FROM n"
    with pytest.raises(InputError, match=r"ran on none of \d+ clients: .* limit of 1,000 steps"):
        run(
            Clients(SCHEMA, [[("a", 1)]] * 1001), {"client_sql": sql, "sum": "v", "max_steps": 1000}
        )


def test_large_uploads_are_taken_in_pieces(monkeypatch):
    monkeypatch.setattr(statements, "_UPLOAD_BYTES_AT_ONCE", 0)
    monkeypatch.setattr(statements, "_ROWS_AT_ONCE", 2)
    clients = [[("a", 1), ("b", 2), ("a", 3)], [], [("b", 4)], [("c", 5)] * 3]
    sql = "SELECT country, size + 0 AS v FROM examples"
    found = run(Clients(SCHEMA, clients), task(sql, group_by="country"))
    assert rows(found.result) == [("a", 4), ("b", 6), ("c", 15)]


def test_random_follows_the_seed_and_the_client():
    keys = task("SELECT random() AS k, randomblob(4) AS b, 1 AS v", group_by=["k", "b"])
    once = run(THREE, keys).result
    assert once.num_rows == 3
    assert run(THREE, keys, cuts=[1, 2]).result == once
    assert run(THREE, keys, seed=1).result != once


def test_the_clock_is_the_tasks():
    sql = "SELECT datetime('now') AS k, CURRENT_DATE AS d, 1 AS v"
    found = run(THREE, task(sql, group_by=["k", "d"], now="2025-01-31T01:30:00+02:00"))
    assert rows(found.result) == [("2025-01-30 23:30:00", "2025-01-30", 3)]


def test_a_columns_name_stays_text():
    name = 'x"); DROP TABLE examples; --'
    sql = 'SELECT "x""); DROP TABLE examples; --" + "_rowid_" AS v FROM examples'
    population = Clients({name: pa.int64(), "_rowid_": pa.int64()}, [[(1, 50)], [(2, 60)]])
    assert rows(run(population, task(sql)).result) == [(113,)]
