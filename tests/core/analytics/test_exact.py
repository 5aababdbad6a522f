import datetime
import decimal
import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbeam.core.analytics import simple, sqlite_values
from fedbeam.core.analytics.query import prepare
from fedbeam.core.errors import InputError, RunError
from fedbeam.protos.task_analytics_pb2 import Analytics
from tests.core.analytics.harness import Clients, rows, run, sqlite

SCHEMA = {"t": pa.string(), "b": pa.binary(), "f": pa.float64(), "i": pa.int64(), "x": pa.float64()}
DECLARATION = "t TEXT, b BLOB, f REAL, i INTEGER, x REAL"
NUMBERS = {"k": pa.string(), "v": pa.int64()}
BY_K = {"client_sql": "SELECT k, v FROM examples", "group_by": "k", "sum": "v"}


def populations(integers, numbers):
    row = st.tuples(
        st.sampled_from([None, "", "a", "A", "é", "1", "a\0b"]),
        st.sampled_from([None, b"", b"\xff", b"\0"]),
        st.sampled_from([None, 0.0, -0.0, 1.5, np.nan, np.inf]),
        st.none() | integers,
        st.none() | numbers,
    )
    return st.lists(st.lists(row, max_size=8), min_size=1, max_size=6)


SMALL = populations(st.integers(-(2**55), 2**55), st.integers(-99, 99).map(lambda n: n / 4))
KEYS = st.lists(st.sampled_from("tbfi"), min_size=1, max_size=3, unique=True)


@given(SMALL, KEYS, st.sampled_from(["", "WHERE 1"]), st.data())
@settings(max_examples=60)
def test_the_answer_is_that_of_a_central_query(clients, keys, where, data):
    listed = ", ".join(keys)
    sql = f"SELECT {listed}, COUNT(*) AS n, SUM(i) AS si, SUM(x) AS sx FROM examples {where} "
    sql += f"GROUP BY {listed}"
    cuts = data.draw(st.lists(st.integers(0, len(clients))))
    task = {"client_sql": sql, "group_by": keys, "sum": ["n", "si", "sx"]}
    order = ", ".join(f"{key} NULLS LAST" for key in keys)
    central = sqlite(DECLARATION, itertools.chain(*clients), f"{sql} ORDER BY {order}")
    assert rows(run(Clients(SCHEMA, clients), task, cuts).result) == central


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT t AS k, i AS v FROM examples WHERE x > (SELECT AVG(x) FROM examples)",
        "WITH e AS (SELECT * FROM examples) SELECT t AS k, (SELECT COUNT(*) FROM e) AS v FROM e",
        "SELECT t AS k, ROW_NUMBER() OVER (ORDER BY x, rowid) AS v FROM examples",
        "SELECT t AS k, rowid AS v FROM main.examples LIMIT 2; -- the first two",
        "SELECT 'all' AS k, COUNT(*) + 1 AS v FROM examples",
        "SELECT a.t AS k, 1 AS v FROM examples a JOIN examples c USING (b)",
        "SELECT DISTINCT t AS k, 1 AS v FROM examples",
        "SELECT 'k' AS k, value AS v FROM json_each('[1, 2]'), examples",
    ],
)
@given(clients=SMALL)
@settings(max_examples=8)
def test_a_client_sees_its_own_rows_only(sql, clients):
    uploads = [row for examples in clients for row in sqlite(DECLARATION, examples, sql)]
    expected = sqlite(
        "k, v", uploads, "SELECT k, SUM(v) FROM examples GROUP BY k ORDER BY k NULLS LAST"
    )
    assert rows(run(Clients(SCHEMA, clients), BY_K | {"client_sql": sql}).result) == expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT t, f, COUNT(*), count(x) AS n, SUM(i), SUM( x ), 1 FROM examples GROUP BY f, T",
        "select sum(x), sum(i), count(b)\nfrom examples;",
        "SELECT SUM(x) FROM examples GROUP BY b",
        "SELECT b, f, i, 007 FROM examples",
    ],
)
@given(clients=populations(st.integers(-(2**59), 2**59), st.floats() | st.floats(-9, 9)))
@settings(max_examples=40)
def test_the_vectorised_path_gives_sqlites_rows(sql, clients):
    population = Clients(SCHEMA, clients)
    block = population.read(np.arange(len(clients)), list(SCHEMA))
    columns = {name: sqlite_values.to_sqlite(block.table[name], name) for name in SCHEMA}
    outputs, owners = simple.run(
        prepare(sql, "", population.schema, Analytics()), columns, block.offsets, True
    )
    found = zip(owners.tolist(), *(output.to_pylist() for output in outputs), strict=True)
    expected = [
        (c, *row) for c, each in enumerate(clients) for row in sqlite(DECLARATION, each, sql)
    ]
    assert list(found) == expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT t, i FROM examples GROUP BY t",
        "SELECT i AS t, COUNT(*) FROM examples GROUP BY t",
        "SELECT t, COUNT(*) FROM examples GROUP BY 1",
        "SELECT SUM(t) FROM examples",
        "SELECT COUNT(DISTINCT t) FROM examples",
        "SELECT t FROM examples GROUP BY t LIMIT 1",
        "SELECT t FROM examples UNION SELECT t FROM examples",
        "SELECT * FROM examples",
        "SELECT SUM(i) FROM examples",
    ],
)
def test_the_vectorised_path_leaves_the_rest_to_sqlite(sql):
    table = Clients(SCHEMA, [[("a", b"", 1.0, 2**62, 1.0)] * 2]).tables[0]
    query = prepare(sql, "", table.schema, Analytics())
    assert (
        simple.run(query, {name: table[name] for name in SCHEMA}, np.array([0, 2]), False) is None
    )


def test_integer_sums_are_exact_in_any_order():
    clients = [[("a", value)] for value in (2**63 - 1, 2**63 - 1, -(2**63), -2)]
    assert rows(run(Clients(NUMBERS, clients), BY_K, [1, 2]).result) == [("a", 2**63 - 4)]


def test_overflow_is_an_error():
    with pytest.raises(RunError, match=f"'v' overflows int64: it comes to {2**63}"):
        run(Clients(NUMBERS, [[("a", 2**62)]] * 2), BY_K)


@pytest.mark.parametrize(
    "key",
    [
        pa.scalar(datetime.date(2024, 2, 29)),
        pa.scalar(datetime.datetime(2024, 2, 29, 1, 2, 3, 400)),
        pa.scalar(1_700_000_000_000, pa.timestamp("ms", "Asia/Tokyo")),
        pa.scalar(True),
    ],
)
def test_keys_come_back_in_their_own_type(key):
    population = Clients({"k": key.type, "v": pa.int8()}, [[(key.as_py(), 1), (None, 2)]] * 2)
    result = run(population, BY_K).result
    assert result.schema == pa.schema({"k": key.type, "v": pa.int64()})
    assert rows(result) == [(key.as_py(), 2), (None, 4)]


def test_dates_decimals_and_lists_work_in_sql():
    schema = {"at": pa.timestamp("us"), "price": pa.decimal128(5, 2), "tags": pa.list_(pa.string())}
    row = datetime.datetime(2024, 2, 29, 23), decimal.Decimal("1.25"), ["x", "é"]
    sql = """SELECT date(at, '+1 hour') || value AS k, price AS v FROM examples, json_each(tags)
             WHERE at = '2024-02-29 23:00:00'"""
    result = run(Clients(schema, [[row]]), BY_K | {"client_sql": sql}).result
    assert rows(result) == [("2024-03-01x", 1.25), ("2024-03-01é", 1.25)]


def test_a_union_may_add_text_to_a_column_of_dates():
    population = Clients({"k": pa.date32(), "v": pa.int64()}, [[(datetime.date(2024, 1, 1), 1)]])
    sql = "SELECT k, v FROM examples UNION ALL SELECT 'total', 5"
    assert rows(run(population, BY_K | {"client_sql": sql}).result) == [
        ("2024-01-01", 1),
        ("total", 5),
    ]


@pytest.mark.parametrize("cuts", [(), (1,)])
def test_integers_and_floats_mix_but_text_and_numbers_do_not(cuts):
    population = Clients(NUMBERS, [[("a", 1)], [("b", 2)]])
    sql = "SELECT iif(v = 1, 1, {}) AS k, iif(v = 1, 1, 0.5) AS v FROM examples"
    assert rows(run(population, BY_K | {"client_sql": sql.format("1.0")}, cuts).result) == [
        (1, 1.5)
    ]
    with pytest.raises(InputError, match="'k' holds both numbers and text"):
        run(population, BY_K | {"client_sql": sql.format("'many'")}, cuts)


def test_the_minimum_counts_clients_and_not_rows():
    clients = [[("one", 1)] * 5 + [("two", 1)], [("two", 1)]]
    found = run(Clients(NUMBERS, clients), BY_K | {"min_clients": 2}, [1])
    assert rows(found.result) == [("two", 2)]
    assert rows(found.exact) == [("one", 5), ("two", 2)]


def test_an_exact_quantile_stands_beside_sums():
    clients = [[("a", value)] for value in (5, None, 1, 9, 7)]
    quantiles = [{"column": "v"}, {"column": "v", "quantile": 0.975}]
    task = {"client_sql": "SELECT v FROM examples", "sum": "v", "quantiles": quantiles}
    result = run(Clients(NUMBERS, clients), task, [2]).result
    assert result.to_pylist() == [{"v": 22, "v_p50": 7, "v_p97.5": 9}]
