"""Headers, separators, quotes and compression: each file is read rightly, or refused by cause."""

import bz2
import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbeam.core.errors import InputError
from fedbeam.core.stores.readers import csv_files
from fedbeam.protos.task_data_pb2 import Data
from tests.core.stores.support import build, columns, write

ONE_CLIENT = {"by_file": True}


def read(tmp_path, content, name="a.csv", partition=ONE_CLIENT, **data):
    return columns(build(tmp_path, write(tmp_path / name, content), partition, **data))


@pytest.mark.parametrize(
    "content",
    ["7,0.5\n8,1.5\n", "ann,3\nbob,4\n", "2024-01-02,NA\n2024-01-03,4\n", "0,1\n1,0\n", "1,2"],
)
def test_a_file_without_a_header_is_refused_until_its_columns_are_named(tmp_path, content):
    with pytest.raises(InputError, match=r"a\.csv seems to have no header.*data\.columns"):
        read(tmp_path, content)
    found = read(tmp_path, content, columns=["a", "b"], types={"a": "text"})
    assert found["a"] == [line.split(",")[0] for line in content.split()]


def test_named_columns_keep_a_sparse_first_row_and_skip_their_own_header(tmp_path):
    expected = {"id": [1, 2], "x": [None, 5], "y": [None, 6]}
    for header in "", "id,x,y\n", ",x,y\n":
        assert read(tmp_path, header + "1,,\n2,5,6\n", columns=list(expected)) == expected
    assert read(tmp_path, "y,id,x\n,1,\n6,2,5\n", columns=list(expected)) == expected
    for names in ["a"], ["a", "b", "c"]:
        with pytest.raises(InputError, match=f"2 fields and data.columns has {len(names)}"):
            read(tmp_path, "1,2\n", columns=names)


@pytest.mark.parametrize(
    ("header", "partition"),
    [("0,1,2", ONE_CLIENT), ("id,2019,2020", ONE_CLIENT), ("user,1,2", {"column": "user"})],
)
def test_a_header_may_have_numbers_for_names(tmp_path, header, partition):
    first = "ann" if "user" in header else "4"
    assert list(read(tmp_path, f"{header}\n{first},5,6\n", partition=partition)) == header.split(
        ","
    )


@pytest.mark.parametrize(
    ("mark", "key"), [("::", "::"), (" ", "space"), ("\x01", "\x01"), ("^", "^"), (":", ":")]
)
def test_another_separator_is_asked_for_and_then_used(tmp_path, mark, key):
    content = "x,y\n1,a\n2,b\n".replace(",", mark)
    with pytest.raises(InputError, match=r"set data\.separator"):
        read(tmp_path, content)
    assert read(tmp_path, content, separator=key) == {"x": [1, 2], "y": ["a", "b"]}


@pytest.mark.parametrize(
    ("separator", "cell"),
    [
        ("\t", "a, b, c, d"),
        (",", "a|b|c|d|e"),
        (",", "a;b;c;d"),
        (";", "1, 2, 3 or 4"),
        ("|", "a,b"),
    ],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_mark_within_cells_is_not_taken_for_the_separator(tmp_path, separator, cell, rows):
    content = f"n{separator}text\n" + f"1{separator}{cell}\n" * rows
    assert read(tmp_path, content) == {"n": [1] * rows, "text": [cell] * rows}


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("texts", [['"So', "it", 'goes"'], ['"So" he said', "x"], ['"Open', "x"]])
def test_bare_quotes_swallow_no_rows(tmp_path, separator, texts):
    content = "".join(f"{n}{separator}{text}\n" for n, text in [("n", "text"), *enumerate(texts)])
    with pytest.raises(InputError, match=r"data\.quote to none"):
        read(tmp_path, content)
    assert read(tmp_path, content, quote="none")["text"] == texts


def test_a_header_that_leaves_names_out_is_not_taken_for_a_title(tmp_path):
    assert read(tmp_path, "id,,,y\n1,0,0,5\n2,0,0,6\n") == {"id": [1, 2], "y": [5, 6]}
    as_r_writes = '"id"\t"y"\n"1"\t"a"\t5\n'
    with pytest.raises(InputError, match=r"row 1 has 3 fields .* give all in data\.columns"):
        read(tmp_path, as_r_writes)
    found = read(tmp_path, as_r_writes, columns=["row", "id", "y"])
    assert found == {"row": [1], "id": ["a"], "y": [5]}


def test_an_array_that_numpy_abridged_is_not_taken_for_text(tmp_path):
    with pytest.raises(InputError, match=r"column 'x': .*row 1.* NumPy printed"):
        read(tmp_path, f'n,x\n1,"{np.linspace(-1, 1, 2000)}"\n')


def test_quotes_of_each_kind_are_read(tmp_path):
    assert read(tmp_path, 'n,t\n1,"a\n2,b"\n', quote="double") == {"n": [1], "t": ["a\n2,b"]}
    assert read(tmp_path, "n,t\n1,' a, b'\n", quote="single") == {"n": [1], "t": [" a, b"]}
    spark = "n,t\n" + "1,x\n" * 30_000 + '2,"say \\"hi\\", \\\\"\n'
    assert read(tmp_path, spark, escape="backslash")["t"][-1] == 'say "hi", \\'
    with pytest.raises(InputError, match=r"data\.escape to backslash"):
        read(tmp_path, spark)


def test_spaces_stay_within_quotes_and_in_declared_text(tmp_path):
    found = read(tmp_path, 'n,t\n" 1 "," a "\n 2 , b \n3," "\n4,"\n"\n5, " c"\n')
    assert found == {"n": [1, 2, 3, 4, 5], "t": [" a ", "b", " ", "\n", " c"]}
    assert read(tmp_path, "n,t\n1,a \n2, \n", types={"t": "text"})["t"] == ["a ", " "]
    assert read(tmp_path, "n, t\n1, 007\n", types={"t": "text"})["t"] == ["007"]


@settings(max_examples=300, deadline=None)
@given(
    st.lists(st.tuples(*[st.text(' a",\t\n', min_size=1, max_size=5)] * 2), min_size=1, max_size=3),
    st.sampled_from(",\t"),
)
def test_whatever_pythons_csv_quotes_comes_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows([("x", "y"), *rows])
    path = write(tmp_path_factory.getbasetemp() / "quoted.csv", text.getvalue())
    table = pa.concat_tables(csv_files.read_csv(str(path), Data(quote="double")))
    assert list(zip(*table.to_pydict().values(), strict=True)) == rows


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lambda b: pa.compress(b, "zstd", asbytes=True), bytes]
)
@pytest.mark.parametrize("name", ["000000000000", "a.csv", "a.csv.gz"])
def test_compression_is_known_by_content(tmp_path, pack, name):
    assert read(tmp_path, pack(b"x\n1\n2\n"), name, format="csv") == {"x": [1, 2]}


@pytest.mark.parametrize(("content", "cause"), [({"x": [1]}, "Parquet"), (b"PK\3\4\xff", "Excel")])
def test_a_file_of_another_format_is_named_for_what_it_is(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"is not text but .*{cause}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", {"columns": ["x"]}, "data.columns has no effect without CSV"),
        ("a.csv", {"separator": "comma"}, "data.separator must be"),
        ("a.csv", {"columns": ["x", "x"]}, "'x' appears twice"),
        ("a.csv", {"quote": "none", "escape": "backslash"}, "data.escape has no effect"),
    ],
)
def test_a_wrong_key_is_refused(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "x\n1\n", name, **data)


def test_a_single_column_keeps_a_value_that_equals_its_name(tmp_path):
    assert read(tmp_path, "word\nhello\nword\nthere\n") == {"word": ["hello", "word", "there"]}
