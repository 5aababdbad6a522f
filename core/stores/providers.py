"""How a plan gets examples: provider -> dataset, by selector -> iterators of serialized records.

These are the interfaces of Federated Compute's external_dataset.h.
"""

import abc
import contextlib
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError, Message

from fedbeam.core.errors import InputError

Selector = TypeVar("Selector", bound=Message)

TOKEN_BYTES = 16


class ExternalDatasetIterator(Iterator[bytes]):
    """An iterator over serialized examples that is safe to share between threads.

    The source is opened at the first read. Once it has ended, every later read ends too; once it
    has failed, every later read raises the same error.

    Args:
        open_source: Returns the examples, as bytes or as protobuf messages such as
            tf.train.Example, which are serialized.
    """

    def __init__(self, open_source: Callable[[], Iterable[bytes | Message]]):
        self._records = self._serialized(open_source)
        self._failure: Exception | None = None
        self._lock = threading.Lock()

    @staticmethod
    def _serialized(open_source: Callable[[], Iterable[bytes | Message]]) -> Iterator[bytes]:
        for record in open_source():
            if isinstance(record, bytes):
                yield record
            elif isinstance(record, Message):
                yield record.SerializeToString(deterministic=True)
            else:
                raise TypeError(
                    f"an example must be bytes or a protobuf message, not {type(record).__name__}"
                )

    def __next__(self) -> bytes:
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                return next(self._records)
            except StopIteration:
                raise
            except Exception as error:
                self._failure = error
                raise


class ExternalDataset(abc.ABC):
    """The examples that one selector chose. Each `iter(dataset)` starts from the first.

    Subclass it and write `records`, or use `from_function`.
    """

    @abc.abstractmethod
    def records(self) -> Iterable[bytes | Message]:
        """Returns one pass over the examples, as bytes or messages. It need not be thread-safe."""

    def __iter__(self) -> ExternalDatasetIterator:
        return ExternalDatasetIterator(self.records)

    @staticmethod
    def from_function(records: Callable[[], Iterable[bytes | Message]]) -> "ExternalDataset":
        """Makes a dataset from a function.

        Args:
            records: Called at the start of each pass. Returns the examples, as bytes or messages.

        Returns:
            A dataset of those examples.
        """
        return _DatasetFromFunction(records)


class ExternalDatasetProvider(abc.ABC):
    """One client's examples, served to a plan by selector.

    Subclass it and write `make_dataset`, or use `from_function`:

        provider = ExternalDatasetProvider.from_function(lambda selector: serialized_examples)
        first = next(iter(provider.make_dataset(b"")))
    """

    @abc.abstractmethod
    def make_dataset(self, selector: bytes) -> ExternalDataset:
        """Returns the examples that a selector chooses.

        Args:
            selector: The plan's selector, usually a serialized ExampleSelector. It may be empty.
        """

    @staticmethod
    def from_function(
        records: Callable[[bytes], Iterable[bytes | Message]],
    ) -> "ExternalDatasetProvider":
        """Makes a provider from a function.

        Args:
            records: Called with the selector at the start of each pass. Returns the examples, as
                bytes or protobuf messages.

        Returns:
            A provider of those examples.
        """
        return _ProviderFromFunction(records)


class ProtoSelectorProvider(ExternalDatasetProvider, Generic[Selector]):
    """A provider whose selector is a protobuf message. Set `selector_type` and write `select`:

        class ByCollection(ProtoSelectorProvider[ExampleSelector]):
            selector_type = ExampleSelector

            def select(self, selector):
                return ExternalDataset.from_function(lambda: examples[selector.collection_uri])

    Attributes:
        selector_type: The message class. A selector that does not parse as it is an InputError.
    """

    selector_type: type[Selector]

    @abc.abstractmethod
    def select(self, selector: Selector) -> ExternalDataset:
        """The dataset for a parsed selector."""

    def make_dataset(self, selector: bytes) -> ExternalDataset:
        return self.select(parse_selector(self.selector_type, selector))


def parse_selector(selector_type: type[Selector], selector: bytes) -> Selector:
    try:
        return selector_type.FromString(selector)
    except DecodeError as error:
        name = selector_type.DESCRIPTOR.name
        raise InputError(f"the selector does not parse as {name}") from error


class _DatasetFromFunction(ExternalDataset):
    def __init__(self, function: Callable[[], Iterable[bytes | Message]]):
        self._function = function

    def records(self) -> Iterable[bytes | Message]:
        return self._function()


class _ProviderFromFunction(ExternalDatasetProvider):
    def __init__(self, function: Callable[[bytes], Iterable[bytes | Message]]):
        self._function = function

    def make_dataset(self, selector: bytes) -> ExternalDataset:
        return _DatasetFromFunction(lambda: self._function(selector))


_registry: dict[bytes, ExternalDatasetProvider] = {}


@contextlib.contextmanager
def register(provider: ExternalDatasetProvider) -> Iterator[bytes]:
    """Yields a random token, which names the provider inside a graph until the block ends.

    Args:
        provider: One client's examples.
    """
    token = secrets.token_bytes(TOKEN_BYTES)
    _registry[token] = provider
    try:
        yield token
    finally:
        del _registry[token]


def lookup(token: bytes) -> ExternalDatasetProvider:
    """Returns the provider that `register` gave a token.

    Args:
        token: Its 16 bytes.
    """
    if len(token) != TOKEN_BYTES:
        raise InputError(f"a dataset token has {TOKEN_BYTES} bytes, not {len(token)}")
    if (provider := _registry.get(token)) is None:
        raise InputError("no dataset provider is registered for the token")
    return provider
