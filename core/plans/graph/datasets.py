"""The ExternalDataset op, served by a provider, and the count of what a run reads from it."""

import concurrent.futures
import functools
import threading
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.tensors import as_array
from fedbeam.core.errors import InputError
from fedbeam.core.stores import providers
from fedbeam.core.task.options.tf_data import to_tf_data
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.graph_pb2 import GraphDef
from fedbeam.protos.plan_pb2 import ExampleSelector

CANCELLED = (concurrent.futures.CancelledError, tf.errors.CancelledError)
"""What an iterator raises to interrupt the run."""


class CountingProvider(providers.ExternalDatasetProvider):
    """Wraps a run's provider, to count what its iterators read and to keep their first error."""

    def __init__(self, provider: providers.ExternalDatasetProvider) -> None:
        self._provider = provider
        self._lock = threading.Lock()
        self.example_count = self.example_size_bytes = 0
        self.failure: Exception | None = None

    def make_dataset(self, selector: bytes) -> providers.ExternalDataset:
        providers.parse_selector(ExampleSelector, selector)
        return providers.ExternalDataset.from_function(lambda: self._records(selector))

    def _records(self, selector: bytes) -> Iterator[bytes]:
        """As on a device, a failure to open shows at the first read."""
        try:
            for record in self._provider.make_dataset(selector):
                with self._lock:
                    self.example_count += 1
                    self.example_size_bytes += len(record)
                yield record
        except Exception as error:
            self.failure = self.failure or error
            raise


def _open(token: bytes, selector: bytes) -> providers.ExternalDataset:
    try:
        return providers.lookup(token).make_dataset(selector)
    except InputError as error:
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None


def _check(arguments: np.ndarray) -> np.ndarray:
    _open(*arguments)
    return arguments


def _read(arguments: np.ndarray) -> Iterator[np.ndarray]:
    return map(as_array, _open(*arguments))


@functools.cache
def _traced(options: bytes) -> tuple[GraphDef, tf.Graph]:
    """Traces the stand-in. Its Python functions live only as long as the returned tf.Graph."""

    @tf.function(autograph=False)
    def external_dataset(token: tf.Tensor, selector: tf.Tensor) -> tf.Tensor:
        # One vector, because a scalar string loses its trailing zero bytes on its way to Python.
        arguments = tf.numpy_function(_check, [tf.stack([token, selector])], tf.string)
        dataset = tf.data.Dataset.from_generator(
            _read, args=[arguments], output_signature=tf.TensorSpec([], tf.string)
        )
        dataset = dataset.with_options(to_tf_data(Options.FromString(options)))
        return tf.data.experimental.to_variant(dataset)

    with tf.Graph().as_default() as graph:
        external_dataset(*(tf.compat.v1.placeholder(tf.string, []) for _ in range(2)))
    return GraphDef.FromString(graph.as_graph_def().SerializeToString()), graph


def stand_in(options: Options) -> GraphDef:
    """A graph whose last node takes ExternalDataset's inputs and does its work."""
    return _traced(options.SerializeToString(deterministic=True))[0]
