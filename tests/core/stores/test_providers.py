import concurrent.futures
import itertools

import pytest

from fedbeam.core.contracts.population import RECORD
from fedbeam.core.errors import InputError
from fedbeam.core.stores import providers
from fedbeam.core.stores.providers import ExternalDataset, ExternalDatasetProvider
from fedbeam.pipelines.sharding import shard
from fedbeam.protos.plan_pb2 import ExampleSelector
from tests import ROOT
from tests.core.stores.support import build, by_client


class ByUri(providers.ProtoSelectorProvider[ExampleSelector]):
    selector_type = ExampleSelector

    def select(self, selector):
        return ExternalDataset.from_function(lambda: [selector.collection_uri.encode()])


def failing(selector):
    yield b"first"
    raise TimeoutError("the database is away")


def test_each_iterator_starts_over_and_threads_share_one():
    records = [str(n).encode() for n in range(5000)]
    dataset = ExternalDataset.from_function(lambda: (record for record in records))
    shared, other = iter(dataset), iter(dataset)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        taken = list(itertools.chain.from_iterable(pool.map(list, [shared] * 4)))
    assert sorted(taken, key=int) == records == list(other)


def test_the_end_stays_the_end_and_a_failure_a_failure():
    queue = [b"a", None, b"late"]

    class Reviving:
        def __iter__(self):
            return self

        def __next__(self):
            if record := queue.pop(0):
                return record
            raise StopIteration

    iterator = iter(ExternalDataset.from_function(Reviving))
    assert [next(iterator, "end") for _ in range(3)] == [b"a", "end", "end"]
    iterator = iter(ExternalDatasetProvider.from_function(failing).make_dataset(b""))
    assert next(iterator) == b"first"
    for _ in range(2):
        with pytest.raises(TimeoutError):
            next(iterator)


def test_a_proto_selector_is_parsed():
    assert list(ByUri().make_dataset(b"\x12\x01u")) == [b"u"]
    with pytest.raises(InputError, match="does not parse as ExampleSelector"):
        ByUri().make_dataset(b"\xff")


def test_a_token_names_a_provider_for_a_while():
    provider = ByUri()
    with providers.register(provider) as token, providers.register(ByUri()) as other:
        assert providers.lookup(token) is provider is not providers.lookup(other)
    with pytest.raises(InputError, match="no dataset provider"):
        providers.lookup(token)
    with pytest.raises(InputError, match="16 bytes, not 3"):
        providers.lookup(b"abc")


def test_providers_are_drained_for_each_selector(tmp_path):
    clients = {
        1: ByUri(),
        "empty": ExternalDatasetProvider.from_function(lambda selector: []),
        "failing": ExternalDatasetProvider.from_function(failing),
        "text": ExternalDatasetProvider.from_function(lambda selector: ["not bytes"]),
    }
    store = build(tmp_path, provider=lambda: clients, selectors=[b"\x12\x01v", b"\x12\x01u"])
    assert by_client(store, RECORD) == {"1": [b"v"], "text": [], "empty": [], "failing": []}
    rows = store.select(b"\x12\x01u").read([3, 2, 1, 0], [RECORD])
    assert rows.table[RECORD].to_pylist() == [b"u"]
    assert rows.unreadable == {
        0: "TimeoutError: the database is away",
        2: "TypeError: an example must be bytes or a protobuf message, not str",
    }


def test_a_provider_is_read_again_and_its_source_follows_the_content(tmp_path):
    records = [b"one"]
    clients = {"a": ExternalDatasetProvider.from_function(lambda selector: records)}
    task = {"data": {"provider": lambda: clients}}
    first, same = shard(task, tmp_path), shard(task, tmp_path)
    records[0] = b"two"
    changed = shard(task, tmp_path)
    assert first.source == same.source != changed.source
    assert by_client(changed, RECORD) == {"a": [b"two"]}


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        (
            {"a": ExternalDatasetProvider.from_function(lambda selector: itertools.repeat(b"x"))},
            "'a' yields more than data.max_examples_per_client, 1,000",
        ),
        ({"a": [b"x"]}, "has a list in place of an ExternalDatasetProvider"),
        ([ByUri()], "must be a mapping"),
        ({1: ByUri(), "1": ByUri()}, "must differ as text"),
        ({}, "no examples in data.provider"),
    ],
)
def test_a_faulty_provider_is_refused(tmp_path, clients, message):
    with pytest.raises(InputError, match=message):
        build(tmp_path, provider=lambda: clients, max_examples_per_client=1000)


def test_the_example_shards_on_worker_processes(tmp_path):
    folder = ROOT / "examples" / "provider"
    flags = ["--direct_running_mode=multi_processing", "--direct_num_workers=1"]
    store = shard(folder / "task.yaml", tmp_path, ["model=null"], flags)
    assert store.counts.tolist() == list(range(20, 70))
    assert store.schema.names == ["x", "y"]
