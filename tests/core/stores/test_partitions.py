import collections
import gzip

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbeam.core.errors import InputError
from fedbeam.core.stores import example_encoding
from fedbeam.core.stores.sharding import partitions
from fedbeam.protos.task_data_pb2 import DirichletPartition
from tests.core.stores.support import build, by_client, framed

ROWS = 1000
TABLE = pa.table(
    {"n": np.arange(ROWS), "y": np.arange(ROWS) * 7 % 10, "user": np.arange(ROWS) ** 2 % 37}
)
RANDOM = [
    {"iid": {"clients": 3}},
    {"uneven": {"clients": 20, "sigma": 2}},
    {"dirichlet": {"clients": 20, "label": "y", "alpha": 0.001}},
    {"dirichlet": {"clients": 2, "label": "Y", "alpha": 0.001, "balance": True}},
    {"dirichlet": {"clients": 1500, "label": "y"}},
    {"labels": {"clients": 7, "label": "y", "per_client": 3}},
]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """The same rows in one Parquet file, in three CSV files and as records."""
    folder = tmp_path_factory.mktemp("numbered")
    pq.write_table(TABLE, folder / "all.parquet", row_group_size=170)
    for number, first in enumerate(range(0, ROWS, 400)):
        pyarrow.csv.write_csv(TABLE.slice(first, 400), folder / f"{number}.csv")
    records = example_encoding.serialize(TABLE).to_pylist()
    (folder / "all.tfrecord.gz").write_bytes(gzip.compress(framed(records)))
    return folder


@pytest.mark.parametrize("partition", [*RANDOM, {"column": "user"}])
def test_each_row_lands_once_in_order_however_the_input_is_cut(
    numbered, tmp_path, partition, tiny_pieces
):
    clients = by_client(build(tmp_path, numbered / "all.parquet", partition), "n")
    assert sorted(n for rows in clients.values() for n in rows) == list(range(ROWS))
    assert all(rows == sorted(rows) for rows in clients.values())
    tiny_pieces()
    reversed_files = sorted(numbered.glob("*.csv"), reverse=True)
    for files in numbered / "all.parquet", reversed_files, numbered / "all.tfrecord.gz":
        assert by_client(build(tmp_path, files, partition), "n") == clients


@pytest.mark.parametrize("partition", [*RANDOM, {"column": "user"}])
def test_only_random_partitions_follow_the_seed(numbered, tmp_path, partition):
    one, other = (build(tmp_path, numbered / "all.parquet", partition, seed) for seed in (1, 2))
    same = "column" in partition
    assert (by_client(one, "n") == by_client(other, "n")) == same
    assert (one.path == other.path) == (one.source == other.source) == same


def test_a_column_gives_each_row_to_its_user(numbered, tmp_path):
    expected = collections.defaultdict(list)
    for n in range(ROWS):
        expected[str(n**2 % 37)].append(n)
    assert by_client(build(tmp_path, numbered / "*.csv", {"column": "USER"}), "n") == expected


def test_sizes_and_labels_are_as_asked(numbered, tmp_path):
    def labels(**partition):
        return list(by_client(build(tmp_path, numbered / "all.parquet", partition), "y").values())

    assert list(map(len, labels(iid={"clients": 3}))) == [334, 333, 333]
    assert {len(set(rows)) for rows in labels(labels={"clients": 13, "label": "y"})} == {2}
    sizes = list(map(len, labels(uneven={"clients": 30, "sigma": 2, "min_examples": 4})))
    assert min(sizes) >= 4 and max(sizes) > 10 * np.median(sizes) / 2
    skewed = labels(dirichlet={"clients": 10, "label": "y", "alpha": 0.1, "min_examples": 40})
    assert min(map(len, skewed)) >= 40
    assert np.mean([np.bincount(rows).max() / len(rows) for rows in skewed]) > 0.4


def counts_of(deal, clients):
    labels = np.repeat(np.arange(len(deal.totals)), deal.totals)
    ranks = np.concatenate([np.arange(total) for total in deal.totals])
    cells = labels * clients + deal.clients(labels, ranks)
    return np.bincount(cells, minlength=len(deal.totals) * clients).reshape(-1, clients)


def test_dirichlet_shares_have_the_distributions_variance():
    options = DirichletPartition(clients=10, label="y", alpha=0.5)
    shares = counts_of(partitions.draw("dirichlet", options, np.full(400, 500), 0), 10) / 500
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.1)


@given(st.integers(0, 1000))
def test_a_balanced_client_gets_nothing_once_it_has_its_share(seed):
    options = DirichletPartition(clients=10, label="y", alpha=0.5, balance=True, min_examples=10)
    counts = counts_of(partitions.draw("dirichlet", options, np.full(10, 600), seed), 10)
    before = np.cumsum(counts, axis=0) - counts
    assert not counts[before >= 600].any() and counts.sum(axis=0).min() >= 10


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(size, key):
    moved = partitions.permute(np.arange(size), np.full(size, size), np.full(size, key, np.uint64))
    assert sorted(moved) == list(range(size))


def test_the_shuffle_is_uniform():
    keys = np.random.default_rng(0).integers(2**64, size=20_000, dtype=np.uint64)
    first, second = (
        partitions.permute(np.full(20_000, n), np.full(20_000, 5), keys) for n in (0, 1)
    )
    pairs = np.bincount(5 * first + second, minlength=25).reshape(5, 5)[~np.eye(5, dtype=bool)]
    assert ((pairs - 1000) ** 2 / 1000).sum() < 43.8  # Chi-squared, 19 degrees, p = 0.001.


@pytest.mark.parametrize(
    ("partition", "message"),
    [
        ({"column": "user", "iid": {"clients": 2}}, "takes one key; found column and iid"),
        ({"labels": {"clients": 3, "label": "y"}}, "per_client must be from 4 to 10; found 2"),
        ({"uneven": {"clients": 1001}}, "1,000 examples are too few"),
        ({"dirichlet": {"clients": 3, "label": "label"}}, "dirichlet.label: .*no column 'label'"),
        (
            {"dirichlet": {"clients": 20, "label": "y", "alpha": 1e-6, "min_examples": 9}},
            "raise alpha",
        ),
        (None, "set data.partition"),
    ],
)
def test_an_impossible_partition_is_refused(numbered, tmp_path, monkeypatch, partition, message):
    monkeypatch.setattr(partitions, "_MAX_DRAWS", 20)
    with pytest.raises(InputError, match=message):
        build(tmp_path, numbered / "all.parquet", partition)
