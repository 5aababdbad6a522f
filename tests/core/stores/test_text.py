"""CSV and JSON Lines as people save them."""

import datetime
import gzip
import json
import re
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbeam.core.errors import InputError
from fedbeam.core.stores.readers import text_files, text_readings
from fedbeam.core.stores.readers.formats import peek_schema
from fedbeam.core.stores.schemas import find_column
from fedbeam.core.stores.sharding import pieces
from fedbeam.core.task.reading import load_task
from tests.core.stores.support import build, by_client, task

USER = {"column": "user"}
CLEAN = "user,x,day\n7,1234.5,2024-01-15\n007,,2024-02-03\n7,-2,2024-12-25\n"
DAYS = [datetime.date(2024, 1, 15), datetime.date(2024, 12, 25), datetime.date(2024, 2, 3)]


def shard_text(tmp_path, content, name="a.csv", **data):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return build(tmp_path, tmp_path / name, USER, **data)


def column(tmp_path, cells, separator=",", **data):
    lines = [f"user{separator}v", *(f'u{separator}"{cell}"' for cell in cells)]
    return by_client(shard_text(tmp_path, "\n".join(lines), **data), "v")["u"]


@pytest.mark.parametrize(
    ("content", "data"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n", 2), {}),
        ("My export\n\n" + CLEAN + ",,\n\n", {}),
        ("Export,,\n,,\n" + CLEAN.replace(",,", ",NA,"), {}),
        (CLEAN.replace(",", " \t").replace("user", "User").replace("day", "DAY"), {}),
        (CLEAN.replace("\n", ",\n").replace("007", "user,x,day,\n007"), {}),
        ("sep=;\nuser;x;day\n7;1.234,5;15.01.2024\n007;;3.2.2024\n7;-2;25.12.2024\n", {}),
        ('user,x,day\n7,"1,234.5",1/15/24\n007,,2/3/24\n7,\u22122,12/25/24', {}),
        (",user,x,day\n0,7,1234.5,15 Jan 2024\n1,007,,2024/02/03\n2,7,-2,25-Dec-24\n", {}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "it's [a] *.csv.gz"}),
        (CLEAN, {"name": "export", "format": "csv"}),
        (
            '{"user": 7, "x": 1234.5, "day": "2024-01-15"}\n\n'
            '{"day": "2024-02-03", "user": "007"}\n'
            '{"user": "7", "x": "-2", "day": "2024-12-25"}',
            {"name": "a.jsonl"},
        ),
    ],
)
def test_variants_give_the_clean_files_result(tmp_path, content, data):
    store = shard_text(tmp_path, content, **data)
    assert by_client(store, "x") == {"7": [1234.5, -2], "007": [None]}
    assert store.read([0, 1], [find_column(store.schema, "day", "")]).table[0].to_pylist() == DAYS


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "+2", "n/a"], [1, 2, None]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1e3", "-inf"], [1000.0, float("-inf")]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1,5", "1 000"], [1.5, 1000.0]),
        (["TRUE", "false"], [True, False]),
        (["02134", "94110"], ["02134", "94110"]),
        (["9223372036854775807"], [2**63 - 1]),
        (["12345678901234567890", "1"], ["12345678901234567890", "1"]),
        (["NA", "DE", ""], ["NA", "DE", None]),
        (["a, b\nc", 'say ""hi""'], ["a, b\nc", 'say "hi"']),
        (["2024-01-02T03:00:00+01:00"], [datetime.datetime(2024, 1, 2, 2)]),
        (["1/13/2024 3:04 PM"], [datetime.datetime(2024, 1, 13, 15, 4)]),
    ],
)
def test_a_column_gets_the_narrowest_type_that_fits(tmp_path, cells, expected):
    assert repr(column(tmp_path, cells)) == repr(expected)


@pytest.mark.parametrize(
    ("cells", "separator", "message", "setting", "expected"),
    [
        (["1.234"], ";", "'1.234' .*row 1.* data.decimal", {"decimal": "comma"}, [1234]),
        (["2", "1,234"], ",", "'1,234' .*row 2.* data.decimal", {"decimal": "comma"}, [2, 1.234]),
        (["03/02/2024"], ",", "data.date_order", {"date_order": "day_first"}, DAYS[2:]),
        (["1", "2.5", "x"], ",", "'x' .*row 3", {"types": {"V": "text"}}, ["1", "2.5", "x"]),
        (["$1", "$2"], ",", "'.1' .*row 1", {"types": {"v": "text"}}, ["$1", "$2"]),
        (["2024-02-30"], ",", "'2024-02-30'", {"types": {"v": "text"}}, ["2024-02-30"]),
    ],
)
def test_a_doubtful_column_is_an_error_when_it_is_used(
    tmp_path, cells, separator, message, setting, expected
):
    with pytest.raises(InputError, match=message):
        column(tmp_path, cells, separator)
    assert build(tmp_path, tmp_path / "a.csv", USER).read([0], ["user"]).table.num_rows
    assert column(tmp_path, cells, separator, **setting) == expected


def test_a_spreadsheets_serial_dates_are_never_taken_for_numbers_in_silence(tmp_path):
    content = (
        'user,Order Date,day,salary,days\nu,45306,"45306,75",45306,45306\nu,NA,45651,45651,45651'
    )
    store = shard_text(tmp_path, content)
    with pytest.raises(InputError, match=r"'45306' \(.*row 1\).* to date, or else to integer"):
        store.read([0], ["Order Date"])
    with pytest.raises(InputError, match=r"data\.types\.day to timestamp, or else to number"):
        store.read([0], ["day"])
    assert by_client(store, "salary") == by_client(store, "days") == {"u": [45306, 45651]}

    store = shard_text(tmp_path, content, types={"order date": "date", "day": "timestamp"})
    assert by_client(store, "Order Date") == {"u": [DAYS[0], None]}
    times = [datetime.datetime(2024, 1, 15, 18), datetime.datetime(2024, 12, 25)]
    assert by_client(store, "day") == {"u": times}
    store = shard_text(tmp_path, content, types={"order date": "integer"})
    assert by_client(store, "Order Date") == {"u": [45306, None]}


@given(st.lists(st.none() | st.text("0019.,- e/", max_size=7), max_size=12), st.integers(0, 3))
def test_forms_answer_a_pattern_as_the_cells_themselves_do(cells, skip):
    forms, cells = text_readings.Cells(pa.array(cells, pa.string())[skip:]), cells[skip:]
    rows = [row for row, cell in enumerate(cells) if cell not in (None, "", "-")]
    patterns = [f"^({reading.pattern})$" for reading in text_readings.READINGS]
    for pattern in *patterns, text_readings.CODE, text_readings.LOOKS_TYPED:
        matches = [row for row in rows if re.search(pattern, cells[row])]
        assert forms.count(pattern) == len(matches)
        assert forms.first(pattern) == min(matches, default=None)
        assert forms.first(pattern, False) == min(set(rows) - set(matches), default=None)


def test_one_column_settles_anothers_convention(tmp_path):
    store = shard_text(tmp_path, "user;a;b;c;d\nu;1.234;0,5;03/02/2024;15/01/2024\n")
    assert store.read([0], ["a", "c"]).table.to_pylist() == [{"a": 1234, "c": DAYS[2]}]


def test_a_type_may_change_late_or_in_another_file(tmp_path):
    rows = "".join(f"{n % 3},{n},{n},\n" for n in range(60_000))
    store = shard_text(tmp_path, f'user,a,b,c\n{rows}0,0.5,oops,"x, y"\n')
    assert by_client(store, "a")["0"][-2:] == [59_997, 0.5]
    assert by_client(store, "c")["0"][-2:] == [None, "x, y"]
    with pytest.raises(InputError, match=r"'oops' \(.*a.csv, row 60,001\)"):
        find_column(store.schema, "b", "model.features")

    (tmp_path / "1.csv").write_text("user,a,b\nu,1,1\n")
    (tmp_path / "2.csv").write_text("B;USER;A\nx;u;2,5\ny;u;3\n")
    store = build(tmp_path, tmp_path / "[12].csv", USER)
    assert store.read([0], ["a", "b"]).table.to_pydict() == {"a": [1, 2.5, 3], "b": ["1", "x", "y"]}


def test_json_keeps_lists_flattens_objects_and_allows_sparse_keys(tmp_path):
    (tmp_path / "1.jsonl").write_text('{"user": 123456789012345678901, "x": [1, 2], "n": null}\n')
    (tmp_path / "2.jsonl").write_text(json.dumps({"user": 1, "x": [0.5], "n": 2, "at": {"km": 3}}))
    store = build(tmp_path, tmp_path / "*.jsonl", USER)
    assert store.read([0, 1], store.schema.names).table.to_pylist() == [
        {"user": "1", "x": [0.5], "n": 2, "at.km": 3},
        {"user": "123456789012345678901", "x": [1, 2], "n": None, "at.km": None},
    ]


@pytest.mark.parametrize(
    ("content", "data", "message"),
    [
        (CLEAN + ",1,2024-01-01\n", {}, "a.csv, row 4 has no value in 'user'"),
        (CLEAN + "8,1", {}, "row 4 has 2 fields and the header has 3"),
        (CLEAN + "8,1,5,2024-01-01\n", {}, "row 4 has 4 fields"),
        (CLEAN + '8,1,"2024', {}, "a.csv is cut short within quotes"),
        (CLEAN * 9000 + '"8,1,2024\n' + CLEAN, {}, "stray quote, near line 36,00"),
        ("".join(f'{{"k{n}": 1}}\n' for n in range(5001)), {"name": "a.json"}, "limit of 5,000"),
        (
            '{"a": ' + "[" * 9000 + "]" * 9000 + "}",
            {"name": "a.json"},
            "too deeply|recursion depth",
        ),
        (CLEAN + "Total,1232.5,\n", {}, "row 4, 'Total', is a total"),
        ("user,x,x\n1,2,3\n", {}, "'x' appears twice"),
        ("user,x\n", {}, "no examples in .*a.csv"),
        ("", {}, "no examples"),
        ("usr,x\n1,2\n", {}, "no column 'user'; did you mean 'usr'"),
        ("user\nZürich\n".encode("cp1252"), {}, "not utf-8 text: set data.encoding"),
        (
            gzip.compress(CLEAN.encode(), mtime=0)[:-12],
            {"name": "a.csv.gz"},
            "cannot read .*a.csv.gz",
        ),
        (CLEAN, {"types": {"x": "integer"}}, "data.types.x is integer, .*'1234.5'"),
        (CLEAN, {"types": {"xx": "text"}}, "data.types: the data has no column 'xx'"),
        (CLEAN, {"types": {"x": "numbr"}}, "did you mean 'number'"),
        (CLEAN, {"encoding": "klingon"}, "unknown encoding"),
        ('{"user": 1}\n{"user": 2', {"name": "a.jsonl"}, "line 2 is not a JSON object"),
        ('{"user": 1}\n[2]\n', {"name": "a.jsonl"}, "line 2 is not a JSON object"),
        (
            '{"user": 1, "x": 1}\n{"user": 2, "X": 1}',
            {"name": "a.jsonl"},
            "more than one letter case",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_faulty_file_is_refused_by_name(tmp_path, content, data, message):
    with pytest.raises(InputError, match=message):
        shard_text(tmp_path, content, **data)


def test_a_quick_look_agrees_with_the_store(tmp_path):
    store = shard_text(tmp_path, CLEAN)
    assert peek_schema(load_task(task(tmp_path / "a.csv", USER)).data) == store.schema
    assert peek_schema(load_task(task(store=store.path)).data) == store.schema


def test_duckdb_fetches_no_extensions():
    query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    assert text_files.connect().execute(query).fetchall() == [("false",), ("false",)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["[1, 2]", "[]", "", "[-3]"], [[1, 2], [], None, [-3]]),
        (["[1,2]", "[ 0.5  1.\n 2e1 ]"], [[1.0, 2.0], [0.5, 1.0, 20.0]]),
        (["[1,5 2,5]"], ["[1,5 2,5]"]),
        (["[1]", "[see above]"], ["[1]", "[see above]"]),
    ],
)
def test_printed_lists_of_numbers_are_lists(tmp_path, cells, expected):
    assert repr(column(tmp_path, cells)) == repr(expected)


def test_shares_that_are_read_side_by_side_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000)
    for number in range(6):
        rows = range(400 * number, 400 * number + 400)
        (tmp_path / f"{number}.csv").write_text("user,v\n" + "".join(f"u,{v}.5\n" for v in rows))
    store = build(tmp_path, tmp_path / "*.csv", USER)
    assert by_client(store, "v")["u"] == [v + 0.5 for v in range(2400)]


def test_many_short_rows_under_a_wide_header_are_refused_in_little_memory(tmp_path):
    header = ",".join(["user", *(f"c{n}" for n in range(499))])
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="row 2 has 2 fields"):
            shard_text(tmp_path, f"{header}\na{',1' * 499}\n" + "a,1\n" * 100_000)
        assert tracemalloc.get_traced_memory()[1] < 60e6  # A byte for each padded cell is 50 MB.
    finally:
        tracemalloc.stop()
