import concurrent.futures
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbeam.core.contracts.arrays import offsets_of, ranges
from fedbeam.core.contracts.population import ClientRows
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult


class Numbered:
    """Row j of client i holds 1000 i + j."""

    schema, copied = pa.schema({"N": pa.int64()}), False

    def __init__(self, counts):
        self.counts = np.array(counts, np.int64)
        self.sizes = self.counts * 8
        self.asked, self.unreadable, self.unparsable = [], set(), set()

    def read(self, clients, columns):
        self.asked += clients.tolist()
        counts = self.counts[clients] * ~np.isin(clients, list(self.unreadable))
        return ClientRows(
            pa.table({"N": ranges(clients * 1000, counts)}),
            offsets_of(counts),
            {i: "lost" for i, client in enumerate(clients) if client in self.unreadable},
            {i: "garbled" for i, client in enumerate(clients) if client in self.unparsable},
        )


def decode(table):
    numbers = table["n"].to_numpy()
    return {"n": numbers}, dict.fromkeys(np.flatnonzero(numbers == 3001).tolist(), "bad")


def decode_with_text(table):
    arrays, causes = decode(table)
    return arrays | {"text": arrays["n"].astype(bytes).astype(object)}, causes


def check(population, clients, examples):
    for i, client in enumerate(clients):
        count = population.counts[client]
        if client == 3 and count > 1:
            assert examples.failures[i] == (FLRunnerResult.TENSORFLOW_ERROR, "example 2: bad")
            count = 0
        else:
            assert i not in examples.failures
        rows = slice(examples.starts[i], examples.starts[i] + examples.counts[i])
        for array in examples.arrays.values():
            assert list(map(int, array[rows])) == [client * 1000 + j for j in range(count)]


@pytest.mark.parametrize("decoder", [decode, decode_with_text])
@given(
    st.lists(st.integers(0, 9), min_size=80, max_size=80),
    st.lists(st.lists(st.integers(0, 9) | st.integers(0, 79), max_size=9), max_size=6),
    st.sampled_from([0, 40, 200, 2000, 1 << 20]),
)
def test_any_budget_gives_the_same_examples(decoder, counts, cohorts, budget):
    population = Numbered(counts)
    cache = ExampleCache(population, ["n"], decoder, budget)
    results = [cache.get(np.array(cohort, np.int64)) for cohort in cohorts]
    for cohort, examples in zip(cohorts, results, strict=True):  # Earlier results stay valid.
        check(population, cohort, examples)


def test_a_hit_reads_nothing_and_hands_out_the_same_aligned_array():
    population = Numbered([5] * 40)
    cache = ExampleCache(population, ["n"], decode, 1 << 20)
    first = cache.get(np.arange(10, 20)).arrays["n"]
    assert sorted(population.asked) == list(range(40))
    assert cache.get(np.array([39, 0])).arrays["n"] is first
    assert len(population.asked) == 40
    assert first.ctypes.data % 64 == 0 and first.flags.c_contiguous and first.flags.writeable


def test_rows_that_every_client_has_are_kept_once():
    population = Numbered([5] * 40)
    population.copied = True
    examples = ExampleCache(population, ["n"], decode, 1 << 20).get(np.array([7, 30]))
    assert examples.arrays["n"].tolist() == [0, 1, 2, 3, 4] and population.asked == [0]
    assert (examples.starts.tolist(), examples.counts.tolist()) == ([0, 0], [5, 5])


def test_a_round_of_a_million_clients_reads_only_its_cohort():
    population = Numbered(np.ones(1_000_000))
    cohort = np.arange(0, 1_000_000, 1000)
    ExampleCache(population, ["n"], decode, 1 << 30).get(cohort)
    assert population.asked == cohort.tolist()


def test_a_run_that_will_ask_for_many_loads_everyone_at_once():
    population = Numbered(np.ones(1000))
    ExampleCache(population, ["n"], decode, 1 << 20, expected=100).get(np.array([5]))
    assert population.asked == list(range(1000))


def test_an_unreadable_client_is_tried_again_and_an_unparsable_one_is_not():
    population = Numbered([2, 2, 2])
    population.unreadable, population.unparsable = {0}, {1}
    cache = ExampleCache(population, ["n"], decode, 1 << 20)
    examples = cache.get(np.array([2, 1, 0]))
    assert examples.counts.tolist() == [2, 0, 0]
    assert examples.failures == {
        1: (FLRunnerResult.TENSORFLOW_ERROR, "garbled"),
        2: (FLRunnerResult.EXAMPLE_ITERATOR_ERROR, "lost"),
    }
    population.unreadable, population.asked = set(), []
    assert cache.get(np.array([0, 1])).counts.tolist() == [2, 0]
    assert population.asked == [0]


@pytest.mark.parametrize("decoder", [decode, decode_with_text])
def test_memory_stays_within_the_budget(decoder):
    population, budget = Numbered([500] * 300), 200_000
    cache = ExampleCache(population, ["n"], decoder, budget)
    tracemalloc.start()
    for client in range(0, 300, 5):
        cache.get(np.arange(client, client + 5))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert budget / 2 < held < budget + 30_000


@pytest.mark.parametrize("budget", [8000, 1 << 20])
def test_threads_share_it(budget):
    population = Numbered(np.arange(400) % 11)
    cache = ExampleCache(population, ["n"], decode, budget)
    cohorts = np.random.default_rng(0).integers(0, 400, (200, 8))
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for cohort, examples in zip(cohorts, pool.map(cache.get, cohorts), strict=True):
            check(population, cohort, examples)
