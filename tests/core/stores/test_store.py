import concurrent.futures
import pathlib
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbeam.core.contracts import arrays
from fedbeam.core.contracts.population import RECORD
from fedbeam.core.errors import InputError, RunError
from fedbeam.core.stores import ids, pages
from fedbeam.core.stores import store as store_module
from fedbeam.core.stores.schemas import find_column
from fedbeam.core.stores.store import Store
from fedbeam.core.stores.writing import write_store
from tests.core.stores.support import by_client, example

COUNTS = [0, 1, 5, 3000, 2, 0, 40, 9000, *[7] * 200]


def values_of(client):
    return [client * 10_000 + row for row in range(COUNTS[client])]


def make(folder):
    tables = {str(i): pa.table({"n": pa.array(values_of(i), "int64")}) for i in range(len(COUNTS))}
    return write_store(folder, tables)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make(tmp_path_factory.mktemp("store"))


@given(st.lists(st.integers(0, len(COUNTS) - 1), max_size=30), st.sampled_from([1000, 1 << 24]))
def test_any_clients_are_read_in_the_order_asked(store, clients, bytes_at_once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store_module, "_BYTES_AT_ONCE", bytes_at_once)
        rows = store.read(np.array(clients), ["n"])
    assert rows.table["n"].to_pylist() == [n for client in clients for n in values_of(client)]
    assert np.diff(rows.offsets).tolist() == [COUNTS[client] for client in clients]


def test_threads_read_side_by_side(store):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        tables = pool.map(lambda client: store.read([client], ["n"]).table, range(40))
    assert [table["n"].to_pylist() for table in tables] == list(map(values_of, range(40)))


def test_a_cohort_reads_little_but_itself(store, monkeypatch):
    fetched, fetch = [], pages.fetch
    monkeypatch.setattr(pages, "fetch", lambda some: fetched.extend(some) or fetch(some))
    store.read([2, 100], ["n"])
    assert sum(page.length for page in fetched) < 10_000 < store.sizes.sum() / 10


@pytest.mark.parametrize("most", [5, 1 << 20])
def test_equal_keys_keep_their_order(most):
    keys = np.random.default_rng(0).choice([0, 3, most], 1000)
    assert arrays.stable_order(keys).tolist() == sorted(range(1000), key=keys.__getitem__)


def test_it_pickles_and_describes_itself(store):
    about = pickle.loads(pickle.dumps(store)).describe()
    assert (about["clients"], about["empty_clients"]) == (len(COUNTS), 2)
    assert (about["examples"], about["columns"]) == (sum(COUNTS), {"n": "int64"})


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_page_is_an_error_and_never_a_failed_client(tmp_path, damage):
    store = make(tmp_path)
    [part] = pathlib.Path(store.path).glob("*.arrows")
    content = bytearray(part.read_bytes())
    content[-100] ^= 1
    part.write_bytes(content if damage == "flip" else content[:-100])
    with pytest.raises(RunError, match=f"{part.name} is missing or damaged"):
        store.read(np.arange(len(store)), ["n"])
    assert store.read([2], ["n"]).table["n"].to_pylist() == values_of(2)
    with pytest.raises(RunError, match="damaged"):
        next(iter(store.provider(len(COUNTS) - 1).make_dataset(b"")))


def test_a_missing_part_and_a_damaged_index_are_errors(tmp_path):
    store = make(tmp_path)
    next(pathlib.Path(store.path).glob("*.arrows")).unlink()
    with pytest.raises(RunError, match="missing"):
        store.read([0, 1], ["n"])
    next(pathlib.Path(store.path).glob("index-*")).write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"index .* is damaged"):
        Store(tmp_path).read([1], ["n"])


def test_sizes_count_the_bytes_of_values(tmp_path):
    table = pa.table(
        {
            "x": pa.array([[1, 2, 3], None], pa.list_(pa.float32())),
            "y": [1, None],
            "words": [["é", "abc"], []],
            "flag": [True, False],
        }
    )
    assert write_store(tmp_path, {"a": table}).sizes.tolist() == [12 + 8 + 5 + 2]
    assert write_store(tmp_path, {"a": [b"abc", b"", b"de"]}).sizes.tolist() == [5]


def test_records_come_back_as_they_were_bad_ones_too(tmp_path):
    records = [example(y=1), b"\xff junk", example(y=2.5), example(z=b"text"), example(y=3)]
    store = write_store(tmp_path, {"a": records[:1], "b": records, "c": records[2:], "d": []})
    rows = store.read([3, 1, 2, 0], ["y", RECORD])
    assert rows.table[RECORD].to_pylist() == records + records[2:] + records[:1]
    assert rows.table["y"].to_pylist()[:5] == [1, None, None, None, 3]
    assert rows.unparsable == {
        1: "record 2 is not a tf.train.Example",
        2: "record 1 has feature 'y' of another type than int64",
    }


def test_ids_sort_by_length_and_keep_a_final_zero_byte(tmp_path):
    names = ["10", "9", "a\0", "a", "007", "7"]
    store = write_store(tmp_path, {name: [name.encode()] for name in names})
    assert store.ids.to_pylist() == ["7", "9", "a", "10", "a\0", "007"]
    assert by_client(store, RECORD) == {name: [name.encode()] for name in names}
    assert len(set(store.keys)) == len(names)


def test_keys_depend_on_the_id_alone_and_never_change():
    many = ids.keys(ids.numbered(np.arange(300_000)))
    assert len(np.unique(many)) == len(many)
    assert ids.keys(pa.array(["299999", "12"])).tolist() == [many[-1], many[12]]
    assert ids.keys(pa.array(["a", "b"])).tolist() == [15818834084057556226, 16978532307688676321]


def test_other_tools_read_the_files(store):
    [part] = pathlib.Path(store.path).glob("*.arrows")
    assert pa.ipc.open_stream(part.read_bytes()).read_all().num_rows == sum(COUNTS)
    assert pq.read_table(next(part.parent.glob("index-*")))["count"].to_pylist() == COUNTS


def test_a_later_format_and_a_folder_without_a_store_are_refused(tmp_path):
    with pytest.raises(InputError, match="not a finished store"):
        Store(tmp_path)
    (tmp_path / "store.json").write_text('{"format": "fedbeam-store", "version": 2}')
    with pytest.raises(InputError, match="upgrade fedbeam"):
        Store(tmp_path)


def test_a_column_is_found_in_any_case_unless_that_is_ambiguous():
    schema = pa.schema({"Label": pa.int64(), "x": pa.int64(), "X": pa.int64()})
    assert [find_column(schema, name, "key") for name in ("label", "X")] == ["Label", "X"]
    with pytest.raises(
        InputError, match="key: the data has no column 'lable'; did you mean 'Label'"
    ):
        find_column(schema, "lable", "key")
    with pytest.raises(InputError, match="could be column 'x' or 'X'"):
        find_column(schema, " x", "key")
